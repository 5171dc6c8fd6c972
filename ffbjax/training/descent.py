"""Gradient descent as a trainer: `init` makes the first state, and `step` takes one minibatch."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt32

from ffbjax import checks
from ffbjax.checkpoint import register
from ffbjax.run.history import Record
from ffbjax.run.loss import Loss
from ffbjax.run.tracing import Traced
from ffbjax.training import optimizers
from ffbjax.training.shuffle import shuffled


@register("training.State")
class State(NamedTuple):
    """The leaves of all that a step changes."""

    params: list[Array]
    masters: list[Array | None]  # float32 copies of the narrower weights, which would round small steps away
    opt_state: list[Array]
    carried: list[Array]  # by the model
    state: list[Array]  # the user's

    @property
    def wide(self) -> list[Array]:
        """The weights that the optimiser moves."""
        return [x if master is None else master for x, master in zip(self.params, self.masters, strict=True)]


def init(loss: Loss, optimizer: Any, opt_state: PyTree) -> tuple[State, optimizers.Optimizer]:
    """The first state, and the optimiser made ready for it."""
    weights = loss.model.weights
    masters = [x.astype(jnp.float32) if x.dtype.itemsize < 4 else None for x in weights]
    state = State(weights, masters, [], loss.model.carried, loss.state_leaves())
    ready, leaves = optimizers.start(optimizer, loss.model.shaped(state.wide), opt_state)
    return state._replace(opt_state=leaves), ready


@jax.jit
def streams(key: PRNGKeyArray) -> tuple[UInt32[Array, " 2"], PRNGKeyArray]:
    """A run's `seed` and `noise`."""
    orders, noise = jax.random.split(key)
    return jax.random.bits(orders, (2,), jnp.uint32), noise


class Descent(NamedTuple):
    """Steps on minibatches of one `size`, which is less than `batch_size` for the samples that remain."""

    update: Traced  # (state, rows, key) -> (state, record)
    seed: UInt32[Array, " 2"]  # of the orders
    noise: PRNGKeyArray
    samples: int
    batch_size: int
    size: int

    def step(self, state: State, index: Array) -> tuple[State, Record]:
        epoch, batch = jnp.divmod(index, -(-self.samples // self.batch_size))
        positions = batch * self.batch_size + jnp.arange(self.size, dtype=jnp.int32)
        rows = shuffled(self.seed, epoch, positions, self.samples)
        return self.update(state, rows, jax.random.fold_in(self.noise, index))


def update(
    optimizer: optimizers.Optimizer, loss: Loss, old: State, rows: Array, key: PRNGKeyArray, data: PyTree
) -> tuple[State, Record]:
    """One step on these rows of the data. It is traced anew for each run."""
    batch = jax.tree.map(lambda array: _take(array, rows), data)

    def evaluate(weights: list[Array]) -> tuple[Array, Any]:
        value, extras = loss(_cast(weights, old.params), old.carried, old.state, key, batch)
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"a loss of dtype {value.dtype} has no gradient; return a float, or use minimize")
        return value.astype(jnp.float32) if value.dtype.itemsize < 4 else value, extras

    (value, (carried, state, aux)), grad = jax.value_and_grad(evaluate, has_aux=True)(old.params)
    wide, opt_state = optimizer.update(
        old.opt_state, old.wide, value, _cast(grad, old.wide), lambda x: evaluate(x)[0]
    )
    if optimizer.skips_bad_steps:  # then a bad batch must not reach running means either
        carried, state = jax.tree.map(
            functools.partial(_if_finite, value), (carried, state), (old.carried, old.state)
        )
    masters = [None if master is None else x for x, master in zip(wide, old.masters, strict=True)]
    return State(_cast(wide, old.params), masters, opt_state, carried, state), Record(value, aux)


def _cast(arrays: list[Array], like: list[Array]) -> list[Array]:
    return [
        x if x.dtype == other.dtype else x.astype(other.dtype) for x, other in zip(arrays, like, strict=True)
    ]


def _take(array: Array, rows: Array) -> Array:
    """`array[rows]`. On a mesh with explicit axes, every device gets them all."""
    sharding = jax.typeof(array).sharding
    whole = sharding.update(spec=jax.P()) if any(sharding.spec) else None
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=whole)


def _if_finite(loss: Array, new: Any, old: Array) -> Any:
    """Floats keep their old values after a loss that is not finite. Counters and random streams go on."""
    if checks.is_key(new) or not jnp.issubdtype(jnp.result_type(new), jnp.inexact):
        return new
    with jax.numpy_dtype_promotion("standard"):
        return jnp.where(jnp.isfinite(loss), new, old)
