"""Mirrored sampling: opposite children measure the slope by their difference, the curvature by their sum."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from ffbjax import checkpoint, checks
from ffbjax.checkpoint.digests import ADDED
from ffbjax.search import evidence, moves, shape
from ffbjax.search.control import Constants, Control, first_sigma, hypergradient
from ffbjax.search.evidence import Flag, Scalar
from ffbjax.search.flat import Vector
from ffbjax.search.generation import Children, Search
from ffbjax.search.lowrank.strategy import LowRank
from ffbjax.search.state import FlatState, Indices, Losses, rms
from ffbjax.search.strategy import Strategy

FEWEST_RANKED = 16  # children, for moves of low rank to be chosen unasked
HIGHEST_RANK = 1024


class Memory(NamedTuple):
    """`FlatState.scale` holds σ, the root mean square of each parameter's mutations."""

    velocity: Vector  # a running mean of the downhill direction
    drift: Vector  # from the centre's running average to the centre
    origin: Scalar  # the mean logarithm of the units
    largest: Scalar  # the largest unit
    lowest: Scalar  # the loss that the best will have, unless that is noisy
    control: Control
    columns: Any = None  # the `moves.Columns` of this generation
    short: Any = None  # and each parameter's short move


# States hold a memory as plain arrays, under a name that must change whenever their meaning does.
VERSION = "version 4"


def _packed(memory: Memory) -> dict[str, list[Array]]:
    """The control's numbers share one array, since a GPU would launch a kernel to copy each."""
    return {VERSION: jax.tree.leaves(memory._replace(control=jnp.stack(memory.control)))}  # type: ignore[arg-type]


def _unpacked(state: FlatState) -> Memory:
    memory = Memory(*state.memory[VERSION])
    return memory._replace(control=Control(*memory.control))


@checkpoint.register("search.Mirrored")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Mirrored(Strategy):
    """An evolution strategy that follows the slope, and finds its own mutation size and step from the loss.

    Children are `centre + σ · moves`, whose moves are rows of a Hadamard matrix (compare Choromanski and
    others, "Structured Evolution with Compact Architectures for Scalable Policy Optimization", 2018). The
    centre follows the ranks of their losses with Nesterov's momentum:

        direction = Σ normal_score(rank) · moves       centre += rate · momentum(direction)

    Now and then, and whenever the loss curves strongly, the children come in opposite pairs. Those measure
    the curvature, which sets the first rates and gives each parameter its own σ. Later the rate rises while
    the centre beats its running average and keeps its direction, and otherwise falls. σ follows the share of
    children that beat the centre. Nothing depends on the length of the run.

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
            by_leaf = shape.by_leaf(k, state.sizes, zeros.dtype)
            unit = jnp.minimum(shape.first_sizes(state.centre, state.scale) * by_leaf, half_width)
        else:
            unit = jnp.where(jnp.isfinite(half_width), half_width, state.scale)
        first = first_sigma(k, self)
        scale = _representable(first * unit, state.centre)
        memory = Memory(
            velocity=zeros,
            drift=zeros,
            origin=jnp.log(scale).mean() - jnp.log(first),
            largest=scale.max() / first,
            lowest=jnp.full_like(state.loss, -jnp.inf),
            control=Control.first(k, self, unit.max()),
        )
        return self._ready(state._replace(scale=scale, memory=memory), state.generation)

    def draw(self, state: FlatState, indices: Indices) -> Float[Array, "chunk size"]:
        memory, extra = _unpacked(state), (indices - 2 * self.pairs)[:, None]
        mutation = moves.of_children(memory.columns, indices, self.pairs, state.centre.dtype)
        probes = evidence.probing(indices, 2 * self.pairs, memory.control.survey)
        mutation *= jnp.where(probes, evidence.PROBE, 1)[:, None]
        back = jnp.where(extra > 0, -memory.drift[None], 0)
        return state.centre[None] + jnp.where(extra < 0, mutation * memory.short[None], back)

    def adapt(self, state: FlatState, losses: Losses, children: Children) -> FlatState:
        k, memory = self._constants, _unpacked(state)
        control = memory.control
        seen, weights = evidence.read(losses, self.pairs, state.loss, memory.lowest, control.survey, k.greed)
        direction, curvature = moves.estimate(memory.columns, weights)
        blocked = jnp.where(direction > 0, state.centre >= state.high, state.centre <= state.low)
        direction = jnp.where(blocked, 0, direction)

        levels, turn = jnp.log(state.scale), hypergradient(k, direction, memory.velocity)
        sigma, widest = levels.mean() - memory.origin, levels.max() - jnp.log(memory.largest)
        decision, unravel = ravel_pytree(control.after(k, self, seen, sigma, widest, turn, len(levels)))
        # Without the barrier, XLA would work these few numbers out again in every kernel that uses them.
        decision, lost, flat = jax.lax.optimization_barrier((decision, seen.lost, seen.flat))
        control, change, stride = unravel(decision)
        state = state._replace(memory=memory._replace(control=control, lowest=losses.min(initial=state.loss)))
        direction /= jnp.maximum(rms(direction), 1e-3)
        state = _stepped(k, state, direction, stride, self.pairs, lost)

        changes = change + jnp.where(stride == 0, 0, shape.changes(k, curvature, self.pairs))
        # On a plateau the smallest sizes grow the most, since they may be what hides the slope.
        changes += jnp.where(flat, (levels.max() - levels) / 3, 0)
        state = _resized(state, changes, jnp.maximum(jnp.exp(sigma + change), first_sigma(k, self)))
        return self._ready(state, state.generation + 1)

    def _ready(self, state: FlatState, generation: Int[Array, ""]) -> FlatState:
        """The state with the moves of that generation's children, and its memory as plain arrays."""
        size, mirrored = len(state.centre), state.memory.control.mirrored(self._constants, self.pairs)
        short = jnp.where(mirrored, state.scale / moves.RMS, state.scale)
        if size <= self.population:
            # Moves of fixed lengths would miss a ripple of that length, so sweep from 0.5 to 1.5 times σ.
            short *= ((generation % 89 * 55 + 44) % 89).astype(short.dtype) / 88 + 0.5
        columns = moves.choose(state.seed, generation, size, self.pairs, mirrored)
        memory = state.memory._replace(columns=columns, short=short)
        return state._replace(memory=_packed(memory))


