"""Policies for gymnax's environments: discrete and continuous actions, dense and sparse rewards."""

import functools
from collections.abc import Callable
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from linen_models import MLP

from ffbjax import FFBNet, search
from search_tasks.task import TEST_KEY, Task, starts


def _task(
    name: str, model: Any, act: Callable[..., Array], steps: int, count: int, best: float, *length: int
) -> Task:
    """The cost is how far the mean return of 64 new episodes falls short of `best`, which none reaches."""
    env, settings = gymnax.make(name)

    def policy(params: Any, seen: Array) -> Array:
        return act(model.apply(params, seen.ravel()))

    losses = functools.partial(search.episodes, policy, (env, settings), steps=steps, normalize=False)
    (loss, _), (test, _) = losses(count=count), losses(count=64)
    start = starts(model, env.reset(jax.random.key(0), settings)[0].reshape(1, -1))
    return Task(loss, start, *length, lambda params: best + test(params, jax.random.key(TEST_KEY)))


def pendulum() -> Task:
    """Swing a pendulum up and hold it, with an FFB net."""
    net = FFBNet(in_dim=3, out_dim=1, depth=2, width=16)
    return _task("Pendulum-v1", net, lambda x: 2 * jnp.tanh(x), 100, 4, 0, 64, 160)


def acrobot() -> Task:
    """Swing two links up with three discrete torques. A policy that never does gets no signal."""
    return _task("Acrobot-v1", FFBNet(in_dim=6, out_dim=3, depth=2, width=16), jnp.argmax, 150, 2, 0, 32, 48)


def reacher() -> Task:
    """Steer a two-joint arm to a random target."""
    return _task("Reacher-misc", MLP((16, 2), jnp.tanh), jnp.tanh, 50, 4, 50, 64, 160)


def catch() -> Task:
    """Move a paddle under a falling ball. The only reward is ±1 at the end."""
    return _task("Catch-bsuite", MLP((16, 3)), jnp.argmax, 9, 4, 1.05, 16, 128)


def valley() -> Task:
    """Rock a car out of a valley, with a continuous force. That has a price, so doing nothing is a trap."""
    model = nn.Sequential(
        [lambda seen: (seen + jnp.array([0.5, 0])) / jnp.array([0.3, 0.02]), MLP((16, 1), jnp.tanh)]
    )
    return _task("MountainCarContinuous-v0", model, jnp.tanh, 200, 2, 100, 64, 96)


def swimmer() -> Task:
    """Swim to a goal, and keep away from five urchins."""
    return _task("Swimmer-misc", MLP((16, 2), jnp.tanh), jnp.tanh, 60, 2, 60, 32, 128)


def cart_pole() -> Task:
    """Keep a pole upright for 500 steps, by pushing its cart left or right."""
    return _task("CartPole-v1", MLP((16, 16, 2), jnp.tanh), jnp.argmax, 500, 2, 501, 16, 32)


def mountain_car() -> Task:
    """Rock a car out of a valley, with three discrete forces. Only reaching the top is rewarded."""
    return _task("MountainCar-v0", MLP((16, 3), jnp.tanh), jnp.argmax, 200, 2, 0, 64, 96)


DEVELOPMENT = pendulum, acrobot, reacher, catch, valley
HELD_OUT = swimmer, cart_pole, mountain_car
