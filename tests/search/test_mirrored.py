"""The defaults on awkward problems, and its rules on made-up losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ffbjax import search
from ffbjax.search.control import Constants
from ffbjax.search.state import rms
from tests.compiles import compiles
from tests.search.problems import GOAL, KEY, START, bowl

pytestmark = pytest.mark.optimised


@pytest.mark.parametrize(("bounds", "unit"), [(None, 4 * 2), ((-50, 150), 100), ((-50, None), 4 * 2)])
@pytest.mark.parametrize(("sigma", "rate"), [(0.02, 0.003), (0.02, None), (None, 0.003)])
def test_given_sizes_are_the_first_in_their_units(bounds, unit, sigma, rate):
    strategy, start = (
        search.Mirrored(population=22, bounds=bounds, sigma=sigma, rate=rate),
        np.full(2000, 2.0),
    )
    children, state = strategy.ask(strategy.init(KEY, start, 0.0))
    np.testing.assert_allclose(children[:20:2] + children[1:20:2], 4, atol=1e-4)
    np.testing.assert_array_equal(children[20:], 2)
    if sigma:
        assert np.std(children[2:20]) == pytest.approx(sigma * unit, rel=0.02)
    if rate:
        state = strategy.tell(state, children, np.ones(22) - (np.arange(22) >= 20))  # all too large
        if sigma is None:
            np.testing.assert_array_equal(state.centre, start)
        state = strategy.tell(state, (children := strategy.ask(state)[0]), children[:, 0])
        assert np.std(state.centre) == pytest.approx(rate * unit, rel=0.15)  # too wide for much momentum


def test_a_rate_alone_at_a_sharp_optimum_stays_finite():
    strategy, start = search.Mirrored(population=22, rate=0.003), np.zeros(2000)
    state = strategy.init(KEY, start, 0.0)
    for _ in range(150):
        children = np.asarray(strategy.ask(state)[0])
        state = strategy.tell(state, children, np.abs(children).sum(1))
    assert np.abs(state.centre).max() < 0.1 and state.loss == 0


def test_noise_that_children_do_not_share():
    strategy, rng = search.Mirrored(population=22), np.random.default_rng(0)
    state = strategy.init(KEY, START, bowl(START, GOAL))
    for _ in range(300):
        children = np.asarray(strategy.ask(state)[0])
        losses = np.sum((children - GOAL) ** 2, 1) + rng.normal(0, 0.3, 22)
        state = strategy.tell(state, children, losses)
    assert bowl(state.centre, GOAL) < 0.03


def _after(generations, losses, best=0.0):
    """The states before and after some generations of made-up losses, whose last two are the centre's."""
    strategy = search.Mirrored(population=22, sigma=0.3)
    first = state = strategy.init(KEY, START, best)
    for generation in range(generations):
        state = strategy.tell(state, strategy.ask(state)[0], losses(generation))
    return first, state


def test_a_centre_that_strays_where_the_loss_fails_goes_back_to_the_best():
    def losses(generation):
        return 1.0 + np.arange(22) if generation < 3 else np.r_[1.0 + np.arange(20), [np.nan] * 2]

    assert np.abs(_after(3, losses)[1].centre - START).max() > 0.01
    np.testing.assert_array_equal(_after(4, losses)[1].centre, START)


def test_mutations_stop_growing_however_many_succeed():
    """Most children beat the centre, but so does its average, so the step does not call for larger ones."""
    rng = np.random.default_rng(0)
    first, last = _after(100, lambda _: np.r_[rng.uniform(1, 2, 20), 1.8, 1])
    assert last.scale.mean() < np.exp(Constants().rough_sigma) * 1.2 * first.scale.mean()


def test_on_a_kink_mutations_do_not_collapse_while_the_centre_gains():
    """No child beats the centre, but it beats its average."""
    rng = np.random.default_rng(0)
    first, last = _after(60, lambda _: np.r_[rng.uniform(2, 3, 20), 1, 1.5], best=1.0)
    assert last.scale.max() > 0.3 * first.scale.max()


