"""A search as a trainer: `init` scores the start, and `step` is one generation.

`start`, `children` and `update` are the part that needs no loss, and are all that `ask` and `tell` use.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ffbjax.run import devices
from ffbjax.run.history import Record
from ffbjax.run.model import Model
from ffbjax.run.tracing import compiled
from ffbjax.search import bounds, precision, workers
from ffbjax.search.flat import Flattener
from ffbjax.search.state import NOISE, FlatState, Indices, State, generation_key, rms

Children = Callable[[Indices], Float[Array, "chunk size"]]


class Search(NamedTuple):
    """A strategy at work on one problem. It keeps to the bounds and tracks the best, so no strategy has to.

    Its states hold the best `params` as one vector.
    """

    kind: type  # the strategy's class
    fields: dict[str, Any]  # and its attributes, of which the arrays are traced
    flattener: Flattener
    low: Any
    high: Any
    score: Any = None  # the `Traced` loss: (state, weights, key) -> (state, record)
    noisy: bool = False
    chunk: int | None = None
    mesh: devices.Mesh = None
    version: Hashable = None  # of a strategy whose code the user may have changed

    @classmethod
    def of(cls, strategy: Any, model: Model, *, check_start: bool = False) -> "Search":
        flattener = Flattener.of(model)
        limits = bounds.limits(strategy.bounds, model, flattener, check_start=check_start)
        return cls(type(strategy), {}, flattener, *limits).using(strategy)

    def using(self, strategy: Any) -> "Search":
        """With the strategy as it suits this problem, which may depend on the `score`."""
        strategy, dtype = strategy._suited(self), self.flattener.dtype
        fields = vars(strategy) | {"bounds": None}  # they are in its state, so new ones compile nothing
        for name in strategy.traced:
            if (value := fields[name]) is not None:
                traced = isinstance(value, jax.core.Tracer)
                fields[name] = value.astype(dtype) if traced else dtype.type(value)
        return self._replace(kind=type(strategy), fields=fields)

    @property
    def strategy(self) -> Any:
        strategy: Any = object.__new__(self.kind)
        vars(strategy).update(self.fields)
        return strategy

    @property
    def factors(self) -> bool:
        """Whether the strategy can give its children as factors."""
        return self.kind._factors  # type: ignore[attr-defined]

    @property
    def candidates(self) -> slice:
        """The children that may become the best."""
        return self.strategy.candidates if self.noisy or self.factors else slice(None)

    @property
    def rescores(self) -> bool:
        """Whether each generation also scores the best so far."""
        state, record = self.score.code.result_type
        return self.noisy or bool(state) or record.aux is not None

    @compiled
    def init(self, key: PRNGKeyArray, weights: list[Array], carried: list[Array], generation: Array) -> State:
        """The first state, in which the user's `state` has the leaves `carried`."""
        return devices.everywhere(Search._init, self.mesh)(self, key, weights, carried, generation)

    def _init(self, key: Array, weights: list[Array], carried: list[Array], generation: Array) -> State:
        best, seed = self.clip(self.flattener.ravel(weights)), jax.random.bits(key, (2,), jnp.uint32)
        state = State(best, best[0], generation, seed, best, best, None, remainder=None, state=carried)
        return self.start(self._rescored(state))

    def step(self, state: State, index: Array) -> tuple[State, Record]:
        scorer, child = jax.eval_shape(
            lambda: (self._scorer(state), self._drawn(state, jnp.zeros(1, jnp.int32)))
        )
        chunk = self.chunk or workers.chunk(scorer, self.score, child, self.strategy.population, self.mesh)
        state = devices.everywhere(Search._generation, self.mesh)(self, state, chunk)
        return state, Record(state.loss, state.aux)

    def _generation(self, state: State, chunk: int) -> State:
        """Draw the children, score them, and learn from their losses."""
        children, scorer = functools.partial(self.children, state), self._scorer(state)
        key = generation_key(state.seed, state.generation, NOISE)

        def score(indices: Indices) -> workers.Scores:
            carried, losses = workers.each(scorer, self.score, state.state, self._drawn(state, indices), key)
            return carried, precision.widened(losses, self.flattener.dtype)

        count = self.strategy.population - self.factors
        carried, losses = workers.share(score, state.state, count, chunk, self.mesh)
        if self.factors:  # only the last child is formed, so only its loss is exact, and it alone may win
            last = self.clip(self.strategy.average(self._flat(state)))
            losses = jnp.append(losses, self._rescored(state._replace(params=last)).loss)
            new = self.update(state, losses, lambda _: last[None])._replace(state=carried)
        else:
            new = self.update(state, losses, children)._replace(state=carried)
        if not self.rescores:
            return new
        rescored = self._rescored(new)
        return rescored if self.noisy or carried else new._replace(aux=rescored.aux)

    def _scorer(self, state: State) -> Any:
        return self.strategy.centre(self._flat(state)) if self.factors else workers.Whole()

    def _drawn(self, state: State, indices: Indices) -> Any:
        """The children, in the form that the `_scorer` takes."""
        if self.factors:
            return self.strategy.terms(self._flat(state), indices)
        return self.flattener.unravel(self.children(state, indices))

    def _rescored(self, state: State) -> State:
        """Score the best so far, with the key and the user's state that the coming generation will share."""
        key = generation_key(state.seed, state.generation, NOISE)
        _, (loss, aux) = self.score(state.state, self.flattener.unravel(state.params), key)
        return state._replace(loss=precision.widened(loss, self.flattener.dtype), aux=aux)

    def start(self, state: State) -> State:
        """The state with a strategy that begins at its `params`."""
        best, half_width = state.params, self.high / 2 - self.low / 2
        widest = jnp.where(half_width > 0, jnp.minimum(half_width, jnp.finfo(best.dtype).max / 4), 1)
        scale = jnp.minimum(4 * self.flattener.magnitudes(best), widest)
        losses = jnp.full(self.strategy.population, state.loss)
        state = state._replace(
            centre=best, scale=scale, memory=None, step=jnp.zeros_like(best[0]), losses=losses
        )
        new = self._taken(state, "start", self.strategy.start(self._flat(state)))
        return new._replace(memory=jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), new.memory))

    def children(self, state: State, indices: Indices) -> Float[Array, "chunk size"]:
        drawn = self.strategy.draw(self._flat(state), indices)
        if jnp.shape(drawn) != (shape := (len(indices), state.centre.size)):
            raise ValueError(f"{self.kind.__name__}.draw must return shape {shape}, not {jnp.shape(drawn)}")
        return self.clip(drawn.astype(state.centre.dtype))

    def update(self, state: State, losses: Array, children: Children) -> State:
        """End a generation. The `losses` are of the state's dtype, with inf for those that failed."""
        strategy = self.strategy
        stand_ins, loss = precision.stand_ins(losses, state.loss, state.centre.dtype)
        new = self._taken(
            state, "adapt", strategy.adapt(self._flat(state)._replace(loss=loss), stand_ins, children)
        )
        if len({jax.tree.structure(x.memory) for x in (new, state)}) > 1:
            raise TypeError(
                f"{self.kind.__name__}.adapt must keep the structure of the memory that start sets"
            )
        new = new._replace(
            generation=state.generation + 1, step=rms(new.centre - state.centre), losses=losses
        )

        among = self.candidates
        if not losses[among].size:
            return new._replace(params=self.flattener.rounded(new.centre))
        best = jnp.arange(strategy.population, dtype=jnp.int32)[among][losses[among].argmin()]
        winner = self.flattener.rounded(children(best[None])[0])
        params = jnp.where(losses[best] < state.loss, winner, state.params)
        return new._replace(params=params, loss=jnp.minimum(losses[best], state.loss))

    def clip(self, vectors: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        largest = jnp.finfo(vectors.dtype).max
        ends = (jnp.clip(end, -largest, largest) for end in (self.low, self.high))
        return jnp.clip(vectors, *(jax.lax.broadcast_to_rank(end, vectors.ndim) for end in ends))

    def _flat(self, state: State) -> FlatState:
        """What a strategy sees. Bounds that are the same everywhere are held as one number until here."""
        low, high = (jnp.broadcast_to(end, state.centre.shape) for end in (self.low, self.high))
        loss = state.loss if jnp.issubdtype(state.loss.dtype, jnp.floating) else state.loss.astype(low.dtype)
        return FlatState(
            state.centre,
            state.scale,
            state.memory,
            low,
            high,
            state.params,
            loss,
            state.generation,
            state.seed,
            tuple(self.flattener.sizes),
        )

    def _taken(self, old: State, method: str, new: Any) -> State:
        """`old` with what a strategy may change taken from `new`."""
        if not isinstance(new, FlatState):
            raise TypeError(
                f"{self.kind.__name__}.{method} must return a state, such as state._replace(centre=...)"
            )
        centre = jnp.broadcast_to(new.centre, old.centre.shape).astype(old.centre.dtype)
        scale = new.scale if self.factors else jnp.broadcast_to(new.scale, centre.shape)
        return old._replace(centre=self.clip(centre), scale=scale.astype(centre.dtype), memory=new.memory)
