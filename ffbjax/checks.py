"""The one way to check a size, an option or a user's array."""

import math
import numbers
import operator
import os
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

INT32_MAX = 2**31 - 1


class WrongKindError(TypeError, ValueError):
    """An option is not even the right kind of thing, as 1.5 is for a count."""


def integer(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """`value` as an int, which must lie from `least` to `most`."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise WrongKindError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most:,}, not {number:,}")
    return number


def real(name: str, value: Any, least: float = -math.inf, *, strict: bool = False) -> Any:
    """`value` as a float, which must not be NaN or below `least`. If `strict`, also not `least` or inf.

    A traced number cannot be seen, and is returned as it is.
    """
    scalar = isinstance(value, np.ndarray | jax.Array) and value.shape == ()
    if scalar and isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, bool) or not (scalar or isinstance(value, numbers.Real)):
        raise WrongKindError(f"{name} must be one number, not {value!r}")
    number = float(value)
    if not (least < number < math.inf if strict else least <= number):
        limit = f"finite and above {least:g}" if strict else f"a number of at least {least:g}"
        raise ValueError(f"{name} must be {limit}, not {number}")
    return number


def choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Refuse a `value` that is not among `choices`."""
    if value not in tuple(choices):
        raise ValueError(f"{name}={value!r} is unknown; choose from {', '.join(map(repr, choices))}")


def is_single(value: Any) -> bool:
    return not isinstance(value, list | tuple) and np.ndim(value) == 0


def per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """An entry for each axis, given those or a single one for all."""
    if is_single(value):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{name} needs one entry for each of the input's {rank} axes; got {value!r}.")
    return tuple(value)


def is_array(leaf: Any) -> bool:
    """Whether this is a JAX array, or NumPy numbers."""
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMmT"
    )


def arrays_in(tree: Any) -> list[Any]:
    return [*filter(is_array, jax.tree.leaves(tree))]


def is_key(leaf: Any) -> bool:
    """Whether this is an array of typed random keys."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key(value: Any) -> Array:
    """One random key, typed or raw."""
    raw = getattr(value, "dtype", None) == np.uint32 and np.ndim(value) == 1
    if not (raw or (is_key(value) and value.ndim == 0)):
        raise TypeError(f"key must be one random key, such as jax.random.key(0), not {value!r}")
    return value


def host_array(name: str, value: Any) -> np.ndarray:
    """Numbers as users hold them (lists, NumPy, pandas) in a plain NumPy array, with nothing rounded."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill or drop them")
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse matrix; make it dense with .toarray()")
    array = np.asarray(value)
    if array.dtype.hasobject and all(isinstance(item, numbers.Number | np.bool_) for item in array.flat):
        array = np.array(array.tolist())  # a table whose columns differ in dtype
    if array.dtype.kind in "OSUMmT" or array.dtype.names:
        raise TypeError(f"{name} must hold numbers, none of them missing, but has dtype {array.dtype}")
    if array.dtype.char in "gG":  # long doubles
        return array.astype(complex if array.dtype.kind == "c" else float)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def array(name: str, value: Any, *, to_float: bool = False) -> Array:
    """A user's numbers as a JAX array. `jnp.asarray` would wrap or overflow those that need 64 bits.

    With `to_float`, for callers that compute in floats anyway, integers too large to keep become floats.
    """
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, Mapping):
        raise TypeError(
            f"{name} must be one array, not a {type(value).__name__}; use jax.tree.map for each of its arrays"
        )
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)
    ):
        return jnp.asarray(value)
    host = host_array(name, value)
    narrow = jax.dtypes.canonicalize_dtype(host.dtype)
    with np.errstate(over="ignore"):
        kept = host.astype(narrow, copy=False)
    if narrow != host.dtype:
        lost = kept != host if host.dtype.kind in "iu" else np.isinf(kept) & np.isfinite(host)
        if lost.any() and to_float and host.dtype.kind in "iu":
            return jnp.asarray(host.astype(np.float32))
        if lost.any():
            raise ValueError(
                f"{name} holds {host[lost].flat[0]}, which does not fit {narrow}; "
                "rescale it, or turn on jax_enable_x64"
            )
    return jnp.asarray(value if type(value) in (bool, int, float, complex) else kept)  # those stay weak


def batched(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """`value` as a JAX array, which must be `shape` after any batch axes."""
    found = array(name, value, to_float=True)
    if found.shape[-len(shape) :] != shape:
        raise ValueError(f"{name} must have shape {shape}, after any batch axes; got {found.shape}.")
    return found


def broadcasts(name: str, shape: tuple[int, ...], to: tuple[int, ...]) -> None:
    """Refuse a shape that does not broadcast `to` another."""
    if len(shape) > len(to) or any(
        own not in (1, size) for own, size in zip(shape[::-1], to[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {shape}, which does not broadcast to {to}")


def params(given: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """A layer's parameters as JAX arrays, in the order of `shapes`."""
    if not isinstance(given, Mapping):
        raise TypeError(f"params must be a dict, as from init, not {type(given).__name__}")
    arrays = {name: array(name, value, to_float=True) for name, value in given.items()}
    if (found := {name: value.shape for name, value in arrays.items()}) != shapes:
        raise ValueError(
            f"params must have shapes {shapes}, but these have {found}; "
            "for a population, map over it with jax.vmap"
        )
    return {name: arrays[name] for name in shapes}


def device_memory(device: Any = None) -> int | None:
    """The bytes that a device (the default one, if None) says it has. A CPU does not say."""
    device = device or jax.config.values["jax_default_device"] or jax.local_devices()[0]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    return (device.memory_stats() or {}).get("bytes_limit")


def fits_in_memory(what: str, size: int, advice: str) -> None:
    """Refuse `size` bytes that the default device cannot hold: XLA may abort the process on those."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 2**40
    if size > (memory := device_memory() or host):
        needs = f"{what} needs {size / 2**30:,.0f} GiB"
        raise ValueError(f"{needs}, and there are {memory / 2**30:,.0f} GiB of memory; {advice}")
