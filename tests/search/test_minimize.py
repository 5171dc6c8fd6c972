import dataclasses
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import ffbjax
from ffbjax import local, search
from tests.compiles import compiles
from tests.search.problems import GOAL, KEY, START, bowl, noisy_spike, spike
from tests.trees import assert_close, assert_identical


def solve(strategy, start=START, goal=GOAL, loss=spike, **options):
    options = {"key": KEY, "generations": 100, "args": (goal,), "strategy": strategy} | options
    return search.minimize(loss, start, **options)


def test_the_result_is_consistent(strategy):
    result = solve(strategy)
    assert result.loss == spike(result.params, GOAL) == result.history[-1] < 0.2
    assert result.history.shape == (100,) and (np.diff(result.history) <= 0).all()
    assert (result.generations, result.evaluations) == (100, 1 + 100 * strategy.population)


def test_a_start_at_the_optimum_is_returned_unchanged(strategy):
    assert_identical(solve(strategy, GOAL).params, GOAL)


def test_the_key_decides_the_run(strategy):
    assert_identical(solve(strategy, key=jax.random.PRNGKey(0)), solve(strategy))
    assert solve(strategy, key=jax.random.key(1)).history[20] != solve(strategy).history[20]


def test_no_generations_give_the_start():
    result = solve(None, generations=0)
    assert_identical(result[:3], (START, spike(START, GOAL), jnp.zeros(0)))


def test_structure_and_dtypes_are_kept():
    counts = np.array([2**40, 1])
    params = {
        "a": [jnp.ones(2, jnp.bfloat16), (jnp.ones((1, 2), jnp.float16), jnp.zeros((0, 3)))],
        "b": {"counts": counts, "mask": jnp.array([True]), "name": "x", "none": None, "size": 2, "x": 1.0},
    }

    def loss(params):
        (brain, (half, _)), rest = params["a"], params["b"]
        assert (brain.dtype, half.dtype, rest["size"], rest["name"]) == ("bfloat16", "float16", 2, "x")
        return bowl(jnp.float32(brain), 0.5) + bowl(jnp.float32(half), 0.5) + rest["x"] ** 2

    result = search.minimize(loss, params, key=KEY, generations=100)
    assert jax.tree.structure(result.params) == jax.tree.structure(params)
    assert result.params["b"]["counts"] is counts
    assert float(result.loss) == pytest.approx(float(loss(result.params)), abs=1e-6) and result.loss < 0.02


def test_many_leaves_are_searched_as_few_are():
    strategy = search.HillClimb(population=6, mutations=2, precision=6, bounds=(-1, 1))
    many = [np.full(index % 3, 0.5, np.float32) for index in range(20)]
    goal = np.linspace(-1, 1, 19, dtype=np.float32)

    def run(key):
        return solve(strategy, many, goal, lambda leaves, goal: spike(jnp.concatenate(leaves), goal), key=key)

    whole = solve(strategy, np.concatenate(many), goal)
    assert_close(jnp.concatenate(run(KEY).params), whole.params)
    assert_close(jnp.concatenate(jax.vmap(run)(KEY[None]).params, 1)[0], whole.params)


def test_steps_too_small_for_bfloat16_add_up():
    strategy = search.Mirrored(population=22, rate=1e-4)  # a step is a twentieth of bfloat16's spacing at 1
    state = strategy.init(KEY, jnp.ones(4, jnp.bfloat16), 4.0)
    children, state = strategy.ask(state)
    state = strategy.tell(state, children, jnp.float32(children).sum(1))
    assert state.centre.dtype == jnp.float32 and 0.999 < state.centre.mean() < 1


def test_float64_is_searched_in_float64():
    with jax.enable_x64():
        goal = np.float64(GOAL) / 3
        result = solve(search.Mirrored(population=22), np.float64(START), goal, bowl, generations=2000)
        assert result.params.dtype == result.loss.dtype == jnp.float64
        np.testing.assert_allclose(result.params, goal, rtol=0, atol=1e-10)


def flax_model():
    model = linen.Sequential([linen.Dense(8), jnp.tanh, linen.Dense(1)])
    return model.apply, model.init(KEY, jnp.ones(2))


def equinox_model():
    return lambda model, x: jax.vmap(model)(x), eqx.nn.MLP(2, 1, 8, 1, key=KEY)


