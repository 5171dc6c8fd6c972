"""Runs saved in formats 2 and 3 open and resume. The calls that resume them here also wrote them."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ffbjax
from ffbjax import search

KEPT = Path(__file__).parents[1] / "fixtures"  # never rewrite these
X = np.arange(10, dtype=np.float32) / 10
BOUNDED = search.Mirrored(population=16, bounds=(0, {"w": np.array([0.5, 2.0, 2.0])}))

runs = pytest.mark.parametrize(
    ("name", "dtype"), [("2-run", "float32"), ("2-run-bfloat16", "bfloat16"), ("3-run", "float32")]
)


def by_fit(path, epochs, dtype, **options):
    def loss(w, count, x):
        return jnp.mean((w.astype(float) * x - x) ** 2), count + 1, w

    options |= {"epochs": epochs, "batch_size": 4, "state": 0, "has_aux": True, "checkpoint": path}
    return ffbjax.fit(loss, jnp.zeros((), dtype), X, key=jax.random.key(0), **options)


def distance(params):
    return jnp.sum((params["w"].astype(float) - 1) ** 2, axis=-1)


def by_minimize(path, generations, dtype, start=0):
    options = {"generations": generations, "strategy": BOUNDED, "checkpoint": path}
    return search.minimize(distance, {"w": np.full(3, start, dtype)}, key=jax.random.key(0), **options)


@runs
def test_training_resumes(tmp_path, name, dtype):
    """The one in bfloat16 was killed within an epoch."""
    path = shutil.copy(KEPT / f"format-{name}-fit.npz", tmp_path)
    with pytest.raises(ValueError, match="another optimizer"):
        by_fit(path, 100, dtype, optimizer=optax.sgd(0.01) if dtype == "bfloat16" else optax.adam(0.02))
    before, result = ffbjax.load(path)["history"], by_fit(path, 100, dtype)
    np.testing.assert_array_equal(result.history[: len(before)], before)
    assert len(before) == (7 if dtype == "bfloat16" else 6)
    assert result.state == len(result.aux) == 300 and abs(float(result.params) - 1) < 0.01


@runs
def test_a_search_resumes(tmp_path, name, dtype):
    path = shutil.copy(KEPT / f"format-{name}-minimize.npz", tmp_path)
    with pytest.raises(ValueError, match="params="):
        by_minimize(path, 200, dtype, start=0.25)
    before, result = ffbjax.load(path)["history"], by_minimize(path, 200, dtype)
    np.testing.assert_array_equal(result.history[:5], before)
    np.testing.assert_allclose(np.float32(result.params["w"]), [0.5, 1, 1], atol=0.01)


@pytest.mark.parametrize("version", [2, 3])
def test_a_strategy_and_its_state_go_on(version):
    strategy, state, *_ = ffbjax.load(KEPT / f"format-{version}-search.npz")
    assert strategy == BOUNDED and state.generation == 1
    assert [*state.memory] == ["version 2"]  # of other rules, so it goes on from its best
    np.testing.assert_array_equal(strategy.ask(state)[0]["w"][-1], state.params["w"])
    for _ in range(200):
        children, state = strategy.ask(state)
        state = strategy.tell(state, children, distance(children))
    np.testing.assert_allclose(state.params["w"], [0.5, 1, 1], atol=0.01)


def test_a_policys_moments_open():
    moments = ffbjax.load(KEPT / "format-3-moments.npz")
    assert moments.count == 8 and moments.normalize({"x": np.array([3, 3])})["x"].tolist() == [1, 0.25]


def test_results_open():
    *_, searched, fitted = ffbjax.load(KEPT / "format-3-search.npz")
    assert searched.loss == distance(searched.params) <= searched.info.losses.min()
    assert searched.info.centre["w"].shape == (3,) and fitted.state == len(fitted.history) == 6