def test_one_rare_reward_outweighs_the_ranks_of_all_the_rest():
    strategy = search.Mirrored(population=66, sigma=0.1)
    children, state = strategy.ask(strategy.init(KEY, np.ones(500), 0.0))
    losses = np.r_[np.random.default_rng(0).random(63), -100, 0.5, 0.5]
    moved = strategy.tell(state, children, losses).centre - 1
    assert np.corrcoef(moved, children[63] - 1)[0, 1] > 0.9


def test_a_centre_that_falls_behind_the_best_with_no_child_ahead_slows_down():
    """It beats its average, as it does while it follows a loss that is smoothed too much."""
    rng = np.random.default_rng(0)
    behind, level = (
        _after(60, lambda _: np.r_[rng.uniform(2, 3, 20), 1, 1.5], best)[1] for best in (0.0, 1.0)
    )
    assert behind.step < 0.05 * level.step


def test_a_small_leaf_starts_with_smaller_mutations():
    start = {"large": np.ones(4096), "small": np.ones(8)}
    for sigma, ratio in (None, 512 ** -Constants().leaf_power), (0.1, 1):
        strategy = search.Mirrored(population=66, sigma=sigma)
        children = strategy.ask(strategy.init(KEY, start, 0.0))[0]
        assert children["small"].std() / children["large"].std() == pytest.approx(ratio, rel=0.03)


def test_few_parameters_are_moved_by_many_lengths():
    lengths = []
    for generations in range(12):
        _, state = _after(generations, lambda _: 1.0 + np.arange(22))
        lengths.append(
            abs(search.Mirrored(population=22, sigma=0.3).ask(state)[0][2:18] - state.centre[None])
        )
        lengths[-1] = float(rms(lengths[-1] / state.scale[None]))
    assert min(lengths) < 0.65 and max(lengths) > 1.35


def test_new_sizes_compile_nothing():
    def run(size):
        strategy = search.Mirrored(sigma=size, rate=size / 3)
        return search.minimize(bowl, START, key=KEY, generations=5, args=(GOAL,), strategy=strategy)

    first = run(0.1)
    with compiles() as programs:
        second = run(0.2)
    assert not programs and first.loss != second.loss


@pytest.mark.parametrize("value", [0, -1.0, np.inf, np.nan, "1"])
@pytest.mark.parametrize("name", ["sigma", "rate"])
def test_bad_sizes_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        search.Mirrored(**{name: value})


def test_a_run_does_not_depend_on_its_length():
    short, long = (search.minimize(awkward, START, key=KEY, generations=n, args=(7,)) for n in (60, 1000))
    np.testing.assert_allclose(short.history, long.history[:60], rtol=1e-3)


def test_mirroring_is_dropped_while_the_loss_is_linear_and_only_then():
    def mirrored_share(loss):
        strategy, mirrored = search.Mirrored(population=22, sigma=0.01), []
        state = strategy.init(KEY, np.full(2000, 2.0), 0.0)
        for _ in range(16):
            children = np.asarray(strategy.ask(state)[0])
            mirrored.append(np.allclose(children[0] + children[1], 2 * state.centre, atol=1e-4))
            state = strategy.tell(state, children, loss(children - np.asarray(state.centre)[None]))
        return np.mean(mirrored)

    assert mirrored_share(lambda offsets: offsets.sum(1)) < 0.3
    assert mirrored_share(lambda offsets: offsets.sum(1) ** 2) == 1


def scaled(x, unit, factor):
    return factor * jnp.log1p(bowl(x / unit, GOAL))


@pytest.mark.parametrize("factor", [1e-20, 1.0, 1e30])
@pytest.mark.parametrize("start", [0.0, 1.0], ids=["zeros", "to scale"])
@pytest.mark.parametrize("unit", [1e-3, 1.0, 1e3])
def test_any_scale_of_parameters_and_loss(unit, start, factor):
    result = search.minimize(scaled, START * unit * start, key=KEY, generations=400, args=(unit, factor))
    np.testing.assert_allclose(result.params / unit, GOAL, atol=1e-3)


