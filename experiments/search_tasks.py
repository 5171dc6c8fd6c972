"""Four of the tasks that the defaults were developed on, for search_peers.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.datasets import load_digits

import ffbjax
from ffbjax import sine_task


class Task(NamedTuple):
    loss: Callable[..., Array]  # of the parameters, and of a key if there is a `test`
    start: Callable[[Array], Any]  # parameters from a key
    evaluations: int
    bounds: tuple[float, float] | None = None
    differentiable: bool = True
    population: int = 256
    test: Callable[[Any], Array] | None = None  # the cost that is reported, where the loss is noisy
    tuning_starts: int = 2


def sine() -> Task:
    """O'Connor's demonstration: 1,280 slopes map 64 one-hot inputs to 64 sine waves."""
    net, (inputs, targets) = ffbjax.FFBNet.classic(64, 5), sine_task(64)
    return Task(
        lambda params: jnp.sum((net.apply(params, inputs) - targets) ** 2),
        net.init,
        300_000,
        (-1, 1),
        tuning_starts=1,
    )


def digits() -> Task:
    """The share of 512 images of digits that a net of depth 2 gets wrong. Its gradient is zero."""
    images, labels = (array[:512] for array in load_digits(return_X_y=True))
    images = jnp.asarray((images - images.mean(0)) / images.std(), jnp.float32)
    net = ffbjax.FFBNet(in_dim=64, out_dim=10, depth=2, width=64)

    def loss(params: Any) -> Array:
        return jnp.mean(net.apply(params, images).argmax(-1) != labels)

    return Task(loss, net.init, 50_000, differentiable=False, tuning_starts=3)


def cart_pole() -> Task:
    """Swing a hanging pole up and hold it mid-track for 5 s, from 2 states, with a 5-16-1 policy."""
    cart, pole, length, gravity, friction, dt, track = 0.5, 0.5, 0.6, 9.82, 0.1, 0.04, 2.4
    first = np.random.default_rng(0).normal([[0], [0], [np.pi], [0]], 0.2, (4, 2)).astype(np.float32)

    def loss(params: Any) -> Array:
        def step(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], Array]:
            x, speed, angle, spin = state
            sin, cos = jnp.sin(angle), jnp.cos(angle)
            seen = (x, speed, cos, sin, spin / 4)
            drive = sum(jnp.outer(value, row) for value, row in zip(seen, params["hidden"], strict=True))
            force = 10 * jnp.tanh(jnp.tanh(drive + params["bias"][None]) @ params["out"]) - friction * speed
            inertia = 4 * (cart + pole) - 3 * pole * cos**2
            swing = pole * length * spin**2 * sin
            speed += dt * (4 * force - 2 * swing + 3 * pole * gravity * sin * cos) / inertia
            spin += (
                dt * (6 * (cart + pole) * gravity * sin + (6 * force - 3 * swing) * cos) / (length * inertia)
            )
            reward = (1 + cos) / 2 * jnp.cos(jnp.pi / 2 * jnp.clip(x / track, -1, 1))
            return (x + dt * speed, speed, angle + dt * spin, spin), reward

        return 1 - jax.lax.scan(step, tuple(jnp.asarray(first)), length=125)[1].mean()

    def start(key: Array) -> Any:
        hidden, out = jax.random.split(key)
        return {
            "hidden": jax.random.normal(hidden, (5, 16)) / 5**0.5,
            "bias": jnp.zeros(16),
            "out": jax.random.normal(out, (16,)) / 4,
        }

    return Task(loss, start, 50_000, tuning_starts=5)


def quadratic() -> Task:
    """A randomly rotated bowl in 1,000 dimensions, whose curvatures run from 1e-6 to 1."""
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.normal(size=(1000, 1000)))
    root = jnp.asarray(rotation * np.logspace(-3, 0, 1000), jnp.float32)
    optimum = jnp.asarray(rng.normal(size=1000), jnp.float32)
    return Task(
        lambda x: jnp.sum(((x - optimum) @ root) ** 2),
        lambda key: jax.random.normal(key, (1000,)),
        100_000,
        tuning_starts=1,
    )


DEVELOPMENT = {"sine": sine, "digits": digits, "cart-pole": cart_pole, "quadratic": quadratic}
