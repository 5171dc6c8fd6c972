"""Mirrored sampling: opposite children measure the slope by their difference, the curvature by their sum."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ffbjax import checkpoint, checks
from ffbjax.checkpoint.digests import ADDED
from ffbjax.search import moves, shape
from ffbjax.search.control import Control, Decision, Evidence, Flag, Scalar
from ffbjax.search.flat import Vector
from ffbjax.search.generation import Children, Search
from ffbjax.search.lowrank.strategy import LowRank
from ffbjax.search.state import FlatState, Indices, Losses
from ffbjax.search.strategy import Strategy

FIRST_SIGMA = 0.3  # in scales, where the search for the mutations' size begins
MOMENTUM = 0.9
PATH_DECAY = 0.95
PROBES = (0, -1, 1, -0.5)  # along the drift: the centre, its average, the point ahead, and halfway back
ALL_PROBES = 11  # the least population that can spare more than two children for them
LINEAR = 0.7  # the spread of the pairs' sums over that of their differences, below which mirroring is a waste
SURELY_LINEAR, MIRRORED_EVERY = 0.2, (32, 8)  # a success rate, and generations above it and below
FEWEST_RANKED = 16  # children, for moves of low rank to be chosen unasked
HIGHEST_RANK = 1024
TRAVELS = 1.5, 3.0  # the magnitude of one entry of the path, if the whole path is straight and if not


class Memory(NamedTuple):
    """`FlatState.scale` holds σ, the root mean square of each parameter's mutations."""

    velocity: Vector  # a running mean of the downhill direction
    path: Vector  # a longer one, scaled to a mean square of 1 for a random walk
    drift: Vector  # from the centre's running average to the centre
    age: Int[Array, ""]  # steps that the centre has taken
    ratio: Scalar  # the longest step, over σ
    largest: Scalar  # the largest σ at the start
    repeatable: Flag  # copies of the first centre had the same loss, so children share any noise
    control: Control
    groups: shape.Groups
    columns: moves.Columns | None = None  # this generation's
    one_sided: Flag | None = None  # whether they leave the children unmirrored
    short: Vector | None = None  # this generation's short move


# States hold a memory as plain arrays, under a name that must change whenever their meaning does.
VERSION = "version 2"
_STRUCTURE: Any = jax.tree.structure(Memory(*[0] * 7, Control(*[0] * 6), shape.Groups(0, 0), 0, 0, 0))  # type: ignore


