"""The layers from their formulas, with dense matrices. They run in JAX so that they can be differentiated."""

import jax.numpy as jnp
import numpy as np
import scipy.linalg


def banded(weights):
    taps, width = weights.shape
    return sum(weights[k][:, None] * np.roll(np.eye(width), k, axis=1) for k in range(taps))


def bands(x, down, up, *, outputs, scale):
    width = up.shape[-1]
    hadamard = scipy.linalg.hadamard(width).astype(float)
    tile, fold = (np.eye(size)[np.arange(width) % size] for size in (x.shape[-1], outputs))
    y = jnp.zeros((*x.shape[:-1], outputs))
    for own_down, own_up in zip(down, up, strict=True):
        z = x + y if len(own_up) == 2 else x
        h, *others = (z @ (banded(branch) @ tile).T for branch in own_up)
        for other in others:
            h = (h @ hadamard) * (other @ hadamard) / jnp.sqrt(jnp.mean(z**2, -1, keepdims=True) + 1e-6)
        y += scale * h @ hadamard @ banded(own_down).T @ fold
    return y
