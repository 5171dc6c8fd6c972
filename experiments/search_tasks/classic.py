"""Functions of the optimisation literature."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from search_tasks.task import Task


def _normal(*shape: int) -> Any:
    return functools.partial(jax.random.normal, shape=shape)


def _squared_distances(points: Array) -> Array:
    first, second = np.triu_indices(len(points), 1)
    return jnp.sum((points[first] - points[second]) ** 2, -1)


def cluster() -> Task:
    """The Lennard-Jones energy of 13 atoms above its lowest, -44.3268. It has many local minima."""

    def energy(atoms: Array) -> Array:
        attraction = _squared_distances(atoms) ** -3
        return 4 * jnp.sum(attraction**2 - attraction) + 44.33

    return Task(energy, _normal(13, 3), 512, 160)


def facilities() -> Task:
    """Place 12 depots so that the furthest tenth of 100 towns is, on average, near one."""
    towns = jax.random.normal(jax.random.key(0), (100, 1, 2))

    def loss(depots: Array) -> Array:
        return jax.lax.top_k(jnp.linalg.norm(towns - depots[None], axis=-1).min(1), 10)[0].mean()

    return Task(loss, _normal(12, 2), 1024, 48)


def quadratic() -> Task:
    """A randomly rotated bowl in 200 dimensions, whose curvatures run from 1e-4 to 1."""
    rng = np.random.default_rng(0)
    root = jnp.asarray(np.linalg.qr(rng.normal(size=(200, 200)))[0] * np.logspace(-2, 0, 200), jnp.float32)
    optimum = jnp.asarray(rng.normal(size=200), jnp.float32)
    return Task(lambda x: jnp.sum(((x - optimum) @ root) ** 2), _normal(200), 64, 512)


def ellipsoid() -> Task:
    """A bowl along the axes in 30 dimensions, whose curvatures run from 1 to 1e4."""
    return Task(lambda x: jnp.sum((np.logspace(0, 2, 30, dtype=np.float32) * x) ** 2), _normal(30), 32, 192)


def sphere() -> Task:
    """The sum of 2,000 squares, from ones."""
    return Task(lambda x: jnp.sum(x**2), lambda _: jnp.ones(2000), 32, 608)


def least_squares() -> Task:
    """A matrix of 32 × 64 whose optimum is 100 times as large as its start."""
    x, goal = (np.random.default_rng(n).normal(size=(32, n)).astype(np.float32) for n in (32, 64))
    return Task(lambda w: jnp.mean((x @ (w - goal)) ** 2), lambda key: _normal(32, 64)(key) / 100, 64, 384)


def rosenbrock() -> Task:
    """Rosenbrock's valley in 20 dimensions."""
    return Task(
        lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2), _normal(20), 16, 1024
    )


def rastrigin() -> Task:
    """Rastrigin's grid of local minima in 40 dimensions."""

    def loss(x: Array) -> Array:
        return jnp.sum(x**2 + 10 * (1 - jnp.cos(2 * jnp.pi * x)))

    return Task(loss, lambda key: jax.random.uniform(key, (40,), minval=-5, maxval=5), 256, 256)


def charges() -> Task:
    """Thomson's problem: the energy of 32 charges on a sphere above its lowest, 412.2613."""

    def energy(points: Array) -> Array:
        return jnp.sum(_squared_distances(points / jnp.linalg.norm(points, axis=1)[:, None]) ** -0.5) - 412.25

    return Task(energy, _normal(32, 3), 64, 192)


def lasso() -> Task:
    """Absolute errors on 150 equations in 100 unknowns, plus the unknowns' absolute values."""
    rng = np.random.default_rng(0)
    a = rng.normal(size=(150, 100)).astype(np.float32)
    b = a @ (3 * rng.normal(size=100) * (rng.random(100) < 0.2)).astype(np.float32)
    return Task(lambda x: abs(a @ x - b).sum() + abs(x).sum(), lambda _: jnp.zeros(100), 1024, 64)


DEVELOPMENT = cluster, facilities, quadratic, ellipsoid, sphere, least_squares, rosenbrock, rastrigin
HELD_OUT = charges, lasso
