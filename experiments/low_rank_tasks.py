"""Tasks on models of large matrices, for low_rank_quality.py."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import fashion_mnist
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from linen_models import CNN, MLP, Policy, Transformer
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy
from sklearn.datasets import load_digits

import ffbjax

FASHION = Path("/usr/share/datasets/fashion-mnist")


class Task(NamedTuple):
    loss: Callable[..., Array]  # of the parameters, and of a key if there is a `test`
    start: Callable[[Array], Any]
    generations: int
    population: int = 256
    test: Callable[[Any], Array] | None = None  # the cost that is reported, where the loss is noisy


def _fashion(model: Any, shape: tuple[int, ...], batch: int, split: str, *length: int) -> Task:
    (x, y), (held_x, held_y) = (fashion_mnist.read(FASHION, part) for part in ("train", "t10k"))
    if split == "validation":
        (x, held_x), (y, held_y) = np.split(x, [50_000]), np.split(y, [50_000])
    mean, deviation = (x**2).mean(0), (x**2).std()  # of the plain pixels, as in the tutorial
    x, held_x = (jnp.asarray((roots**2 - mean) / deviation).reshape(-1, *shape) for roots in (x, held_x))
    y = jnp.asarray(y, int)

    def loss(params: Any, key: Array) -> Array:
        rows = jax.random.randint(key, (batch,), 0, len(x))
        return cross_entropy(model.apply(params, x[rows]), y[rows]).mean()

    def errors(params: Any) -> Array:
        return jnp.mean(model.apply(params, held_x).argmax(-1) != held_y)

    return Task(loss, lambda key: model.init(key, x[:1]), *length, test=errors)


def fashion(split: str = "validation", generations: int = 150) -> Task:
    """An MLP 784-256-10 on minibatches of 64. The cost is the share of held-out images that it gets wrong."""
    return _fashion(MLP((256, 10)), (784,), 64, split, generations)


def fine_tuning() -> Task:
    """`fashion`, from a start that Adam has trained for 1,000 steps."""
    task = fashion()

    def start(key: Array) -> Any:
        options = {"key": key, "optimizer": optax.adam(1e-3), "epochs": 1000, "noisy": True}
        return ffbjax.fit(
            lambda params, key, _: task.loss(params, key), task.start(key), np.zeros(1), **options
        ).params

    return task._replace(start=start, generations=300)


def digits() -> Task:
    """The share of 256 images of digits that an MLP 64-256-10 gets wrong. Its gradient is zero."""
    images, labels = (array[:256] for array in load_digits(return_X_y=True))
    x, model = jnp.asarray((images - images.mean(0)) / images.std(), jnp.float32), MLP((256, 10))
    return Task(
        lambda p: jnp.mean(model.apply(p, x).argmax(-1) != labels), lambda k: model.init(k, x), 200, 64
    )


def least_squares() -> Task:
    """A matrix of 128 × 128 whose optimum is 100 times as large as its start, relative to the first cost."""
    x, goal = (np.random.default_rng(n).normal(size=(n, 128)).astype(np.float32) for n in (32, 128))
    y = x @ goal
    return Task(
        lambda w: jnp.mean((x @ w - y) ** 2) / np.mean(y**2),
        lambda k: jax.random.normal(k, (128, 128)) / 100,
        500,
    )


def cart_pole() -> Task:
    """Swing a pole up and hold it for 5 s, with an MLP 5-128-128-1, from two states."""
    model, dt = MLP((128, 128, 1)), 0.04

    def loss(params: Any, key: Array) -> Array:
        def step(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], Array]:
            x, speed, angle, spin = state
            sin, cos = jnp.sin(angle), jnp.cos(angle)
            force = (
                10 * jnp.tanh(model.apply(params, jnp.stack([x, speed, cos, sin, spin / 4]))[0]) - speed / 10
            )
            inertia, swing = 4 - 1.5 * cos**2, 0.3 * spin**2 * sin
            speed += dt * (4 * force - 2 * swing + 14.73 * sin * cos) / inertia
            spin += dt * (58.92 * sin + (6 * force - 3 * swing) * cos) / (0.6 * inertia)
            reward = (1 + cos) / 2 * jnp.cos(jnp.pi / 2 * jnp.clip(x / 2.4, -1, 1))
            return (x + dt * speed, speed, angle + dt * spin, spin), reward

        first = jnp.array([0, 0, np.pi, 0]) + 0.2 * jax.random.normal(key, (4,))
        return 1 - jax.lax.scan(step, tuple(first), length=125)[1].mean()

    def cost(params: Any, starts: int) -> Array:
        return jax.vmap(loss, (None, 0))(params, jax.random.split(jax.random.key(99), starts)).mean()

    return Task(lambda params: cost(params, 2), lambda key: model.init(key, jnp.zeros(5)), 200, 128)


def _generated(loss: Callable[..., Array], start: Callable[[Array], Any], *length: int) -> Task:
    """`loss(params, key, count)` makes its own examples."""
    return Task(loss, start, *length, test=functools.partial(loss, key=jax.random.key(99), count=1024))


def recall() -> Task:
    """A GRU of 80 units gives the product of the two inputs before the last. Zeros cost 1."""
    model = Policy(80, 1)

    def loss(params: Any, key: Array, count: int = 8) -> Array:
        x = jax.random.normal(key, (count, 8, 1))
        return jnp.mean((model.apply(params, x)[:, 2:] - x[:, 1:-1] * x[:, :-2]) ** 2)

    return _generated(loss, lambda key: model.init(key, jnp.zeros((1, 8, 1))), 400, 64)


def convolution() -> Task:
    """A CNN of 16, 32 and 64 channels on Fashion-MNIST, in minibatches of 16."""
    return _fashion(CNN((16, 32, 64)), (28, 28, 1), 16, "validation", 200, 64)


def reversal() -> Task:
    """A Transformer of width 48 repeats four digits backwards. Guessing costs 2.3."""
    model = Transformer(48, 1, 10)

    def loss(params: Any, key: Array, count: int = 8) -> Array:
        digits = jax.random.randint(key, (count, 4), 0, 10)
        text = jnp.concatenate([digits, digits[:, ::-1]], 1)
        return cross_entropy(model.apply(params, text[:, :-1])[:, 3:], text[:, 4:]).mean()

    return _generated(loss, lambda key: model.init(key, jnp.zeros((1, 7), int)), 600, 64)


def autoencoder() -> Task:
    """An MLP 64-128-16-128-64 on 128 fixed images of digits. Zeros cost 1."""
    images = load_digits().data[:128]
    x, model = (
        jnp.asarray((images - images.mean(0)) / (images - images.mean(0)).std()),
        MLP((128, 16, 128, 64)),
    )
    return Task(
        lambda params: jnp.mean((model.apply(params, x) - x) ** 2), lambda k: model.init(k, x), 500, 32
    )


DEVELOPMENT = fashion, fine_tuning, digits, least_squares, cart_pole, recall
HELD_OUT = convolution, reversal, autoencoder
