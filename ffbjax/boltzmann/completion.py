"""Filling in and continuing a user's clips, for a machine or a stack alike."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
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
    """A window slides along by the top machine's step, so that the fields tile as they do on the clip.

    To fill many frames at once would leave the chain far from any data, where a machine has learned nothing.
    """
    *frame, length = layers[0].fields.input_shape
    v, frames = checks.array("v", v, to_float=True), checks.integer("frames", frames)
    if v.ndim <= len(frame) or v.shape[v.ndim - 1 - len(frame) : -1] != tuple(frame):
        raise ValueError(f"v must have shape {(*frame, 'frames')}, after any batch axes; got {v.shape}.")
    axes = [rbm.fields.axes[len(frame)] for rbm in layers]
    if not all(axis.shared for axis in axes):
        raise ValueError("extend needs fields that are shared along the last axis; with others, use fill.")
    stride, reach = 1, 0  # a new frame shares hidden units with so many before it
    for axis in axes:
        stride, reach = stride * axis.step, reach + (axis.span - 1) * stride

    def tiling(least: int) -> int:
        return least + (length - least) % stride

    v = units.checked(layers[0].units, "v", v).astype(layers[0].params["weights"].dtype)
    width, given = tiling(reach + stride), v.shape[-1]
    first = max(tiling(given + 1), width) - given  # frames that the first window adds
    sized, batch = resized((*frame, width)), [(0, 0)] * (v.ndim - 1)
    keys = jax.random.split(checks.key(key), 1 + max(-(-(frames - first) // stride), 0))

    def filled(past: Array, key: Array, count: int) -> tuple[Array, Array]:
        window = jnp.pad(past[..., past.shape[-1] + count - width :], [*batch, (0, count)])
        window = fill(sized, key, window, jnp.arange(width) < width - count, effort)
        return window, window[..., width - count :]

    window, nearest = filled(v, keys[0], first)
    _, further = lax.scan(functools.partial(filled, count=stride), window, keys[1:])
    further = jnp.moveaxis(further, 0, -2).reshape(*v.shape[:-1], len(further) * stride)
    return jnp.concatenate([v, nearest, further], -1)[..., : given + frames]
