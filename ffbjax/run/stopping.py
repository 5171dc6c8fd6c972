"""When a run ends before its last round, and whether it has failed."""

import collections
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from ffbjax.run.status import Status
from ffbjax.run.tracing import compiled

JOINED_SIZE = 2**14  # elements in a leaf that is worth copying to save a kernel


class Monitor(NamedTuple):
    """A rule's view of a run. It `observe`s each loss, and `judge`s after each round and each stretch."""

    status: Any  # RUNNING, or why the run must end
    failed: Any  # whether it would be a failure, were it to end now. Such a run is never saved
    memory: PyTree  # the rule's own


class Divergence(NamedTuple):
    """Gradient descent fails at the end of an epoch in which a loss or a weight was not finite.

    Its memory is the number of such losses.
    """

    start: list[Array]  # the weights: one that starts infinite, as in a mask, may stay so
    period: int
    skips: bool  # the optimiser passes over bad batches, so it fails only if the whole last epoch's were bad

    @property
    def can_stop(self) -> bool:
        return True

    def init(self, state: Any, step: Any) -> Monitor:
        return Monitor(np.int32(Status.RUNNING), np.False_, np.int32(0))

    def observe(self, monitor: Monitor, loss: Array, step: Array) -> Monitor:
        after_a_good_one = 0 if self.skips else monitor.memory
        return monitor._replace(memory=jnp.where(jnp.isfinite(loss), after_a_good_one, monitor.memory + 1))

    def judge(self, monitor: Monitor, state: Any, step: Array) -> Monitor:
        pairs = zip(_joined(state.params), _joined(self.start), strict=True)
        finite = jnp.stack([(jnp.isfinite(new) | (new == old)).all() for new, old in pairs]).all()
        diverged = ~finite | ((monitor.memory > 0) & (not self.skips))
        status = _first({Status.NOT_FINITE: diverged & (step % self.period == 0)})
        return Monitor(status, diverged | (monitor.memory >= jnp.clip(step, 1, self.period)), monitor.memory)

    @staticmethod
    def explain(losses: np.ndarray, steps: int, period: int) -> str:
        epoch = (steps - 1) // period
        if (bad := np.flatnonzero(~np.isfinite(losses[epoch * period : steps])) + epoch * period).size:
            what = f"the loss is {losses[bad[0]]} at step {bad[0] + 1}"
        else:
            what = f"the params are not finite after step {steps}"
        return (
            f"{what} (epoch {epoch + 1}; both count from 1). Lower the learning rate, standardise the "
            "inputs, or look for NaN in the data and in the loss's gradient"
        )


class Convergence(NamedTuple):
    """A search ends at its `target`, or once out of `patience`. It fails if no loss was ever finite.

    Its memory is the level of the loss, the lowest level so far, and the step that reached that. The level
    is the loss itself, or under noise a running mean, since one lucky minibatch would set a mark for good.
    """

    target: Array | None  # from `threshold`
    patience: Any
    noisy: bool

    @property
    def can_stop(self) -> bool:
        return self.target is not None or self.patience is not None

    @compiled
    def init(self, state: Any, step: Array) -> Monitor:
        level = self._level(state.loss)
        return self.judge(Monitor(None, None, (level, level, step)), state, step)

    def observe(self, monitor: Monitor, loss: Array, step: Array) -> Monitor:
        (old, lowest, reached), level = monitor.memory, self._level(loss)
        if self.noisy and self.patience is not None:
            mean = old + (level - old) / jnp.clip(self.patience // 2, 1, step + 1).astype(level.dtype)
            level = jnp.where(jnp.isfinite(mean), mean, jnp.minimum(level, old))
            # The mean of the first few is no better than luck.
            lowest = jnp.where((step <= self.patience // 2) & jnp.isfinite(level), jnp.inf, lowest)
        return monitor._replace(
            memory=(level, jnp.minimum(level, lowest), jnp.where(level < lowest, step, reached))
        )

    def judge(self, monitor: Monitor, state: Any, step: Array) -> Monitor:
        _, lowest, reached = monitor.memory
        reasons = {
            Status.TARGET: self.target is not None and _at_most(state.loss, self.target),
            Status.PATIENCE: self.patience is not None and step - reached >= self.patience,
        }
        return Monitor(_first(reasons), ~jnp.isfinite(lowest), monitor.memory)

    def _level(self, loss: Array) -> Array:
        return loss.astype(float) if self.noisy and jnp.issubdtype(loss.dtype, jnp.integer) else loss

    @staticmethod
    def explain(losses: np.ndarray, steps: int, period: int) -> str:
        return (
            f"the loss was NaN or infinite at the start and for every child of {steps} generations. "
            "Look for NaN in the data, or start where the loss is finite"
        )


Stopping = Divergence | Convergence


def threshold(target: Any, dtype: Any) -> Any:
    """A user's target as an array that stands for it exactly among losses of `dtype`."""
    if isinstance(target, jax.core.Tracer):
        return target
    if jnp.issubdtype(dtype, jnp.floating):
        with np.errstate(over="ignore"):
            return np.asarray(target).astype(dtype)
    limits, number = np.iinfo(dtype), np.asarray(target).item()
    return (
        np.float32(-np.inf) if number < limits.min else np.array(math.floor(min(number, limits.max)), dtype)
    )


def _at_most(loss: Array, target: Array) -> Array:
    if jnp.issubdtype(loss.dtype, jnp.floating):
        return jnp.isfinite(loss) & (loss <= target.astype(loss.dtype))
    in_range = target.astype(float) >= float(jnp.iinfo(loss.dtype).min)  # a conversion would saturate
    return in_range & (loss <= jnp.floor(target).astype(loss.dtype))


def _joined(leaves: list[Array]) -> list[Array]:
    """The same numbers in fewer arrays, since XLA compiles a kernel to look through each."""
    small, others = collections.defaultdict(list), []
    for leaf in leaves:
        if leaf.size > JOINED_SIZE or any(jax.typeof(leaf).sharding.spec):
            others.append(leaf)
        else:
            small[leaf.dtype].append(leaf.ravel())
    return [*map(jnp.concatenate, small.values()), *others]


def _first(reasons: dict[Status, Any]) -> Array:
    """The first of these that holds, or else RUNNING."""
    status = jnp.int32(Status.RUNNING)
    for reason, holds in reversed(reasons.items()):
        status = jnp.where(holds, reason.value, status)
    return status
