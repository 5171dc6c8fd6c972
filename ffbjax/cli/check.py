"""Compare each back end with float64 answers, and time it. The report is Markdown, for a bug tracker."""

import argparse
import platform
import sys

from ffbjax.backends import BACKENDS
from ffbjax.backends.choice import VARIABLE
from ffbjax.cli import info
from ffbjax.selftest.outcome import Outcome, run_apart

LOG_LINES = 15  # that the report keeps of a process that died


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", choices=BACKENDS, action="append", help="check this one, which must be available (all)")
    add("--only", default="", metavar="TEXT", help="run the cases with this in their names, such as rotation")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for each back end (600)")


def _section(name: str, outcome: Outcome) -> list[str]:
    if reason := outcome.last("unavailable"):
        return [f"### `{name}`: unavailable", "", reason]
    right = sum(not record["fault"] for record in outcome.cases)
    verdict = "FAILED" if outcome.faults else "passed" if right else "no case was run"
    lines = [f"### `{name}`: {verdict}", "", f"Right in {right} of {len(outcome.cases)} cases."]
    lines += [about] if (about := outcome.last("about")) else []
    if outcome.faults:
        lines += ["", *(f"- {fault}" for fault in outcome.faults)]
    if outcome.ending and outcome.log.strip():
        lines += ["", "```", *outcome.log.splitlines()[-LOG_LINES:], "```"]
    if timed := {record["case"]: record["times"] for record in outcome.cases if record.get("times")}:
        lines += ["", f"| {'work':<40} |      ms | times a copy | times `matmul` |"]
        lines += [f"|{'-' * 42}|--------:|-------------:|---------------:|"]
        for case, times in timed.items():
            own = times[name]
            lines += [
                f"| {case:<40} | {own:7.2f} | {own / times['copy']:12.2f} | {own / times['matmul']:14.2f} |"
            ]
    return lines


def run(options: argparse.Namespace) -> None:
    print("## ffbjax check", "", info.versions(), platform.platform(), sep="\n", flush=True)
    passed, failed = [], []
    for name in dict.fromkeys(options.backend or BACKENDS):
        outcome = run_apart(name, options.only, options.timeout)
        print("", *_section(name, outcome), sep="\n", flush=True)
        if outcome.cases and not outcome.faults:
            passed.append(name)
        elif outcome.faults or options.backend:
            failed.append(name)
    if failed:
        sys.exit(f"\nThe check failed for {', '.join(failed)}.")
    if not passed:
        sys.exit(f"\nNo case has {options.only!r} in its name.")
    print(f"\nThe check passed for {', '.join(passed)}.")
    for name in passed:
        if not BACKENDS[name].automatic and not options.only:
            print(f"To make `{name}` the default on this machine, set {VARIABLE}={name}.")
