"""The search that `Mirrored` becomes on a model of large matrices. docs/low-rank.md explains its rules."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ffbjax.run.devices import Mesh
from ffbjax.run.tracing import Traced
from ffbjax.search.evidence import normal_scores
from ffbjax.search.flat import Flattener, Vector
from ffbjax.search.generation import Children, Search
from ffbjax.search.lowrank import moves
from ffbjax.search.lowrank.factored import Term, product
from ffbjax.search.lowrank.scoring import Centre
from ffbjax.search.state import FlatState, Indices, Losses
from ffbjax.search.strategy import Strategy

FEWEST_FACTORED = 2**15  # parameters, for low rank to be chosen unasked

# Sizes are in units of each leaf's `scale`, and changes are logarithms.
FIRST_SIGMA, FIRST_STEP = 0.1, 0.025
SUCCESS_RATE, SUCCESS_GAIN, HOPELESS = 0.35, 0.5, 0.02  # below the last, σ halves
PLATEAU_GROWTH = 0.3
LEAST_STEP, MOST_STEP = 0.04, 0.3  # in σs, times the root of the number of mutants
VOTE = 0.1
COOLING = 50  # steps, after which the least step falls as the root of their number
WINDOW = 0.06  # of the running average, as a share of the steps so far


@dataclasses.dataclass(frozen=True, kw_only=True)
class LowRank(Strategy):
    """All but two children are mutants. The last two are the centre, and its running average.

    That average is kept in the best so far, so the state holds no third copy of the parameters.
    """

    flattener: Flattener
    bounded: tuple[bool, ...]  # for each leaf
    rank: int
    sigma: float | None
    rate: float | None

    traced = ("sigma", "rate")
    _factors = True

    @classmethod
    def of(cls, mirrored: Any, search: Search) -> Self:
        flattener, finite = search.flattener, np.isfinite(search.low) | np.isfinite(search.high)
        parts = np.split(finite, flattener.starts[1:]) if finite.size > 1 else [finite] * len(flattener.sizes)
        options = {name: getattr(mirrored, name) for name in ("population", "sigma", "rate")}
        bounded = tuple(bool(part.any()) for part in parts)
        return cls(flattener=flattener, bounded=bounded, rank=mirrored.rank or 1, **options)

    @property
    def mutants(self) -> int:
        return self.population - 2

    @property
    def first_sigma(self) -> float:
        return FIRST_SIGMA if self.sigma is None else self.sigma

    @property
    def candidates(self) -> slice:
        return slice(-1, None)

    @property
    def shapes(self) -> list[list[moves.Shape]]:
        return [moves.factor_shapes(shape, self.rank) for shape in self.flattener.shapes]

    def formed(self, score: Traced, mesh: Mesh) -> dict[int, str]:
        """Why, for the index of each leaf that this loss makes a child form."""
        flattener = self.flattener
        leaves: list[Any] = [*map(jax.ShapeDtypeStruct, flattener.shapes, flattener.dtypes)]
        terms: Any = [[jax.ShapeDtypeStruct(shape, flattener.dtype) for shape in x] for x in self.shapes]
        return self._sharing(leaves, leaves, leaves).formed(score, terms, mesh)

    def pays(self, score: Traced, mesh: Mesh) -> bool:
        """Whether most of the parameters, and many, need never be formed."""
        sizes = np.array(self.flattener.sizes)
        enough = max(FEWEST_FACTORED, sizes.sum() / 2)
        free = sizes * [*map(moves.is_matrix, self.flattener.shapes)] * np.logical_not(self.bounded)
        return bool(free.sum() >= enough and np.delete(sizes, [*self.formed(score, mesh)]).sum() >= enough)

    def centre(self, state: FlatState) -> Centre:
        return self._sharing(*map(self.flattener.unravel, (state.centre, state.low, state.high)))

    def _sharing(self, leaves: list[Array], low: list[Array], high: list[Array]) -> Centre:
        return Centre(
            leaves, [(a, b) if has else None for has, a, b in zip(self.bounded, low, high, strict=True)]
        )

    def terms(self, state: FlatState, indices: Indices) -> list[Term]:
        sizes = (
            jnp.where(indices < self.mutants, state.memory["sigma"], 0)[:, None] * state.memory["units"][None]
        )
        return moves.draw(state.key(), indices, sizes, self.shapes)

    def average(self, state: FlatState) -> Vector:
        return state.best + state.memory["share"] * (state.centre - state.best)

    def start(self, state: FlatState) -> FlatState:
        first = functools.partial(jnp.array, dtype=state.centre.dtype)
        sigma = first(self.first_sigma)
        memory = {
            "units": state.scale[np.minimum(self.flattener.starts, len(state.scale) - 1)],
            "sigma": sigma,
            "step": first(self._least_step(sigma)),
            "share": first(1),  # of the way from the best to the centre, at which the average lies
            "heat": first(1),  # halves whenever the centre has to go back
            "age": first(0),  # steps taken
        }
        return self._remembering(state, memory)

    def draw(self, state: FlatState, indices: Indices) -> Float[Array, "chunk size"]:
        changes = [product(term).sum(1) for term in self.terms(state, indices)]
        mutants = state.centre[None] + self.flattener.ravel(changes)
        return jnp.where(indices[:, None] == self.population - 1, self.average(state)[None], mutants)

    def adapt(self, state: FlatState, losses: Losses, children: Children) -> FlatState:
        memory, dtype, mutants, (here, average) = state.memory, state.centre.dtype, losses[:-2], losses[-2:]
        ties = jnp.mean(mutants == here, dtype=dtype)
        successes = jnp.mean(mutants < here, dtype=dtype) + ties / 2
        trust = jnp.minimum(successes / SUCCESS_RATE, 1)  # while σ is far too large, the centre waits
        age, flat = memory["age"] + trust, ties > 0.5
        lost = flat & (here > state.loss)  # the centre has strayed onto a plateau, or to where the loss fails
        heat = jnp.where(lost, memory["heat"] / 2, memory["heat"])

        sigma, root = memory["sigma"], math.sqrt(self.mutants)
        vote = jnp.where(here == average, 0, jnp.where(here < average, VOTE, -VOTE)) * trust
        step = jnp.minimum(memory["step"] * jnp.exp(vote) * heat / memory["heat"], MOST_STEP * root * sigma)
        step = jnp.maximum(step, self._least_step(sigma) * heat * lax.rsqrt(1 + age / COOLING))

        weights = normal_scores(mutants)
        weights *= trust * step / sigma / jnp.maximum(jnp.linalg.norm(weights), 1e-9)
        move = moves.weighted_sum(functools.partial(self.terms, state), weights, self.shapes)

        change = jnp.where(successes < HOPELESS, -math.log(2), SUCCESS_GAIN * (successes - SUCCESS_RATE))
        change = jnp.where(lost, 0, jnp.where(flat, PLATEAU_GROWTH, change))
        largest = jnp.maximum(jnp.maximum(jnp.where(flat, 1, FIRST_SIGMA), self.first_sigma), step)
        behind = jnp.where(average < state.loss, 1, 1 - memory["share"]) * (1 - 1 / (1 + WINDOW * age))
        limits = jnp.finfo(dtype)
        new = {
            "sigma": jnp.clip(sigma * jnp.exp(change), limits.eps, largest),
            "step": jnp.minimum(step, math.sqrt(limits.max)),
            "share": 1 - behind,
            "heat": jnp.maximum(heat, limits.eps),
            "age": age,
        }
        centre = jnp.where(lost, state.best, state.centre + move)
        return self._remembering(state._replace(centre=centre), memory | new)

    def _least_step(self, sigma: Array) -> Array:
        """Before any cooling. It is also the first."""
        if self.rate is None:
            return jnp.minimum(FIRST_STEP, LEAST_STEP * math.sqrt(self.mutants) * sigma)
        return self.rate * jnp.minimum(sigma / self.first_sigma, 1)

    def _remembering(self, state: FlatState, memory: dict[str, Any]) -> FlatState:
        """`scale` is only the root mean square of the mutations, to save a copy of the parameters."""
        shares = (np.array(self.flattener.sizes) / len(state.centre)).astype(state.centre.dtype)
        return state._replace(
            memory=memory, scale=memory["sigma"] * jnp.sqrt(shares @ memory["units"] ** 2)[None]
        )
