"""Rounds of sign flips and transforms along the last axis, as a linear primitive.

x is (*keys, *rows, size), and its signs are (*keys, rounds, words), as `ffbjax.ops.signs` packs them. A back
end's kernel gets a real x, and signs with a 1 for each axis of rows:

    rotate(x, signs, *, length, factor, inverse) -> y
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from ffbjax.backends.base import Backend, Transform
from ffbjax.ops import primitive
from ffbjax.ops import signs as packed_signs


@dataclasses.dataclass(frozen=True)
class Rotation:
    """What is done to each run of `length` elements. docs/rotation.md defines the maps.

    Attributes:
        factored: If a Hadamard factor is used, the transforms whose Kronecker product ends a round.
            Without one, a round transforms one or two windows whose length is a power of two.
        dense: Whether the last round's words stand for a uniformly random matrix, which is the whole map.
    """

    length: int
    factored: tuple[Transform, ...] = ()
    dense: bool = False

    def draw(self, keys: Array, rounds: int, size: int, backend: str | None) -> Array:
        """The signs that keys stand for, given the size of the whole axis."""
        if self.dense:  # one row more than there are rounds, so that even one round gets whole hashes
            return packed_signs.draw(keys, rounds + 1, 32 * self.length**2, backend=backend)
        return packed_signs.draw(keys, rounds, size, backend=backend)


def rotate(x: Array, signs: Array, spec: Rotation, *, inverse: bool, backend: str | None = None) -> Array:
    """Apply `spec`, or its inverse, to each run along the last axis of a floating or complex array."""
    return rotate_p.bind(*primitive.varying_alike(x, signs), spec=spec, inverse=inverse, backend=backend)


def implement(
    backend: Backend, devices: int, x: Array, signs: Array, *, spec: Rotation, inverse: bool
) -> Array:
    """`rotate` on a back end, from a fused kernel if it has one."""
    if x.size == 0:
        return x
    if jnp.iscomplexobj(x):
        run = functools.partial(implement, backend, devices, signs=signs, spec=spec, inverse=inverse)
        return lax.complex(run(x.real), run(x.imag))
    if (kernel := backend.kernel("rotate", x)) and not spec.dense and len(spec.factored) < 2:
        factor = next(((part.transposed if inverse else part).factor for part in spec.factored), None)
        return kernel(x, with_rows(signs, x), length=spec.length, factor=factor, inverse=inverse)

    runs = x.reshape(*x.shape[:-1], x.shape[-1] // spec.length, spec.length)
    runs = runs.astype(jnp.float32) if x.dtype.itemsize == 2 else runs  # round once, at the end
    # Runs whose sums could overflow are shrunk by a power of two meanwhile.
    headroom = 2.0 ** (spec.length.bit_length() + 2)
    huge = jnp.max(abs(runs), -1, keepdims=True) > float(jnp.finfo(runs.dtype).max) / headroom
    gains = jnp.where(huge, headroom, 1).astype(runs.dtype)
    y = (_multiply if spec.dense else functools.partial(_rounds, backend))(runs / gains, signs, spec, inverse)
    return (y * gains).reshape(x.shape).astype(x.dtype)


def with_rows(signs: Array, x: Array) -> Array:
    """The signs with a 1 for each axis of x's rows."""
    return jnp.expand_dims(signs, range(signs.ndim - 2, x.ndim - 1))


def _rounds(backend: Backend, runs: Array, signs: Array, spec: Rotation, inverse: bool) -> Array:
    n, size = spec.length, math.prod(runs.shape[-2:])
    window = n if spec.factored else 1 << n.bit_length() - 1
    parts = spec.factored or (Transform(window, window**-0.5),)

    def transform(y: Array) -> Array:
        cut = y.reshape(*y.shape[:-1], *(part.order * part.length for part in parts))
        for axis, part in enumerate(parts, y.ndim - 1):
            cut = backend.transform(cut, axis, part.transposed if inverse else part)
        return cut.reshape(y.shape)

    def step(negative: Array, start: int, y: Array) -> Array:
        own, flipped = y[..., start : start + window], negative[..., start : start + window]
        own = transform(own) if inverse else own
        own = jnp.where(flipped, -own, own)
        return jnp.concatenate(
            [y[..., :start], own if inverse else transform(own), y[..., start + window :]], -1
        )

    def mix_ends(y: Array) -> Array:
        first, middle, last = jnp.split(y, [n - window, window], -1)
        return jnp.concatenate([(first + last) * 0.5**0.5, middle, (first - last) * 0.5**0.5], -1)

    steps: list[Callable[[Array], Array]] = []
    for row in jnp.unstack(packed_signs.unpack(with_rows(signs, runs[..., 0]), size), axis=-2):
        on_window = functools.partial(step, row.reshape(*row.shape[:-1], *runs.shape[-2:]))
        steps.append(functools.partial(on_window, 0))
        steps += [functools.partial(on_window, n - window), mix_ends] if window < n else []
    return functools.reduce(lambda y, f: f(y), reversed(steps) if inverse else steps, runs)


