"""Indices into the rows of an array whose last axis stays whole."""

from typing import Any

import jax
import numpy as np
from jax import Array

from ffbjax import checks

Index = tuple[Any, ...]


def of_rows(index: Any, shape: tuple[int, ...]) -> Index:
    """An index for an array of this shape, as an int, array or slice for each axis of rows, and any Nones."""
    entries: list[Any] = []
    for entry in index if isinstance(index, tuple) else (index,):
        is_plain = entry is None or entry is ... or isinstance(entry, slice | int | jax.core.Tracer)
        entries.append(entry if is_plain else _as_array(entry))
    # JAX would clamp an index that is out of range, so NumPy tries those that can be seen.
    seen = [np.zeros([1] * e.ndim, e.dtype) if isinstance(e, jax.core.Tracer) else e for e in entries]
    if any(isinstance(e, jax.core.Tracer) and e.dtype == bool for e in entries):
        raise IndexError("a traced mask gives no fixed number of rows; use jnp.nonzero(mask, size=...)")
    entries = [part for entry in entries for part in _without_masks(entry)]
    missing = [slice(None)] * (len(shape) - sum(entry is not None and entry is not ... for entry in entries))
    place = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    entries[place : place + 1] = missing
    last = entries.pop()
    if not isinstance(last, slice) or last != slice(None):
        raise IndexError(f"codes of shape {shape} keep their last axis whole; dequantize them to index it")
    np.broadcast_to(False, (*shape[:-1], 1))[tuple(seen)]
    return tuple(entries)


def _as_array(entry: Any) -> np.ndarray:
    array = checks.host_array("an index", entry)
    return array.astype(int) if isinstance(entry, list) and not array.size else array


def _without_masks(entry: Any) -> Index:
    if isinstance(entry, bool) or (isinstance(entry, np.ndarray) and entry.dtype == bool and not entry.ndim):
        raise IndexError("True and False are no indices for codes; use None to add an axis")
    return entry.nonzero() if isinstance(entry, np.ndarray) and entry.dtype == bool else (entry,)


def take_broadcast(x: Array, index: Index) -> Array:
    """The rows at `index` of an x whose axes of size 1 broadcast. In the result they still do."""
    sizes = iter(x.shape)

    def own(entry: Any) -> Any:
        if entry is None or next(sizes) != 1:
            return entry
        return slice(None) if isinstance(entry, slice) else np.zeros([1] * np.ndim(entry), np.int32)

    return x[tuple(map(own, index))]
