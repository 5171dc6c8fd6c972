"""Whole generations on unchanged Flax models: beside plain inference, formed children and evosax's OpenES."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from evosax.algorithms import Open_ES
from linen_models import CNN, MLP, Policy, Transformer
from measure import machine, side_by_side

from ffbjax import search

KEY = jax.random.key(0)


class Case(NamedTuple):
    model: Any
    shape: tuple[int, ...]  # of the batch that the children share
    population: int
    generations: int  # in a timed run of ours; the others run a 25th as many


CASES = {
    "MLP 784-256-10, batch 64": Case(MLP((256, 10)), (64, 784), 512, 500),
    "MLP 784-1024-1024-10, batch 16": Case(MLP((1024, 1024, 10)), (16, 784), 256, 50),
    "GRU of 256, 32 steps": Case(Policy(256, 8), (1, 32, 32), 512, 50),
    "GRU of 512, 32 steps": Case(Policy(512, 8), (1, 32, 32), 256, 50),
    "Transformer of 256, 2 layers, 32 tokens": Case(Transformer(256, 2, 256), (1, 32), 128, 50),
    "Transformer of 512, 2 layers, 32 tokens": Case(Transformer(512, 2, 256), (1, 32), 64, 50),
    "CNN 32-64-128, batch 8": Case(CNN((32, 64, 128)), (8, 32, 32, 3), 128, 50),
    "CNN 256-256-256, batch 2": Case(CNN((256, 256, 256)), (2, 32, 32, 3), 64, 50),
}


def compare(case: Case) -> str:
    """Inference has as many inputs as a generation, in whichever of 1, 4 or 16 batches is fastest."""

    def inputs(*shape: int) -> jax.Array:
        is_text = isinstance(case.model, Transformer)
        return jax.random.randint(KEY, shape, 0, 256) if is_text else jax.random.normal(KEY, shape)

    def loss(params: Any, x: jax.Array) -> jax.Array:
        return jnp.mean((case.model.apply(params, x) - 1) ** 2)

    def ours(rank: int | None, generations: int) -> Callable[[], object]:
        options = {"strategy": search.Mirrored(population=case.population, rank=rank), "args": (x,)}
        return functools.partial(search.minimize, loss, params, key=KEY, generations=generations, **options)

    @jax.jit
    def infer(params: Any, batches: jax.Array) -> jax.Array:
        return (
            loss(params, batches[0]) if len(batches) == 1 else jax.lax.map(lambda x: loss(params, x), batches)
        )

    @jax.jit
    def open_es(state: Any, x: jax.Array) -> Any:
        children, state = peer.ask(KEY, state, peer.default_params)
        losses = jax.vmap(loss, (0, None))(children, x)
        return peer.tell(KEY, children, losses, state, peer.default_params)[0]

    x, many = inputs(*case.shape), inputs(case.population * case.shape[0], *case.shape[1:])
    params, few = case.model.init(KEY, x), case.generations // 25
    peer = Open_ES(case.population, params)
    full = ours(None, case.generations)
    plain = {
        parts: functools.partial(infer, params, many.reshape(parts, -1, *x.shape[1:])) for parts in (1, 4, 16)
    }
    *inference, generation = side_by_side(plain | {"ours": full}, rounds=3, seconds=0.3).values()
    # These take gigabytes, which slows whatever runs next. So they have a round of their own.
    peers = {
        "formed": ours(0, few),
        "OpenES": functools.partial(open_es, peer.init(KEY, params, peer.default_params), x),
    }
    formed, by_open_es, again = side_by_side(peers | {"ours": full}, rounds=1).values()
    generation, again = generation / case.generations, again / case.generations
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    ratios = f"{min(inference) / generation:.0%} | {formed / few / again:.1f} | {by_open_es / again:.0f}"
    return f"{size:,} | {case.population} | {generation * 1e3:.0f} ms | {ratios}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="part of a model's name")
    only = parser.parse_args().only
    print(machine())
    print("| model | parameters | children | a generation | of inference's rate | × `rank=0` | × OpenES |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, case in CASES.items():
        if only in name:
            print(f"| {name} | {compare(case)} |", flush=True)


if __name__ == "__main__":
    main()
