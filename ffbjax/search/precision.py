"""Keeping rounding from making unequal losses tie, or a child score better than it is.

A strategy sees floats of 32 bits. Losses may be integers, or from outside JAX float64. Those are compared as
they are, and a strategy gets stand-ins in the same order.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ffbjax import checks


def narrowed(values: Array, dtype: Any) -> Array:
    """`values.astype(dtype)`. XLA would skip that rounding wherever the result is widened again."""
    narrow, wide = jnp.finfo(dtype), jnp.finfo(values.dtype)
    rounded = lax.reduce_precision(values, wide.nexp, narrow.nmant)
    if narrow.nexp < wide.nexp:
        spacing = float(narrow.smallest_subnormal)
        rounded = jnp.where(abs(values) < float(narrow.tiny), jnp.round(values / spacing) * spacing, rounded)
    return rounded.astype(dtype)


def widened(losses: Array, least: Any) -> Array:
    """Losses in 32 bits or more, and floats in at least the dtype `least`. NaN and -inf become inf."""
    if not jnp.issubdtype(losses.dtype, jnp.floating):
        return losses if losses.dtype.itemsize >= 4 else losses.astype(jnp.int32)
    if losses.dtype.itemsize < 4:
        losses = narrowed(losses.astype(jnp.float32), losses.dtype)
    losses = losses.astype(jnp.float64 if jnp.float64 in (losses.dtype, least) else jnp.float32)
    return jnp.where(jnp.isfinite(losses), losses, jnp.inf)


def stand_ins(losses: Array, parent: Array, dtype: Any) -> tuple[Array, Array]:
    """Floats for a strategy. Integers that `dtype` would merge become their excess over the lowest."""
    if jnp.issubdtype(losses.dtype, jnp.floating):
        return losses, parent
    both = jnp.append(losses, parent)
    floats, excess = both.astype(dtype), (both - both.min()).astype(f"uint{8 * both.dtype.itemsize}")
    both = jnp.where(abs(floats).max() < 2.0 ** jnp.finfo(dtype).nmant, floats, excess.astype(dtype))
    return both[:-1], both[-1]


def join_integer(loss: Array, remainder: Array, dtype: Any) -> Array:
    """`join`, under `jit`, of a loss that is an integer."""
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        return loss.astype(dtype)
    current = jnp.isfinite(loss) & (loss + remainder.astype(loss.dtype) == loss)
    return jnp.ceil(loss).astype(dtype) + jnp.where(current, remainder, 0).astype(int).astype(dtype)


def split_integer(exact: Array, dtype: Any) -> tuple[Array, Array]:
    """`split`, under `jit`, of an integer."""
    loss = lax.optimization_barrier(exact.astype(dtype))
    return loss, (exact - loss.astype(exact.dtype)).astype(f"int{8 * exact.dtype.itemsize}").astype(dtype)


def on_host(name: str, losses: Any) -> np.ndarray:
    """In NumPy's longest floats, with inf for those that failed."""
    array = checks.host_array(name, losses)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, not {array.dtype}")
    wide: np.ndarray = array.astype(np.longdouble if array.dtype.kind in "iu" else np.float64)
    return np.where(np.isfinite(wide), wide, np.inf).astype(np.longdouble)


def split(exact: Any, dtype: Any) -> tuple[Array, float]:
    """A loss in `dtype`, and the remainder that it lacks. If it overflows, that is all of it."""
    loss = rounded(exact, dtype)
    remainder = exact - np.nan_to_num(loss, posinf=0, neginf=0) if np.isfinite(exact) else 0
    return jnp.asarray(loss), float(remainder)


def join(loss: Any, remainder: Any) -> Any:
    """The inverse of `split`, unless the loss has been replaced since."""
    loss = np.asarray(loss)
    exact = np.longdouble(np.nan_to_num(loss, posinf=0, neginf=0)) + float(remainder)
    return exact if rounded(exact, loss.dtype) == loss else on_host("the state's loss", loss)


def stand_ins_on_host(losses: np.ndarray, dtype: Any) -> np.ndarray:
    """The losses if `dtype` keeps them apart, or else their excess over the lowest, or else their ranks."""
    finite = np.isfinite(losses)
    distinct, ranks = np.unique(losses, return_inverse=True)
    with np.errstate(all="ignore"):
        for values in (losses, losses - distinct[0]):
            narrow = rounded(values, dtype)
            if len(np.unique(narrow)) == len(distinct) and np.isfinite(narrow[finite]).all():
                return narrow
    return np.where(finite, ranks, np.inf).astype(dtype)


def rounded(values: Any, dtype: Any) -> np.ndarray:
    """As XLA will see them: it flushes subnormal numbers to zero."""
    with np.errstate(over="ignore"):
        narrow = np.asarray(values).astype(dtype)
    return np.where(np.abs(narrow) < np.finfo(dtype).tiny, np.zeros_like(narrow), narrow)
