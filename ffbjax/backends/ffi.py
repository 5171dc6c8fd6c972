"""A call to a native kernel that XLA can partition over its batch axes, and run in place."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ffbjax.backends import program

_call_p = Primitive("ffbjax_kernel")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *operands, results, **params: results)


def call(
    target: str,
    operands: Sequence[Array],
    shapes: Sequence[tuple[int, ...]],
    *,
    batch_axes: int,
    dtypes: Sequence[Any] | None = None,
    in_place: bool = False,
    **attributes: Any,
) -> list[Array]:
    """Call a registered handler, for results of these shapes.

    Args:
        batch_axes: How many leading axes devices may split. The results agree on their sizes. An operand
            may have 1 where the handler broadcasts it. In a program for several devices the handler then
            sees more batch axes than these, so it must count its own axes from the last.
        dtypes: Of the results. None gives them all the first operand's.
        in_place: Whether the kernel can write its first result over its first operand.
        attributes: NumPy scalars and arrays, and strings, for the handler.
    """
    results = tuple(map(ShapedArray, shapes, dtypes or [operands[0].dtype] * len(shapes)))
    params = {"target": target, "batch_axes": batch_axes, "in_place": in_place}
    return _call_p.bind(*operands, results=results, attributes=lambda: attributes, **params)


def _call_in_shares(
    devices: int, *operands: Array, results: Sequence[ShapedArray], batch_axes: int, **params: Any
) -> list[Array]:
    """The call, with a broadcast operand copied once for each device, and not for each item.

    XLA splits only leading axes that all operands have in full. So an axis on which some are broadcast is
    cut in two: the devices' shares, which stay in front, and the items of a share, which move behind.
    """
    sizes = results[0].shape[:batch_axes]
    shares = [
        size if all(x.shape[axis] == size for x in operands) else math.gcd(size, devices)
        for axis, size in enumerate(sizes)
    ]
    items = [size // share if size != share else 1 for size, share in zip(sizes, shares, strict=True)]
    together = range(2 * batch_axes)
    apart = [*together[::2], *together[1::2]]

    def cut(x: Array) -> Array:
        own = x.shape[batch_axes:]
        halves = [(1, 1) if n == 1 else pair for n, *pair in zip(x.shape, shares, items, strict=False)]
        x = jnp.moveaxis(x.reshape(*np.ravel(halves), *own), apart, together)
        return jnp.broadcast_to(x, (*shares, *x.shape[batch_axes:]))

    wanted = tuple(y.update(shape=(*shares, *items, *y.shape[batch_axes:])) for y in results)
    ys = _call_p.bind(*map(cut, operands), results=wanted, batch_axes=batch_axes, **params)
    return [
        jnp.moveaxis(y, together, apart).reshape(result.shape) for y, result in zip(ys, results, strict=True)
    ]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    devices, batch_axes = program.Devices.of(ctx), params["batch_axes"]
    extra = {}
    if batch_axes and devices > 1:
        arrays: list[Any] = [*ctx.avals_in, *ctx.avals_out]
        if len({array.shape[:batch_axes] for array in arrays}) > 1:
            return mlir.lower_fun(functools.partial(_call_in_shares, devices, **params))(ctx, *operands)
        extra = program.batch_attributes(ctx.avals_in, ctx.avals_out, batch_axes)
    aliases = {0: 0} if params["in_place"] and not program.belongs_to_caller(operands[0]) else None
    rule = jax.ffi.ffi_lowering(params["target"], operand_output_aliases=aliases, extra_attributes=extra)
    return rule(ctx, *operands, **params["attributes"]())


mlir.register_lowering(_call_p, _lower, cacheable=False)
