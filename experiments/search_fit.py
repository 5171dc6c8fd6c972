"""Fit the default search's constants on the development tasks, with a strategy of ffbjax.

It starts from the constants in ffbjax/search/control.py, and prints those to put there.
"""

import argparse
import dataclasses
import math
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special
from search_tasks import DEVELOPMENT
from search_yardstick import goals, in_parallel, needed, program

from ffbjax import search
from ffbjax.search.control import Constants

PAIRS, TASKS_A_PAIR = 32, 2
WORST = math.log(8)
ODDS = {
    "sine": 1.6,
    "polished": 2,
    "wide_mlp": 1.5,
    "wide_errors": 1.5,
    "rastrigin": 0.3,
}  # of being drawn, where they are not 1

# How a constant moves as its coordinate changes by 1. The rest are positive, and change by a factor of e.
SHARES = {"smoothing", "friction"}
ADDED = {"band": 0.6}


def constants(point: np.ndarray, origin: Constants) -> Constants:
    def moved(name: str, value: float, by: float) -> float:
        if name in ADDED:
            return value + ADDED[name] * by
        if name == "success_rate":
            return special.expit(special.logit(2 * value) + by) / 2
        if name in SHARES:
            return special.expit(special.logit(value) + 1.5 * by)
        return value * math.exp(by * (0.7 if "step" in name or "sigma" in name else 1.3))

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
    ends = math.log(costs[-1]) / 2 if name == "sine" else 0  # the demonstration is judged by its end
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


def fit(minutes: float, origin: Constants) -> Constants:
    """The mean of the second half of the search's centres."""
    rng, end, centres = np.random.default_rng(0), time.time() + 60 * minutes, []
    odds = np.array([ODDS.get(name, 1) for name in DEVELOPMENT])
    strategy = Antithetic(population=2 * PAIRS, sigma=0.22, rate=0.22)
    state = strategy.init(jax.random.key(0), np.zeros(len(origin)), 0.0)
    while time.time() < end:
        children, state = strategy.ask(state)
        trials = [constants(child, origin) for child in np.asarray(children)]
        names = rng.choice([*DEVELOPMENT], (PAIRS, TASKS_A_PAIR), p=odds / odds.sum())
        seeds = rng.integers(1000, 2**30, names.shape)
        jobs = [
            (names[i // 2, j], int(seeds[i // 2, j]), trials[i])
            for i, j in np.ndindex(2 * PAIRS, TASKS_A_PAIR)
        ]
        scores = np.reshape(in_parallel(lambda job: score(*job), jobs), (2 * PAIRS, -1))
        state = strategy.tell(state, children, scores.mean(1))
        centres.append(np.asarray(state.centre))
        print(f"generation {state.generation}: {scores.mean():.2f}", flush=True)
    return constants(np.mean(centres[len(centres) // 2 :], 0), origin)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8)
    for name, value in fit(parser.parse_args().minutes, Constants())._asdict().items():
        print(f"{name} = {value:.3g}")


if __name__ == "__main__":
    main()
