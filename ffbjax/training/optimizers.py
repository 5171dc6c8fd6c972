"""What `fit` must know of optax's optimisers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from ffbjax import checks

# The extra arguments that optimisers take. Some refuse any that they do not use, so each set is tried.
_OFFERS = [("value", "grad", "value_fn"), (), ("value",), ("grad_fn",), ("obj_fn",)]
_OFFERS.append(("value", "grad", "value_fn", "grad_fn", "obj_fn"))


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """One of optax's, on flat lists of leaves."""

    transformation: Any
    weights_structure: Any
    state_structure: Any
    skips_bad_steps: bool  # it passes over gradients that are not finite

    def update(
        self,
        leaves: list[Array],
        weights: list[Array],
        value: Array,
        grad: list[Array],
        loss: Callable[..., Array],
    ) -> tuple[list[Array], list[Array]]:
        """The next weights and leaves of the state, given the `value` and JAX's `grad` of `loss`."""

        def of_tree(weights: PyTree) -> Array:
            return loss(jax.tree.leaves(weights))

        def uphill(grad: PyTree) -> PyTree:
            # For complex weights, JAX gives the conjugate of the way up.
            grad = jax.tree.map(lambda x: x.conj() if jnp.iscomplexobj(x) else x, grad)
            return grad.fast if isinstance(grad, optax.LookaheadParams) else grad

        state, params = self.state_structure.unflatten(leaves), self.weights_structure.unflatten(weights)
        slope = uphill(self.weights_structure.unflatten(grad))
        extras = {"value": value, "grad": slope, "value_fn": of_tree, "obj_fn": of_tree}
        extras["grad_fn"] = lambda weights, _: uphill(jax.grad(of_tree)(weights))
        errors = []
        with jax.numpy_dtype_promotion("standard"):
            for offer in _OFFERS:
                try:
                    updates, new = self.transformation.update(
                        slope, state, params, **{x: extras[x] for x in offer}
                    )
                    return jax.tree.leaves(optax.apply_updates(params, updates)), jax.tree.leaves(new)
                except (TypeError, ValueError) as error:
                    errors.append(error)
        nodes = _find(state, tuple)
        names = ", ".join(dict.fromkeys(type(node).__name__ for node in nodes if type(node) is not tuple))
        raise TypeError(
            f"fit cannot run the optimizer whose state is {names or type(state).__name__}: {errors[1]}. "
            f"It can give an optimizer {', '.join(extras)}, and no more"
        ) from errors[1]

    def unperturbed(self, leaves: list[Array], weights: list[Array]) -> list[Array]:
        """The weights to hand back. Between two true steps, SAM leaves them pushed uphill."""
        for sam in _find(self.state_structure.unflatten(leaves), optax.contrib.SAMState):
            if len(true := jax.tree.leaves(sam.cache)) == len(weights):
                pairs = zip(weights, true, strict=True)
                return [
                    jnp.where(sam.steps_since_sync == 0, x, cached.astype(x.dtype)) for x, cached in pairs
                ]
        return weights


def start(optimizer: Any, weights: PyTree, given: PyTree) -> tuple[Optimizer, list[Array]]:
    """The optimiser, and the leaves of its first state: a fresh one, or those of `given`."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an instance such as optax.adam(1e-2), not {optimizer!r}")
    with jax.numpy_dtype_promotion("standard"):  # optax relies on it
        fresh = optimizer.init(weights)
    if _find(fresh, optax.contrib.DifferentiallyPrivateAggregateState):
        raise TypeError(
            "optax.contrib.dpsgd and differentially_private_aggregate need each sample's own gradient, and "
            "fit has only their mean; write that loop with jax.vmap(jax.grad(loss))"
        )
    if _find(fresh, optax.LookaheadState) and not isinstance(weights, optax.LookaheadParams):
        raise TypeError("optax.lookahead needs params=optax.LookaheadParams.init_synced(params)")
    given = fresh if given is None else given
    needed, found = ([jnp.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (fresh, given))
    if needed != found:
        raise ValueError(
            f"opt_state is for another optimizer or other params: its shapes are {found}, not {needed}"
        )
    guards = _find(fresh, (optax.ApplyIfFiniteState, optax.ZeroNansState))
    skips = bool(guards) or any(jax.tree.leaves(x.skip_state) for x in _find(fresh, optax.MultiStepsState))
    ready = Optimizer(optimizer, jax.tree.structure(weights), jax.tree.structure(fresh), skips)
    return ready, [checks.array("opt_state", leaf) for leaf in jax.tree.leaves(given)]


def _find(state: PyTree, kind: Any) -> list[Any]:
    """The nodes of this kind in an optimiser's state."""
    found: list[Any] = []

    def visit(node: Any) -> bool:
        if isinstance(node, kind):
            found.append(node)
        return False

    jax.tree.leaves(state, is_leaf=visit)
    return found
