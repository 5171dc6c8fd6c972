"""A small character Transformer, with each kind of feed-forward block in turn.

Learning rates are searched on validation text. Only the runs at the chosen rates are judged on the test text.
"""

import argparse
import dataclasses
import functools
import gzip
import math
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from measure import PICTURES, machine, side_by_side
from models import Chain, Dense, LowRank, Model, SwiGLU, count, mlp
from tuning import Results, climb

from ffbjax import FFBNet, fit, nn

HEADS, LAYERS, CONTEXT, BATCH = 4, 2, 32, 16
HELD = 1024  # passages, for validation and again for the test
SEEDS = 3


def bible() -> bytes:
    """Debian's bible-kjv prints a verse a line, after its number."""
    verses = subprocess.run(["bible", "-f", "gen1:1-rev22:21"], capture_output=True, check=True).stdout
    return b"\n".join(verse.partition(b" ")[2] for verse in verses.splitlines())


def foldoc() -> bytes:
    """Debian's dict-foldoc, in ASCII and without its indentation."""
    text = gzip.decompress(Path("/usr/share/dictd/foldoc.dict.dz").read_bytes())
    return b" ".join(text.decode("ascii", "ignore").encode().split())


@functools.cache
def read(source: Callable[[], bytes]) -> np.ndarray:
    """Passages that do not overlap, shuffled, with each character as its place in the alphabet."""
    _, text = np.unique(np.frombuffer(source(), np.uint8), return_inverse=True)
    passages = text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return np.random.default_rng(0).permutation(passages).astype(np.int32)


class Rate(NamedTuple):
    """Adam's peak learning rate, as a rung of a ladder whose steps are a factor of 2."""

    rest: int


class Rates(NamedTuple):
    """The same, and how many rungs higher the block's own rate is."""

    rest: int
    block: int


def values(rates: Any) -> dict[str, float]:
    return {"rest": 0.005 * 2.0**rates.rest, "block": 0.005 * 2.0 ** sum(rates)}


class Row(NamedTuple):
    family: str
    name: str
    block: Model | None
    start: Rate | Rates = Rates(0, 0)  # of the search
    projection: Callable[[int, int], Model] = lambda *sizes: Dense(sizes)  # of attention


def ours(name: str, **options: int) -> Row:
    """One rate for the whole model, as a user would have."""
    return Row("FeedForward", name, nn.FeedForward(**options), Rate(0))


ROWS = [
    Row("none", "", None, Rate(0)),
    ours("1 tap", dim=64, taps=1),
    ours("the default", dim=64),
    Row("MLP", "64 units", mlp(64, 64, 64)),
    Row("MLP", "256 units", mlp(64, 256, 64)),
    Row("SwiGLU", "43 units", SwiGLU(64, 43)),
    Row("SwiGLU", "129 units", SwiGLU(64, 129)),
    Row("low-rank MLP", "256 units, rank 13", Chain(LowRank(64, 13, 256), LowRank(256, 13, 64))),
    Row("FFBNet", "width 1,024, depth 3", FFBNet(in_dim=64, out_dim=64, width=1024, depth=3), Rates(0, 3)),
    ours("the default", dim=64)._replace(
        family="FeedForward, and Linear in attention", projection=lambda n, m: nn.Linear(in_dim=n, out_dim=m)
    ),
]
WIDE_ROWS = [
    ours("the default", dim=128),
    ours("8 taps", dim=128, taps=8),
    Row("MLP", "512 units", mlp(128, 512, 128), Rate(0)),
    Row("SwiGLU", "257 units", SwiGLU(128, 257), Rate(0)),
]


class Study(NamedTuple):
    text: Callable[[], bytes]
    size: int
    steps: int
    rows: list[Row]
    shift: int  # of each search's start


STUDIES = {
    "short": Study(bible, 64, 1000, ROWS, 1),
    "long": Study(bible, 64, 5000, ROWS, 0),
    "wide": Study(foldoc, 128, 5000, WIDE_ROWS, -1),
}


@dataclasses.dataclass(frozen=True)
class Transformer:
    """Causal attention and a feed-forward block in each layer, each after a layer norm and inside a skip."""

    size: int
    alphabet: int
    into: Model
    back: Model
    block: Model | None

    @classmethod
    def of(cls, study: Study, row: Row) -> "Transformer":
        size, alphabet = study.size, int(read(study.text).max()) + 1
        return cls(size, alphabet, row.projection(size, 3 * size), row.projection(size, size), row.block)

    @property
    def head(self) -> Model:
        return Dense((self.size, self.alphabet))

    def init(self, key: Array) -> dict[str, Any]:
        keys = iter(jax.random.split(key, 3 + 3 * LAYERS))
        rest = {
            "characters": 0.3 * jax.random.normal(next(keys), (self.alphabet, self.size)),
            "places": 0.3 * jax.random.normal(next(keys), (CONTEXT, self.size)),
            "attention": [(self.into.init(next(keys)), self.back.init(next(keys))) for _ in range(LAYERS)],
            "head": self.head.init(next(keys)),
        }
        return {"rest": rest, "block": [self.block and self.block.init(key) for key in keys]}

    def bits(self, params: dict[str, Any], passages: Array) -> Array:
        """The cross entropy of each next character, in bits."""
        rest, norm, part = params["rest"], jax.nn.standardize, self.size // HEADS
        x = (rest["characters"][passages[:, :-1]] + rest["places"]).reshape(-1, self.size)
        for (into, back), block in zip(rest["attention"], params["block"], strict=True):
            q, k, v = (
                self.into.apply(into, norm(x)).reshape(-1, CONTEXT, 3, HEADS, part).transpose(2, 0, 3, 1, 4)
            )
            scores = q @ k.mT / math.sqrt(part) + jnp.log(jnp.tri(CONTEXT))
            x += self.back.apply(back, (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape))
            if self.block:
                x += self.block.apply(block, norm(x))
        logits, following = self.head.apply(rest["head"], norm(x)), passages[:, 1:].ravel()
        return optax.softmax_cross_entropy_with_integer_labels(logits, following).mean() / math.log(2)