def _stepped(
    k: Constants, state: FlatState, direction: Vector, stride: Scalar, pairs: int, lost: Flag
) -> FlatState:
    """With Nesterov's momentum (1983). It builds up, unless the directions are mostly noise."""
    memory, largest = state.memory, jnp.finfo(state.centre.dtype).max / 4
    ramp = k.ramp / (k.ramp + jnp.maximum(memory.control.age - 1, 0))
    friction = jnp.minimum(k.friction + k.friction_by_size * max(len(direction) / pairs, 1) + ramp, 1)
    velocity = memory.velocity + friction * (direction - memory.velocity)
    step = stride * state.scale * (velocity + friction * (direction - velocity))
    centre = jnp.clip(jnp.clip(state.centre + step, -largest, largest), state.low, state.high)
    drift = (memory.drift + (centre - state.centre)) * (1 - 1 / memory.control.window(k))
    memory = memory._replace(
        velocity=jnp.where((stride == 0) | lost, 0, velocity), drift=jnp.where(lost, 0, drift)
    )
    return state._replace(centre=jnp.where(lost, state.best, centre), memory=memory)


def _resized(state: FlatState, changes: Vector, usual: Scalar) -> FlatState:
    """Without a ceiling, the σ of a parameter that the loss ignores would grow for ever."""
    ceiling = jnp.minimum(2 * state.memory.largest * usual, _half_width(state))
    scale = jnp.minimum(state.scale * jnp.exp(changes), ceiling)
    return state._replace(scale=_representable(scale, state.centre))


def _half_width(state: FlatState) -> Vector:
    return state.high / 2 - state.low / 2


def _representable(scale: Vector, centre: Vector) -> Vector:
    """Sizes whose moves are neither rounded away nor infinite."""
    limits = jnp.finfo(scale.dtype)
    return jnp.clip(scale, limits.eps * abs(centre) + limits.tiny / limits.eps, limits.max / 64)
