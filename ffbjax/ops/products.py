"""Products with coded rows, and the nearest of them, as primitives that never hold all the rows decoded.

The operands are the other side, in the dtype of the roots, and then `packed` (*batch, rows, bytes), `roots`
(*batch, rows, runs) and `keys` (*batch, rows or 1, 2), as in `ffbjax.ops.codes`. Batch axes of size 1
broadcast. A back end's kernels get them in float32, with no empty axis, and the options `length`, `rounds`
and `levels`:

    score(vectors (*batch, count, size), ...) -> (*batch, rows, count)
    combine(weights (*batch, count, rows), ...) -> (*batch, count, size)
    nearest(vectors (*batch, count, size), ..., k, euclidean) -> costs and indices, (*batch, count, k)

A cost is a squared distance, or else minus a product. Costs rise, with NaN last.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from ffbjax.backends.base import Backend
from ffbjax.ops import chunks, codes, primitive
from ffbjax.ops.levels import levels
from ffbjax.ops.rotation import Rotation


def bind(prim: Primitive, *operands: Array, **params: Any) -> Any:
    """With `spec`, `rounds`, `bits` and `backend`, and for `nearest_p` also `k` and `euclidean`."""
    return prim.bind(*primitive.varying_alike(*operands), **params)


def _batch_shape(operands: Sequence[Any]) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(x.shape[:-2] for x in operands))


def _run(
    name: str, backend: Backend, *operands: Array, spec: Rotation, rounds: int, bits: int, **more: Any
) -> Any:
    other, packed, roots, keys = operands
    if (kernel := backend.kernel(name, roots)) and not spec.dense and roots.dtype == np.float32:
        return kernel(*operands, length=spec.length, rounds=rounds, levels=levels(bits), **more)
    rows = chunks.Rows(backend, packed, roots, keys, spec, rounds, bits)
    return rows.read_by(functools.partial(getattr(chunks, name), other, **more), _batch_shape(operands))


def _run_together(name: str, backend: Backend, other: Array, *coded: Array, **params: Any) -> Any:
    """On one device. Vectors that share their codes go together, so that the codes are read once.

    Otherwise the codes keep their shape: before a reshape, XLA would repeat an update of a cache on a copy.
    """
    rank = other.ndim - 2
    shared = [axis for axis, size in enumerate(_batch_shape(coded)) if size == 1 < other.shape[axis]]
    together = jnp.moveaxis(other, shared, range(rank - len(shared), rank))
    together = together.reshape(*together.shape[: rank - len(shared)], -1, other.shape[-1])

    def apart(y: Array) -> Array:
        at = y.ndim - (1 if name == "score" else 2)
        y = y.reshape(*y.shape[:at], *(other.shape[axis] for axis in [*shared, -2]), *y.shape[at + 1 :])
        return jnp.moveaxis(y, range(at, at + len(shared)), shared)

    return jax.tree.map(apart, _run(name, backend, together, *(x.squeeze(shared) for x in coded), **params))


def _run_in_shares(
    name: str, backend: Backend, devices: int, other: Array, *coded: Array, **params: Any
) -> Any:
    """Each device's share of the rows is one more matrix, so that XLA can leave it where it is."""
    rows = coded[0].shape[-2]
    each = rows // math.gcd(rows, devices)
    coded = tuple(x.reshape(*x.shape[:-2], -1, min(each, x.shape[-2]), x.shape[-1]) for x in coded)
    if name == "combine":
        weights = jnp.swapaxes(other.reshape(*other.shape[:-1], -1, each), -3, -2)
        return _run(name, backend, weights, *coded, **params).sum(-3)
    if name == "score":
        scores = _run(name, backend, other[..., None, :, :], *coded, **params)
        return scores.reshape(*scores.shape[:-3], rows, -1)
    k = params.pop("k")
    costs, indices = _run(name, backend, other[..., None, :, :], *coded, k=min(k, each), **params)
    indices += each * jax.lax.broadcasted_iota(jnp.int32, indices.shape, indices.ndim - 3)
    return chunks.least(
        k, *(x.swapaxes(-3, -2).reshape(*x.shape[:-3], x.shape[-2], -1) for x in (costs, indices))
    )


