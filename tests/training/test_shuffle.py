"""An epoch's order is a random permutation, and a step pays only for its own batch."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats

import ffbjax
from ffbjax.run import loop, tracing
from ffbjax.training.shuffle import shuffled

SEED = np.uint32([1, 2])


def orders(samples, epochs, seed=SEED, positions=None):
    positions = np.arange(samples, dtype=np.int32) if positions is None else positions
    each = jax.jit(jax.vmap(shuffled, (None, 0, None, None)), static_argnums=3)
    return np.asarray(each(seed, np.arange(epochs, dtype=np.int32), positions, samples))


@settings(max_examples=5)
@given(samples=st.integers(1, 5000), seed=st.integers(0, 2**32 - 1))
@example(samples=1, seed=0)
def test_every_order_is_a_permutation(samples, seed):
    found = orders(samples, 3, np.uint32([seed, seed]))
    np.testing.assert_array_equal(np.sort(found), [np.arange(samples)] * 3)


def test_the_most_samples_do_not_overflow():
    most = 2**31 - 1
    found = orders(most, 1, positions=np.r_[0:500, most - 500 : most].astype(np.int32))[0]
    assert len(set(found)) == 1000 and stats.kstest(found / most, "uniform").pvalue > 1e-3


@pytest.mark.parametrize(("samples", "count"), [(2, 2), (5, 120)])
def test_all_orders_of_a_few_samples_are_equally_likely(samples, count):
    counts = collections.Counter(map(tuple, orders(samples, 24_000).tolist()))
    assert len(counts) == count and stats.chisquare([*counts.values()]).pvalue > 1e-3


def test_neighbours_are_unrelated():
    first, second = orders(100_000, 2)
    for a, b in [(first[1:], first[:-1]), (first, second), (first, np.arange(100_000))]:
        assert stats.chi2_contingency(np.histogram2d(a, b, 20)[0]).pvalue > 1e-3


def test_a_stretch_makes_nothing_as_long_as_the_data(monkeypatch):
    def spy(plan, start, count, capacity):
        arrays, static = tracing._split((plan, start, count, capacity))
        program = jax.jit(lambda arrays: stretch(*static.join(arrays))).lower(arrays).compile()
        scratch.append(program.memory_analysis().temp_size_in_bytes)
        return stretch(plan, start, count, capacity)

    scratch, stretch, rows = [], loop._run_up_to, np.zeros((300_000, 1), np.float32)
    monkeypatch.setattr(loop, "_run_up_to", spy)
    result = ffbjax.fit(lambda w, x: jnp.mean((w - x) ** 2), 1.0, rows, key=jax.random.key(0), seconds=0)
    assert len(result.history) == 1 and scratch[0] < rows.nbytes / 10
