"""Losses that count errors, so that their gradient is zero."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from linen_models import MLP

from ffbjax import FFBNet
from search_tasks.task import Task, digits, errors, fashion, minibatches, starts


def _mistakes(model: Any, x: Array, y: Array, *length: int) -> Task:
    """One more than the count, so that a perfect fit has a logarithm."""
    return Task(lambda params: 1 + len(x) * errors(model.apply(params, x), y), starts(model, x), *length)


def ffb_errors() -> Task:
    """The mistakes of an FFB net of width 64 and depth 2 on 256 fixed digits."""
    x, y = digits()[0]
    return _mistakes(FFBNet(in_dim=64, out_dim=10, depth=2, width=64), x[:256], y[:256], 128, 192)


def wide_errors() -> Task:
    """The mistakes of a 196-168-10 net of 34,786 weights on 128 fixed images of Fashion-MNIST."""
    x, y = fashion(14)[0]
    return _mistakes(MLP((168, 10)), x[:128], y[:128], 32, 128)


def ranking() -> Task:
    """One minus the area under the ROC curve of an FFB net that tells odd digits from even."""

    def misordered(outputs: Array, labels: Array) -> Array:
        odd = labels % 2 == 1
        pairs = odd[:, None] & ~odd[None]
        return jnp.sum(pairs & (outputs <= outputs.T)) / pairs.sum()

    return minibatches(
        FFBNet(in_dim=64, out_dim=1, depth=3, width=64), digits(), 96, 24, 512, cost=misordered
    )


def batch_errors() -> Task:
    """The share of mistakes of a 49-24-10 net on Fashion-MNIST at 7 × 7, in minibatches of 64."""
    return minibatches(MLP((24, 10)), fashion(7), 64, 96, 256, cost=errors)


DEVELOPMENT = ffb_errors, wide_errors, ranking
HELD_OUT = (batch_errors,)