def _multiply(runs: Array, signs: Array, spec: Rotation, inverse: bool) -> Array:
    matrix = _uniform_matrix(signs[..., -1, : spec.length**2], spec.length, runs.dtype)
    keys = tuple(range(matrix.ndim - 2))
    contraction = (((runs.ndim - 1,), (len(keys) + (not inverse),)), (keys, keys))
    return lax.dot_general(runs, matrix, contraction, precision=lax.Precision.HIGHEST)


def _uniform_matrix(words: Array, n: int, dtype: Any) -> Array:
    """A product of n reflections: the k-th takes axis k to a random direction among axes k and up.

    Unlike the QR decomposition of a normal matrix, it never magnifies one platform's rounding errors.
    """
    shape = (*words.shape[:-1], n, n)
    uniform = ((words >> 8 | 1).astype(dtype) * 2.0**-23 - 1).reshape(shape)  # exact, and never 0 or ±1
    normal, eye = jnp.triu(lax.erf_inv(uniform)), jnp.broadcast_to(jnp.eye(n, dtype=dtype), shape)
    sides = jnp.sign(jnp.diagonal(uniform, axis1=-2, axis2=-1))[..., None, :]
    mirrors = normal / jnp.linalg.norm(normal, axis=-1, keepdims=True) + sides * eye
    mirrors /= jnp.linalg.norm(mirrors, axis=-1, keepdims=True)
    product = eye[..., None, :, :] - 2 * mirrors[..., :, None] * mirrors[..., None, :]
    while (count := product.shape[-3]) > 1:
        left, right = product[..., : count - 1 : 2, :, :], product[..., 1::2, :, :]
        pairs = jnp.matmul(left, right, precision=lax.Precision.HIGHEST)
        product = jnp.concatenate([pairs, product[..., count - count % 2 :, :, :]], -3)
    return -sides * product[..., 0, :, :]


def batch(prim: Primitive, axis_data: Any, operands: Any, mapped: Any, **params: Any) -> tuple[Any, Any]:
    """For a primitive whose last operand is signs: a mapped axis is one more of keys, or else of rows."""
    if all(axis is None for axis in mapped):
        results, position = prim.bind(*operands, **params), None
    else:
        shared = mapped[-1] is None
        position = operands[-1].ndim - 2 if shared else 0
        moved = [
            jnp.moveaxis(
                batching.bdim_at_front(x, axis, axis_data.size, axis_data.explicit_mesh_axis), 0, position
            )
            for x, axis in zip(operands[:-1], mapped[:-1], strict=True)
        ]
        results = prim.bind(
            *moved, operands[-1] if shared else jnp.moveaxis(operands[-1], mapped[-1], 0), **params
        )
    return results, [position] * len(results) if prim.multiple_results else position


def _transpose(cotangent: Any, x: Any, signs: Array, *, inverse: bool, **params: Any) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    return [rotate_p.bind(cotangent, signs, inverse=not inverse, **params), None]


def _rotated_type(
    x: jax.core.ShapedArray, signs: jax.core.ShapedArray, **params: Any
) -> jax.core.ShapedArray:
    return x.update(weak_type=False)


rotate_p = primitive.define("ffbjax_rotate", _rotated_type, implement)
ad.defjvp(rotate_p, lambda tangent, x, signs, **params: rotate_p.bind(tangent, signs, **params), None)
ad.primitive_transposes[rotate_p] = _transpose
batching.fancy_primitive_batchers[rotate_p] = functools.partial(batch, rotate_p)
