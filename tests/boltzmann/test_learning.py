"""Training on real numbers, on masks and in stacks, and the figure that a run shows."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import scipy.sparse
from scipy.stats import norm

import ffbjax
from ffbjax import local
from ffbjax.boltzmann import Machine, Stack
from tests.boltzmann.exact import FIELDS, Mixture, machine_and_params
from tests.boltzmann.test_boltzmann import differences
from tests.trees import assert_close, assert_identical

pytestmark = pytest.mark.optimised
KEY, RNG = jax.random.key(2), np.random.default_rng(0)
PLAIN = Machine(FIELDS["plain"], "gaussian")
NOISE = np.array([[1.0], [2.0]])  # in each row of two clusters, which are near enough for CD-1 to cross
CLUSTERS = RNG.choice([-1, 1], (512, 1, 1)) + RNG.normal(size=(512, 2, 4)) * NOISE
RING = Machine(local.Fields((8, 12), (8, 3), shared=(False, True), units=16))


def ring(frames):
    """A dot that circles 8 pixels, from each start."""
    return np.arange(8)[:, None] == (np.arange(8)[:, None, None] + np.arange(frames)) % 8


def test_long_chains_give_the_gradient_of_a_gaussian_likelihood():
    machine, params = machine_and_params(FIELDS["plain"], "gaussian")
    v = Mixture(machine, params).sample(1)
    expected = differences(lambda p: -Mixture(machine, p).log_likelihood(v[0]), params)
    expected |= {name: np.zeros((2, 1)) for name in ("centre", "spread")}
    assert_close(machine.cd_gradient(KEY, params, v.repeat(40_000, 0), steps=40), expected, rtol=0, atol=0.15)


def test_defaults_learn_alike_in_any_units_with_or_without_data_for_init():
    machine = Machine(local.Fields((2, 4), (2, 4), shared=(False, True), units=2), "gaussian")

    def learned(scale, shift, **given):
        data = CLUSTERS * scale + shift
        params = machine.fit(KEY, machine.init(KEY, **dict.fromkeys(given, data)), data, epochs=100)
        exact = Mixture(machine, params)
        return exact.log_likelihood(data).mean() + 4 * np.log(scale).sum(), exact.sigma / scale

    plain, sigma = learned(np.ones((2, 1)), 0)
    truth = np.logaddexp(*(norm.logpdf(CLUSTERS, side, NOISE).sum((1, 2)) for side in (-1, 1))) - np.log(2)
    assert plain > truth.mean() - 0.15  # independent units are 1.1 below
    np.testing.assert_allclose(sigma, NOISE, rtol=0.1)
    for scale, shift in ([[1e-25], [1e25]], 0), ([[300], [0.01]], [[-5e4], [7]]):
        assert learned(np.array(scale), np.array(shift), data=True)[0] == pytest.approx(plain, abs=0.1)


def test_a_constant_unit_and_weight_decay_do_no_harm():
    data = CLUSTERS * [[1], [0]] + 1000.1
    start = PLAIN.init(KEY, data=data)
    params = PLAIN.fit(KEY, start, data, optimizer=optax.adamw(0.03, weight_decay=1e-3), epochs=200)
    assert_identical(*([own[name] for name in ("centre", "spread")] for own in (params, start)))
    np.testing.assert_allclose(PLAIN.extend(KEY, params, data[:9])[:, 1], 1000.1, atol=0.05)


@pytest.mark.parametrize("options", [{}, {"persistent": True}, {"clamp": np.arange(12) < 11, "steps": 5}])
@pytest.mark.parametrize("visible", ["binary", "gaussian"])
def test_the_history_falls(visible, options):
    machine, data = Machine(RING.fields, visible), ring(12)
    result = machine.fit(KEY, machine.init(KEY, data=data), data, epochs=1500, throw=False, **options)
    first, middle, last = np.asarray(result.history).reshape(3, -1).mean(1)
    # At first it knows only the means, so its error is the data's variance.
    assert result.history[0] == pytest.approx(7 / 64 if visible == "binary" else 1, rel=0.1)
    assert first > middle > last and last < result.history[0] / 3


def test_a_centred_step_is_a_plain_one_on_data_less_its_mean():
    machine, params = machine_and_params(FIELDS["strided"], "binary")
    data, options = Mixture(machine, params).sample(16), {"optimizer": optax.sgd(0.1), "epochs": 1}
    plain, centred = (machine.fit(KEY, params, data, centred=flag, **options) for flag in (False, True))

    def uncentred(own):
        sent = local.mul(data.mean(0), own["weights"], machine.fields).mean(1, keepdims=True)
        return own | {"hidden_bias": own["hidden_bias"] - sent}

    step = jax.tree.map(np.subtract, plain, params)
    expected = uncentred(*jax.vjp(uncentred, params)[1](step))
    assert_close(jax.tree.map(np.subtract, centred, params), expected, rtol=0, atol=1e-5)


def test_training_on_masks_teaches_a_machine_to_extend():
    def known(key):
        return jax.numpy.arange(12) < jax.random.randint(key, (), 9, 12)

    options = {"optimizer": optax.adam(0.03), "epochs": 600, "steps": 10, "clamp": known}
    params = RING.fit(KEY, RING.init(KEY, data=ring(12)), ring(12), **options)
    np.testing.assert_allclose(RING.extend(KEY, params, ring(30), 9), ring(39), atol=0.3)
    with pytest.raises(ValueError, match="leave out persistent"):
        RING.fit(KEY, params, ring(12), persistent=True, **options)


@pytest.mark.parametrize("visible", ["binary", "gaussian"])
def test_a_stack_fills_extends_and_goes_on_from_its_parameters(visible):
    bottom = Machine(RING.fields, visible)
    stack = Stack([bottom, bottom.above(32)])
    layers = stack.fit(KEY, ring(12), optimizer=optax.adam(0.01), epochs=1500)
    known = np.arange(12) != 6
    for made, clips in [
        (stack.fill(KEY, layers, ring(12) * known, clamp=known), ring(12)),
        (stack.extend(KEY, layers, ring(21), 5), ring(26)),
    ]:
        np.testing.assert_array_equal(made.argmax(1), clips.argmax(1))
    still = {"optimizer": optax.sgd(0.0), "epochs": 1}
    assert_identical(stack.fit(KEY, ring(12), params=layers, **still), layers)
    assert_identical(stack.fit(KEY, ring(12), params=layers[:1], **still)[0], layers[0])


def test_a_sparse_matrix_is_refused_with_advice():
    with pytest.raises(TypeError, match=r"make it dense with \.toarray\(\)"):
        Machine(local.Fields(4, 4)).init(KEY, data=scipy.sparse.eye(4).tocsr())


def test_a_kept_gaussian_machine_gives_the_same_energies():
    machine, params, v, energies = ffbjax.load(
        Path(__file__).parents[1] / "fixtures" / "format-3-gaussian.npz"
    )
    assert machine == PLAIN
    np.testing.assert_allclose(machine.free_energy(params, v), energies, rtol=1e-5)
