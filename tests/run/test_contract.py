"""What every kind of training promises: watching, stopping, failing and resuming."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ffbjax
from ffbjax import Status, checkpoint
from ffbjax.run import devices, driver, loop
from tests.compiles import compiles
from tests.run.trainers import KEY, TRAINERS, rounds_of
from tests.trees import assert_close, assert_identical

pytestmark = pytest.mark.optimised


@pytest.fixture(params=TRAINERS.values(), ids=TRAINERS, scope="module")
def train(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


def raising(error, at):
    def callback(result):
        if rounds_of(result) == at:
            raise error

    return callback


def test_a_callback_sees_the_run_so_far_and_changes_nothing(train, capsys):
    seen = []
    assert_identical(train(7, callback=seen.append, every=3), train(7))
    assert [rounds_of(result) for result in seen] == [3, 6, 7]
    assert [result.status for result in seen] == [Status.RUNNING, Status.RUNNING, Status.FINISHED]
    assert_identical(seen[0].params, train(3))
    assert_identical(seen[0].history, seen[-1].history[: len(seen[-1].history) * 3 // 7])
    assert capsys.readouterr() == ("", "")


def test_the_lengths_of_stretches_change_nothing(train, monkeypatch):
    whole = train(7)
    monkeypatch.setattr(driver, "STRETCH_SECONDS", 0)
    assert_identical(train(7), whole)


@pytest.mark.parametrize("trainer", ["fit", "minimize"])
def test_the_programs_queued_on_an_accelerator_make_the_same_run(trainer, monkeypatch):
    def train(rounds, spoil=1.0, **options):
        return TRAINERS[trainer](rounds, spoil=jnp.float32(spoil), **options)

    on_a_cpu, failed = train(9, throw=False), train(9, spoil=np.nan, throw=False)
    monkeypatch.setattr(devices, "on_cpu", lambda _: False)
    monkeypatch.setattr(loop, "QUEUED_STEPS", 2)
    monkeypatch.delattr(loop, "_run_up_to")
    assert_close(train(9, throw=False), on_a_cpu)
    queued = train(9, spoil=np.nan, throw=False)
    assert (queued.status, len(queued.history)) == (failed.status, len(failed.history))


def test_stop_iteration_ends_the_run(train):
    assert_identical(train(10**9, callback=raising(StopIteration, 4), every=2), train(4))


def test_progress_shows_the_loss(train, capsys):
    seen = []
    train(5, progress=True, callback=seen.append)
    assert f" {seen[-1].loss:.4g}]" in capsys.readouterr().err


def test_another_key_or_length_compiles_nothing(train):
    train(3)
    with compiles() as seen:
        train(11, key=jax.random.wrap_key_data(np.uint32([0, 1])))
    assert not seen


def test_ctrl_c_frees_the_processor(train):
    train(1)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            train(5 * 10**8)
    finally:
        signal.signal(signal.SIGINT, before)
    train(1)  # it would wait behind a run that went on
    used = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - used < 0.1


def test_a_failure_raises_or_is_reported(train):
    with pytest.raises(FloatingPointError, match="throw=False"):
        train(3, spoil=np.nan, callback=lambda result: None)
    assert train(3, spoil=np.nan, throw=False).status == Status.NOT_FINITE
    assert train(3, throw=False).status == Status.FINISHED


def test_under_jit_it_is_the_same_run_and_a_failure_still_raises(train):
    run = jax.jit(lambda spoil: train(5, spoil=spoil))
    assert_close(run(1.0), train(5))
    with pytest.raises(jax.errors.JaxRuntimeError, match="throw=False"):
        jax.block_until_ready(run(np.nan))


def test_without_throwing_a_sweep_exports_and_survives_a_failure(train):
    @jax.jit
    @jax.vmap
    def sweep(spoil):
        result = train(5, spoil=spoil, throw=False)
        return result.params, result.status

    spoils = jnp.array([np.nan, 1.0])
    exported = jax.export.export(sweep)(spoils)
    assert "callback" not in exported.mlir_module()
    params, status = exported.call(spoils)
    assert_close(jax.tree.map(lambda leaf: leaf[1], params), train(5))
    assert status.tolist() == [Status.NOT_FINITE, Status.FINISHED]


@pytest.mark.parametrize("option", [{"callback": print}, {"progress": True}, {"checkpoint": "run.npz"}])
def test_options_that_need_python_are_refused_under_jit(train, option):
    with pytest.raises(ValueError, match="drop them under jit and vmap"):
        jax.jit(lambda: train(3, **option))()


def test_an_interrupted_run_resumes_and_a_finished_one_goes_on(train, path):
    with pytest.raises(KeyboardInterrupt):
        train(6, checkpoint=path, callback=raising(KeyboardInterrupt, 2), every=1)
    assert_identical(ffbjax.load(path)["state"].params, train(2))
    resumed, whole = [], []
    train(6, checkpoint=path, callback=resumed.append, every=1)
    train(9, checkpoint=path, callback=resumed.append, every=1)
    train(9, callback=whole.append)
    assert [*map(rounds_of, resumed)] == [3, 4, 5, 6, 7, 8, 9]
    assert_identical(resumed[-1], whole[-1])


def test_a_finished_checkpoint_is_only_read(train, path, monkeypatch):
    finished = train(3, checkpoint=path)
    monkeypatch.setattr(checkpoint, "save", pytest.fail)  # root could write to a read-only folder
    assert_identical(train(3, checkpoint=path), finished)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": jax.random.key(1)}, "key="),
        ({"spoil": 1.001}, "args=|another loss|another optimizer"),
        ({"rounds": 2}, "already run 3"),
    ],
)
def test_another_runs_file_is_refused_and_kept(train, path, change, message):
    train(3, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"({message}).*the file is untouched"):
        train(**{"rounds": 3} | change, checkpoint=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "write", [lambda path: path.write_text("notes"), lambda path: ffbjax.save(path, KEY)]
)
def test_a_file_that_is_no_checkpoint_is_refused_and_kept(train, path, write):
    write(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="the file is untouched"):
        train(3, checkpoint=path)
    assert path.read_bytes() == before


def test_a_bad_path_fails_before_the_run(train, tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        train(3, checkpoint=tmp_path / "absent" / "run.npz", callback=pytest.fail)


KILLED = """
import os, signal, sys
from ffbjax.run import driver, resume
from tests.run.trainers import TRAINERS
driver.STRETCH_SECONDS, save = 0, resume.Checkpoint.save

