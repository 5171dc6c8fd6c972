"""Markov chains: block Gibbs sampling, and annealing. `layers` are machines from the bottom up."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ffbjax.boltzmann.rbm import Rbm
from ffbjax.boltzmann.units import against, bernoulli


class Chain(NamedTuple):
    z: Array
    top: Array  # the top machine's hidden probabilities, given z
    mean: Array  # of the visible means on the way

    @classmethod
    def at(cls, layers: Sequence[Rbm], z: Array) -> "Chain":
        return cls(z, functools.reduce(lambda below, rbm: rbm.hidden(below), layers, z), jnp.zeros_like(z))

    def run(self, layers: Sequence[Rbm], key: Array, steps: int, known: Array | None = None) -> "Chain":
        """Each round samples down from the top, and passes probabilities up. `known` units keep their z."""

        def advance(chain: Chain, seeds: Array) -> tuple[Chain, None]:
            z, mean = descend(layers, seeds[1:], bernoulli(seeds[0], chain.top))
            z = z if known is None else jnp.where(known, self.z, z)
            return Chain.at(layers, z)._replace(mean=chain.mean + mean / steps), None

        start = self._replace(mean=jnp.zeros_like(self.z))
        return lax.scan(advance, start, seeds_of(key, steps, len(layers) + 1))[0] if steps else start


def seeds_of(key: Array, *shape: int) -> Array:
    return jax.random.bits(key, (*shape, 2), jnp.uint32)


def descend(layers: Sequence[Rbm], seeds: Array, h: Array) -> tuple[Array, Array]:
    """From the top's hidden states, a sample of the bottom's visible ones, and its means."""
    mean = h
    for rbm, seed in zip(layers[::-1], seeds, strict=True):
        mean = rbm.visible(h)
        h = rbm.units.sample(seed, mean)
    return h, mean


def blanked(rbm: Rbm, v: Array, known: Array) -> Array:
    """The states of v's known units, with the others at rest."""
    return jnp.where(known, rbm.state(v), against(rbm.resting(), v))


@functools.partial(jax.jit, static_argnames="steps")
def gibbs(rbm: Rbm, key: Array, v: Array, known: Array, steps: int) -> Array:
    z = Chain.at([rbm], rbm.state(v)).run([rbm], key, steps, known).z
    return jnp.where(known, v.astype(z.dtype), rbm.value(z))


@functools.partial(jax.jit, static_argnames=("steps", "burn_in", "chains"))
def fill(
    layers: Sequence[Rbm], key: Array, v: Array, known: Array, steps: int, burn_in: int, chains: int
) -> Array:
    start = Chain.at(layers, blanked(layers[0], v, known))

    def one(keys: Array) -> Array:
        return start.run(layers, keys[0], burn_in, known).run(layers, keys[1], steps, known).mean

    mean = jax.vmap(one)(jax.random.split(key, (chains, 2))).mean(0)
    return jnp.where(known, v.astype(mean.dtype), layers[0].value(mean))


def _anneal(rbm: Rbm, steps: int, key: Array) -> tuple[Array, Array]:
    """One chain, on which the weights rise from nothing: its last state, and the logarithm of its weight.

    This is Neal's "Annealed Importance Sampling" (2001), with the hidden units summed out.
    """
    seeds, resting = seeds_of(key, steps + 1, 2), rbm.resting()
    betas = jnp.linspace(0, 1, steps + 1, dtype=resting.dtype)

    def advance(z: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        before, beta, seeds = step
        sent = rbm.up(z)
        old, new = (rbm.hidden_input(each * sent) for each in (before, beta))
        mean = rbm.visible(beta * bernoulli(seeds[0], jax.nn.sigmoid(new)))
        return rbm.units.sample(seeds[1], mean), jnp.sum(jax.nn.softplus(new) - jax.nn.softplus(old))

    z, gains = lax.scan(advance, rbm.units.sample(seeds[0, 0], resting), (betas[:-1], betas[1:], seeds[1:]))
    return z, gains.sum()


@functools.partial(jax.jit, static_argnames=("count", "steps"))
def sample(layers: Sequence[Rbm], key: Array, count: int, steps: int) -> Array:
    (*lower, top), (first, second) = layers, jax.random.split(key)
    z, _ = jax.vmap(functools.partial(_anneal, top, steps))(jax.random.split(first, count))
    return layers[0].value(descend(lower, seeds_of(second, len(lower)), z)[0])


@functools.partial(jax.jit, static_argnames=("chains", "steps"))
def log_partition(rbm: Rbm, key: Array, chains: int, steps: int) -> tuple[Array, Array]:
    """The estimate of log Z, and its standard error."""
    _, logs = jax.vmap(functools.partial(_anneal, rbm, steps))(jax.random.split(key, chains))
    weights, fields = jnp.exp(logs - logs.max()), rbm.fields
    apart: Any = (
        jnp.broadcast_to(rbm.units.log_partition(rbm.params), fields.input_shape).sum()
        + jnp.broadcast_to(jax.nn.softplus(rbm.params["hidden_bias"]), fields.output_shape).sum()
    )
    error = weights.std(ddof=1) / weights.mean() / math.sqrt(chains)
    return apart + logs.max() + jnp.log(weights.mean()), error
