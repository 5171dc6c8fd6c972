"""Bounds: from the pair that a user gives to a lowest and a highest value for each parameter."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ffbjax import checkpoint, checks
from ffbjax.checkpoint.digests import digest
from ffbjax.run.model import Model, key_names
from ffbjax.search.flat import Flattener


@checkpoint.register("search.Bounds")
class Bounds(NamedTuple):
    """A pair of pytrees that is compared by value, so that a strategy which holds one can be hashed."""

    low: PyTree
    high: PyTree

    def _identity(self) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(tuple(self))
        return structure, *(digest(leaf) if checks.is_array(leaf) else leaf for leaf in leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bounds) and self._identity() == other._identity()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity())


def checked(bounds: Any) -> tuple[float, float] | Bounds:
    """The pair in the form that a strategy keeps."""
    if not (isinstance(bounds, Sequence) or np.ndim(bounds)) or isinstance(bounds, str) or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (low, high) of numbers, arrays or pytrees, not {bounds!r}")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(bounds)):
        raise TypeError(
            "bounds must be known when tracing: use NumPy, and do not pass them through jit or vmap"
        )
    if all(isinstance(end, numbers.Real) or (checks.is_array(end) and end.ndim == 0) for end in bounds):
        low, high = map(float, bounds)
        if not low < high:
            raise ValueError(f"bounds must have low < high, not {bounds!r}")
        return low, high

    def own(leaf: Any) -> Any:  # a copy, which the user cannot change under the strategy
        return np.array(checks.host_array("bounds", leaf)) if np.ndim(leaf) else leaf

    return Bounds(*jax.tree.map(own, tuple(bounds)))


def limits(
    bounds: tuple[PyTree, PyTree] | None, model: Model, flattener: Flattener, *, check_start: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Two vectors like the flattener's, or of one element if that serves for all. They may hold ±inf.

    With `check_start`, the model's weights must be finite and lie within them. Traced ones cannot be seen.
    """
    given = [
        _for_each_leaf(end, model.paths, default)
        for end, default in zip(bounds or (None, None), (-np.inf, np.inf), strict=True)
    ]
    lows, highs = [], []
    for path, leaf, low, high in zip(model.paths, model.weights, *given, strict=True):
        name = f"params{jax.tree_util.keystr(path)}"
        for end in (low, high):
            if end.ndim > leaf.ndim or any(
                m not in (1, n) for m, n in zip(end.shape[::-1], leaf.shape[::-1], strict=False)
            ):
                raise ValueError(f"bounds of shape {end.shape} do not suit {name}, of shape {leaf.shape}")
        if check_start and not isinstance(leaf, jax.core.Tracer):
            _check_start(name, np.asarray(leaf), low, high)
        inner = _inwards(low, high, leaf.dtype), _inwards(high, low, leaf.dtype)
        if not (np.all(low <= high) and np.all(inner[0] <= inner[1])):
            raise ValueError(
                f"bounds must have low <= high, no NaN, and room for a {leaf.dtype}; see those of {name}"
            )
        lows.append(inner[0])
        highs.append(inner[1])

    def vector(ends: list[np.ndarray]) -> np.ndarray:
        if len(distinct := np.unique(np.concatenate([end.ravel() for end in ends]))) == 1:
            return distinct.astype(flattener.dtype)
        pairs = zip(ends, flattener.shapes, strict=True)
        return np.concatenate(
            [np.broadcast_to(end, shape).ravel() for end, shape in pairs], dtype=flattener.dtype
        )

    return vector(lows), vector(highs)


def _for_each_leaf(end: PyTree, paths: list[tuple[Any, ...]], default: float) -> list[np.ndarray]:
    """Each leaf's part of a pytree that is like the params, or like a prefix of them. None is no bound."""
    wanted = {key_names(path): path for path in paths}
    parts = jax.tree.leaves_with_path(end, lambda path, node: node is None or key_names(path) in wanted, True)
    given = {key_names(path): part for path, part in parts}
    found = []
    for name, path in wanted.items():
        if not (prefixes := [name[:length] for length in range(len(name) + 1) if name[:length] in given]):
            raise ValueError(
                f"bounds has no entry for params{jax.tree_util.keystr(path)}; None means no bound"
            )
        part = given[prefixes[0]]
        found.append(checks.host_array("bounds", default if part is None else part).astype(np.float64))
    return found


def _inwards(bound: np.ndarray, other: np.ndarray, dtype: Any) -> np.ndarray:
    """The nearest value of `dtype` that is not outside the bound. One that excludes no value is infinite."""
    largest = float(jnp.finfo(dtype).max)
    with np.errstate(all="ignore"):
        rounded = np.clip(bound, -largest, largest).astype(dtype)
        outside = np.sign(rounded.astype(np.float64) - bound) * np.sign(other - bound) < 0
        towards = np.where(other > bound, largest, -largest).astype(dtype)
        inner = np.where(outside, np.nextafter(rounded, towards), rounded).astype(np.float64)
        tiny = float(
            jnp.finfo(np.float64 if dtype == np.float64 else np.float32).tiny
        )  # XLA flushes less than this to 0
        inner = np.where(
            np.abs(inner) < tiny, tiny * np.sign(inner) * (np.sign(inner) == np.sign(other - bound)), inner
        )
        return np.where(np.abs(bound) >= largest, np.sign(bound) * np.inf, inner)


def _check_start(name: str, values: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """A start that is a bound, rounded to its dtype, counts as inside."""
    with np.errstate(over="ignore"):
        values, low, high = (x.astype(values.dtype).astype(np.float64) for x in (values, low, high))
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds NaN or inf; start from finite values")
    if np.all(low <= high) and ((values < low) | (values > high)).any():
        raise ValueError(
            f"{name} spans {values.min():g} to {values.max():g}, outside bounds of {low.min():g} to "
            f"{high.max():g} in some place; clip it or widen the bounds"
        )
