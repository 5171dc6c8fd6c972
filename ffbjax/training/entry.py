"""`fit` itself: its arguments, checked and handed to the driver."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PRNGKeyArray, PyTree

from ffbjax import checks
from ffbjax.run import driver, tracing
from ffbjax.run.loop import Plan
from ffbjax.run.loss import Loss
from ffbjax.run.model import Model
from ffbjax.run.stopping import Divergence
from ffbjax.training import descent, identity
from ffbjax.training.descent import Descent, State
from ffbjax.training.result import Result, report

ADAM = optax.adam(1e-2)
EPOCHS = 10


def fit(
    loss: Callable[..., Any],
    params: PyTree,
    data: PyTree,
    *,
    key: PRNGKeyArray,
    optimizer: optax.GradientTransformation = ADAM,
    epochs: int | None = None,
    batch_size: int = 128,
    noisy: bool = False,
    state: PyTree = None,
    has_aux: bool = False,
    opt_state: PyTree = None,
    seconds: float | None = None,
    callback: Callable[[Result], object] | None = None,
    every: int | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 30.0,
    throw: bool = True,
) -> Result:
    """Train `params` to lower `loss(params, *batch)`. Each epoch shows every sample once, in a new order.

    It runs under `jit` and `vmap`, unless given `seconds`, `callback`, `progress` or `checkpoint`.

    Args:
        loss: A JAX function that returns a scalar, usually a mean over the batch. With every option on, it is
            `loss(params, state, key, *batch)` and returns `(loss, new_state, aux)`.
        params: The start, any pytree. Its float and complex leaves are trained and the rest are left alone,
            as are the Python floats inside a callable model, which are settings such as a dropout rate. In a
            Flax NNX model only each `nnx.Param` is trained, and other variables are carried between steps.
            Linen's `batch_stats` are left alone.
        data: A tuple such as `(x, y)`, of arrays or pytrees of arrays with one row for each sample.
        key: Decides the whole run.
        optimizer: Any of optax's. Adam at a rate of 0.01 by default.
        epochs: The most to run: by default 10, or with `seconds` as many as fit. One takes
            `ceil(samples / batch_size)` steps.
        batch_size: The samples in a step. An epoch's last step takes those that remain.
        noisy: Pass the loss a new key each step.
        state: A pytree of arrays that the loss takes and returns anew, such as running means.
        has_aux: Whether the loss also returns a pytree of arrays to keep for each step, such as metrics.
        opt_state: The optimiser's state to carry on from: an earlier result's, or one made by optax.
        seconds: Stop once this call has trained for so long, not counting the first compilation. That may be
            within an epoch.
        callback: Called with the result so far after each epoch. It may raise `StopIteration` to end the run.
        every: Call `callback` at each multiple of this many epochs instead, and at the end.
        progress: Show a progress bar.
        checkpoint: A file to save the run to, and to resume it from if it exists.
        checkpoint_seconds: The time between saves. The run is also saved as it ends or is interrupted.
        throw: Whether a run that fails raises, or only says so in its result's `status`.

    Raises:
        FloatingPointError: A loss or a parameter became NaN or infinite. The message names the step.

    >>> x = jnp.linspace(-1, 1, 100)
    >>> def loss(slope, x, y):
    ...     return jnp.mean((slope * x - y) ** 2)
    >>> result = fit(loss, 0.0, (x, 3 * x), key=jax.random.key(0), epochs=100, batch_size=10)
    >>> print(f"{result.params:.2f}", result.history.shape)
    3.00 (1000,)
    """
    options = driver.Options(
        callback=callback,
        every=1 if every is None and callback is not None else every,
        progress=progress,
        seconds=seconds,
        checkpoint=checkpoint,
        checkpoint_seconds=checkpoint_seconds,
        throw=throw,
    )
    if epochs is not None or seconds is None:
        epochs = checks.integer("epochs", EPOCHS if epochs is None else epochs)
    wrapped = Loss(loss, Model.split(params), state, noisy, has_aux)
    data, key = _checked(data), checks.key(key)
    samples = checks.integer("the number of samples", len(jax.tree.leaves(data)[0]), most=checks.INT32_MAX)
    batch_size = min(checks.integer("batch_size", batch_size), samples)
    (start, ready), (seed, noise) = descent.init(wrapped, optimizer, opt_state), descent.streams(key)

    def on_batches_of(size: int, start: State) -> tuple[Descent, State]:
        update, rows = functools.partial(descent.update, ready), jax.ShapeDtypeStruct((size,), jnp.int32)
        traced, start = wrapped.trace(update, {"data": data}, start, rows, key)
        return Descent(traced, seed, noise, samples, batch_size, size), start

    trainer, start = on_batches_of(batch_size, start)
    period, code = -(-samples // batch_size), trainer.update.code
    plan = Plan(
        trainer,
        Divergence(start.params, period, ready.skips_bad_steps),
        record_type=code.result_type[1],
        period=period,
        last=on_batches_of(rest, start)[0] if (rest := samples % batch_size) else None,
        # Inside a loop, XLA's CPU compiler runs a convolution's gradient as naive code, many times slower.
        stepwise=any(x.primitive is jax.lax.conv_general_dilated_p for x in tracing.equations(code.jaxpr)),
    )
    return driver.run(
        plan,
        start,
        epochs,
        options,
        report=functools.partial(report, wrapped, ready, samples, batch_size),
        identity=functools.partial(identity.of, wrapped, ready, trainer, start, key, data),
        labels=(1, "epochs", "loss"),
    )


def _checked(data: PyTree) -> tuple[PyTree, ...]:
    """The loss's arguments as JAX arrays."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(data):
        name = f"data{jax.tree_util.keystr(path)}"
        if np.ndim(leaf) == 0:
            raise ValueError(f"data must hold arrays with one row for each sample, but {name} is {leaf!r}")
        arrays[name] = checks.array(name, leaf)
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the arrays in data must have the same length, but have {lengths}")
    if not any(lengths.values()):
        raise ValueError("data holds no samples")
    data = jax.tree.unflatten(jax.tree.structure(data), arrays.values())
    return tuple(data) if type(data) in (tuple, list) else (data,)
