"""Vectors in a few bits a number: rotate, scale, round to the best levels for a normal distribution, pack."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Inexact, Int32, PRNGKeyArray, Shaped

from ffbjax import backends, checks
from ffbjax.backends import BackendName
from ffbjax.hadamard import coding, lengths, products, rotation
from ffbjax.hadamard.codes import Codes, checked
from ffbjax.hadamard.coding import Format
from ffbjax.hadamard.transform import as_inexact
from ffbjax.ops.codes import bytes_per_run

Centre = bool | Shaped[ArrayLike, "..."] | None


def quantize(
    key: PRNGKeyArray,
    x: Shaped[ArrayLike, "*rows n"],
    *,
    bits: int = 4,
    block: int | None = None,
    unbiased: bool = False,
    centre: Centre = None,
    backend: BackendName | None = None,
) -> Codes:
    """Store each vector along the last axis in `bits` bits a number, and one scale.

    After a few rounds of `rotate`, any vector y looks normal. Each number is rounded to the nearest of
    Lloyd and Max's levels for the normal distribution with y's mean square. With q for those levels, the
    scale is ``<y, q> / <q, q>``, which has the least error. The relative squared error is then about 0.363,
    0.117, 0.0345 and 0.0095 at 1 to 4 bits, whatever the data, and falls almost fourfold with each bit more.

    >>> x = jax.random.cauchy(jax.random.key(0), (100, 1000))
    >>> codes = quantize(jax.random.key(1), x, bits=4)
    >>> x.nbytes, codes.nbytes
    (400000, 50408)
    >>> bool(jnp.sum((dequantize(codes) - x) ** 2) < 0.011 * jnp.sum(x**2))
    True

    Args:
        key: One key of JAX's default kind, Threefry. The codes hold it.
        x: Vectors of any length. Booleans and integers count as the default floating dtype, and a complex
            number as two real ones. A run with NaN or inf comes back as NaN.
        bits: From 1 to 8.
        block: Rotate and scale each run of this many elements on its own. It must divide the length.
        unbiased: Use the scale ``<y, y> / <y, q>``, with which the mean over many keys converges to x. It is
            from EDEN (Vargaftik and others, ICML 2022). A relative squared error e becomes e / (1 - e).
        centre: Subtract this first, so that the error is a share of the distance from it. True takes the mean
            of each matrix's rows, and an array must broadcast to x. The codes hold it, and add it back.
        backend: None picks the fastest for the platform. A named one runs or raises.
    """
    key, x = rotation.key_data(rotation.checked_key(key)), as_inexact(x)
    backends.check_name(backend)
    form = _format(x.shape, x.dtype, bits, block, unbiased)
    if centre is True and x.ndim < 2:
        raise ValueError("centre=True takes the mean of several rows, and x is one vector")
    centre = coding.mean_row(x, form.wide) if centre is True else _centre(centre, x.shape, form)
    packed, roots = coding.encode(form, key, x, centre, backend)
    return Codes(packed=packed, root_scales=roots, key=key, centre=centre, **vars(form))


def zero_codes(
    key: PRNGKeyArray,
    shape: Sequence[int],
    dtype: DTypeLike = jnp.float32,
    *,
    bits: int = 4,
    block: int | None = None,
    unbiased: bool = False,
    centre: Shaped[ArrayLike, "..."] | None = None,
) -> Codes:
    """An empty cache, to fill with `.at[index].set(x)`. Until then a row stands for zeros, or for the centre.

    The options are those of `quantize`.

    >>> cache = zero_codes(jax.random.key(1), (8, 1024, 64)).at[:, 0].set(jnp.ones((8, 64)))
    >>> (cache @ jnp.ones(64)).shape
    (8, 1024)
    """
    key = rotation.key_data(rotation.checked_key(key))
    shape = tuple(
        checks.integer("each size in shape", size, 0)
        for size in checks.per_axis("shape", shape, np.size(shape))
    )
    form = _format(shape, as_inexact(np.zeros((), dtype)).dtype, bits, block, unbiased)
    *rows, runs = *shape[:-1], shape[-1] // form.block
    size = runs * bytes_per_run(form.length, form.bits)
    checks.fits_in_memory(f"a cache of shape {shape}", math.prod(rows) * size, "make it smaller")
    packed, roots = jnp.zeros((*rows, size), jnp.uint8), jnp.zeros((*rows, runs), jnp.finfo(form.wide).dtype)
    return Codes(packed=packed, root_scales=roots, key=key, centre=_centre(centre, shape, form), **vars(form))


def dequantize(codes: Codes, *, backend: BackendName | None = None) -> Inexact[Array, "*rows n"]:
    """The array that codes stand for, with the shape and dtype of the one that was quantised.

    A number that rounding would take past the dtype's largest becomes that largest one.
    """
    backends.check_name(backend)
    return coding.decode(*checked(codes), backend)


def nearest(
    queries: Shaped[ArrayLike, "..."],
    codes: Codes,
    k: int = 10,
    *,
    metric: Literal["euclidean", "inner_product"] = "euclidean",
    backend: BackendName | None = None,
) -> tuple[Float[Array, "*queries k"], Int32[Array, "*queries k"]]:
    """The distances and indices of the k rows of `dequantize(codes)` nearest to each query, in order.

    The search is exhaustive, and holds no array of queries × rows. A row with NaN comes last, and of equal
    rows the first comes first.

    >>> x = jax.random.normal(jax.random.key(0), (1000, 64))
    >>> distances, indices = nearest(x[7], quantize(jax.random.key(1), x), k=3)
    >>> int(indices[0]), distances.shape
    (7, (3,))

    Args:
        queries: One vector, or `(*batch, queries, n)`.
        codes: Of `(*batch, rows, n)`. The batch axes broadcast, as in a matrix product.
        k: From 1 to the number of rows.
        metric: With "inner_product", the results are the largest products, in falling order.
        backend: None picks the fastest for the platform. A named one runs or raises.
    """
    (form, arrays), queries = checked(codes), checks.batched("queries", queries, codes.shape[-1:])
    backends.check_name(backend)
    checks.choice("metric", metric, ("euclidean", "inner_product"))
    if codes.ndim < 2:
        raise ValueError(f"codes must have an axis of rows to search, but have shape {codes.shape}")
    rows = checks.integer("the number of rows", codes.shape[-2], 0, checks.INT32_MAX)
    if (k := checks.integer("k", k)) > rows:
        raise ValueError(f"k={k} is more than the {rows} rows")
    if jnp.iscomplexobj(queries) != form.is_complex or (form.is_complex and metric != "euclidean"):
        raise TypeError("queries and codes must both be real, or both be complex with the Euclidean metric")
    if arrays.centre is not None and arrays.centre.shape[-2] != 1:
        raise ValueError("the rows to search must share one centre; quantize them together")
    return products.nearest(form, arrays, queries, k, metric == "euclidean", backend)


def _format(shape: tuple[int, ...], dtype: Any, bits: Any, block: Any, unbiased: Any) -> Format:
    bits = checks.integer("bits", bits, most=8)
    checks.choice("unbiased", unbiased, (False, True))
    if not shape:
        raise ValueError("x must have an axis to quantise along, but is a scalar; pass jnp.atleast_1d(x)")
    block = lengths.run_length(shape[-1], None if block is None else checks.integer("block", block))
    return Format(bits, block, dtype.name, bool(unbiased))


def _centre(given: Any, shape: tuple[int, ...], form: Format) -> Array | None:
    """With as many axes as the rows, and a whole last one."""
    if given is None or given is False:
        return None
    if given is True:
        raise ValueError(
            "an empty cache has no mean; give centre= an array, such as the mean of a prompt's rows"
        )
    centre = checks.array("centre", given, to_float=True)
    checks.broadcasts("centre", centre.shape, shape)
    if jnp.iscomplexobj(centre) and not form.is_complex:
        raise TypeError(f"the rows are {form.dtype}, and the centre is complex")
    centre = jax.lax.broadcast_to_rank(jax.lax.stop_gradient(centre).astype(form.wide), len(shape))
    return jnp.broadcast_to(centre, (*centre.shape[:-1], shape[-1]))
