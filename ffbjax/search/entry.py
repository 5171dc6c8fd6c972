"""`minimize` itself: its arguments, checked and handed to the driver."""

import functools
import numbers
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from ffbjax import checks
from ffbjax.checks import INT32_MAX
from ffbjax.run import devices, driver, tracing
from ffbjax.run.history import Record
from ffbjax.run.loop import Plan
from ffbjax.run.loss import Loss
from ffbjax.run.model import Model
from ffbjax.run.stopping import Convergence, threshold
from ffbjax.search import identity
from ffbjax.search.generation import Search
from ffbjax.search.lowrank.strategy import LowRank
from ffbjax.search.mirrored import Mirrored
from ffbjax.search.result import Result, report
from ffbjax.search.state import KEY_TYPE
from ffbjax.search.strategy import Strategy

GENERATIONS = 1000


def minimize(
    loss: Callable[..., Any],
    params: PyTree,
    *,
    key: PRNGKeyArray,
    generations: int | None = None,
    args: tuple[Any, ...] = (),
    strategy: Strategy | None = None,
    noisy: bool = False,
    state: PyTree = None,
    has_aux: bool = False,
    target: ArrayLike | None = None,
    seconds: float | None = None,
    patience: int | None = None,
    chunk: int | None = None,
    mesh: jax.sharding.Mesh | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 30.0,
    callback: Callable[[Result], object] | None = None,
    every: int | None = None,
    progress: bool = False,
    throw: bool = True,
) -> Result:
    """Search for the `params` that minimise `loss(params, *args)`, without gradients.

    It runs under `jit` and `vmap`, unless given `seconds`, `checkpoint`, `callback` or `progress`.

    Args:
        loss: A JAX function that returns a scalar. NaN and ±inf count as worse than any number. With every
            option on, it is `loss(params, state, key, *args)` and returns `(loss, new_state, aux)`.
        params: The start, any pytree. Its float leaves are searched and the rest are left alone. In a Flax
            NNX model only each `nnx.Param` is searched, and Linen's `batch_stats` are left alone.
        key: Decides the whole run.
        generations: The most to run. By default 1,000; but outside `jit` and `vmap`, a run with `seconds` or
            `patience` goes on until they stop it.
        args: Further arguments of `loss`. New data of the same shapes compiles nothing.
        strategy: `Mirrored()` by default. On a model of large matrices, that never forms the children.
        noisy: Call `loss(params, key, *args)`, with a new key each generation that its children share.
            The best so far is then scored afresh each generation.
        state: A pytree of arrays that the loss takes and returns anew, such as running means of observations.
            All of a generation's children see one state, and the next is the mean of theirs.
        has_aux: Whether the loss returns `(loss, aux)`. The best's `aux` is kept for each generation.
        target: Stop once the loss is this low.
        seconds: Stop once this call has searched for so long, not counting the first compilation.
        patience: Stop once the loss has not improved for this many generations. If `noisy`, that is judged
            on a running mean over half as many.
        chunk: The most children that a device scores at once. By default, as many as suit its memory.
        mesh: Devices to share the children among.
        checkpoint: A file to save the run to, and to resume it from if it exists. More `generations` carry a
            finished run on.
        checkpoint_seconds: The time between saves. The run is also saved as it ends or is interrupted.
        callback: Called with the result so far, about ten times a second and at the end. It may raise
            `StopIteration` to end the run.
        every: Call `callback` at each multiple of this many generations instead, and at the end.
        progress: Show a progress bar.
        throw: Whether a run that fails raises, or only says so in its result's `status`.

    Raises:
        FloatingPointError: No loss was ever finite.

    >>> result = minimize(lambda x: jnp.sum((x - 3) ** 2), jnp.zeros(2), key=jax.random.key(0))
    >>> print(result.params.round(2))
    [3. 3.]
    """
    options = driver.Options(
        callback=callback,
        every=every,
        progress=progress,
        checkpoint=checkpoint,
        checkpoint_seconds=checkpoint_seconds,
        throw=throw,
        seconds=seconds,
    )
    generations = None if generations is None else checks.integer("generations", generations, 0, INT32_MAX)
    patience = None if patience is None else checks.integer("patience", patience, 1, INT32_MAX)
    chunk = None if chunk is None else checks.integer("chunk", chunk, 1, INT32_MAX)
    key = checks.key(key)
    strategy = Mirrored() if strategy is None else strategy
    if not isinstance(strategy, Strategy):
        raise TypeError(f"strategy must be an instance such as search.Mirrored(), not {strategy!r}")
    if not isinstance(mesh, jax.sharding.Mesh | None):
        raise TypeError("mesh must be a Mesh, such as jax.make_mesh((jax.device_count(),), ('children',))")
    if target is not None:
        checks.real("target", target)

    wrapped = Loss(loss, Model.split(params), state, noisy, has_aux)
    args = _as_data(args)
    search, weights = Search.of(strategy, wrapped.model, check_start=True), wrapped.model.weights
    score, carried = _trace(wrapped, args, mesh)
    search = search._replace(score=score, noisy=bool(noisy), chunk=chunk, mesh=mesh).using(strategy)
    pure = tracing.is_traced(search, weights, carried, key, target)
    if not (pure or type(strategy).__module__.startswith("ffbjax.")):
        search = search._replace(version=identity.version(search))

    shared, key, weights, carried = devices.replicate((search, key, weights, carried), mesh)
    start = shared.init(key, weights, carried, np.int32(0))
    stopping = Convergence(
        None if target is None else threshold(target, start.loss.dtype),
        None if patience is None else np.int32(patience),
        bool(noisy),
    )
    if generations is None and (pure or (seconds is None and patience is None)):
        generations = GENERATIONS
    cost = strategy.population + search.rescores
    call = {"params": params, "args": args, "state": state, "strategy": strategy, "target": target}
    return driver.run(
        Plan(shared, stopping, jax.tree.map(tracing.type_of, Record(start.loss, start.aux))),
        start,
        generations,
        options,
        report=functools.partial(report, wrapped, cost),
        identity=lambda: identity.of(
            shared, start, key, wrapped.model, call, lambda args: _trace(wrapped, args, None)[0]
        ),
        labels=(cost, "evals", "cost"),
    )


