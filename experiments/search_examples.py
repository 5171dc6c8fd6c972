"""The default search on the examples of the docs, and beside CMA-ES on the BBOB functions."""

import argparse
from typing import Any

import fashion_mnist
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax.algorithms import CMA_ES
from evosax.problems import BBOBProblem
from evosax.problems.bbob.bbob_fns import bbob_fns
from jax import Array
from linen_models import MLP
from measure import machine
from search_tasks import ffb
from search_tasks.task import starts

from ffbjax import FFBNet, search


def _fashion(net: Any, lengths: tuple[int, int], seeds: int) -> None:
    (x, y), (test_x, test_y) = (fashion_mnist.read(fashion_mnist.FOLDER, part) for part in ("train", "t10k"))
    x, test_x, y = x**2, test_x**2, y.astype(np.int32)  # the plain pixels, as in the tutorial
    mean, deviation = x.mean(0), x.std()
    x, test_x = (jnp.asarray((images - mean) / deviation) for images in (x, test_x))

    def loss(params: Any, key: Array, x: Array, y: Array) -> Array:
        rows = jax.random.randint(key, (64,), 0, len(x))
        return optax.softmax_cross_entropy_with_integer_labels(net.apply(params, x[rows]), y[rows]).mean()

    def report(result: search.Result) -> None:
        if result.generations in lengths:
            accuracy = np.mean(net.apply(result.params, test_x).argmax(-1) == test_y)
            print(f"  {result.generations} generations: {accuracy:.2%}", flush=True)

    for seed in range(seeds):
        start, key = jax.random.split(jax.random.key(seed))
        options: dict[str, Any] = {"generations": lengths[1], "noisy": True, "callback": report, "every": 50}
        search.minimize(loss, starts(net, x)(start), key=key, args=(x, y), **options)


def fashion(seeds: int = 3) -> None:
    """Test accuracy of an FFB net on Fashion-MNIST, after 300 and 2,000 generations on minibatches of 64."""
    _fashion(FFBNet(in_dim=784, out_dim=10, width=1024, depth=5), (300, 2000), seeds)


def sine(seeds: int = 20) -> None:
    """The final cost on the sine task within ±1, after 300,000 evaluations."""
    task, costs = ffb.sine(), []
    for seed in range(seeds):
        start, key = jax.random.split(jax.random.key(seed))
        options = {"generations": 300_000 // 256, "strategy": search.Mirrored(bounds=task.bounds)}
        costs.append(float(search.minimize(task.loss, task.start(start), key=key, **options).loss))
    print(f"  median {np.median(costs):.2f} of {np.sort(costs).round(1)}")


def _control(name: str, torque: float, seeds: int) -> None:
    env, settings = gymnax.make(name)
    net = FFBNet(in_dim=env.observation_space(settings).shape[0], out_dim=1, depth=2)

    def policy(params: Any, seen: Array) -> Array:
        return torque * jnp.tanh(net.apply(params, seen))

    (loss, moments), test = search.episodes(policy, env), jax.jit(search.episodes(policy, env, count=256)[0])
    returns, growth = [], []
    for seed in range(seeds):
        start, key, test_key = jax.random.split(jax.random.key(seed), 3)
        result = search.minimize(loss, net.init(start), key=key, generations=100, noisy=True, state=moments)
        returns.append(-float(test(result.params, result.state, test_key)[0]))
        growth.append(optax.tree.norm(result.params) / optax.tree.norm(net.init(start)))
    print(f"  {np.round(returns)}; the weights grew at most {max(growth):.1f}-fold")


def pendulum() -> None:
    """The mean return of 256 new episodes, after 100 generations, from each of 40 seeds."""
    _control("Pendulum-v1", 2, 40)


def mountain_car() -> None:
    """The same on MountainCarContinuous, from 9 seeds. A return of 90 counts as solved."""
    _control("MountainCarContinuous-v0", 1, 9)


def large_mlp(seeds: int = 3) -> None:
    """The same for a Flax MLP 784-256-10, whose children are never formed, after 150 and 3,000."""
    _fashion(MLP((256, 10)), (150, 3000), seeds)


def bbob(dimensions: int = 10, seeds: int = 3) -> None:
    """The median excess over the optimum after 1,000 generations of 32. Below 1e-4 counts as solved."""
    problems = [BBOBProblem(fn_name=name, num_dims=dimensions, f_opt=0.0) for name in bbob_fns]
    key = jax.random.key(0)

    def branch(problem: Any) -> Any:
        return lambda x: problem.eval(key, x[None], problem.init(key))[0][0]

    def loss(x: Array, which: Array) -> Array:
        return jax.lax.switch(which, [branch(problem) for problem in problems], x)

    strategies = {
        "Mirrored": search.Mirrored(population=32),
        "CMA-ES": search.from_evosax(CMA_ES, population=32),
    }
    for name, strategy in strategies.items():

        @jax.jit
        def run(seed: int, which: int, strategy: search.Strategy = strategy) -> Array:
            start_key, key = jax.random.split(jax.random.key(seed))
            start = jax.random.uniform(start_key, (dimensions,), minval=-4, maxval=4)
            return search.minimize(loss, start, key=key, args=(which,), strategy=strategy).loss

        costs = {
            f: np.median([run(seed, which) for seed in range(seeds)]) for which, f in enumerate(bbob_fns)
        }
        solved = [function for function, cost in costs.items() if cost < 1e-4]
        print(f"  {name} solves {len(solved)} of {len(bbob_fns)}: {', '.join(solved)}")
        print("   ", " ".join(f"{cost:.1e}" for cost in costs.values()), flush=True)


def main() -> None:
    studies = {study.__name__: study for study in (sine, fashion, large_mlp, pendulum, mountain_car, bbob)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=studies, default=studies)
    names = parser.parse_args().only
    print(machine())
    for name in names:
        print(f"{name}: {studies[name].__doc__}", flush=True)
        studies[name]()


if __name__ == "__main__":
    main()
