"""How a fused primitive's operands are shared among nets and devices. `ffbjax.ops.fused` has their shapes."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ffbjax.backends.program import Devices


def nets_of(*operands: Any) -> tuple[int, ...]:
    """The shape of the population that these operands describe together."""
    rank = operands[2].ndim - 4
    return jnp.broadcast_shapes(*(operand.shape[:rank] for operand in operands))


def for_each_net(*operands: Array) -> list[Array]:
    """The operands with nothing left to broadcast along the axes of nets."""
    nets = nets_of(*operands)
    return [jnp.broadcast_to(operand, (*nets, *operand.shape[len(nets) :])) for operand in operands]


def count_shares(devices: int, nets: Sequence[int], batch: Sequence[int]) -> int:
    """Into how many shares to cut a batch of this shape, so that XLA can split a kernel over them.

    A share counts as a net, and so has its own copy of the parameters. A program that plainly shards its
    nets, and not its batch, is spared those copies.
    """
    samples = math.prod(batch)
    if (shares := math.gcd(samples, devices)) > 1 and isinstance(devices, Devices):
        sharded = devices.sharded_sizes()
        if sharded & {*nets, math.prod(nets)} and not sharded & {*batch, samples}:
            return 1
    return shares


def for_kernel(devices: int, *operands: Array) -> list[Array]:
    """The operands with one batch axis, which a kernel needs, and one more axis of nets for its shares."""
    rank = operands[2].ndim - 4
    inputs, first, second, *rest = operands
    batch = inputs.shape[rank:-1]
    shares = count_shares(devices, nets_of(*operands), batch)
    inputs, *rest = (
        x.reshape(*x.shape[:rank], shares, math.prod(batch) // shares, x.shape[-1]) for x in (inputs, *rest)
    )
    return [inputs, jnp.expand_dims(first, rank), jnp.expand_dims(second, rank), *rest]
