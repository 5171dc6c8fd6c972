"""What our primitives share: eager evaluation, and a lowering that picks the back end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from ffbjax.backends.choice import pick
from ffbjax.backends.program import Devices


def _longest_row(*operands: ShapedArray, **params: Any) -> int:
    return max((size for x in operands for size in x.shape[-1:] if isinstance(size, int)), default=1)


def define(
    name: str,
    abstract_eval: Callable[..., Any],
    implement: Callable[..., Any],
    *,
    multiple_results: bool = False,
    length: Callable[..., int] = _longest_row,
) -> Primitive:
    """A primitive with a ``backend`` parameter, run by ``implement(back_end, devices, *operands, **params)``.

    ``implement`` is an ordinary JAX function. It is traced at lowering, when the platform and the number
    of devices are known, on arrays without shardings: those are `abstract_eval`'s business alone.
    `length` takes the same arguments as `abstract_eval`, and says how long the primitive's transforms are.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(abstract_eval)

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, **params))

    @primitive.def_impl
    def evaluate(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    def lower(ctx: mlir.LoweringRuleContext, *operands: Any, backend: str | None, **params: Any) -> Any:
        platform = " and ".join(ctx.platforms or ctx.module_context.platforms)  # no kernel suits several
        for_export = ctx.module_context.lowering_parameters.for_export
        chosen = pick(backend, platform, for_export=for_export, length=length(*ctx.avals_in, **params))
        function = functools.partial(implement, chosen, Devices.of(ctx), **params)
        plain = ctx.replace(avals_in=_plain(ctx.avals_in), avals_out=_plain(ctx.avals_out))
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            results = mlir.lower_fun(function, multiple_results)(plain, *operands)
        return [lower_with_sharding_in_types(ctx, *pair) for pair in zip(results, ctx.avals_out, strict=True)]

    # Not cached, so that a kernel sees its true operand and can tell whether to overwrite it.
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


def varying_alike(*operands: Array) -> list[Array]:
    """Under `shard_map`, all of a primitive's operands must vary over the same mesh axes."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    missing = [tuple(sorted(frozenset().union(*varying) - own, key=str)) for own in varying]
    return [jax.lax.pcast(x, axes, to="varying") for x, axes in zip(operands, missing, strict=True)]


def batch_in_front(prim: Primitive, operands: Any, mapped: Any, **params: Any) -> tuple[Any, Any]:
    """The rule for `vmap` where leading axes broadcast: a mapped axis is one more of them."""
    pairs = zip(operands, mapped, strict=True)
    results = prim.bind(
        *(x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs), **params
    )
    return results, [0] * len(results) if prim.multiple_results else 0


def sum_to(cotangent: Array, aval: ShapedArray) -> Array:
    """The transpose of broadcasting from `aval`."""
    broadcast = [axis for axis, size in enumerate(aval.shape) if size != cotangent.shape[axis]]
    total = jnp.sum(cotangent, broadcast, keepdims=True)
    return (
        total if jax.typeof(total).sharding.spec == aval.sharding.spec else jax.reshard(total, aval.sharding)
    )


def explicit_sharding(x: Array) -> NamedSharding | None:
    """The `out_sharding` that leaves a permutation of x sharded as x is."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def joint_sharding(operands: Sequence[ShapedArray], rank: int, *rest: Any) -> NamedSharding:
    """The explicit sharding of `rank` leading axes that broadcast, and then of the `rest`."""
    specs = [operand.sharding.spec for operand in operands]
    axes = [next((spec[axis] for spec in specs if spec[axis]), None) for axis in range(rank)]
    mesh = max((operand.sharding.mesh for operand in operands), key=lambda mesh: not mesh.empty)
    return NamedSharding(mesh, PartitionSpec(*axes, *rest))


def keeping_batch_sharding(function: Callable[..., Any], batch_rank: int, *operands: Array) -> Any:
    """Call `function`. On a mesh with explicit axes, its result is sharded as the first operand's batch."""
    for operand in operands:
        if (mesh := jax.typeof(operand).sharding.mesh).explicit_axes:
            spec = PartitionSpec(*tuple(jax.typeof(operands[0]).sharding.spec)[:batch_rank])
            with jax.sharding.use_abstract_mesh(mesh):
                sharding = NamedSharding(mesh, spec)
                return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)(
                    *operands
                )
    return function(*operands)


def _plain(avals: Any) -> list[ShapedArray]:
    return [ShapedArray(aval.shape, aval.dtype) for aval in avals]
