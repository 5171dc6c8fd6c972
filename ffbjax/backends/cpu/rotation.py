"""Calls to the kernels for rotations and their codes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ffbjax.backends import ffi
from ffbjax.backends.base import Factor
from ffbjax.backends.cpu import factors


def draw_signs(keys: Array, *, rounds: int, words: int) -> Array:
    return ffi.call(
        "ffbjax_cpu_signs", [keys], [(*keys.shape[:-1], rounds, words)], batch_axes=keys.ndim - 1
    )[0]


def rotate(x: Array, signs: Array, *, length: int, factor: Factor | None, inverse: bool) -> Array:
    (y,) = ffi.call(
        "ffbjax_cpu_rotate",
        [x, signs],
        [x.shape],
        batch_axes=signs.ndim - 2,
        in_place=True,
        length=np.int64(length),
        order=np.int64(factor.order if factor else 1),
        factor=factors.packed(factor, x.dtype),
        inverse=np.bool_(inverse),
    )
    return y


def encode(x: Array, signs: Array, *, length: int, levels: NDArray, unbiased: bool) -> list[Array]:
    *rows, size = x.shape
    runs, bits = size // length, len(levels).bit_length()
    return ffi.call(
        "ffbjax_cpu_encode",
        [x, signs],
        [(*rows, runs * -(-length * bits // 8)), (*rows, runs)],
        dtypes=[np.uint8, np.float32],
        batch_axes=signs.ndim - 2,
        length=np.int64(length),
        levels=levels,
        unbiased=np.bool_(unbiased),
    )


def decode(packed: Array, roots: Array, signs: Array, *, length: int, levels: NDArray, dtype: Any) -> Array:
    (x,) = ffi.call(
        "ffbjax_cpu_decode",
        [packed, roots, signs],
        [(*roots.shape[:-1], roots.shape[-1] * length)],
        dtypes=[dtype],
        batch_axes=signs.ndim - 2,
        length=np.int64(length),
        levels=levels,
        largest=np.float32(jnp.finfo(dtype).max),
    )
    return x


TARGETS = ["ffbjax_cpu_signs", "ffbjax_cpu_rotate", "ffbjax_cpu_encode", "ffbjax_cpu_decode"]
KERNELS: dict[str, Callable[..., Any]] = {
    "signs": draw_signs,
    "rotate": rotate,
    "encode": encode,
    "decode": decode,
}
