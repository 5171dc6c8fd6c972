"""`fit` and `minimize` see the loss as it is now, and take the same models."""

import dataclasses
import functools
import gc
import sys
import types
import weakref
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import linen

import ffbjax
from ffbjax import Status, search
from ffbjax.run import driver, tracing
from tests.compiles import compiles
from tests.trees import assert_close, assert_identical

KEY = jax.random.key(0)
CLIMB = search.HillClimb(population=16, mutations=1, precision=8)


def by_fit(loss, start=0.0, steps=100, **options):
    options = {"key": KEY, "epochs": steps, "optimizer": optax.sgd(0.2)} | options
    return ffbjax.fit(lambda params, row: loss(params), start, np.zeros(1), **options)


def by_minimize(loss, start=0.0, steps=100, **options):
    return search.minimize(loss, start, key=KEY, generations=steps, strategy=CLIMB, **options)


@pytest.fixture(params=[by_fit, by_minimize])
def solve(request):
    return request.param


def assert_finds(result, goal):
    assert_close((result.params, result.loss), (goal, 0.0), atol=0.01)


@pytest.mark.parametrize("held", [float, np.float32, jnp.float32, lambda x: pd.Series([x])])
def test_a_changed_variable_is_seen(solve, held):
    outside = types.SimpleNamespace(goal=held(1))

    def loss(w):
        return jnp.sum((w - jnp.asarray(outside.goal, jnp.float32)) ** 2)

    assert_finds(solve(loss), 1.0)
    outside.goal = held(5)
    assert_finds(solve(loss), 5.0)


@pytest.mark.parametrize(("shape", "dtype"), [((2,), np.float64), ((), np.float64), ((2,), np.float32)])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "inside jit"])
def test_an_array_changed_in_place_is_seen(shape, dtype, wrap):
    goal = np.ones(shape, dtype)

    def loss(w):
        return wrap(lambda w: jnp.mean((w - goal) ** 2))(w)

    assert_finds(by_fit(loss), 1.0)
    goal[...] = 5
    assert_finds(by_fit(loss), 5.0)


def test_a_changed_object_in_args_is_seen():
    @dataclasses.dataclass
    class Problem:
        goal: float

    def loss(w, problem):
        return (w - problem.goal) ** 2

    problem = Problem(1.0)
    assert_finds(by_minimize(loss, args=(problem,)), 1.0)
    problem.goal = 5.0
    assert_finds(by_minimize(loss, args=(problem,)), 5.0)


def test_losses_that_differ_only_in_the_argument_that_they_read_are_told_apart():
    assert_finds(by_minimize(lambda w, a, b: (w - a) ** 2, args=(1.0, 5.0)), 1.0)
    assert_finds(by_minimize(lambda w, a, b: (w - b) ** 2, args=(1.0, 5.0)), 5.0)


def test_a_rebuilt_net_is_seen(solve):
    def loss(params):
        return jnp.sum(net.apply(params, jnp.ones(2)) ** 2)

    for seed in (0, 1):
        net = ffbjax.FFBNet(in_dim=2, out_dim=2, depth=1, width=4, seed=seed)
        result = solve(loss, net.init(KEY), 1, **({"optimizer": optax.sgd(0.0)} if solve is by_fit else {}))
        assert_close(result.loss, loss(result.params), atol=0)


def test_a_changed_global_in_a_users_strategy_is_seen():
    class Stride(search.Strategy):
        def draw(self, state, indices):
            return jnp.broadcast_to(state.best + stride, (len(indices), 1))

        def adapt(self, state, losses, workers):
            return state

    for stride in (1.0, 2.0):
        result = search.minimize(jnp.negative, 0.0, key=KEY, generations=3, strategy=Stride(population=1))
        assert result.params == 3 * stride


def test_a_function_that_jax_has_traced_before_follows_jaxs_rule(solve):
    """As docs/runs.md says, a `scan` body or a jitted function keeps what it read, until it is made anew."""

    def body(w, _):
        return w - goal, None

    def loss(w, body):
        return jax.lax.scan(body, w, length=1)[0] ** 2

    for goal in (1.0, 5.0):
        assert_finds(solve(lambda w: loss(w, body)), 1.0)
        assert_finds(solve(lambda w: loss(w, lambda *args: body(*args))), goal)


def test_linens_statistics_are_not_parameters(solve):
    model, x = linen.BatchNorm(use_running_average=True), np.float32([[1], [3]])
    start = {"net": model.init(KEY, x), "batch_stats": 0.0}  # the name alone makes no statistic
    with jax.numpy_rank_promotion("allow"):
        found = solve(
            lambda p: jnp.mean((model.apply(p["net"], x) - 2) ** 2) / 4 + (p["batch_stats"] - 1) ** 2, start
        ).params
    assert_identical(found["net"]["batch_stats"], start["net"]["batch_stats"])
    assert abs(found["batch_stats"] - 1) < 0.1 and found["net"]["params"]["scale"] < 0.9


