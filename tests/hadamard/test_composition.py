"""The transform under JAX's transformations, shardings and export."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.test_util import check_grads

import ffbjax
from tests import oracles
from tests.helpers import assert_close, collectives_in, kernels_in, normal

SKEW = np.array([[1, 1], [-1, 1]])


@pytest.fixture
def wht(backend):
    return functools.partial(ffbjax.wht, norm="backward", backend=backend)


@pytest.mark.parametrize("options", [{"factor": SKEW}, {"order": "sequency"}], ids=["factor", "order"])
def test_jvp_vjp_and_transpose(wht, options):
    f, x, v = functools.partial(wht, **options), normal(8), normal(8, seed=1)
    matrix = oracles.wht(np.eye(8), axis=0, **options)
    assert_close(jax.jvp(f, (x,), (v,))[1], matrix @ v)
    assert_close(jax.vjp(f, x)[1](v)[0], matrix.T @ v)
    assert_close(jax.linear_transpose(f, x)(v)[0], matrix.T @ v)


@pytest.mark.parametrize(
    ("n", "dtype"), [(12, "float64"), (20, "float64"), (28, "complex128"), (96, "float64")]
)
def test_gradients_match_finite_differences(wht, n, dtype):
    with jax.enable_x64():
        check_grads(jax.jit(lambda x: jnp.sin(wht(x) / n)), (normal(n, dtype=dtype),), order=1)


def test_hessian_through_remat(wht):
    weights, matrix = normal(8), oracles.wht(np.eye(8), axis=0, factor=SKEW)
    f = jax.checkpoint(lambda x: jnp.sum(weights * wht(x, factor=SKEW) ** 2))
    assert_close(jax.jit(jax.hessian(f))(jnp.ones(8)), 2 * matrix.T @ np.diag(weights) @ matrix)


def test_nested_vmap(wht):
    x = normal(3, 8, 5)
    assert_close(jax.vmap(jax.vmap(wht, 1, 1))(x), oracles.wht(x, axis=1))


def test_without_jit(wht):
    with jax.disable_jit():
        assert wht(jnp.arange(1, 5)).tolist() == [10, -2, -4, 0]


@pytest.mark.parametrize("donate", [(), 0])
def test_an_input_that_is_needed_again_survives(wht, donate):
    x = jnp.arange(1.0, 5.0)
    assert jax.jit(lambda x: wht(x) + x, donate_argnums=donate)(x).tolist() == [11, 0, -1, 4]
    assert x.is_deleted() if donate == 0 else x.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("donate", [(), 0])
def test_the_cpu_kernel_needs_no_copy_or_transpose_and_reuses_a_donated_array(on_cpu, axis, donate):
    x = jnp.ones((64, 96))
    address = x.unsafe_buffer_pointer()
    compiled = jax.jit(functools.partial(ffbjax.wht, axis=axis), donate_argnums=donate).lower(x).compile()
    assert not any(op in compiled.as_text() for op in (" copy(", " transpose(", " fusion("))
    assert (compiled(x).unsafe_buffer_pointer() == address) == (donate == 0)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
class TestSharded:
    @pytest.mark.parametrize(("axis", "order"), [(0, "natural"), (1, "natural"), (2, "sequency")])
    def test_batch_axes_need_no_communication(self, wht, devices, kind, axis, order):
        mesh, spec = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=devices), ["a", "b"]
        spec.insert(axis, None)
        x = jax.device_put(normal(4, 8, 16), NamedSharding(mesh, jax.P(*spec)))
        with jax.set_mesh(mesh):
            lowered = jax.jit(functools.partial(wht, axis=axis, order=order)).lower(x)
            y = lowered.compile()(x)
        assert collectives_in(lowered) == set()
        assert y.sharding.is_equivalent_to(x.sharding, 3)
        assert_close(y, oracles.wht(x, axis=axis, order=order))

    @pytest.mark.parametrize("axis", [0, 1])
    def test_whole_blocks_need_no_communication(self, wht, devices, kind, axis):
        mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=devices)
        x = jax.device_put(normal(32, 48), NamedSharding(mesh, jax.P("a", "b")))
        lowered = jax.jit(functools.partial(wht, axis=axis, block=8)).lower(x)
        assert collectives_in(lowered) == set()
        assert_close(lowered.compile()(x), oracles.wht(x, axis=axis, block=8))

    @pytest.mark.parametrize(
        ("order", "expected"), [("natural", [10, -2, -4, 0]), ("dyadic", [10, -4, -2, 0])]
    )
    def test_the_transformed_axis(self, wht, devices, kind, order, expected):
        mesh = jax.make_mesh((2,), ("a",), (kind,), devices=devices[:2])
        x = jax.device_put(jnp.arange(1.0, 5.0), NamedSharding(mesh, jax.P("a")))
        assert wht(x, order=order).tolist() == expected
        assert ffbjax.wht_step(x, norm="backward").tolist() == [3, 7, -1, -1]


def test_shard_map_and_its_gradient(wht, devices):
    mesh, x = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=devices), normal(8, 16)
    f = jax.shard_map(
        functools.partial(wht, order="dyadic"), mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a")
    )
    assert_close(f(x), oracles.wht(x, order="dyadic"))
    assert_close(jax.jit(jax.grad(lambda x: jnp.sum(f(x) ** 2)))(x), 32 * x)


@pytest.mark.parametrize("platforms", [("cpu",), ("cuda",), ("tpu",), ("cpu", "cuda", "tpu")], ids="+".join)
def test_an_export_holds_no_kernel(platforms):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 24"), jnp.float32)
    exported = jax.export.export(jax.jit(ffbjax.wht), platforms=platforms)(shape)
    assert "custom_call @ffbjax" not in exported.mlir_module()
    if "cpu" in platforms:
        x = jax.device_put(normal(3, 24), jax.devices("cpu")[0])
        assert_close(exported.call(x), oracles.wht(x, factor=ffbjax.hadamard_matrix(12)) / np.sqrt(24))


def test_the_platform_compiled_for_decides_the_back_end(on_cpu):
    traced = jax.jit(ffbjax.wht).trace(jnp.ones(8))
    assert kernels_in(traced.lower(lowering_platforms=("cpu",))) == ["ffbjax_cpu_wht"]
    for_tpu = traced.lower(lowering_platforms=("tpu",))
    assert kernels_in(for_tpu) == [] and "HIGHEST" in for_tpu.as_text()
    with pytest.raises(RuntimeError, match="runs on the cpu platform"):
        jax.jit(functools.partial(ffbjax.wht, backend="cpu")).trace(jnp.ones(8)).lower(
            lowering_platforms=("tpu",)
        )
