"""What `minimize` returns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree, Real, Shaped

from ffbjax import checks
from ffbjax.checkpoint import register
from ffbjax.run import history
from ffbjax.run.history import Record
from ffbjax.run.loop import Run
from ffbjax.run.loss import Loss
from ffbjax.run.status import Status
from ffbjax.search.flat import Flattener
from ffbjax.search.state import Info


@register("search.Result")
class Result(NamedTuple):
    """What `minimize` found."""

    params: PyTree
    """The best so far."""
    loss: Real[Array, ""]
    """Its loss: an integer if the loss function gives one, and otherwise a float of at least 32 bits."""
    history: Real[Array, " generations"]
    """That loss after each generation."""
    evaluations: Shaped[Array, ""]
    """How often the loss was evaluated, the start's evaluation included."""
    generations: Shaped[Array, ""]
    """How many were run."""
    status: Int[Array, ""] | int = Status.FINISHED.value
    """Why the run ended: a value of `Status`."""
    aux: PyTree = None
    """With `has_aux`, the best's after each generation, stacked along a first axis as `history` is."""
    state: PyTree = None
    """If `state=` was given, the mean of those that the last generation's children returned."""
    info: Info | None = None
    """The strategy's centre, σ and step, and the last generation's losses."""


def report(loss: Loss, cost: int, run: Run, records: Record, status: Array) -> Result:
    """`cost` is the evaluations in a generation."""
    state, model = run.state, loss.model
    losses, aux = history.filled(records, run.step, Record(state.loss, state.aux))
    counter = jnp.int32 if len(losses) * cost < checks.INT32_MAX else jnp.result_type(float)
    return Result(
        model.join(Flattener.of(model).leaves(state.params)),
        state.loss,
        losses,
        _evaluations(state.generation, np.array(cost, counter)),
        state.generation,
        status,
        aux,
        loss.state_from(state.state),
        Info.of(state, model),
    )


@jax.jit
def _evaluations(generations: Array, cost: Array) -> Array:
    return 1 + generations.astype(cost.dtype) * cost
