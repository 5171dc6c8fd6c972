"""Ordinary Flax models, which know nothing of ffbjax."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import linen as nn
from jax import Array


class MLP(nn.Module):
    widths: tuple[int, ...]
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in self.widths[:-1]:
            x = self.activation(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1])(x)


class Policy(nn.Module):
    """A GRU that sees a sequence, and acts at each step."""

    width: int
    actions: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.Dense(self.actions)(nn.RNN(nn.GRUCell(self.width))(x))


class Transformer(nn.Module):
    """Causal, with its embedding tied to its output."""

    width: int
    layers: int
    alphabet: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        embed = nn.Embed(self.alphabet, self.width)
        x = embed(tokens) + nn.Embed(tokens.shape[-1], self.width)(jnp.arange(tokens.shape[-1]))
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += MLP((4 * self.width, self.width))(nn.LayerNorm()(x))
        return embed.attend(nn.LayerNorm()(x))


class CNN(nn.Module):
    channels: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for channels in self.channels:
            x = nn.relu(nn.Conv(channels, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))
