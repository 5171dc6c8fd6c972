"""`episodes` against episodes played one step at a time, and the tasks that the docs promise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ffbjax
from ffbjax import search
from tests.trees import assert_close, assert_identical

pytestmark = pytest.mark.optimised
KEY = jax.random.key(3)
OFFSET = np.float32([1000, 0])


class Walker(NamedTuple):
    """A state in Brax's form."""

    obs: dict
    reward: jax.Array
    done: jax.Array


class Walk:
    """It ends once its place passes 3, and gives NaN from then on. One of its observations is constant."""

    episode_length = 6

    def reset(self, key):
        return self._at(jnp.float32(0.5), jnp.float32(0))

    def step(self, state, action):
        return self._at(jnp.where(state.done > 0, jnp.nan, state.obs["place"] + action), action**2)

    def _at(self, place, reward):
        obs = {"place": place, "far": OFFSET + place * np.float32([1, 0]), "flag": place > 1}
        return Walker(obs, reward + 0 * place, (place > 3).astype(jnp.float32))


def played(stride, steps):
    """The places that are seen, and the return."""
    places = 0.5 + stride * np.arange(steps)
    places = places[places <= 3]
    return places, stride**2 * len(places)


WALK, FIRST = search.episodes(lambda stride, _: stride, Walk(), count=2)


@settings(max_examples=10)
@given(strides=st.lists(st.sampled_from([-1.0, 0.25, 1.0, 4.0]), min_size=1, max_size=3))
def test_returns_and_moments_stop_at_an_episodes_end(strides):
    loss, moments, seen = jax.jit(WALK), FIRST, []
    for stride in strides:
        cost, moments = loss(np.float32(stride), moments, KEY)
        places, total = played(stride, 6)
        seen += 2 * [*places]
        assert cost == -total
    assert moments.count == len(seen)
    assert_close(moments.mean["far"], OFFSET + np.mean(seen) * np.array([1, 0]), rtol=1e-6)
    assert_close(moments.variance["far"], np.array([np.var(seen), 0]), atol=1e-3)
    assert_close(moments.mean["flag"], np.mean(np.array(seen) > 1))


def test_the_policy_sees_standard_scores_and_a_batch_can_be_normalised():
    moments = search.Moments(1.0, jnp.float32([1, 7, 0]), jnp.float32([4, 0, 1e-4]))
    assert_close(moments.normalize(np.array([[5, 7, 1], [0, 7, -1]])), np.float32([[2, 0, 5], [-0.5, 0, -5]]))
    loss, first = search.episodes(lambda _, seen: seen["place"], Walk(), steps=1)
    first = first._replace(mean=first.mean | {"place": -2.5}, variance=first.variance | {"place": 4.0})
    assert_close(loss(None, jax.tree.map(jnp.asarray, first), KEY)[0], -(1.5**2))


def test_a_recurrent_policy_carries_its_state_through_each_episode():
    def policy(stride, steps, _):
        return steps + 1, stride * steps

    loss, state = search.episodes(policy, Walk(), steps=4, carry=0.0, normalize=False)
    assert state is None and loss(-1.0, KEY) == -(0 + 1 + 4 + 9)


@pytest.fixture
def gymnax():
    return pytest.importorskip("gymnax", reason="gymnax has no release for Python 3.15")


@pytest.mark.parametrize("given_settings", [False, True])
def test_gymnax_episodes_end_though_it_starts_new_ones(gymnax, given_settings):
    """Always pushed one way, the pole falls after 8 to 11 steps."""
    env, settings = gymnax.make("CartPole-v1")
    env = (env, settings.replace(max_steps_in_episode=5)) if given_settings else env
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        loss, moments = search.episodes(lambda *_: 1, env, count=16, steps=50)
        cost, moments = loss(None, moments, KEY)
    assert moments.count == -16 * cost
    assert cost == -5 if given_settings else -11 < cost < -8 and cost % 1


def test_a_trained_policy_is_saved_and_runs_alone(gymnax, tmp_path):
    net, (env, settings) = ffbjax.FFBNet(in_dim=4, out_dim=2, depth=2, width=8), gymnax.make("CartPole-v1")

    def policy(params, seen):
        return net.apply(params, seen).argmax()

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        loss, moments = search.episodes(policy, env, steps=100)
        options = {"generations": 40, "noisy": True, "strategy": search.Mirrored(population=32)}
        result = search.minimize(loss, net.init(KEY), key=KEY, state=moments, **options)
        ffbjax.save(tmp_path / "policy", (result.params, result.state))
        params, moments = ffbjax.load(tmp_path / "policy")
        assert_identical(moments, result.state)

        act, (seen, state) = jax.jit(lambda seen: policy(params, moments.normalize(seen))), env.reset(KEY)
        for _ in range(80):
            seen, state, _, fallen, *_ = env.step(KEY, state, act(seen), settings)
            assert not fallen


class Batched(Walk):
    def step(self, state, action):
        return state._replace(reward=jnp.zeros(8))


class Endless(Walk):
    episode_length = None


class Gymnasium(Walk):
    np_random = None


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulum-v1", {}, "must be a JAX environment"),
        (Gymnasium(), {}, "use ask and tell"),
        (Endless(), {}, "pass steps="),
        (Walk(), {"count": 0}, "count must be at least 1"),
        (Walk(), {"steps": 2.5}, "steps must be an integer"),
        (Batched(), {}, "not batched"),
    ],
)
def test_bad_input_is_named(env, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loss, moments = search.episodes(lambda stride, _: stride, env, **options)
        loss(1.0, moments, KEY)
