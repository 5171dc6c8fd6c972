"""Tune evosax's algorithms for each task and budget, and keep the best one's results in search_rivals.json.

Tasks that are already in that file are skipped, so several processes can share the work.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax import algorithms
from evosax.core.optimizer import clipup
from jax import Array
from search_tasks import TASKS
from search_tasks.task import Task
from tuning import climb

RESULTS = Path(__file__).with_suffix(".json")
BUDGETS = {"short": 16, "middle": 4, "long": 1}  # what a task's generations are divided by
SEEDS, TUNING_SEEDS = range(9), range(100, 103)


class Rungs(NamedTuple):
    """Each setting's place on a ladder."""

    sigma: int = 0
    rate: int = 0
    clipup: int = 0


def annealed_adam(rate: float, steps: int) -> optax.GradientTransformation:
    def schedule(step: Array) -> Array:
        return rate * (1 + jnp.cos(jnp.pi * step / steps)) / 2

    return optax.adam(schedule, b2=0.99)


def open_es(population: int, start: Any, generations: int, sigma: float, rate: float) -> tuple[Any, Any]:
    algorithm = algorithms.Open_ES(
        population,
        start,
        optimizer=annealed_adam(rate, generations),
        std_schedule=lambda generation: sigma * (1 / 15) ** (generation / generations),
    )
    return algorithm, algorithm.default_params


def pgpe(
    population: int, start: Any, generations: int, sigma: float, rate: float, use_clipup: int
) -> tuple[Any, Any]:
    """With Adam or its own ClipUp, whose rate is a whole step's length and so is set ten times higher."""
    adam, own = annealed_adam(rate, generations), clipup(learning_rate=10 * rate, max_velocity=20 * rate)
    optimizer = optax.chain(
        optax.conditionally_transform(adam, lambda _: use_clipup == 0),
        optax.conditionally_transform(own, lambda _: use_clipup == 1),
    )
    algorithm = algorithms.PGPE(population, start, optimizer=optimizer)
    return algorithm, algorithm.default_params.replace(std_init=sigma)


def snes(population: int, start: Any, generations: int, sigma: float, rate: float) -> tuple[Any, Any]:
    algorithm = algorithms.SNES(population, start, optimizer=optax.scale(-rate))
    return algorithm, algorithm.default_params.replace(std_init=sigma)


def sep_cma_es(population: int, start: Any, generations: int, sigma: float) -> tuple[Any, Any]:
    algorithm = algorithms.Sep_CMA_ES(population, start)
    return algorithm, algorithm.default_params.replace(std_init=sigma)


# Each peer, and its settings at some rungs.
PEERS: dict[str, tuple[Callable[..., Any], Callable[[Rungs], tuple[float, ...]]]] = {
    "OpenES": (open_es, lambda at: (0.1 * 3.0**at.sigma, 0.05 * 2.0**at.rate)),
    "PGPE": (pgpe, lambda at: (0.1 * 3.0**at.sigma, 0.05 * 2.0**at.rate, at.clipup % 2)),
    "SNES": (snes, lambda at: (0.1 * 2.0**at.sigma, 2.0**at.rate)),
    "Sep-CMA-ES": (sep_cma_es, lambda at: (0.1 * 2.0**at.sigma,)),
}


def keys(seed: Any) -> Array:
    """For the start, and for the search."""
    return jax.random.split(jax.random.key(seed))


def final_cost(task: Task, build: Callable[..., Any], seed: int, generations: int, *settings: float) -> Array:
    """On a fixed loss the mean is scored each generation too, at no charge. Bounds do not bind a peer."""
    start_key, key = keys(seed)
    start = task.start(start_key)
    algorithm, params = build(task.population, start, generations, *settings)

    def generation(index: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        (state, best), (own, noise) = carry, jax.random.split(jax.random.fold_in(key, index))
        children, state = algorithm.ask(own, state, params)
        losses = jax.vmap(lambda child: task.loss(child, *[noise] * bool(task.test)))(children)
        state, _ = algorithm.tell(own, children, losses, state, params)
        if not task.test:
            best = jnp.fmin(best, jnp.fmin(state.best_fitness, task.loss(algorithm.get_mean(state))))
        return state, best

    last, best = jax.lax.fori_loop(0, generations, generation, (algorithm.init(key, start, params), jnp.inf))
    return jnp.nan_to_num(task.test(algorithm.get_mean(last)) if task.test else best, nan=1e30, posinf=1e30)


def best_peers(task: Task) -> dict[str, dict[str, Any]]:
    """For each budget, the peer of the lowest median among the two that do best in tuning."""
    programs = {
        name: jax.jit(functools.partial(final_cost, task, build)) for name, (build, _) in PEERS.items()
    }
    rungs, results = dict.fromkeys(PEERS, Rungs()), {}

    @functools.cache
    def cost(name: str, seed: int, generations: int, *settings: float) -> float:
        return float(programs[name](seed, generations, *settings))

    def costs(name: str, generations: int, at: Rungs, seeds: range) -> list[float]:
        return [cost(name, seed, generations, *PEERS[name][1](at)) for seed in seeds]

    def score(name: str, generations: int, at: Rungs) -> float:
        return -float(np.log(np.maximum(costs(name, generations, at, TUNING_SEEDS), 1e-30)).mean())

    for budget, divisor in BUDGETS.items():
        generations = task.generations // divisor
        for name, here in rungs.items():
            scored = functools.partial(score, name, generations)
            if budget != "long":  # a climb alone would stall on a plateau
                here = max((here._replace(sigma=here.sigma + leap) for leap in (0, -2, 2, 4)), key=scored)
            rungs[name] = climb(scored, here, 0.002)
        finalists = sorted(PEERS, key=lambda name: -score(name, generations, rungs[name]))[:2]
        found = {name: costs(name, generations, rungs[name], SEEDS) for name in finalists}
        name = min(found, key=lambda name: np.median(found[name]))
        results[budget] = {
            "peer": name,
            "settings": [float(f"{value:.3g}") for value in PEERS[name][1](rungs[name])],
            "costs": [float(f"{value:.5g}") for value in found[name]],
        }
    return results


def read() -> dict[str, dict[str, dict[str, Any]]]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    for name in parser.parse_args().tasks:
        if name not in read():
            found = best_peers(TASKS[name]())
            lines = (f"{json.dumps(task)}: {json.dumps(x)}" for task, x in (read() | {name: found}).items())
            RESULTS.write_text("{\n" + ",\n".join(sorted(lines)) + "\n}\n")
            print(name, *(f"{x['peer']} {np.median(x['costs']):.4g}" for x in found.values()), flush=True)


if __name__ == "__main__":
    main()
