"""Fixed filter bank nets."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ffbjax import FFBNet, sine_task
from search_tasks.task import TEST_KEY, Task, digits, fashion, generated, minibatches


def sine() -> Task:
    """Sean O'Connor's demonstration: 1,280 slopes within ±1 map 64 one-hot inputs to 64 sine waves."""
    net, (x, y) = FFBNet.classic(64, 5), sine_task(64)
    return Task(lambda params: jnp.sum((net.apply(params, x) - y) ** 2), net.init, 256, 1168, bounds=(-1, 1))


def denoiser() -> Task:
    """A net of width 128 and depth 4 takes noise off digits, 16 at a time."""
    net, ((images, _), (held, _)) = FFBNet(in_dim=64, out_dim=64, depth=4), digits()

    def error(params: Any, key: Array, clean: Array) -> Array:
        return jnp.mean((net.apply(params, clean + 0.5 * jax.random.normal(key, clean.shape)) - clean) ** 2)

    def loss(params: Any, key: Array) -> Array:
        rows_key, noise_key = jax.random.split(key)
        return error(params, noise_key, jax.random.choice(rows_key, images, (16,)))

    return Task(loss, net.init, 64, 400, lambda params: error(params, jax.random.key(TEST_KEY), held))


def friedman() -> Task:
    """A net of depth 8, in groups of 2, fits Friedman's first function from minibatches of 32."""
    net = FFBNet(in_dim=10, out_dim=1, depth=8, width=32, group=2)

    def loss(params: Any, key: Array, count: int = 32) -> Array:
        x = jax.random.uniform(key, (count, 10))
        y = 10 * jnp.sin(jnp.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
        y = (y - 14) / 5 + 0.2 * jax.random.normal(jax.random.fold_in(key, 1), (count,))
        return jnp.mean((net.apply(params, (x - 0.5) * 12**0.5)[:, 0] - y) ** 2)

    return generated(loss, net.init, 48, 512)


def clothes() -> Task:
    """A net of width 256 and depth 4 on Fashion-MNIST at 14 × 14, in minibatches of 32."""
    return minibatches(FFBNet(in_dim=196, out_dim=10, depth=4, width=256), fashion(14), 32, 128, 256)


def waves() -> Task:
    """A net of width 64 and depth 3 fits a pattern of waves at 128 fixed points of the plane."""
    net = FFBNet(in_dim=2, out_dim=1, depth=3, width=64)
    x = jax.random.uniform(jax.random.key(0), (128, 2), minval=-2, maxval=2)
    y = jnp.sin(2 * x[:, 0]) * jnp.cos(x[:, 0] + 1.5 * x[:, 1])
    return Task(lambda params: jnp.mean((net.apply(params, x)[:, 0] - y) ** 2), net.init, 32, 1024)


DEVELOPMENT = sine, denoiser, friedman
HELD_OUT = clothes, waves
