"""The one way to split a user's pytree, whose leaves may be anything, into what is trained and the rest."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ffbjax import checks

# What Flax Linen keeps beside "params", and does not train.
COLLECTIONS = ("batch_stats", "cache", "intermediates", "perturbations")


def _nnx() -> Any:
    """Flax NNX, which the user has imported if a model needs it."""
    return sys.modules.get("flax.nnx")


def _is_nnx(node: Any) -> bool:
    return (nnx := _nnx()) is not None and isinstance(node, nnx.Pytree | nnx.Variable)


def _is_whole(node: Any) -> bool:
    """Whether a node is not to be taken for a container of weights. Equinox's `State` holds statistics."""
    return _is_nnx(node) or isinstance(node, getattr(sys.modules.get("equinox.nn"), "State", ()))


def key_names(path: tuple[Any, ...]) -> tuple[str, ...]:
    """A path in a pytree, whether through attributes, keys or indices."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _are_statistics(paths: list[tuple[Any, ...]]) -> list[bool]:
    """Whether each path leads into one of Linen's `COLLECTIONS`."""
    names = [*map(key_names, paths)]
    variables = {path[:i] for path in names for i, name in enumerate(path) if name == "params"}
    return [any(x in COLLECTIONS and path[:i] in variables for i, x in enumerate(path)) for path in names]


def map_numbers(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """Map over Python's numbers, except inside a model: those are settings, as a dropout rate is."""
    return jax.tree.map(
        lambda node: function(node) if type(node) in (bool, int, float, complex) else node,
        tree,
        is_leaf=lambda node: callable(node) or _is_nnx(node),
    )


def promote(params: PyTree) -> PyTree:
    """`params` with arrays for the Python floats that are weights."""
    return map_numbers(lambda x: x if isinstance(x, int) else jnp.asarray(x, type(x)), params)


@dataclasses.dataclass(frozen=True)
class Model:
    """A user's `params` in three flat lists.

    Flax NNX objects are split all together, as one graph, so that a variable which several hold stays one.

    Attributes:
        weights: The arrays to train.
        carried: NNX's other variables, such as running means and random streams, which a call may change.
        fixed: The other leaves, with None in the places of weights and of NNX objects.
    """

    weights: list[Array]
    carried: list[Array]
    fixed: list[Any]
    paths: list[tuple[Any, ...]]  # of the weights
    structure: Any  # of `params`, with NNX objects as leaves
    weights_structure: Any
    places: list[int]  # of the NNX objects, among the leaves
    graph: Any = None
    carried_state: Any = None

    @classmethod
    def split(cls, params: PyTree) -> Self:
        """Weights are the float and complex leaves, less a model's statistics: in NNX, those of a `Param`."""

        def is_weight(leaf: Any) -> bool:
            return checks.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)

        def is_trained(path: Any, variable: Any) -> bool:
            return isinstance(variable, _nnx().Param) and all(map(is_weight, jax.tree.leaves(variable)))

        pairs, structure = jax.tree.flatten_with_path(promote(params), is_leaf=_is_whole)
        leaves, statistics = [leaf for _, leaf in pairs], _are_statistics([path for path, _ in pairs])
        chosen = [is_weight(leaf) and not fixed for leaf, fixed in zip(leaves, statistics, strict=True)]
        objects = {place: leaf for place, leaf in enumerate(leaves) if _is_nnx(leaf)}
        trained: Any
        graph, trained, carried = _nnx().split(objects, is_trained, ...) if objects else (None, {}, None)
        shaped = [leaf if chosen[place] else trained.get(place) for place, leaf in enumerate(leaves)]
        named, weights_structure = jax.tree.flatten_with_path(jax.tree.unflatten(structure, shaped))
        if not any(leaf.size for _, leaf in named):
            raise ValueError(
                "params has no float leaves to train; write 1.0 for 1, or use astype(float), "
                "and in a Flax NNX model use nnx.Param"
            )
        return cls(
            weights=[checks.array(f"params{jax.tree_util.keystr(path)}", leaf) for path, leaf in named],
            carried=[checks.array("the model's state", leaf) for leaf in jax.tree.leaves(carried)],
            fixed=[None if chosen[place] or place in objects else leaf for place, leaf in enumerate(leaves)],
            paths=[path for path, _ in named],
            structure=structure,
            weights_structure=weights_structure,
            places=[*objects],
            graph=graph,
            carried_state=carried,
        )

    def shaped(self, weights: Sequence[Array]) -> PyTree:
        """Weights as an optimiser sees them: `params` with None for the rest, and NNX objects as states."""
        return self.weights_structure.unflatten(weights)

    def join(self, weights: Sequence[Array], carried: Sequence[Array] | None = None) -> PyTree:
        """A new `params` with these values."""
        shaped = self.structure.flatten_up_to(self.shaped(weights))
        leaves = [
            weight if other is None else other for weight, other in zip(shaped, self.fixed, strict=True)
        ]
        if self.places:
            nnx = _nnx()
            trained = nnx.State({place: shaped[place] for place in self.places if shaped[place] is not None})
            rest = jax.tree.unflatten(
                jax.tree.structure(self.carried_state), self.carried if carried is None else carried
            )
            for place, node in nnx.merge(self.graph, trained, rest, copy=True).items():
                leaves[place] = node
        return self.structure.unflatten(leaves)

    def carried_by(self, params: PyTree, before: list[Array]) -> list[Array]:
        """The carried values, as they are now, of what `join` made from `before`.

        A variable that has grown, as one does with each value that is sown, is carried as it was.
        """
        if not before:
            return []
        nnx, leaves = _nnx(), self.structure.flatten_up_to(params)
        now = dict(nnx.to_flat_state(nnx.state({place: leaves[place] for place in self.places})))

        def shapes(variable: Any) -> list[Any]:
            return [jnp.shape(leaf) for leaf in jax.tree.leaves(variable)]

        state = nnx.to_flat_state(jax.tree.unflatten(jax.tree.structure(self.carried_state), before))
        kept = {path: now[path] if shapes(now.get(path)) == shapes(old) else old for path, old in state}
        return jax.tree.leaves(nnx.from_flat_state(kept))
