import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ffbjax import search
from tests.search import oracles

changes_of = jax.jit(search.HillClimb.changes)


def flattened(state):
    ones = jnp.ones_like(state.centre)
    counts = state.generation, state.seed
    return search.FlatState(
        state.centre, state.scale, state.memory, -ones, ones, state.centre, state.loss, *counts
    )


@given(seed=st.integers(0, 2**31 - 1), parent=st.lists(st.floats(-1, 1), min_size=4, max_size=4))
def test_repeated_places_change_in_order(seed, parent):
    strategy = search.HillClimb(population=8, precision=3, bounds=(-1, 1))
    state = strategy.init(jax.random.key(seed), jnp.array(parent), 1.0)
    places, changes = map(np.asarray, changes_of(strategy, flattened(state), jnp.arange(8)))
    expected = [oracles.mutate(parent, *change, -1, 1) for change in zip(places, changes, strict=True)]
    np.testing.assert_allclose(strategy.ask(state)[0], expected, atol=2e-6)


def test_changes_are_log_uniform_in_size_and_even_in_place_and_sign():
    strategy = search.HillClimb(population=4000, mutations=1, bounds=(-1, 1))
    children, _ = strategy.ask(strategy.init(jax.random.key(0), jnp.zeros(5), 1.0))
    children = np.asarray(children, np.float64)
    changes = children[children != 0]
    assert np.count_nonzero(children, axis=1).max() == 1
    # Changes above half the bounds' width leave them, and are dropped.
    assert stats.kstest(-np.log(np.abs(changes) / 2), "uniform", (np.log(2), 25 - np.log(2))).pvalue > 0.01
    assert stats.chisquare(np.count_nonzero(children, axis=0)).pvalue > 0.01
    assert stats.binomtest(np.sum(changes > 0), changes.size).pvalue > 0.01


def test_climbs_as_fast_as_the_original():
    def loss(weights):
        return ((weights - 0.5) ** 2).sum()

    def climb(key):
        strategy = search.HillClimb(bounds=(-1, 1))
        return search.minimize(loss, jnp.zeros(40), key=key, generations=150, strategy=strategy).loss

    ours = jax.vmap(climb)(jax.random.split(jax.random.key(0), 40))
    original = [
        oracles.hill_climb(loss, np.zeros(40), np.random.default_rng(seed), 150) for seed in range(40)
    ]
    assert stats.ks_2samp(ours, original).pvalue > 0.01


@pytest.mark.parametrize(("losses", "moves"), [([3.0, 2.0], False), ([3.0, 1.0], True)])
def test_only_a_strictly_better_child_becomes_the_parent(losses, moves):
    strategy = search.HillClimb(population=2)
    children, state = strategy.ask(strategy.init(jax.random.key(0), jnp.ones(3), 2.0))
    state = strategy.tell(state, children, losses)
    assert state.centre.tolist() == state.params.tolist() == (children[1].tolist() if moves else [1, 1, 1])


def test_tight_bounds_give_the_original_sizes_wherever_the_parent_is():
    """Neither tiny weights nor a long plateau may change the classic net's rule."""
    strategy, start = search.HillClimb(population=64, bounds=(-1, 1)), jnp.array([1e-9, -0.9, 0.5, 0.0])
    state = strategy.init(jax.random.key(0), start, 1.0)
    flat = flattened(state)._replace(memory=jnp.int32(100))
    _, how = np.asarray(flat.bits(jnp.arange(64), 25))
    expected = 2 * np.exp(-25 * ((how >> 8) / 2**24)) * np.where(how % 2, -1, 1)
    np.testing.assert_allclose(strategy.changes(flat, jnp.arange(64))[1], expected, rtol=1e-5)
