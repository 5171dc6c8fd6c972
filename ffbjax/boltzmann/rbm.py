"""A machine with its parameters: the energy and the conditionals, on arrays that have been checked."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ffbjax import local
from ffbjax.boltzmann.units import Params, Units, against


class Rbm(NamedTuple):
    """`ffbjax.boltzmann.units` says what a state z and an input are."""

    fields: local.Fields
    units: Units
    given: Params

    @property
    def params(self) -> Params:
        """In float32 at least, since narrower probabilities would bias the samples."""
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*self.given.values(), jnp.float32)
        wide = {name: array.astype(dtype) for name, array in self.given.items()}
        return wide | {name: lax.stop_gradient(wide[name]) for name in self.units.fixed}

    def state(self, v: Array) -> Array:
        params = self.params
        return self.units.state(params, v.astype(params["weights"].dtype))

    def value(self, z: Array) -> Array:
        return self.units.value(self.params, z)

    def up(self, z: Array) -> Array:
        """What the visible units send to the hidden ones."""
        return local.mul(z, self.params["weights"], self.fields)

    def hidden_input(self, sent: Array) -> Array:
        return sent + against(self.params["hidden_bias"], sent)

    def hidden(self, z: Array) -> Array:
        """P(h = 1 | z)."""
        return jax.nn.sigmoid(self.hidden_input(self.up(z)))

    def visible(self, h: Array) -> Array:
        """The mean of z, given h."""
        weights, bias = self.params["weights"], self.params["visible_bias"]
        sent = local.mult(h.astype(weights.dtype), weights, self.fields)
        return self.units.mean(sent + against(bias, sent))

    def resting(self) -> Array:
        """The mean of z with no hidden unit on."""
        return jnp.broadcast_to(self.units.mean(self.params["visible_bias"]), self.fields.input_shape)

    def free_energy(self, z: Array) -> Array:
        hidden = jax.nn.softplus(self.hidden_input(self.up(z)))
        rank = len(self.fields.input_shape)
        return self._own_energy(z).sum(range(-rank, 0)) - hidden.sum(range(-rank - 1, 0))

    def gradient(self, data: tuple[Array, Array], samples: tuple[Array, Array]) -> Params:
        """Of mean F(data) − mean F(samples). Each is values v, and their hidden probabilities."""

        def mean_energy(rbm: Rbm, v: Array, h: Array) -> Array:
            z, clips = rbm.state(v), v.size // math.prod(self.fields.input_shape)
            return (rbm._own_energy(z).sum() - (h * rbm.hidden_input(rbm.up(z))).sum()) / clips

        def contrast(given: Params) -> Array:
            return mean_energy(rbm := self._replace(given=given), *data) - mean_energy(rbm, *samples)

        return jax.grad(contrast)(self.given)

    def _own_energy(self, z: Array) -> Array:
        return self.units.energy(z) - z * against(self.params["visible_bias"], z)
