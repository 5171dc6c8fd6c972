"""The rules that size `Mirrored`'s mutations and steps. docs/strategies.md gives each one's worth.

A level is the natural logarithm of a size, in the units that `sigma` and `rate` are in.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ffbjax.search.evidence import FEWEST_PAIRS, MOST_HEIGHT, Evidence, Flag, Scalar

SURVEY_EVERY = 8  # generations
CAUTION = 1.2  # the fall in the step's level each time that the first σ is halved
MEMORY = 0.6  # the share of the earlier surveys in a running mean
TWICE = math.log(2)
WIDEST_GAP = 4  # that the step's level may open from σ's; it only holds the step while σ cannot follow
REACH = 8  # units, up to which σ grows on a plateau


class Constants(NamedTuple):
    """experiments/search_fit.py fits most of these, and passes traced values in their place."""

    first_sigma: Any = 0.095  # also the most that the success rule chooses on a smooth loss
    first_step: Any = 0.09
    leaf_power: Any = 0.37
    least_successes: Any = 0.1

    pull: Any = 0.75  # the share of the way to Newton's step, at first
    pull_span: Any = 6.5  # generations
    by_height: Any = 2.0  # σ over Newton's step is the sum of these three terms
    by_bend: Any = 2.8
    by_neither: Any = 0.42
    steady_step: Any = 0.7  # added to that step's level if the loss is not noisy
    rough_step: Any = 0.5  # and if it is rough

    vote_gain: Any = 1.05
    cooling: Any = 0.26
    delay: Any = 10.5  # setbacks, after which the votes count half
    turn_gain: Any = 0.27
    window_growth: Any = 0.11

    height: Any = 0.72  # the success rule's aim, at which about a quarter of the mutants succeed
    rough_height: Any = 1.0  # added to it if the loss is rough
    rough_sigma: Any = 1.15  # and to σ's highest level
    success_gain: Any = 0.57
    fastest_fall: Any = 0.8  # in σ's level, times the root of parameters / children
    smoothing: Any = 0.3  # σ is at least the step where the breadth is 1 over this
    most_smoothing: Any = 0.57  # in level, above the step's
    plateau_growth: Any = 0.15
    curvature_gain: Any = 0.16

    greed: Any = 0.31
    friction: Any = 0.043  # 1 less the momentum, at the least
    friction_by_size: Any = 0.0062  # times parameters / pairs
    ramp: Any = 3.0  # generations, over which the momentum builds up
    linear: Any = 0.68  # the bend below which mirroring is dropped


class Decision(NamedTuple):
    control: "Control"  # the next generation's
    change: Any  # in σ's level
    stride: Any  # this generation's step, in σs


class Control(NamedTuple):
    """What the rules remember. `given` is the strategy, for the user's `sigma` and `rate`."""

    step: Scalar  # its level
    age: Scalar  # generations so far, less those of backtracking or on a plateau
    setbacks: Scalar  # those of them in which the centre did not beat its average
    halvings: Scalar  # of the first σ
    bend: Scalar  # the last that was seen, scaled as σ has been since
    breadth: Scalar  # height over bend: about the root of the number of directions in which the loss curves
    roughness: Scalar  # the share of the surveys that found it
    reach: Scalar  # σ's highest level on a plateau

    @classmethod
    def first(cls, k: Constants, given: Any, widest: Scalar) -> Self:
        """`widest` is the largest unit."""
        zero = jnp.zeros_like(widest)
        step = k.first_step * (first_sigma(k, given) / k.first_sigma) if given.rate is None else given.rate
        reach = jnp.log(REACH / jnp.minimum(widest, 1))  # a tiny start says nothing of reach
        return cls(jnp.log(zero + step), zero, zero, zero, zero, zero, zero, reach)

    @property
    def survey(self) -> Flag:
        """Whether the coming generation has mirrored pairs and a probe, to measure the loss's shape."""
        return (self.age % SURVEY_EVERY == 0) | (self.age == 2)

    def mirrored(self, k: Constants, pairs: int) -> Flag:
        """Mirroring cancels a smooth loss's curvature, but measures only half as many directions."""
        return self.survey | (self.bend * (1 - self.roughness) > k.linear) | (pairs < FEWEST_PAIRS)

    def window(self, k: Constants) -> Scalar:
        """Generations that the centre's running average spans (Polyak and Juditsky, 1992)."""
        return 1 + k.window_growth * self.setbacks

    def after(
        self, k: Constants, given: Any, seen: Evidence, sigma: Scalar, widest: Scalar, turn: Scalar, size: int
    ) -> Decision:
        """Over the `size` parameters, σ's level is `sigma` on average, and `widest` at most."""
        new, too_far = self._informed(k, seen, given.pairs), self._too_far(k, given, seen, sigma)
        control, change, stride = jax.tree.map(
            lambda swept, halved, usual: jnp.where(seen.flat, swept, jnp.where(too_far, halved, usual)),
            new._sweep(k, given, sigma, widest),
            new._backtrack(given),
            new._advance(k, given, seen, sigma, turn, size),
        )
        return Decision(control._replace(bend=control.bend * jnp.exp(change)), change, stride)

    def _advance(
        self, k: Constants, given: Any, seen: Evidence, sigma: Scalar, turn: Scalar, size: int
    ) -> Decision:
        """The usual generation."""
        step = self.step if given.rate is not None else self._pulled(k, seen, sigma, given.pairs)
        step += jnp.where(self.age > 0, self._two_point(k, seen) + turn, 0)
        step = jnp.where(seen.lost, self.step - TWICE, step)
        step = jnp.clip(
            step, jnp.minimum(self.step, sigma - WIDEST_GAP), jnp.maximum(self.step, sigma + WIDEST_GAP)
        )
        # As in CMA-ES, a large population damps σ, which would otherwise settle in the first ripple.
        fall = jnp.minimum(k.fastest_fall * math.sqrt(size / given.population), TWICE)
        change = jnp.clip(self._success_rule(k, given, seen, sigma, step) - sigma, -fall, TWICE)
        new = self._replace(
            step=step, age=self.age + 1, setbacks=self.setbacks + jnp.where(seen.vote > 0, 0, 1)
        )
        return Decision(new, change, jnp.exp(step - sigma))

    def _backtrack(self, given: Any) -> Decision:
        """The centre waits while the first σ is halved (compare Armijo, 1966)."""
        step = self.step - (CAUTION if given.rate is None else 0)
        return Decision(self._replace(step=step, halvings=self.halvings + 1), -TWICE, 0)

    def _sweep(self, k: Constants, given: Any, sigma: Scalar, widest: Scalar) -> Decision:
        """On a plateau σ grows as far as its reach, and then starts again."""
        change = jnp.where(widest > self.reach, jnp.log(first_sigma(k, given)) - widest, k.plateau_growth)
        return Decision(self._replace(step=self.step + change), change, jnp.exp(self.step - sigma))

    def _informed(self, k: Constants, seen: Evidence, pairs: int) -> "Control":
        def mean(old: Scalar, value: Array, measured: Flag) -> Scalar:
            value = value.astype(old.dtype)
            return jnp.where(measured, value + jnp.where(self.age > 0, MEMORY, 0) * (old - value), old)

        mirrored, breadth = self.mirrored(k, pairs) & ~seen.flat, seen.height / jnp.maximum(seen.bend, 1e-3)
        return self._replace(
            bend=jnp.where(mirrored, seen.bend, self.bend),
            breadth=mean(self.breadth, jnp.clip(breadth, 0, MOST_HEIGHT), mirrored),
            roughness=mean(self.roughness, seen.rough, self.survey),
        )

    def _too_far(self, k: Constants, given: Any, seen: Evidence, sigma: Scalar) -> Flag:
        """Whether too few mutants of the first σ succeed."""
        first = (self.age == 0) & (given.sigma is None)
        return first & (seen.successes < k.least_successes) & (sigma >= self.step)

    def _pulled(self, k: Constants, seen: Evidence, sigma: Scalar, pairs: int) -> Scalar:
        """At first the step is drawn to the slope over the curvature, as in Newton's method.

        From a trained start, that slope is mostly one minibatch's noise, and the centre falls behind.
        """
        curvature = k.by_height * jnp.maximum(seen.height, 0) / math.sqrt(2 * pairs) + k.by_bend * self.bend
        newton = sigma - jnp.log(curvature + k.by_neither) + k.rough_step * self.roughness
        newton += jnp.where(seen.steady, k.steady_step, 0)
        newton -= jnp.where(seen.behind & ~seen.steady, CAUTION * self.halvings, 0)
        return self.step + k.pull * jnp.exp(-self.age / k.pull_span) * (newton - self.step)

    def _two_point(self, k: Constants, seen: Evidence) -> Scalar:
        """The step grows while the centre beats its average (compare Hansen's two-point adaptation, 2008).

        The gain falls with each setback (compare Kesten, 1958), so under noise the step decays as a power.
        """
        return (k.vote_gain * seen.vote - k.cooling) / (k.delay + self.setbacks)

    def _success_rule(self, k: Constants, given: Any, seen: Evidence, sigma: Scalar, step: Scalar) -> Scalar:
        """Rechenberg's (1973), with larger mutations where they smooth the loss.

        Curvature that is spread over many directions raises all mutants alike, so it does no harm.
        """
        wanted = sigma + k.success_gain * (k.height + k.rough_height * self.roughness - seen.height)
        highest = jnp.log(jnp.maximum(first_sigma(k, given), k.first_sigma)) + k.rough_sigma * self.roughness
        lowest = step + jnp.minimum(1.5 * jnp.log(k.smoothing * self.breadth), k.most_smoothing)
        return jnp.clip(wanted, lowest, jnp.maximum(highest, step + k.most_smoothing))


def first_sigma(k: Constants, given: Any) -> Any:
    return k.first_sigma if given.sigma is None else given.sigma


def hypergradient(k: Constants, direction: Array, recent: Array) -> Scalar:
    """The step grows while new directions agree with the recent ones (Baydin and others, 2018).

    The cube mutes the slight disagreement of a step that is long but useful.
    """
    norms = jnp.linalg.norm(direction) * jnp.linalg.norm(recent)
    cosine = jnp.where(jnp.isfinite(norms) & (norms > 0), jnp.sum(direction * recent) / norms, 0)
    return k.turn_gain * cosine**3
