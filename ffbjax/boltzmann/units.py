"""All that differs between binary visible units and Gaussian ones.

A machine works on *states* z. They are binary data as it is, and real data in units of its noise:
``z = (v - centre) / σ``. A unit's *input* is its bias plus what the hidden units send down.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ffbjax.hashing import mix

Params = dict[str, Array]
"""A machine's weights and biases, by name."""

_ROUNDING = 1e-6
_LEAST_NOISE = 1e-3  # of a unit's spread. A constant unit's would otherwise shrink until it overflowed


def uniform(seed: Array, like: Array) -> Array:
    """Strictly between 0 and 1. On a CPU, `jax.random` would cost more than a machine's products."""
    index = lax.iota(jnp.uint32, like.size).reshape(like.shape)
    return ((mix(mix(index + seed[0]) ^ seed[1]) >> 8 | 1).astype(jnp.int32)).astype(like.dtype) * 2.0**-24


def bernoulli(seed: Array, probs: Array) -> Array:
    """NaN stays NaN, and so never passes for a state."""
    return jnp.where(jnp.isnan(probs), probs, (uniform(seed, probs) < probs).astype(probs.dtype))


def against(parameter: Array, array: Array) -> Array:
    """With a 1 for each of the array's batch axes."""
    return lax.broadcast_to_rank(parameter, array.ndim)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Binary:
    """States of 0 and 1, or their probabilities."""

    names = ("visible_bias",)  # of the parameters that each unit has
    fixed = ()  # those that only the data sets
    wanted = "lie between 0 and 1"
    advice = 'Rescale it, or use visible="gaussian".'

    def allows(self, v: Any) -> Any:
        return (v >= -_ROUNDING) & (v <= 1 + _ROUNDING)

    def blank(self) -> dict[str, float]:
        return {"visible_bias": 0.0}

    def matching(self, data: Array, axes: tuple[int, ...]) -> Params:
        """The parameters under which independent units best fit the data, pooled over these axes."""
        mean = jnp.mean(data, axes, float, keepdims=True)[0]
        return {"visible_bias": jax.scipy.special.logit(mean.clip(1e-3, 1 - 1e-3))}

    def state(self, params: Params, v: Array) -> Array:
        return v

    def value(self, params: Params, z: Array) -> Array:
        return z

    def noise(self, params: Params) -> Array | float:
        """The size of a state's unit, as a share of the data's spread."""
        return 1.0

    def mean(self, inputs: Array) -> Array:
        return jax.nn.sigmoid(inputs)

    def sample(self, seed: Array, mean: Array) -> Array:
        return bernoulli(seed, mean)

    def energy(self, z: Array) -> Array | float:
        """A unit's own, apart from its bias."""
        return 0.0

    def log_partition(self, params: Params) -> Array:
        """Of each unit, were there no weights."""
        return jax.nn.softplus(params["visible_bias"])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Gaussian:
    """Real numbers. What is learned is free of the data's units, so one learning rate suits any data."""

    names = ("visible_bias", "log_noise", "centre", "spread")
    fixed = ("centre", "spread")
    wanted = "be finite"
    advice = "Drop or replace the other values, or leave them out of clamp=."

    def allows(self, v: Any) -> Any:
        return abs(v) < math.inf

    def blank(self) -> dict[str, float]:
        return dict.fromkeys(self.names, 0.0) | {"spread": 1.0}

    def matching(self, data: Array, axes: tuple[int, ...]) -> Params:
        first = data[tuple(slice(1) if axis in axes else slice(None) for axis in range(data.ndim))].astype(
            float
        )
        offsets = data.astype(float) - first  # a constant unit's are exactly 0
        size = jnp.max(abs(offsets), axes, keepdims=True)  # by which no square overflows
        scaled = offsets / jnp.where(size > 0, size, 1)
        spread = size * scaled.std(axes, keepdims=True)
        constant = jnp.where(spread.max() > 0, spread.mean(), 1)
        centre = first + size * scaled.mean(axes, keepdims=True)
        return {"centre": centre[0], "spread": jnp.where(size > 0, spread, constant)[0]}

    def state(self, params: Params, v: Array) -> Array:
        standard = (v - against(params["centre"], v)) / against(params["spread"], v)
        return standard / against(self.noise(params), v)  # apart, or the gradient would square the spread

    def value(self, params: Params, z: Array) -> Array:
        return against(params["centre"], z) + against(self.sigma(params), z) * z

    def noise(self, params: Params) -> Array:
        return jnp.exp(params["log_noise"]) + _LEAST_NOISE

    def mean(self, inputs: Array) -> Array:
        return inputs

    def sample(self, seed: Array, mean: Array) -> Array:
        return mean + math.sqrt(2) * lax.erf_inv(2 * uniform(seed, mean) - 1)

    def energy(self, z: Array) -> Array:
        return z * z / 2

    def log_partition(self, params: Params) -> Array:
        return params["visible_bias"] ** 2 / 2 + jnp.log(math.sqrt(2 * math.pi) * self.sigma(params))

    def sigma(self, params: Params) -> Array:
        return params["spread"] * self.noise(params)


Units = Binary | Gaussian
KINDS: dict[str, Units] = {"binary": Binary(), "gaussian": Gaussian()}


def checked(units: Units, name: str, array: Array) -> Array:
    """Refuse values that the units cannot take. Traced ones cannot be seen, so those become NaN."""
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real; give its two parts an axis of their own.")
    if array.dtype == bool or not array.size:
        return array
    if isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
        array = array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(jnp.float32)
        return jnp.where(units.allows(array), array, jnp.nan)
    ends = np.array([np.asarray(array).min(), np.asarray(array).max()], float)
    if not units.allows(ends).all():
        raise ValueError(f"{name} must {units.wanted}; it runs from {ends[0]} to {ends[1]}. {units.advice}")
    return array
