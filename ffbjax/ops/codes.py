"""Real rows to rotated, packed codes and back, as two primitives. docs/quantization.md defines the codes.

x and the signs are as in `ffbjax.ops.rotation`. Each run of x has whole bytes in `packed`, which is
(*keys, *rows, bytes), and the square root of its scale in `roots`, which is (*keys, *rows, runs). A back
end's kernels get any x but float64:

    encode(x, signs, *, length, levels, unbiased) -> packed, roots
    decode(packed, roots, signs, *, length, levels, dtype) -> x
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from ffbjax.backends.base import Backend
from ffbjax.ops import primitive, rotation
from ffbjax.ops.levels import levels
from ffbjax.ops.rotation import Rotation
from ffbjax.ops.signs import with_last_axes

CHUNK = 2**22  # numbers that plain JAX holds at once, where it could not hold those of every row


def encode(
    x: Array, keys: Array, *, spec: Rotation, rounds: int, bits: int, unbiased: bool, backend: str | None
) -> list[Array]:
    """The packed codes and root scales of each run. Like `jnp.round`, this has a derivative of zero."""

    def run(keys: Array, x: Array) -> list[Array]:
        operands = primitive.varying_alike(x, spec.draw(keys, rounds, x.shape[-1], backend))
        return encode_p.bind(*operands, spec=spec, bits=bits, unbiased=unbiased, backend=backend)

    return _by_key(run, spec, keys, lax.stop_gradient(x))


def decode(
    packed: Array,
    roots: Array,
    keys: Array,
    *,
    spec: Rotation,
    rounds: int,
    bits: int,
    dtype: Any,
    backend: str | None,
) -> Array:
    """The rows that codes stand for, saturated at the largest finite number of `dtype`."""

    def run(keys: Array, roots: Array, packed: Array) -> Array:
        operands = primitive.varying_alike(
            packed, roots, spec.draw(keys, rounds, roots.shape[-1] * spec.length, backend)
        )
        return decode_p.bind(*operands, spec=spec, bits=bits, dtype=jnp.dtype(dtype), backend=backend)

    return _by_key(run, spec, keys, roots.astype(scale_dtype(dtype)), packed)


def common_key(keys: Array, rows: Array) -> tuple[Array, Array]:
    """A key for each matrix of rows, and whether they all have theirs. A row of zeros goes with any key."""
    used = jnp.any(rows != 0, -1, keepdims=True)
    key = jnp.max(jnp.where(used, keys, 0), -2, keepdims=True)
    return key[..., 0, :], jnp.all(~used | (keys == key))


def room(spec: Rotation, size: int) -> int:
    """About how many numbers it takes to rotate a row by a key of its own."""
    return size + 2 * spec.length**3 * spec.dense


def _by_key(run: Callable[..., Any], spec: Rotation, keys: Array, *operands: Array) -> Any:
    """``run(keys, *operands)``. A short run's rotation is a matrix, so many rows share it if they can."""
    count, most = keys.size // 2, CHUNK // room(spec, 1)
    if not spec.dense or count <= most:
        return run(keys, *operands)

    def flat(*operands: Array) -> Any:
        *rows, own = (x.reshape(count, *x.shape[keys.ndim - 1 :]) for x in operands)
        key, shared = common_key(own, rows[0].reshape(count, -1))
        results = lax.cond(
            shared,
            lambda: run(key, *rows),
            lambda: lax.map(lambda row: run(*row), (own, *rows), batch_size=most),
        )
        return jax.tree.map(lambda y: y.reshape(*keys.shape[:-1], *y.shape[1:]), results)

    return primitive.keeping_batch_sharding(flat, operands[0].ndim - 1, *operands, keys)


def unpack(packed: Array, roots: Array, length: int, bits: int) -> Array:
    """Each code's level times its run's root, as (..., runs, length)."""
    codes = _regroup(packed.reshape(*roots.shape, bytes_per_run(length, bits)), 8, bits, length)
    table = np.concatenate([levels(bits), -levels(bits)]).astype(roots.dtype)
    return _look_up(table, codes.astype(jnp.int32)) * roots[..., None]


