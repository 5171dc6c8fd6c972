"""Runs a trainer: as one pure program under `jit` and `vmap`, and otherwise in short stretches.

Python looks in between stretches: for Ctrl-C, callbacks, the progress bar, the clock and checkpoints.
"""

import contextlib
import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from tqdm.auto import tqdm

from ffbjax import checks
from ffbjax.run import devices, loop, resume, tracing
from ffbjax.run.history import History, Record
from ffbjax.run.identity import Identity
from ffbjax.run.loop import Plan, Run
from ffbjax.run.status import Status

STRETCH_SECONDS = 0.1
LONGEST_STRETCH = 2**16  # steps
RECORD_BYTES = 2**22  # that a stretch may hold on the device

Report = Callable[[Run, Record, Array], Any]
"""Makes the user's result, which has `params`, `loss`, `history` and `aux`, of a run, records and status."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options that mean the same for every kind of training. See docs/runs.md."""

    callback: Callable[[Any], object] | None
    every: int | None  # rounds between callbacks; None calls after each stretch
    progress: bool
    seconds: float | None
    checkpoint: str | os.PathLike[str] | None
    checkpoint_seconds: float
    throw: bool

    def __post_init__(self) -> None:
        if not (self.callback is None or callable(self.callback)):
            raise TypeError(f"callback must be a function of the result so far, not {self.callback!r}")
        if self.every is not None:
            checks.integer("every", self.every)
            if self.callback is None:
                raise ValueError("every= says when to call callback=, which is missing")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be the path of a file, not {self.checkpoint!r}")
        checks.real("checkpoint_seconds", self.checkpoint_seconds, 0)
        if self.seconds is not None:
            checks.real("seconds", self.seconds, 0)


