"""The task of Sean O'Connor's original demonstration."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ffbjax import checks


def task(dim: int = 64) -> tuple[Float[Array, "dim dim"], Float[Array, "dim dim"]]:
    """The inputs and targets of `ffbjax sine`, a row for each sample.

    The i-th one-hot vector is to give a sine wave whose frequency rises with i.
    """
    index = jnp.arange(checks.integer("dim", dim), dtype=jnp.float32)
    return jnp.eye(dim, dtype=jnp.float32), jnp.sin(0.002 * jnp.outer(index + dim, index))
