"""Each public function of arrays, as a multiple of its floor: eagerly, and under `jit`, `grad` and `vmap`.

The floor is the longer of an elementwise pass over the call's arguments and results, and its additions and
multiply-adds at the rate of a large matrix product. bench_runs.py and bench_scoring.py time training.
"""

import argparse
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from measure import machine, side_by_side

import ffbjax
from ffbjax import FFBNet, boltzmann, local, nn

KEY = jax.random.key(3)
SIZES = {"small": (6, 64, 11), "large": (1500, 2048, 45)}  # rows, their length, and an image's side
MAPPED = 3


class Case(NamedTuple):
    """`function(x, *others)`. `vmap` cuts the rows of x, and `grad` is with respect to every float array."""

    name: str
    function: Callable[..., Any]
    x: Any
    others: tuple[Any, ...] = ()
    operations: float = 0  # for each row
    smooth: bool = True


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.fold_in(KEY, math.prod(shape)), shape)


def transforms(rows: int, n: int) -> Iterator[Case]:
    x, sums = normal(rows, n), n * math.log2(n)
    odd, uneven = normal(rows, n // 16 * 20), normal(rows, n - 3)
    yield Case("wht", ffbjax.wht, x, (), sums)
    yield Case("iwht", ffbjax.iwht, x, (), sums)
    yield Case("wht, bfloat16", ffbjax.wht, x.astype(jnp.bfloat16), (), sums)
    yield Case("wht, complex", ffbjax.wht, x + 1j * x, (), 2 * sums, smooth=False)
    yield Case("wht, factor 20", ffbjax.wht, odd, (), sums)
    yield Case("wht, sequency", functools.partial(ffbjax.wht, order="sequency"), x, (), sums)
    yield Case("wht, two axes", functools.partial(ffbjax.wht, axis=(1, 2)), x.reshape(rows, -1, 8), (), sums)
    yield Case("wht_step", ffbjax.wht_step, x)
    yield Case("rotate", lambda x, key: ffbjax.rotate(key, x), x, (KEY,), sums)
    yield Case("unrotate", lambda x, key: ffbjax.unrotate(key, x, rounds=3), x, (KEY,), 3 * sums)
    yield Case("rotate, any length", lambda x, key: ffbjax.rotate(key, x, rounds=3), uneven, (KEY,), 3 * sums)
    for bits in (4, 8):
        codes = ffbjax.quantize(KEY, x, bits=bits)
        encode = functools.partial(ffbjax.quantize, KEY, bits=bits)
        yield Case(f"quantize, {bits} bits", encode, x, (), 3 * sums, smooth=False)
        yield Case(f"dequantize, {bits} bits", ffbjax.dequantize, codes, (), 3 * sums, smooth=False)
        yield Case(f"codes @ q, {bits} bits", lambda q, codes: codes @ q.T, x[:6], (codes,), x.size)
        yield Case(f"w @ codes, {bits} bits", lambda w, codes: w @ codes, normal(6, rows), (codes,), x.size)
        search = functools.partial(ffbjax.nearest, k=2)
        yield Case(f"nearest, {bits} bits", search, x[:6], (codes,), x.size, smooth=False)


def layers(rows: int, n: int) -> Iterator[Case]:
    x, sums = normal(rows, n), n * math.log2(n)
    models = {
        "FFBNet": (FFBNet(in_dim=n, out_dim=n, depth=3), 4 * sums),
        "FFBNet, group 2": (FFBNet(in_dim=n, out_dim=n, depth=3, group=2), 4 * sums + 6 * n),
        "FFBNet, group 8": (FFBNet(in_dim=n, out_dim=n, depth=3, group=8), 4 * sums + 24 * n),
        "nn.Linear": (nn.Linear(in_dim=n, out_dim=n), sums + 8 * n),
        "nn.FeedForward": (nn.FeedForward(dim=n, depth=1), 6 * sums + 32 * n),
    }
    for name, (model, operations) in models.items():
        yield Case(
            name, lambda x, params, model=model: model.apply(params, x), x, (model.init(KEY),), operations
        )


def fields(rows: int, side: int) -> Iterator[Case]:
    for shared in (False, True):
        own, kind = local.Fields((side, side, 2), (5, 5, 2), 1, shared, 6), ", shared" * shared
        x, y, w = normal(rows, *own.input_shape), normal(rows, *own.output_shape), local.make_wb(KEY, own)
        products = y[0].size * math.prod(own.field_shape)
        yield Case(f"local.mul{kind}", functools.partial(local.mul, fields=own), x, (w,), products)
        yield Case(f"local.mult{kind}", functools.partial(local.mult, fields=own), y, (w,), products)
        yield Case(f"local.outp{kind}", lambda pair, own=own: local.outp(*pair, own), (x, y), (), products)
    yield Case("local.patches", functools.partial(local.patches, fields=own), x)
    layer = nn.Local(input_shape=own.input_shape, features=6, kernel_size=5, padding="VALID")
    yield Case("nn.Local", lambda x, params: layer.apply(params, x), x, (layer.init(KEY),), products)
    rbm = boltzmann.Machine(own)
    v, params = (x > 0).astype(float), (rbm.init(KEY),)
    yield Case("Machine.free_energy", lambda v, params: rbm.free_energy(params, v), v, params, products)
    yield Case("Machine.gibbs", lambda v, p: rbm.gibbs(KEY, p, v), v, params, 2 * products, smooth=False)
    yield Case("Machine.cd_gradient", lambda v, p: rbm.cd_gradient(KEY, p, v), v, params, 5 * products, False)


def modes(case: Case) -> dict[str, Callable[[], Any]]:
    def total(*arguments: Any) -> jax.Array:
        return jnp.sum(case.function(*arguments) ** 2)

    moving = (0, *(i for i, other in enumerate(case.others, 1) if isinstance(other, dict)))
    parts = jax.tree.map(lambda x: x.reshape(MAPPED, -1, *x.shape[1:]), case.x)
    calls = {
        "eager": (case.function, case.x),
        "jit": (jax.jit(lambda *arguments: case.function(*arguments)), case.x),
        "vmap": (jax.jit(jax.vmap(case.function, (0, *[None] * len(case.others)))), parts),
    } | ({"grad": (jax.jit(jax.grad(total, moving)), case.x)} if case.smooth else {})
    return {mode: functools.partial(*call, *case.others) for mode, call in calls.items()}


def multiples(case: Case, rate: float) -> tuple[float, dict[str, float]]:
    """The floor in seconds, and each mode's multiple of it. A gradient's floor is three times as long."""
    calls = modes(case)
    traffic = sum(x.nbytes for x in jax.tree.leaves((case.x, case.others, calls["jit"]())))
    one_pass = {"pass": functools.partial(jax.jit(jnp.negative), jnp.ones(traffic // 8))}
    # Apart, or the pass would pay for freeing the others' scratch memory.
    least, seconds = (side_by_side(each, rounds=5, seconds=0.01) for each in (one_pass, calls))
    floor = max(least["pass"], len(jax.tree.leaves(case.x)[0]) * case.operations / rate)
    return floor, {mode: each / floor / (3 if mode == "grad" else 1) for mode, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["cpu", "matmul", "butterfly"])
    parser.add_argument("--only", default="", help="part of a function's name")
    options = parser.parse_args()
    square = normal(1024, 1024)
    rate = 1024**3 / side_by_side({"dot": functools.partial(jax.jit(jnp.dot), square, square)})["dot"]
    print(f"{machine()}; {rate / 1e9:.0f} billion multiply-adds a second")
    for backend in options.backends:
        os.environ["FFBJAX_BACKEND"] = backend
        jax.clear_caches()
        found = {
            f"{case.name} | {size}": multiples(case, rate)
            for size, (rows, n, side) in SIZES.items()
            for case in (*transforms(rows, n), *layers(rows, n), *fields(min(rows, 90), side))
            if options.only in case.name
        }
        print(f"\n| on `{backend}`, the worst first | size | floor, µs | eager | `jit` | `vmap` | `grad` |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for name, (floor, times) in sorted(found.items(), key=lambda item: -max(item[1][1].values())):
            cells = (
                f"{times[mode]:.1f}" if mode in times else "" for mode in ("eager", "jit", "vmap", "grad")
            )
            print(f"| {name} | {1e6 * floor:,.0f} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
