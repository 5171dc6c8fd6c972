import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ffbjax import search
from tests.search.problems import GOAL, KEY, START, bowl

algorithms = pytest.importorskip("evosax.algorithms")


def test_cma_es_solves_a_rotated_narrow_valley():
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(10, 10)))
    root = np.float32(rotation * np.logspace(0, 3, 10))
    strategy = search.from_evosax(algorithms.CMA_ES, population=32)
    result = search.minimize(
        lambda x: bowl((x - 1) @ root, 0), jnp.zeros(10), key=KEY, generations=400, strategy=strategy
    )
    assert result.loss < 1e-4


def test_settings_reach_the_algorithm():
    strategy = search.from_evosax(
        algorithms.PGPE, population=400, params={"std_init": 0.01}, optimizer=optax.sgd(0.0)
    )
    children, state = strategy.ask(strategy.init(KEY, START, 1.0))
    assert np.std(np.asarray(children) - START) == pytest.approx(0.01, rel=0.1)
    np.testing.assert_array_equal(strategy.tell(state, children, children[:, 0]).centre, START)


def test_under_noise_the_answer_is_the_algorithms_mean_and_not_a_lucky_child():
    def loss(x, key, goal):
        return bowl(x, goal + jax.random.normal(key, x.shape) / 2)

    strategy = search.from_evosax(algorithms.Open_ES, population=32, optimizer=optax.sgd(0.03))
    result = search.minimize(loss, START, key=KEY, args=(GOAL,), strategy=strategy, noisy=True)
    np.testing.assert_array_equal(result.params, result.info.centre)
    assert bowl(result.params, GOAL) < 0.03


SEVERAL_POPULATIONS = ["SV_CMA_ES", "SV_Open_ES"]
REQUIRED_OPTIONS = {"RandomSearch": {"sampling_fn": lambda key: jax.random.normal(key, (4 * len(START),))}}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*algorithms.distribution_based_algorithms} - {*SEVERAL_POPULATIONS}))
def test_every_algorithm_with_one_distribution_runs(name):
    algorithm = algorithms.distribution_based_algorithms[name]
    strategy = search.from_evosax(algorithm, population=16, **REQUIRED_OPTIONS.get(name, {}))
    start = jnp.tile(START, 4)
    result = search.minimize(
        bowl, start, key=KEY, generations=30, args=(jnp.tile(GOAL, 4),), strategy=strategy
    )
    assert result.loss <= bowl(start, jnp.tile(GOAL, 4)) and jax.numpy.isfinite(result.params).all()


@pytest.mark.parametrize("name", SEVERAL_POPULATIONS)
def test_those_with_several_populations_are_refused_by_name(name):
    with pytest.raises(TypeError, match=f"{name} evolves several populations"):
        search.from_evosax(algorithms.distribution_based_algorithms[name], population=8, num_populations=2)


def test_a_population_that_the_algorithm_rounds_is_refused():
    strategy = search.from_evosax(algorithms.ESMC, population=7)
    with pytest.raises(ValueError, match=r"ESMC draws children of shape \(6, .*asked for 7"):
        search.minimize(bowl, START, key=KEY, generations=2, args=(GOAL,), strategy=strategy)


@pytest.mark.parametrize("algorithm", [algorithms.SimpleGA, "CMA_ES"])
def test_other_things_are_refused(algorithm):
    with pytest.raises(TypeError, match="distribution-based"):
        search.from_evosax(algorithm, population=8)
