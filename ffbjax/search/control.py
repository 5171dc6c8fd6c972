"""The rules that size `Mirrored`'s mutations and steps. docs/strategies.md gives each one's worth.

A level is the natural logarithm of a size over its first value.
"""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Scalar = Float[Array, ""]
Flag = Bool[Array, ""]

FLAT = 0.75  # the share of the mutants that tie with the centre on a plateau
REACH = 8  # scales, up to which σ grows on a plateau
SHORTEST_STEP = -4  # in level, from σ's; it only stops the step from sinking while σ cannot follow


class Constants(NamedTuple):
    """All that experiments/search_fit.py fits. It passes traced values in their place."""

    first_sigma: Any = 0.17  # in scales
    first_step: Any = 0.52  # in σs
    least_successes: Any = 0.1
    caution: Any = 1.2  # the fall in the step's level each time that σ is halved
    vote_gain: Any = 1.35
    cooling: Any = 0.38
    delay: Any = 15.0
    window_growth: Any = 0.17
    turn_gain: Any = 0.33
    success_rate: Any = 0.16
    success_gain: Any = 0.3
    most_smoothing: Any = 1.1
    band: Any = 0.6  # of the levels that the success rule may choose for σ
    smoothing: Any = 0.55
    plateau_growth: Any = 0.15
    greed: Any = 0.37
    friction: Any = 0.04  # 1 less the momentum, at the least
    friction_by_size: Any = 0.003  # times parameters / pairs
    ramp: Any = 7.0  # generations, over which the momentum builds up
    curvature_gain: Any = 0.12
    linear: Any = 0.65


