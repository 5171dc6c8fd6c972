"""Test accuracy against parameter count on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research).

Every model gets the same search for its learning rate and weight decay, judged on the last 10,000 training
images. It is then trained on all 60,000 from five seeds, and only those runs see the test images.
"""

import argparse
import functools
import gzip
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from measure import PICTURES, machine
from models import Chain, Classifier, Dense, LinearFFB, Local, Model, Pooled, count, mlp
from tuning import Results, climb

from ffbjax import FFBNet, fit, nn
from ffbjax.local import Fields

FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH = 128
SMOOTHING = 0.05  # of the labels
SEEDS = 5

Samples = tuple[Any, Any]  # images and labels


class Options(NamedTuple):
    """AdamW's two settings, as rungs of ladders whose steps are a factor of 3."""

    rate_rung: int
    shrink_rung: int

    @property
    def rate(self) -> float:
        """The learning rate at its peak."""
        return 0.05 * 3.0**self.rate_rung

    @property
    def decay(self) -> float:
        """The weight decay. The ladder is of its product with the rate, which is what shrinks a weight."""
        return 0.0015 * 3.0**self.shrink_rung / self.rate


class Entry(NamedTuple):
    family: str
    name: str
    model: Model
    start: Options  # of the search
    convolutional: bool = False

    def epochs(self, split: str) -> int:
        """A convolutional model's epoch costs ten times as much, so it gets fewer."""
        return {"validation": 4, "test": 10}[split] if self.convolutional else 20


def ffb(width: int, depth: int, group: int = 1, in_dim: int = 784) -> FFBNet:
    return FFBNet(in_dim=in_dim, out_dim=10, width=width, depth=depth, group=group)


UNSHARED = Chain(Local(Fields((28, 28), 4, step=3, units=8)), ffb(1024, 4, in_dim=9 * 9 * 8))
SHARED = Chain(Pooled(24), ffb(2048, 4, in_dim=9 * 9 * 24))
CNN = Chain(Pooled(16), Local(Fields((9, 9, 16), (3, 3, 16), shared=True, units=28)), Dense((7 * 7 * 28, 10)))
PATCHES = Chain(
    Local(Fields((28, 28), 4, step=4, units=6)), Classifier(294, nn.FeedForward(dim=64, depth=2, taps=2))
)
ENTRIES = [
    Entry("Linear, FeedForward", "depth 2", Classifier(784, nn.FeedForward(dim=64, depth=2)), Options(-1, 0)),
    Entry("unshared fields, Linear, FeedForward", "6 units", PATCHES, Options(-1, 0)),
    Entry("FFB", "width 1,024, depth 2", ffb(1024, 2), Options(0, 0)),
    Entry("FFB", "width 1,024, depth 4", ffb(1024, 4), Options(0, 0)),
    Entry("FFB", "width 2,048, depth 4", ffb(2048, 4), Options(0, 0)),
    Entry("FFB with groups", "width 1,024, depth 2, group 2", ffb(1024, 2, 2), Options(0, 0)),
    Entry("FFB with groups", "width 1,024, depth 2, group 4", ffb(1024, 2, 4), Options(0, 0)),
    Entry("FFB, equal slopes", "width 1,024, depth 4", LinearFFB(ffb(1024, 4)), Options(0, -1)),
    Entry("MLP", "6 hidden units", mlp(784, 6, 10), Options(-2, -1)),
    Entry("MLP", "12 hidden units", mlp(784, 12, 10), Options(-2, -1)),
    Entry("MLP", "24 hidden units", mlp(784, 24, 10), Options(-2, -1)),
    Entry("MLP", "256 hidden units", mlp(784, 256, 10), Options(-3, -1)),
    Entry("unshared fields, FFB", "8 units", UNSHARED, Options(-1, -1)),
    Entry("shared fields, FFB", "24 units", SHARED, Options(0, -1), convolutional=True),
    Entry("CNN", "16 and 28 units", CNN, Options(-1, -1), convolutional=True),
]