def ffb_net():
    net = ffbjax.FFBNet(in_dim=2, out_dim=1, depth=2, width=8)
    return net.apply, net.init(KEY)


def local_fields():
    fields = local.Fields(input_shape=(2,), field_shape=(2,), step=(1,), shared=(True,))
    return lambda w, x: local.mul(x, w, fields)[:, 0], local.make_wb(KEY, fields)


@pytest.mark.parametrize("model", [flax_model, equinox_model, ffb_net, local_fields])
def test_models_of_any_library_learn(model):
    apply, params = model()
    x = jax.random.normal(KEY, (32, 2))

    def loss(params, x, y):
        return jnp.mean((apply(params, x)[:, 0] - y) ** 2)

    result = search.minimize(loss, params, key=KEY, generations=150, args=(x, x[:, 0] - x[:, 1]), chunk=256)
    assert loss(result.params, x, x[:, 0] - x[:, 1]) < 0.01


def test_a_start_outside_the_bounds_is_refused(strategy):
    with pytest.raises(ValueError, match=r"params\['w'\] spans -0.75 to 1, outside bounds"):
        solve(dataclasses.replace(strategy, bounds=(-0.5, 0.5)), {"w": START})


def test_a_traced_start_outside_the_bounds_moves_inside_them():
    strategy = search.Mirrored(population=22, bounds=(0, np.inf))
    result = jax.jit(lambda start: solve(strategy, start, loss=bowl))(GOAL)
    np.testing.assert_allclose(result.params, np.maximum(GOAL, 0), atol=0.01)
    assert result.params.min() >= 0 and result.loss == pytest.approx(float(bowl(result.params, GOAL)))


def test_target_stops_the_run(strategy):
    whole, stopped = solve(strategy), solve(strategy, target=0.2)
    ran = np.argmax(whole.history <= 0.2) + 1
    assert (stopped.generations, stopped.evaluations) == (ran, 1 + ran * strategy.population)
    assert_close(stopped.history, whole.history[:ran])  # two programs
    assert_identical(solve(strategy, target=0.2, callback=lambda _: None), stopped)
    assert solve(strategy, target=100.0).generations == 0


def test_restarts_under_jit_and_vmap_match_single_runs():
    strategy = search.HillClimb(population=6, mutations=2, precision=6)

    def restart(key, goal):
        return solve(strategy, loss=lambda x: spike(x, goal), args=(), key=key, target=0.2)

    keys, goals = jax.random.split(KEY), jnp.stack([GOAL, -GOAL])
    together = jax.jit(jax.vmap(restart))(keys, goals)
    for index in range(2):
        alone = solve(strategy, goal=goals[index], key=keys[index], target=0.2)
        assert together.generations[index] == alone.generations
        np.testing.assert_allclose(together.params[index], alone.params, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "option", "values"),
    [(search.Mirrored, "sigma", [0.01, 0.3]), (search.HillClimb, "precision", [2.0, 9.0])],
)
def test_a_strategys_numbers_can_be_swept_under_vmap(kind, option, values):
    def run(value):
        return solve(kind(population=6, **{option: value}), generations=5).params

    together = jax.vmap(run)(np.float32(values))
    assert_close(together, jnp.stack([*map(run, values)]), atol=1e-4)
    assert not np.allclose(*together)


def test_restarts_do_not_copy_their_history_every_generation():
    keys = jax.random.split(KEY, 3)
    program = jax.make_jaxpr(jax.vmap(lambda key: solve(search.HillClimb(), key=key, target=0.2)))(keys)
    (loop,) = [
        eqn
        for call in program.eqns
        if call.params.get("name") == "run"
        for eqn in call.params["jaxpr"].eqns
        if eqn.primitive.name == "while"
    ]
    assert loop.params["cond_jaxpr"].out_avals[0].shape == ()


def test_new_data_sizes_bounds_and_lengths_compile_nothing():
    def loss(x, goal, weight):
        return weight * spike(x, goal)

    def run(start, goal, weight, sigma, bound, **options):
        strategy = search.Mirrored(
            population=22, sigma=sigma, rate=sigma / 3, bounds=(-bound, bound * np.ones(5))
        )
        return solve(strategy, start, loss=loss, args=(goal, weight), **options)

    run(START, GOAL, 1.0, 0.3, np.ones(5))
    with compiles() as seen:
        run(-START, -GOAL, 2.0, 0.1, np.full(5, 2.0), generations=33, callback=lambda _: None, every=7)
    assert not seen


