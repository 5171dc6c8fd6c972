"""Functions frozen as they are now, and a bounded cache of the programs compiled from them.

`jax.jit` knows a function by its identity. So it misses a global that has changed, and compiles again for
each new closure. Here every call traces the user's function afresh, and a program is reused when that trace
lowers to the same StableHLO. The arrays that the function reads are arguments, so the cache holds none.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jaxtyping import PyTree

from ffbjax import checks
from ffbjax.checkpoint.digests import digest
from ffbjax.run import devices

PROGRAMS_KEPT = 48


def is_traced(*trees: Any) -> bool:
    """Whether `jit` is tracing, or a transformation such as `vmap` maps over any of these leaves."""
    leaves = *jax.tree.leaves(trees), jax.lax.add(0, 0)
    return any(isinstance(x, jax.core.Tracer) for x in leaves)


def type_of(array: Any) -> jax.ShapeDtypeStruct:
    """An array's type, without its place on a mesh."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=jax.typeof(array).weak_type)


@dataclasses.dataclass(frozen=True)
class _Static:
    """All of a pytree but its arrays."""

    structure: Any
    leaves: tuple[tuple[type, Any] | None, ...]  # with their types, to tell 1 from True

    def join(self, arrays: list[Any]) -> PyTree:
        supply = iter(arrays)
        return self.structure.unflatten(leaf[1] if leaf else next(supply) for leaf in self.leaves)


def _split(tree: PyTree) -> tuple[list[Any], _Static]:
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if checks.is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
    return [leaf for leaf, other in zip(leaves, others, strict=True) if not other], _Static(structure, others)


@dataclasses.dataclass(frozen=True, eq=False)
class Code:
    """A traced function without its arrays."""

    jaxpr: core.Jaxpr
    result_type: PyTree
    lower: Callable[[], jax.stages.Lowered]

    @functools.cached_property
    def text(self) -> str:
        """Its StableHLO."""
        return self.lower().as_text()

    @property
    def calls_python(self) -> bool:
        """If so, its text does not say what it computes."""
        return "callback" in self.text

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for two that compute the same."""
        return object() if self.calls_python else (digest(self.text), jax.tree.structure(self.result_type))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Its operations, with those inside loops and calls."""
    jaxprs = [jaxpr]
    for inner in jaxprs:
        yield from inner.eqns
        jaxprs.extend(core.subjaxprs(inner))


class Traced(NamedTuple):
    """A function as it was when `trace` saw it. Call it with arguments of the examples' types."""

    constants: list[Array]
    code: Code

    def __call__(self, *args: PyTree) -> Any:
        outputs = jax.core.eval_jaxpr(self.code.jaxpr, [], *self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.code.result_type), map(jnp.asarray, outputs))


def trace(
    function: Callable[..., Any], bound: dict[str, PyTree], *examples: PyTree, mesh: devices.Mesh = None
) -> Traced:
    """Freeze ``function(*args, **bound)`` for `args` of the same types as `examples`.

    The arrays in `bound` reach it as JAX arrays, and other leaves as they are. With a `mesh`, it is to run
    under `devices.everywhere`.
    """
    arrays, static = _split(bound)
    paths = (path for path, leaf in jax.tree.leaves_with_path(bound) if checks.is_array(leaf))
    unfit = {}
    for index, (path, leaf) in enumerate(zip(paths, arrays, strict=True)):
        try:
            arrays[index] = checks.array(path[0].key + jax.tree_util.keystr(path[1:]), leaf)
        except ValueError as error:  # harmless, unless the function reads it
            arrays[index] = jnp.zeros(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
            unfit[index] = error

    def call(arrays: list[Array], args: tuple[PyTree, ...]) -> Any:  # new each time, so JAX has no old trace
        return function(*args, **static.join(arrays))

    with contextlib.nullcontext() if mesh is None else devices.as_if_everywhere(mesh):
        types = arrays if mesh is None else [*map(type_of, arrays)]
        closed, result = jax.make_jaxpr(call, return_shape=True)(types, examples)
    inputs = closed.jaxpr.invars
    for index, refusal in unfit.items():
        if any(var is inputs[index] for equation in closed.jaxpr.eqns for var in equation.invars):
            raise refusal
    jaxpr = closed.jaxpr.replace(constvars=[], invars=[*closed.jaxpr.constvars, *inputs])
    constants = [x if isinstance(x, jax.Array) else jnp.array(x) for x in closed.consts] + arrays

    def lower() -> jax.stages.Lowered:
        # Returning the inputs shows which ones are read. With `keep_unused`, JAX 0.12 never frees the jaxpr.
        flat = devices.everywhere(lambda *leaves: (jax.core.eval_jaxpr(jaxpr, [], *leaves), leaves), mesh)
        leaves = constants if mesh is None else map(type_of, constants)
        return jax.jit(flat).lower(*leaves, *jax.tree.leaves(examples))

    result_type = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), result)
    return Traced(constants, Code(jaxpr, result_type, lower))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for any pytrees, whose leaves are static unless they are arrays.

    A program is freed once `PROGRAMS_KEPT` others have run since. One that runs a user's `Code` is kept only
    as an executable: a jaxpr would keep alive JAX's conversions of the user's NumPy arrays, and JAX would
    hand those out again after the user had changed the arrays in place.
    """

    @functools.wraps(function)
    def call(*args: PyTree) -> Any:
        arrays, static = _split(args)

        def jitted() -> Any:
            def flat(arrays: list[Array]) -> Any:
                return function(*static.join(arrays))

            flat.__name__ = function.__name__
            return jax.jit(flat)

        types = tuple(map(jax.typeof, arrays))
        if not any(leaf and leaf[0] is Code for leaf in static.leaves):
            return _kept(jitted, function, static, types)(arrays)
        if jax.config.values["jax_disable_jit"] or is_traced(arrays):
            return jitted()(arrays)
        codes = tuple(leaf[1].key if leaf and leaf[0] is Code else leaf for leaf in static.leaves)
        context = devices.placement(arrays), *jax.config.values.values()
        return _kept(
            lambda: jitted().lower(arrays).compile(), function, static.structure, codes, types, context
        )(arrays)

    return call


def _kept(make: Callable[[], Any], *key: Hashable) -> Any:
    if not (slot := _slot(key)):
        slot.append(make())
    return slot[0]


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def _slot(key: Hashable) -> list[Any]:
    return []
