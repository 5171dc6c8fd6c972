"""All of an FFB net's layers, as a fused primitive whose operands are inputs, bias and slopes."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from ffbjax.backends.base import Transform
from ffbjax.ops.fused import Fused
from ffbjax.ops.transform import transform

MOST_UNROLLED = 4  # units in a group. XLA's sums over so short an axis are slower than these or a product


def stack(
    inputs: Array, bias: Array, slopes: Array, *, outputs: int, scale: float, backend: str | None = None
) -> Array:
    """Start from ``inputs + bias``; for each layer, activate and then take ``scale`` times the transform.

    Args:
        inputs: (..., width), float32 or float64 like the others. The width is a power of two.
        bias: (width,).
        slopes: (depth, width, group, 2), the negative side first. The group is a power of two.
        outputs: How many of the last layer's units to return.
    """
    return STACK(inputs, bias, slopes, outputs=outputs, scale=scale, backend=backend)


def _activate(x: Array, slopes: Array) -> Array:
    """Each unit's sum over its group of ``x * (negative slope if x < 0, else positive slope)``."""
    *batch, width = x.shape
    group = slopes.shape[-2]
    runs = x.reshape(*batch, width // group, group)
    if group <= MOST_UNROLLED:
        spread = (jnp.repeat(unit, group, -1) for unit in jnp.unstack(runs, axis=-1))
        terms = (x * jnp.where(x < 0, slopes[..., i, 0], slopes[..., i, 1]) for i, x in enumerate(spread))
        return functools.reduce(jnp.add, terms)
    sides = jnp.stack([jnp.where(runs < 0, runs, 0), jnp.where(runs < 0, 0, runs)], -1)
    slopes = slopes.reshape(*slopes.shape[:-3], width // group, group, group, 2)
    return jnp.einsum("...rjs,...rijs->...ri", sides, slopes, precision="highest").reshape(*batch, width)


def _scan(
    inputs: Array, bias: Array, slopes: Array, *, outputs: int, scale: float, backend: str | None
) -> Array:
    """The outputs, one layer at a time."""
    rank = slopes.ndim - 4
    batch_axes = tuple(range(rank, inputs.ndim - 1))
    spec = Transform(inputs.shape[-1], scale)

    def layer(x: Array, own: Array) -> tuple[Array, None]:
        return transform(_activate(x, jnp.expand_dims(own, batch_axes)), spec, backend=backend), None

    per_net = bias + jnp.zeros_like(slopes[..., 0, :, 0, 0])  # the carry needs the nets' shape and sharding
    first = inputs + jnp.expand_dims(per_net, batch_axes)
    return lax.scan(layer, first, jnp.moveaxis(slopes, rank, 0))[0][..., :outputs]


STACK = Fused("stack", _scan)
