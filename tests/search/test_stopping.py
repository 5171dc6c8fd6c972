"""Runs without a known length."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ffbjax import Status, search
from ffbjax.run import driver
from tests.search.problems import GOAL, KEY, START, spike

CLIMB = search.HillClimb(population=6, mutations=2, precision=6)


def solve(loss=spike, **options):
    return search.minimize(loss, START, key=KEY, args=(GOAL,), strategy=CLIMB, **options)


def test_patience_stops_that_long_after_the_last_improvement():
    result = solve(patience=20)
    history = np.asarray(result.history)
    assert result.status == Status.PATIENCE and len(history) == result.generations
    assert history[-22] > history[-21] == history[-1] and (history[20:-1] < history[:-21]).all()
    pure = jax.jit(lambda: solve(patience=20))()
    assert (pure.generations, pure.status, len(pure.history)) == (result.generations, Status.PATIENCE, 1000)


def test_patience_alone_has_no_limit_of_generations():
    assert solve(lambda x, goal: 0 * x[0], patience=1500).generations == 1500
    assert solve(lambda x, goal: 0 * x[0], patience=1500, generations=9).status == Status.FINISHED


def test_one_lucky_score_does_not_use_up_patience():
    class Stride(search.Strategy):
        def draw(self, state, indices):
            return (state.best - jnp.where(state.best > -100, 0.2, 0.0))[None]

        def adapt(self, state, losses, children):
            return state

    def loss(x, key):
        return x - jnp.where(jax.random.uniform(key) < 0.05, 30.0, 0.0)

    result = search.minimize(loss, 0.0, key=KEY, noisy=True, patience=100, strategy=Stride(population=1))
    assert result.status == Status.PATIENCE and result.params < -99


def test_seconds_stop_the_run_by_the_clock(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(driver, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks) / 1000))
    monkeypatch.setattr(driver, "LONGEST_STRETCH", 500)
    result = solve(seconds=0.02)
    assert result.status == Status.SECONDS and 1000 < result.generations == len(result.history)
    assert 20 <= next(ticks) < 30
    assert solve(seconds=60, generations=5).status == Status.FINISHED
    with pytest.raises(ValueError, match="seconds= need Python"):
        jax.jit(lambda: solve(seconds=1))()


def test_a_target_costs_memory_only_for_the_generations_run():
    result = solve(target=0.2, generations=2 * 10**9)
    assert result.status == Status.TARGET and len(result.history) == result.generations < 100


def test_a_search_fails_only_if_no_loss_was_ever_finite():
    assert jnp.isfinite(solve(lambda x, goal: jnp.where(x[0] == START[0], jnp.nan, x[0]), generations=9).loss)
    with pytest.raises(FloatingPointError, match="NaN or infinite at the start and for every child of 9"):
        solve(lambda x, goal: jnp.nan * x[0], generations=9)