def formed_leaves(
    loss: Callable[..., Any],
    params: PyTree,
    *,
    args: tuple[Any, ...] = (),
    strategy: Mirrored | None = None,
    noisy: bool = False,
    state: PyTree = None,
    has_aux: bool = False,
) -> dict[str, str]:
    """The leaves that `minimize` would form for every child, by path, each with the reason. Nothing is run.

    The others are moved by factors; see docs/low-rank.md. The arguments are those of `minimize`.

    >>> params = {"w": jnp.ones((200, 200)), "b": jnp.ones(200)}
    >>> formed_leaves(lambda p: jnp.sum(jnp.ones(200) @ p["w"] + p["b"]), params)
    {"['b']": 'it has fewer than two axes'}
    """
    strategy = Mirrored() if strategy is None else strategy
    if not isinstance(strategy, Mirrored):
        raise TypeError(f"only search.Mirrored leaves any leaf unformed, so pass one, not {strategy!r}")
    wrapped = Loss(loss, Model.split(params), state, noisy, has_aux)
    search = Search.of(strategy, wrapped.model)
    search = search._replace(score=_trace(wrapped, _as_data(args), None)[0]).using(strategy)
    reasons = LowRank.of(strategy, search).formed(search.score, None)
    if not search.factors:
        why = "rank is 0" if strategy.rank == 0 else "low rank would not pay here; Mirrored(rank=1) forces it"
        reasons = dict.fromkeys(range(len(wrapped.model.paths)), why) | reasons
    return {jax.tree_util.keystr(wrapped.model.paths[index]): reasons[index] for index in sorted(reasons)}


def _as_data(args: Any) -> tuple[Any, ...]:
    """Numbers in `args` are data too, so new ones compile nothing."""
    if not isinstance(args, tuple | list):
        raise TypeError("args must be a tuple; write args=(data,)")
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, numbers.Number) else x, tuple(args))


def _trace(loss: Loss, args: tuple[Any, ...], mesh: devices.Mesh) -> tuple[tracing.Traced, list[Array]]:
    """The loss as `Search.score`, and the leaves of the first state."""

    def score(
        loss: Loss, state: list[Array], weights: list[Array], key: PRNGKeyArray, args: Any, carried: Any
    ) -> Any:
        if loss.noisy:  # a model's own random streams follow the generation too
            carried = [_reseeded(x, key) if checks.is_key(x) else x for x in carried]
        value, (_, state, aux) = loss(weights, carried, state, key, args)
        return state, Record(value, aux)

    if any(map(checks.is_key, state := loss.state_leaves())):
        raise TypeError(
            "state is averaged over the children, and keys have no mean; pass noisy=True for a key"
        )
    weights = [*map(tracing.type_of, loss.model.weights)]
    return loss.trace(
        score, {"args": args, "carried": loss.model.carried}, state, weights, KEY_TYPE, mesh=mesh
    )


def _reseeded(stream: PRNGKeyArray, key: PRNGKeyArray) -> PRNGKeyArray:
    word = jax.random.key_data(key)[0]
    return jax.vmap(lambda stream: jax.random.fold_in(stream, word))(stream.ravel()).reshape(stream.shape)
