"""`ffbjax check`: it passes right kernels, and reports wrong ones, crashes and hangs."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ffbjax.backends import BACKENDS
from ffbjax.cli import main
from ffbjax.selftest import cases, worker

ONE_CASE = ["--only", "float32 (131, 128)"]


@pytest.fixture
def plant(on_cpu, tmp_path, monkeypatch):
    """Gives the `cpu` back end another transform, in every process that starts from now on."""

    def plant(body):
        (tmp_path / "sitecustomize.py").write_text(
            "import os, time\nfrom ffbjax.backends import BACKENDS\nright = BACKENDS['cpu'].transform\n"
            f"BACKENDS['cpu'].transform = lambda *arguments: {body}\n"
        )
        monkeypatch.syspath_prepend(tmp_path)

    return plant


def failing(capsys, *options):
    with pytest.raises(SystemExit) as stop:
        main(["check", *options])
    return stop.value.code.strip(), capsys.readouterr().out


def test_a_right_kernel_passes_and_is_timed(on_cpu, capsys):
    main(["check", "--backend", "cpu", "--only", "bfloat16, length 4096"])
    report = capsys.readouterr().out
    assert f"jax {jax.__version__}" in report and "### `cpu`: passed\n\nRight in 1 of 1 cases." in report
    assert re.search(r"\| transform, bfloat16, length 4096 +(\| +\d+\.\d\d ){3}\|", report)


def test_a_wrong_kernel_fails(plant, capsys):
    plant("right(*arguments).at[-1, -1].multiply(1.01)")
    verdict, report = failing(capsys, "--backend", "cpu", *ONE_CASE)
    assert verdict == "The check failed for cpu."
    assert re.search(r"- transform, float32 \(131, 128\): 1 of 16,768 values .* at \(130, 127, 0\)", report)


def test_a_crash_is_a_line_and_the_next_back_end_still_runs(plant, capsys):
    plant("(os.write(2, b'last words'), os.kill(os.getpid(), 9))")
    verdict, report = failing(capsys, "--backend", "cpu", "--backend", "matmul", *ONE_CASE)
    assert verdict == "The check failed for cpu."
    assert "- transform, float32 (131, 128): the process crashed (Killed" in report
    assert "last words\n```" in report and "### `matmul`: passed" in report


def test_a_process_that_takes_too_long_is_stopped(capsys):
    assert "was stopped after 0.01 s" in failing(capsys, "--backend", "matmul", "--timeout", "0.01")[1]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="this machine has an accelerator")
def test_a_named_back_end_must_be_available(capsys):
    verdict, report = failing(capsys, "--backend", "cuda")
    assert verdict == "The check failed for cuda."
    assert "### `cuda`: unavailable\n\nJAX sees no NVIDIA GPU" in report


def test_an_error_is_a_line_and_the_next_case_still_runs(on_cpu, monkeypatch):
    monkeypatch.setattr(BACKENDS["cpu"], "transform", lambda *arguments: 1 / 0)
    faults = [record["fault"] for record in worker.records("cpu", "complex") if "case" in record]
    assert faults == ["ZeroDivisionError: division by zero"] * 2


def test_the_tolerance_is_one_rounding_and_the_error_of_float32_sums():
    right = np.random.default_rng(0).normal(size=1000)
    as_tf32 = right.astype(np.float16).astype(np.float32)
    rounded_twice = (right.astype(jnp.bfloat16) * 1.1).astype(jnp.bfloat16) / 1.1
    for dtype in ("float32", "bfloat16", "float16", "float64"):
        assert worker.mismatch(right.astype(jnp.dtype(dtype)), right, dtype) is None
    assert worker.mismatch(as_tf32, right, "float32")
    assert worker.mismatch(rounded_twice.astype(jnp.bfloat16), right, "bfloat16")
    assert worker.mismatch(right.astype(np.float32).astype(np.float64), right, "float64")
    assert worker.mismatch(np.where(right > 3, np.nan, right), right, "float64")
    assert "gave float64" in worker.mismatch(right, right, "float32")


@pytest.mark.parametrize(
    "case",
    [
        cases.rotation(64, rounds=1),
        cases.codes(64, 2),
        dataclasses.replace(cases.population(cases.net(16, 3, group=2), 4), sharded=True),
        cases.gradient(cases.net(8, 5, group=2)),
        cases.products((5, 6), (2, 3), 3, shared=(True, False), units=2, padding=1),
    ],
    ids=lambda case: case.name,
)
def test_each_kind_of_case_tells_right_from_wrong(on_cpu, case):
    def wrong(*arguments, backend):
        *others, last = jax.tree.leaves(case.run(*arguments, backend=backend))
        return [*others, last * (1.001 if backend == "cpu" else 1)]

    devices = jax.devices("cpu")[:2]
    assert not worker.judge(case, "cpu", devices)["fault"]
    assert "values are wrong" in worker.judge(dataclasses.replace(case, run=wrong), "cpu", devices)["fault"]


def test_info_refuses_a_default_that_cannot_run(capsys, monkeypatch):
    monkeypatch.setenv("FFBJAX_BACKEND", "gpu")
    with pytest.raises(SystemExit, match="FFBJAX_BACKEND='gpu' is unknown"):
        main(["info"])
    assert "matmul" in capsys.readouterr().out


@pytest.mark.slow
def test_every_back_end_passes_every_case(capsys):
    main(["check"])
    assert "The check passed for butterfly, matmul" in capsys.readouterr().out
