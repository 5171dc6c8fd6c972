"""Right answers in NumPy float64, from the definitions. They share no code with what they judge."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray


def transform(
    x: NDArray, *, axis: int = -1, block: int | None = None, factor: NDArray | None = None
) -> NDArray:
    """The orthonormal ``kron(factor, H) @ run``, for each run of `block` elements along an axis."""
    rows = np.moveaxis(x, axis, -1)
    size = block or rows.shape[-1]
    factor = np.ones((1, 1)) if factor is None else factor
    y = factor @ rows.reshape(-1, len(factor), size // len(factor))
    for step in range((size // len(factor)).bit_length() - 1):
        a, b = y.reshape(-1, 2, 1 << step).swapaxes(0, 1)
        y = np.stack([a + b, a - b], axis=1)
    return np.moveaxis(y.reshape(rows.shape), -1, axis) / math.sqrt(size)


def _signs(width: int) -> NDArray:
    """A net's fixed signs: the top bits of SplitMix64, from a seed of 0."""
    z = np.arange(1, width + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> shift) * np.uint64(multiplier)
    return np.where(z >> 63, -1.0, 1.0)


def states(slopes: NDArray, bias: NDArray, x: NDArray) -> list[NDArray]:
    """What enters each layer of a net, and what leaves the last. `slopes` is (depth, width, group, 2)."""
    _, width, group, _ = slopes.shape
    found = [transform(x[:, np.arange(width) % x.shape[1]] * _signs(width)) + bias]
    for layer in slopes.reshape(len(slopes), -1, group, group, 2):
        runs = found[-1].reshape(len(x), -1, group)
        sides = np.stack([np.minimum(runs, 0), np.maximum(runs, 0)], axis=-1)
        found.append(transform(np.einsum("rijs,brjs->bri", layer, sides).reshape(len(x), width)))
    return found


def net(slopes: NDArray, bias: NDArray, out_bias: NDArray, x: NDArray) -> NDArray:
    return states(slopes, bias, x)[-1][:, : len(out_bias)] + out_bias


def net_gradients(
    slopes: NDArray, bias: NDArray, out_bias: NDArray, x: NDArray, dy: NDArray
) -> list[NDArray]:
    """The cotangents of `net`'s four arguments."""
    depth, width, group, _ = slopes.shape
    layers = slopes.reshape(depth, -1, group, group, 2)
    d_layers, d_state = np.zeros_like(layers), np.pad(dy, ((0, 0), (0, width - len(out_bias))))
    for index, state in reversed(list(enumerate(states(slopes, bias, x)[:-1]))):
        runs, d_runs = (array.reshape(len(x), -1, group) for array in (state, transform(d_state)))
        sides = np.stack([runs < 0, runs >= 0], axis=-1)
        d_layers[index] = np.einsum("bri,brjs->rijs", d_runs, runs[..., None] * sides)
        d_state = np.sum(np.einsum("bri,rijs->brjs", d_runs, layers[index]) * sides, -1).reshape(
            len(x), width
        )
    d_x = np.zeros_like(x)
    np.add.at(d_x.T, np.arange(width) % x.shape[1], (transform(d_state) * _signs(width)).T)
    return [d_layers.reshape(slopes.shape), d_state.sum(0), dy.sum(0), d_x]


def _taps(fields: Any) -> Iterator[tuple[Any, Any]]:
    """Indices for each tap of a window: of its weights, and of the padded input's cells that it sees."""
    for tap in itertools.product(*map(range, fields.field_shape)):
        axes = zip(tap, fields.dilation, fields.step, fields.positions, strict=True)
        cells = (slice(t * gap, t * gap + step * count, step) for t, gap, step, count in axes)
        yield (..., *tap), (..., *cells)


def local_products(x: NDArray, w: NDArray, y: NDArray, *, fields: Any, padding: int) -> list[NDArray]:
    """`mul`, `mult` and `outp`, on one batch axis, with as many zeros on every side of the input."""
    x = np.pad(x, [(0, 0)] + [(padding, padding)] * (x.ndim - 1))
    mul, mult, outp = np.zeros_like(y), np.zeros_like(x), np.zeros_like(w)
    shared = tuple(np.flatnonzero(fields.shared))
    for tap, cells in _taps(fields):
        seen, weights = x[cells][..., None], w[tap]
        mul += seen * weights
        mult[cells] += np.sum(y * weights, axis=-1)
        outp[tap] = np.sum(seen * y, axis=0).sum(shared, keepdims=True)
    inside: Any = (..., *(slice(padding, padding + size) for size in fields.input_shape))
    return [mul, mult[inside], outp]
