"""Which of the children that `tell` is given is which of those that were drawn."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from ffbjax.hashing import mix
from ffbjax.search.flat import Flattener, Vector
from ffbjax.search.state import Indices

Population = Float[Array, "population size"]
Match = tuple[Int[Array, " population"], Bool[Array, ""]]


def match(
    given: list[Array], draw: Callable[[Indices], Array], centre: Vector, flattener: Flattener
) -> Match:
    """The order that makes the leaves `given` into the children that were drawn, and whether there is one."""
    in_order = jnp.arange(len(given[0]), dtype=jnp.int32)
    pairs = zip(given, flattener.unravel(draw(in_order)), strict=True)
    return lax.cond(
        jnp.stack([(theirs.astype(ours.dtype) == ours).all() for theirs, ours in pairs]).all(),
        lambda: (in_order, jnp.bool(True)),
        lambda: _by_hash(flattener.ravel(given), flattener.rounded(draw(in_order)), centre, flattener.dtypes),
    )


def _by_hash(given: Population, drawn: Population, centre: Vector, dtypes: tuple[Any, ...]) -> Match:
    """Children that are in order may also differ by rounding, as two programs can draw them."""
    ours, theirs = _hashes(drawn), _hashes(given)
    in_order = jnp.arange(len(drawn), dtype=jnp.int32)
    order = in_order.at[jnp.argsort(ours)].set(jnp.argsort(theirs).astype(jnp.int32))
    permuted = (theirs[order] == ours).all()
    rounding = 4 * max(float(jnp.finfo(dtype).eps) for dtype in dtypes) * (abs(drawn) + abs(centre[None]))
    near = abs(given - drawn) <= rounding + 1e-4 * abs(drawn - centre[None]).max(0, keepdims=True)
    return jnp.where(permuted, order, in_order), permuted | near.all()


def _hashes(children: Population) -> UInt32[Array, " population"]:
    words = lax.bitcast_convert_type(children, jnp.uint32).reshape(len(children), -1)
    return mix(words + mix(jnp.arange(words.shape[1], dtype=jnp.uint32))[None]).sum(1, dtype=jnp.uint32)
