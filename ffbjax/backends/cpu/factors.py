"""A Hadamard factor in the two forms that `Wht::factor`, in kernels/cpu/wht_job.h, describes."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ffbjax.backends.base import Factor

LEAST_CYCLIC = 200  # the order from which an FFT beats the tables of sums
_CYCLIC_MARK = -1


@functools.lru_cache(maxsize=64)
def packed(factor: Factor | None, dtype: Any) -> NDArray[np.uint8]:
    """For arrays of this dtype."""
    if factor is None:
        return np.zeros(0, np.uint8)
    if factor.cycle and factor.order >= LEAST_CYCLIC:
        return _cyclic(factor, np.promote_types(np.float32, f"float{jnp.finfo(dtype).bits}"))
    negative = np.pad(factor.matrix < 0, ((0, 0), (0, -factor.order % 4))).reshape(-1, 4)
    first = negative[:, :1]
    return np.packbits(np.hstack([negative[:, 1:] ^ first, first]), axis=1, bitorder="little").ravel()


def _cyclic(factor: Factor, real: np.dtype) -> NDArray[np.uint8]:
    """The factor as a convolution over its cycle, and the few terms that this leaves out.

    A step of the cycle is a real number, or the two parts of a complex one. Real numbers need an FFT of
    only half the length, since what wraps around modulo x^size - i is imaginary.
    """
    cycle, order = np.array(factor.cycle), factor.order
    steps, parts = cycle.shape
    size = 1 << (parts * (steps - 1)).bit_length()
    taps = factor.matrix[cycle, cycle[0, 0]] @ 1j ** np.arange(parts)
    slots = 2 * np.arange(steps)[:, None] + np.arange(parts)
    signs = (-1) ** np.add.outer(np.arange(steps), np.arange(parts))  # odd steps are negated, and conjugated

    turns = [np.array([0.25])]  # for each block, the angle of the c in its modulus, x^n - c
    while len(turns[-1]) < size:
        turns.append((turns[-1][:, None] / 2 + [0, 0.5]).ravel())
    twiddles = np.exp(1j * np.pi * np.concatenate([[0], *turns[:-1]]))
    lags = np.arange(1 - steps, steps)
    spectrum = np.exp(2j * np.pi * (np.outer(turns[-1], lags) % 1)) @ taps[lags] / size

    circulant = taps[np.subtract.outer(np.arange(steps), np.arange(steps))]
    outputs = np.zeros((order, 2 * size + order))  # from the slots, and from the inputs that follow them
    outputs[cycle, slots], outputs[:, 2 * size :] = 1, factor.matrix
    for row, column in np.ndindex(parts, parts):
        made = (circulant * 1j ** (column - row)).real * signs[:, column]
        outputs[np.ix_(cycle[:, row], 2 * size + cycle[:, column])] -= made

    term = np.dtype([("weight", real), ("index", np.int16), ("ends_row", np.int16)])
    terms = [np.zeros(2 * size, term)]
    terms[0]["index"] = 2 * size
    terms[0]["weight"][slots], terms[0]["index"][slots] = signs, 2 * size + cycle
    for weights in outputs:
        (used,) = weights.nonzero()
        terms.append(own := np.zeros(len(used) + -len(used) % 4, term))
        own["weight"][: len(used)], own["index"][: len(used)], own["ends_row"][-1] = weights[used], used, 1
    numbers = np.concatenate([twiddles, spectrum]).view(float).astype(real)
    pieces = np.array([_CYCLIC_MARK, size], np.int32), numbers, *terms
    return np.concatenate([piece.view(np.uint8) for piece in pieces])