def test_callback_sees_the_run_so_far_and_does_not_change_it(strategy):
    seen = []
    whole = solve(strategy)
    assert_identical(solve(strategy, callback=seen.append, every=30), whole)
    assert [result.generations for result in seen] == [30, 60, 90, 100]
    for result in seen:
        assert_identical(result.history, whole.history[: int(result.generations)])
        assert result.loss == spike(result.params, GOAL)
        assert result.evaluations == 1 + result.generations * strategy.population


def test_only_progress_prints(strategy, capsys):
    solve(strategy, callback=lambda _: None)
    assert capsys.readouterr() == ("", "")
    result = solve(strategy, progress=True)
    assert f"evals/s, cost {result.loss:.4g}" in capsys.readouterr().err


def test_children_share_a_generations_key_and_luck_does_not_stick(strategy):
    def loss(x, key, goal):
        return spike(x, goal) + 100 * jax.random.normal(key)

    result = solve(strategy, loss=loss, noisy=True)
    assert spike(result.params, GOAL) < 0.2
    assert abs(result.history.mean()) < 30 < result.history.std()  # fresh scores, not a record of lows
    assert result.evaluations == 1 + 100 * (strategy.population + 1)


def test_minibatches_reach_the_least_squares_fit():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 5)).astype(np.float32)
    y = x @ GOAL + rng.normal(size=500).astype(np.float32) / 4

    def loss(w, key, x, y):
        rows = jax.random.randint(key, (16,), 0, len(x))
        return jnp.mean((x[rows] @ w - y[rows]) ** 2)

    result = search.minimize(loss, START, key=KEY, args=(x, y), noisy=True)
    np.testing.assert_allclose(result.params, np.linalg.lstsq(x, y)[0], atol=0.03)


def test_chunks_change_nothing(strategy):
    options = {"loss": noisy_spike, "noisy": True}
    assert_identical(solve(strategy, chunk=5, **options), solve(strategy, **options))


def test_4096_wide_nets_on_1024_samples_are_planned_in_bounded_memory():
    net = ffbjax.FFBNet(in_dim=16, out_dim=1, depth=2, width=1024, backend="matmul")

    def run(params, x):  # the activations of all children at once would take 17 GB
        return solve(
            search.Mirrored(population=4096), params, x, lambda params, x: net.apply(params, x).sum()
        )

    compiled = jax.jit(run).lower(net.init(KEY), jnp.ones((1024, 16))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**29


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.slow
def test_4096_children_of_a_million_parameters_fit_in_2_gb():
    script = """
import jax, jax.numpy as jnp
from ffbjax import local, search
strategy, start = search.Mirrored(population=4096), jnp.ones(10**6)
result = search.minimize(lambda x: x @ x, start, key=jax.random.key(0), generations=1, strategy=strategy)
assert result.evaluations == 4097
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) * 1024 < 2e9


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"generations": -1}, ValueError, "generations must"),
        ({"generations": 1e3}, ValueError, "generations must be an integer"),
        ({"chunk": 0}, ValueError, "chunk must"),
        ({"every": 5}, ValueError, "callback=, which is missing"),
        ({"target": np.nan}, ValueError, "target must"),
        ({"checkpoint_seconds": -1}, ValueError, "checkpoint_seconds must"),
        ({"args": GOAL}, TypeError, r"args=\(data,\)"),
        ({"mesh": jax.devices}, TypeError, "mesh must be a Mesh"),
        ({"strategy": search.Mirrored}, TypeError, "an instance"),
        ({"start": [1, 2]}, ValueError, "no float leaves"),
        ({"start": {"x": START, "z": 1j}}, ValueError, r"params\['z'\] is complex.*two leaves"),
        ({"start": START * np.nan}, ValueError, "NaN or inf"),
        ({"loss": jnp.subtract}, ValueError, r"shape \(5,\); sum or average"),
        ({"loss": lambda x, goal: (x[0], x)}, TypeError, "one real number"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        solve(**{"strategy": None} | options)
