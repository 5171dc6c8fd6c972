"""The Walsh-Hadamard transform and its inverse."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Inexact, Shaped
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ffbjax import backends, checks, ops
from ffbjax.backends import BackendName, Factor, Transform
from ffbjax.hadamard import lengths
from ffbjax.ops.orders import Order
from ffbjax.ops.primitive import explicit_sharding

Norm = Literal["ortho", "backward", "forward"]


def wht(
    x: Shaped[ArrayLike, "*shape"],
    *,
    axis: int | Sequence[int] = -1,
    norm: Norm = "ortho",
    order: Order = "natural",
    block: int | None = None,
    factor: Shaped[ArrayLike, "m m"] | None = None,
    backend: BackendName | None = None,
) -> Inexact[Array, "*shape"]:
    """The Walsh-Hadamard transform: ``kron(F, H) @ x / sqrt(n)`` along an axis, in O(n log n).

    H is Sylvester's matrix, ``H[i, j] = (-1) ** popcount(i & j)``. F is 1 when the length n is a power
    of two. For n = m · 2^k it is a built-in m × m Hadamard matrix, or `factor`.

    >>> wht(jnp.array([1, 2, 3, 4]), norm="backward")
    Array([10., -2., -4.,  0.], dtype=float32)

    Args:
        x: Floating and complex dtypes are kept, and 16-bit sums are taken in float32. Booleans and
            integers become the default floating dtype.
        axis: The axis to transform, or several.
        norm: As in `numpy.fft`: "ortho" scales by 1/sqrt(n), "backward" by 1, and "forward" by 1/n.
        order: Of the outputs, for powers of two: "natural" (Hadamard's), "sequency" (Walsh's: by the
            number of sign changes) or "dyadic" (Paley's).
        block: Transform each run of this many elements on its own. It then stands for n above.
        factor: Your own Hadamard matrix F, of ±1. It need not be symmetric.
        backend: None picks the fastest for the platform. A named one runs or raises.

    Raises:
        ValueError: If there is no matrix of this length. Nothing is ever padded. `rotate` takes any length.
    """
    return _transform(x, axis, norm, order, block, factor, backend, inverse=False)


def iwht(
    y: Shaped[ArrayLike, "*shape"],
    *,
    axis: int | Sequence[int] = -1,
    norm: Norm = "ortho",
    order: Order = "natural",
    block: int | None = None,
    factor: Shaped[ArrayLike, "m m"] | None = None,
    backend: BackendName | None = None,
) -> Inexact[Array, "*shape"]:
    """The inverse of `wht` with the same options.

    >>> iwht(jnp.array([10, -2, -4, 0]), norm="backward")
    Array([1., 2., 3., 4.], dtype=float32)
    """
    return _transform(y, axis, norm, order, block, factor, backend, inverse=True)


def wht_step(
    x: Shaped[ArrayLike, "*shape"], *, axis: int = -1, norm: Norm = "ortho"
) -> Inexact[Array, "*shape"]:
    """One out-of-place step: neighbours' sums go to the lower half, and their differences to the upper.

    On a length of 2^k, k steps are `wht` with the same `norm`. Any even length can take a step.

    >>> wht_step(jnp.array([1, 2, 3, 4]), norm="backward")
    Array([ 3.,  7., -1., -1.], dtype=float32)
    """
    x = as_inexact(x)
    axis = normalize_axis_index(axis, x.ndim)
    checks.choice("norm", norm, get_args(Norm))
    if x.shape[axis] % 2:
        raise ValueError(f"a step pairs neighbours, so axis {axis} needs an even length, not {x.shape[axis]}")
    return _step(x, axis, norm)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _step(x: Array, axis: int, norm: Norm) -> Array:
    pairs = x.reshape(*x.shape[:axis], x.shape[axis] // 2, 2, *x.shape[axis + 1 :])
    halves = jnp.swapaxes(wht(pairs, axis=axis + 1, norm=norm, backend="butterfly"), axis, axis + 1)
    return halves.reshape(x.shape, out_sharding=explicit_sharding(x))


def hadamard_matrix(n: int, *, order: Order = "natural", dtype: DTypeLike = float) -> Shaped[Array, "n n"]:
    """The matrix M of ±1 for which ``wht(x, norm="backward", order=order)`` is ``M @ x``.

    >>> hadamard_matrix(4, order="sequency", dtype=int)
    Array([[ 1,  1,  1,  1],
           [ 1,  1, -1, -1],
           [ 1, -1, -1,  1],
           [ 1, -1,  1, -1]], dtype=int32)
    """
    if not jnp.issubdtype(dtype, jnp.signedinteger) and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype={np.dtype(dtype)} cannot hold -1; choose a signed or floating one")
    n = checks.integer("n", n)
    checks.choice("order", order, get_args(Order))
    plan(n, "backward", order, None, None, inverse=False)  # refuse before filling n² cells
    size = n * n * (8 + jax.dtypes.canonicalize_dtype(dtype).itemsize)  # with the identity and its transform
    checks.fits_in_memory(
        f"a Hadamard matrix of length {n:,}", size, "wht multiplies by it without making it"
    )
    return wht(jnp.eye(n, dtype=jnp.float32), axis=0, norm="backward", order=order).round().astype(dtype)


def as_inexact(x: Any) -> Array:
    """An array of a dtype that the transform keeps."""
    x = checks.array("x", x, to_float=True)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x.astype(float)
    if x.dtype.itemsize < 2:
        raise TypeError(f"{x.dtype} is too narrow to hold a transform; convert to bfloat16 or float32 first")
    return x


def _transform(
    x: Any, axis: Any, norm: Norm, order: Order, block: Any, factor: Any, backend: Any, *, inverse: bool
) -> Array:
    x = as_inexact(x)
    backends.check_name(backend)
    axes = normalize_axis_tuple(axis, x.ndim, "axis")
    checks.choice("norm", norm, get_args(Norm))
    checks.choice("order", order, get_args(Order))
    block = None if block is None else checks.integer("block", block)
    factor = None if factor is None else lengths.checked_factor(factor)
    plans = tuple((axis, plan(x.shape[axis], norm, order, block, factor, inverse=inverse)) for axis in axes)
    # Inside a program there is no inner jit, which would hide from the kernel whether it may overwrite x.
    return (_run if isinstance(x, jax.core.Tracer) else _run_compiled)(x, plans, order, backend)


@functools.lru_cache(maxsize=1024)
def plan(
    size: int, norm: Norm, order: Order, block: int | None, factor: Factor | None, *, inverse: bool
) -> Transform:
    """What to do along one axis, once the options are known to make sense for its size."""
    n = lengths.run_length(size, block)
    if order != "natural" and (factor or not lengths.is_power_of_two(n)):
        given = "with a factor" if factor else f"for length {n}"
        raise ValueError(
            f"order={order!r} has no meaning {given}, only for powers of two; use order='natural'"
        )
    if factor and (n % factor.order or not lengths.is_power_of_two(n // factor.order)):
        raise ValueError(
            f"a factor of order {factor.order} suits lengths {factor.order} · 2^k, and {n} is none"
        )

    factor = factor or lengths.built_in_factor(n)
    scale = 1 / math.sqrt(n) if norm == "ortho" else 1 / n if (norm == "forward") != inverse else 1.0
    spec = Transform(n // factor.order if factor else n, scale, factor)
    return spec.transposed if inverse else spec


def _run(x: Array, plans: tuple[tuple[int, Transform], ...], order: Order, backend: str | None) -> Array:
    y = x.astype(jnp.float32) if len(plans) > 1 and x.dtype.itemsize == 2 else x  # round once, at the end
    for axis, spec in plans:
        y = ops.transform(y, spec, axis=axis, order=order, backend=backend)
    return y.astype(x.dtype)


_run_compiled = jax.jit(_run, static_argnums=(1, 2, 3))
