"""Scoring children: spread over time (chunks, to bound memory) and over devices."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree, Shaped

from ffbjax import checks
from ffbjax.run.devices import Mesh, everywhere
from ffbjax.run.tracing import Traced, equations, type_of
from ffbjax.search.state import KEY_TYPE, Indices

HOST_MEMORY = 256 * 2**20  # bytes for one chunk of children, on a device that does not report its memory
SHARE_OF_MEMORY = 8  # one part in this many, on a device that does
CACHED = 8 * 2**20  # bytes of children that a CPU draws at once, so that they are still in cache when scored
FEWEST_CACHED = 8  # children, however large: the kernels share them among threads
PROBES = (4, 8)  # the numbers of children whose memory is measured

Scores = tuple[list[Array], Shaped[Array, " chunk"]]  # the leaves of children's new states, and their losses


Scorer = Callable[[Traced, list[Array], PyTree, PRNGKeyArray], Any]
"""A pytree of what the children share, which applies the loss to a state, one child and a key."""


class Whole(NamedTuple):
    """The `Scorer` of children that are formed."""

    def __call__(self, score: Traced, *args: Any) -> Any:
        return score(*args)


def each(scorer: Scorer, score: Traced, state: list[Array], children: PyTree, key: PRNGKeyArray) -> Scores:
    """Score every child, all with the same state and key."""
    states, records = jax.vmap(lambda child: scorer(score, state, child, key))(children)
    return states, records.loss


def share(
    score: Callable[[Indices], Scores], state: list[Array], count: int, chunk: int, mesh: Mesh
) -> tuple[list[Array], Array]:
    """The mean new state and the losses of `score(arange(count))`, in equal chunks of at most `chunk`.

    On a mesh it needs `everywhere`. What is averaged is the change of state, so what no child changes stays
    exact. Children that failed are left out.
    """
    mine = -(-count // (1 if mesh is None else mesh.size))
    chunks = -(-mine // chunk)
    indices = jnp.arange(chunks * -(-mine // chunks), dtype=jnp.int32).reshape(chunks, -1)
    if mesh is not None:
        indices += indices.size * lax.axis_index(mesh.axis_names)
    origins = [jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x)) for x in state]

    def add(totals: Any, indices: Indices) -> tuple[Any, Array]:
        states, losses = score(jnp.minimum(indices, count - 1))
        if not state:
            return totals, losses
        changes, good = [*map(_change, states, origins)], (indices < count) & jnp.isfinite(losses)
        for change in changes:
            good &= ~jnp.isnan(change).reshape(len(good), -1).any(1)
        sums = [jnp.where(jnp.expand_dims(good, range(1, x.ndim)), x, 0).sum(0) for x in changes]
        return jax.tree.map(jnp.add, totals, (good.sum(dtype=jnp.int32), sums)), losses

    totals = jnp.int32(0), [jnp.zeros_like(_change(x[None], x)[0]) for x in origins]
    totals, losses = add(totals, indices[0]) if chunks == 1 else lax.scan(add, totals, indices)
    if mesh is not None:
        losses = lax.all_gather(losses, mesh.axis_names)
        totals = lax.psum(totals, mesh.axis_names) if state else totals
    good, sums = totals
    means = (
        _changed(origin, total / good.astype(total.dtype))
        for origin, total in zip(origins, sums, strict=True)
    )
    return [jnp.where(good > 0, *pair) for pair in zip(means, state, strict=True)], losses.ravel()[:count]


def _change(new: Array, old: Array) -> Array:
    """Of each child's leaf, in at least float32. Integers are subtracted as such, which is exact."""
    if jnp.issubdtype(old.dtype, jnp.integer) and old.dtype.itemsize >= 4:
        return (new - old[None]).astype(f"int{8 * old.dtype.itemsize}").astype(float)
    dtype = old.dtype if old.dtype.itemsize >= 4 else jnp.float32
    return new.astype(dtype) - old[None].astype(dtype)


def _changed(old: Array, change: Array) -> Array:
    if jnp.issubdtype(old.dtype, jnp.inexact):
        return (old.astype(change.dtype) + change).astype(old.dtype)
    return (old.astype(int) + jnp.round(change).astype(int)).astype(old.dtype)


def chunk(scorer: Scorer, score: Traced, child: PyTree, count: int, mesh: Mesh) -> int:
    """How many of `count` children one device can score at once. `child` has the types of a batch of one.

    The compiler's plan is asked for a few children only: a GPU's autotuner allocates what it compiles.
    """
    count, memory = -(-count // (1 if mesh is None else mesh.size)), checks.device_memory()
    probes, extra = [_scoring(scorer, score, child, n, mesh) for n in PROBES], PROBES[1] - PROBES[0]
    few, more = ([*map(_bytes_made, equations(probe.jaxpr.jaxpr))] for probe in probes)
    size, shared = _bytes(child), _bytes(scorer)
    # Children that share their weights are mostly activations, and each chunk of them reads those weights.
    activations = max(b - a for a, b in zip(few, more, strict=False)) // extra if shared else 0
    budget = memory // SHARE_OF_MEMORY if memory else max(HOST_MEMORY, shared)
    if not memory:
        count = min(count, max(max(CACHED, shared) // max(size, activations), FEWEST_CACHED))
    drawn = 2 * size  # as a vector, and again as leaves
    naive = (sum(more) - sum(few)) / extra  # what a child would take, were no memory reused
    if count == 1 or count * (drawn + 4 * naive) <= budget:
        return count
    less, most = map(_scratch, probes)
    # Shared arrays can hide the slope.
    scratch = max((most - less) / extra, 2 * activations) or most / PROBES[1]
    return max(1, min(count, int(budget / (drawn + scratch))))


def _bytes(tree: PyTree) -> int:
    return sum(x.size * max(x.dtype.itemsize, 4) for x in jax.tree.leaves(tree))


def _bytes_made(equation: Any) -> int:
    """By one operation. Inside one of ours, a row of a result may be as long as any axis of an operand."""
    ours = equation.primitive.name.startswith("ffbjax_")
    widest = max((n for var in equation.invars for n in var.aval.shape), default=1) if ours else 1
    arrays = [var.aval for var in equation.outvars if hasattr(var.aval, "dtype")]
    return sum(
        math.prod(array.shape[:-1]) * max((widest, *array.shape[-1:])) * array.dtype.itemsize
        for array in arrays
    )


def _scoring(scorer: Scorer, score: Traced, child: PyTree, count: int, mesh: Mesh) -> Any:
    """The trace of `each` for so many children."""
    children = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), child)
    scoring = everywhere(
        lambda scorer, constants, *args: each(scorer, Traced(constants, score.code), *args), mesh
    )
    shared = jax.tree.map(type_of, (scorer, score.constants))
    return jax.jit(scoring).trace(*shared, score.code.result_type[0], children, KEY_TYPE)


def _scratch(scoring: Any) -> int:
    return scoring.lower().compile({"xla_backend_optimization_level": 0}).memory_analysis().temp_size_in_bytes
