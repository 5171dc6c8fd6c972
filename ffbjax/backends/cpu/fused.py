"""Calls to the kernels that run whole layers. `ffbjax.ops.fused` gives their operands."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ffbjax.backends import ffi


def _nets(*operands: Array) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(operand.shape[: operands[0].ndim - 2] for operand in operands))


def _forward(name: str, *operands: Array, outputs: int, scale: float) -> Array:
    nets = _nets(*operands)
    shapes = [(*nets, operands[0].shape[-2], outputs)]
    return ffi.call(f"ffbjax_cpu_{name}", operands, shapes, batch_axes=len(nets), scale=np.float64(scale))[0]


def _backward(name: str, *operands: Array, scale: float, to_inputs: bool) -> list[Array]:
    nets, (batch, size) = _nets(*operands), operands[0].shape[-2:]
    shapes = [
        (*nets, batch, size if to_inputs else 0),
        *((*nets, *w.shape[len(nets) :]) for w in operands[1:3]),
    ]
    return ffi.call(f"ffbjax_cpu_{name}", operands, shapes, batch_axes=len(nets), scale=np.float64(scale))


def _net(*operands: Array, scale: float) -> Array:
    return _forward("net", *operands, outputs=operands[3].shape[-1], scale=scale)


KERNELS: dict[str, Callable[..., Any]] = {"net": _net}
KERNELS |= {name: functools.partial(_forward, name) for name in ("stack", "bands")}
KERNELS |= {name: functools.partial(_backward, name) for name in ("stack_backward", "bands_backward")}
TARGETS = [f"ffbjax_cpu_{name}" for name in KERNELS]
