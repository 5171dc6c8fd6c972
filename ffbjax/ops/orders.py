"""The sequency and dyadic orders of a power-of-two transform's outputs.

The matrix is symmetric in every order, so its inverse and its transpose reorder their outputs alike.
"""

from typing import Literal

import jax.numpy as jnp
from jax import Array

Order = Literal["natural", "sequency", "dyadic"]


def reorder(y: Array, order: Order, *, axis: int, length: int) -> Array:
    """Put each run of `length` outputs along an axis, now in natural order, into the given one."""
    if order == "natural":
        return y
    index = jnp.arange(y.shape[axis], dtype=jnp.uint32)
    rank = index % length
    code = rank ^ (rank >> 1) if order == "sequency" else rank  # Gray code
    bits = length.bit_length() - 1
    natural = sum(((code >> bit & 1) << (bits - 1 - bit) for bit in range(bits)), start=index - rank)
    chosen = y.at[(slice(None),) * axis + (natural,)]
    return chosen.get(mode="promise_in_bounds", unique_indices=True)