def save_and_die(self, run, **options):
    save(self, run, **options)
    if run.step == 4:  # for fit, that is within an epoch
        os.kill(os.getpid(), signal.SIGKILL)

resume.Checkpoint.save = save_and_die
TRAINERS[sys.argv[1]](8, checkpoint=sys.argv[2], checkpoint_seconds=0)
"""


def test_a_killed_run_resumes_bit_for_bit(train, path):
    command = [sys.executable, "-c", KILLED, train.__name__.removeprefix("by_"), path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert len(ffbjax.load(path)["history"]) == 4
    resumed, whole = [], []
    train(8, checkpoint=path, callback=resumed.append, every=1)
    train(8, callback=whole.append)
    assert rounds_of(resumed[0]) > 1
    assert_identical(resumed[-1], whole[-1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key": 0}, TypeError, "key must be one random key"),
        ({"callback": True}, TypeError, "callback must be a function"),
        ({"every": 2}, ValueError, "callback=, which is missing"),
        ({"every": 0, "callback": print}, ValueError, "every must be at least 1"),
        ({"checkpoint": True}, TypeError, "checkpoint must be the path"),
        ({"checkpoint_seconds": np.nan}, ValueError, "checkpoint_seconds must"),
    ],
)
def test_bad_options_are_named(train, options, error, message):
    with pytest.raises(error, match=message):
        train(3, **options)


@pytest.mark.parametrize(("seconds", "rounds"), [(0, [1, 2, 3]), (3600, [0, 0, 0])])
def test_checkpoint_seconds_spaces_the_writes(train, path, seconds, rounds):
    saved = []

    def look(result):
        saved.append(len(ffbjax.load(path)["history"]) * rounds_of(result) // len(result.history))

    train(3, checkpoint=path, checkpoint_seconds=seconds, callback=look, every=1)
    assert saved == rounds
    assert_identical(ffbjax.load(path)["state"].params, train(3))
