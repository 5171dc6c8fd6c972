"""Mutations from the rows of a Hadamard matrix, so that one transform sums them over a whole population.

Each generation gives parameter j two columns, `sign[j]` and `length[j]`. With H of order 4K, where K is the
first power of two that holds the pairs, child i moves it by

    H[2K + i, sign[j]] · (1 if H[2K + i, length[j]] > 0 else LONG)

Children 2p and 2p + 1 differ only in the lowest bit of their rows. So they move a parameter in opposite ways
if its `sign` is odd, and alike if that is even. `length` is always even.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt

from ffbjax.hadamard import wht
from ffbjax.hashing import mix
from ffbjax.search.flat import Vector
from ffbjax.search.state import Indices

LONG = 4  # a long move in short ones; a power of two, so that a child has the same bits wherever it is drawn
RMS = math.sqrt((1 + LONG**2) / 2)
MOST_COMPARED = 2048  # pairs that are ranked by comparing each with all; more are sorted

Columns = UInt[Array, "2 size"]  # `sign` and `length`


def choose(key: PRNGKeyArray, size: int, pairs: int, one_sided: Bool[Array, ""]) -> Columns:
    """Random columns, all different within each run of K parameters.

    With `one_sided`, half of the parameters get an even `sign`, so that no child is another's mirror image.
    """
    count, (first, second) = _columns(pairs), jax.random.key_data(key)
    index, stream = jnp.arange(size, dtype=jnp.uint32)[None], jnp.arange(1, 3, dtype=jnp.uint32)[:, None]
    coins = mix(mix(index + first) ^ second)
    run = mix(mix(index // count + first) ^ (second + stream))
    shuffled = (index * (run >> 16 | 1) + run) % count
    odd = jnp.where(stream == 1, jnp.where(one_sided, coins & 1, 1), 0)
    columns = (coins >> stream & 1) * 2 * count + 2 * shuffled + odd
    return columns.astype(jnp.uint16 if 4 * count <= 2**16 else jnp.uint32)


def of_children(columns: Columns, indices: Indices, pairs: int, dtype: Any) -> Float[Array, "chunk size"]:
    """±1 or ±LONG for each parameter of each child."""
    rows = (indices + 2 * _columns(pairs)).astype(columns.dtype)[:, None]
    negative, long = (jax.lax.population_count(rows & column[None]) & 1 == 1 for column in columns)
    lengths = jnp.where(long, jnp.array(LONG, dtype), 1)
    return jnp.where(negative, -lengths, lengths)


def _gaps_and_means(losses: Float[Array, " children"]) -> tuple[Array, Array]:
    """Of each pair. Two failures tie."""
    plus, minus = losses.reshape(-1, 2).T
    return jnp.where(plus == minus, 0, minus - plus), plus / 2 + minus / 2


def linear(losses: Float[Array, " children"], limit: Any) -> Bool[Array, ""]:
    """Whether the pairs' sums vary less than `limit` times as much as their gaps, so mirroring is a waste."""
    gaps, means = _gaps_and_means(losses)
    return abs(means - jnp.roll(means, 1)).sum() < limit / math.sqrt(2) * abs(gaps).sum()


def weights(losses: Float[Array, " children"]) -> Float[Array, " children"]:
    """A child's, from the rank of its pair's gap and the rank of its pair's mean. Their norm is 1."""
    gaps, means = _gaps_and_means(losses)
    ranks = centred_ranks(jnp.stack([abs(gaps), means])).astype(losses.dtype) / len(gaps)
    # Ranks become the quantiles of a normal distribution, so an even slope loses almost nothing by them.
    scores = jax.lax.erf_inv(jnp.stack([jnp.sign(gaps) * (ranks[0] + 1) / 2, ranks[1]]))
    slope, height = scores / jnp.maximum(2 * jnp.linalg.norm(scores, axis=1, keepdims=True), 1e-9)
    return jnp.stack([slope - height, -slope - height], 1).ravel()


def estimate(columns: Columns, weights: Float[Array, " children"]) -> tuple[Vector, Vector]:
    """The downhill direction and the curvature, each of variance 1 if the losses are mere noise."""
    count = _columns(len(weights) // 2)
    sums = wht(jnp.pad(weights, (2 * count, 2 * count - len(weights))), norm="backward")
    # A move is the sum of two entries of H, since the product of two columns is a third.
    sign, length = columns.astype(jnp.int32)
    direction = (LONG + 1) / 2 * sums[sign] - (LONG - 1) / 2 * sums[sign ^ length]
    return direction / RMS, sums[length]


def _columns(pairs: int) -> int:
    return 1 << (pairs - 1).bit_length()


def centred_ranks(values: Float[Array, "rows pairs"]) -> Array:
    """For each value, how many in its row are lower, less how many are higher."""
    if values.shape[1] <= MOST_COMPARED:
        own, other = values[:, :, None], values[:, None]
        return jnp.where(own == other, 0, jnp.where(own > other, 1.0, -1.0)).sum(2)
    lower = jax.vmap(lambda row: jnp.searchsorted(jnp.sort(row), row, method="sort"))
    return lower(values) - lower(-values)
