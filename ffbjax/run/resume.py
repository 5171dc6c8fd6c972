"""The file behind `checkpoint=`. docs/saving.md lists its entries."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ffbjax import checkpoint, checks
from ffbjax.checkpoint import legacy
from ffbjax.checkpoint.archive import VERSION, Archive
from ffbjax.checkpoint.lock import lock
from ffbjax.run import devices, identity
from ffbjax.run.history import History
from ffbjax.run.loop import Plan, Run
from ffbjax.run.tracing import compiled

_ENTRIES = ("settings", "functions", "environment", "probes", "history", "aux", "names", "monitor")


class Checkpoint:
    """One run's file. Of several processes, only the leader touches it."""

    def __init__(
        self, path: str | os.PathLike[str], of: identity.Identity, history: History, mesh: devices.Mesh
    ) -> None:
        self.path, self.identity, self.history, self.mesh = path, of, history, mesh
        self.leads = devices.leads(mesh)
        self.description = identity.describe(of) if self.leads else {}
        self.saved_step, self.saved_at = 0, time.monotonic()

    @contextlib.contextmanager
    def resumed(self, plan: Plan, start: Run, steps: int) -> Iterator[Run]:
        """The saved run, with its records put into the history, or else `start`. The file stays locked."""
        run, whole = devices.local(start, self.mesh), True
        with contextlib.ExitStack() as stack:
            try:
                if self.leads:
                    stack.enter_context(lock(self.path))
                if exists := self.leads and Path(self.path).exists():
                    run, whole = self._load(plan, run, steps)
            except ValueError as error:
                raise ValueError(
                    f"this run cannot resume from {self.path}: {error}; the file is untouched, "
                    "so give checkpoint= another path or restore the run as it was"
                ) from None
            if self.leads and not exists:
                self._write(start)  # a path that cannot be written fails now, not after hours
            yield self._shared(plan, start, run, whole)

    def save(self, run: Run, *, older_than: float = -math.inf) -> None:
        """Write the run, if it is new and good, and the file is older than these seconds."""
        due = self.leads and time.monotonic() - self.saved_at >= older_than
        try:
            if due and int(run.step) != self.saved_step and not run.monitor.failed:
                self._write(run)
        except OSError as error:  # raising would lose the run, which is all the more precious now
            self.saved_at = time.monotonic()
            advice = f"it still holds step {self.saved_step}, so save the result elsewhere"
            warnings.warn(f"could not save {self.path} ({error}); {advice}", RuntimeWarning, stacklevel=2)

    def _write(self, run: Run) -> None:
        state, done, monitor = devices.local(run, self.mesh)
        records, fields = self.history.first(int(done)), _fields(state)
        plain = {
            name: jax.tree.leaves(x) for name, x in fields.items() if not (x is None or checks.is_array(x))
        }
        content = {
            "state": state._replace(**plain, params=self.identity.params(state)),
            "weights": jax.tree.leaves(state.params),
            "names": {name: _names(value) for name, value in fields.items()},
            "monitor": jax.tree.leaves(monitor.memory),
            "history": records.loss,
            "aux": jax.tree.leaves(records.aux),
            "probes": [probe.values for probe in self.identity.probe(state, int(done))],
        }
        checkpoint.save(self.path, self.description | content)
        self.saved_step, self.saved_at = int(done), time.monotonic()

    def _read(self, start: PyTree) -> dict[str, Any]:
        """The file's entries, with `state` as a dict of its fields. None needs the user's classes."""
        archive = Archive(self.path)
        if archive.version < VERSION:
            return legacy.run(
                archive.read, archive.version, self.identity.settings, self.identity.model, start
            )
        saved = {name: archive.read(name) for name in _ENTRIES}
        like = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(start.params)]
        state = {name: archive.read("state", name) for name in saved["names"]}
        return saved | {"state": state, "weights": archive.read("weights", like=like)}

    def _load(self, plan: Plan, start: Run, steps: int) -> tuple[Run, bool]:
        """The saved run, and whether all of its state is there. If not, it has at least the `params`."""
        saved = self._read(start.state)
        identity.check_settings(saved, self.description)
        if (done := len(saved["history"])) > steps:
            ran, asked = (count // plan.period for count in (done, steps))
            raise ValueError(
                f"it has already run {ran} epochs or generations, and this call asks for {asked}"
            )
        if [(x.shape[1:], x.dtype) for x in saved["aux"]] != _types(plan.record_type.aux):
            raise ValueError("it is of a run with another aux")

        fields, names = _fields(start.state), saved["names"]
        found = {
            name: _shaped(value, fields[name])
            for name, value in saved["state"].items()
            if name in fields and _types(value) == _types(fields[name])
            if names.get(name) in (None, _names(fields[name]))
        }
        whole = 0 < len(found) == len(saved["state"])
        if not (whole or self.identity.init):
            raise ValueError("it is of a run with another optimizer or state")
        state = start.state._replace(**found, params=_shaped(saved["weights"], start.state.params))
        identity.check_functions(saved, self.description, self.identity, state, done)

        monitor = start.monitor
        if whole:
            monitor = monitor._replace(memory=_shaped(saved["monitor"], monitor.memory))
        self.history.write(0, done, _shaped([saved["history"], *saved["aux"]], plan.record_type))
        self.saved_step = done
        return Run(state, np.int32(done), monitor), whole  # type: ignore[arg-type]

    def _shared(self, plan: Plan, start: Run, run: Run, whole: bool) -> Run:
        """The leader's run and history, in every process and on the devices of `start`."""
        run, whole = devices.agree((run, whole), self.mesh)
        if not (done := int(run.step)):
            return start
        if self.mesh is not None:
            blank = jax.tree.map(lambda x: np.zeros((done, *x.shape), x.dtype), plan.record_type)
            self.history.write(
                0, done, devices.agree(self.history.first(done) if self.leads else blank, self.mesh)
            )
        state, step, monitor = devices.placed_like(run, start)
        if whole or self.identity.init is None:
            return Run(state, step, _judged(plan.stopping, monitor, state, step))
        state = self.identity.init(state.params, state.state, step)
        return Run(state, step, plan.stopping.init(state, step))


@compiled
def _judged(stopping: Any, *args: Any) -> Any:
    return stopping.judge(*args)


def _fields(state: Any) -> dict[str, PyTree]:
    return {name: value for name, value in state._asdict().items() if name != "params"}


def _names(tree: PyTree) -> list[str]:
    """A file holds only a field's leaves. Their paths tell which version of the code can use them."""
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _types(tree: PyTree) -> list[Any]:
    return [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def _shaped(leaves: PyTree, like: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(leaves))
