"""Tiny machines of both kinds, and their distributions as sums over every hidden state, in float64."""

import numpy as np
from scipy.special import expit, logsumexp
from scipy.stats import norm

from ffbjax.boltzmann import Machine
from tests.local import oracles
from tests.local.cases import quiet_fields

FIELDS = {
    "plain": quiet_fields((2, 4), (2, 2), 1, (False, True), 2),
    "strided": quiet_fields((2, 6), (2, 2), (1, 2), (False, True), 3),
    "padded": quiet_fields((3, 3), (2, 2), (2, 1), True, 1, padding=((0, 1), 1)),
    "unshared": quiet_fields((2, 3), (1, 2), 1, False, 2),
}


def machine_and_params(fields, visible, seed=0):
    machine, rng = Machine(fields, visible), np.random.default_rng(seed)
    params = {name: rng.normal(size=shape) for name, shape in machine.shapes.items()}
    if visible == "gaussian":
        params["weights"], params["spread"] = 0.6 * params["weights"], 30 * np.exp(params["spread"])
    return machine, {name: np.float32(array) for name, array in params.items()}


class Mixture:
    """P(v) = Σ_h P(h) Π_i P(v_i | h)."""

    def __init__(self, machine, params):
        fields, self.gaussian = machine.fields, machine.visible == "gaussian"
        params = {name: np.float64(array) for name, array in params.items()}
        h, self.axes = oracles.binary_states(fields.output_shape), tuple(range(-len(fields.input_shape), 0))
        zeros = np.zeros((len(h), *fields.input_shape))
        inputs = oracles.products(zeros, params["weights"], h, fields)[1] + params["visible_bias"]
        if self.gaussian:
            self.sigma = params["spread"] * (np.exp(params["log_noise"]) + 1e-3)
            self.means = params["centre"] + self.sigma * inputs
            each_unit = inputs**2 / 2 + np.log(np.sqrt(2 * np.pi) * self.sigma)
        else:
            self.means, each_unit = expit(inputs), np.logaddexp(0, inputs)
        logs = each_unit.sum(self.axes) + (h * params["hidden_bias"]).reshape(len(h), -1).sum(1)
        self.log_z = logsumexp(logs)
        self.log_prior = logs - self.log_z

    def log_joint(self, v, known=True):
        """Of each clip's known pixels, and each hidden state."""
        v = np.expand_dims(v, self.axes[0] - 1)
        if self.gaussian:
            terms = norm.logpdf(v, self.means, self.sigma)
        else:
            terms = np.log(np.where(v > 0.5, self.means, 1 - self.means))
        return np.where(known, terms, 0).sum(self.axes) + self.log_prior

    def log_likelihood(self, v):
        return logsumexp(self.log_joint(v), -1)

    def expected(self, v, known):
        logs = self.log_joint(v, known)
        return np.where(known, v, np.tensordot(np.exp(logs - logsumexp(logs)), self.means, 1))

    def sample(self, count, seed=0):
        rng = np.random.default_rng(seed)
        means = self.means[rng.choice(len(self.means), count, p=np.exp(self.log_prior))]
        return np.float32(rng.normal(means, self.sigma) if self.gaussian else rng.random(means.shape) < means)
