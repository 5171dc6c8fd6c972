"""The Boltzmann machine against exact enumeration of tiny machines."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding

from ffbjax import Status, checkpoint, local
from ffbjax.boltzmann import Machine, Stack
from tests.local import oracles
from tests.local.cases import quiet_fields
from tests.trees import assert_close

KEY = jax.random.key(0)
TINY = Machine(local.Fields((2, 3), (2, 2), shared=(False, True), units=2))
PARAMS = {
    "weights": (np.arange(8, dtype=np.float32) / 4 - 1).reshape(1, 1, 2, 2, 2),
    "visible_bias": np.float32([[0.1], [-0.2]]),
    "hidden_bias": np.float32([[[0.3, -0.4]]]),
}
STRONG = {name: 2 * array for name, array in PARAMS.items()}  # Mixes slowly enough to tell CD-1 from CD-30.
V, H = oracles.binary_states((2, 3)), oracles.binary_states((1, 2, 2))
CHAINS = 10_000
# Clips whose two rows are equal, and constant in time: two patterns, so the best mean −log P is log 2.
DATA = np.tile(V[[0, -1]], (16, 1, 1))


def joint(params):
    weights = np.exp(-oracles.energies(params, TINY.fields))
    return weights / weights.sum()


def frequencies(samples):
    index = np.asarray(samples).reshape(-1, 6) @ 2 ** np.arange(5, -1, -1)
    return np.bincount(index.astype(int), minlength=64) / len(index)


def transitions(params):
    """P(v' | v) over one Gibbs round."""
    p = joint(params)
    return (p / p.sum(1, keepdims=True)) @ (p / p.sum(0)).T


def differences(function, params):
    """The gradient of a function of float64 parameters, by central differences."""
    gradient = {name: np.zeros(array.shape) for name, array in params.items()}
    for name, array in gradient.items():
        for index in np.ndindex(array.shape):
            nudge = np.zeros(array.shape)
            nudge[index] = 1e-5
            up, down = (function({**params, name: params[name] + sign * nudge}) for sign in (1, -1))
            array[index] = (up - down) / 2e-5
    return gradient


def free_energies(params):
    return -np.log(np.exp(-oracles.energies(params, TINY.fields)).sum(1))


@pytest.mark.parametrize(("step", "log_z"), [(1, 11.891002957653), (2, 9.273746237741)])
def test_log_partition_function(step, log_z):
    machine = Machine(quiet_fields((2, 5), (2, 2), (1, step), (False, True), 2))
    assert np.log(np.exp(-oracles.energies(PARAMS, machine.fields)).sum()) == pytest.approx(log_z, abs=1e-6)
    got = jax.nn.logsumexp(-machine.free_energy(PARAMS, oracles.binary_states((2, 5))))
    assert float(got) == pytest.approx(log_z, abs=1e-5)


def test_conditionals_and_free_energy():
    p = joint(PARAMS)
    hidden, visible = np.tensordot(p / p.sum(1, keepdims=True), H, 1), np.tensordot((p / p.sum(0)).T, V, 1)
    np.testing.assert_allclose(TINY.hidden_probs(PARAMS, V.astype(bool)), hidden, atol=1e-6)
    np.testing.assert_allclose(TINY.visible_probs(PARAMS, H), visible, atol=1e-6)
    np.testing.assert_allclose(
        TINY.free_energy(PARAMS, V.reshape(8, 8, 2, 3)).ravel(), free_energies(PARAMS), atol=1e-5
    )


@pytest.mark.parametrize("steps", [1, 30])
def test_the_sampler_follows_the_exact_chain_to_the_model(steps):
    expected = transitions(STRONG)[0] if steps == 1 else joint(STRONG).sum(1)
    samples = TINY.gibbs(KEY, STRONG, np.zeros((CHAINS, 2, 3)), steps=steps)
    errors = (frequencies(samples) - expected) / np.sqrt(expected / CHAINS)
    assert (errors**2).sum() < 110  # χ² with 63 degrees of freedom exceeds this once in 4,000 runs.


def test_clamped_pixels_condition_the_rest():
    clamp = np.array([True, False, True])
    v = np.broadcast_to(np.where(clamp, V[45], np.nan), (CHAINS, 2, 3))
    expected = joint(STRONG).sum(1) * (V[45] == V)[..., clamp].all((1, 2))
    expected /= expected.sum()
    samples = TINY.gibbs(KEY, STRONG, np.nan_to_num(v), steps=30, clamp=clamp)
    np.testing.assert_array_equal(samples[..., clamp], v[..., clamp])
    np.testing.assert_allclose(frequencies(samples), expected, atol=0.02)
    filled = TINY.fill(KEY, STRONG, v, clamp=clamp, steps=30, burn_in=30)
    np.testing.assert_allclose(filled.mean(0), np.tensordot(expected, V, 1), atol=0.01)


def test_cd_1_has_its_exact_expectation():
    negative = transitions(STRONG)[45]
    expected = differences(lambda p: free_energies(p)[45] - negative @ free_energies(p), STRONG)
    assert_close(TINY.cd_gradient(KEY, STRONG, np.tile(V[45], (CHAINS, 1, 1))), expected, rtol=0, atol=0.03)


def test_long_and_persistent_chains_give_the_gradient_of_the_likelihood():
    expected = differences(lambda p: -np.log(joint(p).sum(1)[45]), STRONG)
    v = np.tile(V[45], (CHAINS, 1, 1))
    assert_close(TINY.cd_gradient(KEY, STRONG, v, steps=30), expected, rtol=0, atol=0.035)
    chains = np.zeros_like(v)
    for key in jax.random.split(KEY, 15):
        gradient, chains = TINY.pcd_gradient(key, STRONG, V[45], chains)
    assert_close(gradient, expected, rtol=0, atol=0.035)


@pytest.mark.parametrize("persistent", [False, True])
def test_fit_raises_the_exact_likelihood(persistent):
    start = TINY.init(KEY, data=DATA)
    options = {"optimizer": optax.adam(0.03), "epochs": 300, "persistent": persistent}
    fitted = [TINY.fit(key, start, DATA, **options) for key in jax.random.split(KEY, 9)]
    before, *after = (joint(p).sum(1)[[0, -1]].sum() for p in (start, *fitted))
    assert before < 0.05
    assert np.median(after) > 0.8  # with persistent chains, one run in six ends lower


def test_a_stack_that_may_not_throw_ends_with_the_machine_that_failed():
    stack = Stack([TINY, TINY.above(2, field=1, step=1)])
    for rate, statuses in [(0.1, [Status.FINISHED] * 2), (np.nan, [Status.NOT_FINITE])]:
        results = stack.fit(KEY, DATA, optimizer=optax.sgd(rate), epochs=1, throw=False)
        assert [result.status for result in results] == statuses


def test_init_matches_the_means_of_the_data():
    params = TINY.init(KEY, data=[[[1, 0, 0], [0, 0, 0]], [[1, 1, 1], [0, 0, 0]]])
    np.testing.assert_allclose(jax.nn.sigmoid(params["visible_bias"]), [[2 / 3], [1e-3]], rtol=1e-4)


def test_a_trained_machine_runs_on_longer_clips():
    clip = np.random.default_rng(0).random((2, 9))
    np.testing.assert_allclose(
        TINY.resized((2, 9)).hidden_probs(PARAMS, clip)[:, 4:6],
        TINY.hidden_probs(PARAMS, clip[:, 4:7]),
        atol=1e-6,
    )


def test_a_stack_halves_time_and_carries_the_data_up_and_down(tmp_path):
    bottom = Machine(local.Fields((2, 7), (2, 2), shared=(False, True), units=4))
    stack, data = Stack([bottom, bottom.above(4, field=2)]), np.repeat(DATA[..., :1], 7, -1)
    params = stack.fit(KEY, data, optimizer=optax.adam(0.03), epochs=200, checkpoint=tmp_path / "run.npz")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run-0.npz", "run-1.npz"]
    checkpoint.save(tmp_path / "stack.npz", (stack, params))
    loaded, params = checkpoint.load(tmp_path / "stack.npz")
    assert loaded == stack
    longer, clips = loaded.resized((2, 13)), np.repeat(DATA[:2, :, :1], 13, -1)
    top = longer.up(params, clips)
    assert top.shape == (2, 1, 6, 1, 4)
    np.testing.assert_allclose(longer.down(params, top), clips, atol=0.2)


def test_a_sharded_batch_gives_the_same_gradient(mesh_of):
    mesh = mesh_of(4)
    with jax.set_mesh(mesh):
        got = jax.jit(Machine.cd_gradient)(
            TINY, KEY, PARAMS, jax.device_put(V, NamedSharding(mesh, jax.P("a")))
        )
    assert_close(got, TINY.cd_gradient(KEY, PARAMS, V), rtol=0, atol=1e-5)


def test_traced_values_out_of_range_give_nan():
    known = np.arange(3) > 0
    filled = jax.jit(lambda v: TINY.fill(KEY, PARAMS, v, clamp=known))(np.uint8([255 * V[-1], V[-1]]))
    assert np.isnan(filled[0]).all() and np.isfinite(filled[1]).all()


def test_narrow_parameters_keep_their_type_and_sample_in_float32():
    params = jax.tree.map(lambda array: jnp.asarray(array, jnp.bfloat16), PARAMS)
    assert jax.eval_shape(TINY.hidden_probs, params, V).dtype == jnp.float32
    assert {leaf.dtype.name for leaf in jax.eval_shape(TINY.cd_gradient, KEY, params, V).values()} == {
        "bfloat16"
    }


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TINY.free_energy(PARAMS, V[..., :2]), ValueError, r"v must have shape \(2, 3\)"),
        (lambda: TINY.visible_probs(PARAMS, V), ValueError, r"h must have shape \(1, 2, 2\)"),
        (lambda: TINY.gibbs(KEY, {**PARAMS, "visible_bias": np.zeros(3)}, V), ValueError, "params must have"),
        (
            lambda: TINY.gibbs(KEY, PARAMS, V, clamp=np.ones(2, bool)),
            ValueError,
            "clamp has shape .* not broadcast",
        ),
        (lambda: TINY.gibbs(KEY, PARAMS, V, clamp=[0, 1, 2]), TypeError, "boolean mask"),
        (lambda: TINY.cd_gradient(KEY, PARAMS, V, steps=0), ValueError, "steps must be at least 1"),
        (lambda: TINY.gradient(PARAMS, V[:0], V), ValueError, "no examples"),
        (
            lambda: TINY.fit(KEY, PARAMS, 255 * V, optimizer=optax.sgd(1), epochs=1),
            ValueError,
            "between 0 and 1",
        ),
        (lambda: TINY.fill(KEY, PARAMS, 255 * V, clamp=True), ValueError, "v must lie between 0 and 1"),
        (lambda: TINY.hidden_probs(PARAMS, V - 1), ValueError, "v must lie between 0 and 1"),
        (lambda: TINY.gradient(PARAMS, V, 2 * V), ValueError, "between 0 and 1"),
        (lambda: TINY.visible_probs(PARAMS, np.full((1, 2, 2), 2)), ValueError, "h must lie between"),
        (
            lambda: TINY.fit(KEY, PARAMS, V, optimizer=optax.sgd(1e38), epochs=20),
            FloatingPointError,
            "Lower the learning rate",
        ),
        (lambda: TINY.init(KEY, data=V * np.nan), ValueError, "between 0 and 1"),
        (lambda: Machine(local.Fields(4, 2, 2, padding="SAME")).resized(3), ValueError, "visible biases"),
        (lambda: Stack([TINY, TINY]), ValueError, r"Machine 1 must have the input shape \(1, 2, 2\)"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
