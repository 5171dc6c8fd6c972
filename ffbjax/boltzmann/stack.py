"""Machines on top of each other, trained greedily."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ffbjax import checks
from ffbjax.boltzmann import completion, sampling
from ffbjax.boltzmann.machine import Machine, Mask
from ffbjax.boltzmann.rbm import Rbm
from ffbjax.boltzmann.units import Params
from ffbjax.checkpoint import register
from ffbjax.local.operations import Input, Output
from ffbjax.run.status import Status
from ffbjax.training import Result


@register("MachineStack")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Stack:
    """Machines from the bottom up, each a model of the hidden units of the one below.

    Its parameters are a list with an entry for each machine.

    >>> from ffbjax import local
    >>> bottom = Machine(local.Fields((30, 30, 20), (30, 30, 5), shared=(False, False, True), units=100))
    >>> [machine.fields.output_shape for machine in Stack([bottom, bottom.above(50)]).machines]
    [(1, 1, 16, 100), (1, 1, 7, 1, 50)]
    """

    machines: Sequence[Machine]

    def __post_init__(self) -> None:
        object.__setattr__(self, "machines", tuple(self.machines))
        if not self.machines:
            raise ValueError("A stack needs at least one machine.")
        for level, (lower, upper) in enumerate(zip(self.machines, self.machines[1:], strict=False), start=1):
            if upper.fields.input_shape != lower.fields.output_shape:
                raise ValueError(
                    f"Machine {level} must have the input shape {lower.fields.output_shape}, the output of "
                    f"the one below; got {upper.fields.input_shape}. Build it with that one's `above`."
                )
            if upper.visible != "binary":
                raise ValueError(f"Machine {level} models hidden units, so its visible ones must be binary.")

    def resized(self, input_shape: int | Sequence[int]) -> "Stack":
        """The stack that runs the same parameters on an input of another size."""
        machines = []
        for machine in self.machines:
            machines.append(machine.resized(input_shape))
            input_shape = machines[-1].fields.output_shape
        return Stack(machines)

    def fit(
        self,
        key: PRNGKeyArray,
        data: Input,
        *,
        params: Sequence[Params] = (),
        clamp: Mask | Callable[[Array], Mask] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> list[Any]:
        """`Machine.fit` each machine in turn to the hidden probabilities of the one below.

        Args:
            params: Where the machines start, from the bottom up. Those that it leaves out start from `init`.
            clamp: For the bottom machine.
            checkpoint: Given "run.npz", machine 0 keeps `run-0.npz`, and so on.
            options: The others of `Machine.fit`, for each machine's run.

        Returns:
            What `Machine.fit` gives for each. With `throw=False` those are results, and outside `jit` and
            `vmap` the first that failed is the last.
        """
        self._layers(params, len(self.machines[: len(params)]))
        fitted: list[Any] = []
        for level, machine in enumerate(self.machines):
            if level:
                below = fitted[-1]
                if isinstance(below, Result):
                    if not isinstance(below.status, jax.core.Tracer) and below.status == Status.NOT_FINITE:
                        break
                    below = below.params
                data = self.machines[level - 1].hidden_probs(below, data)
            start, train = jax.random.split(jax.random.fold_in(key, level))
            fitted.append(
                machine.fit(
                    train,
                    params[level] if level < len(params) else machine.init(start, data=data),
                    data,
                    clamp=None if level else clamp,
                    checkpoint=checkpoint and Path(checkpoint).with_stem(f"{Path(checkpoint).stem}-{level}"),
                    **options,
                )
            )
        return fitted

    def up(self, params: Sequence[Params], v: Input) -> Float[Array, "..."]:
        """The top machine's hidden probabilities, by passing probabilities up."""
        for machine, layer in zip(self.machines, params, strict=True):
            v = machine.hidden_probs(layer, v)
        return jnp.asarray(v)

    def down(self, params: Sequence[Params], h: Output) -> Float[Array, "..."]:
        """The bottom machine's visible means, by passing probabilities down from the top."""
        for machine, layer in zip(self.machines[::-1], params[::-1], strict=True):
            h = machine.visible_probs(layer, h)
        return jnp.asarray(h)

    def sample(
        self, key: PRNGKeyArray, params: Sequence[Params], count: int = 1, *, steps: int = 1000
    ) -> Float[Array, "count ..."]:
        """New clips: the top machine's `sample`, from which each one below samples its visible units."""
        count, steps = checks.integer("count", count), checks.integer("steps", steps)
        return sampling.sample(self._layers(params), checks.key(key), count, steps)

    def fill(
        self,
        key: PRNGKeyArray,
        params: Sequence[Params],
        v: Input,
        *,
        clamp: Mask,
        steps: int = 50,
        burn_in: int = 20,
        chains: int = 1,
    ) -> Float[Array, "..."]:
        """As `Machine.fill`, with rounds that pass probabilities up the whole stack, and samples down it."""
        return completion.fill(self._layers(params), key, v, clamp, (steps, burn_in, chains))

    def extend(
        self,
        key: PRNGKeyArray,
        params: Sequence[Params],
        v: Input,
        frames: int = 1,
        *,
        steps: int = 50,
        burn_in: int = 20,
        chains: int = 1,
    ) -> Float[Array, "..."]:
        """As `Machine.extend`, with the rounds of `fill`."""

        def resized(shape: tuple[int, ...]) -> list[Rbm]:
            return self.resized(shape)._layers(params)

        return completion.extend(self._layers(params), resized, key, v, frames, (steps, burn_in, chains))

    def _layers(self, params: Sequence[Params], count: int | None = None) -> list[Rbm]:
        """The lowest `count` machines, with their parameters."""
        machines = self.machines[:count]
        if not isinstance(params, Sequence) or len(params) != len(machines):
            raise ValueError(
                f"params must be a list with a dict for each of the {len(self.machines)} machines."
            )
        return [machine._with(own) for machine, own in zip(machines, params, strict=True)]
