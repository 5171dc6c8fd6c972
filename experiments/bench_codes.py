"""Neighbour search and attention on codes, beside faiss, turbovec and plain float32."""

import argparse
import functools
from collections.abc import Callable, Iterator

import faiss
import jax
import jax.numpy as jnp
import numpy as np
import turbovec
from huggingface_hub import hf_hub_download
from measure import machine, side_by_side
from safetensors import safe_open

from ffbjax import Codes, backends, nearest, quantize

KEY, K, QUERIES = jax.random.key(1), 10, 1000
Search = Callable[[np.ndarray], np.ndarray]  # from queries to indices


def random_rows(rows: int, n: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows + QUERIES, n), np.float32)


def embeddings() -> np.ndarray:
    """Of a multilingual model's tokens, in random order."""
    path = hf_hub_download("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "model.safetensors")
    with safe_open(path, "numpy") as file:
        table = file.get_tensor("embeddings.word_embeddings.weight")
    return np.random.default_rng(0).permutation(table)[: 100_000 + QUERIES]


DATA = {
    "embeddings": embeddings,
    "random": functools.partial(random_rows, 100_000, 384),
    "large": functools.partial(random_rows, 1_000_000, 768),
}


def searches(x: np.ndarray, bits: int) -> Iterator[tuple[str, Search]]:
    """Each with its name and bytes a row. faiss always centres, and turbovec is calibrated."""
    codes = quantize(KEY, x, bits=bits, centre=True)
    yield f"ffbjax | {codes.nbytes // len(x)}", lambda q: np.asarray(nearest(q, codes, K)[1])
    for rotation in ("HR", "HRk"):  # the first pads to a power of two
        index = faiss.index_factory(x.shape[1], f"{rotation},RaBitQfs{bits}")
        index.train(x[:100_000])
        index.add(x)
        yield f"faiss `{rotation}` | {index.sa_code_size()}", lambda q, index=index: index.search(q, K)[1]
    turbo = turbovec.TurboQuantIndex(x.shape[1], bits)
    turbo.calibrate(x[:4096])
    turbo.add(x)
    yield f"turbovec | {len(turbo.to_bytes()) // len(x)}", lambda q: turbo.search(q, K)[1]


def search(name: str) -> None:
    """Rows have length 1, so that distances and inner products give one order."""
    x = DATA[name]()
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    queries, x = x[:QUERIES], x[QUERIES:]
    truth = faiss.knn(queries, x, K)[1]
    print(f"\n{name}, {len(x):,} × {x.shape[1]}\n")
    print("| bits | | bytes a row | 1 query, ms | 100 queries, ms | recall@10 |\n|--:|---|--:|--:|--:|--:|")

    def report(bits: int, found: dict[str, Search]) -> None:
        # Idle threads of a peer's pool go on spinning, so each gets long turns.
        one, many = (
            side_by_side(
                {own: functools.partial(f, queries[:count]) for own, f in found.items()},
                rounds=3,
                seconds=0.3,
            )
            for count in (1, 100)
        )
        for own, f in found.items():
            indices = np.concatenate([f(part) for part in np.split(queries, 10)])
            recall = np.mean((indices[:, :, None] == truth[:, None]).any(-1))
            print(
                f"| {bits} | {own} | {1e3 * one[own]:.2f} | {1e3 * many[own]:.1f} | {recall:.3f} |",
                flush=True,
            )

    plain = functools.partial(jax.jit(lambda x, q: jax.lax.top_k(q @ x.T, K)[1]), jnp.asarray(x))
    report(
        32,
        {
            f"JAX | {x[0].nbytes}": lambda q: np.asarray(plain(q)),
            f"faiss | {x[0].nbytes}": lambda q: faiss.knn(q, x, K, faiss.METRIC_INNER_PRODUCT)[1],
        },
    )
    for bits in (2, 3, 4) if name == "embeddings" else (2, 4):
        report(bits, dict(searches(x, bits)))


def products() -> None:
    x, multiply = jnp.asarray(random_rows(100_000 - QUERIES, 384)), jax.jit(jnp.matmul)
    print("\n| 100,000 × 384, ms | float32 | 2 bits | 3 bits | 4 bits | 8 bits |\n|---|--:|--:|--:|--:|--:|")
    every = [quantize(KEY, x, bits=bits) for bits in (2, 3, 4, 8)]
    for count in (1, 100):
        q, w = x[:count].T, jnp.ones((count, len(x)))
        right = [functools.partial(multiply, x, q), *(functools.partial(c.matmul, q) for c in every)]
        left = [functools.partial(multiply, w, x), *(functools.partial(c.rmatmul, w) for c in every)]
        for name, calls in ((f"`codes @ q`, {count}", right), (f"`w @ codes`, {count}", left)):
            times = side_by_side(dict(enumerate(calls)), rounds=3).values()
            print(f"| {name} | {' | '.join(f'{1e3 * seconds:.2f}' for seconds in times)} |")


def decoding_step(
    cache: tuple[Codes, Codes], t: jax.Array, new: jax.Array, q: jax.Array
) -> tuple[tuple, jax.Array]:
    """The same code serves arrays. q is (heads, size, queries for each head)."""
    keys, values = (own.at[:, t].set(new) for own in cache)
    seen = jnp.arange(keys.shape[1]) <= t
    return (keys, values), jax.nn.softmax((keys @ q).mT / q.shape[1] ** 0.5, where=seen) @ values


def attention() -> None:
    print("\n| heads, queries for each, size | float32, ms | 4 bits, ms | float32, MiB | 4 bits, MiB |")
    print("|---|--:|--:|--:|--:|")
    for heads, group, size in ((8, 1, 64), (8, 4, 128), (32, 1, 128)):
        x = jax.random.normal(KEY, (heads, 8192, size))
        arguments, calls, memory = (jnp.array(8191), x[:, 0], x[:, :group].mT), {}, []
        for name, make in (("plain", jnp.array), ("coded", functools.partial(quantize, KEY))):
            cache = [(make(x), make(x))]
            step = jax.jit(decoding_step, donate_argnums=0).lower(cache[0], *arguments).compile()
            plan = step.memory_analysis()
            memory.append((plan.argument_size_in_bytes + plan.temp_size_in_bytes) / 2**20)

            def call(cache: list = cache, step: Callable = step, arguments: tuple = arguments) -> jax.Array:
                cache[0], y = step(cache[0], *arguments)
                return y

            calls[name] = call
        figures = [f"{1e3 * t:.2f}" for t in side_by_side(calls).values()] + [f"{m:.1f}" for m in memory]
        print(f"| {heads}, {group}, {size} | {' | '.join(figures)} |")


def main() -> None:
    parts = {name: functools.partial(search, name) for name in DATA} | {
        "products": products,
        "attention": attention,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=[*parts])
    print(f"{machine()}; {backends.pick('cpu', 'cpu').describe()}; faiss {faiss.__version__}")
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
