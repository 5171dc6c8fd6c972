"""The transform as a linear primitive."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching

from ffbjax.backends.base import Backend, Transform
from ffbjax.ops import primitive
from ffbjax.ops.orders import Order, reorder


def transform(
    x: Array, spec: Transform, *, axis: int = -1, order: Order = "natural", backend: str | None = None
) -> Array:
    """Apply `spec` to each run along an axis of a floating or complex array."""
    return transform_p.bind(x, spec=spec, axis=axis % x.ndim, order=order, backend=backend)


def _implement(
    backend: Backend, devices: int, x: Array, *, spec: Transform, axis: int, order: Order
) -> Array:
    if x.size == 0:
        return x
    if devices > 1 and not backend.splits_any_axis:
        rows = jnp.moveaxis(x, axis, -1)
        runs = rows.reshape(*rows.shape[:-1], -1, spec.order * spec.length)  # devices may share these too
        y = jnp.moveaxis(backend.transform(runs, x.ndim, spec).reshape(rows.shape), -1, axis)
    else:
        y = backend.transform(x, axis, spec)
    return reorder(y, order, axis=axis, length=spec.length)


def _transpose(cotangent: Array, x: Any, *, spec: Transform, **params: Any) -> list[Array]:
    return [transform_p.bind(cotangent, spec=spec.transposed, **params)]


def _batch(operands: Any, mapped: Any, *, axis: int, **params: Any) -> tuple[Array, int]:
    (x,), (position,) = operands, mapped
    return transform_p.bind(x, axis=axis + (position <= axis), **params), position


transform_p = primitive.define(
    "ffbjax_wht",
    lambda x, **params: x.update(weak_type=False),
    _implement,
    length=lambda x, spec, **params: spec.length,
)
ad.deflinear2(transform_p, _transpose)
batching.primitive_batchers[transform_p] = _batch
