"""What the run driver costs: stretches against one compiled program, a call's tracing, and compilation."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from measure import machine, side_by_side

from ffbjax import FFBNet, fit, search, sine_task

KEY = jax.random.key(0)
STEPS = 800_000  # about as many at every size


def runs() -> None:
    net, (x, y) = FFBNet(in_dim=64, out_dim=64, depth=5), sine_task(64)
    many = jnp.tile(x, (64, 1)), jnp.tile(y, (64, 1))

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean((net.apply(params, x) - y) ** 2)

    def by_fit(length: int, throw: bool = True) -> Callable[[Any], Any]:
        return lambda start: fit(loss, start, many, key=KEY, epochs=length, throw=throw).params

    def by_search(length: int, throw: bool = True) -> Callable[[Any], Any]:
        options = {"key": KEY, "args": (x, y), "generations": length, "throw": throw}
        return lambda start: search.minimize(loss, start, **options).params

    start = net.init(KEY)
    print("| | in stretches | as one program | ratio | a run of length 1 |\n|---|--:|--:|--:|--:|")
    for name, make, length in (
        ("`fit`, 400 epochs", by_fit, 400),
        ("`minimize`, 1,000 generations", by_search, 1000),
    ):
        ways = {"stretches": make(length), "whole": jax.jit(make(length, False)), "short": make(1)}
        took = side_by_side({way: lambda run=run: run(start) for way, run in ways.items()}, rounds=3)
        stretches, whole, short = took.values()
        print(
            f"| {name} | {stretches:.2f} s | {whole:.2f} s | {stretches / whole:.2f} | {short * 1e3:.0f} ms |"
        )


def rows() -> None:
    """The cheapest of models, so that the driver has nothing to hide behind."""

    def loss(w: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean((x @ w - y) ** 2)

    print("| rows | epochs | in stretches | as one program | ratio |\n|--:|--:|--:|--:|--:|")
    for count in (100, 200, 1000, 30_000, 300_000, 10_000_000):
        x = jax.random.normal(KEY, (count, 8))
        epochs = max(1, STEPS // -(-count // 128))

        def run(x: jax.Array, y: jax.Array, epochs: int = epochs, throw: bool = True) -> Any:
            return fit(loss, jnp.zeros(8), (x, y), key=KEY, epochs=epochs, throw=throw).params

        ways = {"stretches": run, "whole": jax.jit(functools.partial(run, throw=False))}
        bound = {way: functools.partial(call, x, x.sum(1)) for way, call in ways.items()}
        stretches, whole = side_by_side(bound, rounds=3).values()
        print(f"| {count:,} | {epochs:,} | {stretches:.2f} s | {whole:.2f} s | {stretches / whole:.2f} |")


def leaves() -> None:
    def loss(params: list[jax.Array], x: Any = 1) -> jax.Array:
        return sum(jnp.sum((leaf - jnp.mean(x)) ** 2) for leaf in params)

    def by_optax(params: list[jax.Array]) -> Any:
        def step(carry: Any, x: jax.Array) -> Any:
            value, grad = jax.value_and_grad(loss)(carry[0], x)
            updates, state = adam.update(grad, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), value

        return jax.lax.scan(step, (params, adam.init(params)), data.reshape(-1, 128))

    adam, data = optax.adam(1e-2), jnp.ones(512)
    ways = {
        "a `scan` of optax": by_optax,
        "`fit`": lambda start: fit(loss, start, data, key=KEY, epochs=1),
        "`minimize`": lambda start: search.minimize(loss, start, key=KEY, generations=1),
    }
    print(f"| the first call | {' | '.join(ways)} |\n|---|--:|--:|--:|")
    for count, shapes in ((2, 1), (10, 1), (300, 1), (300, 300)):  # the first only warms the process up
        start, took = [jnp.zeros(10 + index % shapes) for index in range(count)], []
        jax.block_until_ready(adam.init(start))  # its small programs serve both that need them
        for run in ways.values():
            began = time.perf_counter()
            jax.block_until_ready(run(start))
            took.append(f"{time.perf_counter() - began:.1f} s")
        if count > 2:
            print(f"| {count} leaves of {shapes} shape{'s' * (shapes > 1)} | {' | '.join(took)} |")


def main() -> None:
    parts = {"runs": runs, "rows": rows, "leaves": leaves}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(machine())
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
