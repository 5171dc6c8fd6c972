"""Mirrored sampling: opposite children measure the slope by their difference, the curvature by their sum."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ffbjax import checkpoint, checks
from ffbjax.checkpoint.digests import ADDED
from ffbjax.search import moves, shape
from ffbjax.search.control import Constants, Control, Evidence, Flag, Scalar, hypergradient, with_improvements
from ffbjax.search.flat import Vector
from ffbjax.search.generation import Children, Search
from ffbjax.search.lowrank.strategy import LowRank
from ffbjax.search.state import FlatState, Indices, Losses, rms
from ffbjax.search.strategy import Strategy

FEWEST_RANKED = 16  # children, for moves of low rank to be chosen unasked
HIGHEST_RANK = 1024
MIRRORED_EVERY = 8  # generations, since only a mirrored one shows the curvature


class Memory(NamedTuple):
    """`FlatState.scale` holds σ, the root mean square of each parameter's mutations."""

    velocity: Vector  # a running mean of the downhill direction
    drift: Vector  # from the centre's running average to the centre
    origin: Scalar  # the mean logarithm of σ at the start
    largest: Scalar  # the largest σ at the start
    control: Control
    columns: moves.Columns | None = None  # this generation's
    one_sided: Flag | None = None  # whether they leave the children unmirrored
    short: Vector | None = None  # this generation's short move


# States hold a memory as plain arrays, under a name that must change whenever their meaning does.
VERSION = "version 3"
_STRUCTURE: Any = jax.tree.structure(Memory(*[0] * 4, Control(*[0] * 6), 0, 0, 0))  # type: ignore


