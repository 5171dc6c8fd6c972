"""The public operations: they check shapes, settle types, and bind the primitive."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Inexact, Shaped

from ffbjax import checks
from ffbjax.backends import BackendName, check_name
from ffbjax.local.fields import Fields, geometry_of
from ffbjax.ops.local import primitive
from ffbjax.ops.primitive import keeping_batch_sharding

Input = Shaped[ArrayLike, "*batch_and_input"]
Output = Shaped[ArrayLike, "*batch_and_output"]
Weights = Shaped[ArrayLike, "*weights"]
Precision = str | lax.Precision | None


def mul(
    x: Input,
    w: Weights,
    fields: Fields,
    *,
    precision: Precision = "highest",
    backend: BackendName | None = None,
) -> Inexact[Array, "*batch_and_output"]:
    """Multiply: `y[p, k] = Σ_t w[p, k, t] · x[p · step + t · dilation]`, a correlation with no flip.

    Args:
        x: `(*batch, *fields.input_shape)`.
        w: `fields.weight_shape`.
        fields: The geometry.
        precision: As in `jax.numpy.dot`. "default" lets a GPU or TPU round float32 factors to fewer bits.
        backend: None picks the fastest for the platform. A named one runs or raises. "cpu" has kernels for
            local fields, and the others run them as XLA operations.

    Returns:
        `(*batch, *fields.output_shape)`.

    >>> mul([1, 2, 3, 4], [[[1, 10]]], Fields(4, 2, step=2, shared=True))
    Array([[21.],
           [43.]], dtype=float32)
    """
    x = checks.batched("x", x, fields.input_shape)
    return _product("y", x, _weights(w, fields), fields, precision, backend)


def mult(
    y: Output,
    w: Weights,
    fields: Fields,
    *,
    precision: Precision = "highest",
    backend: BackendName | None = None,
) -> Inexact[Array, "*batch_and_input"]:
    """Multiply by the transpose: `⟨x, mult(y, w)⟩ = ⟨mul(x, w), y⟩`. Overlapping windows add.

    `y` is `(*batch, *fields.output_shape)`, and the result is `(*batch, *fields.input_shape)`. The options
    are those of `mul`.

    >>> mult([[1], [2]], [[[1, 10]]], Fields(3, 2, shared=True))
    Array([ 1., 12., 20.], dtype=float32)
    """
    y = checks.batched("y", y, fields.output_shape)
    return _product("x", y, _weights(w, fields), fields, precision, backend)


def outp(
    x: Input,
    y: Output,
    fields: Fields,
    *,
    precision: Precision = "highest",
    backend: BackendName | None = None,
) -> Inexact[Array, "*weights"]:
    """The outer product, in the shape of the weights: `⟨w, outp(x, y)⟩ = ⟨mul(x, w), y⟩`.

    It sums over the batch axes, which `x` and `y` must have alike, and over positions that share a weight.
    The options are those of `mul`.

    >>> outp([1, 2, 3, 4], [[1], [2]], Fields(4, 2, step=2, shared=True))
    Array([[[ 7., 10.]]], dtype=float32)
    """
    x, y = checks.batched("x", x, fields.input_shape), checks.array("y", y, to_float=True)
    expected = (*x.shape[: -len(fields.input_shape)], *fields.output_shape)
    if y.shape != expected:
        raise ValueError(f"y must have shape {expected}, to go with x of shape {x.shape}; got {y.shape}.")
    return _product("w", x, y, fields, precision, backend)


def patches(x: Input, fields: Fields) -> Shaped[Array, "*batch_and_windows"]:
    """The windows themselves, `(*batch, *fields.positions, *fields.field_shape)`, in the type of `x`.

    >>> patches([1, 2, 3, 4], Fields(4, 3))
    Array([[1, 2, 3],
           [2, 3, 4]], dtype=int32)
    """
    return _patches(checks.batched("x", checks.array("x", x), fields.input_shape), fields)


def _weights(w: ArrayLike, fields: Fields) -> Array:
    w = checks.array("w", w, to_float=True)
    if w.shape != fields.weight_shape:
        raise ValueError(f"w must have shape {fields.weight_shape} (fields.weight_shape); got {w.shape}.")
    return w


def _product(
    result: primitive.Role,
    data: Array,
    other: Array,
    fields: Fields,
    precision: Precision,
    backend: str | None,
) -> Array:
    check_name(backend)
    return _in_one_type(result, data, other, fields, _precision(precision), backend)


def _precision(precision: Precision) -> Precision:
    """A kernel ignores `precision`, but a mistake in it must not wait for another platform to show."""
    if isinstance(precision, str) and precision not in lax.DotAlgorithmPreset.__members__:
        return lax.Precision(precision)
    return precision


@partial(jax.jit, static_argnames=("result", "precision", "backend"))
def _in_one_type(
    result: primitive.Role,
    data: Array,
    other: Array,
    fields: Fields,
    precision: Precision,
    backend: str | None,
) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(data, other, float)
    wide = _accumulator(dtype)
    geometry = geometry_of(fields)
    bind = partial(primitive.bind, result=result, geometry=geometry, precision=precision, backend=backend)
    batch_rank = 0 if result == "w" else len(primitive.batch_shape(data, result, geometry))
    return keeping_batch_sharding(bind, batch_rank, data.astype(wide), other.astype(wide)).astype(dtype)


@jax.jit
def _patches(x: Array, fields: Fields) -> Array:
    rank = len(fields.axes)
    batch_rank = x.ndim - rank

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * batch_rank + [axis.padding for axis in fields.axes])
        for index, axis in enumerate(fields.axes):
            cells = (
                axis.step * jnp.arange(axis.positions)[:, None] + axis.dilation * jnp.arange(axis.field)[None]
            )
            x = jnp.take(x, cells, axis=batch_rank + index, mode="clip")
            x = jnp.moveaxis(x, batch_rank + index + 1, -1)
        return x

    # The gradient adds overlapping windows, so it too needs the wide type.
    return keeping_batch_sharding(cut, batch_rank, x.astype(_accumulator(x.dtype))).astype(x.dtype)


def _accumulator(dtype: jnp.dtype) -> jnp.dtype:
    """Floats narrower than float32 are summed in float32 and rounded once."""
    return jnp.dtype(jnp.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype
