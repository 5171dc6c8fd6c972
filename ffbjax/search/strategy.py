"""The protocol that strategies follow, and `init`, `ask` and `tell`, which they all get from it."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ffbjax import checks
from ffbjax.run.model import Model, map_numbers
from ffbjax.run.tracing import compiled
from ffbjax.search import bounds, matching, precision
from ffbjax.search.generation import Children, Search
from ffbjax.search.state import FlatState, Indices, Losses, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy(abc.ABC):
    """A way to draw children and to learn from their losses.

    A subclass defines `draw` and `adapt`, and `start` if it needs a memory. They are pure JAX functions of a
    `FlatState`. Bounds, the best so far, pytrees, chunks, meshes and checkpoints are all done for it.

    Attributes:
        population: Children a generation.
        bounds: `(low, high)` or None. Each end is a number, or a pytree like the params (or a prefix of them)
            of numbers, arrays and None. No child leaves them.
    """

    population: int
    bounds: tuple[PyTree, PyTree] | None = None

    traced: ClassVar[tuple[str, ...]] = ()
    """The float fields that the methods see as JAX scalars, so that changing them compiles nothing."""

    _factors: ClassVar[bool] = False  # see `lowrank`

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "population", checks.integer("population", self.population, 1, checks.INT32_MAX)
        )
        if self.bounds is not None:
            object.__setattr__(self, "bounds", bounds.checked(self.bounds))

    def start(self, state: FlatState) -> FlatState:
        """The first state, with its `memory` set, and its `scale` if the one given does not suit."""
        return state

    @abc.abstractmethod
    def draw(self, state: FlatState, indices: Indices) -> Float[Array, "chunk size"]:
        """The children of these indices, as rows. They are then clipped to the bounds.

        A child must depend on nothing but the state and its own index, since it may be drawn in any chunk, on
        any device, and more than once.
        """

    @abc.abstractmethod
    def adapt(self, state: FlatState, losses: Losses, children: Children) -> FlatState:
        """The state with its next `centre`, `scale` and `memory`.

        Args:
            state: As `draw` saw it.
            losses: Of all the children, in order. One that failed has inf.
            children: `children(indices)` gives those children as they were scored.
        """

    @property
    def candidates(self) -> slice:
        """The children that may become the best under a noisy loss, where most winners are only lucky.

        If there are none, the best is the centre.
        """
        return slice(None)

    def _suited(self, search: Search) -> "Strategy":
        """The strategy that does the work on this problem."""
        return self

    def init(self, key: PRNGKeyArray, params: PyTree, loss: ArrayLike) -> State:
        """Start at `params`, whose loss is `loss`."""
        if np.shape(loss) != ():
            raise ValueError(f"the loss must be a scalar, but has shape {np.shape(loss)}; sum or average it")
        model = Model.split(params)
        search, remainder = Search.of(self, model, check_start=True), 0.0
        wide = not isinstance(loss, jax.Array) or loss.dtype.itemsize == 8
        dtype = jnp.result_type(float) if wide else search.flattener.dtype
        if not isinstance(loss, jax.core.Tracer):
            loss, remainder = precision.split(precision.on_host("loss", loss), dtype)
        state = _init(search, checks.key(key), model.weights, loss, dtype)
        return state._replace(params=model.join(state.params), remainder=remainder)

    def ask(self, state: State) -> tuple[PyTree, State]:
        """This generation's children, stacked on a new first axis. They change only after a `tell`."""

        def repeat(leaf: Any) -> Any:
            xp = jnp if isinstance(leaf, jax.Array) else np
            return xp.broadcast_to(leaf, (self.population, *leaf.shape)) if checks.is_array(leaf) else leaf

        model = Model.split(map_numbers(np.asarray, state.params))
        children = _ask(Search.of(self, model), state._replace(params=model.weights, remainder=None))
        stacked = dataclasses.replace(model, fixed=jax.tree.map(repeat, model.fixed))
        return stacked.join(children, [*map(repeat, model.carried)]), state

    def tell(
        self,
        state: State,
        children: PyTree,
        losses: ArrayLike | Sequence[float],
        *,
        parent_loss: ArrayLike | None = None,
    ) -> State:
        """Learn from the losses of the children that `ask` gave. They may come in any order, if both do.

        When the data or the noise has changed, pass the loss of `state.params` on the children's data as
        `parent_loss`. Otherwise one lucky score could never be beaten.

        Raises:
            ValueError: These are other children. Under `jit` and `vmap`, the state turns to NaN instead.
        """
        traced = any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((losses, parent_loss, state.loss))
        )
        losses = (
            checks.array("losses", losses, to_float=True) if traced else precision.on_host("losses", losses)
        )
        if losses.shape != (self.population,):
            raise ValueError(f"losses must have shape ({self.population},), one a child, not {losses.shape}")
        if np.shape(parent_loss) != ():  # type: ignore[arg-type]
            raise ValueError("parent_loss must be a scalar: the loss of state.params")
        model, stacked = Model.split(state.params), Model.split(children).weights
        if [x.shape for x in stacked] != (shapes := [(self.population, *x.shape) for x in model.weights]):
            raise ValueError(f"children must be those that ask gave, with float leaves of shapes {shapes}")

        search, old = Search.of(self, model), state._replace(params=model.weights, remainder=None)
        tell = functools.partial(_tell, search, old, stacked)
        if traced:
            parent = (state.loss, state.remainder) if parent_loss is None else (parent_loss, 0.0)
            new, _, found = tell(losses, *(checks.array("parent_loss", x) for x in parent))
        else:
            exact = precision.join(state.loss, state.remainder)
            exact = exact if parent_loss is None else precision.on_host("parent_loss", parent_loss)
            both, dtype = np.append(losses, exact), state.loss.dtype
            stand_ins = precision.stand_ins_on_host(both, dtype)
            new, order, found = tell(stand_ins[:-1], stand_ins[-1], None)
            lowest = np.append(losses[np.asarray(order)][search.candidates], exact).min()
            (loss, remainder), rounded = precision.split(lowest, dtype), precision.rounded(losses, dtype)
            new = new._replace(loss=loss, remainder=remainder, losses=jax.device_put(rounded))
        if not (isinstance(found, jax.core.Tracer) or found):
            raise ValueError(
                "children must be those that ask gave for this state, unchanged; to round or repair them, do "
                "that in the loss"
            )
        return new._replace(params=model.join(new.params))


