"""What `fit` returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ffbjax.checkpoint import register
from ffbjax.run import history
from ffbjax.run.history import Record
from ffbjax.run.loop import Run
from ffbjax.run.loss import Loss
from ffbjax.run.status import Status
from ffbjax.training.optimizers import Optimizer


@register("training.Result")
class Result(NamedTuple):
    """Where `fit` ended."""

    params: PyTree
    """The parameters after the last step."""
    loss: Float[Array, ""]
    """The losses of the last epoch's worth of steps, averaged over their samples."""
    history: Float[Array, " steps"]
    """Each minibatch's loss, before its update."""
    epochs: Int[Array, ""]
    """How many were completed."""
    opt_state: list[Array]
    """The leaves of the optimiser's state, in a list so that they load without `like=`."""
    status: Int[Array, ""] | int = Status.FINISHED.value
    """Why the run ended: a value of `Status`."""
    state: PyTree = None
    """The last state that the loss returned, if `state=` was given."""
    aux: PyTree = None
    """With `has_aux`, each step's, stacked along a first axis as `history` is."""


def report(
    loss: Loss, optimizer: Optimizer, samples: int, batch_size: int, run: Run, records: Record, status: Array
) -> Result:
    state, period = run.state, -(-samples // batch_size)
    losses, aux = history.filled(records, run.step, Record(np.nan, jax.tree.map(lambda _: 0, records.aux)))
    xp: Any = np if isinstance(losses, np.ndarray) else jnp  # JAX would compile for each length

    recent = losses[-period:]
    batches = np.arange(len(losses) - len(recent), len(losses)) % period
    shares = (np.minimum(batch_size, samples - batches * batch_size) / samples).astype(losses.dtype)
    if optimizer.skips_bad_steps:
        recent, shares = (xp.where(xp.isfinite(recent), x, 0) for x in (recent, shares))
    with np.errstate(all="ignore"):
        mean, epochs = jax.device_put(((recent * shares).sum() / shares.sum(), xp.int32(run.step) // period))

    params = loss.model.join(optimizer.unperturbed(state.opt_state, state.params), state.carried)
    return Result(params, mean, losses, epochs, state.opt_state, status, loss.state_from(state.state), aux)
