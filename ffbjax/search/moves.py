"""Mutations from the rows of a Hadamard matrix, so that one transform sums them over a whole population.

Each generation gives parameter j two columns, `sign[j]` and `length[j]`. With H of order 4K, where K is the
first power of two that holds the pairs, child i moves it by

    H[2K + i, sign[j]] · (1 if H[2K + i, length[j]] > 0 else LONG)

Children 2p and 2p + 1 differ only in the lowest bit of their rows. So they are mirror images if every `sign`
is odd and every `length` is even. In other generations every `length` is 0, and all moves are ±1.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt, UInt32

from ffbjax.hadamard import wht
from ffbjax.hashing import mix
from ffbjax.search.evidence import Flag, Mutants
from ffbjax.search.flat import Vector
from ffbjax.search.state import Indices

LONG = 4  # a long move in short ones; a power of two, so that a child has the same bits wherever it is drawn
RMS = math.sqrt((1 + LONG**2) / 2)  # of mirrored moves

Columns = UInt[Array, "2 size"]  # `sign` and `length`


def choose(
    seed: UInt32[Array, " 2"], generation: Int[Array, ""], size: int, pairs: int, mirrored: Flag
) -> Columns:
    """Random columns, whose signs are all different within each block of as many as there are directions.

    The signs are kept for a cycle of generations, in which only whole blocks flip. So those generations take
    their turns through the rows of one large Hadamard matrix, and no direction is measured twice.
    """
    count, generation = _columns(pairs), generation.astype(jnp.uint32)
    index, odd = jnp.arange(size, dtype=jnp.uint32), mirrored.astype(jnp.uint32)

    def shuffled(time: Array, stream: int, bits: Any) -> tuple[Array, Array]:
        """A coin for each parameter, and its place in its block of 2^bits."""
        word = mix(mix(2 * time + stream + seed[0]) ^ seed[1])
        block = mix(mix((index >> bits) + word) ^ seed[0])
        return mix(mix(index + seed[1]) ^ word) & 1, index * (block >> 16 | 1) + block

    bits = count.bit_length() - odd
    cycle = jnp.maximum(_columns(-(-size // count)) >> (1 - odd), 1)
    coins, places = shuffled(generation // cycle, 0, bits)
    coins ^= jax.lax.population_count(index >> bits & generation % cycle) & 1
    places ^= mix(generation ^ seed[0])  # or the same parameters would keep the column that measures nothing
    sign = 2 * count * coins + (places << odd | odd) % (2 * count)
    coins, places = shuffled(generation, 1, count.bit_length() - 1)
    length = odd * 2 * (count * coins + places % count)
    return jnp.stack([sign, length]).astype(jnp.uint16 if 4 * count <= 2**16 else jnp.uint32)


def of_children(columns: Columns, indices: Indices, pairs: int, dtype: Any) -> Float[Array, "chunk size"]:
    """±1 or ±LONG for each parameter of each child."""
    rows = (indices + 2 * _columns(pairs)).astype(columns.dtype)[:, None]
    negative, long = (jax.lax.population_count(rows & column[None]) & 1 == 1 for column in columns)
    lengths = jnp.where(long, jnp.array(LONG, dtype), 1)
    return jnp.where(negative, -lengths, lengths)


def estimate(columns: Columns, weights: Mutants) -> tuple[Vector, Vector]:
    """The moves' sum by weights scaled to norm 1, and the curvature, whose variance is 1 under mere noise."""
    count, (plus, minus) = _columns(len(weights) // 2), weights.reshape(-1, 2).T
    norm, even = jnp.sqrt(jnp.sum(plus**2 + minus**2)), jnp.linalg.norm(plus + minus)
    norm = jnp.where(norm > 0, norm, 1)
    sums = wht(jnp.pad(weights, (2 * count, 2 * count - len(weights))), norm="backward")
    # A move is the sum of two entries of H, since the product of two columns is a third.
    sign, length = columns.astype(jnp.int32)
    direction = (LONG + 1) / 2 * sums[sign] - (LONG - 1) / 2 * sums[sign ^ length]
    return direction / norm, sums[length] / jnp.maximum(even, 1e-3 * norm)


def _columns(pairs: int) -> int:
    return 1 << (pairs - 1).bit_length()
