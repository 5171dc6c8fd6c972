"""How fast a population is scored, and how much of that rate a whole search keeps."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from measure import machine, on_variant, side_by_side

from ffbjax import FFBNet, backends, search, sine_task
from ffbjax.backends import cpu


class Case(NamedTuple):
    net: FFBNet
    data: tuple[jax.Array, jax.Array]
    generations: int
    bounds: tuple[float, float] | None = None


def sine() -> Case:
    """1,280 parameters and 64 samples."""
    return Case(FFBNet.classic(64, 5), sine_task(64), 1000, (-1, 1))


def wide() -> Case:
    """139,274 parameters and 8 samples, so that drawing a child costs nearly as much as scoring it."""
    inputs, targets = (jax.random.normal(jax.random.key(size), (8, size)) for size in (784, 10))
    return Case(FFBNet(in_dim=784, out_dim=10, depth=8, width=8192), (inputs, targets), 20)


def squared_error(net: FFBNet) -> Callable[..., jax.Array]:
    return lambda params, x, y: ((net.apply(params, x) - y) ** 2).sum()


def compare(case: Case, population: int, *, other_backends: bool) -> None:
    net, key = case.net, jax.random.key(0)
    children = jax.vmap(net.init)(jax.random.split(key, population))

    def scoring(backend: backends.BackendName) -> Callable[[], object]:
        score = jax.jit(jax.vmap(squared_error(net.with_backend(backend)), (0, None, None)))
        return lambda: score(children, *case.data)

    def searching(strategy: search.Strategy) -> Callable[[], object]:
        options: dict[str, Any] = {"generations": case.generations, "args": case.data, "strategy": strategy}
        return functools.partial(search.minimize, squared_error(net), net.init(key), key=key, **options)

    scorers = {"cpu": scoring("cpu")}
    if other_backends:
        scorers |= {f"cpu, {name}": on_variant(name, scorers["cpu"]) for name in cpu.instruction_sets()[:-1]}
        scorers |= {name: scoring(name) for name in ("butterfly", "matmul")}
    searches = {
        f"minimize, {kind.__name__}": searching(kind(population=population, bounds=case.bounds))
        for kind in (search.Mirrored, search.HillClimb)
    }
    seconds = side_by_side(scorers | searches, rounds=5, seconds=0.2)
    rates = {
        name: population * (case.generations if name in searches else 1) / seconds[name] for name in seconds
    }
    print("| | evaluations a second | times `matmul` | share of `cpu` |\n|---|--:|--:|--:|")
    for name, rate in rates.items():
        times = f"{rate / rates['matmul']:.1f}" if other_backends else ""
        print(f"| {name} | {rate:,.0f} | {times} | {rate / rates['cpu']:.0%} |")


def main() -> None:
    cases = {"sine": sine, "wide": wide}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--population", type=int, default=256)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--quick", action="store_true", help="leave out the other back ends")
    options = parser.parse_args()
    print(f"{machine()}; {backends.BACKENDS['cpu'].describe()}; {options.population} children")
    for name in options.cases:
        print(f"\n{name}")
        compare(cases[name](), options.population, other_backends=not options.quick and name == "sine")


if __name__ == "__main__":
    main()
