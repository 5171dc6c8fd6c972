"""What tells one search from another: for its file, and for the cache of programs."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ffbjax import checks
from ffbjax.checkpoint.digests import describe, digest
from ffbjax.run import devices, tracing
from ffbjax.run.identity import LOSS, Identity, Probe
from ffbjax.run.model import Model, promote
from ffbjax.search.generation import Search
from ffbjax.search.state import NOISE, State, generation_key


def of(
    shared: Search, start: State, key: Array, model: Model, call: dict[str, Any], trace: Callable[..., Any]
) -> Identity:
    """`call` holds the user's arguments by name, and `trace(args)` freezes the loss for one device."""
    search, first, args = devices.local((shared, start, call["args"]), shared.mesh)  # the leader works alone
    score = search.score if search.mesh is None else trace(args)
    floats = [x for x in checks.arrays_in(promote(call["params"])) if jnp.issubdtype(x.dtype, jnp.floating)]
    settings = {
        "strategy": describe(call["strategy"]),
        "noisy": search.noisy,
        "target": None if call["target"] is None else np.asarray(call["target"]).item(),
        "key": digest(first.seed),
        "params": digest(floats),
        "args": digest(checks.arrays_in(args)),
        "state": None if call["state"] is None else digest(first.state),
    }
    functions = {LOSS: score}
    if any(callable(x) and not isinstance(x, type) for x in jax.tree.leaves(search.fields)):  # as in optax
        functions["strategy"] = _trace_strategy(search)

    def points(state: State) -> Iterator[np.ndarray]:
        """One at a time, as each is a copy of the parameters."""
        yield np.asarray(state.params)
        yield (origin := np.asarray(first.params))
        waves = np.arange(origin.size) + 0.5
        for turn in range(1, 5):
            near = origin + np.cos(turn * waves) * (np.abs(origin) + 0.01) / 2
            yield np.clip(near, search.low, search.high).astype(origin.dtype)

    def probe(state: State, generation: int) -> list[Probe]:
        loss = functools.partial(_try, score, search.flattener, *jax.device_get((state.state, first.seed)))
        losses = [np.asarray(loss(x, np.int32(generation + i))) for i, x in enumerate(points(state))]
        return [Probe.of_losses(losses)]

    def params(state: State) -> PyTree:
        return model.join(search.flattener.leaves(state.params))

    def init(best: Array, carried: list[Array], generation: Array) -> State:
        return shared.init(key, search.flattener.leaves(best), carried, generation)

    return Identity(settings, functions, probe, model, params, init)


def version(search: Search) -> Hashable:
    """Of a user's strategy. Like a loss, it may read a global that has changed."""
    traced, own = _trace_strategy(search), checks.arrays_in(search._replace(score=None))
    return traced.code.key, digest(traced.constants[: -len(own)])  # its own arrays are arguments


def _trace_strategy(search: Search) -> tracing.Traced:
    """All that the strategy computes."""

    def generation(best: Array, losses: Array, seed: Array, search: Search) -> State:
        state = search.start(State(best, losses[0], jnp.int32(0), seed, best, best, None))
        return search.update(state, losses, functools.partial(search.children, state))

    size, dtype = sum(search.flattener.sizes), search.flattener.dtype
    best, losses = (jax.ShapeDtypeStruct((length,), dtype) for length in (size, search.strategy.population))
    bare = search._replace(score=None, chunk=None, mesh=None, version=None)
    return tracing.trace(generation, {"search": bare}, best, losses, np.zeros(2, np.uint32))


@tracing.compiled
def _try(
    score: tracing.Traced, flattener: Any, state: list[Array], seed: Array, vector: Array, generation: Array
) -> Array:
    loss = score(state, flattener.unravel(vector), generation_key(seed, generation, NOISE))[1].loss
    return loss.astype(jnp.float64 if loss.dtype.itemsize == 8 else jnp.float32)
