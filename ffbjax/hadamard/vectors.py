"""Elements along several axes as vectors along the last one, and back."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from ffbjax.ops.primitive import explicit_sharding


def gather(x: Array, axes: tuple[int, ...], block: int | None) -> Array:
    """`axes` merged into a last one, in row-major order. With `block`, one whole tile follows another."""
    if len(axes) == 1:
        return jnp.moveaxis(x, axes[0], -1)
    if sharding := explicit_sharding(x):
        spec = jax.P(*(None if axis in axes else names for axis, names in enumerate(sharding.spec)))
        x = jax.reshard(x, sharding.update(spec=spec))
    shape, order = _tiles(x.shape, axes, block)
    batch = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return x.reshape(shape).transpose(order).reshape(*batch, math.prod(x.shape[axis] for axis in axes))


def scatter(vectors: Array, like: Array, axes: tuple[int, ...], block: int | None) -> Array:
    """The inverse of `gather`, given its input."""
    if len(axes) == 1:
        return jnp.moveaxis(vectors, -1, axes[0])
    shape, order = _tiles(like.shape, axes, block)
    tiles = jnp.moveaxis(vectors.reshape([shape[axis] for axis in order]), range(len(order)), order)
    return tiles.reshape(like.shape, out_sharding=explicit_sharding(like))


def _tiles(shape: tuple[int, ...], axes: tuple[int, ...], block: int | None) -> tuple[list[int], list[int]]:
    """The shape with each of `axes` cut into blocks, and the order that puts a tile's own axes last."""
    cut: list[tuple[int, int]] = []  # each a size, and how late it comes
    for axis, size in enumerate(shape):
        cut += [(size // (block or size), 1), (block or size, 2)] if axis in axes else [(size, 0)]
    return [size for size, _ in cut], sorted(range(len(cut)), key=lambda axis: cut[axis][1])