@checkpoint.register("search.Mirrored")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Mirrored(Strategy):
    """An evolution strategy that follows the slope, and finds its own mutation size and step from the loss.

    Children come in pairs `centre ± σ · moves`, whose moves are rows of a Hadamard matrix (compare
    Choromanski and others, "Structured Evolution with Compact Architectures for Scalable Policy
    Optimization", 2018). The centre follows the ranks of their losses with Nesterov's momentum:

        direction = Σ signed_rank(L₋ − L₊) · moves       centre += rate · momentum(direction)

    Each parameter has its own σ, which shrinks where the curvature is high. The level of σ follows the share
    of children that beat the centre. The rate falls while the centre's running average beats the centre, and
    rises while a point further along its way does. Where the loss is nearly linear, most generations are not
    mirrored, and measure twice as many directions. Nothing depends on the length of the run.

    `sigma` and `rate` are in units of half the width of a parameter's bounds, if both are finite, and
    otherwise of four times the mean magnitude of its leaf.

    Attributes:
        population: Children a generation. The last few are the centre and points near it.
        bounds: `(low, high)` or None, as for any `Strategy`. Children are clipped to them.
        rate: The centre's step at the start. None chooses one to suit the mutations.
        sigma: The mutations' root mean square at the start. None finds it in the first few generations.
        rank: The rank of each child's move of a matrix, so that `minimize` need not form the children; or 0
            for the moves above. None chooses 1 where that pays, and else 0. A search with a rank has
            rules of its own; see docs/low-rank.md.
    """

    population: int = 256
    rate: float | None = None
    sigma: float | None = None
    rank: int | None = dataclasses.field(default=None, metadata=ADDED)

    traced = ("sigma", "rate")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("population", self.population, 2)
        for name in self.traced:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checks.real(name, value, 0, strict=True))
        if self.rank is not None:
            object.__setattr__(self, "rank", checks.integer("rank", self.rank, 0, HIGHEST_RANK))
        if self.rank:
            checks.integer("with a rank, population", self.population, 4)

    def _suited(self, search: Search) -> Strategy:
        # A subclass may have rules of its own, which must not be passed over unasked.
        open_to_it = type(self) is Mirrored and search.score is not None and self.population >= FEWEST_RANKED
        if not (open_to_it if self.rank is None else self.rank):
            return self
        low_rank = LowRank.of(self, search)
        return low_rank if self.rank or low_rank.pays(search.score, search.mesh) else self

    @property
    def pairs(self) -> int:
        """How many pairs of children are mutated."""
        return max(1, (self.population - (3 if self.population >= ALL_PROBES else 1)) // 2)

    @property
    def candidates(self) -> slice:
        probes = self.population - 2 * self.pairs
        return slice(-1 if probes == len(PROBES) else -probes, None)

    def start(self, state: FlatState) -> FlatState:
        zeros, half_width = jnp.zeros_like(state.centre), _half_width(state)
        if self.sigma is None and self.rate is None:
            unit = jnp.minimum(shape.first_sizes(state.centre, state.scale), half_width)
        else:
            unit = jnp.where(jnp.isfinite(half_width), half_width, state.scale)
        sigma = FIRST_SIGMA if self.sigma is None else self.sigma
        scale = _representable(sigma * unit, state.centre)
        # A step has more noise in it when the pairs are few, or far fewer than the parameters.
        ratio = min(0.55, 0.17 * self.pairs**0.25, 2 * math.sqrt(self.pairs / zeros.size))
        memory = Memory(
            velocity=zeros,
            path=zeros,
            drift=zeros,
            age=jnp.int32(0),
            ratio=jnp.array(ratio if self.rate is None else self.rate / sigma, zeros.dtype),
            largest=scale.max(),
            repeatable=jnp.bool(self.population > 3),
            control=Control.first(zeros.dtype, found=self.sigma is not None),
            groups=shape.Groups.by_size(jnp.where(half_width > 0, scale, scale.max())),
        )
        key = jax.random.fold_in(state.key(), 0)  # `adapt` uses this generation's own key for the next
        return self._ready(state._replace(scale=scale, memory=memory), key, jnp.bool(False))

    def draw(self, state: FlatState, indices: Indices) -> Float[Array, "chunk size"]:
        memory = _STRUCTURE.unflatten(state.memory[VERSION])
        probe, dtype = (indices - 2 * self.pairs)[:, None], state.centre.dtype
        along = sum(jnp.where(probe == index, jnp.array(t, dtype), 0) for index, t in enumerate(PROBES))
        mutation = moves.of_children(memory.columns, indices, self.pairs, dtype) * memory.short[None]
        return state.centre[None] + jnp.where(probe < 0, mutation, along * memory.drift[None])

    def adapt(self, state: FlatState, losses: Losses, children: Children) -> FlatState:
        memory, dtype = _STRUCTURE.unflatten(state.memory[VERSION]), state.centre.dtype
        plus, minus = losses[: 2 * self.pairs].reshape(-1, 2).T
        gaps, means = jnp.where(plus == minus, 0, minus - plus), plus / 2 + minus / 2  # two failures tie
        direction, curvature = moves.estimate(memory.columns, gaps, means, dtype)
        blocked = jnp.where(direction > 0, state.centre >= state.high, state.centre <= state.low)
        direction = jnp.where(blocked, 0, direction)
        direction /= jnp.maximum(jnp.sqrt(jnp.mean(direction**2)), 1e-3)
        path = PATH_DECAY * memory.path + math.sqrt(1 - PATH_DECAY**2) * direction

        if self.population > 3:
            repeated = (losses[2 * self.pairs] == losses[2 * self.pairs + 1]) | (memory.age > 0)
            memory = memory._replace(repeatable=memory.repeatable & repeated)
        seen = self._evidence(state._replace(memory=memory), losses, path)
        # Without the barrier, XLA would work these few numbers out again in every kernel that uses them.
        seen, (control, decision) = jax.lax.optimization_barrier((seen, memory.control.after(seen)))
        state = state._replace(memory=memory._replace(control=control))
        state = _stepped(state, direction, path, decision)
        by_curvature, unsettled = memory.groups.changes(curvature, self.pairs, seen)
        state = _resized(state, jnp.where(memory.one_sided, 0, by_curvature), seen, decision)
        if self.rate is not None:  # it stays as given while σ is sought, and σ stops halving once below it
            ratio = memory.ratio * jnp.exp(jnp.where(decision.seeking, -decision.change, 0))
            control = control._replace(successes=jnp.where(ratio > 1, 1, control.successes))
            state = state._replace(memory=state.memory._replace(ratio=ratio, control=control))

        linear = abs(means - jnp.roll(means, 1)).sum() < LINEAR / math.sqrt(2) * abs(gaps).sum()
        one_sided = memory.one_sided | (linear & ~unsettled & ~decision.seeking)
        # Only a mirrored generation shows the curvature, and whether the loss is still linear.
        due = state.memory.age % jnp.where(seen.successes > SURELY_LINEAR, *MIRRORED_EVERY) == 0
        return self._ready(state, state.key(), one_sided & ~due)

    def _ready(self, state: FlatState, key: PRNGKeyArray, one_sided: Flag) -> FlatState:
        """The state with the moves of its next children, and its memory as plain arrays."""
        size, age, short = len(state.centre), state.memory.age, state.scale / moves.RMS
        one_sided &= 4 <= self.pairs < size / 2
        if size <= self.population:
            # Moves of fixed lengths would miss a ripple of that length, so sweep from 0.5 to 1.5 times σ.
            short *= ((age % 89 * 55 + 44) % 89).astype(short.dtype) / 88 + 0.5
        columns = moves.choose(key, size, self.pairs, one_sided)
        memory = state.memory._replace(columns=columns, one_sided=one_sided, short=short)
        return state._replace(memory={VERSION: jax.tree.leaves(memory)})

    def _evidence(self, state: FlatState, losses: Losses, path: Vector) -> Evidence:
        pairs, probes, dtype = losses[: 2 * self.pairs].reshape(-1, 2), losses[2 * self.pairs :], path.dtype
        here = probes[0] if len(probes) else state.loss  # with no child to spare, the best stands in
        low, high = jnp.minimum(*pairs.T), jnp.maximum(*pairs.T)
        vote = jnp.zeros((), dtype)
        if len(probes) > 1:
            ahead = probes[2] <= here if len(probes) > 2 else here <= probes[1]
            vote = ahead.astype(dtype) - (probes[1] < here).astype(dtype)
        record = losses.min() < state.loss
        informative = state.memory.repeatable & ~state.memory.one_sided & ~record
        steps = state.memory.age.astype(dtype) + 1
        return Evidence(
            successes=jnp.mean((low <= here).astype(dtype) + (high <= here).astype(dtype)) / 2,
            rough=jnp.mean((high < here) & informative, dtype=dtype),
            straddled=jnp.mean(((low <= here) & (here <= high)) | (low == high), dtype=dtype) >= 0.9,
            flat=((low == here) & (high == here)).all(),
            behind=here > state.loss,
            failed=jnp.isinf(here),
            record=record,
            spanned=steps >= len(path) / self.pairs,
            vote=jnp.where(state.memory.age > 0, vote, 0),
            straightness=jnp.mean(path**2) / (1 - PATH_DECAY ** (2 * steps)),
        )


def _stepped(state: FlatState, direction: Vector, path: Vector, decision: Decision) -> FlatState:
    """The state with its centre moved."""
    memory, largest = state.memory, jnp.finfo(state.centre.dtype).max / 4
    moving = decision.step > 0
    velocity = MOMENTUM * memory.velocity + (1 - MOMENTUM) * direction
    step = decision.step * memory.ratio * state.scale * (MOMENTUM * velocity + (1 - MOMENTUM) * direction)
    centre = jnp.clip(jnp.clip(state.centre + step, -largest, largest), state.low, state.high)
    drift = (memory.drift + (centre - state.centre)) * (1 - 1 / memory.control.window)
    memory = memory._replace(
        velocity=jnp.where(moving & ~decision.restart, velocity, 0),
        path=jnp.where(moving, path, 0),
        drift=jnp.where(decision.restart, 0, drift),
        age=memory.age + moving.astype(jnp.int32),
    )
    return state._replace(centre=jnp.where(decision.restart, state.best, centre), memory=memory)


def _resized(state: FlatState, by_curvature: Vector, seen: Evidence, decision: Decision) -> FlatState:
    """The state with its next σ."""
    memory, scale = state.memory, state.scale
    # On a plateau the smallest sizes grow the most, since they may be what hides the slope.
    growth = jnp.where(seen.flat, jnp.maximum(memory.largest**0.1 / scale**0.1, 1), 1)
    growth *= jnp.exp(decision.change + jnp.where(decision.seeking, 0, by_curvature))
    # The size of a parameter that the loss ignores would grow for ever, so only one that travels gets large.
    travels = abs(memory.path) > jnp.where(seen.straight, *TRAVELS)
    ceiling = jnp.maximum(memory.largest, 8 * scale.min())
    ceiling = jnp.maximum(ceiling, jnp.maximum(0.97 * scale, abs(state.centre) / 30))
    ceiling = jnp.minimum(jnp.where(decision.seeking | travels, jnp.inf, ceiling), _half_width(state))
    return state._replace(scale=_representable(jnp.minimum(scale * growth, ceiling), state.centre))


def _half_width(state: FlatState) -> Vector:
    return state.high / 2 - state.low / 2


def _representable(scale: Vector, centre: Vector) -> Vector:
    """Sizes whose moves are neither rounded away nor infinite."""
    limits = jnp.finfo(scale.dtype)
    return jnp.clip(scale, limits.eps * abs(centre) + limits.tiny / limits.eps, limits.max / 64)