@checkpoint.register("search.Mirrored")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Mirrored(Strategy):
    """An evolution strategy that follows the slope, and finds its own mutation size and step from the loss.

    Children come in pairs `centre ± σ · moves`, whose moves are rows of a Hadamard matrix (compare
    Choromanski and others, "Structured Evolution with Compact Architectures for Scalable Policy
    Optimization", 2018). The centre follows the ranks of their losses with Nesterov's momentum:

        direction = Σ signed_rank(L₋ − L₊) · moves       centre += rate · momentum(direction)

    Each parameter has its own σ, which shrinks where the curvature is high. The rate rises while the centre
    beats its running average and keeps its direction, and otherwise falls. σ stays near it, and follows the
    share of children that beat the centre. Where the loss is nearly linear, most generations are not
    mirrored, and measure twice as many directions. Nothing depends on the length of the run.

    `sigma` and `rate` are in units of half the width of a parameter's bounds, if both are finite, and
    otherwise of four times the mean magnitude of its leaf.

    Attributes:
        population: Children a generation. The last two are the centre and its running average.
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
    _constants = Constants()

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
        return max(1, (self.population - 1 - (self.population > 5)) // 2)

    @property
    def candidates(self) -> slice:
        return slice(-1 if self.population > 2 else None, None)

    def start(self, state: FlatState) -> FlatState:
        zeros, half_width, k = jnp.zeros_like(state.centre), _half_width(state), self._constants
        if self.sigma is None and self.rate is None:
            unit = jnp.minimum(shape.first_sizes(state.centre, state.scale), half_width)
        else:
            unit = jnp.where(jnp.isfinite(half_width), half_width, state.scale)
        scale = _representable((k.first_sigma if self.sigma is None else self.sigma) * unit, state.centre)
        memory = Memory(
            velocity=zeros,
            drift=zeros,
            origin=jnp.log(scale).mean(),
            largest=scale.max(),
            control=Control.first(k, self, unit.max()),
        )
        key = jax.random.fold_in(state.key(), 0)  # `adapt` uses this generation's own key for the next
        return self._ready(state._replace(scale=scale, memory=memory), key, jnp.bool(False))

    def draw(self, state: FlatState, indices: Indices) -> Float[Array, "chunk size"]:
        memory, probe = _STRUCTURE.unflatten(state.memory[VERSION]), (indices - 2 * self.pairs)[:, None]
        mutation = moves.of_children(memory.columns, indices, self.pairs, state.centre.dtype)
        back = jnp.where(probe > 0, -memory.drift[None], 0)
        return state.centre[None] + jnp.where(probe < 0, mutation * memory.short[None], back)

    def adapt(self, state: FlatState, losses: Losses, children: Children) -> FlatState:
        k, memory = self._constants, _STRUCTURE.unflatten(state.memory[VERSION])
        mutants, probes = losses[: 2 * self.pairs], losses[2 * self.pairs :]
        centre, average = (probes[0], probes[-1]) if len(probes) else (state.loss, state.loss)
        seen = Evidence.of(mutants, centre, average, state.loss)
        weights = with_improvements(k, moves.weights(mutants), mutants, centre, seen)
        direction, curvature = moves.estimate(memory.columns, weights)
        blocked = jnp.where(direction > 0, state.centre >= state.high, state.centre <= state.low)
        direction = jnp.where(blocked, 0, direction)
        direction /= jnp.maximum(rms(direction), 1e-3)

        levels, turn = jnp.log(state.scale), hypergradient(k, direction, memory.velocity)
        sigma, widest = levels.mean() - memory.origin, levels.max() - jnp.log(memory.largest)
        control, change = memory.control.after(k, self, seen, sigma, widest, turn)
        stride = memory.control.stride(k, self, seen, sigma)
        # Without the barrier, XLA would work these few numbers out again in every kernel that uses them.
        seen, control, change, stride = jax.lax.optimization_barrier((seen, control, change, stride))
        state = state._replace(memory=memory._replace(control=control))
        state = _stepped(k, state, direction, stride, self.pairs, seen.lost)

        by_curvature = shape.changes(k, curvature, self.pairs)
        changes = change + jnp.where(memory.one_sided | (stride == 0), 0, by_curvature)
        # On a plateau the smallest sizes grow the most, since they may be what hides the slope.
        changes += jnp.where(seen.flat, (levels.max() - levels) / 3, 0)
        state = _resized(state, changes, sigma + change)

        one_sided = memory.one_sided | (moves.linear(mutants, k.linear) & (stride > 0))
        return self._ready(state, state.key(), one_sided & ((state.generation + 1) % MIRRORED_EVERY != 0))

    def _ready(self, state: FlatState, key: PRNGKeyArray, one_sided: Flag) -> FlatState:
        """The state with the moves of its next children, and its memory as plain arrays."""
        size, age, short = len(state.centre), state.generation, state.scale / moves.RMS
        one_sided &= 4 <= self.pairs < size / 2
        if size <= self.population:
            # Moves of fixed lengths would miss a ripple of that length, so sweep from 0.5 to 1.5 times σ.
            short *= ((age % 89 * 55 + 44) % 89).astype(short.dtype) / 88 + 0.5
        columns = moves.choose(key, size, self.pairs, one_sided)
        memory = state.memory._replace(columns=columns, one_sided=one_sided, short=short)
        return state._replace(memory={VERSION: jax.tree.leaves(memory)})


def _stepped(
    k: Constants, state: FlatState, direction: Vector, stride: Scalar, pairs: int, lost: Flag
) -> FlatState:
    """With Nesterov's momentum (1983). It builds up, unless the directions are mostly noise."""
    memory, largest = state.memory, jnp.finfo(state.centre.dtype).max / 4
    ramp = k.ramp / (k.ramp + state.generation.astype(direction.dtype))
    friction = jnp.minimum(k.friction + k.friction_by_size * max(len(direction) / pairs, 1) + ramp, 1)
    velocity = memory.velocity + friction * (direction - memory.velocity)
    step = stride * state.scale * (velocity + friction * (direction - velocity))
    centre = jnp.clip(jnp.clip(state.centre + step, -largest, largest), state.low, state.high)
    drift = (memory.drift + (centre - state.centre)) * (1 - 1 / memory.control.window(k))
    memory = memory._replace(
        velocity=jnp.where((stride == 0) | lost, 0, velocity), drift=jnp.where(lost, 0, drift)
    )
    return state._replace(centre=jnp.where(lost, state.best, centre), memory=memory)


def _resized(state: FlatState, changes: Vector, level: Scalar) -> FlatState:
    """Without a ceiling, the σ of a parameter that the loss ignores would grow for ever."""
    ceiling = jnp.minimum(2 * state.memory.largest * jnp.exp(jnp.maximum(level, 0)), _half_width(state))
    scale = jnp.minimum(state.scale * jnp.exp(changes), ceiling)
    return state._replace(scale=_representable(scale, state.centre))


def _half_width(state: FlatState) -> Vector:
    return state.high / 2 - state.low / 2


def _representable(scale: Vector, centre: Vector) -> Vector:
    """Sizes whose moves are neither rounded away nor infinite."""
    limits = jnp.finfo(scale.dtype)
    return jnp.clip(scale, limits.eps * abs(centre) + limits.tiny / limits.eps, limits.max / 64)
