"""What a generation's losses are found to say, where that is known."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from ffbjax.search import evidence
from tests.search import oracles

pytestmark = pytest.mark.optimised
_read = jax.jit(evidence.read, static_argnums=1)


def read(mutants, centre, *, survey=False, greed=0.0, best=0.0, expected=0.0):
    losses = np.float32([*mutants, centre, centre])
    return _read(losses, len(mutants) // 2, np.float32(best), np.float32(expected), survey, np.float32(greed))


def surveyed(loss):
    """About a random centre in 50 dimensions."""
    rng = np.random.default_rng(0)
    centre, moves = rng.normal(size=50), rng.normal(0, 0.3, (200, 1, 50)) * [[1], [-1]]
    moves[0] *= evidence.PROBE
    return read([loss(centre + move) for move in moves.reshape(-1, 50)], loss(centre), survey=True)[0]


@pytest.mark.parametrize("count", [2, 22, evidence.MOST_COMPARED["cpu"] + 2])
@settings(max_examples=10)
@given(seed=st.integers(0, 99), levels=st.sampled_from([1, 3, 1000]))
def test_without_greed_the_weights_are_normal_scores(count, seed, levels):
    losses = np.random.default_rng(seed).integers(levels, size=count)
    weights = read(losses, 1)[1]
    weights /= np.linalg.norm(weights) or 1
    np.testing.assert_allclose(weights, oracles.normal_scores(losses), atol=2e-4)


@pytest.mark.parametrize("count", [1, 64, 300])
@settings(max_examples=10)
@given(seed=st.integers(0, 99))
def test_both_ways_of_ranking_treat_ties_and_failures_alike(count, seed):
    losses = np.random.default_rng(seed).choice(np.float32([-3e38, -0.0, 0, 1, 2, np.inf]), count)
    for way in (evidence._compared, evidence._bisected):
        np.testing.assert_array_equal(jax.jit(way)(losses), 2 * stats.rankdata(losses) - count - 1)


@pytest.mark.parametrize("height", [-1, 0, 0.8, 6, 15])
def test_the_height_is_in_standard_deviations(height):
    mutants = 3 * (np.random.default_rng(0).normal(size=4000) + height)
    assert read(mutants, 0)[0].height == pytest.approx(height, rel=0.05, abs=0.06)


@pytest.mark.parametrize("ratio", [0, 0.3, 2])
def test_the_bend_is_the_even_part_over_the_odd(ratio):
    odd, even = np.random.default_rng(0).normal(size=(2, 2000, 1))
    mutants = (odd * [1, -1] + ratio * even + 7).ravel()
    assert read(mutants, 0)[0].bend == pytest.approx(ratio, rel=0.08, abs=1e-5)


@pytest.mark.parametrize(
    ("loss", "rough"),
    [
        (lambda x: x @ x, False),
        (lambda x: np.abs(x).sum(), False),
        (lambda x: np.sum(x > 0), True),
        (lambda x: x @ x + 10 * np.sin(1e4 * x.sum()), True),
    ],
    ids=["bowl", "kinks", "count", "noise"],
)
def test_the_probe_tells_a_rough_loss_from_a_smooth_one(loss, rough):
    assert surveyed(loss).rough == rough


@settings(max_examples=50)
@given(st.lists(st.sampled_from([0, 1e-37, 1, -3e38, 3e38, np.inf]), min_size=23, max_size=23), st.booleans())
def test_extreme_losses_give_finite_evidence(losses, survey):
    found = read(losses[:-1], losses[-1], survey=survey, greed=0.3)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
