"""The primitive of banded layers: values, derivatives, batching and sharding."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.test_util import check_grads

from ffbjax import ops
from tests.helpers import assert_close, collectives_in, kernels_in, normal
from tests.nn import oracles

OPTIONS = {"outputs": 11, "scale": 0.002}


def operands(*nets, batch=(4,), size=11, width=16, depth=2, branches=2, taps=(3, 2), dtype="float32"):
    shapes = (*batch, size), (depth, taps[0], width), (depth, branches, taps[1], width)
    return [normal(*nets, *shape, dtype=dtype, seed=index) for index, shape in enumerate(shapes)]


def with_gradients(f):
    def both(*arguments):
        y, pull = jax.vjp(f, *arguments)
        return y, *pull(y)

    return jax.jit(both)


def check(arguments, backend, wrap=lambda f: f, options=OPTIONS):
    with jax.enable_x64():
        wide = [np.float64(x) for x in arguments]
        expected = with_gradients(wrap(functools.partial(oracles.bands, **options)))(*wide)
    with jax.enable_x64(arguments[0].dtype == "float64"):
        actual = with_gradients(wrap(functools.partial(ops.bands, **options, backend=backend)))(*arguments)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, steps=128)


def check_any_layer(data, backend):
    width, branches = data.draw(st.sampled_from([64, 16, 256])), data.draw(st.sampled_from([2, 1]))
    size = data.draw(st.integers(2, width))
    shapes = {
        "batch": data.draw(st.sampled_from([(37,), (), (0,), (2, 3)])),
        "depth": data.draw(st.integers(1, 3)) if branches == 2 else 1,
        "taps": (data.draw(st.integers(1, 16)), data.draw(st.integers(1, 8))),
        "dtype": data.draw(st.sampled_from(["float32", "float64"])),
    }
    options = {
        "outputs": size if branches == 2 else data.draw(st.integers(1, width)),
        "scale": 0.02 / width**2,
    }
    check(operands(size=size, width=width, branches=branches, **shapes), backend, options=options)


@settings(max_examples=4)
@given(data=st.data())
def test_any_layer_matches_the_oracle(backend, data):
    check_any_layer(data, backend)


@settings(max_examples=8)
@given(data=st.data())
def test_each_variant_matches_the_oracle(variant, data):
    check_any_layer(data, "cpu")


def test_threads_share_a_batch(on_cpu):
    options = {"outputs": 100, "scale": 1e-5}
    check(operands(batch=(301,), size=100, width=256, taps=(8, 4)), "cpu", options=options)


@pytest.mark.parametrize("name", [None, "matmul"])
@pytest.mark.parametrize("axes", [(None, 0, 0), (0, None, None), (0, None, 0)], ids=str)
def test_a_population_and_its_gradient(name, axes):
    arguments = [x[0] if axis is None else x for x, axis in zip(operands(3), axes, strict=True)]
    check(arguments, name, lambda f: jax.vmap(f, axes))


def test_derivatives_of_both_modes_to_second_order():
    with jax.enable_x64():
        f = jax.jit(functools.partial(ops.bands, **OPTIONS))
        check_grads(f, operands(batch=(2,), dtype="float64"), order=2, eps=1e-6)


def test_a_row_of_zeros_or_nan_stays_to_itself(backend):
    x, down, up = operands()
    x[1], x[2] = 0, np.nan
    y, d_x, *_ = with_gradients(functools.partial(ops.bands, **OPTIONS, backend=backend))(x, down, up)
    assert not y[1].any() and not d_x[1].any()
    assert np.isnan(y).any(1).tolist() == np.isnan(d_x).any(1).tolist() == [False, False, True, False]


def test_the_cpu_has_one_kernel_each_way(on_cpu):
    lowered = with_gradients(functools.partial(ops.bands, **OPTIONS)).lower(*operands())
    assert kernels_in(lowered) == ["ffbjax_cpu_bands", "ffbjax_cpu_bands_backward"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_sharded_batch_exchanges_only_sums(backend, devices, kind):
    mesh, arguments = jax.make_mesh((4,), ("a",), (kind,), devices=devices), operands(batch=(8, 3))
    f = with_gradients(functools.partial(ops.bands, **OPTIONS, backend=backend))
    expected = f(*arguments)
    placed = jax.device_put(arguments, [NamedSharding(mesh, spec) for spec in (jax.P("a"), jax.P(), jax.P())])
    with jax.set_mesh(mesh):
        lowered = f.lower(*placed)
        assert collectives_in(lowered) == {"all-reduce"}
        for pair in zip(lowered.compile()(*placed), expected, strict=True):
            assert_close(*pair, steps=64)