def test_leaves_of_different_scales_in_one_tree():
    def loss(params):
        return sum(bowl(leaf / unit, GOAL) for leaf, unit in zip(params, [1e-3, 1e3, 1], strict=True))

    assert search.minimize(loss, [START * 1e-3, START * 1e3, START * 0], key=KEY).loss < 1e-6


AWKWARD = {
    "terraces": lambda x: jnp.floor(10 * bowl(x, GOAL)),
    "plateau": lambda x: jnp.minimum(bowl(x[:2] / 50, 1.0), 1.5),  # flat to 10 times the first moves
    "nan wall": lambda x: jnp.where(x[0] < 0.05, jnp.nan, bowl(x, GOAL)),
    "nan start": lambda x: jnp.where(x[0] > 0.4, jnp.nan, bowl(x, GOAL)),
    "inf outside": lambda x: jnp.where(bowl(x, START) > 1e-3, jnp.inf, 1e4 * bowl(x, START + 0.01)),
    "penalty": lambda x: jnp.where(x[1] > 0.8, 1e30, bowl(x, GOAL)),
    "ellipsoid": lambda x: bowl(x * np.float32([1, 10, 1e2, 1e3, 1e4]), GOAL),
    "rosenbrock": lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
    "ripples": lambda x: bowl(x, GOAL) + 0.1 * jnp.sum(1 - jnp.cos(40 * (x - GOAL))),
    "rosenbrock 2-d": lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2,
}


def awkward(x, which):
    return jax.lax.switch(which, list(AWKWARD.values()), x)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_losses_are_solved_at_the_defaults(name):
    result = search.minimize(awkward, START, key=KEY, args=(list(AWKWARD).index(name),))
    assert result.loss < 1e-3 and np.abs(result.params).max() < 1e6  # some leave parameters unused


def test_a_large_population_seldom_settles_in_a_ripple():
    """About 4% of runs do. Which ones depends on rounding, so the share needs many keys."""
    run = jax.vmap(lambda key: search.minimize(AWKWARD["ripples"], START, key=key, generations=500).loss)
    assert np.mean(np.asarray(jax.jit(run)(jax.random.split(KEY, 300))) < 1e-3) >= 0.93


def test_the_centre_does_not_rest_at_an_optimum_of_the_smoothed_loss():
    assert search.minimize(AWKWARD["rosenbrock 2-d"], START[:2], key=KEY).loss < 1e-4


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_a_loss_with_nothing_to_find_gives_back_the_start(value):
    result = search.minimize(scaled, START, key=KEY, generations=400, args=(np.inf, value), throw=False)
    np.testing.assert_array_equal(result.params, START)


@pytest.mark.parametrize("population", [2, 3])
def test_the_smallest_populations_work(population):
    strategy = search.Mirrored(population=population)
    assert search.minimize(bowl, START, key=KEY, args=(GOAL,), strategy=strategy).loss < 1e-3


def test_a_wide_bowl_is_descended_from_the_first_generations():
    options = {"key": KEY, "generations": 600, "strategy": search.Mirrored(population=32)}
    assert search.minimize(lambda x: jnp.sum(x**2), np.ones(20_000), **options).loss <= 14_000


@pytest.mark.parametrize(("rank", "least"), [(0, 10), (1, 3)])
def test_when_every_loss_ties_the_mutations_stay_within_reach(rank, least):
    strategy = search.Mirrored(population=22, rank=rank)
    state, furthest = strategy.init(KEY, np.ones((2, 3)), 1.0), []
    for _ in range(100):
        children = strategy.ask(state)[0]
        furthest.append(np.abs(children).max())
        state = strategy.tell(state, children, np.ones(22))
    assert least < max(furthest) < 150


def test_a_small_bowl_in_a_plateau_is_found():
    def loss(x):
        return jnp.minimum(1, jnp.sum((x - 2) ** 2) / 0.36)

    def run(key):
        return search.minimize(loss, jnp.ones(4), key=key, strategy=search.Mirrored(population=32)).loss

    assert np.sum(jax.jit(jax.vmap(run))(jax.random.split(KEY, 16)) < 1e-3) >= 15
