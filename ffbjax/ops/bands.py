"""Transforms between banded matrices, as a fused primitive whose operands are inputs, down and up."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from ffbjax.backends.base import Transform
from ffbjax.ops.fused import Fused
from ffbjax.ops.transform import transform

EPSILON = 1e-6  # added to a mean square, here and in kernels/cpu/bands.h


def bands(
    inputs: Array, down: Array, up: Array, *, outputs: int, scale: float, backend: str | None = None
) -> Array:
    """With H for the unscaled transform, and ``band(w, x)[i] = Σ_k w[k, i] · x[(i + k) % width]``, y from 0::

        z = inputs + y                                  for each stage
        h = band(up[0], tile(z))                        with one branch, or with two:
        h = (H @ band(up[0], tile(z))) * (H @ band(up[1], tile(z))) / rms(z)
        y += fold(band(down, scale * H @ h))

    Args:
        inputs: (..., size), float32 or float64 like the others.
        down: (depth, taps, width). The width is a power of two from 16 up, and no other size is larger.
        up: (depth, branches, taps, width). One branch needs a depth of 1, and two an output for each input.
        outputs: The size that `fold` gives.
    """
    return BANDS(inputs, down, up, outputs=outputs, scale=scale, backend=backend)


def tile(x: Array, width: int) -> Array:
    """Repeat the last axis until it is `width` long."""
    *batch, size = x.shape
    copies = -(-width // size)
    return jnp.broadcast_to(x[..., None, :], (*batch, copies, size)).reshape(*batch, copies * size)[
        ..., :width
    ]


def _fold(x: Array, size: int) -> Array:
    """The transpose of `tile`."""
    *batch, width = x.shape
    copies = -(-width // size)
    padded = jnp.pad(x, [(0, 0)] * len(batch) + [(0, copies * size - width)])
    return padded.reshape(*batch, copies, size).sum(-2)


@jax.checkpoint  # or a gradient would keep each shifted copy of x
def _band(weights: Array, x: Array) -> Array:
    taps, width = weights.shape[-2:]
    wrapped = jnp.concatenate([x, x[..., : taps - 1]], -1)
    terms = (w * wrapped[..., tap : tap + width] for tap, w in enumerate(jnp.unstack(weights, axis=-2)))
    return functools.reduce(jnp.add, terms)


def _stages(
    inputs: Array, down: Array, up: Array, *, outputs: int, scale: float, backend: str | None
) -> Array:
    rank, width = up.ndim - 4, up.shape[-1]
    down, up = (jnp.expand_dims(jnp.moveaxis(w, rank, 0), range(rank + 1, inputs.ndim)) for w in (down, up))

    def stage(z: Array, down: Array, up: Array) -> Array:
        h, *gates = (_band(branch, tile(z, width)) for branch in jnp.unstack(up, axis=-3))
        if gates:
            left, right = (transform(x, Transform(width), backend=backend) for x in (h, *gates))
            h = left * lax.rsqrt(jnp.mean(z * z, -1, keepdims=True) + EPSILON) * right
        return _fold(_band(down, transform(h, Transform(width, scale), backend=backend)), outputs)

    y = stage(inputs, down[0], up[0])
    if len(up) == 1:
        return y
    return lax.scan(lambda y, own: (y + stage(inputs + y, *own), None), y, (down[1:], up[1:]))[0]


BANDS = Fused("bands", _stages)
