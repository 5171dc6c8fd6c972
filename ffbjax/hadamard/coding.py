"""Arrays to codes and back, once `Codes` has checked them. docs/quantization.md has the format."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ffbjax import hashing
from ffbjax.hadamard import rotation
from ffbjax.ops import codes as ops
from ffbjax.ops.primitive import explicit_sharding


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Format:
    """What all the rows of some codes share."""

    bits: int
    block: int
    dtype: str
    unbiased: bool

    @property
    def is_complex(self) -> bool:
        return jnp.dtype(self.dtype).kind == "c"

    @property
    def length(self) -> int:
        """The real numbers in a run."""
        return 2 * self.block if self.is_complex else self.block

    @property
    def wide(self) -> np.dtype:
        """The dtype of a centre, and of sums of rows."""
        return np.dtype(self.dtype) if self.is_complex else ops.scale_dtype(self.dtype)

    @property
    def options(self) -> dict[str, Any]:
        """For the primitives. Saved codes depend on the rotation and its rounds."""
        # With three rounds, the error of short sparse vectors varies with the key.
        rounds = 4 if self.length <= 256 else 3
        return {"spec": rotation.choose([self.length], rounds), "rounds": rounds, "bits": self.bits}


class Arrays(NamedTuple):
    """Those of `Codes`."""

    packed: Array
    roots: Array
    key: Array
    centre: Array | None
    seal: Array | None

    @property
    def intact(self) -> Array:
        """Whether each row is as `quantize` left it, or is empty, as (*rows, 1)."""
        assert self.seal is not None
        own, right = (
            lax.bitcast_convert_type(seal, jnp.uint16)[..., None]
            for seal in (self.seal, seal_of(self.centre, self.seal.ndim))
        )
        return (own == right) | jnp.all(self.roots == 0, -1, keepdims=True)

    @property
    def trusted_roots(self) -> Array:
        """NaN for rows that are not intact."""
        return self.roots if self.seal is None else jnp.where(self.intact, self.roots, jnp.nan)


def seal_of(centre: Array | None, ndim: int) -> Array:
    """Two bytes for each row, which arithmetic on codes, or a change of their centre, would not leave right.

    The first is odd and the second even, so that a sum of two seals, or one in reverse, is never a seal.
    """
    if centre is None:
        return jnp.array([1, 2], jnp.uint8).reshape(*[1] * (ndim - 1), 2)
    words = lax.bitcast_convert_type(as_real(lax.stop_gradient(centre)).astype(jnp.float32), jnp.uint32)
    places = lax.broadcasted_iota(jnp.uint32, words.shape, words.ndim - 1)
    digest = jnp.sum(hashing.mix(hashing.mix(words) + places), -1, jnp.uint32)
    return jnp.stack([digest | 1, digest >> 8 & 254], -1).astype(jnp.uint8)


def for_each_row(x: Array, roots: Array) -> Array:
    """x for each row, sharded as they are. Its own leading axes are the first of theirs, or are 1."""
    x = jnp.expand_dims(x, range(x.ndim - 1, roots.ndim - 1))
    sharding = explicit_sharding(roots) and sharding_of_rows(roots)
    return jnp.broadcast_to(x, (*roots.shape[:-1], x.shape[-1]), out_sharding=sharding)


def sharding_of_rows(roots: Any) -> jax.NamedSharding | None:
    """That of an array on a mesh, with its last axis whole. A traced one shows only explicit axes."""
    sharding = (
        explicit_sharding(roots) if isinstance(roots, jax.core.Tracer) else getattr(roots, "sharding", None)
    )
    if not isinstance(sharding, jax.NamedSharding):
        return None
    return sharding.update(spec=jax.P(*tuple(sharding.spec)[: roots.ndim - 1]))


@functools.partial(jax.jit, static_argnums=3)
def key_and_seal(key: Array, roots: Array, centre: Array | None, sharding: Any) -> list[Array]:
    """For each row."""
    both = [for_each_row(x, roots) for x in (key, seal_of(centre, roots.ndim))]
    return (
        both if sharding is None or explicit_sharding(roots) else lax.with_sharding_constraint(both, sharding)
    )


@jax.jit
def all_intact(arrays: Arrays) -> Array:
    return arrays.intact.all()


def as_real(x: Array) -> Array:
    """Real and imaginary parts in turn, along the last axis."""
    if not jnp.iscomplexobj(x):
        return x
    parts = jnp.stack([x.real, x.imag], -1)
    return parts.reshape(*x.shape[:-1], 2 * x.shape[-1], out_sharding=explicit_sharding(x))


def as_complex(x: Array) -> Array:
    return lax.complex(*jnp.unstack(x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2), axis=-1))


@functools.partial(jax.jit, static_argnums=4)
def encode(form: Format, key: Array, x: Array, centre: Array | None, backend: str | None) -> list[Array]:
    """The packed codes and root scales. The key's leading axes are the first of x's."""
    x = x if centre is None else x.astype(form.wide) - centre
    return ops.encode(as_real(x), key, **form.options, unbiased=form.unbiased, backend=backend)


@functools.partial(jax.jit, static_argnums=2)
def decode(form: Format, arrays: Arrays, backend: str | None) -> Array:
    real = jnp.finfo(form.dtype if arrays.centre is None else form.wide).dtype
    x = ops.decode(
        arrays.packed, arrays.trusted_roots, arrays.key, **form.options, dtype=real, backend=backend
    )
    if arrays.centre is not None:
        largest = float(jnp.finfo(form.dtype).max)
        x = jnp.clip(x + as_real(arrays.centre), -largest, largest)
    return (as_complex(x) if form.is_complex else x).astype(form.dtype)


@functools.partial(jax.jit, static_argnums=1)
def mean_row(x: Array, dtype: Any) -> Array:
    """Of each matrix, leaving out rows that are not finite."""
    x = lax.stop_gradient(x).astype(dtype)
    finite = jnp.isfinite(x).all(-1, keepdims=True)
    count = jnp.maximum(finite.sum(-2, keepdims=True), 1).astype(dtype)
    return jnp.sum(jnp.where(finite, x / count, 0), -2, keepdims=True)
