"""Likelihoods, samples and predictions of both kinds of machine, against enumeration."""

import jax
import numpy as np
import pytest

from ffbjax import local
from ffbjax.boltzmann import Machine, Stack
from tests.boltzmann.exact import FIELDS, Mixture, machine_and_params
from tests.local import oracles

pytestmark = pytest.mark.optimised
KEY = jax.random.key(1)
each_kind = pytest.mark.parametrize("visible", ["binary", "gaussian"])


def assert_near(actual, expected, samples, share=0.05):
    """Within a share of each pixel's standard deviation."""
    assert np.abs((np.asarray(actual) - expected) / samples.std(0)).max() < share


@each_kind
@pytest.mark.parametrize("fields", FIELDS.values(), ids=FIELDS)
def test_the_likelihood_is_within_a_twentieth_of_a_nat(fields, visible):
    machine, params = machine_and_params(fields, visible)
    exact = Mixture(machine, params)
    v = exact.sample(6).reshape(2, 3, *fields.input_shape)
    np.testing.assert_allclose(
        -machine.free_energy(params, v) - exact.log_z, exact.log_likelihood(v), atol=1e-3
    )
    np.testing.assert_allclose(machine.log_likelihood(KEY, params, v), exact.log_likelihood(v), atol=0.05)


@each_kind
def test_the_standard_error_is_the_spread_of_the_estimates(visible):
    machine, params = machine_and_params(FIELDS["plain"], visible)
    estimates, errors = jax.vmap(lambda key: machine.log_partition(key, params, steps=30))(
        jax.random.split(KEY, 200)
    )
    assert np.std(estimates) == pytest.approx(float(np.mean(errors)), rel=0.2)
    assert abs(np.mean(estimates) - Mixture(machine, params).log_z) < np.mean(errors) / 3


@each_kind
def test_samples_have_the_models_means_and_covariances(visible):
    machine, params = machine_and_params(FIELDS["strided"], visible)
    right = Mixture(machine, params).sample(200_000).reshape(-1, 12)
    drawn = np.asarray(machine.sample(KEY, params, 20_000, steps=100)).reshape(-1, 12)
    assert_near(drawn.mean(0), right.mean(0), right)
    assert_near(drawn.std(0), right.std(0), right)
    np.testing.assert_allclose(np.corrcoef(drawn.T), np.corrcoef(right.T), atol=0.04)


@each_kind
@pytest.mark.parametrize(
    ("name", "given", "frames", "whole"),
    [("plain", 6, 1, 7), ("plain", 1, 1, 2), ("strided", 5, 1, 6), ("strided", 4, 2, 6)],
)
def test_extend_gives_the_expected_next_frames(name, given, frames, whole, visible):
    machine, params = machine_and_params(FIELDS[name], visible)
    exact = Mixture(machine.resized((2, whole)), params)
    samples, known = exact.sample(5000), np.arange(whole) < given
    v = np.broadcast_to(samples[0, :, :given], (2000, 2, given))
    longer = np.asarray(machine.extend(KEY, params, v, frames))
    np.testing.assert_array_equal(longer[..., :given], v)
    expected = exact.expected(samples[0], known)[:, : given + frames]
    assert_near(longer.mean(0, float), expected, samples[..., : given + frames])


def test_each_further_step_is_given_the_expected_frames_so_far():
    machine, params = machine_and_params(FIELDS["plain"], "gaussian")
    samples = Mixture(machine.resized((2, 5)), params).sample(5000)
    expected = samples[0, :, :2]
    for length in (3, 4, 5):
        padded, known = np.pad(expected, [(0, 0), (0, 1)]), np.arange(length) < length - 1
        expected = Mixture(machine.resized((2, length)), params).expected(padded, known)
    assert_near(machine.extend(KEY, params, samples[0, :, :2], 3, chains=2000), expected, samples)


