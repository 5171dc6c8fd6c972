"""The layers of `ffbjax.nn` beside the dense ones that they stand in for, in float32."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen
from measure import machine, side_by_side
from models import Dense, Model, count, mlp

from ffbjax import backends, nn

KEY = jax.random.key(0)


@dataclasses.dataclass(frozen=True)
class ConvLocal:
    shape: tuple[int, ...]
    module: linen.Module

    def init(self, key: jax.Array) -> object:
        return self.module.init(key, jnp.ones(self.shape))

    def apply(self, params: object, x: jax.Array) -> jax.Array:
        return self.module.apply(params, x)


IMAGE = (28, 28, 4)
CASES = [
    *(
        (f"`FeedForward`, {n:,}", nn.FeedForward(dim=n), mlp(n, 4 * n, n), (rows, n))
        for n, rows in ((64, 512), (768, 1), (768, 512), (2000, 64))
    ),
    *(
        (f"`Linear`, {n} to {m:,}", nn.Linear(in_dim=n, out_dim=m), Dense((n, m)), (512, n))
        for n, m in ((64, 192), (784, 300), (768, 3072))
    ),
    (
        "`Local`, 28 × 28 × 4",
        nn.Local(input_shape=IMAGE, features=16, kernel_size=3),
        ConvLocal(IMAGE, linen.ConvLocal(16, (3, 3))),
        (64, *IMAGE),
    ),
]


def calls(model: Model, x: jax.Array) -> list[Callable[[], object]]:
    """Forward, and then forward and backward, to the parameters and the input."""
    both = jax.value_and_grad(lambda params, x: jnp.sum(model.apply(params, x) ** 2), (0, 1))
    return [functools.partial(jax.jit(f), model.init(KEY), x) for f in (model.apply, both)]


def main() -> None:
    print(f"{machine()}; {backends.pick('cpu', 'cpu').describe()}\n")
    print(
        "| layer | rows | parameters | dense | forward, ms | dense ÷ ours "
        "| and backward, ms | dense ÷ ours | on `matmul`, ms |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name, layer, dense, shape in CASES:
        x, pure = jax.random.normal(KEY, shape), dataclasses.replace(layer, backend="matmul")
        every = [*calls(layer, x), *calls(dense, x), calls(pure, x)[1]]
        forward, both, theirs, their_both, plain = (
            1e3 * t for t in side_by_side(dict(enumerate(every)), rounds=3).values()
        )
        times = (
            f"{forward:.2g} | {theirs / forward:.1f} | {both:.2g} | {their_both / both:.1f} | {plain:,.1f}"
        )
        print(f"| {name} | {shape[0]} | {count(layer):,} | {count(dense):,} | {times} |", flush=True)


if __name__ == "__main__":
    main()