def read(folder: Path, part: str) -> Samples:
    def payload(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = payload(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return np.sqrt(images.astype(np.float32)), payload(f"{part}-labels-idx1-ubyte.gz", 8)


@functools.lru_cache(2)
def load(folder: Path, split: str, each_pixel: bool) -> tuple[Samples, Samples]:
    """Samples to train on and to judge by, standardised by the former: centred by pixel, or as a whole."""
    x, y = read(folder, "train")
    train, held = (x[:50000], y[:50000]), (x[50000:], y[50000:])
    if split == "test":
        train, held = (x, y), read(folder, "t10k")
    mean = train[0].mean(0 if each_pixel else None)
    deviation = (train[0] - mean).std()
    train, held = ((jnp.asarray((x - mean) / deviation), jnp.asarray(y)) for x, y in (train, held))
    return train, held


@jax.jit(static_argnums=(0, 1))
def accuracy(
    model: Model, epochs: int, rate: float, decay: float, seed: int, train: Samples, held: Samples
) -> Array:
    def loss(params: Any, x: Array, y: Array) -> Array:
        targets = optax.smooth_labels(jax.nn.one_hot(y, 10), SMOOTHING)
        return optax.softmax_cross_entropy(model.apply(params, x), targets).mean()

    steps = epochs * -(-len(train[0]) // BATCH)
    shape = optax.warmup_cosine_decay_schedule(0, 1, steps // 20, steps)
    optimizer = optax.adamw(lambda step: rate * shape(step), weight_decay=decay)
    init_key, key = jax.random.split(jax.random.key(seed))
    params = fit(
        loss, model.init(init_key), train, key=key, optimizer=optimizer, epochs=epochs, batch_size=BATCH
    ).params
    guesses = jax.lax.map(lambda x: model.apply(params, x).argmax(-1), held[0].reshape(-1, 200, 784))
    return jnp.mean(guesses.ravel() == held[1])


def score(folder: Path, results: Results, entry: Entry, split: str, options: Options, seed: int = 0) -> float:
    """One run's accuracy in percent."""
    settings = entry.epochs(split), options.rate, options.decay, seed

    def run() -> float:
        data = load(folder, split, not entry.convolutional)
        return round(100 * float(accuracy(entry.model, *settings, *data)), 2)

    return results.of([entry.family, entry.name, split, *settings], run)


def draw(scores: dict[Entry, list[float]], path: Path) -> None:
    picture, panel = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for family, marker in zip(dict.fromkeys(entry.family for entry in scores), "<>osvD^P*", strict=False):
        entries = [entry for entry in scores if entry.family == family]
        runs = np.array([scores[entry] for entry in entries])
        sizes = [count(entry.model) for entry in entries]
        panel.errorbar(sizes, runs.mean(1), runs.std(1, ddof=1), marker=marker, capsize=2, label=family)
    ticks = [5000, 10_000, 20_000, 50_000, 100_000, 200_000]
    panel.set(xscale="log", xlabel="parameters", ylabel="test accuracy, %")
    panel.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    panel.minorticks_off()
    panel.grid(alpha=0.3)
    panel.legend(loc="lower right")
    picture.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FOLDER, help="its folder")
    Results.add_option(parser, "fashion-mnist")
    parser.add_argument("--picture", type=Path, default=PICTURES / "fashion-mnist.png")
    arguments = parser.parse_args()

    print(f"{machine()}\n")
    print("| model | | parameters | rate | decay | validation | test |\n|---|---|--:|--:|--:|--:|--:|")
    scores = {}
    for entry in ENTRIES:
        run = functools.partial(score, arguments.data, arguments.results, entry)
        best = climb(functools.partial(run, "validation"), entry.start, noise=0.1)
        tests = scores[entry] = [run("test", best, seed) for seed in range(SEEDS)]
        model = f"{entry.family} | {entry.name} | {count(entry.model):,}"
        tuning = f"{best.rate:.2g} | {best.decay:.2g} | {run('validation', best):.2f}"
        print(
            f"| {model} | {tuning} | {statistics.mean(tests):.2f} ± {statistics.stdev(tests):.2f} |",
            flush=True,
        )
    draw(scores, arguments.picture)


if __name__ == "__main__":
    main()
