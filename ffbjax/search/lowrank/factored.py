"""An array of one child: what the population shares, plus a move that is held as factors."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax import Array

Term = list[Array]
"""Stands for the product of its factors, summed over their first axis, the rank. Their other axes are those
of the array, or of length 1."""


class DoesNotFactorError(Exception):
    """An operation needs the array itself."""


@dataclasses.dataclass(frozen=True)
class Factored:
    """`base` plus the `terms`. Under `vmap` over children, `base` is not batched."""

    base: Array
    terms: list[Term]
    leaves: frozenset[int]  # of the params, that it was made from

    @property
    def one(self) -> Array:
        """A factor that changes nothing."""
        return jnp.ones((1,) * (1 + self.base.ndim), self.terms[0][0].dtype)

    def formed(self) -> Array:
        return plus(self.base, [product(term) for term in self.terms])

    def mapped(self, base: Array, function: Callable[[Array], Array]) -> "Factored":
        """With another base, and each factor through a function that does not see the rank."""
        return Factored(base, [[*map(jax.vmap(function), term)] for term in self.terms], self.leaves)


def product(factors: Term) -> Array:
    return functools.reduce(jnp.multiply, factors)


def plus(base: Array, moves: list[Array]) -> Array:
    """`base` plus the moves' sums over the rank, rounded once."""
    return sum((move.sum(0) for move in moves), base.astype(moves[0].dtype)).astype(base.dtype)


def varies(factor: Array, axes: Collection[int]) -> bool:
    return any(factor.shape[1 + axis] > 1 for axis in axes)


def along(term: Term, axes: Collection[int], shape: tuple[int, ...]) -> tuple[Array, Term]:
    """The product of the factors that vary along these axes, at their full lengths; and the other factors."""
    lengths = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    ones = jnp.ones((1, *lengths), term[0].dtype)
    rest = [factor for factor in term if not varies(factor, axes)]
    return product([ones, *(factor for factor in term if varies(factor, axes))]), rest
