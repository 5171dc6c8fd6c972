"""A run's file never gives a false result, and nothing that was saved or finished is lost."""

import contextlib
import errno
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ffbjax
from ffbjax import Status, checkpoint, search
from ffbjax.run import driver, identity
from tests.run.trainers import KEY, by_fit
from tests.trees import assert_identical

ROWS = np.zeros(10, np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


def spoilt_loss(w, limit):
    return jnp.where(w >= limit, jnp.nan, 1) * -w


def spoilt_gradient(w, limit):
    return jnp.sqrt(jnp.where(w >= limit, 0, 1) * (1 + 0 * w)) - w


@pytest.mark.parametrize("loss", [spoilt_loss, spoilt_gradient])
@pytest.mark.parametrize("ending", ["failure", "seconds", "interrupt"])
def test_a_run_that_diverges_within_an_epoch_keeps_its_good_file(path, monkeypatch, loss, ending):
    """w counts the steps, and step 31 of 10-step epochs goes wrong. Each step is followed by a save."""

    def after_a_stretch(pace, steps, seconds):
        taken.append(steps)
        pace.late = ending == "seconds" and len(taken) == 31
        if ending == "interrupt" and len(taken) == 32:
            raise KeyboardInterrupt

    taken = []
    monkeypatch.setattr(driver._Pace, "learn", after_a_stretch)
    options = {"optimizer": optax.sgd(1.0), "batch_size": 1, "checkpoint": path, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt if ending == "interrupt" else FloatingPointError):
        ffbjax.fit(lambda w, _: loss(w, 30), 0.0, ROWS, key=KEY, **options)
    saved = ffbjax.load(path)
    assert saved["state"].params == len(saved["history"]) == 30


def linear(step):
    return 0.1 * (1 - step / 20)


def descend(optimizer, path):
    return ffbjax.fit(lambda w, _: (w - 9) ** 2, 1.0, ROWS, key=KEY, optimizer=optimizer, checkpoint=path)


@pytest.mark.parametrize(
    "other",
    [
        optax.adam(lambda step: 0.1 * (1 - step / 20) ** 2),
        optax.adam(lambda step: jnp.where(step == 5, 0, linear(step))),
        optax.adamw(linear),
        optax.chain(optax.clip_by_global_norm(10.0), optax.adam(linear)),
        optax.adam(linear, b2=0.998),
    ],
    ids=["quadratic", "one step", "adamw", "clipped", "b2"],
)
def test_a_finished_run_refuses_another_optimiser(path, other):
    finished = descend(optax.adam(linear), path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"another optimizer.*the file is untouched"):
        descend(other, path)
    assert path.read_bytes() == before
    assert_identical(descend(optax.adam(lambda step: linear(step)), path), finished)


def test_after_an_upgrade_an_optimiser_must_only_act_the_same(path, monkeypatch):
    finished = descend(optax.sgd(0.25), path)
    monkeypatch.setattr(identity, "environment", lambda: "later versions")
    assert_identical(descend(optax.chain(optax.sgd(0.125), optax.scale(2.0)), path), finished)
    for other in (optax.sgd(0.2501), optax.chain(optax.sgd(0.25), optax.scale(2.0))):
        with pytest.raises(ValueError, match="another optimizer"):
            descend(other, path)


def test_a_search_refuses_another_optimiser_inside_its_strategy(path):
    open_es = pytest.importorskip("evosax.algorithms").Open_ES

    def run(rate):
        strategy = search.from_evosax(open_es, population=4, optimizer=optax.sgd(rate))
        return search.minimize(jnp.square, 1.0, key=KEY, generations=3, strategy=strategy, checkpoint=path)

    assert_identical(run(0.1), run(0.1))
    with pytest.raises(ValueError, match="another strategy"):
        run(0.2)


def test_a_second_run_on_one_path_is_refused(path):
    def second(result):
        link = path.with_name("link.npz")
        link.symlink_to(path)
        for name in (path, link):
            with pytest.raises(ValueError, match="another run is using it"):
                by_fit(1, checkpoint=name)
        link.unlink()

    by_fit(4, checkpoint=path, callback=second, every=4)
    assert_identical(by_fit(5, checkpoint=path), by_fit(5))
    assert list(path.parent.iterdir()) == [path]


def test_of_runs_that_start_at_once_only_one_has_the_file(path):
    holders, most, barrier = [], [], threading.Barrier(4)

    def hold(result):
        holders.append(None)
        threading.Event().wait(0.02)
        most.append(len(holders))
        holders.pop()

    def run():
        barrier.wait()
        for _ in range(5):
            with contextlib.suppress(ValueError):
                by_fit(1, checkpoint=path, callback=hold)

    by_fit(1, checkpoint=path)
    threads = [threading.Thread(target=run) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(most) == {1}


@pytest.mark.parametrize("seconds", [0, 3600], ids=["timed saves", "the last save"])
def test_a_full_disk_does_not_cost_the_result(path, monkeypatch, seconds):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(result):
        seen.append(result)
        monkeypatch.setattr(checkpoint, "save", full)

    seen = []
    with pytest.warns(RuntimeWarning, match="could not save.*No space left"):
        found = by_fit(3, checkpoint=path, checkpoint_seconds=seconds, callback=fill_the_disk)
    assert seen[-1].status == Status.FINISHED
    monkeypatch.undo()
    assert_identical([found, by_fit(3, checkpoint=path)], [by_fit(3)] * 2)


def test_a_strategy_with_another_memory_goes_on_from_its_best(path):
    class Walk(search.Strategy):
        def start(self, state):
            return state._replace(memory={version: jnp.float32(1)})

        def draw(self, state, indices):
            return (state.centre + state.memory[version])[None]

        def adapt(self, state, losses, children):
            return state._replace(centre=state.centre + 1, memory={version: 2 * state.memory[version]})

    def run(generations):
        def loss(x, calls):
            return -x, calls + 1

        options = {"strategy": Walk(population=1), "state": 0, "checkpoint": path}
        return search.minimize(loss, 0.0, key=KEY, generations=generations, **options)

    version = "first"
    assert run(3).history.tolist() == [-1, -3, -6]
    version = "second"
    result = run(5)
    assert result.history.tolist() == [-1, -3, -6, -7, -9] and result.state == result.generations == 5


def test_a_file_holds_each_array_once_and_no_order_of_the_samples(path):
    weights, rows = jnp.ones(10_000), np.zeros(100_000, np.float32)
    ffbjax.fit(lambda w, _: w.sum(), weights, rows, key=KEY, epochs=1, batch_size=50_000, checkpoint=path)
    assert 3 * weights.nbytes < path.stat().st_size < 3.5 * weights.nbytes  # with Adam's two moments


def test_a_run_resumes_with_a_model_that_could_not_load_alone(path):
    def run(epochs, **options):
        start = {"w": 1.0, "square": lambda w: w * w, "softly": jax.nn.softplus}
        return ffbjax.fit(lambda p, _: p["square"](p["w"]), start, ROWS, key=KEY, epochs=epochs, **options)

    run(2, checkpoint=path)
    assert_identical(run(4, checkpoint=path), run(4))
