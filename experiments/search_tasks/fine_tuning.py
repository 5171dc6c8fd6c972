"""Nets that start trained."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from linen_models import MLP

import ffbjax
from search_tasks.task import Data, Task, digits, fashion, minibatches


def _trained(model: Any, data: tuple[Data, Data], steps: int, rate: float) -> Any:
    task, key = minibatches(model, data, 32, 0, 0), jax.random.key(0)
    options = {"key": key, "optimizer": optax.adam(rate), "epochs": steps, "noisy": True}
    return ffbjax.fit(
        lambda params, key, _: task.loss(params, key), task.start(key), np.zeros(1), **options
    ).params


def shifted() -> Task:
    """A 64-24-10 net that has learnt digits is given them one pixel to the right."""
    model = MLP((24, 10))
    start, moved = _trained(model, digits(), 1000, 3e-3), tuple((jnp.roll(x, 1, 1), y) for x, y in digits())
    return minibatches(model, moved, 32, 32, 256)._replace(start=lambda _: start)


def polished() -> Task:
    """An FFB net that Adam has half trained on Fashion-MNIST at 7 × 7 goes on with the same data."""
    model = ffbjax.FFBNet(in_dim=49, out_dim=10, depth=3, width=64)
    start = _trained(model, fashion(7), 150, 2e-2)
    return minibatches(model, fashion(7), 64, 128, 256)._replace(start=lambda _: start)


def pruned() -> Task:
    """A trained 49-32-32-10 net recovers from the loss of a random third of its weights."""
    model = MLP((32, 32, 10))
    trained = _trained(model, fashion(7), 1500, 3e-3)

    def start(key: jax.Array) -> Any:
        return jax.tree.map(lambda leaf: leaf * jax.random.bernoulli(key, 2 / 3, leaf.shape), trained)

    return minibatches(model, fashion(7), 32, 64, 192)._replace(start=start)


DEVELOPMENT = shifted, polished
HELD_OUT = (pruned,)
