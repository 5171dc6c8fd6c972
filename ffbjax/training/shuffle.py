"""Shuffled orders that are never stored: the sample at any position is computed from that position."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, UInt32

from ffbjax.hashing import mix

ROUNDS = 24  # a position goes through them all unmoved once in 2**24 times


def shuffled(
    seed: UInt32[Array, " 2"], epoch: Int[Array, ""], positions: Int[Array, " batch"], samples: int
) -> Int[Array, " batch"]:
    """The samples at these positions of an epoch's order, a random permutation of `range(samples)`.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round pairs the numbers whose
    sum is a random pivot, modulo `samples`, and a coin for each pair decides whether they swap.
    """
    words = mix(
        mix(epoch.astype(jnp.uint32) + seed[0]) + mix(jnp.arange(2 * ROUNDS, dtype=jnp.uint32) ^ seed[1])
    )
    pivots, salts = (words[:ROUNDS] % samples).astype(jnp.int32), words[ROUNDS:]

    def swap(rows: Array, round_: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = round_
        partners = jnp.where(rows > pivot, pivot - rows + samples, pivot - rows)
        coins = mix(jnp.maximum(rows, partners).astype(jnp.uint32) ^ salt).astype(jnp.int32)
        return jnp.where(coins < 0, partners, rows), None

    def loop(unroll: bool) -> Array:
        return lax.scan(swap, positions, (pivots, salts), unroll=unroll)[0]

    # A GPU wants one kernel, and a CPU compiles a loop sooner. Each row must be found once, not for each use.
    return lax.optimization_barrier(
        lax.platform_dependent(cpu=lambda: loop(False), default=lambda: loop(True))
    )
