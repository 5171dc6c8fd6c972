"""Codes: their layout, their error, and their edges."""

import dataclasses
import functools
import hashlib
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from sklearn.datasets import load_digits

import ffbjax
from ffbjax import dequantize, quantize
from ffbjax.ops.levels import levels
from tests.hadamard import oracles
from tests.hadamard.forms import every_form
from tests.helpers import assert_close, collectives_in, kernels_in, normal

KEY = jax.random.key(5)
KEPT = Path(__file__).parents[1] / "fixtures" / "format-1-codes.npz"  # never rewrite it
LIMITS = {1: 0.363, 2: 0.117, 3: 0.0345, 4: 0.0095}


def there_and_back(x, key=KEY, backend=None, **options):
    return dequantize(quantize(key, x, backend=backend, **options), backend=backend)


def errors(back, x):
    back, x = (np.asarray(a).astype(np.complex128) for a in (back, x))
    largest = np.abs(x).max(-1, keepdims=True)
    return np.sum(abs(back / largest - x / largest) ** 2, -1) / np.sum(abs(x / largest) ** 2, -1)


def check(x, backend, bits, block=None, unbiased=False):
    """Each code is of the nearest level, but for rounding, and decodes as the format says."""
    with jax.enable_x64(jnp.finfo(x.dtype).bits == 64):
        codes = quantize(KEY, x, bits=bits, block=block, unbiased=unbiased, backend=backend)
        back = np.asarray(dequantize(codes, backend=backend))
    assert (back.shape, back.dtype) == (codes.shape, x.dtype) == (x.shape, x.dtype)
    x, back = (a.view(jnp.finfo(a.dtype).dtype) for a in (x, back))
    table = np.concatenate([levels(bits), -levels(bits)]).astype(float)
    q = table[oracles.unpack(codes)]
    n = q.shape[-1]
    rounds = 4 if n <= 256 else 3
    assert codes.nbytes == len(q) * (-(-n * bits // 8) + max(4, x.itemsize)) + 8

    y = oracles.rotate(KEY, x, rounds, n).reshape(q.shape)
    z, rising = y / np.sqrt(np.mean(y**2, -1, keepdims=True)), np.sort(table)
    nearest = rising[np.searchsorted((rising[1:] + rising[:-1]) / 2, z)]
    assert (abs(z - q) <= abs(z - nearest) + 2e-5).all()
    scales = np.sum(y * y, -1) / np.sum(y * q, -1) if unbiased else np.sum(y * q, -1) / np.sum(q * q, -1)
    np.testing.assert_allclose(np.asarray(codes.root_scales).ravel() ** 2, scales, rtol=1e-5)
    tolerance = max(2e-5, 8 * float(jnp.finfo(x.dtype).eps))
    np.testing.assert_allclose(
        oracles.rotate(KEY, back, rounds, n).reshape(q.shape), q * scales[:, None], atol=tolerance
    )


@every_form
@settings(max_examples=4)
@given(data=st.data())
def test_any_options_follow_the_format(backend, data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    n, blocks = choose(33, 1, 2, 7, 16, 17, 64), choose(3, 1)
    dtype = choose("float32", "float64", "bfloat16", "float16", "complex64")
    x = normal(*choose((2, 3), ()), blocks * n, dtype=dtype)
    check(x, backend, choose(3, 1, 2, 4, 5, 6, 7, 8), n if blocks > 1 else None, choose(False, True))


@pytest.mark.parametrize("bits", range(1, 9))
def test_each_width_of_the_kernel(variant, bits):
    dtype = ("float32", "bfloat16", "float32", "float16")[bits % 4]
    check(normal(3, 2 * 2101, dtype=dtype), "cpu", bits, 2101, unbiased=bits % 3 == 0)


@pytest.mark.parametrize("bits", [5, pytest.param(8, marks=pytest.mark.slow)])
def test_the_pure_forms_widths(bits):
    check(normal(400, 32), "matmul", bits, unbiased=bits == 5)


def test_complex_numbers_and_short_runs():
    check(normal(3, 8, dtype="complex64"), None, 3, block=2)


def test_threads_share_one_long_vector(on_cpu):
    x = normal(2**18 + 3)
    x[-1] = 1e30  # only the last piece knows the range
    assert errors(there_and_back(x), x) == pytest.approx(LIMITS[4], rel=0.03)


def test_the_levels_are_lloyd_and_maxs_and_never_change():
    for bits in range(1, 9):
        means, error = oracles.lloyd_step(levels(bits).astype(float))
        np.testing.assert_allclose(levels(bits), means, rtol=2e-7)
        assert error == pytest.approx(LIMITS.get(bits, error), rel=0.005)
    every = np.concatenate([levels(bits) for bits in range(1, 9)])
    assert hashlib.sha256(every.tobytes()).hexdigest()[:12] == "1bc8895f04e8"


@pytest.mark.parametrize("n", [128, 257])
@pytest.mark.parametrize("bits", LIMITS)
def test_the_error_is_the_normal_limit_on_any_data(n, bits):
    rng = np.random.default_rng(n)
    data = {
        "one-hot": np.eye(n)[np.arange(768) % n],
        "sparse": rng.normal(size=(768, n)) * (rng.permuted(np.tile(np.arange(n), (768, 1)), axis=1) < 3),
        "heavy-tailed": rng.standard_cauchy((768, n)),
        "constant": np.ones((768, n)),
        "digits": np.resize(load_digits().data, (768, n)),
    }
    keys = jax.random.split(KEY, 768)
    for name, x in data.items():
        error = errors(jax.vmap(functools.partial(there_and_back, bits=bits))(x, keys), x).mean()
        assert 0.94 < error / LIMITS[bits] < 1.03, name


def test_no_key_is_unlucky_for_short_sparse_vectors():
    x, keys = np.eye(128, dtype=np.float32), jax.random.split(KEY, 100)
    backs = jax.vmap(functools.partial(there_and_back, x, bits=3))(keys)
    assert errors(backs, x).mean(1).max() < 1.03 * LIMITS[3]


@pytest.mark.parametrize("n", [2, 17])
def test_unbiased_means_converge(n):
    x, keys = np.pad([1, 0.4], (0, n - 2)), jax.random.split(KEY, 20_000)
    draws = np.asarray(jax.vmap(lambda key: there_and_back(x, key, bits=1, unbiased=True))(keys), float)
    assert errors(draws.mean(0), x) < 6 * errors(draws, x).mean() / len(keys)
    assert errors(draws, x).mean() < 1.03 * LIMITS[1] / (1 - LIMITS[1])


@pytest.mark.parametrize(("name", "n"), [(None, 256), ("matmul", 256), (None, 5)])
def test_zeros_extremes_and_what_is_not_finite(name, n):
    one_hot, most = np.eye(n)[1], np.finfo(np.float32).max
    finite = [size * normal(n) for size in (1e-33, 1e-20, 1e20, 1e37)]
    finite += [2e-37 * one_hot, most * one_hot, np.full(n, -most)]
    broken = [np.where(one_hot, value, 1) for value in (np.nan, np.inf, -np.inf)]
    x = np.float32([np.zeros(n), *broken, *finite])
    back = np.asarray(there_and_back(x, backend=name, unbiased=n == 5))
    assert (back[0] == 0).all() and np.isnan(back[1:4]).all()
    assert (errors(back[4:], x[4:]) < 0.02).all()


@every_form
def test_the_extremes_of_other_dtypes(backend):
    x = np.full(64, 65504, np.float16)
    assert errors(there_and_back(x, backend=backend), x) < 0.02
    with jax.enable_x64():
        x = np.array([[1e-300], [1e307]]) * normal(64, dtype="float64")
        assert (errors(there_and_back(x, backend=backend), x) < 0.02).all()


@every_form
def test_a_run_is_not_touched_by_its_neighbours(backend):
    x = normal(4, 99) * np.float32([[1e-20], [1e20], [np.nan], [1]])
    back = there_and_back(x.ravel(), backend=backend, block=99).reshape(x.shape)
    assert np.isnan(back[2]).all() and (errors(np.delete(back, 2, 0), np.delete(x, 2, 0)) < 0.02).all()


def test_data_as_users_hold_it_and_empty_batches():
    x = np.arange(64).reshape(2, 32) * 10**9
    chex.assert_trees_all_equal(
        *(quantize(KEY, held) for held in (np.float32(x), x, pd.DataFrame(x), x.tolist()))
    )
    for name in (None, "matmul"):
        assert there_and_back(np.zeros((0, 32)), backend=name).shape == (0, 32)


@every_form
def test_codes_pass_through_jit_and_vmap(backend):
    keys, x = jax.random.split(KEY, 3), normal(3, 2, 32)
    encode, decode = (functools.partial(f, backend=backend) for f in (quantize, dequantize))
    codes = jax.jit(jax.vmap(encode))(keys, x)
    each = [encode(key, rows) for key, rows in zip(keys, x, strict=True)]
    np.testing.assert_array_equal(codes.packed, [own.packed for own in each])
    for back in (jax.vmap(decode)(codes), decode(codes)):
        assert_close(back, [decode(own) for own in each])
    shared = jax.vmap(encode, (None, 1))(keys[0], x)
    assert_close(decode(shared)[:, 0], decode(each[0]))


def test_derivatives():
    x = jnp.asarray(normal(2, 32))
    assert not jax.grad(lambda x: there_and_back(x).sum())(x).any()
    codes = quantize(KEY, x)
    gradient = jax.grad(lambda roots: dequantize(dataclasses.replace(codes, root_scales=roots)).sum())
    expected = 2 * dequantize(codes).sum(-1, keepdims=True) / codes.root_scales
    assert_close(gradient(codes.root_scales), expected, steps=64)


@every_form
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_rows_need_no_communication(backend, devices, kind):
    mesh, x = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=devices), normal(4, 6, 32)
    f = jax.jit(functools.partial(there_and_back, backend=backend))
    expected, x = f(x), jax.device_put(x, NamedSharding(mesh, jax.P("a", "b")))
    with jax.set_mesh(mesh):
        lowered = f.lower(x)
        back = lowered.compile()(x)
    assert collectives_in(lowered) == set() and back.sharding.is_equivalent_to(x.sharding, 3)
    assert_close(back, expected)


def test_devices_can_gather_each_others_codes():
    mesh, x = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:4]), normal(4, 64)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
    def exchange(x):
        codes = quantize(jax.random.fold_in(KEY, jax.lax.axis_index("a")), x[0], bits=8)
        return dequantize(jax.lax.all_gather(codes, "a"))

    assert errors(jax.jit(exchange)(x), np.tile(x, (4, 1))).max() < 1e-4


