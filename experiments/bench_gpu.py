"""The GPU kernels beside their yardsticks and targets: the transform, scoring a population, and a search.

The transform's peer is `fast-hadamard-transform`, and `--no-peer` leaves it out. It needs PyTorch and nvcc.
Build it from its repository, because the source packages on PyPI (1.1.0 and 1.0.4) lack the CUDA files:

    FAST_HADAMARD_TRANSFORM_FORCE_BUILD=TRUE TORCH_CUDA_ARCH_LIST=9.0 \\
        pip install --no-build-isolation git+https://github.com/Dao-AILab/fast-hadamard-transform
"""

import argparse
import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
from bench_scoring import squared_error
from measure import machine, side_by_side

from ffbjax import FFBNet, backends, search, sine_task, wht
from ffbjax.backends import BackendName

QUEUED = 20  # calls between waits for the device, so that the host's delays are no part of a time
GENERATIONS = 500
GOAL = 8  # the sine task's cost to reach
LENGTHS = [*(1 << bits for bits in range(7, 16)), 12 << 8, 28 << 9, 1 << 20]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def queued(function: Callable[..., object], *arguments: object) -> Callable[[], object]:
    def run() -> object:
        for _ in range(QUEUED - 1):
            function(*arguments)
        return function(*arguments)

    return run


def peer(x: jax.Array) -> Callable[[], object] | None:
    """The peer's transform of the same memory, if it has one of this length."""
    import torch
    from fast_hadamard_transform import fast_hadamard_transform_interface as fht

    length = x.shape[-1]
    odd = length // (length & -length)
    if length > 2**15:
        return None
    function = getattr(fht, "hadamard_transform" if odd == 1 else f"hadamard_transform_{4 * odd}N")
    run = queued(function, torch.from_dlpack(x), length**-0.5)
    return lambda: (run(), torch.cuda.synchronize())[1]


def transforms(backend: BackendName, elements: int, with_peer: bool) -> None:
    print("\nTimes an elementwise pass over the same array:\n")
    print(f"| dtype | length | that pass, GB/s | `{backend}` | target | fast-hadamard-transform |")
    print("|---|--:|--:|--:|--:|--:|")
    double, transform = jax.jit(lambda x: 2 * x), jax.jit(functools.partial(wht, backend=backend))
    for dtype in (jnp.float32, jnp.bfloat16):
        noise = jax.random.normal(jax.random.key(0), (elements,), dtype)
        for length in LENGTHS:
            x = noise[: elements // length * length].reshape(-1, length).block_until_ready()
            calls = {"pass": queued(double, x), "ours": queued(transform, x)}
            if with_peer and (theirs := peer(x)):
                calls["peer"] = theirs
            seconds = side_by_side(calls, rounds=5, seconds=0.02)
            ratios = {name: f"{each / seconds['pass']:.2f}" for name, each in seconds.items()}
            target = "" if length.bit_count() > 1 or length > 2**15 else 1.15 if length <= 2**13 else 1.3
            rate = 2 * x.nbytes * QUEUED / seconds["pass"] / 1e9
            row(x.dtype, f"{length:,}", f"{rate:,.0f}", ratios["ours"], target, ratios.get("peer", ""))


def populations(backend: BackendName, population: int) -> None:
    data, key, net = sine_task(64), jax.random.key(0), FFBNet.classic(64, 5, backend=backend)
    smaller = population // 4
    loss, start = squared_error(net), net.init(key)
    strategy = search.Mirrored(population=smaller, bounds=(-1, 1))

    def scoring(net: FFBNet, count: int) -> Callable[[], object]:
        children = jax.vmap(net.init)(jax.random.split(key, count))
        return queued(jax.jit(jax.vmap(squared_error(net), (0, None, None))), children, *data)

    def searching(target: float | None) -> search.Result:
        return search.minimize(
            loss, start, key=key, generations=GENERATIONS, args=data, strategy=strategy, target=target
        )

    seconds = side_by_side(
        {
            "matmul": scoring(net.with_backend("matmul"), population),
            "large": scoring(net, population),
            "small": scoring(net, smaller),
            "search": lambda: searching(None),
            "goal": lambda: searching(GOAL),
        },
        rounds=3,
    )
    matmul, large = (population * QUEUED / seconds[name] for name in ("matmul", "large"))
    small, whole = smaller * QUEUED / seconds["small"], smaller * GENERATIONS / seconds["search"]
    print("\n| sine task | children | evaluations a second | ratio | target |\n|---|--:|--:|--:|---|")
    row("scoring, `matmul`", population, f"{matmul:,.0f}", "", "")
    row(f"scoring, `{backend}`", population, f"{large:,.0f}", f"{large / matmul:.1f}", "8, and 20,000,000")
    row(f"scoring, `{backend}`", smaller, f"{small:,.0f}", "", "")
    row("`minimize`", smaller, f"{whole:,.0f}", f"{whole / small:.2f}", 0.5)
    result = searching(GOAL)
    outcome = f"cost {result.loss:.1f} after {result.generations} generations and {seconds['goal']:.3f} s"
    print(f"\nAiming for cost {GOAL}: {outcome}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", choices=backends.BACKENDS, default="cuda")
    parser.add_argument("--elements", type=int, default=2**27)
    parser.add_argument("--population", type=int, default=16384)
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")  # leave the rest to PyTorch
    chosen = backends.pick(options.backend, "cpu" if jax.default_backend() == "cpu" else "cuda")
    print(f"{machine()}; {chosen.describe()}")
    populations(options.backend, options.population)
    transforms(options.backend, options.elements, options.peer)


if __name__ == "__main__":
    main()
