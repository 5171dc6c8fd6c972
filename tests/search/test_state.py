"""`minimize(state=)`, and what a search shows of itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ffbjax import search
from tests.search.problems import GOAL, KEY, START, spike
from tests.trees import assert_close, assert_identical

CLIMB = search.HillClimb(population=7, mutations=2, precision=3)
FIRST = {"calls": 0, "sum": np.zeros(5), "fixed": 0.1, "least": np.inf}


def gathering(x, state):
    new = state | {
        "calls": state["calls"] + 1,
        "sum": state["sum"] + x,
        "least": jnp.minimum(state["least"], x[0]),
    }
    return spike(x, GOAL + state["sum"] / 64), new


def solve(loss=gathering, **options):
    return search.minimize(
        loss, START, key=KEY, **{"generations": 6, "strategy": CLIMB, "state": FIRST} | options
    )


def by_hand(generations):
    """`ask` and `tell`, with the mean taken in NumPy."""
    carried = jax.tree.map(jnp.asarray, FIRST)
    state = CLIMB.init(KEY, START, gathering(START, carried)[0])
    for _ in range(generations):
        children, state = CLIMB.ask(state)
        losses, states = jax.vmap(gathering, (0, None))(children, carried)
        state = CLIMB.tell(state, children, losses, parent_loss=gathering(state.params, carried)[0])
        carried = jax.tree.map(lambda x: np.mean(np.asarray(x), 0).astype(x.dtype), states)
    return state.params, gathering(state.params, carried)[0], carried


@pytest.mark.parametrize(("chunk", "devices"), [(None, None), (3, None), (1, 4)])
def test_the_next_state_is_the_mean_of_the_childrens(mesh_of, chunk, devices):
    result = solve(chunk=chunk, mesh=devices and mesh_of(devices))
    assert_close((result.params, result.loss, result.state), by_hand(6))
    assert result.state["calls"].dtype == jnp.int32 and result.state["fixed"] == np.float32(0.1)
    assert result.evaluations == 1 + 6 * 8


def test_the_state_is_the_same_under_jit_and_after_resuming(tmp_path):
    solve(generations=2, checkpoint=tmp_path / "run")
    assert_identical(solve(checkpoint=tmp_path / "run"), solve())
    assert_close(jax.jit(solve)(), solve())
    with pytest.raises(ValueError, match="state="):
        solve(state=FIRST | {"fixed": 0.2}, checkpoint=tmp_path / "run")


def test_with_every_option_the_loss_is_called_as_in_fit():
    def loss(x, count, key, goal):
        return spike(x, goal) + 0 * jax.random.uniform(key), count.astype(float) + 0.5, count

    result = solve(loss, state=0, args=(GOAL,), noisy=True, has_aux=True)
    assert result.state == 3 and result.aux.tolist() == [0.5, 1, 1.5, 2, 2.5, 3]


def test_children_that_fail_do_not_spoil_the_state():
    def loss(x, state):
        moved = x[0] != START[0]
        return jnp.where(moved & (x[0] < 0.5), jnp.nan, 0), jnp.where(
            moved, jnp.where(x[0] < 0.5, 9, jnp.nan), state + 1
        )

    assert solve(loss, state=0.0).state == 6
    assert (
        solve(lambda x, state: (jnp.where((x == START).all(), 0, jnp.inf), state + 1), state=0.0).state == 0
    )


@pytest.mark.parametrize(
    ("state", "loss", "message"),
    [
        (0.0, lambda x, state: x[0], r"must return \(loss, new_state\)"),
        (0.0, lambda x, state: (x[0], x), r"state of the shapes that it got, \(\), not \(5,\)"),
        (KEY, lambda x, state: (x[0], state), "keys have no mean.*noisy=True"),
    ],
)
def test_bad_states_are_named(state, loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solve(loss, state=state)


def test_a_callback_and_tell_see_the_same_centre_sigma_step_and_losses():
    def loss(params):
        return spike(params["x"], GOAL)

    strategy, start, seen = search.Mirrored(population=22, sigma=0.05), {"x": START, "name": "a"}, []
    search.minimize(loss, start, key=KEY, generations=3, strategy=strategy, callback=seen.append, every=1)
    state = strategy.init(KEY, start, loss(start))
    for result in seen:
        (children, _), before = strategy.ask(state), state.info
        losses = np.abs(np.asarray(children["x"]) - GOAL).max(1)
        state = strategy.tell(state, children, losses)
        info = state.info
        assert info.centre["name"] == result.info.centre["name"] == "a"
        assert_close((info.centre["x"], *info[1:]), (result.info.centre["x"], *result.info[1:]))
        assert_identical(info.losses, losses)
        assert_close(info.step, np.sqrt(np.mean((info.centre["x"] - before.centre["x"]) ** 2)))
        mutations = np.asarray(children["x"][:18]) - np.asarray(before.centre["x"])
        assert 0.4 < np.sqrt(np.mean(mutations**2)) / before.sigma < 1.6  # few parameters: a sweep round σ
    assert len(seen) == 3 and info.step > 0
