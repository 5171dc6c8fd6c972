"""`@` and `nearest` on checked codes: their shapes, dtypes, complex numbers and centres."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ffbjax.hadamard.coding import Arrays, Format, as_complex, as_real
from ffbjax.ops import products as ops
from ffbjax.ops.chunks import product


@functools.partial(jax.jit, static_argnums=(3, 4))
def matmul(form: Format, arrays: Arrays, other: Array, on_left: bool, backend: str | None) -> Array:
    """``other @ rows`` if `on_left`, or else ``rows @ other``."""
    shape = (*arrays.roots.shape[:-1], arrays.roots.shape[-1] * form.block)
    first, second = (other.shape, shape) if on_left else (shape, other.shape)
    if not other.ndim or first[-1] != second[max(-2, -len(second))]:
        raise ValueError(
            f"arrays of shapes {first} and {second} have no matrix product; their inner sizes must agree"
        )
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(form.dtype, other)
        other = other.astype(jnp.promote_types(dtype, jnp.float32))
    if len(shape) == 1 and on_left:  # a sum over the vector's elements
        return matmul(form, arrays, other.mT if other.ndim > 1 else other, False, backend).astype(dtype)

    vectors, arrays = _aligned(other if on_left or other.ndim == 1 else other.mT, arrays)
    y = _multiply(form, arrays, vectors, on_left, backend)
    if arrays.centre is not None:
        with jax.numpy_dtype_promotion("standard"):
            if on_left and arrays.centre.shape[-2] == 1:
                y += vectors.sum(-1, keepdims=True) * arrays.centre
            else:
                y += product(vectors, arrays.centre) if on_left else product(arrays.centre, vectors.mT)
    dropped = [-2] * (len(shape) == 1) + [-2 if on_left else -1] * (other.ndim == 1)
    return y.squeeze(dropped).astype(dtype)


def _multiply(form: Format, arrays: Arrays, vectors: Array, on_left: bool, backend: str | None) -> Array:
    if jnp.iscomplexobj(vectors):
        real, imaginary = (
            _multiply(form, arrays, part, on_left, backend) for part in (vectors.real, vectors.imag)
        )
        return real.astype(vectors.dtype) + 1j * imaginary.astype(vectors.dtype)
    run = functools.partial(_bind, ops.combine_p if on_left else ops.score_p, form, arrays, backend=backend)
    if not form.is_complex:
        return run(vectors)
    if on_left:
        return as_complex(run(vectors))
    zeros = jnp.zeros_like(vectors)
    return lax.complex(run(as_real(lax.complex(vectors, zeros))), run(as_real(lax.complex(zeros, vectors))))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def nearest(
    form: Format, arrays: Arrays, queries: Array, k: int, euclidean: bool, backend: str | None
) -> tuple[Array, Array]:
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(form.wide, queries)
    vectors, arrays = _aligned(queries.astype(dtype), arrays)
    centre = None if arrays.centre is None else arrays.centre.astype(dtype)
    if euclidean and centre is not None:
        vectors -= centre
    costs, indices = _bind(
        ops.nearest_p, form, arrays, as_real(vectors), k=k, euclidean=euclidean, backend=backend
    )
    values = jnp.sqrt(jnp.maximum(costs, 0)) if euclidean else -costs
    if not euclidean and centre is not None:
        values += product(vectors, centre.mT)
    return (values, indices) if queries.ndim > 1 else (values[..., 0, :], indices[..., 0, :])


def _aligned(vectors: Array, arrays: Arrays) -> tuple[Array, Arrays]:
    """All with one number of axes, at least two, and with nothing left for the seal to say."""
    key = jnp.expand_dims(arrays.key, range(arrays.key.ndim - 1, arrays.roots.ndim - 1))
    arrays, rank = (
        arrays._replace(roots=arrays.trusted_roots, key=key, seal=None),
        max(2, vectors.ndim, key.ndim),
    )
    vectors, arrays = jax.tree.map(lambda x: lax.broadcast_to_rank(x, rank), (vectors, arrays))
    batches = vectors.shape[:-2], arrays.roots.shape[:-2]
    if any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(*batches, strict=True)):
        raise ValueError(
            "the batch axes of the array, {}, and of the codes, {}, do not broadcast".format(*batches)
        )
    return vectors, arrays


def _bind(prim: Any, form: Format, arrays: Arrays, other: Array, **params: Any) -> Any:
    return ops.bind(
        prim, other, arrays.packed, arrays.roots.astype(other.dtype), arrays.key, **form.options, **params
    )
