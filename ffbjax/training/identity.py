"""What tells one call of `fit` from another, for its file."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ffbjax.checkpoint.digests import digest
from ffbjax.run import devices, tracing
from ffbjax.run.identity import LOSS, Identity, Probe
from ffbjax.run.loss import Loss
from ffbjax.training.descent import Descent, State
from ffbjax.training.optimizers import Optimizer


def of(
    loss: Loss, optimizer: Optimizer, trainer: Descent, start: State, key: Array, data: PyTree
) -> Identity:
    arrays = {"key": key, "params": (start.params, start.carried), "data": data}
    arrays |= {"state": start.state, "opt_state": start.opt_state}
    settings = {"batch_size": trainer.batch_size, "noisy": bool(loss.noisy)}

    def optimize(opt_state: list[Array], weights: list[Array], grad: list[Array], value: Array) -> Any:
        return optimizer.update(
            opt_state, weights, value, grad, lambda x: x[0].real.sum().astype(value.dtype)
        )

    def probe(state: State, steps: int) -> list[Probe]:
        if devices.shared_mesh((trainer, start)) is not None:  # a step takes all the processes
            return []
        rows = np.linspace(0, trainer.samples - 1, trainer.batch_size).astype(np.int32)
        losses, moves = np.array([_try(trainer.update, at, rows, key) for at in (state, start)]).T
        return [Probe.of_losses(losses), Probe("optimizer", moves, 0.01 * np.nan_to_num(moves))]

    types = jax.tree.map(tracing.type_of, (start.opt_state, start.wide, start.wide))
    return Identity(
        settings | {name: digest(tree) for name, tree in arrays.items()},
        {
            "optimizer": tracing.trace(optimize, {}, *types, trainer.update.code.result_type[1].loss),
            LOSS: trainer.update,
        },
        probe,
        loss.model,
        lambda state: loss.model.join(state.params, state.carried),
    )


@tracing.compiled
def _try(update: tracing.Traced, old: State, rows: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
    """A step's loss, and how far it moves the weights."""
    new, record = update(old, rows, key)
    moves = (
        jnp.nansum(abs(a - b).astype(record.loss.dtype)) for a, b in zip(new.wide, old.wide, strict=True)
    )
    return record.loss, jnp.stack([*moves]).sum()
