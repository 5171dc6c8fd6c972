"""`FeedForward` and `Linear`: how they start, their dtypes, how they learn, and what they refuse."""

import dataclasses
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits

import ffbjax
from ffbjax import nn
from tests.helpers import assert_close, normal

KEY = jax.random.key(3)
KEPT = Path(__file__).parents[1] / "fixtures" / "format-3-layers.npz"  # never rewrite it
LAYERS = [nn.FeedForward(dim=20), nn.Linear(in_dim=20, out_dim=7)]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)


def rms(x):
    return float(np.sqrt(np.mean(np.square(np.float64(x)))))


@settings(max_examples=8)
@given(in_dim=st.integers(8, 1100), out_dim=st.integers(8, 1100), taps=st.integers(1, 8))
def test_linear_keeps_the_size_of_every_feature(in_dim, out_dim, taps):
    layer = nn.Linear(in_dim=in_dim, out_dim=out_dim, taps=taps)
    matrix = np.asarray(layer.apply(layer.init(KEY), np.eye(in_dim))) * in_dim**0.5
    for part in (matrix, matrix[: in_dim // 4], matrix[-in_dim // 4 :], matrix[:, : out_dim // 4]):
        assert rms(part) == pytest.approx(1, rel=0.3 if part.size < 1000 else 0.1)


def test_a_square_linear_layer_starts_orthogonal_and_can_reach_full_rank():
    layer = nn.Linear(in_dim=64, out_dim=64)
    matrix = layer.apply(layer.init(KEY), np.eye(64))
    assert_close(matrix @ matrix.T, np.eye(64))
    wide = nn.Linear(in_dim=50, out_dim=300)
    assert np.linalg.matrix_rank(wide.apply(wide.init(KEY), np.eye(50))) == 50


@pytest.mark.parametrize("dim", [5, 24, 768])
def test_a_block_starts_small_beside_its_skip_with_weights_like_a_dense_layers(dim):
    block = nn.FeedForward(dim=dim)
    params, x = block.init(KEY), 50 * normal(64, dim)
    assert 0.01 < rms(block.apply(params, x)) / rms(x) < 0.2
    assert 1 < rms(params["up"]) * dim**0.5 < 1.5
    assert block.size == sum(leaf.size for leaf in params.values())


def test_the_default_block_has_a_quarter_of_an_mlps_parameters():
    assert all(nn.FeedForward(dim=dim).size <= (8 * dim**2 + 5 * dim) / 4 for dim in (64, 128, 768, 4096))


@each_layer
@pytest.mark.parametrize(
    ("stored", "given", "option", "result"),
    [
        ("float32", "bfloat16", None, "bfloat16"),
        ("bfloat16", "float32", None, "float32"),
        ("float32", "float32", jnp.bfloat16, "bfloat16"),
        ("float16", "int32", None, "float16"),
        ("float32", "float64", None, "float64"),
    ],
)
def test_dtypes(layer, stored, given, option, result):
    layer, x = dataclasses.replace(layer, dtype=option), np.arange(-30, 30).reshape(3, 20)
    with jax.enable_x64():
        params = layer.init(KEY, dtype=stored)
        y = layer.apply(params, x.astype(given))
        exact = dataclasses.replace(layer, dtype="float64").apply(params, x)
        gradient = jax.grad(lambda params: layer.apply(params, x.astype(given)).sum())(params)
    assert y.dtype == result and {leaf.dtype.name for leaf in gradient.values()} == {stored}
    assert_close(y, exact)


@each_layer
def test_data_as_users_hold_it_and_the_bias(layer):
    params, x = layer.init(KEY), np.arange(40).reshape(2, 20)
    y = layer.apply(params, np.float32(x))
    chex.assert_trees_all_equal(y, *(layer.apply(params, held) for held in (x, x.tolist(), pd.DataFrame(x))))
    assert_close(layer.apply(params | {"bias": params["bias"] + 2}, x[0]), y[0] + 2)
    plain = dataclasses.replace(layer, bias=False)
    assert_close(plain.apply(plain.init(KEY), x), y)


@pytest.mark.optimised
@pytest.mark.parametrize("kind", ["FeedForward", "Linear"])
def test_a_deep_stack_learns_in_bfloat16_at_a_dense_layers_rate(kind):
    """With a plain optax loop, which keeps no wider copy. Only the stack is trained."""
    images, labels = load_digits(return_X_y=True)
    x = jax.nn.standardize(jnp.asarray(images - images.mean(0), jnp.bfloat16))
    layer = nn.FeedForward(dim=64, depth=2) if kind == "FeedForward" else nn.Linear(in_dim=64, out_dim=64)
    start = jax.vmap(lambda key: layer.init(key, dtype=jnp.bfloat16))(jax.random.split(KEY, 16))
    optimizer = optax.adamw(1e-3, weight_decay=0.1)

    def logits(params, x):
        def step(x, own):
            return x + layer.apply(own, jax.nn.standardize(x)) if kind == "FeedForward" else layer.apply(
                own, x
            ), None

        return jax.lax.scan(step, x, params)[0][:, :10].astype(jnp.float32)

    def train(carry, rows):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(
                logits(params, x[rows]), jnp.array(labels)[rows]
            ).mean()

        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    with jax.numpy_dtype_promotion("standard"):
        batches = jax.random.randint(KEY, (150, 32), 0, len(x))
        (params, _), _ = jax.lax.scan(train, (start, optimizer.init(start)), batches)
    assert np.mean(logits(params, x).argmax(1) == labels) > 0.9
    for name in ("up", "down"):  # most of the last layer's outputs are not read
        assert np.reshape(params[name] != start[name], (16, -1)).mean(1)[:-1].min() > 0.7


def test_kept_layers_give_what_they_did():
    kept = ffbjax.load(KEPT)
    assert {type(layer) for layer, *_ in kept} == {nn.FeedForward, nn.Linear, nn.Local}
    for layer, params, x, y in kept:
        assert_close(layer.apply(params, x), y, steps=64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 0}, "dim must be at least 1"),
        ({"dim": 2.5}, "dim must be an integer"),
        ({"width": 96}, "width=96 must be a power of two.*try 128"),
        ({"width": 16}, "holds 20 features.*try 32"),
        ({"depth": 0}, "depth must be at least 1"),
        ({"taps": 9}, "taps must be at most 8"),
        ({"bias": "no"}, "bias='no' is unknown"),
        ({"dtype": int}, "dtype must be a real floating type"),
        ({"backend": "gpu"}, "backend='gpu' is unknown"),
        ({"width": 2**30, "depth": 10**6}, "GiB of memory"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nn.FeedForward(**{"dim": 20} | options).init(KEY)


@each_layer
def test_bad_calls_are_refused(layer):
    params = layer.init(KEY)
    with pytest.raises(ValueError, match=r"x must have shape \(20,\), after any batch axes; got \(20, 3\)"):
        layer.apply(params, np.ones((20, 3)))
    with pytest.raises(ValueError, match="params must have shapes"):
        dataclasses.replace(layer, taps=2).apply(params, np.ones(20))
    with pytest.raises(TypeError, match="real numbers"):
        layer.apply(params, np.ones(20, np.complex64))
    with pytest.raises(TypeError, match="one random key"):
        layer.init(0)
