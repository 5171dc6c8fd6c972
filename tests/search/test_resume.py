import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ffbjax
from ffbjax import search
from tests.search.problems import GOAL, KEY, START, bowl, noisy_spike, spike
from tests.trees import assert_close, assert_identical

RUN = {
    "loss": spike,
    "params": START,
    "key": KEY,
    "generations": 100,
    "args": (GOAL,),
    "strategy": search.Mirrored(population=22),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


def interrupt(path, **options):
    def press_control_c(result):
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        search.minimize(**RUN | options, checkpoint=path, callback=press_control_c, every=40)


def resume(path, **options):
    """The result, and the first multiple of 10 generations that the resumed run passed."""
    seen = []
    result = search.minimize(**RUN | options, checkpoint=path, callback=seen.append, every=10)
    return result, seen[0].generations


@pytest.mark.parametrize("options", [{}, {"loss": noisy_spike, "noisy": True}], ids=["fixed", "noisy"])
def test_an_interrupted_run_resumes_bit_for_bit(path, strategy, options):
    options = options | {"strategy": strategy}
    whole = search.minimize(**RUN | options)
    interrupt(path, **options)
    assert ffbjax.load(path)["state"].generation == 40
    assert_identical(resume(path, **options), (whole, np.int32(50)))
    assert_identical(resume(path, **options), (whole, np.int32(100)))  # nothing is left to do


def test_a_run_resumes_on_other_devices(mesh_of, path):
    interrupt(path)
    assert_close(resume(path, mesh=mesh_of(2), chunk=3), (search.minimize(**RUN), np.int32(50)))


def test_an_equinox_model_resumes(path):
    model = eqx.nn.MLP(5, "scalar", 3, 1, dtype=jnp.bfloat16, key=KEY)
    options = {"params": model, "loss": lambda model, x: model(jnp.bfloat16(x)) ** 2}
    interrupt(path, **options)
    assert_identical(resume(path, **options), (search.minimize(**RUN | options), np.int32(50)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"generations": 39}, "already run 40"),
        ({"strategy": search.Mirrored(population=24)}, "population=22"),
        ({"strategy": search.HillClimb()}, "strategy=Mirrored"),
        ({"target": 0.01}, "target=None"),
        ({"key": jax.random.key(1)}, "key="),
        ({"params": -START}, "params="),
        ({"args": (-GOAL,)}, "args="),
        ({"loss": bowl}, "another loss function"),
        ({"params": START[:4], "args": (GOAL[:4],)}, r"float32\[5\] in the file, but float32\[4\]"),
    ],
)
def test_another_runs_file_is_refused_and_kept(path, change, message):
    interrupt(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        resume(path, **change)
    assert path.read_bytes() == before


def test_a_loss_that_is_written_otherwise_but_acts_the_same_resumes(path):
    interrupt(path)
    assert resume(path, loss=lambda x, goal: jnp.maximum(x - goal, goal - x).max())[1] == 50


@pytest.mark.parametrize(
    "other",
    [lambda w: jnp.sum((w - 1.5) ** 2) + 1000, lambda w: jnp.sum(abs(w - 1.001) ** 2) + 1000],
    ids=["another number", "another form"],
)
def test_an_offset_does_not_hide_another_loss(path, other):
    interrupt(path, loss=lambda w: jnp.sum((w - 1) ** 2) + 1000, args=())
    with pytest.raises(ValueError, match="another loss function"):
        resume(path, loss=other, args=())


def test_a_change_inside_a_python_callback_is_seen(path):
    goal = [1.0]

    def outside(x):
        return np.abs(np.asarray(x) - goal[0]).max(-1)

    def loss(x):
        return jax.pure_callback(outside, x[0], x, vmap_method="expand_dims")

    interrupt(path, loss=loss, args=())
    goal[0] = 2.0
    with pytest.raises(ValueError, match="another loss function"):
        resume(path, loss=loss, args=())


def test_patience_is_not_reset_by_resuming(path):
    options = {"loss": lambda x, goal: 0 * x[0], "patience": 55}
    interrupt(path, **options)
    assert resume(path, **options)[0].generations == 55
