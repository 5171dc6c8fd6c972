"""`fit`, `minimize` and `Machine.fit` behind one interface, each on a tiny problem."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ffbjax
from ffbjax import boltzmann, local, search

KEY = jax.random.key(0)
DATA = np.random.default_rng(0).random((7, 3)).astype(np.float32)
MACHINE = boltzmann.Machine(local.Fields(3, 2, units=2))


def distance(w, key, x, spoil):
    return jnp.abs(w - x.max(0) - jax.random.uniform(key) / 8).max() * spoil


def as_a_machine_gives(result, throw=True, **_):
    return result.params if throw else result


def by_fit(rounds, *, spoil=1.0, key=KEY, **options):
    def loss(w, key, x):
        return distance(w, key, x, spoil)

    result = ffbjax.fit(loss, jnp.zeros(3), DATA, key=key, epochs=rounds, batch_size=3, noisy=True, **options)
    return as_a_machine_gives(result, **options)


def by_minimize(rounds, *, spoil=1.0, key=KEY, **options):
    options |= {"strategy": search.HillClimb(population=4, mutations=1, precision=3), "args": (DATA, spoil)}
    result = search.minimize(distance, jnp.zeros(3), key=key, generations=rounds, noisy=True, **options)
    return as_a_machine_gives(result, **options)


def by_machine(rounds, *, spoil=1.0, key=KEY, **options):
    start = {name: jnp.zeros(shape) for name, shape in MACHINE.shapes.items()}
    options |= {"optimizer": optax.sgd(0.1 * spoil, momentum=0.5), "batch_size": 7, "persistent": True}
    return MACHINE.fit(key, start, DATA, epochs=rounds, **options)


def rounds_of(result):
    """Epochs or generations."""
    return int(result.epochs if hasattr(result, "epochs") else result.generations)


TRAINERS = {"fit": by_fit, "minimize": by_minimize, "machine": by_machine}
