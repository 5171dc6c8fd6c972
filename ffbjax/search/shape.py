"""How `Mirrored` gives each parameter a size of its own. Changes are natural logarithms."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from ffbjax.search.control import Constants
from ffbjax.search.flat import Vector, spread

LARGEST_CHANGE = 4  # in a generation, about, in gains


def first_sizes(start: Vector, scale: Vector) -> Vector:
    """The leaves' scale, unless many parameters are so far below it that each must have units of its own."""
    own = jnp.abs(start)
    mixed = 4 * jnp.sum((own > 0) & (own < scale / 1000), dtype=own.dtype) >= len(start)
    return jnp.where(mixed & (own > 0) & (own < scale / 16), 4 * own, jnp.maximum(scale, own))


def by_leaf(k: Constants, sizes: tuple[int, ...], dtype: Any) -> Vector:
    """A factor for each leaf. A small one, such as a bias or a last layer, does more with each parameter."""
    logs = np.log(np.maximum(sizes, 1))
    return spread(jnp.exp(k.leaf_power * (logs - np.average(logs, weights=sizes)).astype(dtype)), sizes)


def changes(k: Constants, curvature: Vector, pairs: int) -> Vector:
    """Each parameter's change towards equal curvatures, as in separable NES (Schaul and others, 2011).

    A generation says little about one parameter among many, so the gain follows the ratio of signal to noise.
    """
    signal = min(math.sqrt(pairs / len(curvature)), LARGEST_CHANGE / math.sqrt(pairs))
    return k.curvature_gain * signal * (curvature.mean() - curvature)
