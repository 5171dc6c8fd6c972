"""Random bits from a counter. Unlike `jax.random`, XLA fuses these with what uses them."""

import jax.numpy as jnp
from jaxtyping import Array, UInt32


def mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16
