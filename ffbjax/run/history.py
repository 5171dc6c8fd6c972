"""What a run keeps of each step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree


class Record(NamedTuple):
    """The info that a step returns, or that of many steps, stacked."""

    loss: Any
    aux: PyTree


class History:
    """The records so far, on the host. Rows are only ever added, so a callback's do not change under it."""

    def __init__(self, record_type: Record) -> None:
        self.rows = jax.tree.map(lambda x: np.empty((0, *x.shape), x.dtype), record_type)

    def write(self, start: int, end: int, *blocks: Record) -> None:
        """Fill rows `start` to `end` with the first records of these blocks."""

        def write(rows: np.ndarray, *new: np.ndarray) -> np.ndarray:
            if end > len(rows):
                rows = np.concatenate([rows[:start], np.empty((end, *rows.shape[1:]), rows.dtype)])
            rows[start:end] = np.concatenate(new)[: end - start]
            return rows

        self.rows = jax.tree.map(write, self.rows, *jax.device_get(blocks))

    def first(self, count: int) -> Record:
        return jax.tree.map(lambda rows: rows[:count], self.rows)


def filled(records: Record, steps: Array, filler: Record) -> Record:
    """A pure run's records have a fixed length, and those after its `steps` become `filler`."""
    if isinstance(records.loss, np.ndarray):
        return records
    ran = jnp.arange(len(records.loss), dtype=jnp.int32) < steps

    def fill(rows: Array, row: Any) -> Array:
        return jnp.where(jnp.expand_dims(ran, range(1, rows.ndim)), rows, jnp.full_like(rows, row))

    return jax.tree.map(fill, records, filler)
