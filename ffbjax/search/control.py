"""How `Mirrored` finds the size of its mutations and of its step. Levels and changes are logarithms."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Scalar = Float[Array, ""]
Flag = Bool[Array, ""]

FIRST_SUCCESSES = 0.08  # the first mutations are halved until their success rates add up to this
PLATEAU, WIDE_PLATEAU = 0.75, 7.0  # a success rate that takes ties, and the level from which they double
SUCCESS_RATE = 0.35  # above this the mutations are small: on an even slope, half of the children succeed
SUCCESS_GAIN = 0.3
PATH_GAIN = 0.1
STRAIGHT = 2.0  # a path's straightness above which the centre is travelling
PATH_SLACK = 0.1  # straightness within this of a random walk's says nothing
FAST, SLOW = 0.15, 0.02  # the most growth in a generation, of mutations that are small and of others
SHORTEST_STEP = -2.5
LONGEST_IDLE = 3  # windows; after the first of them the step shrinks
FIRST_WINDOW, WINDOW_GROWTH = 5.0, 0.16  # in generations
# Mutations stay small only under noise, where a long average pays, and it can take a step that wanders more.
SMALL_WINDOW_GROWTH, SMALL_VOTE = 0.8, 0.5

SHRINKING, FIRST, GROWING, FOUND = range(4)  # how the search for the first size stands


class Evidence(NamedTuple):
    """What one generation says about the sizes."""

    successes: Scalar  # the share of the mutated children that match or beat the centre
    rough: Scalar  # the share of the pairs in which both beat it, unless by noise or with a record
    straddled: Flag  # in nearly every pair, the centre's loss lies between the children's
    flat: Flag  # all of them tie with the centre
    behind: Flag  # the centre is worse than the best so far
    failed: Flag  # its loss is not finite
    record: Flag  # a child beat the best so far
    spanned: Flag  # the run has drawn as many pairs as there are parameters
    vote: Scalar  # 1 if the point ahead matches or beats the centre, less 1 if the running average beats it
    straightness: Scalar  # the squared length of the centre's recent path, over that of a random walk

    @property
    def by_slope(self) -> Scalar:
        """The successes that a slope explains."""
        return self.successes - self.rough

    @property
    def small(self) -> Flag:
        return self.by_slope > SUCCESS_RATE

    @property
    def straight(self) -> Flag:
        return self.straightness > STRAIGHT


class Decision(NamedTuple):
    """What is to be done after a generation."""

    seeking: Flag  # the first size of the mutations is not yet found
    change: Scalar  # in their level
    step: Scalar  # the centre's, as a share of the longest that the mutations allow
    restart: Flag  # the centre goes back to the best so far


class Control(NamedTuple):
    """The sizes that all parameters share."""

    phase: Int[Array, ""]
    successes: Scalar  # summed over the generations, up to 1
    level: Scalar  # of the mutations, from their size at the start
    step: Scalar  # from the longest that the mutations allow, so never above 0
    window: Scalar  # generations that the centre's running average spans
    idle: Scalar  # generations since the last record or small mutation

    @classmethod
    def first(cls, dtype: Any, *, found: bool) -> Self:
        zero = jnp.zeros((), dtype)
        return cls(jnp.int32(FOUND if found else FIRST), zero, zero, zero, zero + FIRST_WINDOW, zero)

    def after(self, seen: Evidence) -> tuple["Control", Decision]:
        """The next generation's."""
        successes = jnp.minimum(self.successes + seen.successes, 1)
        shrink = (self.phase <= FIRST) & (successes < FIRST_SUCCESSES)
        grow = ((self.phase == FIRST) | (self.phase == GROWING)) & seen.small & seen.straddled
        doubling = jnp.where((seen.successes > PLATEAU) & (self.level < WIDE_PLATEAU), FAST, math.log(2))
        step, change = self._tuned(seen)
        change = jnp.where(shrink, -math.log(2), jnp.where(grow, doubling, change))
        growth = jnp.where(seen.small, SMALL_WINDOW_GROWTH, WINDOW_GROWTH)
        idle = jnp.where(seen.record | seen.small | shrink, 0, self.idle + 1)
        restart = (seen.behind & (seen.flat | seen.failed)) | (idle > LONGEST_IDLE * self.window)
        control = Control(
            phase=jnp.where(shrink, SHRINKING, jnp.where(grow, GROWING, FOUND)).astype(jnp.int32),
            successes=successes,
            level=self.level + change,
            step=jnp.where(shrink | grow, 0, step),
            window=jnp.where(shrink | grow, self.window, self.window + growth),
            idle=jnp.where(restart, 0, idle),
        )
        # Mutations that are far too large say nothing of the slope, so the centre waits.
        return control, Decision(shrink | grow, change, jnp.where(shrink, 0, jnp.exp(self.step)), restart)

    def _tuned(self, seen: Evidence) -> tuple[Scalar, Scalar]:
        """The next `step` and the change in `level`, once the first size is found."""
        # An average answers to the step only over its window, so its vote counts for no more.
        pace = jnp.minimum(1 / self.window, FAST)
        bend = seen.straightness - jnp.clip(seen.straightness, 1 - PATH_SLACK, 1 + PATH_SLACK)
        by_path = PATH_GAIN * jnp.where(seen.flat, 1, jnp.minimum(bend, 1))
        wanted = by_path + pace * jnp.where(seen.small, seen.vote + SMALL_VOTE, seen.vote)
        stalled = (self.idle > self.window) & ~seen.record & ~seen.small
        step = self.step + jnp.where(stalled, jnp.minimum(wanted, -pace), wanted)

        # The mutations follow the success rate, below their starting size, unless the step needs them larger.
        # Early on, every step looks too short, and a long one would scramble a net before it shows.
        by_success = SUCCESS_GAIN * (jnp.minimum(seen.by_slope, 0.5) - SUCCESS_RATE)
        by_success = jnp.minimum(jnp.maximum(by_success, jnp.minimum(by_path, 0) - pace), -self.level)
        most = jnp.where(seen.small, FAST, jnp.where(seen.spanned, SLOW, 0))
        # A path that diverges is straight too, so past the starting size only progress earns growth.
        by_step = jnp.minimum(step, jnp.where((self.level > 0) & seen.behind & ~seen.record, 0, most))
        # A centre that wants no step at all is at an optimum of the smoothed loss, so the smoothing must go.
        change = jnp.minimum(jnp.maximum(by_success, by_step), step - SHORTEST_STEP)
        return jnp.minimum(step - change, 0), change