def test_the_cpu_has_one_kernel_each_way_and_a_gpu_has_no_loop(on_cpu):
    traced = jax.jit(there_and_back).trace(jnp.ones((4, 100), jnp.bfloat16))
    assert [name for name in kernels_in(traced.lower()) if "signs" not in name] == [
        "ffbjax_cpu_encode",
        "ffbjax_cpu_decode",
    ]
    assert "while" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def kept_inputs():
    x = np.cos(np.arange(2 * 300).reshape(2, 300) ** 2.0, dtype=np.float64).astype(np.float32)
    cases = {f"{bits} bits": (x, {"bits": bits}) for bits in range(1, 9)}
    return cases | {
        "short": (x.astype(jnp.bfloat16), {"block": 10}),
        "complex": (x.view(np.complex64), {"block": 50, "unbiased": True}),
    }


def test_kept_codes_decode_as_they_did_and_new_ones_save(tmp_path):
    kept = ffbjax.load(KEPT)
    for name, (x, _) in kept_inputs().items():
        codes, back = kept[name]
        assert errors(dequantize(codes), back).max() < max(1e-11, float(jnp.finfo(x.dtype).eps) ** 2)
        assert errors(back, x).max() < 4.0 ** (1 - codes.bits)
    x, options = kept_inputs()["complex"]
    ffbjax.save(tmp_path / "codes.npz", codes := quantize(KEY, x, **options))
    chex.assert_trees_all_equal(ffbjax.load(tmp_path / "codes.npz"), codes)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (8, {"bits": 0}, "bits must be at least 1"),
        (8, {"bits": 9}, "bits must be at most 8"),
        (8, {"bits": 2.5}, "bits must be an integer"),
        (8, {"block": 3}, "block=3 must be positive and divide"),
        (8, {"unbiased": "no"}, "unbiased='no' is unknown"),
        (8, {"backend": "gpu"}, "backend='gpu' is unknown"),
        (8, {"key": jax.random.key(0, impl="rbg")}, "not a Threefry key"),
        (0, {}, "length 0"),
        ((), {}, "is a scalar"),
    ],
)
def test_bad_options_are_refused(x, options, message):
    with pytest.raises(ValueError, match=message):
        there_and_back(np.ones(x), **options)


def test_codes_that_do_not_fit_together_are_refused():
    codes = quantize(KEY, normal(2, 32))
    with pytest.raises(TypeError, match="what quantize returned"):
        dequantize(codes.packed)
    with pytest.raises(ValueError, match=r"codes\.packed is uint8\[2, 1\].*uint8\[2, 16\]"):
        dequantize(jax.tree.map(lambda leaf: leaf[:, :1], codes))
    with pytest.raises(ValueError, match=r"codes\.packed is uint8\[2, 16\].*uint8\[2, 32\]"):
        dequantize(dataclasses.replace(codes, bits=8))
    with pytest.raises(ValueError, match="turn on jax_enable_x64"):
        dequantize(dataclasses.replace(codes, dtype="float64"))
