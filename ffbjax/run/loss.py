"""The one wrapper round a user's loss: what it is called with, and what it must return."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree, Shaped

from ffbjax import checks
from ffbjax.run import devices, tracing
from ffbjax.run.model import Model


@dataclasses.dataclass(frozen=True)
class Loss:
    """``function(params, [state], [key], *args)``, which returns the loss, [the new state] and [aux]."""

    function: Callable[..., Any]
    model: Model
    state: PyTree  # the first, or None
    noisy: bool
    has_aux: bool

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"loss must be a function of the params, not {self.function!r}")

    def state_leaves(self) -> list[Array]:
        return [checks.array("state", leaf) for leaf in jax.tree.leaves(self.state)]

    def state_from(self, leaves: list[Array]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.state), leaves)

    def trace(
        self,
        use: Callable[..., tuple[PyTree, Any]],
        bound: dict[str, PyTree],
        carry: PyTree,
        *examples: PyTree,
        mesh: devices.Mesh = None,
    ) -> tuple[tracing.Traced, PyTree]:
        """Freeze ``use(self, carry, *args, **bound)``, which returns the next carry and anything else.

        The first carry comes back too, in the dtypes that it goes on to have: a state of 0 may turn float.
        """

        def call(old: PyTree, *args: PyTree, loss: Any, params: list[Any], **bound: PyTree) -> Any:
            model = dataclasses.replace(self.model, fixed=params)
            new, other = use(dataclasses.replace(self, function=loss, model=model), old, *args, **bound)
            with jax.numpy_dtype_promotion("standard"):
                return jax.tree.map(_at_least_as_wide, new, old), other

        bound = {"loss": self.function, "params": self.model.fixed} | bound
        while True:
            example = carry if mesh is None else jax.tree.map(tracing.type_of, carry)
            traced = tracing.trace(call, bound, example, *examples, mesh=mesh)
            wider = traced.code.result_type[0]
            if all(a.dtype == b.dtype for a, b in zip(*map(jax.tree.leaves, (carry, wider)), strict=True)):
                return traced, carry
            carry = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), carry, wider)

    def __call__(
        self,
        weights: list[Array],
        carried: list[Array],
        state: list[Array],
        key: PRNGKeyArray,
        args: Sequence[Any],
    ) -> tuple[Shaped[Array, ""], tuple[list[Array], list[Array], PyTree]]:
        """The loss; then the model's carried values, the leaves of the new state, and aux."""
        params, old = self.model.join(weights, carried), self.state_from(state)
        has_state = self.state is not None
        returned = self.function(params, *[old] * has_state, *[key] * bool(self.noisy), *args)
        value, *extras = _unpack(returned, ["new_state"] * has_state + ["aux"] * bool(self.has_aux))
        new, aux = extras[0] if has_state else None, extras[-1] if self.has_aux else None
        if (got := _shapes(self.state_from(state))) != (given := _shapes(new)):
            shown = (jax.tree.unflatten(*pair) for pair in (got, given))
            raise ValueError(
                "the loss must return a state of the shapes that it got, {}, not {}".format(*shown)
            )
        carried = self.model.carried_by(params, carried)
        return _scalar(value), (carried, jax.tree.leaves(new), jax.tree.map(jnp.asarray, aux))


def _shapes(tree: PyTree) -> tuple[Any, list[tuple[int, ...]]]:
    return jax.tree.structure(tree), [*map(jnp.shape, jax.tree.leaves(tree))]


def _unpack(returned: Any, names: list[str]) -> Sequence[Any]:
    def length(value: Any) -> int:
        return len(value) if isinstance(value, tuple | list) else 0

    if not names:
        return (returned,)
    if len(names) == 2 and length(returned) == 2 and length(returned[1]) == 2:  # as `jax.grad` has it
        return returned[0], *returned[1]
    if length(returned) != 1 + len(names):
        raise TypeError(f"the loss must return (loss, {', '.join(names)}), not {returned!r}")
    return returned


def _scalar(value: Any) -> Shaped[Array, ""]:
    if not (checks.is_array(value) or isinstance(value, numbers.Real)) or jnp.iscomplexobj(value):
        advice = "; to return more, pass has_aux=True" if isinstance(value, tuple) else ""
        raise TypeError(f"the loss must return one real number, not {value!r}{advice}")
    value = jnp.asarray(value)
    if value.shape != ():
        raise ValueError(f"the loss must be a scalar, but has shape {value.shape}; sum or average it")
    return value


def _at_least_as_wide(new: Any, old: Array) -> Array:
    new = jnp.asarray(new)
    return new if checks.is_key(new) else new.astype(jnp.result_type(new, old))