@jax.jit(static_argnums=0)
def losses(model: Transformer, rates: dict[str, float], seed: int, train: Array, held: Array) -> Array:
    """Bits a character on each part of `held`, after one pass over `train`."""
    steps = len(train) // BATCH
    shape = optax.warmup_cosine_decay_schedule(0, 1, steps // 10, steps)
    adams = {
        name: optax.adam(lambda step, rate=rate: rate * shape(step), b2=0.99) for name, rate in rates.items()
    }
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.partition(adams, {name: name for name in adams})
    )
    init_key, key = jax.random.split(jax.random.key(seed))
    result = fit(
        model.bits, model.init(init_key), (train,), key=key, optimizer=optimizer, epochs=1, batch_size=BATCH
    )
    batches = held.reshape(-1, BATCH, CONTEXT + 1)
    return jax.lax.map(functools.partial(model.bits, result.params), batches).reshape(len(held), -1).mean(1)


def test_losses(results: Results, name: str, row: Row) -> tuple[dict[str, float], list[float]]:
    """The chosen rates, and each seed's loss."""
    study = STUDIES[name]
    model, (held, train) = Transformer.of(study, row), np.split(read(study.text), [2 * HELD])
    data = train[: study.steps * BATCH], held.reshape(2, HELD, -1)

    def run(rates: Any, seed: int) -> list[float]:
        label = [name, row.family, row.name, values(rates), seed]
        return results.of(label, lambda: losses(model, values(rates), seed, *data).tolist())

    start = row.start._replace(rest=study.shift)
    best = values(chosen := climb(lambda rates: -run(rates, 0)[0], start, noise=0.003))
    return best, [run(chosen, seed)[1] for seed in range(SEEDS)]


def step_seconds(study: Study) -> list[float]:
    """For each row, from short runs side by side."""
    steps, passages = 200, read(study.text)
    data = values(Rate(0)), 0, passages[: steps * BATCH], passages[None, :BATCH]
    calls = {row: functools.partial(losses, Transformer.of(study, row), *data) for row in study.rows}
    return [seconds / steps for seconds in side_by_side(calls, rounds=3).values()]


def draw(scores: dict[str, list[float]], seconds: list[float]) -> None:
    picture, (by_size, by_time) = plt.subplots(1, 2, figsize=(9.5, 4), layout="constrained", sharey=True)
    families = ["FeedForward", "MLP", "SwiGLU", "low-rank MLP", "FFBNet"]
    for number, (family, marker) in enumerate(zip(families, "osvDP", strict=True)):
        own, style = (
            [i for i, row in enumerate(ROWS) if row.family == family],
            {"color": f"C{number}", "marker": marker},
        )
        sizes = [count(ROWS[i].block) for i in own]
        by_size.plot(sizes, [scores["short"][i] for i in own], ":", fillstyle="none", **style)
        by_size.plot(sizes, [scores["long"][i] for i in own], label=family, **style)
        times = [STUDIES[name].steps * seconds[own[-1]] for name in scores]
        by_time.plot(times, [bits[own[-1]] for bits in scores.values()], **style)
    by_size.set(xscale="log", xlabel="parameters in a block", ylabel="test, bits a character")
    ticks = [2000, 4000, 8000, 16_000, 32_000]
    by_size.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    by_size.minorticks_off()
    by_size.set_title("1,000 steps (dotted) and 5,000", fontsize="medium")
    by_time.set(xlabel="seconds of training", xlim=0)
    by_time.set_title("the largest of each kind", fontsize="medium")
    by_size.grid(alpha=0.3), by_time.grid(alpha=0.3)
    picture.legend(loc="outside upper center", ncols=len(families), frameon=False)
    picture.savefig(PICTURES / "transformer.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=STUDIES, help="one study, with no times and no picture")
    Results.add_option(parser, "transformer")
    options = parser.parse_args()
    print(machine())
    scores: dict[str, list[float]] = {}
    for name in [options.only] if options.only else STUDIES:
        study, scores[name] = STUDIES[name], []
        print(f"\n{study.text.__name__}, size {study.size}, {study.steps:,} steps\n")
        print("| block | | its parameters | all parameters | rates: rest, block | test, bits a character |")
        print("|---|---|--:|--:|--:|--:|")
        for row in study.rows:
            rates, tests = test_losses(options.results, name, row)
            scores[name].append(statistics.mean(tests))
            sizes = f"{count(row.block) if row.block else 0:,} | {count(Transformer.of(study, row)):,}"
            loss = f"{scores[name][-1]:.3f} ± {statistics.stdev(tests):.3f}"
            print(
                f"| {row.family} | {row.name} | {sizes} | {rates['rest']:g}, {rates['block']:g} | {loss} |",
                flush=True,
            )
    if not options.only:
        seconds = step_seconds(STUDIES["long"])
        print("\n| block | | ms a step, at size 64 |\n|---|---|--:|")
        print(
            *(f"| {r.family} | {r.name} | {1e3 * s:.2f} |" for r, s in zip(ROWS, seconds, strict=True)),
            sep="\n",
        )
        draw({name: scores[name] for name in ("short", "long")}, seconds)


if __name__ == "__main__":
    main()
