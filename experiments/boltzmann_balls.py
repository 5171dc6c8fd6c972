"""Train Spiking Boltzmann Machines on bouncing balls, and score them beside simpler models.

The settings were chosen on other clips than those scored here.
"""

import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import measure
import numpy as np
import optax
from bouncing_balls import clips
from clip_tasks import KEY, Task, linear_model, machine_model, masks, pieces, table, trained
from jax import Array

from ffbjax import local
from ffbjax.boltzmann import Machine, Params

FLIPS = 0.1
EFFORT = {"burn_in": 10, "steps": 10, "chains": 4}
PATCHES = Machine(local.Fields((30, 30, 6), (10, 10, 3), (2, 2, 1), True, 96, padding=(4, 4, 0)))
FRAMES = Machine(local.Fields((30, 30, 20), (30, 30, 5), 1, (False, False, True), 200, padding=(0, 0, 4)))


def task(clean: np.ndarray) -> Task:
    return Task(clean, clean ^ (np.random.default_rng(clean.size).random(clean.shape) < FLIPS))


def posterior(machine: Machine, params: Params, prior: Array, noisy: Array) -> Array:
    """Each pixel's log odds are the machine's plus those of its noisy copy."""
    evidence = jnp.where(noisy, 1, -1) * jnp.log((1 - FLIPS) / FLIPS)
    return jax.nn.sigmoid(jax.scipy.special.logit(prior) + evidence)


def windows(shape: tuple[int, ...], padding: tuple[int, int]) -> local.Fields:
    return local.Fields(shape, (7, 7, 5), shared=True, padding=(3, 3, padding))


def draw(name: str, strips: dict[str, np.ndarray], **style: object) -> None:
    """One labelled strip for each array of shape `(rows, side, side, columns)`."""
    heights = [len(strip) for strip in strips.values()]
    columns = max(strip.shape[-1] for strip in strips.values())
    size = 0.36 * columns, 0.36 * sum(heights) + 0.3 * len(strips)
    figure, axes = plt.subplots(
        len(strips), figsize=size, height_ratios=heights, layout="constrained", squeeze=False
    )
    for ax, (title, strip) in zip(axes.flat, strips.items(), strict=True):
        framed = np.pad(np.float32(strip), [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=np.nan)
        ax.imshow(
            framed.transpose(0, 1, 3, 2).reshape(framed.shape[1] * len(strip), -1),
            interpolation="nearest",
            **style,
        )
        ax.set_title(title, loc="left", fontsize=9, pad=2)
        ax.axis("off")
    figure.savefig(measure.PICTURES / name, dpi=100)


def draw_filters(params: Params) -> None:
    w = np.asarray(params["weights"])[0, 0, 0, :24]
    spaced = np.pad(w / abs(w).max((1, 2, 3), keepdims=True), [(0, 0)] * 3 + [(0, 1)], constant_values=np.nan)
    strips = {"the first 24 units, 3 frames each": np.concatenate(np.split(spaced, 6), axis=-1)[..., :-1]}
    draw("boltzmann-filters.png", strips, cmap=plt.get_cmap("RdBu_r", 15), vmin=-1, vmax=1)


def draw_clips(machine: Machine, params: Params, test: Task) -> None:
    clip = test.clean[:1, ..., :16]
    noisy = Task(clip, test.noisy[:1, ..., :16])
    strips = {
        "a held-out clip": clip,
        "its first 8 frames, extended by 8": machine.extend(KEY, params, clip[..., :8], 8, **EFFORT),
        "with 10% of its pixels flipped": noisy.noisy,
        "denoised": machine_model(machine, params, posterior)(noisy)[0],
    }
    draw("boltzmann-clips.png", strips, cmap="gray", vmin=0, vmax=1)


def main() -> None:
    print(measure.machine())
    data, tests = clips(0, 4096, 20), [task(clips(2, 64, 20)), task(clips(3, 32, 100))]
    short, momentum = pieces(data, 6), functools.partial(optax.sgd, momentum=0.9)
    usual = {"rate": 3e-3, "sparsity": 4, "epochs": 1, "batch_size": 4}
    settings = {
        "patches, on masks": (
            PATCHES,
            short,
            optax.adam,
            usual | {"steps": 10, "clamp": masks((30, 30, 6))},
        ),
        "patches, CD-1": (PATCHES, short, optax.adam, usual),
        "patches, CD-1, centred": (PATCHES, short, optax.adam, usual | {"centred": True}),
        "patches, persistent": (PATCHES, short, optax.adam, usual | {"persistent": True}),
        "whole frames, CD-1": (
            FRAMES,
            data,
            momentum,
            {"rate": 2e-3, "sparsity": 2, "epochs": 4, "batch_size": 8},
        ),
    }
    machines = {name: trained(name, *given, **options) for name, (*given, options) in settings.items()}
    draw_filters(machines["patches, on masks"][1])
    draw_clips(*machines["patches, on masks"], tests[0])
    models = {name: machine_model(*machine, posterior, **EFFORT) for name, machine in machines.items()}
    table(models | {"linear filter": linear_model(task(data[:100]), windows, (0, 1))}, data, tests)


if __name__ == "__main__":
    main()
