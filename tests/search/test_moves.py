"""`Mirrored`'s moves, and the transform that sums them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffbjax.search import moves

pytestmark = pytest.mark.optimised


def drawn(seed, size, pairs, mirrored, generation=0):
    words = jax.random.bits(jax.random.key(seed), (2,), jnp.uint32)
    columns = moves.choose(words, jnp.int32(generation), size, pairs, jnp.bool(mirrored))
    return columns, moves.of_children(columns, jnp.arange(2 * pairs), pairs, jnp.float32)


@jax.jit(static_argnums=1)
def estimated(seed, size, mirrored, weights):
    columns, children = drawn(seed, size, len(weights) // 2, mirrored, seed)
    return children, moves.estimate(columns, weights)


@pytest.mark.parametrize(("size", "pairs"), [(1, 1), (3, 11), (50, 8), (7, 2049)])
@settings(max_examples=10)
@given(seed=st.integers(0, 99), mirrored=st.booleans())
def test_one_transform_is_the_sum_over_the_children(size, pairs, seed, mirrored):
    weights = np.random.default_rng(seed).normal(size=2 * pairs)
    children, (direction, curvature) = estimated(seed, size, mirrored, np.float32(weights))
    children, sums = np.float64(children), weights[::2] + weights[1::2]
    np.testing.assert_allclose(direction, weights @ children / np.linalg.norm(weights), atol=2e-4)
    short = np.where(np.abs(children[::2]) == 1, 1, -1)
    np.testing.assert_allclose(curvature, sums @ short / np.linalg.norm(sums), atol=2e-4)


@pytest.mark.parametrize(("mirrored", "lengths"), [(True, [-4, -1, 1, 4]), (False, [-1, 1])])
def test_moves_are_even_and_unbiased(mirrored, lengths):
    children = np.asarray(jax.jit(jax.vmap(lambda seed: drawn(seed, 32, 16, mirrored)[1]))(np.arange(2000)))
    values, counts = np.unique(children, return_counts=True)
    assert values.tolist() == lengths
    np.testing.assert_allclose(counts / children.size, 1 / len(lengths), atol=0.005)
    assert (children[:, ::2] == -children[:, 1::2]).mean() == pytest.approx(1 if mirrored else 0.5, abs=0.01)
    for child in (0, 13):  # 5 standard errors
        assert np.abs(np.corrcoef(children[:, child].T) - np.eye(32)).max() < 0.11


@pytest.mark.parametrize(("mirrored", "cycle"), [(True, 16), (False, 8)])
@pytest.mark.parametrize("size", [65, 128])
def test_a_cycle_of_generations_measures_every_direction_once(size, mirrored, cycle):
    children = jax.jit(jax.vmap(lambda time: drawn(5, size, 8, mirrored, time)[1]))(np.arange(2 * cycle))
    first, second = np.sign(np.asarray(children)).reshape(2, -1, size)
    for signs in (first, second):
        np.testing.assert_array_equal(signs.T @ signs, len(signs) * np.eye(size))
    assert np.abs(first @ second.T).max() < 0.7 * size


def test_the_largest_populations_have_rows_of_their_own():
    children = np.asarray(jax.jit(lambda: drawn(0, 300, 20_000, True)[1])())
    assert len(np.unique(children, axis=0)) == len(children)