@compiled
def _init(search: Search, key: PRNGKeyArray, weights: list[Array], loss: Array, dtype: Any) -> State:
    """If the start has to be clipped by more than rounding, its loss is not known."""
    best = search.clip(start := search.flattener.ravel(weights))
    loss = precision.widened(loss.astype(dtype), dtype)
    loss = jnp.where(jnp.allclose(best, start, rtol=2**-22, atol=0), loss, jnp.inf)
    state = search.start(
        State(best, loss, jnp.int32(0), jax.random.bits(key, (2,), jnp.uint32), best, best, None)
    )
    return state._replace(params=search.flattener.unravel(best))


def _current(search: Search, state: State) -> tuple[State, bool]:
    """The state with a vector for `params`, and whether its memory is of this version of the strategy.

    If it is not, the search goes on afresh from its best.
    """
    state = state._replace(params=search.flattener.ravel(state.params))
    fresh = search.start(state._replace(params=search.clip(state.params)))

    def outline(state: State) -> Any:
        leaves, structure = jax.tree.flatten((state.memory, state.centre))
        return structure, [*map(jnp.shape, leaves)]

    return (state, True) if outline(state) == outline(fresh) else (fresh, False)


@compiled
def _ask(search: Search, state: State) -> list[Array]:
    indices = jnp.arange(search.strategy.population, dtype=jnp.int32)
    return search.flattener.unravel(search.children(_current(search, state)[0], indices))


@compiled
def _tell(
    search: Search, state: State, children: list[Array], losses: Array, parent: Array, remainder: Any
) -> tuple[State, Array, Array]:
    """The next state, where each child is among these, and whether the children are those that were drawn."""
    flattener, dtype, (state, drawn_here) = search.flattener, state.loss.dtype, _current(search, state)
    order, found = jnp.arange(len(losses), dtype=jnp.int32), jnp.bool(True)
    if drawn_here:
        order, found = matching.match(
            children, functools.partial(search.children, state), state.centre, flattener
        )

    def given(indices: Indices) -> Array:
        return flattener.ravel([leaf[order[indices]] for leaf in children])

    losses = precision.widened(losses, dtype)
    if integers := jnp.issubdtype(losses.dtype, jnp.integer):
        parent = precision.join_integer(parent, remainder, losses.dtype)
    else:
        losses, parent = losses.astype(dtype), precision.widened(parent.astype(dtype), dtype)
    new = search.update(state._replace(loss=parent), losses[order], given)
    loss, remainder = (
        precision.split_integer(new.loss, dtype) if integers else (new.loss, jnp.zeros((), dtype))
    )
    best, loss, centre = (jnp.where(found, x, jnp.nan) for x in (new.params, loss, new.centre))
    new = new._replace(loss=loss, remainder=remainder, centre=centre, losses=losses.astype(dtype))
    return new._replace(params=flattener.unravel(best)), order, found
