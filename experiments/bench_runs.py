"""What the run driver costs: stretches against one compiled program, a call's tracing, and compilation."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from measure import machine, side_by_side

from ffbjax import FFBNet, fit, search, sine_task

KEY = jax.random.key(0)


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


def leaves() -> None:
    def loss(params: list[jax.Array]) -> jax.Array:
        return sum(jnp.sum((leaf - 1) ** 2) for leaf in params)

    for count in (2, 10, 100):  # the first only warms the process up
        start = [jnp.zeros(1000 // count)] * count
        began = time.perf_counter()
        jax.block_until_ready(search.minimize(loss, start, key=KEY, generations=1))
        if count > 2:
            print(f"the first call of minimize with {count} leaves: {time.perf_counter() - began:.1f} s")


def main() -> None:
    parts = {"runs": runs, "leaves": leaves}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(machine())
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