def test_gaussian_conditionals_and_clamping():
    machine, params = machine_and_params(FIELDS["plain"], "gaussian")
    exact, h = Mixture(machine, params), oracles.binary_states(machine.fields.output_shape)
    v, known = exact.sample(1)[0], np.array([True, False, True, True])
    posterior = np.exp(exact.log_joint(v) - exact.log_likelihood(v))
    np.testing.assert_allclose(machine.hidden_probs(params, v), np.tensordot(posterior, h, 1), atol=1e-5)
    np.testing.assert_allclose(machine.visible_probs(params, h), exact.means, atol=1e-3)
    np.testing.assert_allclose(machine.variances(params), exact.sigma**2, rtol=1e-5)
    filled = machine.fill(KEY, params, np.where(known, v, np.nan), clamp=known, chains=2000)
    assert_near(filled, exact.expected(v, known), exact.sample(5000))
    moved = machine.gibbs(KEY, params, v, clamp=known)
    np.testing.assert_array_equal(moved == v, np.broadcast_to(known, v.shape))


@each_kind
def test_a_stack_samples_its_deep_belief_net(visible):
    bottom, below = machine_and_params(FIELDS["plain"], visible)
    top, above = machine_and_params(bottom.above(2, field=2, step=1).fields, "binary", seed=1)
    h = oracles.binary_states(bottom.fields.output_shape)
    expected = np.tensordot(np.exp(Mixture(top, above).log_likelihood(h)), Mixture(bottom, below).means, 1)
    drawn = np.asarray(Stack([bottom, top]).sample(KEY, [below, above], 20_000, steps=100))
    assert_near(drawn.mean(0), expected, drawn)


def test_the_cost_of_extend_does_not_grow_with_the_past():
    machine, params = machine_and_params(FIELDS["plain"], "binary")
    text = jax.jit(lambda v: machine.extend(KEY, params, v)).lower(np.zeros((2, 1000), np.float32)).as_text()
    assert "x999x" not in text and "x1000x2x" not in text and "1x1x2xf32" in text


BINARY, GAUSSIAN = (machine_and_params(FIELDS["plain"], visible) for visible in ("binary", "gaussian"))
UNSHARED = machine_and_params(FIELDS["unshared"], "binary")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Machine(FIELDS["plain"], "real"), ValueError, "choose from 'binary', 'gaussian'"),
        (lambda: BINARY[0].free_energy(BINARY[1], np.full((2, 4), 3.5)), ValueError, 'visible="gaussian"'),
        (lambda: GAUSSIAN[0].free_energy(GAUSSIAN[1], np.full((2, 4), np.nan)), ValueError, "must be finite"),
        (lambda: GAUSSIAN[0].free_energy(GAUSSIAN[1], np.full((2, 4), 1j)), TypeError, "must be real"),
        (lambda: GAUSSIAN[0].free_energy(BINARY[1], np.ones((2, 4))), ValueError, "log_noise"),
        (lambda: BINARY[0].extend(KEY, BINARY[1], np.ones((3, 4))), ValueError, r"\(2, 'frames'\)"),
        (lambda: BINARY[0].extend(KEY, BINARY[1], np.ones((2, 4)), 0), ValueError, "frames must be at least"),
        (
            lambda: UNSHARED[0].extend(KEY, UNSHARED[1], np.ones((2, 3))),
            ValueError,
            "shared along the last axis",
        ),
        (lambda: BINARY[0].log_partition(KEY, BINARY[1], chains=1), ValueError, "chains must be at least 2"),
        (lambda: BINARY[0].variances(BINARY[1]), ValueError, "only Gaussian units"),
        (lambda: Stack([BINARY[0]]).sample(KEY, BINARY[1]), ValueError, "a list with a dict for each"),
        (
            lambda: Stack([BINARY[0], Machine(local.Fields((1, 3, 2), 1), "gaussian")]),
            ValueError,
            "must be binary",
        ),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
