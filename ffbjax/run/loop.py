"""Repeating a trainer's step on the device."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from ffbjax.run import devices
from ffbjax.run.history import Record
from ffbjax.run.status import Status
from ffbjax.run.stopping import Monitor, Stopping
from ffbjax.run.tracing import compiled

QUEUED_STEPS = 16  # in one program, on an accelerator


class Trainer(Protocol):
    """A pytree with a pure `step`. Its state is a registered NamedTuple of arrays, such as `params`."""

    def step(self, state: Any, index: Array) -> tuple[Any, Record]:
        """The next state, and its record. `index` counts the steps, and under `vmap` all runs share it."""


class Plan(NamedTuple):
    """What to repeat. Steps come in rounds, which are epochs or generations."""

    trainer: Trainer
    stopping: Stopping
    record_type: Record
    period: int = 1  # steps in a round
    last: Trainer | None = None  # takes each round's last step, if that has other shapes
    stepwise: bool = False  # whether a CPU runs the step faster outside any loop

    @property
    def alike(self) -> int:
        """How many steps of a round `trainer` takes."""
        return self.period - (self.last is not None)


class Run(NamedTuple):
    """A run between two steps."""

    state: PyTree
    step: Array  # how many are done
    monitor: Monitor


def whole(plan: Plan, start: Run, rounds: int) -> tuple[Run, Record]:
    """All of a run, in one pure program. The records of steps that it left out are undefined."""
    return _compiled_run(plan, start, rounds, plan.alike, plan.period - plan.alike, plan.stopping.can_stop)


def stretch(plan: Plan, start: Run, done: int, count: int, capacity: int) -> tuple[Run, list[Record]]:
    """Up to `count` steps after the first `done`. Their records come first in the blocks returned."""
    if not devices.on_cpu((start, plan)):  # in a loop whose length is an argument, it would wait at each turn
        block = QUEUED_STEPS
    elif plan.stepwise:
        block = 1
    else:
        last, records = _run_up_to(plan, start, np.int32(count), capacity)
        return last, [records]
    blocks = []
    for lengths in _fixed_lengths(plan, done, done + count, block):
        start, records = _compiled_run(plan, start, *lengths, False)
        blocks.append(records)
    return start, blocks


def _fixed_lengths(plan: Plan, done: int, end: int, block: int) -> Iterator[tuple[int, int, int]]:
    """Steps `done` to `end`, as `run`'s arguments for a few programs that Python queues without waiting."""
    while done < end:
        alike = end - done if plan.period == 1 else min(end - done, plan.alike - done % plan.period)
        steps = block if alike >= block else 1
        yield (steps, 1, 0) if plan.period == 1 else (1, steps, 0) if alike else (1, 0, 1)
        done += steps


class _Carry(NamedTuple):
    run: Run
    records: Record  # a row for each step
    taken: Array  # how many. Under `vmap` it is the same for all runs, ended or not


def run(plan: Plan, start: Run, rounds: int, alike: int, last: int, exits: bool) -> tuple[Run, Record]:
    """Loops of fixed lengths. A run that has ended keeps its state, and if it `exits`, so does the loop."""
    steps = rounds * (alike + last)

    def round_(old: _Carry) -> _Carry:
        new = _within_a_round(plan, start.step, alike, last, old)
        if not plan.stopping.can_stop:
            return new
        keep = functools.partial(jnp.where, _is_running(old))
        return new._replace(run=jax.tree.map(keep, new.run, old.run))

    carry = _begin(plan, start, max(steps, 1))
    if exits:
        carry = lax.while_loop(lambda c: (c.taken < steps) & _any_of_runs(_is_running(c)), round_, carry)
    else:
        carry = _repeat(rounds, round_, carry)
    return carry.run, jax.tree.map(lambda rows: rows[:steps], carry.records)


_compiled_run = compiled(run)


@compiled
def _run_up_to(plan: Plan, start: Run, count: Array, capacity: int) -> tuple[Run, Record]:
    """One program for any `count`, which may begin and end within rounds."""

    def to_the_end_of_a_round(carry: _Carry) -> _Carry:
        if plan.period == 1:
            return _within_a_round(plan, start.step, 1, 0, carry)
        position = carry.run.step % plan.period
        steps = jnp.minimum(count - carry.taken, plan.period - position)
        alike = jnp.minimum(steps, plan.alike - position)
        return _within_a_round(plan, start.step, alike, steps - alike, carry)

    carry = _begin(plan, start, capacity)
    return lax.while_loop(lambda c: (c.taken < count) & _is_running(c), to_the_end_of_a_round, carry)[:2]


def _begin(plan: Plan, start: Run, capacity: int) -> _Carry:
    records = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), plan.record_type)
    return _Carry(start, records, jnp.int32(0))


def _within_a_round(plan: Plan, first: Array, alike: int | Array, last: int | Array, carry: _Carry) -> _Carry:
    """Steps of a stretch that began after step `first`, and then a look at whether to stop."""

    def step(trainer: Trainer, carry: _Carry) -> _Carry:
        index = first + carry.taken
        state, record = trainer.step(carry.run.state, index)
        monitor = plan.stopping.observe(carry.run.monitor, record.loss, index + 1)
        records = jax.tree.map(lambda rows, row: rows.at[carry.taken].set(row), carry.records, record)
        return _Carry(Run(state, carry.run.step, monitor), records, carry.taken + 1)

    carry = _repeat(alike, functools.partial(step, plan.trainer), carry)
    if plan.last is not None:
        carry = _repeat(last, functools.partial(step, plan.last), carry)
    (state, _, monitor), done = carry.run, first + carry.taken
    return carry._replace(run=Run(state, done, plan.stopping.judge(monitor, state, done)))


def _repeat(count: int | Array, body: Callable[[_Carry], _Carry], carry: _Carry) -> _Carry:
    if isinstance(count, int) and count < 2:
        return body(carry) if count else carry
    return lax.fori_loop(0, count, lambda _, carry: body(carry), carry)


def _is_running(carry: _Carry) -> Array:
    return carry.run.monitor.status == Status.RUNNING.value


@jax.custom_batching.custom_vmap
def _any_of_runs(flags: Array) -> Array:
    """`any`, across `vmap` too. A loop with a batched condition would copy all its records every turn."""
    return flags.any()


_any_of_runs.def_vmap(lambda size, batched, flags: (_any_of_runs(flags), False))