def bytes_per_run(length: int, bits: int) -> int:
    return -(-length * bits // 8)


def scale_dtype(dtype: Any) -> np.dtype:
    """What sums and scales are kept in, for real rows of this dtype."""
    return np.dtype(np.float64 if jnp.dtype(dtype).itemsize == 8 else np.float32)


def _encode(
    backend: Backend, devices: int, x: Array, signs: Array, *, spec: Rotation, bits: int, unbiased: bool
) -> Sequence[Array]:
    n, table = spec.length, levels(bits)
    if (kernel := backend.kernel("encode", x)) and not spec.dense and x.dtype != np.float64:
        return kernel(x, rotation.with_rows(signs, x), length=n, levels=table, unbiased=unbiased)

    *rows, size = x.shape
    # JAX 0.10 sums products very slowly on a CPU if the axis before theirs has length 1.
    runs = (x if size == n else x.reshape(*rows, size // n, n)).astype(scale_dtype(x.dtype))
    # A power of four brings each run near 1, so that no sum or square leaves the dtype's range.
    most = jnp.finfo(runs.dtype).maxexp // 2 - 1
    half = jnp.clip((jnp.frexp(jnp.max(jnp.abs(runs), -1))[1] - 1) >> 1, -most, most)
    near_one = (runs * _power_of_two(-2 * half, runs.dtype)[..., None]).reshape(x.shape)
    y = rotation.implement(backend, devices, near_one, signs, spec=spec, inverse=False).reshape(runs.shape)

    energy = jnp.sum(y * y, -1)
    index = _nearest(jnp.abs(y) * jnp.sqrt(n / energy)[..., None], table)
    level = _look_up(table.astype(y.dtype), index)
    products = jnp.sum(jnp.abs(y) * level, -1)
    scale = energy / products if unbiased else products / jnp.sum(level * level, -1)
    roots = jnp.where(energy == 0, 0, jnp.sqrt(scale) * _power_of_two(half, y.dtype))
    packed = _regroup(jnp.where(y < 0, index + len(table), index), bits, 8, bytes_per_run(n, bits))
    roots = jnp.where(jnp.isfinite(energy), roots, jnp.nan).reshape(*rows, size // n)
    return packed.reshape(*rows, size // n * packed.shape[-1]), roots


def _decode(
    backend: Backend,
    devices: int,
    packed: Array,
    roots: Array,
    signs: Array,
    *,
    spec: Rotation,
    bits: int,
    dtype: Any,
) -> Array:
    n, table = spec.length, levels(bits)
    if (kernel := backend.kernel("decode", roots)) and not spec.dense and dtype != np.float64:
        return kernel(packed, roots, rotation.with_rows(signs, roots), length=n, levels=table, dtype=dtype)

    shape = (*roots.shape[:-1], roots.shape[-1] * n)
    # A root on each side of the rotation, since their product may be out of range when the result is not.
    y = unpack(packed, roots, n, bits)
    x = rotation.implement(backend, devices, y.reshape(shape), signs, spec=spec, inverse=True)
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x.reshape(y.shape) * roots[..., None], -largest, largest).reshape(shape).astype(dtype)


def _power_of_two(exponent: Array, dtype: Any) -> Array:
    """Exactly, which `jnp.exp2` is not."""
    info = jnp.finfo(dtype)
    return lax.bitcast_convert_type(
        (exponent + info.maxexp - 1).astype(f"int{info.bits}") << info.nmant, dtype
    )


def _look_up(table: np.ndarray, index: Array) -> Array:
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _nearest(size: Array, table: np.ndarray) -> Array:
    """The index of the nearest level. A grid so fine that no cell holds two edges leaves one comparison."""
    edges = np.array([*(table[1:] + table[:-1]) / 2, np.inf], size.dtype)
    first = np.searchsorted(edges, np.arange(5 * len(table)) / len(table)).astype(np.uint8)
    cell = jnp.where(size < 5, size * len(table), len(first) - 1).astype(jnp.int32)  # NaN takes the last
    index = _look_up(first, cell)
    return index + (size > _look_up(edges[first], cell)).astype(jnp.uint8)


def _regroup(fields: Array, width: int, new_width: int, count: int) -> Array:
    """Cut a stream of fields of `width` bits, the lowest first, into `count` of `new_width` bits."""
    group = math.lcm(width, new_width)
    old, new = group // width, group // new_width
    *rows, size = fields.shape
    groups = -(-size // old)
    padded = jnp.pad(fields, [(0, 0)] * len(rows) + [(0, groups * old - size)]).reshape(*rows, groups, old)
    parts = jnp.unstack(padded, axis=-1)

    def field(start: int) -> Array:
        overlapping = range(start // width, (start + new_width - 1) // width + 1)
        shifts = {i: i * width - start for i in overlapping}
        moved = (parts[i] << shift if shift >= 0 else parts[i] >> -shift for i, shift in shifts.items())
        return functools.reduce(jnp.bitwise_or, moved) & 2**new_width - 1

    stacked = jnp.stack([field(start) for start in range(0, group, new_width)], -1)
    return stacked.reshape(*rows, groups * new)[..., :count]


def _codes_types(
    x: ShapedArray, signs: ShapedArray, *, spec: Rotation, bits: int, **params: Any
) -> list[ShapedArray]:
    runs = x.shape[-1] // spec.length
    packed = with_last_axes(x, 1, (runs * bytes_per_run(spec.length, bits),), np.uint8)
    return [packed, with_last_axes(x, 1, (runs,), scale_dtype(x.dtype))]


def _decoded_type(
    packed: ShapedArray, roots: ShapedArray, *_: Any, spec: Rotation, dtype: Any, **params: Any
) -> ShapedArray:
    return with_last_axes(packed, 1, (roots.shape[-1] * spec.length,), dtype)


def _decode_jvp(
    tangent: Array, packed: Array, roots: Array, signs: Array, *, dtype: Any, **params: Any
) -> Array:
    """Each run is proportional to the square of its root."""
    units = decode_p.bind(packed, jnp.ones_like(roots), signs, dtype=roots.dtype, **params)
    runs = units.reshape(*roots.shape, params["spec"].length) * (2 * roots * tangent)[..., None]
    return runs.reshape(units.shape).astype(dtype)


encode_p = primitive.define("ffbjax_encode", _codes_types, _encode, multiple_results=True)
decode_p = primitive.define("ffbjax_decode", _decoded_type, _decode)
ad.defjvp(decode_p, None, _decode_jvp, None)
for _prim in (encode_p, decode_p):
    batching.fancy_primitive_batchers[_prim] = functools.partial(rotation.batch, _prim)
