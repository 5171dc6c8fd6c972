"""The quality of searches whose children are never formed, beside that of searches with `rank=0`."""

import argparse

import jax
import low_rank_tasks as tasks
import numpy as np
from measure import machine

from ffbjax import search


def final_cost(task: tasks.Task, rank: int | None, seed: int) -> float:
    start, key = jax.random.split(jax.random.key(100 + seed))  # not the keys of development
    options = {"generations": task.generations, "noisy": task.test is not None}
    strategy = search.Mirrored(population=task.population, rank=rank)
    result = search.minimize(task.loss, task.start(start), key=key, strategy=strategy, **options)
    return float(task.test(result.params) if task.test else result.loss)


def compare(makers: tuple, seeds: int) -> None:
    print("| task | children × generations | `rank=1` | `rank=0` |\n|---|--:|--:|--:|")
    for make in makers:
        task = make()
        ours, formed = (np.median([final_cost(task, rank, seed) for seed in range(seeds)]) for rank in (1, 0))
        print(
            f"| {make.__name__} | {task.population} × {task.generations} | {ours:.3g} | {formed:.3g} |",
            flush=True,
        )


def fashion(seeds: int) -> None:
    for generations in (150, 3000):
        costs = [final_cost(tasks.fashion("test", generations), None, seed) for seed in range(seeds)]
        print(f"test accuracy after {generations} generations:", *(f"{1 - cost:.2%}" for cost in costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["held-out", "development", "fashion"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    if options.part == "fashion":
        fashion(options.seeds)
    else:
        compare(tasks.HELD_OUT if options.part == "held-out" else tasks.DEVELOPMENT, options.seeds)


if __name__ == "__main__":
    main()
