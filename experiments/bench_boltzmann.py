"""A whole CD step beside its products, and training beside scikit-learn's `BernoulliRBM`."""

import argparse
import functools
import math
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from fashion_mnist import FOLDER, read
from measure import machine, side_by_side
from sklearn.neural_network import BernoulliRBM

from ffbjax import local
from ffbjax.boltzmann import Machine, Params

KEY = jax.random.key(0)
FRAMES = local.Fields((30, 30, 20), (30, 30, 5), shared=(False, False, True), units=200)
PATCHES = local.Fields((30, 30, 6), (10, 10, 3), (2, 2, 1), True, 96, padding=(4, 4, 0))
WINDOW = Machine(local.Fields(784, 784, units=256))
STEPS = {  # the machine, and its batch
    "whole frames": (Machine(FRAMES), 16),
    "whole frames, Gaussian": (Machine(FRAMES, "gaussian"), 16),
    "patches": (Machine(PATCHES), 16),
    "one window": (WINDOW, 128),
}


def steps() -> None:
    """CD-1 is two `mul`s, a `mult` and two `outp`s. A learned variance takes two more `mult`s."""
    print(
        "| machine | batch | its products, ms | `cd_gradient` ÷ those | a step of `fit` | as dense products |"
    )
    for name, (own, batch) in STEPS.items():
        fields, count = own.fields, 200
        data = jax.random.bernoulli(KEY, 0.2, (count * batch, *fields.input_shape))
        v, params = data[:batch].astype(float), own.init(KEY, data=data)
        h, w = own.hidden_probs(params, v), params["weights"]
        windows = local.patches(v, fields).reshape(h.size // fields.units, -1)
        rows, matrix = h.reshape(len(windows), -1), w.reshape(fields.units, -1)
        pairs = {local.mul: (v, w), local.mult: (h, w), local.outp: (v, h)}
        calls = [functools.partial(jax.jit(f, static_argnums=2), *pair, fields) for f, pair in pairs.items()]
        dense = [(windows, matrix.T), (rows, matrix), (rows.T, windows)]
        calls += [functools.partial(jax.jit(jnp.matmul), *pair) for pair in dense]
        calls += [
            functools.partial(jax.jit(own.cd_gradient), KEY, params, v),
            functools.partial(own.fit, KEY, params, data, epochs=1, batch_size=batch),
        ]
        *products, gradient, epoch = side_by_side(dict(enumerate(calls)), rounds=5).values()
        floor, plain = np.reshape(products, (2, 3)) @ [2, 1 if own.visible == "binary" else 3, 2]
        ratios = " | ".join(f"{each / floor:.2f}" for each in (gradient, epoch / count, plain))
        print(f"| {name} | {batch} | {1e3 * floor:.2f} | {ratios} |", flush=True)


def theirs(data: np.ndarray, epochs: int, rate: float, batch: int) -> Params:
    fitted = BernoulliRBM(256, learning_rate=rate, batch_size=batch, n_iter=epochs, random_state=0).fit(data)
    arrays = fitted.components_, fitted.intercept_visible_, fitted.intercept_hidden_
    return {
        name: array.reshape(shape) for (name, shape), array in zip(WINDOW.shapes.items(), arrays, strict=True)
    }


def ours(data: np.ndarray, epochs: int, rate: float, batch: int) -> Params:
    optimizer = optax.sgd(optax.cosine_decay_schedule(rate, epochs * math.ceil(len(data) / batch)))
    options = {
        "optimizer": optimizer,
        "epochs": epochs,
        "batch_size": batch,
        "persistent": True,
        "centred": True,
    }
    return WINDOW.fit(KEY, WINDOW.init(KEY, data=data[:5000]), data, **options)


def runs(
    train: Callable[..., Params], settings: list[tuple], data: np.ndarray, tests: np.ndarray
) -> Iterator[tuple]:
    """Each run starts with nothing compiled."""
    for setting in settings:
        jax.clear_caches()
        start = time.perf_counter()
        params = jax.block_until_ready(train(data, *setting))
        seconds = time.perf_counter() - start
        log_z, error = WINDOW.log_partition(KEY, params, steps=10_000)
        score = -WINDOW.free_energy(params, tests).mean() - log_z
        yield train.__name__, *setting, f"{seconds:.1f}", f"{score:.1f} ± {error:.1f}"


def training() -> None:
    """256 hidden units on Fashion-MNIST, with each pixel on if it is over half bright."""
    data, tests = (
        np.float32(read(FOLDER, part)[0].reshape(-1, 784) > math.sqrt(127)) for part in ("train", "t10k")
    )
    print("| who | epochs | rate | batch | seconds | log-likelihood of a test image |")
    own = [(epochs, 0.3, 100) for epochs in (1, 3, 10)]
    peer = [(epochs, rate, 100) for epochs in (3, 10) for rate in (0.01, 0.03, 0.1)]
    for train, settings in ((ours, own), (theirs, [*peer, (10, 0.02, 30), (10, 0.1, 300), (30, 0.015, 100)])):
        for cells in runs(train, settings, data, tests):
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    print(machine())
    for name in parser.parse_args().parts:
        parts[name]()
