"""Between a model's weights and the one vector that a strategy searches."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float

from ffbjax import checks
from ffbjax.run.model import Model
from ffbjax.run.tracing import compiled
from ffbjax.search.precision import narrowed

Vector = Float[Array, " size"]
FEW_LEAVES = 8  # that compile quickly even with a kernel each


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Flattener:
    """The shapes and dtypes of the leaves, in order. The vector is float32 unless some leaf is float64."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Any, ...]

    @classmethod
    def of(cls, model: Model) -> Self:
        for path, leaf in zip(model.paths, model.weights, strict=True):
            if jnp.iscomplexobj(leaf):
                raise checks.WrongKindError(
                    f"params{jax.tree_util.keystr(path)} is complex, and a search needs real numbers; "
                    "hold its real and imaginary parts as two leaves, or pass it in args to leave it alone"
                )
        return cls(tuple(leaf.shape for leaf in model.weights), tuple(leaf.dtype for leaf in model.weights))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64 if np.float64 in self.dtypes else np.float32)

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *self.sizes[:-1]], dtype=np.int32)

    def ravel(self, leaves: Sequence[Array]) -> Float[Array, "*batch size"]:
        """All of `leaves` in one vector, keeping any leading axes."""
        batch = leaves[0].shape[: leaves[0].ndim - len(self.shapes[0])]
        pieces = zip(leaves, self.sizes, strict=True)
        return jnp.concatenate([leaf.astype(self.dtype).reshape(*batch, size) for leaf, size in pieces], -1)

    def unravel(self, vectors: Float[Array, "*batch size"]) -> list[Array]:
        """The inverse of `ravel`. A value too large for its leaf's dtype becomes the largest that fits."""
        leaves, few = [], len(self.shapes) <= FEW_LEAVES
        pieces = (
            self._split(vectors)
            if few
            else lax.platform_dependent(vectors, cpu=self._slice, default=self._split)
        )
        for piece, shape, dtype in zip(pieces, self.shapes, self.dtypes, strict=True):
            largest = float(jnp.finfo(dtype).max)
            fitting = piece if dtype == self.dtype else narrowed(jnp.clip(piece, -largest, largest), dtype)
            leaves.append(fitting.reshape(vectors.shape[:-1] + shape))
        return leaves

    leaves = compiled(unravel)

    def _split(self, vectors: Array) -> list[Array]:
        return list(lax.split(vectors, self.sizes, axis=vectors.ndim - 1))

    def _slice(self, vectors: Array) -> list[Array]:
        """`_split`, at offsets that XLA cannot see. On a CPU it would compile a kernel for each one."""
        with set_xla_metadata(inlineable="false"):
            vectors, starts = jax.jit(lambda *same: same)(vectors, [*self.starts])
        cut = functools.partial(lax.dynamic_slice_in_dim, vectors, axis=-1, allow_negative_indices=False)
        return [*map(cut, starts, self.sizes)]

    def rounded(self, vectors: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        """The vectors as their leaves hold them."""
        return vectors if {*self.dtypes} == {self.dtype} else self.ravel(self.unravel(vectors))

    def magnitudes(self, vector: Vector) -> Vector:
        """Each leaf's mean magnitude, zeros aside. A leaf of zeros takes that of the others, or else 1."""
        values, sizes, starts = jnp.abs(vector), np.array(self.sizes), self.starts
        overall, means = _mean_of_nonzeros(values, 1), jnp.zeros(len(sizes), vector.dtype)
        for size in set(self.sizes) - {0}:  # leaves of one size together, so that many compile quickly
            (alike,) = np.nonzero(sizes == size)
            rows = jax.vmap(lax.dynamic_slice_in_dim, (None, 0, None))(values, starts[alike], size)
            means = means.at[alike].set(_mean_of_nonzeros(rows, overall))
        return spread(means, self.sizes)


def spread(values: Float[Array, " leaves"], sizes: Sequence[int]) -> Vector:
    """Each leaf's value, once for each of its parameters."""
    ends, places = np.cumsum(sizes, dtype=np.int32), jnp.arange(sum(sizes), dtype=jnp.int32)
    return values[jnp.searchsorted(ends[:-1], places, side="right", method="scan_unrolled")]


def _mean_of_nonzeros(values: Array, otherwise: Any) -> Array:
    count = jnp.sum(values > 0, -1, values.dtype)
    return jnp.where(count > 0, values.sum(-1) / count, otherwise)
