"""How `Mirrored` gives each parameter a size of its own. Changes are natural logarithms."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from ffbjax.search.control import Evidence, Flag
from ffbjax.search.flat import Vector

GROUPS = 32
OWN_GAIN, GROUP_GAIN = 0.08, 0.1
MOST_OWN, MOST_SHARED = 0.3, 0.6  # about the largest changes in a generation
SETTLED = 0.15  # the groups' changes, as a root mean square, that could be mere noise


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

    def changes(self, curvature: Vector, pairs: int, seen: Evidence) -> tuple[Vector, Flag]:
        """Each parameter's change towards equal curvatures, and whether the groups are still far from that.

        A generation says little about one parameter among many, and much about a large group, so the gains
        follow the ratio of signal to noise. Sizes that are already too small must not shrink for the sake of
        parameters that the loss ignores, so they only grow.
        """
        size, totals = len(curvature), _totals(self.of, curvature)
        mean, signal = curvature.mean(), math.sqrt(pairs / size)
        own = min(OWN_GAIN * signal, MOST_OWN / math.sqrt(pairs)) * (mean - curvature)
        gains = jnp.minimum(GROUP_GAIN * signal, MOST_SHARED / jnp.sqrt(pairs * self.members))
        shared = jnp.where(self.members > 1, gains * (mean * self.members - totals), 0)
        unsettled = jnp.sum(self.members * shared**2) > size * SETTLED**2
        shared = jnp.where(seen.small, jnp.where(unsettled, shared - shared.min(), 0), shared)
        changes = jnp.where(seen.small, 0, own) + shared[self.of]
        changes = jnp.where(seen.straight, jnp.maximum(changes, 0), changes)
        # Where the loss is concave on the whole, equal curvatures mean nothing.
        return jnp.where(mean > 0, changes, 0), unsettled


def _totals(groups: UInt8[Array, " size"], values: Vector) -> Float[Array, " groups"]:
    """A scatter would add in no fixed order on a GPU."""
    return jnp.where(groups[None] == jnp.arange(GROUPS, dtype=jnp.uint8)[:, None], values[None], 0).sum(1)
