"""Which lengths have a transform, and with which Hadamard factor."""

import functools
import itertools

import jax
import numpy as np
from numpy.typing import ArrayLike

from ffbjax import checks
from ffbjax.backends import Factor
from ffbjax.hadamard import paley

LARGEST_FACTOR = 1024
LARGEST_FAST_FACTOR = 64  # a factor costs a quarter of its order in additions an element


def is_power_of_two(n: int) -> bool:
    return n > 0 and n & (n - 1) == 0


def _order(n: int) -> int | None:
    """The smallest m with a built-in matrix such that n = m · 2^k."""
    if is_power_of_two(n):
        return 1
    odd = n // (n & -n)
    orders = itertools.takewhile(lambda m: m <= min(n, LARGEST_FACTOR), (odd << k for k in itertools.count()))
    return next(filter(paley.exists, orders), None)


@functools.cache
def _paley_factor(order: int) -> Factor:
    return Factor.of(paley.matrix(order), paley.cycle(order))


def built_in_factor(n: int) -> Factor | None:
    """The factor for a positive length: None for a power of two. Raises if there is no transform."""
    if order := _order(n):
        return _paley_factor(order) if order > 1 else None
    orders = [m for m in range(1, LARGEST_FAST_FACTOR + 1) if _order(m) == m]
    lengths = [m << k for m in orders for k in range(n.bit_length() + 1)]
    below, above = max(size for size in lengths if size < n), min(size for size in lengths if size > n)
    block = n & -n
    example = f" (block={block} divides it)" if block > 1 else ""
    raise ValueError(
        f"there is no built-in Hadamard matrix of length {n}. Among the fast ones, the nearest lengths are "
        f"{below} and {above}: pad to one yourself, transform shorter runs with block={example}, or pass "
        "your own factor=. If any orthogonal mixing will do, ffbjax.rotate takes every length"
    )


def has_transform(n: int) -> bool:
    return _order(n) is not None


def run_length(size: int, block: int | None) -> int:
    """The length of what is transformed together along an axis, given a positive `block` or None."""
    if not isinstance(size, int) and block is None:
        raise ValueError(f"the transformed axis needs a fixed length or block=, but has the symbolic {size}")
    if block and size % block:
        raise ValueError(f"block={block} must be positive and divide the axis's length, {size}")
    if (block or size) < 1:
        raise ValueError(f"there is no transform of length {size}; only the other axes may be empty")
    return block or size


def checked_factor(matrix: ArrayLike) -> Factor:
    """A user's factor, once it is known to be a Hadamard matrix."""
    if isinstance(matrix, jax.core.Tracer):
        raise TypeError(
            "factor= must be known when tracing: pass a NumPy array, and not as an argument of jit"
        )
    matrix = checks.host_array("factor=", matrix)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.size == 0:
        raise ValueError(f"factor= must be a square matrix, but has shape {matrix.shape}")
    if not np.all((matrix == 1) | (matrix == -1)):
        raise ValueError("factor= must have only the entries 1 and -1; norm= does the scaling")
    return _orthogonal(Factor.of(np.where(matrix == 1, 1, -1)))


@functools.lru_cache(maxsize=64)
def _orthogonal(factor: Factor) -> Factor:
    rows = factor.matrix.astype(np.float64)
    if len(pairs := np.argwhere(np.triu(rows @ rows.T, 1))):
        first, second = pairs[0]
        raise ValueError(
            f"factor= is not a Hadamard matrix: its rows {first} and {second} are not orthogonal"
        )
    return factor