def test_equinoxs_state_is_not_a_parameter(solve):
    def loss(params):
        return sum(jnp.sum((x - 2) ** 2) for x in jax.tree.leaves(eqx.filter(params, eqx.is_inexact_array)))

    start = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="batch")
    norm, state = solve(loss, start).params
    assert_identical(state, start[1])
    assert_close(norm.weight, np.float32([2]), atol=0.05)


def test_new_closures_compile_nothing_and_are_not_kept(solve):
    def run():
        goal = jax.device_put(np.random.default_rng().random(3, np.float32))
        solve(lambda w: jnp.sum(jax.nn.relu(w - goal) ** 2), steps=1)
        return weakref.ref(goal)

    first = run()
    with compiles() as seen:
        second = run()
    gc.collect()
    assert not seen and first() is None and second() is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads the mapped regions from /proc")
def test_a_sweep_does_not_leak_programs(monkeypatch):
    assert tracing._slot.cache_info().maxsize == tracing.PROGRAMS_KEPT  # too many to fill in a test
    monkeypatch.setattr(tracing, "_slot", functools.lru_cache(2)(tracing._slot.__wrapped__))

    def regions_after(rates):
        for rate in rates:
            by_fit(jnp.square, steps=1, optimizer=optax.sgd(rate))
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    before, full = regions_after([0.1]), regions_after([0.2, 0.3])
    assert regions_after([0.4, 0.5, 0.6, 0.7]) - full < max(full - before, 20)


def test_aux_is_kept_for_each_step(solve):
    def loss(w):
        return (w - 1) ** 2, {"twice": 2 * (w - 1) ** 2, "pair": jnp.stack([w, w])}

    for result in (solve(loss, steps=9, has_aux=True), jax.jit(lambda: solve(loss, steps=9, has_aux=True))()):
        assert_close(result.history, solve(lambda w: loss(w)[0], steps=9).history)
        assert_close(result.aux["twice"], 2 * result.history)
        assert result.aux["pair"].shape == (9, 2)
    with pytest.raises(TypeError, match="pass has_aux=True"):
        solve(loss)
    with pytest.raises(TypeError, match=r"must return \(loss, aux\)"):
        solve(jnp.square, has_aux=True)


def test_aux_survives_a_checkpoint(solve, tmp_path):
    def run(steps, **options):
        return solve(lambda w: ((w - 1) ** 2, w), steps=steps, has_aux=True, **options)

    run(3, checkpoint=tmp_path / "run")
    assert_close(run(6, checkpoint=tmp_path / "run"), run(6), atol=0, rtol=0)


def test_another_aux_cannot_resume(solve, tmp_path):
    solve(lambda w: (w**2, w), steps=3, has_aux=True, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="another aux"):
        solve(lambda w: (w**2, jnp.stack([w, w])), steps=6, has_aux=True, checkpoint=tmp_path / "run")


def test_a_large_aux_shortens_the_stretches(solve, monkeypatch):
    monkeypatch.setattr(driver, "RECORD_BYTES", 1000)  # room for two records
    seen = []
    result = solve(lambda w: (w**2, jnp.full(100, w**2)), 1.0, 20, has_aux=True, callback=seen.append)
    assert np.diff([len(so_far.history) for so_far in seen]).max() <= 2
    assert_close(result.aux[:, -1], result.history)


def test_each_run_of_a_sweep_has_its_own_status(solve):
    def run(factor):
        return solve(lambda w: factor * (w - 1) ** 2, throw=False)

    results = jax.vmap(run)(jnp.array([1.0, np.nan]))
    assert (
        results.status.tolist()
        == [Status.FINISHED, Status.NOT_FINITE]
        == [run(1.0).status, run(np.nan).status]
    )
    assert_close(results.params[0], 1.0, atol=0.01)


def test_jit_is_noticed_though_no_input_is_traced(solve):
    start = jnp.ones(())
    assert_close(jax.jit(lambda: solve(jnp.square, start, 5))(), solve(jnp.square, start, 5))


def test_a_stopped_run_says_so(solve):
    def stop(result):
        raise StopIteration

    result = solve(jnp.square, callback=stop, every=2)
    assert result.status == Status.STOPPED and len(result.history) == 2


def test_integers_that_would_wrap_are_refused_if_the_loss_reads_them(solve):
    start = {"w": 0.0, "stamps": np.array([3_000_000_000])}
    assert solve(lambda params: params["w"] ** 2, start).params["stamps"] is start["stamps"]
    with pytest.raises(ValueError, match="3000000000, which does not fit int32"):
        solve(lambda params: params["w"] * params["stamps"].astype(float).sum(), start)
