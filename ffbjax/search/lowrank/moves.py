"""Moves that are products of random signs, one vector for each axis of a leaf, and their weighted sum."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ffbjax.hashing import mix
from ffbjax.search.lowrank.factored import Term, product
from ffbjax.search.state import Indices

Shape = tuple[int, ...]
BLOCK, FEWEST = 2**21, 64  # numbers in the factors of the children that are summed at once, and children


def is_matrix(shape: Shape) -> bool:
    """Whether it has two axes or more to factor."""
    return math.prod(shape) > max(shape, default=1) and all(shape)


def factor_shapes(shape: Shape, rank: int) -> list[Shape]:
    """A vector is its own one factor."""
    if not is_matrix(shape):
        return [(1, *shape)]
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    return [(rank, *(n if i == axis else 1 for i, n in enumerate(shape))) for axis in axes]


def draw(
    key: PRNGKeyArray, indices: Indices, sizes: Float[Array, "chunk leaves"], shapes: list[list[Shape]]
) -> list[Term]:
    """Each leaf's factors, with a first axis for these children. The first factor is the move's size."""
    first, second = jax.random.key_data(key)
    child, offset, terms = mix(mix(indices.astype(jnp.uint32) + first) ^ second)[:, None], 0, []
    for size, factors in zip(sizes.T, shapes, strict=True):
        term = [size.reshape(-1, *[1] * len(factors[0])) / math.sqrt(factors[0][0])]
        for shape in factors:
            places = jnp.arange(math.prod(shape), dtype=jnp.uint32) + jnp.uint32(offset % 2**32)
            heads = mix(mix(places + second)[None] ^ child).astype(jnp.int32) < 0
            term.append(jnp.where(heads, jnp.array(-1, size.dtype), 1).reshape(len(indices), *shape))
            offset += math.prod(shape)
        terms.append(term)
    return terms


def weighted_sum(
    moves: Callable[[Indices], list[Term]], weights: Float[Array, " children"], shapes: list[list[Shape]]
) -> Float[Array, " size"]:
    """Of `moves(arange(children))`. For each leaf and block of children, that is one matrix product."""
    cuts, numbers = zip(*map(_cut, shapes), strict=True)
    blocks = -(-len(weights) // max(BLOCK // sum(numbers), FEWEST))
    weights = jnp.pad(weights, (0, -len(weights) % blocks)).reshape(blocks, -1)
    indices = jnp.arange(weights.size, dtype=jnp.int32).reshape(blocks, -1)

    def block(indices: Indices, weights: Array) -> list[Array]:
        sums = []
        for (size, *signs), cut in zip(moves(indices), cuts, strict=True):
            size = jnp.repeat(size * weights.reshape(size.shape), signs[0].shape[1], 1)
            left, right = (
                x.reshape(size.size, x.size // size.size)
                for x in map(product, ([size, *signs[:cut]], signs[cut:]))
            )
            sums.append((left.T @ right).ravel())
        return sums

    def add(totals: list[Array], part: tuple[Indices, Array]) -> tuple[list[Array], None]:
        return [*map(jnp.add, totals, block(*part))], None

    if blocks == 1:
        return jnp.concatenate(block(indices[0], weights[0]))
    zeros = [
        jnp.zeros(math.prod(math.prod(shape[1:]) for shape in factors), weights.dtype) for factors in shapes
    ]
    return jnp.concatenate(lax.scan(add, zeros, (indices, weights))[0])


def _cut(factors: list[Shape]) -> tuple[int, int]:
    """Where to cut a term so that its two products are smallest, and how many numbers they hold."""
    lengths = [math.prod(shape[1:]) for shape in factors]
    costs = [math.prod(lengths[:cut]) + math.prod(lengths[cut:]) for cut in range(len(lengths))]
    return int(np.argmin(costs)), factors[0][0] * min(costs)
