"""The contracts of `fit`. How well nets learn is in net/test_learning.py."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ffbjax
from ffbjax import Status, fit
from ffbjax.run import loop
from tests.trees import assert_close, assert_identical

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
TRUTH = np.array([1.0, -2.0, 0.5], np.float32)
Y = X @ TRUTH
START = np.zeros(3, np.float32)
SGD = optax.sgd(0.1)


def squared_error(w, x, y):
    return jnp.mean((x @ w - y) ** 2)


def run(loss=squared_error, params=START, data=(X, Y), **options):
    return fit(loss, params, data, **{"key": KEY, "epochs": 4, "batch_size": 5} | options)


def spying(seen):
    """`squared_error` of the given rows, which it appends to `seen`."""

    def loss(w, rows, x, y):
        jax.debug.callback(lambda rows: seen.append(np.asarray(rows)), rows, ordered=True)
        return squared_error(w, x, y)

    return loss


@settings(max_examples=3)
@given(samples=st.integers(1, 12), batch_size=st.integers(1, 14))
@example(samples=11, batch_size=5)
@example(samples=7, batch_size=10**12)
def test_each_epoch_is_gradient_descent_on_every_sample_once(samples, batch_size):
    batches = []
    data = np.arange(samples), X[:samples], Y[:samples]
    result = run(spying(batches), data=data, optimizer=SGD, epochs=3, batch_size=batch_size)
    jax.effects_barrier()

    sizes = [len(data[0][start : start + batch_size]) for start in range(0, samples, batch_size)]
    assert [len(rows) for rows in batches] == sizes * 3
    orders = np.concatenate(batches).reshape(3, samples)
    np.testing.assert_array_equal(np.sort(orders), [data[0]] * 3)
    assert samples < 7 or len({tuple(order) for order in [data[0], *orders]}) == 4

    w, losses = np.zeros(3), []
    for rows in batches:
        errors = X[rows] @ w - Y[rows]
        losses.append(np.mean(errors**2))
        w -= 0.1 * 2 * errors @ X[rows] / len(rows)
    assert_close(result[:4], (w, np.average(losses[-len(sizes) :], weights=sizes), np.array(losses), 3))


def test_the_key_decides_the_run():
    assert_close(run(), run())
    assert not np.allclose(run().history, run(key=jax.random.key(1)).history)


def test_a_noisy_loss_gets_a_new_key_each_step():
    result = run(lambda w, key, x, y: jax.random.uniform(key) + 0 * w.sum(), noisy=True)
    assert len(set(result.history.tolist())) == 12


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.MultiSteps(optax.sgd(0.3), 2),
        optax.GradientTransformation(SGD.init, lambda grad, state, params: SGD.update(grad, state)),
    ],
    ids=["line search", "needs the loss", "accumulating", "no extra arguments"],
)
def test_optimisers_find_the_least_squares_solution(optimizer):
    result = run(optimizer=optimizer, epochs=300, batch_size=12)
    np.testing.assert_allclose(result.params, TRUTH, atol=0.02)


def test_lookahead():
    start, optimizer = optax.LookaheadParams.init_synced(START), optax.lookahead(SGD, 2, 0.5)
    result = run(lambda w, *batch: squared_error(w.fast, *batch), start, optimizer=optimizer, epochs=200)
    np.testing.assert_allclose(result.params.slow, TRUTH, atol=0.02)


def test_any_pytree_is_trained_where_it_is_inexact():
    def loss(p, batch):
        parts = p["python"] - 1, p["half"].astype(float) - 2, p["masked"][0] - 3, abs(p["complex"] - 4j)
        return sum(p["square"](part) for part in parts) + p["frozen"] ** 2 + 0 * batch["x"].sum()

    fixed = {"square": jnp.square, "name": "net", "count": np.int32(7), "key": KEY, "nothing": None}
    start = {"python": 0.0, "half": jnp.bfloat16(0), "masked": np.array([0, -np.inf]), "complex": 1j}
    rate = optax.masked(optax.set_to_zero(), lambda p: {name: name == "frozen" for name in p})
    optimizer = optax.chain(optax.sgd(0.4), rate)
    found = run(loss, start | fixed | {"frozen": 5.0}, {"x": X}, optimizer=optimizer).params

    assert_close([found[name] for name in ("python", "complex", "frozen")], [1, 4j, 5])
    np.testing.assert_allclose(found["masked"], [3, -np.inf], rtol=1e-5)
    assert found["half"].dtype == jnp.bfloat16 and found["half"] == 2
    assert all(found[name] is leaf for name, leaf in fixed.items())


def test_a_model_keeps_its_settings():
    def loss(model, key, x, y):
        return jnp.mean((jax.vmap(lambda x: model(x, key=key))(x) - y) ** 2)

    model = eqx.nn.Sequential([eqx.nn.Dropout(0.25), eqx.nn.Linear(3, "scalar", key=KEY)])
    with jax.numpy_dtype_promotion("standard"):
        trained = run(loss, model, noisy=True).params
    assert trained[0].p == 0.25
    assert not np.allclose(trained[1].weight, model[1].weight)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_data(mesh_of, kind):
    mesh = mesh_of(2, kind=kind)
    assert_close(run(data=jax.device_put((X, Y), jax.NamedSharding(mesh, jax.P("a")))), run())


def test_float64_stays_float64():
    with jax.enable_x64():
        x = X.astype(float)
        result = run(params=np.zeros(3), data=(x, x @ TRUTH), optimizer=SGD, epochs=500)
    assert result.history.dtype == result.loss.dtype == np.float64
    np.testing.assert_allclose(np.asarray(result.params), TRUTH, rtol=1e-12)


def test_under_jit_and_vmap():
    def at_rate(rate):
        return run(optimizer=optax.sgd(rate))

    both = jax.jit(jax.vmap(at_rate))(jnp.array([0.0, 0.1]))
    assert_close(jax.tree.map(lambda leaf: leaf[1], both), run(optimizer=SGD))
    assert_close(both.params[0], START)
    with pytest.raises(ValueError, match="drop them under jit and vmap"):
        jax.jit(lambda key: run(key=key, callback=print))(KEY)


def test_a_convolution_trains_alike_though_it_is_stepped_from_python(monkeypatch):
    def loss(w, x, y):
        return jnp.mean((jax.vmap(lambda x: jnp.correlate(x, w)[0])(x) - y) ** 2)

    plain = run()
    assert_close(jax.jit(lambda: run(loss))(), plain)
    monkeypatch.delattr(loop, "_run_up_to")  # the program that would put the convolution in a loop
    assert_close(run(loss), plain)


def test_a_saved_result_carries_on(tmp_path):
    run(epochs=2, batch_size=12, callback=lambda result: ffbjax.save(tmp_path / "run.npz", result))
    half = ffbjax.load(tmp_path / "run.npz")
    rest = run(params=half.params, opt_state=half.opt_state, epochs=2, batch_size=12)
    whole = run(batch_size=12)
    assert_close(
        (rest.params, rest.opt_state, rest.history), (whole.params, whole.opt_state, whole.history[2:])
    )


def climb(w, x, y):
    """Under `CLIMB`, w counts the steps done. The loss is NaN once w passes 7."""
    return jnp.where(w > 7, jnp.nan, 0) - w


CLIMB = {"loss": climb, "params": 0.0, "optimizer": optax.sgd(1.0)}


def test_a_non_finite_loss_stops_the_run_and_names_the_step():
    epochs, message = [], r"the loss is nan at step 9 \(epoch 3"
    with pytest.raises(FloatingPointError, match=message):
        run(**CLIMB, epochs=10**6)
    with pytest.raises(FloatingPointError, match=message):
        run(**CLIMB, callback=lambda result: epochs.append(int(result.epochs)))
    assert epochs == [1, 2]


def test_a_non_finite_loss_is_an_error_under_jit():
    with pytest.raises(jax.errors.JaxRuntimeError, match="the loss is nan at step 9"):
        jax.block_until_ready(jax.jit(lambda: run(**CLIMB).params)())


def test_a_non_finite_last_update_is_caught():
    with pytest.raises(FloatingPointError, match="params are not finite after step 1 "):
        run(lambda w, x, y: jnp.linalg.norm(w), epochs=1, batch_size=12)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": (X, Y[:-1])}, ValueError, r"same length.*data\[0\]': 12, 'data\[1\]': 11"),
        ({"data": (X, {"y": Y, "z": Y[:1]})}, ValueError, r"same length.*\['z'\]"),
        ({"data": (X, Y.tolist())}, ValueError, r"must hold arrays.*data\[1\]\[0\]"),
        ({"data": (X[:0], Y[:0])}, ValueError, "no samples"),
        ({"data": (X, np.full(12, 2**40))}, ValueError, r"data\[1\] holds 1099511627776"),
        ({"data": (X, pd.Series(["a"] * 12))}, TypeError, r"data\[1\] must hold numbers"),
        ({"data": ()}, ValueError, "no samples"),
        ({"params": np.zeros(3, int)}, ValueError, "no float leaves"),
        ({"loss": lambda w, x, y: x @ w}, ValueError, r"scalar, but has shape \(5,\)"),
        ({"loss": lambda w, x, y: (w.sum(), w)}, TypeError, "one real number"),
        ({"optimizer": optax.adam}, TypeError, "an instance such as"),
        ({"opt_state": SGD.init(START)}, ValueError, "another optimizer"),
        ({"callback": True}, TypeError, "callback must be a function"),
        ({"every": 2}, ValueError, "callback=, which is missing"),
        *(
            ({name: value}, ValueError, f"{name} must be (at least 1|an integer)")
            for name, value in itertools.product(["epochs", "batch_size", "every"], [0, 2.0, True])
        ),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        run(**options)


@pytest.mark.parametrize("nested", [False, True])
def test_state_is_carried_from_step_to_step(nested):
    def loss(w, state, key, x, y):
        new = {"seen": state["seen"] + len(x), "total": state["total"] + x.sum(0)}
        return (
            (squared_error(w, x, y), (new, state["seen"]))
            if nested
            else (squared_error(w, x, y), new, state["seen"])
        )

    result = run(loss, state={"seen": 0, "total": START}, noisy=True, has_aux=True, epochs=2)
    assert_close(result.state, {"seen": 24, "total": 2 * X.sum(0)})
    assert result.aux.tolist() == [0, 5, 10, 12, 17, 22]


def test_a_state_that_starts_as_an_integer_may_become_a_float():
    def loss(w, total, x, y):
        return squared_error(w, x, y), total.astype(float) + 0.5

    assert run(loss, state=0).state == run(loss, state=np.int32(0)).state == 6
    with pytest.raises(ValueError, match=r"state of the shapes that it got, \(\), not \(3,\)"):
        run(lambda w, _, x, y: (squared_error(w, x, y), w), state=0.0)


def test_tables_train_as_arrays_do():
    table = pd.DataFrame(X, index=np.arange(12)[::-1]).astype({0: "Float64", 1: float})
    assert_close(run(data=(table, pd.Series(Y, index=table.index))), run())


def test_another_optimiser_of_the_same_shape_cannot_resume(tmp_path):
    run(optimizer=SGD, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="another optimizer"):
        run(optimizer=optax.chain(SGD, optax.scale(2.0)), checkpoint=tmp_path / "run")


def test_a_failure_leaves_the_last_good_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError):
        run(**CLIMB, checkpoint=tmp_path / "run", checkpoint_seconds=0, callback=lambda _: None)
    assert 6 <= ffbjax.load(tmp_path / "run")["state"].params < 9


def test_a_failed_run_of_a_sweep_stays_where_it_failed():
    def until(limit):
        def loss(w, x, y):
            return jnp.where(w > limit, jnp.nan, 0) - w, w

        return run(**CLIMB | {"loss": loss}, has_aux=True, throw=False)

    both = jax.vmap(until)(jnp.array([3.0, 99.0]))  # the first fails at step 5, in its second epoch
    assert both.epochs.tolist() == [2, 4] and both.params.tolist() == [6, 12]
    np.testing.assert_array_equal(both.history[0], [0, -1, -2, -3] + [np.nan] * 8)
    np.testing.assert_array_equal(jax.jit(until)(3.0).history, both.history[0])
    assert both.aux.tolist() == [[*range(6)] + [0] * 6, [*range(12)]]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_steps_too_small_for_a_narrow_weight_add_up(dtype, tmp_path):
    def climb_to_ten(epochs, **options):
        start = jnp.zeros((), dtype)
        return run(lambda w, x, y: (w - 10) ** 2, start, epochs=epochs, batch_size=12, **options)

    result = climb_to_ten(4000)
    assert result.params.dtype == dtype and abs(result.params - 10) < 0.07
    climb_to_ten(700, checkpoint=tmp_path / "run")
    assert_identical(climb_to_ten(4000, checkpoint=tmp_path / "run"), result)


def test_seconds_end_a_run_that_a_checkpoint_carries_on(tmp_path):
    stopped = run(epochs=None, seconds=0, checkpoint=tmp_path / "run")
    assert (stopped.status, stopped.epochs, len(stopped.history)) == (Status.SECONDS, 0, 1)
    assert stopped.loss == pytest.approx(stopped.history[0])
    assert_identical(run(seconds=3600, checkpoint=tmp_path / "run"), run())
    longer = run(epochs=None, seconds=0.2)
    assert longer.status == Status.SECONDS and longer.epochs > 10
    with pytest.raises(ValueError, match="drop them under jit and vmap"):
        jax.jit(lambda: run(seconds=1))()
