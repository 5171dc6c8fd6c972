"""Fit the default search's constants on the development tasks, with a strategy of ffbjax.

It starts from the constants in ffbjax/search/control.py, and prints those to put there.
"""

import argparse
import dataclasses
import math
import time
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from search_tasks import DEVELOPMENT
from search_yardstick import LEFT_OUT, goals, in_parallel, needed, program

from ffbjax import search
from ffbjax.search.control import Constants

PAIRS = 48
WORST = math.log(8)

# How far a constant moves as its coordinate changes by 1. The rest are positive, and change by a factor of e.
ADDED = {"leaf_power": 0.4, "steady_step": 0.7, "rough_step": 1, "rough_sigma": 1, "most_smoothing": 0.5}
# These guard against failures that the tasks do not show.
KEPT = {"least_successes", "plateau_growth", "fastest_fall"}


def constants(point: np.ndarray, origin: Constants) -> Constants:
    def moved(name: str, value: float, by: float) -> float:
        if name in KEPT:
            return value
        return value + ADDED[name] * by if name in ADDED else value * math.exp(by)

    return Constants(*map(np.float32, map(moved, Constants._fields, origin, point)))


def score(name: str, seed: int, trial: Constants) -> float:
    """The mean logarithm of the ratio, with more weight above 1.

    A run that falls short is carried on at the peer's pace, so that coming closer counts.
    """
    (evaluations, costs), (budgets, aims) = program(name, 1)(seed, trial), np.array([*goals(name).values()]).T
    paces = np.maximum(-np.gradient(np.log(aims), np.log(budgets)), 0.01)
    short = np.log(np.nan_to_num(np.float64(costs[-1]), nan=1e30) / aims + 1e-30) / paces
    found = np.log([needed(evaluations, costs, aim) for aim in aims])
    found = np.where(np.isinf(found), math.log(evaluations[-1]) + short, found) - np.log(budgets)
    found = np.clip(found, -WORST, WORST)
    ends = math.log(costs[-1]) if name == "sine" else 0  # the demonstration is judged by its end
    return np.mean(found + np.maximum(found, 0) / 2) + min(ends, WORST)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Antithetic(search.Strategy):
    """Gradient descent on the gaps within pairs, so each pair may meet tasks and seeds of its own."""

    sigma: float
    rate: float

    def draw(self, state: search.FlatState, indices: Array) -> Array:
        signs = jax.random.rademacher(state.key(), (self.population // 2, len(state.centre)))
        return state.centre + self.sigma * signs[indices // 2] * (1 - 2 * (indices[:, None] % 2))

    def adapt(
        self, state: search.FlatState, losses: Array, children: Callable[..., Array]
    ) -> search.FlatState:
        slope = losses @ (children(jnp.arange(self.population)) - state.centre) / self.sigma**2 / len(losses)
        return state._replace(centre=state.centre - self.rate * slope)


def seconds(name: str, trial: Constants) -> float:
    """That a run takes once it is compiled."""
    score(name, 0, trial)
    return timeit.timeit(lambda: score(name, 1, trial), number=1)


def fit(minutes: float, origin: Constants) -> Constants:
    """The mean of the last third of the search's centres.

    Quick tasks are drawn more often, and each draw counts for that much less.
    """
    names = np.array([name for name in DEVELOPMENT if name not in LEFT_OUT])
    odds = (np.array(in_parallel(lambda name: seconds(name, origin), names)) + 0.05) ** -0.5
    rng, end, centres = np.random.default_rng(0), time.time() + 60 * minutes, []
    strategy = Antithetic(population=2 * PAIRS, sigma=0.3, rate=0.2)
    state = strategy.init(jax.random.key(0), np.zeros(len(origin)), 0.0)
    while time.time() < end:
        children, state = strategy.ask(state)
        tasks = rng.choice(len(names), PAIRS, p=odds / odds.sum()).repeat(2)
        seeds = rng.integers(1000, 2**30, PAIRS).repeat(2).tolist()
        jobs = zip(names[tasks], seeds, (constants(x, origin) for x in np.asarray(children)), strict=True)
        scores = np.array(in_parallel(lambda job: score(*job), jobs)) * odds.mean() / odds[tasks]
        state = strategy.tell(state, children, scores)
        centres.append(np.asarray(state.centre))
        print(f"generation {state.generation}: {scores.mean():.2f}", flush=True)
    return constants(np.mean(centres[2 * len(centres) // 3 :], 0), origin)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    for name, value in fit(parser.parse_args().minutes, Constants())._asdict().items():
        print(f"{name} = {value:.3g}")


if __name__ == "__main__":
    main()