class Evidence(NamedTuple):
    """What one generation's losses say."""

    successes: Scalar  # the share of the mutants that beat the centre, with ties as halves
    spread: Scalar  # half of their interquartile range
    vote: Scalar  # 1 if the centre beats its running average, and -1 if it is beaten
    flat: Flag  # they are on a plateau
    lost: Flag  # the centre has left the best for a plateau, or for where the loss fails

    @classmethod
    def of(cls, mutants: Float[Array, " mutants"], centre: Scalar, average: Scalar, best: Scalar) -> Self:
        dtype, count = mutants.dtype, len(mutants)
        ordered = jnp.sort(jnp.minimum(mutants, jnp.finfo(dtype).max) / 4)  # so that differences are finite
        ties = jnp.mean(mutants == centre, dtype=dtype)
        lost = ((ties == 1) | jnp.isinf(centre)) & (centre > best)
        return cls(
            successes=jnp.mean(mutants < centre, dtype=dtype) + ties / 2,
            spread=2 * (ordered[-1 - count // 4] - ordered[count // 4]),
            vote=(centre < average).astype(dtype) - (average < centre).astype(dtype),
            flat=(ties > FLAT) & ~lost,
            lost=lost,
        )


class Control(NamedTuple):
    """What the rules remember."""

    step: Scalar  # the step's level
    ratio: Scalar  # the first step over the first σ
    backtracking: Flag
    successes: Scalar  # summed over the generations
    setbacks: Scalar  # generations in which the centre did not beat its average
    reach: Scalar  # σ's highest level on a plateau

    @classmethod
    def first(cls, k: Constants, given: Any, widest: Scalar) -> Self:
        """`given` has the user's `sigma` and `rate`, and `widest` is the largest unit that they are in."""
        zero, sigma = jnp.zeros_like(widest), k.first_sigma if given.sigma is None else given.sigma
        ratio = k.first_step if given.rate is None else given.rate / sigma
        reach = jnp.log(REACH / sigma) - jnp.minimum(jnp.log(widest), 0)  # a tiny start says nothing of reach
        return cls(zero, zero + ratio, jnp.bool(given.sigma is None), zero, zero, reach)

    def window(self, k: Constants) -> Scalar:
        """Generations that the centre's running average spans (Polyak and Juditsky, 1992)."""
        return 1 + k.window_growth * self.setbacks

    def after(
        self, k: Constants, given: Any, seen: Evidence, sigma: Scalar, widest: Scalar, turn: Scalar
    ) -> tuple["Control", Scalar]:
        """The next generation's, and the change in σ's level: `sigma` on average, and `widest` at most."""
        waits = self.backtracks(k, given, seen, sigma)
        step = self.step + _two_point(k, seen, self.setbacks) + turn
        step = jnp.clip(step, sigma + SHORTEST_STEP, sigma + k.band + 1)
        step, change = jnp.select(
            [seen.flat, waits],
            [
                jnp.array([self.step, 0]) + _sweep(k, widest, self.reach),
                jnp.array([self.step - (k.caution if given.rate is None else 0), -math.log(2)]),
            ],
            jnp.array([step, _success_rule(k, seen, sigma, step)]),
        )
        setback = ~(waits | seen.flat) & (seen.vote <= 0)
        control = self._replace(
            step=step,
            backtracking=waits,
            successes=self.successes + seen.successes,
            setbacks=self.setbacks + setback.astype(sigma.dtype),
        )
        return control, change

    def backtracks(self, k: Constants, given: Any, seen: Evidence, sigma: Scalar) -> Flag:
        """Whether the first σ is halved, as too few mutants have succeeded (compare Armijo, 1966)."""
        wanted = self.successes + seen.successes < k.least_successes
        return wanted & self.backtracking & ((given.rate is None) | (self.ratio <= jnp.exp(sigma)))

    def stride(self, k: Constants, given: Any, seen: Evidence, sigma: Scalar) -> Scalar:
        """This generation's step, in σs. Mutations that are far too large say nothing, so it waits."""
        return jnp.where(self.backtracks(k, given, seen, sigma), 0, self.ratio * jnp.exp(self.step - sigma))


def _two_point(k: Constants, seen: Evidence, setbacks: Scalar) -> Scalar:
    """The step grows while the centre beats its average (compare Hansen's two-point adaptation, 2008).

    The gain falls with each setback (compare Kesten, 1958). Under noise, the step decays as a power of time.
    """
    return (k.vote_gain * seen.vote - k.cooling) / (k.delay + setbacks)


def hypergradient(k: Constants, direction: Array, recent: Array) -> Scalar:
    """The step grows while new directions agree with the recent ones (Baydin and others, 2018).

    The cube mutes the slight disagreement of a step that is long but useful.
    """
    norms = jnp.linalg.norm(direction) * jnp.linalg.norm(recent)
    cosine = jnp.where(jnp.isfinite(norms) & (norms > 0), jnp.sum(direction * recent) / norms, 0)
    return k.turn_gain * cosine**3


def _success_rule(k: Constants, seen: Evidence, sigma: Scalar, step: Scalar) -> Scalar:
    """Rechenberg's (1973), within a band about the step. Alone, it would shrink σ to nothing on a kink.

    The band sinks more slowly than the step, so that the loss stays smoothed.
    """
    wanted = sigma + k.success_gain * (jnp.minimum(seen.successes, 0.5) - k.success_rate)
    highest = step + jnp.clip(-k.smoothing * step, 0, k.most_smoothing)
    return jnp.clip(wanted, highest - k.band, highest) - sigma


def _sweep(k: Constants, widest: Scalar, reach: Scalar) -> Scalar:
    """On a plateau σ grows up to its reach, and then starts again from its first size."""
    return jnp.where(widest > reach, -widest, k.plateau_growth)


def with_improvements(
    k: Constants, weights: Float[Array, " mutants"], mutants: Array, centre: Scalar, seen: Evidence
) -> Float[Array, " mutants"]:
    """Weights of norm 1 that also count how far a mutant beats the centre. Ranks would hide a rare reward."""
    gains = jnp.maximum(jnp.nan_to_num(centre / 2 - mutants / 2, posinf=0), 0)
    unit = jnp.maximum(jnp.maximum(gains.max(), seen.spread / 2), jnp.finfo(gains.dtype).tiny)
    squares, usual = (gains / unit) ** 2, jnp.clip(seen.spread / 2 / unit, 1e-3, 1) ** 2
    weights = usual * math.sqrt(len(weights)) * weights + k.greed * (squares - squares.mean())
    return weights / jnp.maximum(jnp.linalg.norm(weights), 1e-12)
