"""The Spiking Boltzmann Machine of Hinton and Brown, as MLib builds it: one RBM over a whole clip.

    E(v, h) = −⟨h, mul(v, W)⟩ − ⟨a, v⟩ − ⟨b, h⟩

for binary v and h. Gaussian units put z = (v − centre) / σ in place of v, and add |z|² / 2. The biases are
shared along the same axes as W, so a machine that is shared in time runs on clips of any length.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from ffbjax import checkpoint, checks, local, training
from ffbjax.boltzmann import completion, learning, sampling, units
from ffbjax.boltzmann.rbm import Rbm
from ffbjax.boltzmann.units import Params
from ffbjax.local.operations import Input, Output

ADAM = optax.adam(3e-3)

Samples = Shaped[ArrayLike, "*samples_and_input"]  # visible arrays whose batch need not match the data's
Mask = Bool[ArrayLike, "..."]


@checkpoint.register("Machine")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Machine:
    """A restricted Boltzmann machine whose visible units are the input of `fields`, and hidden its output.

    Arrays of either may have any batch axes first. Binary units hold states or probabilities, from 0 to 1.

    >>> machine = Machine(local.Fields((30, 30, 20), (30, 30, 5), shared=(False, False, True), units=100))
    >>> machine.shapes
    {'weights': (1, 1, 1, 100, 30, 30, 5), 'visible_bias': (30, 30, 1), 'hidden_bias': (1, 1, 1, 100)}

    Attributes:
        visible: "binary", or "gaussian" for real numbers in any units, with learned variances.
    """

    fields: local.Fields
    visible: Literal["binary", "gaussian"] = "binary"

    def __post_init__(self) -> None:
        checks.choice("visible", self.visible, units.KINDS)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter."""
        fields = self.fields
        each_unit = tuple(1 if axis.shared else axis.size for axis in fields.axes)
        return {
            "weights": fields.weight_shape,
            **dict.fromkeys(self._units.names, each_unit),
            "hidden_bias": fields.weight_shape[: len(fields.output_shape)],
        }

    def init(self, key: PRNGKeyArray, *, data: Input | None = None) -> Params:
        """Small random weights. Given `data`, visible units match its means, and Gaussian ones its spread."""
        blank = self._units.blank()
        params = {name: jnp.full(shape, blank.get(name, 0), float) for name, shape in self.shapes.items()}
        params["weights"] = 0.1 * local.make_wb(key, self.fields)
        return params if data is None else params | self._matching(self._examples(data))

    def resized(self, input_shape: int | Sequence[int]) -> "Machine":
        """The machine that runs the same parameters on an input of another size, such as a longer clip."""
        new = Machine(self.fields.resized(input_shape), self.visible)
        if new.shapes != self.shapes:
            raise ValueError(
                f"Resizing would change the visible biases' shape from {self.shapes['visible_bias']} to "
                f"{new.shapes['visible_bias']}. Resize only the shared axes."
            )
        return new

    def above(self, units: int, *, field: int = 4, step: int = 2) -> "Machine":
        """A machine whose visible units are this one's hidden units.

        Its windows take `field` positions, every `step`, along each shared axis, and span the other axes.
        """
        shape, shared = self.fields.output_shape, (*self.fields.shared, False)
        field_shape = [field if flag else size for size, flag in zip(shape, shared, strict=True)]
        steps = [step if flag else 1 for flag in shared]
        return Machine(local.Fields(shape, field_shape, steps, shared, units))

    def hidden_probs(self, params: Params, v: Input) -> Float[Array, "..."]:
        """P(h = 1 | v) = sigmoid(mul(v, W) + b)."""
        return _hidden_probs(self._with(params), self._visible("v", v))

    def visible_probs(self, params: Params, h: Output) -> Float[Array, "..."]:
        """The mean of v given h. For binary units that is P(v = 1 | h) = sigmoid(mult(h, W) + a)."""
        h = units.checked(units.Binary(), "h", checks.batched("h", h, self.fields.output_shape))
        return _visible_means(self._with(params), h)

    def variances(self, params: Params) -> Float[Array, "..."]:
        """Of Gaussian units given h, in the data's units, and shared as the biases are."""
        if not isinstance(self._units, units.Gaussian):
            raise ValueError("only Gaussian units learn a variance; a binary one's is p · (1 − p).")
        return self._units.sigma(self._with(params).params) ** 2

    def free_energy(self, params: Params, v: Input) -> Float[Array, "*batch"]:
        """F(v) = −log Σ_h exp −E(v, h), so that P(v) = exp −F(v) / Z."""
        return _free_energy(self._with(params), self._visible("v", v))

    def log_partition(
        self, key: PRNGKeyArray, params: Params, *, chains: int = 128, steps: int = 2000
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """log Z and its standard error, by annealed importance sampling with `steps` Gibbs rounds a chain.

        With too few steps the estimate is too low, and the error nears 1, which is the most that it can show.
        """
        chains, steps = checks.integer("chains", chains, 2), checks.integer("steps", steps)
        return sampling.log_partition(self._with(params), checks.key(key), chains, steps)

    def log_likelihood(
        self, key: PRNGKeyArray, params: Params, v: Input, *, chains: int = 128, steps: int = 2000
    ) -> Float[Array, "*batch"]:
        """log P(v) for each clip, in nats: a density for Gaussian units. Its error is `log_partition`'s."""
        return -self.free_energy(params, v) - self.log_partition(key, params, chains=chains, steps=steps)[0]

    def sample(
        self, key: PRNGKeyArray, params: Params, count: int = 1, *, steps: int = 1000
    ) -> Float[Array, "count ..."]:
        """New clips, each the end of a chain of `steps` Gibbs rounds on which the weights rise from zero."""
        count, steps = checks.integer("count", count), checks.integer("steps", steps)
        return sampling.sample([self._with(params)], checks.key(key), count, steps)

    def gibbs(
        self, key: PRNGKeyArray, params: Params, v: Input, *, steps: int = 1, clamp: Mask | None = None
    ) -> Float[Array, "..."]:
        """The visible state after `steps` rounds, from `v`, of sampling h given v and then v given h.

        Pixels keep their values where `clamp`, which broadcasts against `v`, is true.
        """
        rbm, v = self._with(params), self._visible("v", v)
        return sampling.gibbs(rbm, key, v, completion.mask(clamp, v.shape), checks.integer("steps", steps))

    def fill(
        self,
        key: PRNGKeyArray,
        params: Params,
        v: Input,
        *,
        clamp: Mask,
        steps: int = 50,
        burn_in: int = 20,
        chains: int = 1,
    ) -> Float[Array, "..."]:
        """The mean of v given its pixels where `clamp` is true, over `steps` Gibbs rounds after `burn_in`.

        The other pixels of `v` are never read, and may be NaN. A chain that mixes slowly gives a sample
        rather than the mean; the average of several `chains` is then better.
        """
        return completion.fill([self._with(params)], key, v, clamp, (steps, burn_in, chains))

    def extend(
        self,
        key: PRNGKeyArray,
        params: Params,
        v: Input,
        frames: int = 1,
        *,
        steps: int = 50,
        burn_in: int = 20,
        chains: int = 1,
    ) -> Float[Array, "..."]:
        """`v`, of any length, and then its expected next `frames` along the last axis.

        Each step of the fields is a `fill`, given `v` and the expected frames so far.
        """

        def resized(shape: tuple[int, ...]) -> list[Rbm]:
            return [self.resized(shape)._with(params)]

        return completion.extend([self._with(params)], resized, key, v, frames, (steps, burn_in, chains))

    def gradient(self, params: Params, v: Input, samples: Samples) -> Params:
        """The gradient of mean F(v) − mean F(samples), to descend.

        With samples from the machine itself, it estimates the gradient of the mean of −log P(v).
        """
        return learning.gradient(self._with(params), self._some("v", v), self._some("samples", samples))

    def cd_gradient(self, key: PRNGKeyArray, params: Params, v: Input, *, steps: int = 1) -> Params:
        """Contrastive divergence, CD-`steps`: `gradient` against chains that start at the data."""
        return learning.contrast(self._with(params), key, self._some("v", v), checks.integer("steps", steps))[
            0
        ]

    def pcd_gradient(
        self, key: PRNGKeyArray, params: Params, v: Input, chains: Samples, *, steps: int = 1
    ) -> tuple[Params, Float[Array, "..."]]:
        """Persistent contrastive divergence: the gradient, and the advanced chains to pass in next time."""
        v, chains = self._some("v", v), self._some("chains", chains)
        return learning.contrast(self._with(params), key, v, checks.integer("steps", steps), chains)[:2]

    def fit(
        self,
        key: PRNGKeyArray,
        params: Params,
        data: Input,
        *,
        optimizer: optax.GradientTransformation = ADAM,
        epochs: int | None = None,
        batch_size: int = 16,
        steps: int = 1,
        persistent: bool = False,
        clamp: Mask | Callable[[Array], Mask] | None = None,
        centred: bool = False,
        **options: Any,
    ) -> Any:
        """Train on shuffled minibatches by CD-`steps`, or by persistent CD with `batch_size` chains.

        The loss that a run shows is the mean squared error with which the machine reconstructs a minibatch.
        Gaussian units that `init` got no data for first take their centre and spread from `data`.

        Args:
            optimizer: Adam at a rate of 0.003 by default.
            clamp: Train to predict, as `fill` does, the other pixels from those where this mask of one clip
                is true. A function of a key draws a mask for each clip. Give it about 10 `steps`.
            centred: Step as if the data's mean had been taken from binary units, as it is from Gaussian ones.
            options: Those of `ffbjax.fit`: `callback`, `every`, `progress`, `seconds`, `checkpoint`,
                `checkpoint_seconds`, `opt_state` and `throw`. So are `epochs` and its default.

        Returns:
            The parameters. With `throw=False`, where they may be those of a failed run, the whole
            `training.Result`, with its `params` and `status`. A callback gets that too.
        """
        if persistent and clamp is not None:
            raise ValueError("with clamp=, each clip has a chain of its own; leave out persistent=True.")
        examples, steps = self._examples(data), checks.integer("steps", steps)
        params = self._with(params).given
        params |= (fixed := self._fixed(params, examples))
        pick, key = jax.random.split(checks.key(key))
        chains: Any = ()
        if persistent:
            count = min(checks.integer("batch_size", batch_size), len(examples))
            chains = examples[jax.random.permutation(pick, len(examples))[:count]]
            chains = chains.astype(self._with(params).params["weights"].dtype)

        def one_mask(key: Array) -> Array:
            return completion.mask(clamp(key) if callable(clamp) else clamp, self.fields.input_shape)

        def loss(params: Params, chains: Any, key: PRNGKeyArray, v: Array) -> tuple[Array, Any]:
            known = None
            if clamp is not None:
                key, masks = jax.random.split(key)
                known = jax.vmap(one_mask)(jax.random.split(masks, len(v)))
            rbm = self._with(lax.stop_gradient(params))
            gradient, samples, error = learning.contrast(
                rbm, key, v, steps, chains if persistent else None, known
            )
            error += 0 * jnp.sum(rbm.params["hidden_bias"] ** 2)  # saturated units would hide a runaway
            return learning.with_gradient(error, params, gradient), samples if persistent else ()

        if fixed:  # or weight decay would move them
            optimizer = optax.selective_transform(
                optimizer, freeze_mask={name: name in fixed for name in params}
            )
        elif centred:
            optimizer = learning.centring(optimizer, self.fields, examples.mean(0, float))
        options |= {"optimizer": optimizer, "epochs": epochs, "batch_size": batch_size}
        result = training.fit(loss, params, (examples,), key=key, noisy=True, state=chains, **options)
        return result.params if options.get("throw", True) else result

    @property
    def _units(self) -> units.Units:
        return units.KINDS[self.visible]

    def _with(self, params: Params) -> Rbm:
        return Rbm(self.fields, self._units, checks.params(params, self.shapes))

    def _visible(self, name: str, v: Any) -> Array:
        return units.checked(self._units, name, checks.batched(name, v, self.fields.input_shape))

    def _some(self, name: str, v: Any) -> Array:
        if not (v := self._visible(name, v)).size:
            raise ValueError(f"{name} has no examples.")
        return v

    def _examples(self, data: Input) -> Array:
        """A data set with one batch axis."""
        return self._some("data", data).reshape(-1, *self.fields.input_shape)

    def _matching(self, examples: Array) -> Params:
        return self._units.matching(
            examples, (0, *(1 + i for i, flag in enumerate(self.fields.shared) if flag))
        )

    def _fixed(self, params: Params, examples: Array) -> Params:
        """The parameters that are not trained. If they are still blank, they match the examples."""
        if not (names := self._units.fixed):
            return {}
        blank, matching = self._units.blank(), self._matching(examples)
        unset = jnp.stack([(params[name] == blank[name]).all() for name in names]).all()
        return {
            name: jnp.where(unset, matching[name].astype(params[name].dtype), params[name]) for name in names
        }


@jax.jit
def _hidden_probs(rbm: Rbm, v: Array) -> Array:
    return rbm.hidden(rbm.state(v))


@jax.jit
def _visible_means(rbm: Rbm, h: Array) -> Array:
    return rbm.value(rbm.visible(h))


@jax.jit
def _free_energy(rbm: Rbm, v: Array) -> Array:
    return rbm.free_energy(rbm.state(v))
