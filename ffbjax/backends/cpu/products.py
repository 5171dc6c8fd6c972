"""Calls to the kernels for products with codes. `ffbjax.ops.products` gives their operands."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ffbjax.backends import ffi


def _call(
    name: str,
    operands: Any,
    last: tuple[int, int],
    dtypes: Any,
    *,
    length: int,
    rounds: int,
    levels: NDArray,
    **more: Any,
) -> list[Array]:
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in operands))
    sizes: dict[str, Any] = {"length": np.int64(length), "rounds": np.int64(rounds), "levels": levels}
    shapes = [(*batch, *last)] * len(dtypes)
    return ffi.call(
        f"ffbjax_cpu_{name}", operands, shapes, dtypes=dtypes, batch_axes=len(batch), **sizes, **more
    )


def _score(*operands: Array, **options: Any) -> Array:
    vectors, packed, *_ = operands
    return _call("score", operands, (packed.shape[-2], vectors.shape[-2]), [np.float32], **options)[0]


def _combine(*operands: Array, **options: Any) -> Array:
    weights, _, roots, _ = operands
    return _call(
        "combine", operands, (weights.shape[-2], roots.shape[-1] * options["length"]), [np.float32], **options
    )[0]


def _nearest(*operands: Array, k: int, euclidean: bool, **options: Any) -> list[Array]:
    last, dtypes = (operands[0].shape[-2], k), [np.float32, np.int32]
    return _call("nearest", operands, last, dtypes, euclidean=np.bool_(euclidean), **options)


KERNELS: dict[str, Callable[..., Any]] = {"score": _score, "combine": _combine, "nearest": _nearest}
TARGETS = [f"ffbjax_cpu_{name}" for name in KERNELS]
