"""Losses are compared exactly, and a result's loss is that of its params, in any dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ffbjax import Status, search
from tests.search.problems import KEY

STRATEGY = search.Mirrored(population=64)


def wrong_signs(x, offset):
    return offset + jnp.sum(x < 0, dtype=offset.dtype)


def solve(offset, **options):
    start = np.resize(np.float32([1, -1]), 60)
    return search.minimize(wrong_signs, start, key=KEY, args=(offset,), strategy=STRATEGY, **options)


@pytest.mark.parametrize(
    "offset", [np.int32(10**9), np.int32(-(2**31)), np.int32(0), np.uint32(2**32 - 99)], ids=str
)
def test_an_integer_loss_reaches_its_target_exactly(offset):
    result = solve(offset, target=int(offset))
    assert result.status == Status.TARGET and result.params.min() >= 0
    assert result.loss.dtype == offset.dtype and result.loss == result.history[-1] == offset


@pytest.mark.parametrize(
    ("target", "reached"),
    [(10**9 - 1, False), (1e9 - 0.5, False), (-np.inf, False), (1e9 + 3.5, True), (1e30, True)],
)
def test_a_target_need_not_be_of_the_losss_dtype(target, reached):
    result = solve(np.int32(10**9), target=target, generations=200)
    assert (result.status == Status.TARGET) == reached == (int(result.loss) <= target)


def test_a_traced_target_is_exact_too():
    offset = np.int32(10**9)
    results = jax.vmap(lambda target: solve(offset, target=target, generations=200))(
        offset + np.int32([-1, 0])
    )
    assert results.status.tolist() == [Status.FINISHED, Status.TARGET]
    assert results.loss.tolist() == [10**9] * 2


@pytest.mark.parametrize("how", ["on the host", "beyond float64", "under jit"])
def test_tell_compares_integers_exactly(how):
    def generation(state):
        children, state = STRATEGY.ask(state)
        if how == "under jit":
            return STRATEGY.tell(state, children, jax.vmap(wrong_signs, (0, None))(children, np.int32(10**9)))
        return STRATEGY.tell(state, children, offset + (np.asarray(children) < 0).sum(1))

    if how == "beyond float64" and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("NumPy has no float that holds an int64 here")
    offset = 2**62 if how == "beyond float64" else 10**9
    state = STRATEGY.init(KEY, np.resize(np.float32([1, -1]), 60), np.inf)
    step = jax.jit(generation) if how == "under jit" else generation
    for _ in range(100):
        state = step(state)
    assert state.params.min() >= 0


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [(jnp.bfloat16, 1.0), (jnp.float16, 1.0), (jnp.float16, 1e-5), (jnp.float8_e4m3fn, 1.0)],
)
def test_the_loss_is_that_of_the_rounded_params(dtype, unit):
    def loss(params, goal, unit):
        return jnp.sum(((params.astype(jnp.float32) - goal) / unit) ** 2)

    goal = unit * np.random.default_rng(0).normal(size=300).astype(np.float32)
    lowest = np.sum(((goal.astype(dtype).astype(np.float32) - goal) / unit) ** 2)
    start, options = jnp.full(300, unit, dtype), {"strategy": STRATEGY, "target": 0.99 * lowest}
    result = search.minimize(loss, start, key=KEY, args=(goal, unit), **options)
    assert result.status == Status.FINISHED and result.loss < 3 * lowest
    np.testing.assert_allclose(result.loss, loss(result.params, goal, unit), rtol=1e-5)


def test_a_narrow_loss_is_reported_as_the_function_gives_it():
    def loss(x):
        return (jnp.sum((x - 1) ** 2) + 1.003).astype(jnp.bfloat16)

    result = search.minimize(loss, np.zeros(2), key=KEY, generations=50, strategy=STRATEGY)
    assert float(result.loss) == float(loss(result.params)) == 1
