"""`@` and `nearest` on codes, beside NumPy on the rows that the codes stand for."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.test_util import check_grads

from ffbjax import Codes, dequantize, nearest, quantize
from ffbjax.ops import codes as ops
from tests.helpers import assert_close, kernels_in, normal

KEY = jax.random.key(5)
both_forms = pytest.mark.parametrize("name", [None, "matmul"])


def wide(x):
    return np.asarray(x).astype(np.result_type(np.float64, np.complex128 if np.iscomplexobj(x) else float))


def check_nearest(queries, codes, k, metric, name=None):
    """The values are the best k, and those of the rows that are named."""
    values, indices = nearest(queries, codes, k, metric=metric, backend=name)
    rows, vectors = wide(dequantize(codes)), np.atleast_2d(wide(queries))
    squares = np.sum(abs(vectors) ** 2, -1)[..., None] + np.sum(abs(rows) ** 2, -1)[..., None, :]
    products = (vectors @ rows.conj().mT).real
    costs, found = (
        (squares - 2 * products, wide(values) ** 2) if metric == "euclidean" else (-products, -values)
    )
    costs = costs if np.ndim(queries) > 1 else costs[..., 0, :]
    for expected in (np.sort(costs)[..., :k], np.take_along_axis(costs, np.asarray(indices), -1)):
        np.testing.assert_allclose(found, expected, atol=4e-6 * np.nanmax(squares, initial=0))
    assert (np.diff(np.sort(indices)) > 0).all()


def check(codes, count, name=None, k=3):
    rows = wide(dequantize(codes))
    vectors, weights = normal(count, rows.shape[-1]), normal(count, rows.shape[-2])
    assert_close(codes.matmul(vectors.T, backend=name), rows @ vectors.T, steps=64)
    assert_close(codes.rmatmul(weights, backend=name), weights @ rows, steps=64)
    for metric in ("euclidean", "inner_product"):
        check_nearest(vectors.astype(codes.dtype), codes, min(k, rows.shape[-2]), metric, name)


@pytest.mark.parametrize("bits", range(1, 9))
def test_each_width_of_the_kernels(variant, bits):
    check(quantize(KEY, normal(150, 101) * normal(150, 1), bits=bits), count=5)


@settings(max_examples=10)
@given(data=st.data())
def test_any_sizes_in_the_kernels(variant, data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    length, runs = choose(64, 17, 128, 300), choose(1, 1, 3)
    x = normal(*choose((), (2,)), choose(200, 1, 64, 65), runs * length) + choose(0, 3)
    codes = quantize(KEY, x, bits=choose(4, 2, 1, 3), block=length, centre=choose(None, True))
    check(codes, choose(1, 2, 4, 7, 133), k=choose(10, 1, 200))


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("spread", [1, 1e-2])
def test_the_screen_drops_no_row_on_any_number_of_threads(variant, bits, spread):
    x = 1 + spread * normal(20_000, 96) * np.exp(0.2 * normal(20_000, 1))
    for metric in ("euclidean", "inner_product"):
        for queries in (x[:9], x[9]):
            check_nearest(queries + 0.01 * spread, quantize(KEY, x, bits=bits), 20, metric)


def test_threads_share_the_rows(on_cpu):
    check(quantize(KEY, normal(9001, 200)), count=1)


@pytest.mark.parametrize(("length", "block", "bits"), [(40, None, 3), (12, 6, 4)])
def test_plain_jax_takes_a_chunk_at_a_time(monkeypatch, length, block, bits):
    monkeypatch.setattr(ops, "CHUNK", 1000)
    check(quantize(KEY, normal(2, 103, length), bits=bits, block=block), 2, "matmul", k=30)


@both_forms
def test_rows_of_several_keys_and_empty_rows(name):
    parts = [quantize(jax.random.key(seed), normal(size, 32)) for seed, size in enumerate([70, 1, 9], 1)]
    empty = jax.tree.map(jnp.zeros_like, parts[2])
    check(Codes.concatenate([empty, *parts, empty]), 2, name)


@pytest.mark.parametrize(
    ("rows", "vectors"),
    [
        ((), ()),
        ((), (2, 3)),
        ((5,), ()),
        ((5,), (2, 3, 4)),
        ((2, 5), ()),
        ((2, 1, 5), (3, 4)),
        ((0,), (2,)),
        ((5,), (0,)),
    ],
    ids=str,
)
def test_shapes_are_those_of_matmul(rows, vectors):
    codes, q = quantize(KEY, normal(*rows, 24), centre=normal(24)), normal(*vectors, 24)
    x, w = wide(dequantize(codes)), normal(*vectors, rows[-1] if rows else 24)
    assert_close(codes @ (q.mT if vectors else q), x @ (q.mT if vectors else q), steps=64)
    assert_close(w @ codes, w @ x, steps=64)
    if rows and rows[-1]:
        check_nearest(q, codes, 2, "euclidean")


@pytest.mark.parametrize(
    ("own", "other", "result"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float16", "int32", "float16"),
        ("float64", "float32", "float64"),
        ("float32", "complex64", "complex64"),
        ("complex64", "float32", "complex64"),
        ("complex64", "complex64", "complex64"),
    ],
)
def test_dtypes(own, other, result):
    with jax.enable_x64(own == "float64"):
        codes, q = quantize(KEY, normal(20, 20, dtype=own), centre=True), normal(20, dtype=other)
        exact = dataclasses.replace(codes, dtype=codes.centre.dtype.name)
        x = wide(dequantize(exact))
        for found, expected in ((codes @ q, x @ wide(q)), (q @ codes, wide(q) @ x)):
            assert found.dtype == result
            assert_close(found, expected, steps=64)
        check_nearest(normal(2, 20, dtype=own), exact, 4, "euclidean")


def test_data_as_users_hold_it():
    codes, q = quantize(KEY, normal(20, 20)), np.arange(40).reshape(2, 20)
    for held in (q, q.tolist(), pd.DataFrame(q)):
        np.testing.assert_array_equal(codes.rmatmul(held), jnp.float32(q) @ codes)
        np.testing.assert_array_equal(nearest(held, codes), nearest(np.float32(q), codes))


def test_a_centre_removes_the_error_of_a_large_mean():
    x, q = normal(500, 64) + 10 * normal(64), normal(64, seed=1)
    plain, centred = (np.std(quantize(KEY, x, centre=centre) @ q - x @ q) for centre in (None, True))
    assert centred < 0.15 * plain


@both_forms
def test_nan_comes_last_and_ties_go_to_the_first(name):
    x = np.tile(normal(1, 32), (70, 1))
    x[[0, 3]] = np.nan
    codes = quantize(KEY, x, centre=np.ones(32))
    distances, indices = nearest(np.zeros((1, 32)), codes, 70, backend=name)
    assert indices[0].tolist() == [1, 2, *range(4, 70), 0, 3]
    assert np.isnan(distances[0]).tolist() == [False] * 68 + [True] * 2
    assert np.flatnonzero(np.isnan(codes.matmul(np.ones(32), backend=name))).tolist() == [0, 3]


@both_forms
def test_derivatives_and_vmap(name):
    codes, q = quantize(KEY, normal(3, 9, 20), centre=True), jnp.asarray(normal(3, 20))

    def attend(codes, q):
        return codes.rmatmul(jax.nn.softmax(codes.matmul(q, backend=name)), backend=name)

    def plain(x, q):
        return jax.nn.softmax(x @ q) @ x

    for axes in ((0, 0), (None, 0), (0, None)):
        own, vectors = (x if axis == 0 else x[0] for x, axis in zip((codes, q), axes, strict=True))
        found, expected = (
            jax.jit(jax.value_and_grad(lambda q, f=f, x=x, axes=axes: jnp.sum(jax.vmap(f, axes)(x, q) ** 2)))(
                vectors
            )
            for f, x in ((attend, own), (plain, dequantize(own)))
        )
        jax.tree.map(functools.partial(assert_close, steps=256), found, expected)


def test_derivatives_of_both_modes_to_second_order_and_along_the_scales():
    with jax.enable_x64():
        codes = quantize(KEY, normal(3, 20, dtype="float64"))

        def f(q, roots):
            own = dataclasses.replace(codes, root_scales=roots)
            return jnp.sin(own @ q) @ own

        check_grads(jax.jit(f), (normal(20, dtype="float64"), codes.root_scales), order=1)
        check_grads(jax.jit(lambda q: f(q, codes.root_scales)), (normal(20, dtype="float64"),), order=2)


def everything(codes, q, w, name=None):
    return codes.matmul(q, backend=name), codes.rmatmul(w, backend=name), nearest(q, codes, 5, backend=name)


@both_forms
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("spec", [jax.P(None, "a"), jax.P("a")], ids=["rows", "batch"])
def test_sharded_rows_stay_where_they_are(name, kind, spec):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu")[:4])
    codes, q, w = quantize(KEY, normal(4, 400, 256)), normal(256), normal(400)
    f = jax.jit(functools.partial(everything, name=name))
    expected, placed = f(codes, q, w), jax.device_put(codes, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        compiled = f.lower(placed, q, w).compile()
        found = compiled(placed, q, w)
    jax.tree.map(lambda a, b: assert_close(np.float32(a), np.float32(b), steps=64), found, expected)
    moved = [line for line in compiled.as_text().splitlines() if " all-" in line or " collective-" in line]
    assert not [line for line in moved if "u8[" in line or "400," in line.partition(" all-")[0]]
    assert found[0].sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)


@both_forms
def test_memory_does_not_grow_with_rows_times_anything(name):
    def scratch(rows):
        codes = jax.eval_shape(quantize, KEY, jax.ShapeDtypeStruct((rows, 256), jnp.float32))
        f = jax.jit(lambda codes, q: (nearest(q, codes, backend=name), codes.matmul(q[0], backend=name)))
        return f.lower(codes, normal(500, 256)).compile().memory_analysis().temp_size_in_bytes

    assert scratch(2**21) - scratch(2**18) < 32 * 2**21


def test_each_is_one_kernel(on_cpu):
    lowered = jax.jit(everything).lower(quantize(KEY, normal(30, 20)), normal(20), normal(30))
    assert sorted(kernels_in(lowered)) == ["ffbjax_cpu_combine", "ffbjax_cpu_nearest", "ffbjax_cpu_score"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda codes: codes @ np.ones(21), r"shapes \(2, 5, 20\) and \(21,\) have no matrix product"),
        (lambda codes: np.ones(20) @ codes, "no matrix product"),
        (lambda codes: codes @ 2, "no matrix product"),
        (lambda codes: codes @ np.ones((3, 20, 1)), "do not broadcast"),
        (lambda codes: codes @ codes, "only one side"),
        (lambda codes: nearest(np.ones(21), codes, 1), r"queries must have shape \(20,\)"),
        (lambda codes: nearest(np.ones(20), codes), "k=10 is more than the 5 rows"),
        (lambda codes: nearest(np.ones(20), codes, 0), "k must be at least 1"),
        (lambda codes: nearest(np.ones(20), codes, 1, metric="cosine"), "metric='cosine' is unknown"),
        (lambda codes: nearest(np.ones(20), codes[0, 0], 1), "an axis of rows"),
        (lambda codes: nearest(np.ones(20), codes[:, 0], 1), "share one centre"),
        (lambda codes: nearest(np.ones(20, complex), codes, 1), "both be real"),
        (lambda codes: nearest(codes, np.ones((5, 20)), 1), "what quantize returned"),
        (lambda codes: jax.grad(lambda q: nearest(q, codes, 1)[0].sum())(np.ones(20)), "no derivative"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(quantize(KEY, normal(2, 5, 20), centre=True))
