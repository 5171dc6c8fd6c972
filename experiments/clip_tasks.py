"""What the Boltzmann machine's studies share: three ways to spoil a clip, the baselines, and the table."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ffbjax import local
from ffbjax.boltzmann import Machine, Params

KEY = jax.random.key(0)


class Task(NamedTuple):
    """Clean clips, and a noisy copy. `gapped` lacks every tenth frame and the last."""

    clean: np.ndarray
    noisy: np.ndarray

    @property
    def known(self) -> np.ndarray:
        frames = np.arange(self.clean.shape[-1])
        return (frames % 10 != 4) & (frames != frames[-1])

    @property
    def gapped(self) -> np.ndarray:
        return self.clean * self.known

    @property
    def gaps(self) -> np.ndarray:
        return np.flatnonzero(~self.known)[:-1]

    def scores(self, denoised: Array, filled: Array) -> list[float]:
        """Squared error a frame: after denoising, in the gaps, and in the last frame."""
        errors = (np.square(np.float32(made) - self.clean) for made in (denoised, filled))
        noise, fill = (error.reshape(-1, len(self.known)).sum(0) / len(error) for error in errors)
        return [noise.mean(), fill[self.gaps].mean(), fill[-1]]


Model = Callable[[Task], tuple[Array, Array]]  # returns the denoised and the filled clips
Posterior = Callable[
    [Machine, Params, Array, Array], Array
]  # a pixel's mean, from the machine's and the noisy one


def pieces(data: np.ndarray, frames: int) -> np.ndarray:
    """Each clip cut into shorter ones."""
    return np.concatenate(
        [data[..., at : at + frames] for at in range(0, data.shape[-1] - frames + 1, frames)]
    )


def masks(shape: tuple[int, ...]) -> Callable[[Array], Array]:
    """Hide the last frame, or as often any but the first two; and up to 4% of the other pixels."""

    def known(key: Array) -> Array:
        frame, share, pixels = jax.random.split(key, 3)
        count = shape[-1]
        hidden = jnp.minimum(jax.random.randint(frame, (), 2, 2 * count - 2), count - 1)
        kept = jax.random.uniform(pixels, (np.prod(shape),)).reshape(shape) > 0.04 * jax.random.uniform(share)
        return (jnp.arange(count) != hidden) & kept

    return known


def trained(
    name: str, machine: Machine, data: np.ndarray, optimizer: Callable[..., Any], rate: float, **options: Any
) -> tuple[Machine, Params]:
    """With a rate that falls to zero, from a start at which few hidden units are on."""
    start, params = time.perf_counter(), machine.init(KEY, data=data)
    params["hidden_bias"] -= options.pop("sparsity")
    schedule = optax.cosine_decay_schedule(rate, options["epochs"] * len(data) // options["batch_size"])
    params = jax.block_until_ready(machine.fit(KEY, params, data, optimizer=optimizer(schedule), **options))
    print(f"{name}: trained in {time.perf_counter() - start:.0f} s", flush=True)
    return machine, params


def machine_model(machine: Machine, params: Params, posterior: Posterior, **effort: int) -> Model:
    """It denoises by five rounds of mean-field inference, and passes `effort` to `fill`."""

    def model(task: Task) -> tuple[Array, Array]:
        sized, v = machine.resized(task.clean.shape[1:]), task.noisy
        for _ in range(5):
            v = posterior(
                sized, params, sized.visible_probs(params, sized.hidden_probs(params, v)), task.noisy
            )
        return v, sized.fill(KEY, params, task.gapped, clamp=task.known, **effort)

    return model


def linear_model(
    task: Task, fields: Callable[[tuple[int, ...], tuple[int, int]], local.Fields], clip: Any
) -> Model:
    """Three filters of 5 frames, each fitted by least squares to the very corruption that it is scored on.

    `fields(shape, padding in time)` gives their windows, each of which makes as many pixels as it has units.
    """

    def fitted(inputs: np.ndarray, frames: np.ndarray, padding: tuple[int, int]) -> Callable[..., Array]:
        own, picks = fields(inputs.shape[1:], padding), np.resize(frames, len(inputs))
        time_axis = len(own.input_shape) - 1
        windows = [
            np.asarray(local.patches(x, own)).take(t, time_axis) for x, t in zip(inputs, picks, strict=True)
        ]
        rows = np.reshape(windows, (-1, np.prod(own.field_shape))).astype(float)
        rows = np.pad(rows, [(0, 0), (0, 1)], constant_values=1)
        targets = task.clean[np.arange(len(inputs)), ..., picks].reshape(len(rows), own.units)
        *weights, bias = np.linalg.lstsq(rows.T @ rows, rows.T @ targets)[0]
        w = np.transpose(weights).reshape(own.weight_shape)
        return lambda x: (
            (local.mul(x, w, own.resized(x.shape[1:])) + bias).swapaxes(-1, -2).reshape(x.shape).clip(*clip)
        )

    smooth = fitted(task.noisy, np.arange(len(task.known)), (2, 2))
    bridge, predict = fitted(task.gapped, task.gaps, (2, 2)), fitted(task.gapped, np.array([-1]), (4, 0))
    return lambda test: (
        smooth(test.noisy),
        bridge(test.gapped).at[..., -1].set(predict(test.gapped)[..., -1]),
    )


def table(models: dict[str, Model], data: np.ndarray, tests: list[Task]) -> None:
    mean = data.mean((0, -1))[..., None]
    baselines: dict[str, Model] = {
        "the mean frame": lambda task: (np.broadcast_to(mean, task.clean.shape),) * 2,
        "the noisy frame; the frame before": lambda task: (task.noisy, np.roll(task.gapped, 1, -1)),
    }
    print("| model | denoise, 20 | gap, 20 | last, 20 | denoise, 100 | gap, 100 | last, 100 |")
    for name, model in (models | baselines).items():
        scores = [f"{score:.1f}" for task in tests for score in task.scores(*model(task))]
        print("|", " | ".join([name, *scores]), "|", flush=True)
