import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffbjax
from ffbjax import search
from tests.search.problems import GOAL, KEY, START, spike
from tests.trees import assert_close, assert_identical

NAN, INF = np.nan, np.inf


def run(strategy, state, generations):
    for _ in range(generations):
        children, state = strategy.ask(state)
        state = strategy.tell(state, children, np.abs(np.asarray(children) - GOAL).max(1))
    return state


def test_a_loss_outside_jax_gives_what_minimize_gives(strategy):
    state = run(strategy, strategy.init(KEY, START, spike(START, GOAL)), 100)
    result = search.minimize(spike, START, key=KEY, generations=100, args=(GOAL,), strategy=strategy)
    assert_close((state.params, state.loss), (result.params, result.loss), atol=1e-3)


def test_saving_halfway_changes_nothing(strategy, tmp_path):
    first = strategy.init(KEY, START, 9.0)
    ffbjax.save(tmp_path / "half", run(strategy, first, 50))
    assert_identical(run(strategy, ffbjax.load(tmp_path / "half", like=first), 50), run(strategy, first, 100))


def test_the_search_has_no_planned_length(strategy):
    state = run(strategy, strategy.init(KEY, START, 9.0), 20)
    assert run(strategy, state, 100).loss < 0.8 * state.loss


@pytest.mark.parametrize(
    ("losses", "best"),
    [([NAN, 3, 1, 5], 2), ([NAN] * 4, None), ([INF, INF, 3, 2], None), ([-INF, 1.5, 3e38, -3e38], 3)],
)
def test_failed_children_never_win(strategy, losses, best):
    children, state = strategy.ask(strategy.init(KEY, START, 2))
    state = strategy.tell(state, children, losses + [NAN] * (strategy.population - 4))
    assert state.loss == (2 if best is None else np.float32(losses[best]))
    np.testing.assert_array_equal(state.params, START if best is None else children[best])
    chex.assert_tree_all_finite((state.params, state.centre, strategy.ask(state)[0]))


@pytest.mark.parametrize("kind", [search.HillClimb, search.Mirrored])
@given(st.lists(st.lists(st.floats(width=32), min_size=6, max_size=6), min_size=1, max_size=8))
def test_any_losses_leave_the_lowest_and_children_in_bounds(kind, generations):
    strategy = kind(population=6, bounds=(-0.75, 1))
    state = strategy.init(KEY, START, NAN)
    for losses in generations:
        children, state = strategy.ask(state)
        assert children.min() >= -0.75 and children.max() <= 1
        state = strategy.tell(state, children, np.float32(losses))
    lowest = min((loss for loss in np.ravel(generations) if np.isfinite(loss)), default=INF)
    assert float(state.loss) == pytest.approx(lowest, rel=0, abs=2e-38)  # XLA flushes subnormals


def test_children_may_come_back_in_any_order(strategy):
    shuffled = ordered = strategy.init(KEY, START, 9.0)
    for seed in range(20):
        children, order = (
            strategy.ask(ordered)[0],
            np.random.default_rng(seed).permutation(strategy.population),
        )
        losses = np.abs(np.asarray(children) - GOAL).max(1)
        ordered = strategy.tell(ordered, children, losses)
        shuffled = strategy.tell(shuffled, np.asarray(children)[order], losses[order])
        assert_identical(shuffled, ordered._replace(losses=losses[order]))


def test_other_children_are_refused():
    strategy = search.Mirrored(population=22)
    children, state = strategy.ask(strategy.init(KEY, START, 9.0))
    losses, tell = np.arange(22, dtype=np.float32), jax.jit(strategy.tell)
    later, _ = strategy.ask(strategy.tell(state, children, losses))
    for others in (later, children.round(1), children.at[0].set(children[1])):
        with pytest.raises(ValueError, match="those that ask gave for this state"):
            strategy.tell(state, others, losses)
        assert np.isnan(tell(state, others, losses).params).all()
    assert_identical(tell(state, children[::-1], losses[::-1]).params, children[0])


def test_parent_loss_unseats_a_lucky_score(strategy):
    children, state = strategy.ask(strategy.init(KEY, START, -100.0))
    losses = np.arange(strategy.population) + 1.0
    assert strategy.tell(state, children, losses).loss == -100
    assert_identical(strategy.tell(state, children, losses, parent_loss=5.0).params, children[0])
    assert strategy.tell(state, children, losses, parent_loss=0.5).loss == 0.5


