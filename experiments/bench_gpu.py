"""A GPU's speed at each kind of work, beside its yardstick.

The transform's peer is `fast-hadamard-transform`, and `--no-peer` leaves it out. It needs PyTorch and nvcc.
Build it from its repository, because the source packages on PyPI (1.1.0 and 1.0.4) lack the CUDA files:

    FAST_HADAMARD_TRANSFORM_FORCE_BUILD=TRUE TORCH_CUDA_ARCH_LIST=9.0 \\
        pip install --no-build-isolation git+https://github.com/Dao-AILab/fast-hadamard-transform
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import bench_layers
import bench_local
import jax
import jax.numpy as jnp
from bench_scoring import squared_error
from linen_models import MLP
from measure import machine, side_by_side
from models import Dense, mlp

from ffbjax import FFBNet, backends, local, nn, rotate, search, sine_task, wht

KEY = jax.random.key(0)
QUEUED = 20  # calls between waits for the device, so that the host's delays are no part of a time
LENGTHS = [*(1 << bits for bits in range(7, 16)), 12 << 8, 28 << 9, 1 << 20]
ROTATIONS = [
    *((dtype, length, 3) for dtype in ("float32", "bfloat16") for length in (128, 4096)),
    *(("float32", length, rounds) for length, rounds in ((4096, 1), (768, 1), (768, 3), (1001, 3))),
]
LAYERS = [
    ("`FeedForward`, 768", nn.FeedForward(dim=768), mlp(768, 3072, 768), 768),
    ("`FeedForward`, 2,048", nn.FeedForward(dim=2048), mlp(2048, 8192, 2048), 2048),
    ("`Linear`, 768 to 3,072", nn.Linear(in_dim=768, out_dim=3072), Dense((768, 3072)), 768),
    ("`FFBNet`, 4 of 1,024", FFBNet(in_dim=1024, out_dim=1024, depth=4), mlp(*[1024] * 5), 1024),
]
FIELDS = {"30 × 30": 1024, "300 × 300": 64, "32 × 32 × 3": 512, "16 × 16 × 32": 256}  # and their batches


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def queued(function: Callable[..., object], *arguments: object) -> Callable[[], object]:
    def run() -> object:
        for _ in range(QUEUED - 1):
            function(*arguments)
        return function(*arguments)

    return run


def milliseconds(calls: Mapping[Any, Callable[[], object]]) -> list[float]:
    seconds = side_by_side({name: queued(call) for name, call in calls.items()}, rounds=5, seconds=0.01)
    return [1e3 * each / QUEUED for each in seconds.values()]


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


def transforms(options: argparse.Namespace) -> None:
    print("| dtype | length | an elementwise pass, GB/s | ours ÷ that pass | `matmul` | the peer |")
    print("|---|--:|--:|--:|--:|--:|")
    ours, plain = (jax.jit(functools.partial(wht, backend=name)) for name in (options.backend, "matmul"))
    functions = {"pass": jax.jit(lambda x: 2 * x), "ours": ours, "matmul": plain}
    for dtype in (jnp.float32, jnp.bfloat16):
        noise = jax.random.normal(KEY, (2**27 // options.shrink,), dtype)
        for length in (length for length in LENGTHS if length <= noise.size):
            x = noise[: noise.size // length * length].reshape(-1, length).block_until_ready()
            calls = {name: queued(function, x) for name, function in functions.items()}
            if options.peer and (theirs := peer(x)):
                calls["peer"] = theirs
            floor, *seconds = side_by_side(calls, rounds=3, seconds=0.01).values()
            ratios = [*(f"{each / floor:.2f}" for each in seconds), ""][:3]
            row(x.dtype, f"{length:,}", f"{2 * x.nbytes * QUEUED / floor / 1e9:,.0f}", *ratios)


def rotations(options: argparse.Namespace) -> None:
    print("| dtype | length | rounds | ours ÷ an elementwise pass | `matmul` |\n|---|--:|--:|--:|--:|")
    for dtype, length, rounds in ROTATIONS:
        x = jax.random.normal(KEY, (2**27 // options.shrink // length + 1, length), dtype)
        turns = [
            functools.partial(rotate, rounds=rounds, backend=name) for name in (options.backend, "matmul")
        ]
        functions = map(jax.jit, [lambda key, x: 2 * x, *turns])
        floor, *times = milliseconds({f: functools.partial(f, KEY, x) for f in functions})
        row(dtype, f"{length:,}", rounds, *(f"{each / floor:.2f}" for each in times))


def populations(options: argparse.Namespace) -> None:
    data, net = sine_task(64), FFBNet.classic(64, 5, backend=options.backend)
    population = max(16384 // options.shrink, 32)
    smaller, generations = population // 4, max(2000 // options.shrink, 5)
    loss, start = squared_error(net), net.init(KEY)
    strategy = search.Mirrored(population=smaller, bounds=(-1, 1))

    def scoring(net: FFBNet, count: int) -> Callable[[], object]:
        children = jax.jit(jax.vmap(net.init))(jax.random.split(KEY, count))
        return queued(jax.jit(jax.vmap(squared_error(net), (0, None, None))), children, *data)

    def searching() -> search.Result:
        return search.minimize(loss, start, key=KEY, generations=generations, args=data, strategy=strategy)

    calls = {
        "matmul": scoring(net.with_backend("matmul"), population),
        "large": scoring(net, population),
        "small": scoring(net, smaller),
        "search": searching,
    }
    seconds = side_by_side(calls, rounds=3)
    matmul, large = (population * QUEUED / seconds[name] for name in ("matmul", "large"))
    small, whole = smaller * QUEUED / seconds["small"], smaller * generations / seconds["search"]
    print("| sine task | children | evaluations a second | ratio |\n|---|--:|--:|--:|")
    row("scoring, `matmul`", population, f"{matmul:,.0f}", "")
    row("scoring", population, f"{large:,.0f}", f"{large / matmul:.1f}")
    row("scoring", smaller, f"{small:,.0f}", "")
    row(f"`minimize`, to cost {searching().loss:.1f}", smaller, f"{whole:,.0f}", f"{whole / small:.2f}")


def dense_search(options: argparse.Namespace) -> None:
    """The first layer, which the children share, is small. Inference has as many inputs as a generation."""
    width, population = max(2048 // options.shrink, 256), max(16384 // options.shrink, 32)
    model, strategy = MLP((width,) * 5 + (10,)), search.Mirrored(population=population)

    def loss(params: Any, x: jax.Array) -> jax.Array:
        return jnp.mean((model.apply(params, x) - 1) ** 2)

    print("| inputs for each child | a generation, ms | inference, ms | of its rate |\n|--:|--:|--:|--:|")
    for batch in (1, 16, 64):
        x = jax.random.normal(KEY, (population * batch, 64))
        params, generations = jax.jit(model.init)(KEY, x[:1]), max(5, 320 // batch // options.shrink)
        settings = {"key": KEY, "generations": generations, "args": (x[:batch],), "strategy": strategy}
        calls = {
            "search": functools.partial(search.minimize, loss, params, **settings),
            "inference": queued(jax.jit(loss), params, x),
        }
        whole, inference = side_by_side(calls, rounds=2).values()
        whole, inference = 1e3 * whole / generations, 1e3 * inference / QUEUED
        row(batch, f"{whole:.2f}", f"{inference:.2f}", f"{inference / whole:.0%}")


def layers(options: argparse.Namespace) -> None:
    """The dense layers are float32 at JAX's default precision, which is TF32."""
    print("| layer | rows | forward, ms | `matmul` ÷ ours | dense ÷ ours | both ways | `matmul` | dense |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, layer, dense, size in LAYERS:
        x = jax.random.normal(KEY, (max(16384 // options.shrink, 1), size))
        models = [*(dataclasses.replace(layer, backend=each) for each in (options.backend, "matmul")), dense]
        cells = []
        for calls in zip(*(bench_layers.calls(model, x) for model in models), strict=True):
            ours, *others = milliseconds(dict(enumerate(calls)))
            cells += [f"{ours:.2f}", *(f"{each / ours:.1f}" for each in others)]
        row(name, f"{len(x):,}", *cells)


def local_fields(options: argparse.Namespace) -> None:
    """Forward and backward, unshared, beside the faster of two layouts of `conv_general_dilated_local`."""
    print("| input | batch | ours, ms | lax ÷ ours |\n|---|--:|--:|--:|")
    for name, batch in FIELDS.items():
        fields, batch = bench_local.LAYERS[name][0], max(batch // options.shrink, 1)
        layer = functools.partial(local.mul, fields=fields, backend=options.backend)
        calls = {"ours": bench_local.with_gradients(layer, *bench_local.operands(fields, batch))}
        ours, *theirs = milliseconds(calls | bench_local.from_lax(fields, batch))
        row(name, batch, f"{ours:.3f}", f"{min(theirs) / ours:.1f}")


PARTS = {
    part.__name__: part for part in (transforms, rotations, populations, dense_search, layers, local_fields)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--backend", choices=backends.BACKENDS, default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide the work by this, to try it on a CPU")
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    chosen = backends.pick(options.backend, "cpu" if jax.default_backend() == "cpu" else "cuda")
    print(f"{machine()}; {chosen.describe()}")
    for name in options.parts:
        print(f"\n### {name}\n")
        PARTS[name](options)


if __name__ == "__main__":
    main()
