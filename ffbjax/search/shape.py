"""How `Mirrored` gives each parameter a size of its own. Changes are natural logarithms."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from ffbjax.search.control import Constants
from ffbjax.search.flat import Vector

GROUPS = 32
MOST_OWN, MOST_SHARED = 4, 6  # about the largest changes in a generation, in gains


def first_sizes(start: Vector, scale: Vector) -> Vector:
    """The leaves' scale, unless many parameters are so far below it that each must have units of its own."""
    own = jnp.abs(start)
    mixed = 4 * jnp.sum((own > 0) & (own < scale / 1000), dtype=own.dtype) >= len(start)
    return jnp.where(mixed & (own > 0) & (own < scale / 16), 4 * own, jnp.maximum(scale, own))


class Groups(NamedTuple):
    """Parameters whose sizes start within a factor of two, such as those of one leaf."""

    of: UInt8[Array, " size"]
    members: Float[Array, " groups"]

    @classmethod
    def by_size(cls, sizes: Vector) -> Self:
        octaves = jnp.minimum(jnp.log2(sizes.max()) - jnp.log2(sizes), GROUPS - 1).astype(jnp.uint8)
        return cls(octaves, _totals(octaves, jnp.ones_like(sizes)))

    def changes(self, k: Constants, curvature: Vector, pairs: int) -> Vector:
        """Each parameter's change towards equal curvatures, as in separable NES (Schaul and others, 2011).

        A generation says little about one parameter among many, and much about a large group, so the gains
        follow the ratio of signal to noise.
        """
        mean, signal = curvature.mean(), math.sqrt(pairs / len(curvature))
        own = k.own_gain * min(signal, MOST_OWN / math.sqrt(pairs)) * (mean - curvature)
        gains = k.group_gain * jnp.minimum(signal, MOST_SHARED / jnp.sqrt(pairs * self.members))
        shared = gains * (mean * self.members - _totals(self.of, curvature))
        return own + jnp.where(self.members > 1, shared, 0)[self.of]


def _totals(groups: UInt8[Array, " size"], values: Vector) -> Float[Array, " groups"]:
    """A scatter would add in no fixed order on a GPU."""
    return jnp.where(groups[None] == jnp.arange(GROUPS, dtype=jnp.uint8)[:, None], values[None], 0).sum(1)
