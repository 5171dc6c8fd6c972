"""For each primitive, its result on a `Factored` operand. A rule that has none raises `DoesNotFactorError`.

A rule gets `bind`, which applies the primitive as it was traced, then the operands and the parameters.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ffbjax.search.lowrank.factored import DoesNotFactorError, Factored, along, plus, product, varies

Bind = Callable[..., Any]
RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _require(condition: Any) -> None:
    if not condition:
        raise DoesNotFactorError


@rule("dot_general")
def _dot(bind: Bind, *operands: Any, dimension_numbers: Any, precision: Any, **_: Any) -> Array:
    """x (W + u vᵀ) = x W + (x u) vᵀ."""
    _require(not all(isinstance(x, Factored) for x in operands))
    side = int(isinstance(operands[1], Factored))
    weights, x = operands[side], operands[1 - side]
    contracted, batch = (pair[side] for pair in dimension_numbers)
    free = [axis for axis in range(weights.base.ndim) if axis not in (*contracted, *batch)]
    _require(jnp.issubdtype(x.dtype, jnp.floating))

    def with_x(w: Array) -> tuple[Array, Array]:
        return (x, w) if side else (w, x)

    base, moves = bind(*with_x(weights.base)), []
    first = base.ndim - len(free) if side else len(batch)
    places = [*range(len(batch)), *range(first, first + len(free))]

    def as_in_the_result(factor: Array) -> Array:
        kept = factor.transpose(*contracted, *batch, *free).squeeze(range(len(contracted)))
        return jnp.expand_dims(kept, [axis for axis in range(base.ndim) if axis not in places])

    def contract(u: Array) -> Array:
        u = jnp.broadcast_to(u, [n if axis in batch else u.shape[axis] for axis, n in enumerate(shape)])
        return lax.dot_general(*with_x(u.astype(x.dtype)), dimension_numbers, precision, u.dtype)

    shape = weights.base.shape
    for term in weights.terms:
        u, rest = along(term, contracted, shape)
        _require(u[0].size < math.prod(shape) or max(shape) == math.prod(shape))
        moves.append(product([jax.vmap(contract)(u), *map(jax.vmap(as_in_the_result), rest)]))
    return plus(base, moves)


@rule("conv_general_dilated")
def _convolve(bind: Bind, x: Any, kernel: Any, *, dimension_numbers: Any, **params: Any) -> Array:
    """The move mixes the channels into one, filters that, and spreads it over the outputs."""
    _require(
        not isinstance(x, Factored) and params["feature_group_count"] == params["batch_group_count"] == 1
    )
    (outputs, inputs, *window), (_, features, *_) = dimension_numbers.rhs_spec, dimension_numbers.out_spec
    channels, shape = dimension_numbers.lhs_spec[1], kernel.base.shape
    geometry = {name: params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
    geometry |= {"filter_shape": [shape[axis] for axis in window], "dimension_numbers": dimension_numbers}
    precision = params["precision"] and params["precision"][0]  # JAX's patches take only the data's

    def move(u: Array, taps: Array, v: Array) -> Array:
        mixed = jnp.tensordot(
            x, u.ravel().astype(x.dtype), (channels, 0), precision=precision, preferred_element_type=u.dtype
        )
        # Under `vmap`, a filter for each child would be a grouped convolution, which is slow.
        patches = lax.conv_general_dilated_patches(
            jnp.expand_dims(mixed, channels), **geometry, precision=precision
        )
        filtered = jnp.tensordot(patches, taps.transpose(outputs, inputs, *window).ravel(), (features, 0))
        return jnp.expand_dims(filtered, features) * jnp.moveaxis(v, outputs, features)

    moves, one = [], kernel.one
    for term in kernel.terms:
        u, rest = along(term, [inputs], shape)
        taps, v = along([one, *rest], window, shape)
        _require(not varies(u, [outputs, *window]) and not varies(taps, [outputs]))
        parts = u, taps, product(v)
        rank = max(map(len, parts))
        moves.append(jax.vmap(move)(*(jnp.broadcast_to(part, (rank, *part.shape[1:])) for part in parts)))
    return plus(bind(x, kernel.base), moves)


@rule("gather")
def _gather(bind: Bind, table: Factored, indices: Array, *, dimension_numbers: Any, **params: Any) -> Any:
    """One slice stays factored. Several, as an embedding takes, are activations."""
    shape, sizes = table.base.shape, params["slice_sizes"]

    def take(factor: Array, mode: str = "clip") -> Array:
        batching = dimension_numbers.operand_batching_dims
        factor = jnp.broadcast_to(
            factor, [n if i in batching else factor.shape[i] for i, n in enumerate(shape)]
        )
        fitting = tuple(map(min, sizes, factor.shape))
        return lax.gather(factor, indices, dimension_numbers, fitting, mode=mode, fill_value=0)

    result = table.mapped(bind(table.base, indices), take)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        ones, _ = along([table.one], dimension_numbers.start_index_map, shape)
        inside = take(ones[0], "fill")[None]
        result = Factored(result.base, [[*term, inside] for term in result.terms], result.leaves)
    return result if math.prod(indices.shape[:-1]) == 1 else result.formed()


@rule("transpose", "squeeze", "rev")
def _alike(bind: Bind, x: Factored, **_: Any) -> Factored:
    return x.mapped(bind(x.base), bind)


@rule("copy", "name", "stop_gradient", "sharding_constraint")
def _of_the_base(bind: Bind, x: Factored, **_: Any) -> Factored:
    return Factored(bind(x.base), x.terms, x.leaves)


@rule("convert_element_type")
def _cast(bind: Bind, x: Factored, *, new_dtype: Any, **_: Any) -> Factored:
    """A cast to fewer than 16 bits is a quantisation, which the move must undergo too."""
    _require(jnp.issubdtype(new_dtype, jnp.floating) and new_dtype.itemsize >= 2)
    wide = np.float64 if new_dtype == np.float64 else x.one.dtype
    return x.mapped(bind(x.base), lambda factor: factor.astype(wide))


@rule("mul", "neg")
def _scale(bind: Bind, *operands: Any, **_: Any) -> Factored:
    x, *others = sorted(operands, key=lambda operand: not isinstance(operand, Factored))
    _require(all(not isinstance(other, Factored) and np.size(other) == 1 for other in others))

    def scaled(value: Array) -> Array:
        return bind(*(value if operand is x else operand for operand in operands))

    gain = scaled(jnp.ones_like(x.base, shape=(1,) * x.base.ndim))[None].astype(x.one.dtype)
    return Factored(scaled(x.base), [[*term, gain] for term in x.terms], x.leaves)


@rule("div")
def _divide(bind: Bind, x: Any, divisor: Any, **_: Any) -> Factored:
    _require(not isinstance(divisor, Factored))
    return _scale(bind, x, divisor)


@rule("broadcast_in_dim")
def _broadcast(bind: Bind, x: Factored, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Factored:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return x.mapped(bind(x.base), lambda factor: jnp.expand_dims(factor, added))


@rule("reshape")
def _reshape(bind: Bind, x: Factored, *, new_sizes: Any, dimensions: Any, **_: Any) -> Factored:
    """Both shapes are cut into runs of axes of equal size. A factor that varies within a run fills it."""
    shape = x.base.shape
    _require(dimensions is None and x.base.size)
    old, new = ([1, *itertools.accumulate(sizes, lambda a, b: a * b)] for sizes in (shape, new_sizes))
    cuts = sorted({*old} & {*new})
    old_runs, new_runs = (np.searchsorted(cuts, ends[1:]) for ends in (old, new))

    def reshape(factor: Array) -> Array:
        filled = {run for run, length in zip(old_runs, factor.shape, strict=True) if length > 1}
        before, after = (
            [length if run in filled else 1 for run, length in zip(runs, sizes, strict=True)]
            for runs, sizes in ((old_runs, shape), (new_runs, new_sizes))
        )
        _require(math.prod(before) < x.base.size or factor.size == x.base.size)
        return jnp.broadcast_to(factor, before).reshape(after)

    return x.mapped(bind(x.base), reshape)


@rule("slice")
def _slice(bind: Bind, x: Factored, *, start_indices: Any, limit_indices: Any, strides: Any) -> Factored:
    ranges = [*map(slice, start_indices, limit_indices, strides or itertools.repeat(1))]

    def cut(factor: Array) -> Array:
        return factor[
            tuple(part if n > 1 else slice(None) for part, n in zip(ranges, factor.shape, strict=True))
        ]

    return x.mapped(bind(x.base), cut)


@rule("dynamic_slice")
def _dynamic_slice(bind: Bind, x: Factored, *starts: Array, slice_sizes: Any) -> Factored:
    def cut(factor: Array) -> Array:
        sizes = tuple(map(min, slice_sizes, factor.shape))
        return lax.dynamic_slice(factor, starts, sizes, allow_negative_indices=False)

    return x.mapped(bind(x.base, *starts), cut)


def _part(x: Factored, base: Array, axis: int, start: int, size: int) -> Factored:
    return x.mapped(
        base, lambda f: lax.slice_in_dim(f, start, start + size, 1, axis) if f.shape[axis] > 1 else f
    )


@rule("split")
def _split(bind: Bind, x: Factored, *, sizes: Sequence[int], axis: int) -> list[Factored]:
    starts = itertools.accumulate(sizes[:-1], initial=0)
    return [_part(x, base, axis, *where) for base, *where in zip(bind(x.base), starts, sizes, strict=True)]


@rule("unstack")
def _unstack(bind: Bind, x: Factored, *, axis: int) -> list[Factored]:
    return [layer(x, base, index, axis) for index, base in enumerate(bind(x.base))]


def layer(x: Factored, base: Array, index: Any, axis: int) -> Factored:
    """`x` at one index of an axis. A factor of length 1 clamps it."""
    return x.mapped(base, lambda factor: lax.dynamic_index_in_dim(factor, index, axis, keepdims=False))


@rule("concatenate")
def _concatenate(bind: Bind, *parts: Any, dimension: int) -> Factored:
    """Each part's move is zero beyond that part."""
    bases = [part.base if isinstance(part, Factored) else part for part in parts]
    base, terms, leaves, start = bind(*bases), [], frozenset[int](), 0
    for part, length in zip(parts, (x.shape[dimension] for x in bases), strict=True):
        padding = [(0, 0)] * (1 + base.ndim)
        padding[1 + dimension] = start, base.shape[dimension] - start - length
        start += length
        if isinstance(part, Factored):
            leaves |= part.leaves
            for term in part.terms:
                u, rest = along(term, [dimension], part.base.shape)
                terms.append([jnp.pad(u, padding), *rest])
    return Factored(base, terms, leaves)


@rule("stack")
def _stack(bind: Bind, *parts: Any, axis: int) -> Factored:
    expand = functools.partial(jnp.expand_dims, axis=axis)
    expanded = [x.mapped(expand(x.base), expand) if isinstance(x, Factored) else expand(x) for x in parts]
    return _concatenate(lambda *bases: lax.concatenate(bases, axis), *expanded, dimension=axis)
