"""The Spiking Boltzmann Machine of Hinton and Brown, as MLib builds it: one RBM over a whole clip.

    E(v, h) = −⟨h, mul(v, W)⟩ − ⟨a, v⟩ − ⟨b, h⟩

for binary v and h. The biases a and b are shared along the same axes as W, so a machine that is shared in
time runs on clips of any length.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from ffbjax import checkpoint, checks, local, training
from ffbjax.local.operations import Input, Output

_ROUNDING = 1e-6

Params = dict[str, Array]
"""A machine's weights and biases, by name."""
Samples = Shaped[ArrayLike, "*samples_and_input"]  # visible arrays whose batch need not match the data's


@checkpoint.register("Machine")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Machine:
    """A restricted Boltzmann machine whose visible units are the input of `fields`, and hidden its output.

    Visible and hidden arrays hold states or probabilities, from 0 to 1, after any batch axes.

    >>> machine = Machine(local.Fields((30, 30, 20), (30, 30, 5), shared=(False, False, True), units=100))
    >>> machine.shapes
    {'weights': (1, 1, 1, 100, 30, 30, 5), 'visible_bias': (30, 30, 1), 'hidden_bias': (1, 1, 1, 100)}
    """

    fields: local.Fields

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter."""
        fields = self.fields
        return {
            "weights": fields.weight_shape,
            "visible_bias": tuple(1 if axis.shared else axis.size for axis in fields.axes),
            "hidden_bias": fields.weight_shape[: len(fields.output_shape)],
        }

    def init(self, key: PRNGKeyArray, *, data: Input | None = None) -> Params:
        """Small random weights and zero biases; given `data`, visible biases that match its means."""
        params = {name: jnp.zeros(shape) for name, shape in self.shapes.items()}
        params["weights"] = 0.1 * local.make_wb(key, self.fields)
        if data is not None:
            shared = [1 + i for i, flag in enumerate(self.fields.shared) if flag]
            mean = jnp.mean(self._examples(data), (0, *shared), float, keepdims=True)[0]
            params["visible_bias"] = jax.scipy.special.logit(mean.clip(1e-3, 1 - 1e-3))
        return params

    def resized(self, input_shape: int | Sequence[int]) -> "Machine":
        """The machine that runs the same parameters on an input of another size, such as a longer clip."""
        new = Machine(self.fields.resized(input_shape))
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
        """P(h = 1 | v) = σ(mul(v, W) + b)."""
        return jax.nn.sigmoid(self._hidden_input(params, v))

    def visible_probs(self, params: Params, h: Output) -> Float[Array, "..."]:
        """P(v = 1 | h) = σ(mult(h, W) + a)."""
        w, a, _ = self._unpack(params)
        return jax.nn.sigmoid(
            _plus(
                local.mult(
                    _probabilities("h", checks.batched("h", h, self.fields.output_shape)), w, self.fields
                ),
                a,
            )
        )

    def free_energy(self, params: Params, v: Input) -> Float[Array, "*batch"]:
        """F(v) = −log Σ_h exp −E(v, h) = −⟨a, v⟩ − Σ softplus(mul(v, W) + b), so P(v) = exp −F(v) / Z."""
        _, a, _ = self._unpack(params)
        v = self._visible(params, v)
        hidden = jax.nn.softplus(self._hidden_input(params, v))
        biased = v * lax.broadcast_to_rank(a, v.ndim)
        return -biased.sum(range(-a.ndim, 0)) - hidden.sum(range(-a.ndim - 1, 0))

    def gibbs(
        self,
        key: PRNGKeyArray,
        params: Params,
        v: Input,
        *,
        steps: int = 1,
        clamp: Bool[ArrayLike, "..."] | None = None,
    ) -> Float[Array, "..."]:
        """The visible state after `steps` rounds, from `v`, of sampling h given v and then v given h.

        Pixels keep their values where `clamp`, which broadcasts against `v`, is true.
        """
        v = self._visible(params, v)
        return _chain(self, key, params, v, _mask(clamp, v), checks.integer("steps", steps))[0]

    def fill(
        self,
        key: PRNGKeyArray,
        params: Params,
        v: Input,
        *,
        clamp: Bool[ArrayLike, "..."],
        steps: int = 50,
        burn_in: int = 20,
    ) -> Float[Array, "..."]:
        """P(v = 1 | the pixels where `clamp` is true), averaged over `steps` Gibbs rounds after `burn_in`.

        The other pixels of `v` are never read, and may be NaN.
        """
        v = checks.batched("v", v, self.fields.input_shape)
        known = _mask(clamp, v)
        v = self._visible(params, jnp.where(known, v, jnp.zeros_like(v)))
        start = jnp.where(known, v, jax.nn.sigmoid(_plus(jnp.zeros_like(v), self._unpack(params)[1])))
        first, second = jax.random.split(key)
        start, _ = _chain(self, first, params, start, known, checks.integer("burn_in", burn_in, 0))
        return jnp.where(
            known, v, _chain(self, second, params, start, known, checks.integer("steps", steps))[1]
        )

    def gradient(self, params: Params, v: Input, samples: Samples) -> Params:
        """The gradient of mean F(v) − mean F(samples), to descend.

        With samples from the machine itself, it estimates the gradient of the mean of −log P(v).
        """
        v, samples = self._visible(params, v), self._visible(params, samples)
        if not (v.size and samples.size):
            raise ValueError("v or samples has no examples, so there is no mean to take.")
        return _gradient(params, self, v, samples)

    def cd_gradient(self, key: PRNGKeyArray, params: Params, v: Input, *, steps: int = 1) -> Params:
        """Contrastive divergence, CD-`steps`: `gradient` against chains that start at the data."""
        return self.gradient(params, v, self.gibbs(key, params, v, steps=steps))

    def pcd_gradient(
        self, key: PRNGKeyArray, params: Params, v: Input, chains: Samples, *, steps: int = 1
    ) -> tuple[Params, Float[Array, "..."]]:
        """Persistent contrastive divergence: the gradient, and the advanced chains to pass in next time."""
        advanced = self.gibbs(key, params, chains, steps=steps)
        return self.gradient(params, v, advanced), advanced

    def fit(
        self,
        key: PRNGKeyArray,
        params: Params,
        data: Input,
        *,
        optimizer: optax.GradientTransformation,
        epochs: int | None,
        batch_size: int = 16,
        steps: int = 1,
        persistent: bool = False,
        **options: Any,
    ) -> Any:
        """Train on shuffled minibatches by CD-`steps`, or by persistent CD with `batch_size` chains.

        This is `ffbjax.fit` on the loss mean F(data) − mean F(samples), and `options` are its `callback`,
        `every`, `progress`, `seconds`, `checkpoint`, `checkpoint_seconds`, `opt_state` and `throw`.

        Returns:
            The parameters. With `throw=False`, where they may be those of a failed run, the whole
            `training.Result`, with its `params` and `status`. A callback gets that too.
        """
        examples, steps = self._examples(data), checks.integer("steps", steps)
        self._unpack(params)
        pick, key = jax.random.split(checks.key(key))
        count = min(checks.integer("batch_size", batch_size), len(examples))
        chains = (
            self._visible(params, examples[jax.random.permutation(pick, len(examples))[:count]])
            if persistent
            else ()
        )

        def contrast(params: Params, chains: Any, key: PRNGKeyArray, v: Array) -> tuple[Array, Any]:
            samples = self.gibbs(key, lax.stop_gradient(params), chains if persistent else v, steps=steps)
            return _contrast(params, self, v, samples), samples if persistent else ()

        options |= {"optimizer": optimizer, "epochs": epochs, "batch_size": batch_size}
        result = training.fit(contrast, params, (examples,), key=key, noisy=True, state=chains, **options)
        return result.params if options.get("throw", True) else result

    def _unpack(self, params: Params) -> tuple[Array, Array, Array]:
        """W, a and b, checked, and in float32 at least: narrower probabilities would bias the samples."""
        shapes = {name: jnp.shape(array) for name, array in params.items()}
        if shapes != self.shapes:
            raise ValueError(f"params must have the shapes {self.shapes}; got {shapes}.")
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*params.values(), jnp.float32)
        w, a, b = (jnp.asarray(params[name], dtype) for name in self.shapes)
        return w, a, b

    def _visible(self, params: Params, v: Input) -> Array:
        return _probabilities("v", checks.batched("v", v, self.fields.input_shape)).astype(
            self._unpack(params)[0].dtype
        )

    def _hidden_input(self, params: Params, v: Input) -> Array:
        w, _, b = self._unpack(params)
        return _plus(local.mul(self._visible(params, v), w, self.fields), b)

    def _examples(self, data: Input) -> Array:
        """A data set with one batch axis."""
        examples = _probabilities("data", checks.batched("data", data, self.fields.input_shape)).reshape(
            -1, *self.fields.input_shape
        )
        if not len(examples):
            raise ValueError("data has no examples.")
        return examples


def _contrast(params: Params, machine: Machine, v: Array, samples: Array) -> Array:
    return machine.free_energy(params, v).mean() - machine.free_energy(params, samples).mean()


_gradient = jax.jit(jax.grad(_contrast))


@partial(jax.jit, static_argnames="steps")
def _chain(
    machine: Machine, key: Array, params: Params, v: Array, clamp: Array, steps: int
) -> tuple[Array, Array]:
    """Block Gibbs sampling: the last visible state, and the mean of the visible probabilities on the way."""

    def advance(carry: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
        state, total = carry
        up, down = jax.random.split(key)
        probs = machine.visible_probs(params, _sample(up, machine.hidden_probs(params, state)))
        sample = _sample(down, probs).astype(v.dtype)
        return (jnp.where(clamp, v, sample), total + probs), None

    (last, total), _ = lax.scan(advance, (v, jnp.zeros_like(v)), jax.random.split(key, steps))
    return last, total / max(steps, 1)


def _sample(key: Array, probs: Array) -> Array:
    """`jax.random.bernoulli`, drawn flat: in four or five dimensions it takes seconds to compile."""
    on = jax.random.uniform(key, (probs.size,), probs.dtype).reshape(probs.shape) < probs
    return jnp.where(jnp.isnan(probs), probs, on.astype(probs.dtype))  # NaN must not pass for a state


def _plus(array: Array, bias: Array) -> Array:
    return array.astype(bias.dtype) + lax.broadcast_to_rank(bias, array.ndim)


def _mask(clamp: ArrayLike | None, v: Array) -> Array:
    mask = checks.array("clamp", False if clamp is None else clamp)
    if mask.dtype != bool:
        raise TypeError(f"clamp must be a boolean mask; got {mask.dtype}.")
    if mask.ndim > v.ndim or any(
        m not in (1, n) for m, n in zip(mask.shape[::-1], v.shape[::-1], strict=False)
    ):
        raise ValueError(f"clamp must broadcast to the shape of v, {v.shape}; got {mask.shape}.")
    return lax.broadcast_to_rank(mask, v.ndim)


def _probabilities(name: str, array: Array) -> Array:
    """Refuse values outside 0 to 1, but for rounding. Traced ones cannot be seen, so those become NaN."""
    if array.dtype == bool or not array.size:
        return array
    if isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
        array = array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(jnp.float32)
        return jnp.where((array >= -_ROUNDING) & (array <= 1 + _ROUNDING), array, jnp.nan)
    low, high = float(np.asarray(array).min()), float(np.asarray(array).max())
    if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
        raise ValueError(f"{name} must lie between 0 and 1; it runs from {low} to {high}. Rescale it.")
    return array
