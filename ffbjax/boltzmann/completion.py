"""Filling in and continuing a user's clips, for a machine or a stack alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ffbjax import checks
from ffbjax.boltzmann import sampling, units
from ffbjax.boltzmann.rbm import Rbm

Effort = tuple[int, int, int]  # steps, burn-in and chains


def mask(clamp: Any, shape: tuple[int, ...]) -> Array:
    known = checks.array("clamp", False if clamp is None else clamp)
    if known.dtype != bool:
        raise TypeError(f"clamp must be a boolean mask; got {known.dtype}.")
    checks.broadcasts("clamp", known.shape, shape)
    return lax.broadcast_to_rank(known, len(shape))


def fill(layers: Sequence[Rbm], key: Array, v: Any, clamp: Any, effort: Effort) -> Array:
    v = checks.batched("v", v, layers[0].fields.input_shape)
    known = mask(clamp, v.shape)
    v = units.checked(layers[0].units, "v", jnp.where(known, v, jnp.zeros_like(v)))
    counts = map(checks.integer, ("steps", "burn_in", "chains"), effort, (1, 0, 1))
    return sampling.fill(layers, checks.key(key), v, known, *counts)


def extend(
    layers: Sequence[Rbm],
    resized: Callable[[tuple[int, ...]], Sequence[Rbm]],
    key: Array,
    v: Any,
    frames: int,
    effort: Effort,
) -> Array:
    """Lengths change by whole steps of the top machine, so the windows tile as they did.

    Frames that are further back than the machines' own length are left out: no window joins them to new ones.
    """
    *frame, length = layers[0].fields.input_shape
    v, frames = checks.array("v", v, to_float=True), checks.integer("frames", frames)
    if v.ndim <= len(frame) or v.shape[v.ndim - 1 - len(frame) : -1] != tuple(frame):
        raise ValueError(f"v must have shape {(*frame, 'frames')}, after any batch axes; got {v.shape}.")
    v = units.checked(layers[0].units, "v", v)
    stride = math.prod(rbm.fields.step[len(frame)] for rbm in layers)
    needed = max(length, layers[0].fields.axes[-1].span)
    recent = v[..., max(v.shape[-1] - needed, 0) // stride * stride :]
    given = recent.shape[-1]
    total = length + max(-(-(given + frames - length) // stride), 0) * stride
    longer = jnp.pad(recent, [(0, 0)] * (v.ndim - 1) + [(0, total - given)])
    filled = fill(resized((*frame, total)), key, longer, jnp.arange(total) < given, effort)
    return jnp.concatenate([v.astype(filled.dtype), filled[..., given : given + frames]], -1)
