"""What the training studies compare. Each has `init` and `apply`, as `FFBNet` does."""

import dataclasses
import functools
import itertools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ffbjax import FFBNet, local, nn


class Model(Protocol):
    def init(self, key: Array) -> Any: ...
    def apply(self, params: Any, x: Array) -> Array: ...


@dataclasses.dataclass(frozen=True)
class Dense:
    sizes: tuple[int, int]

    def init(self, key: Array) -> tuple[Array, Array]:
        return jax.nn.initializers.lecun_uniform()(key, self.sizes), jnp.zeros(self.sizes[1])

    def apply(self, params: tuple[Array, Array], x: Array) -> Array:
        weights, bias = params
        return x @ weights + bias


@dataclasses.dataclass(frozen=True)
class LowRank:
    """A dense layer whose matrix is a product of two."""

    in_dim: int
    rank: int
    out_dim: int

    def init(self, key: Array) -> tuple[Array, tuple[Array, Array]]:
        first, second = jax.random.split(key)
        return Dense((self.in_dim, self.rank)).init(first)[0], Dense((self.rank, self.out_dim)).init(second)

    def apply(self, params: tuple[Array, tuple[Array, Array]], x: Array) -> Array:
        first, (second, bias) = params
        return x @ first @ second + bias


@dataclasses.dataclass(frozen=True)
class SwiGLU:
    dim: int
    units: int

    def init(self, key: Array) -> list[Array]:
        sizes = [(self.dim, self.units)] * 2 + [(self.units, self.dim)]
        return [Dense(own).init(key)[0] for own, key in zip(sizes, jax.random.split(key, 3), strict=True)]

    def apply(self, params: list[Array], x: Array) -> Array:
        gate, up, down = params
        return (jax.nn.silu(x @ gate) * (x @ up)) @ down


@dataclasses.dataclass(frozen=True)
class Classifier:
    """`nn.Linear` down to 64 features, a norm and a block inside a skip, another norm, and a dense head."""

    in_dim: int
    block: Model

    @property
    def parts(self) -> "Chain":
        return Chain(nn.Linear(in_dim=self.in_dim, out_dim=64, taps=2), self.block, Dense((64, 10)))

    def init(self, key: Array) -> list[Any]:
        return self.parts.init(key)

    def apply(self, params: list[Any], x: Array) -> Array:
        stem, block, head = (
            functools.partial(part.apply, own) for part, own in zip(self.parts.layers, params, strict=True)
        )
        x = stem(x)
        return head(jax.nn.standardize(x + block(jax.nn.standardize(x))))


@dataclasses.dataclass(frozen=True)
class LinearFFB:
    """An FFB net whose units have one slope for both sides."""

    net: FFBNet

    def init(self, key: Array) -> dict[str, Array]:
        params = self.net.init(key)
        return params | {"slopes": params["slopes"].mean(-1, keepdims=True)}

    def apply(self, params: dict[str, Array], x: Array) -> Array:
        return self.net.apply(params | {"slopes": params["slopes"].repeat(2, -1)}, x)


@dataclasses.dataclass(frozen=True)
class Local:
    """Local fields with a bias for each unit, on flat inputs and outputs."""

    fields: local.Fields

    def init(self, key: Array) -> tuple[Array, Array]:
        return local.make_wb(key, self.fields), jnp.zeros(self.fields.units)

    def apply(self, params: tuple[Array, Array], x: Array) -> Array:
        weights, bias = params
        y = local.mul(x.reshape(-1, *self.fields.input_shape), weights, self.fields) + bias
        return y.reshape(len(x), -1)


@dataclasses.dataclass(frozen=True)
class Pooled:
    """Shared 4 × 4 fields at each pixel of a padded 28 × 28 image, then 3 × 3 max pooling, to 9 × 9.

    Each place in a pool is its own product, which on a CPU is faster than pooling a convolution.
    """

    units: int

    @property
    def fields(self) -> local.Fields:
        return local.Fields((28, 28), 4, step=3, shared=True, units=self.units)

    def init(self, key: Array) -> tuple[Array, Array]:
        return Local(self.fields).init(key)

    def apply(self, params: tuple[Array, Array], x: Array) -> Array:
        weights, bias = params
        images = jnp.pad(x.reshape(-1, 28, 28), ((0, 0), (1, 1), (1, 1)), constant_values=-1)  # black
        shifted = (images[:, row : row + 28, column : column + 28] for row in range(3) for column in range(3))
        places = (local.patches(x, self.fields).reshape(-1, 16) @ weights.reshape(-1, 16).T for x in shifted)
        return (functools.reduce(jnp.maximum, places) + bias).reshape(len(x), -1)


class Chain:
    """Models in a row, with ReLUs between them."""

    def __init__(self, *layers: Model) -> None:
        self.layers = layers

    def init(self, key: Array) -> list[Any]:
        return [layer.init(jax.random.fold_in(key, index)) for index, layer in enumerate(self.layers)]

    def apply(self, params: list[Any], x: Array) -> Array:
        for index, (layer, own) in enumerate(zip(self.layers, params, strict=True)):
            x = layer.apply(own, jax.nn.relu(x) if index else x)
        return x


def count(model: Any) -> int:
    """Its parameters."""
    return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(model.init, jax.random.key(0))))


def mlp(*sizes: int) -> Chain:
    return Chain(*map(Dense, itertools.pairwise(sizes)))
