"""The operations under JAX's transformations."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from ffbjax import local
from tests.local import oracles
from tests.local.cases import assert_all_close, by_gradient, kernel_and_xla, operands, products

FIELDS = local.Fields((5, 3, 4), (3, 3, 2), (2, 1, 1), (1, 0, 0), 2)
CONVOLVED = local.Fields((16, 5), (16, 2), shared=True, units=2)

every_form = pytest.mark.parametrize(
    ("fields", "backend"),
    [(FIELDS, None), (FIELDS, "matmul"), (CONVOLVED, "matmul")],
    ids=["default", "gather", "convolution"],
)


def on_four(axis_type):
    return NamedSharding(
        jax.make_mesh((4,), ("batch",), (axis_type,), devices=jax.devices("cpu")), jax.P("batch")
    )


@pytest.mark.parametrize("index", range(3), ids=["mul", "mult", "outp"])
def test_derivatives_of_each_product_are_the_other_two(index):
    x, w, y = operands(FIELDS, (2,))

    def form(x, w, y):
        return jnp.vdot(products(x, w, y, FIELDS)[index], (y, x, w)[index])

    gradient = jax.grad(form, (2, 0, 1))
    first, second = jax.jit(lambda *at: jax.jvp(gradient, at, at))(x, w, y)
    expected = oracles.products(x, w, y, FIELDS)
    assert_all_close(first, expected)
    assert_all_close(second, [2 * array for array in expected])


@kernel_and_xla
@pytest.mark.parametrize("dims", [(1, None, 2), (None, 3, 0), (0, 0, None)])
def test_vmap_over_any_operands(backend, dims):
    first, second = operands(FIELDS, (2,), seed=0), operands(FIELDS, (2,), seed=1)
    mapped = [
        a if dim is None else np.stack([a, b], dim) for a, b, dim in zip(first, second, dims, strict=True)
    ]
    second = [a if dim is None else b for a, b, dim in zip(first, second, dims, strict=True)]
    expected = oracles.products(*first, FIELDS), oracles.products(*second, FIELDS)
    got = jax.jit(jax.vmap(lambda *arrays: products(*arrays, FIELDS, backend), dims))(*mapped)
    assert_all_close(got, [np.stack(pair) for pair in zip(*expected, strict=True)])


@kernel_and_xla
def test_vmap_over_samples_and_weights_in_either_order(backend):
    x, w, y = operands(FIELDS, (3,))
    expected = np.multiply.outer([1, -2], oracles.products(x, w, y, FIELDS)[0])
    mul, weights, samples = functools.partial(local.mul, fields=FIELDS, backend=backend), (None, 0), (0, None)
    for outer, inner in itertools.permutations([weights, samples]):
        got = jax.vmap(jax.vmap(mul, inner), outer)(x, np.stack([w, -2 * w]))
        assert_all_close([got if outer == weights else got.swapaxes(0, 1)], [expected])


def test_the_gradient_of_what_a_population_shares_is_summed():
    x, w, y = operands(FIELDS, (3,))
    scales = np.float32([[1, 2, 3], [4, 5, 6]])
    population = jax.vmap(jax.vmap(lambda w, x: local.mul(x, w, FIELDS), (0, None)), (0, None))
    gradient = jax.grad(lambda x: jnp.sum(population(np.multiply.outer(scales, w), x) * y[None, None]))
    assert_all_close([jax.jit(gradient)(x)], [21 * oracles.products(x, w, y, FIELDS)[1]])


@every_form
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_stays_sharded(fields, backend, axis_type):
    x, w, y = operands(fields, (8,))
    sharded = jax.device_put(x, on_four(axis_type)), w, jax.device_put(y, on_four(axis_type))
    everything = jax.jit(lambda *a: (*by_gradient(*a, fields, backend), local.patches(a[0], fields)))
    program = everything.lower(*sharded).compile()
    got = program(*sharded)
    assert_all_close(got, [*oracles.products(x, w, y, fields), oracles.patches(x, fields)])
    assert [array.addressable_shards[0].data.shape[0] for array in (*got[:2], got[3])] == [2, 2, 2]
    assert not re.search("all-gather|all-to-all", program.as_text())


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_population_stays_sharded(axis_type):
    x, w, y = operands(FIELDS, (2,))
    scales = np.arange(8, dtype=np.float32)
    weights = jax.device_put(np.multiply.outer(scales, w), on_four(axis_type))
    program = jax.jit(jax.vmap(lambda w: local.mul(x, w, FIELDS))).lower(weights).compile()
    got = program(weights)
    assert_all_close([got], [np.multiply.outer(scales, oracles.products(x, w, y, FIELDS)[0])])
    assert got.addressable_shards[0].data.shape[0] == 2
    assert not re.search("all-gather|all-to-all", program.as_text())


def test_a_population_on_a_sharded_batch():
    x, w, y = operands(FIELDS, (8, 2))
    scales = np.float32([1, -2, 3])
    sharded_x, sharded_y = jax.device_put((x, y), on_four(AxisType.Auto))
    population = jax.jit(jax.vmap(lambda x, w, y: by_gradient(x, w, y, FIELDS), (None, 0, None)))
    got = population(sharded_x, np.multiply.outer(scales, w), sharded_y)
    mul, mult, outp = oracles.products(x, w, y, FIELDS)
    assert_all_close(
        got, [np.multiply.outer(scales, mul), np.multiply.outer(scales, mult), np.stack([outp] * 3)]
    )


@every_form
def test_shard_map(fields, backend):
    split, whole = jax.P("batch"), jax.P()
    x, w, y = operands(fields, (8,))
    specs = {"in_specs": (split, whole, split), "out_specs": (split, split, whole)}
    each = functools.partial(by_gradient, fields=fields, backend=backend)
    got = jax.jit(jax.shard_map(each, mesh=on_four(AxisType.Auto).mesh, **specs))(x, w, y)
    assert_all_close(got, oracles.products(x, w, y, fields))


def test_without_jit():
    fields = local.Fields(4, 2, shared=True)
    x, w, y = operands(fields)
    with jax.disable_jit():
        assert_all_close([local.mul(x, w, fields)], oracles.products(x, w, y, fields)[:1])


@pytest.mark.parametrize("fields", [FIELDS, CONVOLVED], ids=["gather", "convolution"])
def test_export_with_a_batch_of_any_size_for_any_platform(fields):
    x, w, y = operands(fields, (3,))
    specs = jax.export.symbolic_args_specs((x, w, y), ("b, ...", "...", "b, ..."))
    function = jax.jit(lambda *arrays: products(*arrays, fields))
    exported = jax.export.export(function, platforms=("cpu", "cuda", "tpu"))(*specs)
    assert_all_close(exported.call(x, w, y), oracles.products(x, w, y, fields))
