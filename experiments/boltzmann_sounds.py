"""Train Gaussian machines on spectrograms of speech, and score them beside simpler models.

They are Allison Smith's telephone prompts (CC BY-SA 3.0), from Debian's asterisk-core-sounds-en-wav.
One file in ten is for the test, and another was for choosing the settings.
"""

from pathlib import Path

import measure
import numpy as np
import optax
from clip_tasks import Task, linear_model, machine_model, masks, pieces, table, trained
from jax import Array
from scipy import signal
from scipy.io import wavfile

from ffbjax import local
from ffbjax.boltzmann import Machine, Params

FOLDER = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
BANDS, NOISE = 32, 10.0  # the noise is in dB


def clips(parts: range, frames: int) -> np.ndarray:
    """Power in dB, in 32 bands of 125 Hz and every 16 ms, from the files whose last digit is in `parts`."""
    found = []
    for number, path in enumerate(
        sorted(path for path in FOLDER.rglob("*.wav") if "silence" not in path.parts)
    ):
        if number % 10 in parts:
            power = signal.spectrogram(
                np.float32(wavfile.read(path)[1]), window="hann", nperseg=256, noverlap=128
            )[2]
            bands = 10 * np.log10(1 + power[1:].reshape(BANDS, 4, -1).sum(1))
            found += [pieces(bands[None], frames)] if bands.shape[-1] >= frames else []
    return np.concatenate(found)


def task(clean: np.ndarray) -> Task:
    return Task(clean, clean + np.float32(np.random.default_rng(clean.size).normal(0, NOISE, clean.shape)))


def posterior(machine: Machine, params: Params, mean: Array, noisy: Array) -> Array:
    variances = machine.variances(params)
    return mean + (noisy - mean) * variances / (variances + NOISE**2)


def windows(shape: tuple[int, ...], padding: tuple[int, int]) -> local.Fields:
    return local.Fields(shape, (BANDS, 5), shared=(False, True), units=BANDS, padding=(0, padding))


def main() -> None:
    print(measure.machine())
    data = clips(range(8), 20)
    machine = Machine(
        local.Fields((BANDS, 20), (BANDS, 3), 1, (False, True), 256, padding=(0, 2)), "gaussian"
    )
    settings = {
        "CD-1": {"epochs": 100},
        "persistent": {"epochs": 100, "persistent": True},
        "on masks": {"epochs": 30, "steps": 10, "clamp": masks((BANDS, 20))},
    }
    models = {
        name: machine_model(
            *trained(name, machine, data, optax.adam, 3e-3, sparsity=2, batch_size=32, **options),
            posterior,
            chains=8,
        )
        for name, options in settings.items()
    }
    models["linear filter"] = linear_model(task(np.concatenate([data] * 5)), windows, (0, None))
    table(models, data, [task(clips(range(9, 10), frames)) for frames in (20, 100)])


if __name__ == "__main__":
    main()
