"""Starts, bounds and optima of any scale, with the sizes left to the defaults."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits

import ffbjax
from ffbjax import search
from tests.search.problems import KEY

pytestmark = pytest.mark.optimised
KINDS = {search.Mirrored: 500, search.HillClimb: 1500}  # and their generations


def bowl(leaves, goal, unit, used):
    return jnp.sum(used * ((jnp.concatenate(leaves) - goal) / unit) ** 2)


def solve(kind, start, goal, unit=1.0, used=1.0, *, population=16, bounds=None, cut=5, generations=None):
    """One compiled program serves every problem of a shape."""
    start = np.asarray(start, np.float32)
    result = search.minimize(
        bowl,
        [start[:cut], start[cut:]],
        key=KEY,
        generations=generations or KINDS[kind],
        args=tuple(np.broadcast_to(x, start.shape).astype(np.float32) for x in (goal, unit, used)),
        strategy=kind(population=population, bounds=bounds),
    )
    return np.concatenate(result.params)


@pytest.mark.parametrize("kind", KINDS)
def test_loose_bounds_only_constrain(kind):
    free, *bounded = (
        np.sum((solve(kind, np.zeros(100), 1, population=32, bounds=bounds) - 1) ** 2)
        for bounds in (None, *((-end, end) for end in (1e6, 1e20, sys.float_info.max)))
    )
    assert free < 0.1
    np.testing.assert_array_less(bounded, 3 * free + 1e-9)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "start",
    [(1e-8, 1), (1e-20, 1), (1e-3, 1e-3), (1e-12, 1e-12), (1e4, 1e4), (1e4, 1e-4), (0, 1e-3)],
    ids=str,
)
def test_leaves_reach_an_optimum_of_another_scale(kind, start):
    np.testing.assert_allclose(solve(kind, np.repeat(start, 5), 3), 3, atol=0.02)


def test_leaves_of_far_apart_scales_are_solved_whatever_the_key():
    def run(key):
        options = {"generations": 500, "args": (3.0, 1.0, 1.0), "strategy": search.Mirrored(population=16)}
        return search.minimize(bowl, [jnp.full(5, 1e4), jnp.full(5, 1e-4)], key=key, **options).loss

    assert np.sum(jax.jit(jax.vmap(run))(jax.random.split(KEY, 50)) < 4e-4) >= 49


@pytest.mark.parametrize("kind", KINDS)
def test_a_few_entries_near_zero_are_not_frozen(kind):
    np.testing.assert_allclose(solve(kind, np.tile([1, -2, 1e-12, 0.5, 0], 2), 3), 3, atol=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_entries_of_one_leaf_may_differ_in_scale(kind):
    start = np.tile([1e-4, 1e-2, 1, 1e2, 1e4], 2)
    np.testing.assert_allclose(solve(kind, start, 3 * start, start), 3 * start, rtol=0.02)


def test_one_vector_of_three_scales_is_as_quick_as_three_leaves():
    start = np.array([1e-4, 1, 1e4])
    found = solve(search.Mirrored, start, [3, 2, 5] * start, start, cut=3, generations=120)
    np.testing.assert_allclose(found, [3, 2, 5] * start, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_parameters_that_the_loss_ignores_neither_hinder_nor_explode(kind):
    found = solve(kind, np.repeat([1, 0.1], 5), 3, used=np.arange(10) < 2)
    np.testing.assert_allclose(found[:2], 3, atol=1e-3)
    assert np.abs(found).max() < 1e3


@pytest.mark.parametrize("kind", KINDS)
def test_an_optimum_partly_on_the_bounds(kind):
    goal = np.tile([0.3, 2, -1.2, 0.9, 0.6], 2)
    np.testing.assert_allclose(
        solve(kind, np.full(10, 0.5), goal, bounds=(-1, 1)), goal.clip(-1, 1), atol=0.02
    )


@pytest.mark.parametrize("population", [2, 5, 4096])
def test_one_parameter(population):
    found = solve(
        search.Mirrored, [1e-3], 3, population=population, cut=1, generations=60 + 2000 // population
    )
    np.testing.assert_allclose(found, 3, atol=0.01)


def test_a_lone_pair_closes_in_whatever_the_key():
    def run(key):
        options = {"args": (3.0, 1.0, 1.0), "strategy": search.Mirrored(population=2)}
        return search.minimize(bowl, [jnp.full(1, 1e-3)], key=key, **options).loss

    assert jax.jit(jax.vmap(run))(jax.random.split(KEY, 100)).max() < 1e-4


def test_under_minibatch_noise_longer_is_better_and_a_trained_net_is_not_spoilt():
    images, labels = load_digits(return_X_y=True)
    images = jnp.asarray((images - images.mean(0)) / images.std(), jnp.float32)
    net, labels = ffbjax.FFBNet(in_dim=64, out_dim=10, depth=3, width=64), jnp.asarray(labels)

    def cost(params, x, y):
        return -jnp.take_along_axis(jax.nn.log_softmax(net.apply(params, x)), y[:, None], 1).mean()

    def loss(params, key):
        rows = jax.random.randint(key, (16,), 0, len(images))
        return cost(params, images[rows], labels[rows])

    def evolved(start, generations):
        options = {"strategy": search.Mirrored(population=32), "noisy": True, "seconds": 600}
        found = search.minimize(loss, start, key=KEY, generations=generations, **options).params
        return cost(found, images, labels)

    start = net.init(KEY)
    assert evolved(start, 2000) < 0.75 * evolved(start, 300) < 1
    trained = ffbjax.fit(cost, start, (images, labels), key=KEY, epochs=20, batch_size=32).params
    assert evolved(trained, 300) < 1.15 * cost(trained, images, labels) < 0.3
