"""How many evaluations the default search needs to reach the best tuned peer's result, over the peer's.

The peers' results are those that search_rivals.py has kept.
"""

import argparse
import functools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import search_rivals
from jax import Array
from measure import machine
from search_rivals import BUDGETS, SEEDS, keys
from search_tasks import DEVELOPMENT, HELD_OUT, TASKS

from ffbjax import search
from ffbjax.search.control import Constants

FAILED = 4  # the ratio that a seed is charged if it does not get there
POINTS = 3  # at which a run is read, each time its length doubles
LEFT_OUT = {"rastrigin", "wide_mlp", "wide_errors"}  # the first mostly fails, and low rank has other rules

# The constants that turn each rule off.
WITHOUT = {
    "backtracking": {"least_successes": 0},
    "Newton's step": {"pull": 0},
    "two-point adaptation": {"vote_gain": 0},
    "hypergradient": {"turn_gain": 0},
    "success rule": {"success_gain": 0},
    "smoothing": {"smoothing": 0},
    "roughness": {"rough_step": 0, "rough_height": 0, "rough_sigma": 0},
    "plateau sweep": {"plateau_growth": 0},
    "improvement weights": {"greed": 0},
    "momentum": {"friction": 1},
    "sizes by leaf": {"leaf_power": 0},
    "separable sizes": {"curvature_gain": 0},
    "unmirrored generations": {"linear": -1},
}

jax.config.update("jax_cpu_enable_async_dispatch", False)  # so that each thread runs its own search


@functools.cache
def program(name: str, stretch: int) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """`(seed, constants) -> evaluations, costs` of a run of `stretch` times the task's long budget."""
    task = TASKS[name]()
    generations, noisy = stretch * task.generations, task.test is not None
    points = np.unique((generations / 2 ** (np.arange(POINTS * math.log2(generations) + 1) / POINTS)).round())
    points = points[(points >= 1) & (points >= task.generations / 256)].astype(int)

    @jax.jit
    def run(seed: int, constants: Any) -> tuple[Array, Array]:
        strategy, (start, key) = search.Mirrored(population=task.population, bounds=task.bounds), keys(seed)
        vars(strategy)["_constants"] = constants
        loss = (lambda params, key: (task.loss(params, key), params)) if noisy else task.loss
        options = {"generations": generations, "noisy": noisy, "has_aux": noisy, "throw": False}
        result = search.minimize(loss, task.start(start), key=key, strategy=strategy, **options)
        bests = jax.tree.map(lambda stack: stack[points - 1], result.aux)
        costs = jax.lax.map(task.test, bests) if noisy else result.history[points - 1]
        return points * (result.evaluations // generations), costs

    return lambda seed, constants: jax.device_get(run(seed, jax.tree.map(np.float32, constants)))


@functools.cache
def goals(name: str) -> dict[str, tuple[float, float]]:
    """Each budget's evaluations and the peer's median cost, unless that is no gain on a shorter budget."""
    task, found = TASKS[name](), {}
    lowest = np.median(
        jax.jit(jax.vmap(lambda seed: (task.test or task.loss)(task.start(keys(seed)[0]))))(np.array(SEEDS))
    )
    for budget, result in search_rivals.read()[name].items():
        if (cost := np.median(result["costs"])) < lowest:
            found[budget], lowest = (task.population * task.generations / BUDGETS[budget], cost), cost
    return found


def needed(evaluations: np.ndarray, costs: np.ndarray, goal: float) -> float:
    """Where the curve falls to the goal, or inf. One that crosses it often pays for all its time above."""
    heights = np.log(np.clip(np.nan_to_num(np.float64(costs), nan=1e30), 1e-30, 1e30) / goal)
    return math.exp(np.interp(0, np.sort(-heights), np.log(evaluations), right=math.inf))


def ratios(name: str, seed: int, constants: Any) -> list[float]:
    curve = program(name, 2)(seed, constants)
    return [min(needed(*curve, goal) / budget, FAILED) for budget, goal in goals(name).values()]


def in_parallel(function: Callable[[Any], Any], jobs: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(2) as pool:
        return [*pool.map(function, jobs)]


def geometric_mean(values: Any, axis: int | None = None) -> Any:
    return np.exp(np.mean(np.log(values), axis))


def table(names: Iterable[str], constants: Any, seeds: Iterable[int] = SEEDS) -> list[np.ndarray]:
    """For each task, the ratio of each seed and budget."""
    return in_parallel(lambda name: np.array([ratios(name, seed, constants) for seed in seeds]), names)


def report(names: Iterable[str], found: list[np.ndarray]) -> None:
    print("| task | short | middle | long | all | failed | best peer, long |\n|---|--:|--:|--:|--:|--:|---|")
    for name, rows in zip(names, found, strict=True):
        cells = dict(zip(goals(name), geometric_mean(rows, 0), strict=True))
        shown = " | ".join(f"{cells[budget]:.2f}" if budget in cells else "" for budget in BUDGETS)
        failed, peer = f"{np.sum(rows == FAILED)} of {rows.size}", search_rivals.read()[name]["long"]["peer"]
        print(f"| {name} | {shown} | {geometric_mean(rows):.2f} | {failed} | {peer} |")
    print(f"geometric mean {geometric_mean([*map(geometric_mean, found)]):.3f}", flush=True)


def leave_out() -> None:
    """Each rule in turn, on runs of the same seeds."""
    seeds, constants = range(3), Constants()
    names = [name for name in DEVELOPMENT if name not in LEFT_OUT]

    def cost(**changes: float) -> np.ndarray:
        return np.array([*map(geometric_mean, table(names, constants._replace(**changes), seeds))])

    whole = cost()
    for rule, changes in WITHOUT.items():
        worth = cost(**changes) / whole
        print(
            f"{rule}: {geometric_mean(worth):.2f}, and {worth.max():.1f} on {names[worth.argmax()]}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["development", "held-out", "rules"])
    parts = parser.parse_args().parts
    print(machine())
    for part in parts:
        if part == "rules":
            leave_out()
        else:
            names = HELD_OUT if part == "held-out" else DEVELOPMENT
            report(names, table(names, Constants()))


if __name__ == "__main__":
    main()
