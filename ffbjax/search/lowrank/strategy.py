"""The search that `Mirrored` becomes on a model of large matrices. See docs/low-rank.md."""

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
from ffbjax.search.control import Constants, Control, Evidence, hypergradient, with_improvements
from ffbjax.search.flat import Flattener, Vector
from ffbjax.search.generation import Children, Search
from ffbjax.search.lowrank import moves
from ffbjax.search.lowrank.factored import Term, product
from ffbjax.search.lowrank.scoring import Centre
from ffbjax.search.moves import centred_ranks
from ffbjax.search.state import FlatState, Indices, Losses
from ffbjax.search.strategy import Strategy

FEWEST_FACTORED = 2**15  # parameters, for low rank to be chosen unasked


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
    _constants: Constants

    traced = ("sigma", "rate")
    _factors = True

    @classmethod
    def of(cls, mirrored: Any, search: Search) -> Self:
        flattener, finite = search.flattener, np.isfinite(search.low) | np.isfinite(search.high)
        parts = np.split(finite, flattener.starts[1:]) if finite.size > 1 else [finite] * len(flattener.sizes)
        options = {name: getattr(mirrored, name) for name in ("population", "sigma", "rate")}
        options["_constants"] = mirrored._constants._replace(cooling=mirrored._constants.ranked_cooling)
        bounded = tuple(bool(part.any()) for part in parts)
        return cls(flattener=flattener, bounded=bounded, rank=mirrored.rank or 1, **options)

    @property
    def mutants(self) -> int:
        return self.population - 2

    @property
    def first_sigma(self) -> float:
        return self._constants.first_sigma if self.sigma is None else self.sigma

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
        return free.sum() >= enough and np.delete(sizes, [*self.formed(score, mesh)]).sum() >= enough

    def centre(self, state: FlatState) -> Centre:
        return self._sharing(*map(self.flattener.unravel, (state.centre, state.low, state.high)))

    def _sharing(self, leaves: list[Array], low: list[Array], high: list[Array]) -> Centre:
        return Centre(
            leaves, [(a, b) if has else None for has, a, b in zip(self.bounded, low, high, strict=True)]
        )

    def moves(self, state: FlatState, indices: Indices) -> list[Term]:
        sizes = (
            jnp.where(indices < self.mutants, state.memory["sigma"], 0)[:, None] * state.memory["units"][None]
        )
        return moves.draw(state.key(), indices, sizes, self.shapes)

    def average(self, state: FlatState) -> Vector:
        return state.best + state.memory["share"] * (state.centre - state.best)

    def start(self, state: FlatState) -> FlatState:
        first = functools.partial(jnp.array, dtype=state.centre.dtype)
        units = state.scale[np.minimum(self.flattener.starts, len(state.scale) - 1)]
        memory = {
            "units": units,
            "sigma": first(self.first_sigma),
            "share": first(1),  # of the way from the best to the centre, at which the average lies
            "control": [*Control.first(self._constants, self, units.max())],
        }
        return self._remembering(state, memory)

    def draw(self, state: FlatState, indices: Indices) -> Float[Array, "chunk size"]:
        changes = [product(term).sum(1) for term in self.moves(state, indices)]
        mutants = state.centre[None] + self.flattener.ravel(changes)
        return jnp.where(indices[:, None] == self.population - 1, self.average(state)[None], mutants)

    def adapt(self, state: FlatState, losses: Losses, children: Children) -> FlatState:
        k, memory, mutants, (centre, average) = self._constants, state.memory, losses[:-2], losses[-2:]
        control, seen = Control(*memory["control"]), Evidence.of(mutants, centre, average, state.loss)
        sigma = jnp.log(memory["sigma"] / self.first_sigma)

        # Ranks become the quantiles of a normal distribution.
        scores = -lax.erf_inv(centred_ranks(mutants[None])[0].astype(losses.dtype) / self.mutants)
        weights = with_improvements(
            k, scores / jnp.maximum(jnp.linalg.norm(scores), 1e-9), mutants, centre, seen
        )
        weights *= control.stride(k, self, seen, sigma)
        move = moves.weighted_sum(functools.partial(self.moves, state), weights, self.shapes)
        turn = hypergradient(k, move, state.centre - state.best)
        control, change = control.after(k, self, seen, sigma, sigma, turn)

        behind = jnp.where(average < state.loss, 1, 1 - memory["share"]) * (1 - 1 / control.window(k))
        limits = jnp.finfo(losses.dtype)
        new = {
            "sigma": jnp.clip(memory["sigma"] * jnp.exp(change), limits.eps, math.sqrt(limits.max)),
            "share": 1 - behind,
            "control": [*control],
        }
        moved = jnp.where(seen.lost, state.best, state.centre + move)
        return self._remembering(state._replace(centre=moved), memory | new)

    def _remembering(self, state: FlatState, memory: dict[str, Any]) -> FlatState:
        """`scale` is only the root mean square of the mutations, to save a copy of the parameters."""
        shares = (np.array(self.flattener.sizes) / len(state.centre)).astype(state.centre.dtype)
        return state._replace(
            memory=memory, scale=memory["sigma"] * jnp.sqrt(shares @ memory["units"] ** 2)[None]
        )
