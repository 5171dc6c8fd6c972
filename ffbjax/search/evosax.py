"""evosax's algorithms as strategies. evosax is optional: the user imports it, and ffbjax never does."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ffbjax.search.generation import Children
from ffbjax.search.state import FlatState, Indices, Losses
from ffbjax.search.strategy import Strategy


def from_evosax(
    algorithm: type,
    *,
    population: int,
    bounds: tuple[PyTree, PyTree] | None = None,
    params: Mapping[str, Any] | None = None,
    **options: Any,
) -> Strategy:
    """One of evosax's distribution-based algorithms, as a strategy for `minimize`, `ask` and `tell`.

    Its settings keep evosax's meanings and defaults, so `std_init` is in the parameters' own units. It holds
    the whole population in memory. A child outside the bounds gets the loss of the nearest point inside.

    Args:
        algorithm: The class, such as `evosax.algorithms.CMA_ES`. The Stein variational ones, which evolve
            several populations, are refused.
        population: Children a generation.
        bounds: As for any `Strategy`.
        params: Changes to the algorithm's `default_params`, such as `{"std_init": 0.1}`.
        **options: Further arguments of its constructor, such as `optimizer`.
    """
    if not (inspect.isclass(algorithm) and hasattr(algorithm, "get_mean")):
        raise TypeError(
            f"algorithm must be a distribution-based class of evosax, such as CMA_ES, not {algorithm!r}"
        )
    if "num_populations" in inspect.signature(algorithm).parameters:
        raise TypeError(
            f"{algorithm.__name__} evolves several populations, and a strategy has one; use evosax's own loop"
        )
    changes, arguments = (tuple(sorted(mapping.items())) for mapping in (params or {}, options))
    return Evosax(
        algorithm=algorithm, population=population, bounds=bounds, params=changes, options=arguments
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Evosax(Strategy):
    """Its memory is the coming generation's children, and the leaves of evosax's state."""

    algorithm: type
    params: tuple[tuple[str, Any], ...]
    options: tuple[tuple[str, Any], ...]

    @property
    def candidates(self) -> slice:
        return slice(0)  # under noise, the algorithm's mean is its answer

    def start(self, state: FlatState) -> FlatState:
        with _as_evosax_expects():
            algorithm, params = self._build(state)
            key = jax.random.fold_in(state.key(), 2)
            return self._asked(state, key, algorithm, params, algorithm.init(key, state.centre, params))

    def draw(self, state: FlatState, indices: Indices) -> Float[Array, "chunk size"]:
        return state.memory["children"][indices]

    def adapt(self, state: FlatState, losses: Losses, children: Children) -> FlatState:
        # Some algorithms average the losses, so a failure counts as a little worse than the worst success.
        finite = jnp.isfinite(losses)
        best, worst = losses.min(), losses.max(where=finite, initial=-jnp.inf)
        penalty = jnp.where(finite.any(), worst + (worst - best) + 1e-3 * abs(worst), 0)
        tell_key, ask_key = jax.random.split(state.key())
        with _as_evosax_expects():
            algorithm, params = self._build(state)
            structure = jax.tree.structure(jax.eval_shape(algorithm.init, tell_key, state.centre, params))
            old, population = jax.tree.unflatten(structure, state.memory["state"]), state.memory["children"]
            inner, _ = algorithm.tell(tell_key, population, jnp.where(finite, losses, penalty), old, params)
            # One that divides by the spread of the losses gives NaN when they all tie. That step is dropped.
            sound = jnp.isfinite(inner.mean).all()
            inner = jax.tree.map(lambda new, old: jnp.where(sound, new, old).astype(old.dtype), inner, old)
            return self._asked(state, ask_key, algorithm, params, inner)

    def _build(self, state: FlatState) -> tuple[Any, Any]:
        with jax.ensure_compile_time_eval():  # constructors compute sizes with jax.numpy
            solution = jnp.zeros(state.centre.shape, state.centre.dtype)
            algorithm = self.algorithm(
                population_size=self.population, solution=solution, **dict(self.options)
            )
            return algorithm, algorithm.default_params.replace(**dict(self.params))

    def _asked(self, state: FlatState, key: Array, algorithm: Any, params: Any, inner: Any) -> FlatState:
        inner = inner.replace(mean=jnp.clip(inner.mean, state.low, state.high))
        children, inner = algorithm.ask(key, inner, params)
        if children.shape != (self.population, state.centre.size):
            raise ValueError(
                f"{self.algorithm.__name__} draws children of shape {children.shape} when asked for "
                f"{self.population}; choose another population, such as an even one"
            )
        memory = {"children": children.astype(state.centre.dtype), "state": jax.tree.leaves(inner)}
        deviations = jnp.sqrt(jnp.mean((children - inner.mean) ** 2, 0))
        return state._replace(centre=inner.mean, scale=deviations, memory=memory)


@contextlib.contextmanager
def _as_evosax_expects() -> Iterator[None]:
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
