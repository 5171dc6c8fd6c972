"""The products of `ffbjax.ops.products` in plain JAX, on a chunk of rows at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ffbjax.backends.base import Backend
from ffbjax.ops import codes, rotation
from ffbjax.ops.rotation import Rotation

product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@dataclasses.dataclass(frozen=True)
class Reader:
    """Rows as numbers, in a basis of their own.

    Attributes:
        read: Gives `count` rows from `start` on.
        turn: Takes vectors into that basis, or back if `inverse`.
        room: The numbers that reading a row takes.
    """

    read: Callable[[Any, int], Array]
    turn: Callable[[Array, bool], Array]
    batch: tuple[int, ...]
    rows: int
    room: int

    def reduce(self, part: Callable[..., Any], merge: Callable[..., Any], count: int, least: int = 1) -> Any:
        """Folds ``merge(total, part(start, rows), start)`` over chunks of at least `least` rows.

        The first takes the rows that are left over, and gets None as `total`. There are `count` vectors.
        """
        chunk = min(self.rows, max(least, codes.CHUNK // math.prod(self.batch) // max(self.room, count)))
        first = chunk + self.rows % chunk
        total = merge(None, part(0, self.read(0, first)), 0)

        def step(index: Array, total: Any) -> Any:
            start = first + index * chunk
            return merge(total, part(start, self.read(start, chunk)), start)

        return total if first == self.rows else lax.fori_loop(0, (self.rows - first) // chunk, step, total)


@dataclasses.dataclass(frozen=True)
class Rows:
    backend: Backend
    packed: Array
    roots: Array
    keys: Array
    spec: Rotation
    rounds: int
    bits: int

    def read_by(self, work: Callable[[Reader], Any], batch: tuple[int, ...]) -> Any:
        """Rows that share a key stay rotated. Others are decoded."""
        if self.keys.shape[-2] == 1:
            return work(self._rotated(self.keys[..., 0, :], batch))
        key, shared = codes.common_key(self.keys, self.roots)
        return lax.cond(shared, lambda: work(self._rotated(key, batch)), lambda: work(self._decoded(batch)))

    @property
    def _size(self) -> int:
        return self.roots.shape[-1] * self.spec.length

    def _chunk(self, start: Any, count: int, *arrays: Array) -> list[Array]:
        return [lax.dynamic_slice_in_dim(x, start, count, x.ndim - 2) for x in arrays]

    def _rotated(self, key: Array, batch: tuple[int, ...]) -> Reader:
        signs = self.spec.draw(jnp.broadcast_to(key, (*batch, 2)), self.rounds, self._size, self.backend.name)

        def read(start: Any, count: int) -> Array:
            packed, roots = self._chunk(start, count, self.packed, self.roots)
            runs = codes.unpack(packed, roots, self.spec.length, self.bits) * roots[..., None]
            return runs.reshape(*roots.shape[:-1], self._size)

        def turn(x: Array, inverse: bool) -> Array:
            x = jnp.broadcast_to(x, (*batch, *x.shape[-2:]))
            return rotation.implement(self.backend, 1, x, signs, spec=self.spec, inverse=inverse)

        return Reader(read, turn, batch, self.roots.shape[-2], self._size)

    def _decoded(self, batch: tuple[int, ...]) -> Reader:
        def read(start: Any, count: int) -> Array:
            own = self._chunk(start, count, self.packed, self.roots, self.keys)
            packed, roots, keys = (jnp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in own)
            options: dict[str, Any] = {"spec": self.spec, "rounds": self.rounds, "bits": self.bits}
            return codes.decode(packed, roots, keys, **options, dtype=roots.dtype, backend=self.backend.name)

        return Reader(
            read, lambda x, inverse: x, batch, self.roots.shape[-2], codes.room(self.spec, self._size)
        )


def score(vectors: Array, reader: Reader) -> Array:
    turned = reader.turn(vectors, False)

    def place(total: Array | None, scores: Array, start: Any) -> Array:
        if total is None:
            total = jnp.zeros((*reader.batch, reader.rows, vectors.shape[-2]), scores.dtype)
        return lax.dynamic_update_slice_in_dim(total, scores, start, total.ndim - 2)

    return reader.reduce(lambda start, rows: product(rows, turned.mT), place, vectors.shape[-2])


def combine(weights: Array, reader: Reader) -> Array:
    def part(start: Any, rows: Array) -> Array:
        return product(lax.dynamic_slice_in_dim(weights, start, rows.shape[-2], weights.ndim - 1), rows)

    total = reader.reduce(
        part, lambda total, sums, _: sums if total is None else total + sums, weights.shape[-2]
    )
    return reader.turn(total, True)


def nearest(vectors: Array, reader: Reader, *, k: int, euclidean: bool) -> tuple[Array, Array]:
    turned = reader.turn(vectors, False)

    def part(start: Any, rows: Array) -> tuple[Array, Array]:
        costs = -product(turned, rows.mT)
        if euclidean:
            costs = jnp.sum(turned**2, -1)[..., None] + jnp.sum(rows**2, -1)[..., None, :] + 2 * costs
        return least(
            k, costs, lax.broadcasted_iota(jnp.int32, costs.shape, costs.ndim - 1) + jnp.int32(start)
        )

    def merge(best: Any, found: Any, _: Any) -> Any:
        return (
            found
            if best is None
            else least(k, *(jnp.concatenate(pair, -1) for pair in zip(best, found, strict=True)))
        )

    return reader.reduce(part, merge, vectors.shape[-2], least=k)


def least(k: int, costs: Array, indices: Array) -> tuple[Array, Array]:
    """The k least costs along the last axis, and their indices. NaN comes last, and ties go to the first."""
    _, places = lax.top_k(jnp.where(jnp.isnan(costs), -jnp.inf, -costs), k)
    return jnp.take_along_axis(costs, places, -1), jnp.take_along_axis(indices, places, -1)
