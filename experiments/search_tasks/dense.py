"""Dense and convolutional nets, from 100 to 200,000 weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from linen_models import CNN, MLP

from search_tasks.task import Task, digits, fashion, generated, minibatches, starts


def spirals() -> Task:
    """A 2-8-8-1 net of 105 weights gives ±1 on two spirals of 32 fixed points each."""
    model, turn, signs = MLP((8, 8, 1), jnp.tanh), np.linspace(1, 8, 64), np.resize([1, -1], 64)
    x = jnp.asarray(np.c_[np.cos(turn), np.sin(turn)] * (turn * signs / 4)[:, None])
    return Task(
        lambda params: jnp.mean((model.apply(params, x)[:, 0] - signs) ** 2), starts(model, x), 32, 512
    )


def binary() -> Task:
    """A 64-12-10 net of sign units, whose first layer has no gradient, on digits."""
    return minibatches(MLP((12, 10), jnp.sign), digits(), 32, 128, 256)


def small_mlp() -> Task:
    """A 64-16-10 net on digits, with only 16 children."""
    return minibatches(MLP((16, 10)), digits(), 32, 16, 1200)


def raw_pixels() -> Task:
    """A 64-16-10 net on digits whose pixels are 30 times too large for its first layer."""
    return minibatches(MLP((16, 10)), tuple((30 * x, y) for x, y in digits()), 32, 64, 256)


def mlp() -> Task:
    """A 196-128-10 net of 26,506 weights on Fashion-MNIST at 14 × 14."""
    return minibatches(MLP((128, 10)), fashion(14), 32, 64, 128)


def wide_mlp() -> Task:
    """A 784-256-10 net of 203,530 weights on Fashion-MNIST."""
    return minibatches(MLP((256, 10)), fashion(28), 32, 32, 96)


def student() -> Task:
    """A 16-32-32-4 net copies a random teacher of its own shape, from batches of 16."""
    model = MLP((32, 32, 4), jax.nn.gelu)
    start = starts(model, jnp.zeros((1, 16)))
    teacher = jax.tree.map(lambda leaf: 2 * leaf, start(jax.random.key(999)))

    def loss(params: Any, key: Array, count: int = 16) -> Array:
        x = jax.random.normal(key, (count, 16))
        return jnp.mean((model.apply(params, x) - model.apply(teacher, x)) ** 2)

    return generated(loss, start, 256, 192)


def autoencoder() -> Task:
    """A 196-128-32-196 net of 35,812 weights reproduces Fashion-MNIST at 14 × 14, in minibatches of 16."""
    data = tuple((x, x) for x, _ in fashion(14))
    return minibatches(MLP((128, 32, 196)), data, 16, 64, 192, cost=lambda x, y: jnp.mean((x - y) ** 2))


def convolution() -> Task:
    """A CNN of 8 and 16 channels on digits, in minibatches of 16."""
    return minibatches(CNN((8, 16)), tuple((x.reshape(-1, 8, 8, 1), y) for x, y in digits()), 16, 32, 192)


DEVELOPMENT = spirals, binary, small_mlp, raw_pixels, mlp, wide_mlp
HELD_OUT = student, autoencoder, convolution
