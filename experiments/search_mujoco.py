"""MuJoCo Playground's CheetahRun: the default search beside evosax's, which are tuned on a seed of their own.

All get the same linear policy, episodes and normalisation. It needs `pip install playground`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array
from measure import PICTURES, machine
from mujoco_playground import registry
from search_rivals import PEERS, Rungs, keys
from tuning import climb

from ffbjax import search

POPULATION, GENERATIONS, STEPS, EVERY, SEEDS = 32, 60, 100, 10, range(3)

env = registry.load("CheetahRun", config_overrides={"impl": "jax"})
loss, first_moments = search.episodes(lambda w, seen: jnp.tanh(seen @ w), env, count=1, steps=STEPS)
score = jax.jit(jax.vmap(loss, (0, None, 0)))


def start(key: Array) -> Array:
    return jax.nn.initializers.lecun_normal()(key, (env.observation_size, env.action_size))


def mean_return(w: Array, moments: search.Moments) -> float:
    """Of new episodes."""
    copies, test_keys = jnp.tile(w, (POPULATION, 1, 1)), jax.random.split(jax.random.key(999), POPULATION)
    return -float(score(copies, moments, test_keys)[0].mean())


def ours(seed: int) -> list[float]:
    (start_key, key), curve = keys(seed), []
    search.minimize(
        loss,
        start(start_key),
        key=key,
        noisy=True,
        state=first_moments,
        strategy=search.Mirrored(population=POPULATION),
        generations=GENERATIONS,
        callback=lambda result: curve.append(mean_return(result.params, result.state)),
        every=EVERY,
    )
    return curve


@functools.cache
def peer(name: str, seed: int, *settings: float) -> list[float]:
    (start_key, key), moments, curve = keys(seed), first_moments, []
    algorithm, params = PEERS[name][0](POPULATION, start(start_key), GENERATIONS, *settings)
    state: Any = algorithm.init(key, start(start_key), params)
    for generation in range(1, GENERATIONS + 1):
        own, noise = jax.random.split(jax.random.fold_in(key, generation))
        children, state = algorithm.ask(own, state, params)
        costs, each = score(children, moments, jnp.broadcast_to(noise, POPULATION))
        state, _ = algorithm.tell(own, children, costs, state, params)
        moments = jax.tree.map(lambda leaf: leaf.mean(0), each)
        if generation % EVERY == 0:
            curve.append(mean_return(algorithm.get_mean(state), moments))
    return curve


def tuned(name: str) -> list[list[float]]:
    settings = PEERS[name][1](climb(lambda at: peer(name, 100, *PEERS[name][1](at))[-1], Rungs(1, 1), 0.5))
    print(f"{name}: σ and rate {settings}", flush=True)
    return [peer(name, seed, *settings) for seed in SEEDS]


def main() -> None:
    print(machine())
    curves = {"Mirrored, untuned": [*map(ours, SEEDS)]} | {
        f"{x}, tuned": tuned(x) for x in ("SNES", "OpenES")
    }
    figure, axis = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for index, (name, runs) in enumerate(curves.items()):
        print(name, np.round(runs, 1).tolist())
        episodes = (POPULATION + (index == 0)) * np.arange(
            EVERY, GENERATIONS + 1, EVERY
        )  # ours rescores its best
        axis.plot(episodes, np.median(runs, 0), color=f"C{index}", label=name)
        axis.fill_between(episodes, np.min(runs, 0), np.max(runs, 0), color=f"C{index}", alpha=0.15)
    axis.set(xlabel="episodes", ylabel=f"return of {STEPS} steps", title="CheetahRun")
    axis.legend()
    figure.savefig(PICTURES / "search-cheetah.png", dpi=90)


if __name__ == "__main__":
    main()
