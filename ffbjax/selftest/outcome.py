"""Running one back end's check in a process of its own, so that a crash or a hang can be reported."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ffbjax.backends.choice import VARIABLE


@dataclasses.dataclass
class Outcome:
    """What one back end's process said, and how it ended if it did not finish."""

    records: list[dict[str, Any]]
    ending: str | None
    log: str

    def last(self, key: str) -> Any:
        return next((record[key] for record in reversed(self.records) if key in record), None)

    @property
    def cases(self) -> list[dict[str, Any]]:
        return [record for record in self.records if "case" in record]

    @property
    def faults(self) -> list[str]:
        faults = [f"{record['case']}: {record['fault']}" for record in self.cases if record["fault"]]
        return faults + ([f"{self.last('starting') or 'at the start'}: {self.ending}"] if self.ending else [])


def run_apart(name: str, only: str, timeout: float) -> Outcome:
    """Check one back end. This process starts no device, so that the worker has all of a card's memory."""
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ) | {VARIABLE: ""}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # the same ffbjax, however this one was found
    with tempfile.TemporaryDirectory() as folder:
        records, log = Path(folder, "records"), Path(folder, "log")
        records.touch()
        command = [sys.executable, "-P", "-m", "ffbjax.selftest.worker", name, only, str(records)]
        with log.open("w") as file:
            try:
                status = subprocess.run(command, env=environment, stdout=file, stderr=file, timeout=timeout)
                code = status.returncode
                how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
            except subprocess.TimeoutExpired:
                code, how = 1, f"was stopped after {timeout:g} s"
        said = [json.loads(line) for line in records.read_text().splitlines()]
        finished = code == 0 and {"finished": True} in said
        return Outcome(said, None if finished else f"the process {how}", log.read_text(errors="replace"))
