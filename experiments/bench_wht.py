"""The CPU transform beside `fht-cpu` and an elementwise pass, all in place on 2^22 elements."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import fht_cpu
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from measure import PICTURES, in_place, machine, on_variant, side_by_side

from ffbjax import backends, wht
from ffbjax.backends import cpu
from ffbjax.hadamard.lengths import built_in_factor

SIZE = 2**22
Call = Callable[[], object]


def rows_of(n: int, dtype: str = "float32") -> np.ndarray:
    return np.random.default_rng(0).normal(size=(max(1, SIZE // n), n)).astype(jnp.dtype(dtype))


def peer(x: np.ndarray) -> Call:
    """It does not scale, so its values soon overflow, at no cost: inf and NaN add at full speed."""
    return functools.partial(fht_cpu.fht, x.copy())


def microseconds(calls: dict[str, Call]) -> dict[str, float]:
    return {name: 1e6 * seconds for name, seconds in side_by_side(calls, rounds=9, seconds=0.05).items()}


def table(*headings: str) -> None:
    print(f"\n| {' | '.join(headings)} |\n|{'--:|' * len(headings)}")


def powers_of_two() -> None:
    table(
        "length", "ffbjax, µs", "`fht-cpu`, µs", "elementwise, µs", "`fht-cpu` / ours", "ours / elementwise"
    )
    results = {}
    for bits in range(4, 23):
        x = rows_of(2**bits)
        calls = {
            "ffbjax": in_place(wht, x),
            "fht-cpu": peer(x),
            "elementwise pass": in_place(lambda y: 1.0001 * y, x),  # XLA negates several times slower
        }
        results[bits] = microseconds(calls)
        ours, theirs, plain = results[bits].values()
        ratios = f"{theirs / ours:.2f} | {ours / plain:.2f}"
        print(f"| 2^{bits} | {ours:.0f} | {theirs:.0f} | {plain:.0f} | {ratios} |")
    lead = statistics.geometric_mean(row["fht-cpu"] / row["ffbjax"] for row in results.values())
    print(f"\n`fht-cpu` / ours, geometric mean: {lead:.2f}")

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="row length", ylabel="µs for 2²² float32 elements")
    for name in results[4]:
        axes.plot([2**bits for bits in results], [row[name] for row in results.values()], "o-", label=name)
    axes.set_xscale("log", base=2)
    axes.set_ylim(bottom=0)
    axes.set_title(machine(), fontsize="small")
    axes.legend()
    figure.savefig(PICTURES / "wht.png", dpi=100)


def factors() -> None:
    table("length", "factor", "ns an element", "nearest power of two", "times its time an element")
    for n in (1536, 12288, 2560, 5120, 3584, 14336, 28672, 2304, 18944, 11008, 17280, 29568, 1000):
        nearest = 2 ** round(np.log2(n))
        times = microseconds({str(size): in_place(wht, rows_of(size)) for size in (n, nearest)})
        own, other = (1e3 * times[str(size)] / (SIZE // size * size) for size in (n, nearest))
        print(f"| {n} | {built_in_factor(n).order} | {own:.2f} | {nearest} | {own / other:.2f} |")


def others() -> None:
    lengths = (128, 4096, 2**20)
    columns = []
    for n in lengths:
        x = rows_of(n)
        calls = {
            f"float32, {name}": on_variant(name, in_place(wht, x)) for name in cpu.instruction_sets()[::-1]
        }
        calls |= {dtype: in_place(wht, rows_of(n, dtype)) for dtype in ("bfloat16", "float16", "float64")}
        calls["float64, `fht-cpu`"] = peer(rows_of(n, "float64"))
        calls["float32, first axis"] = in_place(functools.partial(wht, axis=0), x.T.copy())
        calls["float32, not donated"] = functools.partial(jax.jit(wht), jnp.array(x))
        for name in ("matmul", "butterfly"):
            calls[f"float32, `{name}`"] = in_place(functools.partial(wht, backend=name), x)
        columns.append(microseconds(calls))
    table("µs", *(f"length {n}" for n in lengths))
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{column[name]:,.0f}' for column in columns)} |")


def overheads() -> None:
    row = rows_of(SIZE)[0, :64]
    calls = {
        "`jit(wht)`": functools.partial(jax.jit(wht), jnp.array(row)),
        "`wht` outside `jit`": functools.partial(wht, jnp.array(row)),
        "`jit(negative)`": functools.partial(jax.jit(jnp.negative), jnp.array(row)),
        "`fht-cpu`": peer(row),
    }
    table("one row of 64", "µs a call")
    for name, each in microseconds(calls).items():
        print(f"| {name} | {each:.1f} |")
    table("back end", "ms to trace and compile 1024 × 4096")
    for backend in ("cpu", "matmul", "butterfly"):
        x = rows_of(4096)
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(functools.partial(wht, backend=backend)).lower(x).compile()
        print(f"| `{backend}` | {1e3 * (time.perf_counter() - start):.0f} |")


def main() -> None:
    parts = {part.__name__: part for part in (powers_of_two, factors, others, overheads)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    jax.config.update("jax_enable_x64", True)
    print(f"{machine()}; {backends.pick('cpu', 'cpu').describe()}")
    for name, part in parts.items():
        if only in (None, name):
            part()


if __name__ == "__main__":
    main()