def run(
    plan: Plan,
    state: PyTree,
    rounds: int | None,
    options: Options,
    *,
    report: Report,
    identity: Callable[[], Identity],
    labels: tuple[int, str, str],
) -> Any:
    """The result of a run from `state`, which a trainer's `init` made.

    Args:
        plan: What to repeat.
        state: The first.
        rounds: The most to run, or None for no limit.
        options: The user's.
        report: Makes the result.
        identity: Says which run this is, if it is to have a file.
        labels: For the progress bar: how much a round counts, of what, and the word for the loss.
    """
    rounds = min(checks.INT32_MAX if rounds is None else rounds, (checks.INT32_MAX - 1) // plan.period)
    start = Run(state, np.int32(0), plan.stopping.init(state, np.int32(0)))  # type: ignore[arg-type]
    check = functools.partial(_check, functools.partial(plan.stopping.explain, period=plan.period))
    if not tracing.is_traced(plan, state):
        result, steps = _in_stretches(plan, start, rounds, options, report, identity, labels)
        if options.throw:
            check(result.status, result.history, steps)
        return result._replace(history=jax.device_put(result.history), aux=jax.device_put(result.aux))

    if options.progress or any(
        x is not None for x in (options.callback, options.checkpoint, options.seconds)
    ):
        raise ValueError(
            "callback=, progress=, checkpoint= and seconds= need Python; drop them under jit and vmap"
        )
    last, records = loop.whole(plan, start, rounds)
    status = jnp.where(
        last.monitor.status == Status.RUNNING.value, Status.FINISHED.value, last.monitor.status
    )
    result = report(last, records, jnp.where(last.monitor.failed, Status.NOT_FINITE.value, status))
    if options.throw:
        jax.debug.callback(check, result.status, result.history, last.step)
    return result


def _in_stretches(
    plan: Plan,
    run: Run,
    rounds: int,
    options: Options,
    report: Report,
    identity: Callable[[], Identity],
    labels: tuple[int, str, str],
) -> tuple[Any, int]:
    """The result, and how many steps it took."""
    history, steps, (weight, unit, word) = History(plan.record_type), rounds * plan.period, labels
    pace = _Pace(plan, options, devices.shared_mesh((plan, run)))

    def result(run: Run, status: Status) -> Any:
        return report(run, history.first(int(run.step)), jax.device_put(np.int32(status)))

    with contextlib.ExitStack() as stack:
        if options.checkpoint is not None:
            file = resume.Checkpoint(options.checkpoint, identity(), history, pace.mesh)
            run = stack.enter_context(file.resumed(plan, run, steps))
            stack.callback(lambda: file.save(run))
        done, status = int(run.step), Status(int(run.monitor.status))
        total = None if steps + plan.period >= checks.INT32_MAX else rounds * weight
        shape: Any = {"total": total, "unit": f" {unit}", "unit_scale": total is None or total > 10_000}
        bar = tqdm(**shape, initial=done // plan.period * weight, disable=not options.progress)
        stack.enter_context(bar)

        while True:
            if status is Status.RUNNING and done < steps:
                began = time.perf_counter()
                new, blocks = loop.stretch(
                    plan, run, done, min(pace.count(done), steps - done), pace.capacity
                )
                history.write(done, end := int(new.step), *blocks)
                run, ran, done, status = new, end - done, end, Status(int(new.monitor.status))
                pace.learn(ran, time.perf_counter() - began)
            if status is Status.RUNNING and (done == steps or pace.late):
                status = Status.FINISHED if done == steps else Status.SECONDS
            if status is not Status.RUNNING and run.monitor.failed:
                break
            if options.progress and done:
                bar.set_postfix_str(f"{word} {result(run, status).loss:.4g}", refresh=False)
                bar.update(done // plan.period * weight - bar.n)
            if options.checkpoint is not None:
                file.save(run, older_than=options.checkpoint_seconds)
            if options.callback is not None and (status is not Status.RUNNING or pace.is_due(done)):
                stop = _asks_to_stop(options.callback, result(run, status))
                status = Status.STOPPED if status is Status.RUNNING and pace.any_process(stop) else status
            if status is not Status.RUNNING:
                break
    return result(run, Status.NOT_FINITE if run.monitor.failed else status), done


class _Pace:
    """How many steps the next stretch takes, so that it lasts about `STRETCH_SECONDS`."""

    def __init__(self, plan: Plan, options: Options, mesh: devices.Mesh) -> None:
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(plan.record_type))
        self.capacity = int(np.clip(RECORD_BYTES // size, 1, LONGEST_STRETCH))
        self.interval = None if options.every is None else int(options.every) * plan.period
        self.seconds, self.mesh = math.inf if options.seconds is None else options.seconds, mesh
        self.stride, self.late = 1, False
        self.deadline: float | None = None

    def count(self, done: int) -> int:
        return min(self.stride, self.interval - done % self.interval if self.interval else self.stride)

    def is_due(self, done: int) -> bool:
        return self.interval is None or done % self.interval == 0

    def learn(self, steps: int, seconds: float) -> None:
        now = time.perf_counter()
        if self.deadline is None:  # from here, as the first stretch is mostly compilation
            self.deadline = now + self.seconds
        fitting = steps * min(STRETCH_SECONDS, self.deadline - now) / seconds
        mine = [int(np.clip(fitting, 1, self.capacity)), int(now < self.deadline)]
        self.stride, early = devices.least(mine, self.mesh)  # clocks differ, but the runs must not
        self.late = not early

    def any_process(self, flag: bool) -> bool:
        return not devices.least([int(not flag)], self.mesh)[0]


def _asks_to_stop(callback: Callable[[Any], object], result: Any) -> bool:
    try:
        callback(result)
    except StopIteration:
        return True
    return False


def _check(explain: Callable[[np.ndarray, int], str], status: Any, losses: Any, steps: Any) -> None:
    if np.asarray(status) == Status.NOT_FINITE:
        message = explain(np.asarray(losses), int(steps))
        raise FloatingPointError(f"{message}. With throw=False, the result's status reports this instead")
