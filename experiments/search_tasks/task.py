"""What a task is, and the data and losses that several families share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import fashion_mnist
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy
from sklearn.datasets import load_digits

TEST_KEY = 2**20
Data = tuple[Array, Array]


class Task(NamedTuple):
    loss: Callable[..., Array]  # of the parameters, and of a key if there is a `test`
    start: Callable[[Array], Any]  # parameters from a key
    population: int
    generations: int  # the long budget; the middle one is a quarter of it, and the short one a sixteenth
    test: Callable[[Any], Array] | None = None  # the cost that is reported, where the loss is noisy
    bounds: tuple[float, float] | None = None


def standardised(x: np.ndarray, y: np.ndarray, training: int) -> tuple[Data, Data]:
    """Shuffled rows to train on and to judge by."""
    order = np.random.default_rng(0).permutation(len(x))
    x = x[order] - x.mean(0)
    x, y = jnp.asarray(x / x.std(), jnp.float32), jnp.asarray(y[order], int)
    return (x[:training], y[:training]), (x[training:], y[training:])


@functools.cache
def digits() -> tuple[Data, Data]:
    return standardised(*load_digits(return_X_y=True), 1200)


@functools.cache
def fashion(side: int) -> tuple[Data, Data]:
    """10,000 and 1,000 of Fashion-MNIST's training images, shrunk to `side` pixels each way."""
    roots, labels = (array[:11_000] for array in fashion_mnist.read(fashion_mnist.FOLDER, "train"))
    pixels = (roots**2).reshape(-1, side, 28 // side, side, 28 // side).mean((2, 4))
    return standardised(pixels.reshape(len(pixels), -1), labels, 10_000)


def entropy(outputs: Array, labels: Array) -> Array:
    return cross_entropy(outputs, labels).mean()


def errors(outputs: Array, labels: Array) -> Array:
    return jnp.mean(outputs.argmax(-1) != labels)


def minibatches(
    model: Any, data: tuple[Data, Data], batch: int, *length: int, cost: Callable[..., Array] = entropy
) -> Task:
    """The model learns from random batches, and is judged on the rows that are left out."""
    (x, y), (held_x, held_y) = data

    def loss(params: Any, key: Array) -> Array:
        rows = jax.random.randint(key, (batch,), 0, len(x))
        return cost(model.apply(params, x[rows]), y[rows])

    return Task(loss, starts(model, x), *length, lambda params: cost(model.apply(params, held_x), held_y))


def generated(loss: Callable[..., Array], start: Callable[[Array], Any], *length: int) -> Task:
    """`loss(params, key, count)` makes its own examples."""
    return Task(loss, start, *length, functools.partial(loss, key=jax.random.key(TEST_KEY), count=512))


def starts(model: Any, example: Array) -> Callable[[Array], Any]:
    """A Linen module needs an example of its input, and an FFB net does not."""
    return (lambda key: model.init(key, example[:1])) if hasattr(model, "bind") else model.init
