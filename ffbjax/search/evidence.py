"""What one generation's losses say: each mutant's weight, and the few numbers that `control` acts on."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ffbjax.search.state import Indices, Losses

Scalar = Float[Array, ""]
Flag = Bool[Array, ""]
Mutants = Float[Array, " mutants"]

FLAT = 0.75  # the share of the mutants that tie with the centre on a plateau
PROBE = 1 / 16  # of the usual moves; a power of two, so that a child has the same bits wherever it is drawn
ROUGH = 0.05  # of the usual second difference, where a smooth loss would give PROBE²
FEWEST_PAIRS = 4  # to spare one for the probe
# Up to this many losses are ranked by comparing each with all, which is one kernel. More are sorted.
MOST_COMPARED = {"cpu": 2048, "default": 16384}
MOST_BEND, MOST_HEIGHT = 5, 20


class Evidence(NamedTuple):
    """`bend` needs mirrored pairs, and `rough` needs the first of them to be the probe."""

    successes: Scalar  # the share of the mutants that beat the centre, with ties as halves
    height: Scalar  # of the median mutant above the centre, in the mutants' standard deviations
    bend: Scalar  # how much the pairs' sums vary, over how much their differences do
    rough: Flag  # the loss moves in jumps, as a count of errors does
    vote: Scalar  # 1 if the centre beats its running average, and -1 if it is beaten or nothing gains
    steady: Flag  # the loss is not noisy, since the best scores as it did
    behind: Flag  # the best so far beats the centre
    flat: Flag  # they are on a plateau
    lost: Flag  # the centre has left the best for a plateau, or for where the loss fails


def probing(indices: Indices, mutants: int, survey: Flag) -> Bool[Array, " chunk"]:
    """Whether each child is of the probe: the first pair of a survey, which moves only `PROBE` as far."""
    return (indices < 2) & survey & (mutants >= 2 * FEWEST_PAIRS)


def read(
    losses: Losses, pairs: int, best: Scalar, expected: Scalar, survey: Flag, greed: Any
) -> tuple[Evidence, Mutants]:
    """The evidence, and the mutants' weights.

    After the pairs' `losses` come the centre's and its average's, if the population has room for them. `best`
    is the loss of the best so far, and `expected` is what the last generation found that to be.
    """
    dtype, count = losses.dtype, 2 * pairs
    mutants, extra = losses[:count], losses[count:]
    centre, average = (extra[0], extra[-1]) if len(extra) else (best, best)
    probes, ordered = probing(jnp.arange(count), count, survey), jnp.sort(mutants)
    others = jnp.where(probes, ordered[count // 2], mutants)
    ties = jnp.mean(others == centre, dtype=dtype)
    successes = jnp.mean(others < centre, dtype=dtype) + ties / 2
    behind = centre > best
    lost = ((ties == 1) | jnp.isinf(centre)) & behind

    def rise(losses: Array) -> Array:
        """Above the centre, in units that keep any sum of them finite."""
        high, low = (
            jnp.minimum(x, jnp.finfo(dtype).max) / 2 ** (count.bit_length() + 3) for x in (losses, centre)
        )
        return high - low

    low, median, high = (rise(ordered[place]) for place in (count // 4, count // 2, -1 - count // 4))
    height = math.sqrt(2) * jax.lax.erf_inv((1 - 2 * successes) * count / (count + 1))
    # Where no mutant succeeds, ranks cannot say by how far they miss.
    beyond = jnp.clip(_ratio(1.35 * median, high - low), height, MOST_HEIGHT)
    rises, near = rise(others), rise(mutants[:2])
    plus, minus = rises.reshape(-1, 2).T
    sums = plus + minus
    neighbours = jnp.roll(sums, 1) if pairs > 1 else 0  # a lone pair is compared with the centre
    even, odd = abs(sums - neighbours).sum() / math.sqrt(2), abs(plus - minus).sum()
    vote = (centre < average).astype(dtype) - (average < centre).astype(dtype)
    seen = Evidence(
        successes=successes,
        height=jnp.where(successes > 0, height, beyond),
        bend=jnp.where(even < MOST_BEND * odd, even / odd, MOST_BEND),
        rough=probes[0] & ((abs(near.sum()) > ROUGH * abs(sums).mean()) | (near == 0).all()),
        vote=jnp.where(behind & (successes == 0), -1, vote),
        steady=best == expected,
        behind=behind,
        flat=(ties > FLAT) & ~lost,
        lost=lost,
    )
    return seen, _weights(others, jnp.maximum(-rises, 0), high - low, greed)


def _weights(losses: Mutants, gains: Mutants, spread: Scalar, greed: Any) -> Mutants:
    """The normal scores of the ranks, and more for a large gain, since ranks would hide a rare reward."""
    scores = math.sqrt(2) * normal_scores(losses)
    unit = jnp.maximum(gains.max(), spread)
    squares, usual = _ratio(gains, unit) ** 2, jnp.maximum(_ratio(spread, unit), 1e-3) ** 2
    return usual * scores + greed * (squares - squares.mean())


def normal_scores(losses: Mutants) -> Mutants:
    """Ranks as quantiles of a normal distribution of variance ½, with the highest for the lowest loss."""
    return -jax.lax.erf_inv(_centred_ranks(losses) / len(losses))


def _centred_ranks(values: Mutants) -> Array:
    """For each value, how many are lower, less how many are higher."""
    ways = {where: _compared if len(values) <= most else _bisected for where, most in MOST_COMPARED.items()}
    return jax.lax.platform_dependent(values, **ways)


def _compared(values: Mutants) -> Array:
    own, other = values[:, None], values[None]
    return jnp.where(own == other, 0, jnp.where(own > other, 1.0, -1.0)).sum(1).astype(values.dtype)


def _bisected(values: Mutants) -> Array:
    ordered = jnp.sort(values)
    lower, no_higher = (
        jnp.searchsorted(ordered, values, side, method="scan_unrolled") for side in ("left", "right")
    )
    return (lower + no_higher - len(values)).astype(values.dtype)


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom > 0, top / bottom, 0)
