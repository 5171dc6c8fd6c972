"""What `ffbjax.fit` needs to train a machine: a step of contrastive divergence as a loss, and centring."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ffbjax import local
from ffbjax.boltzmann.rbm import Rbm
from ffbjax.boltzmann.sampling import Chain, blanked
from ffbjax.boltzmann.units import Params, against


@jax.jit
def gradient(rbm: Rbm, v: Array, samples: Array) -> Params:
    return rbm.gradient(*((x, rbm.hidden(rbm.state(x))) for x in (v, samples)))


@jax.jit(static_argnames="steps")
def contrast(
    rbm: Rbm, key: Array, v: Array, steps: int, chains: Array | None = None, known: Array | None = None
) -> tuple[Params, Array, Array]:
    """The gradient, the samples that it came from, and the mean squared error of v's reconstruction.

    The samples' chains start at `chains`; or else at v, with all but the `known` units at rest.
    """
    data = start = Chain.at([rbm], rbm.state(v))
    if chains is not None:
        start = Chain.at([rbm], rbm.state(chains))
    elif known is not None:
        start = Chain.at([rbm], blanked(rbm, v, known))
    end = start.run([rbm], key, steps, known)
    samples = rbm.value(end.z)
    made = end.mean if chains is None else rbm.visible(data.top)
    errors = ((made - data.z) * against(jnp.asarray(rbm.units.noise(rbm.params), made.dtype), made)) ** 2
    if known is not None:
        unknown = ~jnp.broadcast_to(known, errors.shape)
        errors = jnp.where(unknown, errors, 0) / jnp.maximum(unknown.mean(dtype=made.dtype), 1 / errors.size)
    return rbm.gradient((v, data.top), (samples, end.top)), samples, errors.mean()


def centring(optimizer: optax.GradientTransformation, fields: local.Fields, mean: Array) -> Any:
    """The optimiser, stepping as if `mean` were taken from each clip, and the hidden biases made up for it.

    See Montavon and Müller, "Deep Boltzmann Machines and the Centering Trick" (2012).
    """
    rank = len(fields.input_shape)
    shared, taps = [i for i, flag in enumerate(fields.shared) if flag], range(-rank, 0)
    window = jnp.expand_dims(local.patches(mean, fields).mean(shared, keepdims=True), rank)

    def before(gradient: Params, _: Any) -> Params:
        through_bias = jnp.expand_dims(gradient["hidden_bias"], taps) * window.astype(
            gradient["hidden_bias"].dtype
        )
        return gradient | {"weights": gradient["weights"] - through_bias.astype(gradient["weights"].dtype)}

    def after(steps: Params, _: Any) -> Params:
        shift = (steps["weights"] * window.astype(steps["weights"].dtype)).sum(taps)
        return steps | {"hidden_bias": steps["hidden_bias"] - shift.astype(steps["hidden_bias"].dtype)}

    return optax.chain(optax.stateless(before), optimizer, optax.stateless(after))


@jax.custom_vjp
def with_gradient(value: Array, params: Params, gradient: Params) -> Array:
    """`value`, as a function of the parameters that has this gradient."""
    return value


def _backward(gradient: Params, cotangent: Array) -> tuple[Any, ...]:
    return None, jax.tree.map(lambda x: x * lax.convert_element_type(cotangent, x.dtype), gradient), None


with_gradient.defvjp(lambda value, params, gradient: (value, gradient), _backward)