def _define(name: str, types: Callable[..., Any]) -> Primitive:
    def implement(backend: Backend, devices: int, *operands: Array, **params: Any) -> Any:
        if not all(x.size for x in operands):
            results = types(*map(jax.typeof, operands), **params)
            return jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), results)
        if devices > 1:
            return _run_in_shares(name, backend, devices, *operands, **params)
        return _run_together(name, backend, *operands, **params)

    def length(*operands: ShapedArray, spec: Rotation, **params: Any) -> int:
        return spec.length

    prim = primitive.define(
        f"ffbjax_{name}", types, implement, multiple_results=name == "nearest", length=length
    )
    batching.primitive_batchers[prim] = functools.partial(primitive.batch_in_front, prim)
    return prim


def _type(operands: Sequence[ShapedArray], last: tuple[int, int], rows: Any = None) -> ShapedArray:
    """Explicit shardings of the batch carry over. `rows` is that of the next axis."""
    batch = _batch_shape(operands)
    sharding = primitive.joint_sharding([*operands[1:], operands[0]], len(batch), rows, None)
    return operands[0].update(shape=(*batch, *last), sharding=sharding, weak_type=False)


def _scores_type(*operands: ShapedArray, **params: Any) -> ShapedArray:
    vectors, packed, *_ = operands
    return _type(operands, (packed.shape[-2], vectors.shape[-2]), packed.sharding.spec[-2])


def _sums_type(*operands: ShapedArray, spec: Rotation, **params: Any) -> ShapedArray:
    return _type(operands, (operands[0].shape[-2], operands[2].shape[-1] * spec.length))


def _nearest_types(*operands: ShapedArray, k: int, **params: Any) -> list[ShapedArray]:
    costs = _type(operands, (operands[0].shape[-2], k))
    return [costs, costs.update(dtype=np.dtype(np.int32))]


score_p = _define("score", _scores_type)
combine_p = _define("combine", _sums_type)
nearest_p = _define("nearest", _nearest_types)


def _along_other(prim: Primitive, tangent: Array, other: Array, *coded: Array, **params: Any) -> Array:
    return prim.bind(tangent, *coded, **params)


def _along_roots(prim: Primitive, tangent: Array, other: Array, *coded: Array, **params: Any) -> Array:
    """Only this derivative, which `quantize` stops, decodes the rows."""
    packed, roots, keys = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (*_batch_shape(coded), *x.shape[-2:])), coded
    )
    keys = keys[..., 0, :] if keys.shape[-2] == 1 else keys
    rows = jax.jvp(
        lambda roots: codes.decode(packed, roots, keys, dtype=roots.dtype, **params), [roots], [tangent]
    )[1]
    return chunks.product(rows, other.mT) if prim is score_p else chunks.product(other, rows)


def _transpose(prim: Primitive, cotangent: Any, other: Any, *coded: Array, **params: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * 4
    if prim is score_p:
        return [primitive.sum_to(combine_p.bind(cotangent.mT, *coded, **params), other.aval), *[None] * 3]
    return [primitive.sum_to(score_p.bind(cotangent, *coded, **params).mT, other.aval), *[None] * 3]


def _no_derivative(*_: Any, **params: Any) -> Any:
    raise TypeError(
        "nearest has no derivative; give it jax.lax.stop_gradient(queries), "
        "and compute the distances from dequantize(codes[indices])"
    )


ad.primitive_jvps[nearest_p] = _no_derivative
for _prim in (score_p, combine_p):
    ad.defjvp(
        _prim, functools.partial(_along_other, _prim), None, functools.partial(_along_roots, _prim), None
    )
    ad.primitive_transposes[_prim] = functools.partial(_transpose, _prim)
