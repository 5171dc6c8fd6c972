"""Recurrent nets and attention."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from linen_models import Policy, Transformer

from search_tasks.task import Task, entropy, generated, starts


def rnn() -> Task:
    """A tanh RNN of 8 units gives the product of its inputs of 2 and 3 steps ago, on one fixed batch."""
    model = nn.Sequential([nn.RNN(nn.SimpleCell(8)), nn.Dense(1)])
    x = jax.random.uniform(jax.random.key(0), (16, 12, 1), minval=-1, maxval=1)
    y = 3 * x[:, 1:-2] * x[:, :-3]
    return Task(lambda params: jnp.mean((model.apply(params, x)[:, 3:] - y) ** 2), starts(model, x), 64, 608)


def gru() -> Task:
    """A GRU of 12 units gives the product of the two inputs before the last."""
    model = Policy(12, 1)

    def loss(params: Any, key: Array, count: int = 8) -> Array:
        x = jax.random.normal(key, (count, 8, 1))
        return jnp.mean((model.apply(params, x)[:, 2:] - x[:, 1:-1] * x[:, :-2]) ** 2)

    return generated(loss, starts(model, jnp.zeros((1, 8, 1))), 64, 320)


def reversal() -> Task:
    """A Transformer of width 8 repeats three of six symbols backwards."""
    model = Transformer(8, 1, 6)

    def loss(params: Any, key: Array, count: int = 8) -> Array:
        symbols = jax.random.randint(key, (count, 3), 0, 6)
        text = jnp.concatenate([symbols, symbols[:, ::-1]], 1)
        return entropy(model.apply(params, text[:, :-1])[:, 2:], text[:, 3:])

    return generated(loss, starts(model, jnp.zeros((1, 5), int)), 32, 384)


def lstm() -> Task:
    """An LSTM of 8 units keeps the sum of the numbers that are marked, among 10."""
    model = nn.Sequential([nn.RNN(nn.LSTMCell(8)), nn.Dense(1)])

    def loss(params: Any, key: Array, count: int = 8) -> Array:
        numbers, marks = jax.random.normal(key, (2, count, 10, 1))
        x = jnp.concatenate([numbers, marks > 0.5], -1)
        return jnp.mean((model.apply(params, x) - (numbers * (marks > 0.5)).cumsum(1)) ** 2)

    return generated(loss, starts(model, jnp.zeros((1, 10, 2))), 24, 512)


def attention() -> Task:
    """One head of attention gives, for each of 6 points, the one that lies furthest in its direction."""
    model = nn.MultiHeadAttention(1, qkv_features=8)

    def loss(params: Any, key: Array, count: int = 8) -> Array:
        x = jax.random.normal(key, (count, 6, 4))
        return jnp.mean((model.apply(params, x) - jax.nn.one_hot((x @ x.mT).argmax(-1), 6) @ x) ** 2)

    return generated(loss, starts(model, jnp.zeros((1, 6, 4))), 48, 256)


DEVELOPMENT = rnn, gru, reversal
HELD_OUT = lstm, attention