def test_children_pass_through_vmap_and_the_state_through_jit(strategy):
    params = {"w": jnp.ones((2, 3), jnp.bfloat16), "index": jnp.array([1, 0]), "steps": 3, "key": KEY}

    def generation(strategy, state):
        children, state = strategy.ask(state)
        losses = jax.vmap(lambda child: child["w"][child["index"][0]].sum())(children)
        return strategy.tell(state, children, losses)

    first = strategy.init(KEY, params, 3.0)
    eager, compiled = generation(strategy, first), jax.jit(generation, static_argnums=0)(strategy, first)
    assert eager.params["steps"] == 3 and eager.params["index"] is params["index"]
    assert eager.loss == compiled.loss == float(eager.params["w"][1].sum()) < 3


def test_a_models_dropout_rate_is_a_setting_and_a_bare_float_is_a_weight(strategy):
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 1, key=KEY), eqx.nn.Dropout(0.25)])
    start = {"model": model, "offset": 3.0}

    def loss(params):
        return jnp.sum(params["model"](jnp.ones(2), key=KEY) ** 2) + params["offset"] ** 2

    children, state = strategy.ask(strategy.init(KEY, start, INF))
    told = strategy.tell(state, children, eqx.filter_vmap(loss)(children))
    found = search.minimize(loss, start, key=KEY, generations=20, strategy=strategy).params
    assert [params["model"][1].p for params in (children, told.params, found)] == [0.25] * 3
    assert abs(found["offset"]) < 1


def test_equinox_children_keep_their_functions(strategy):
    def loss(params):
        return params["model"](jnp.ones(2)) + params["offset"]

    start = {"model": eqx.nn.MLP(2, "scalar", 1, 0, final_activation=jnp.tanh, key=KEY), "offset": 3.0}
    children, state = strategy.ask(strategy.init(KEY, start, INF))
    state = strategy.tell(state, children, eqx.filter_vmap(loss)(children))
    assert loss(state.params) == pytest.approx(float(state.loss), abs=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_rounding_does_not_carry_a_child_out_of_bounds(dtype):
    strategy = search.Mirrored(population=8, bounds=(-0.3, 0.3))
    children, _ = strategy.ask(strategy.init(KEY, jnp.array([0.298, -0.298], dtype), 1.0))
    assert 0.298 < np.abs(np.float64(children)).max() <= 0.3


@pytest.mark.parametrize(("offset", "factor"), [(1e9, 1), (0, 1e-60), (0, 1e300)])
def test_float64_losses_are_ranked_before_they_are_rounded(strategy, offset, factor):
    state = strategy.init(KEY, START, offset + factor * 9.0)
    for _ in range(100):
        children, state = strategy.ask(state)
        state = strategy.tell(state, children, offset + factor * np.abs(np.float64(children) - GOAL).max(1))
    assert spike(state.params, GOAL) < 0.2


@pytest.mark.parametrize("held", [np.array, list, pd.Series])
def test_integer_losses_do_not_wrap(held):
    strategy = search.HillClimb(population=2)
    children, state = strategy.ask(strategy.init(KEY, START, 4_000_000_000))
    state = strategy.tell(state, children, held([3_000_000_000, 5]))
    assert_identical((state.params, state.loss), (children[1], np.float32(5)))


def test_wrong_shapes_are_refused(strategy):
    children, state = strategy.ask(strategy.init(KEY, START, 1.0))
    losses = np.ones(strategy.population)
    with pytest.raises(ValueError, match="one a child"):
        strategy.tell(state, children, losses[1:])
    with pytest.raises(ValueError, match="those that ask gave"):
        strategy.tell(state, children[0], losses)
    with pytest.raises(ValueError, match="parent_loss must be a scalar"):
        strategy.tell(state, children, losses, parent_loss=losses)
    with pytest.raises(ValueError, match="must be a scalar"):
        strategy.init(KEY, START, losses)


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        (search.HillClimb, "population", 0),
        (search.HillClimb, "mutations", 2.5),
        (search.HillClimb, "precision", -1),
        (search.Mirrored, "population", 1),
        (search.Mirrored, "rate", 0),
        (search.Mirrored, "sigma", NAN),
        (search.Mirrored, "bounds", (1, -1)),
        (search.Mirrored, "bounds", (0, NAN)),
        (search.Mirrored, "bounds", 1),
        (search.Mirrored, "bounds", (0, 1, 2)),
    ],
)
def test_bad_options_are_named(kind, option, value):
    with pytest.raises(ValueError, match=f"{option} must"):
        kind(**{option: value})
