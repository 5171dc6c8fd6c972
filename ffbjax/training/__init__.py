"""`fit`: an optax optimiser on shuffled minibatches. See docs/training.md."""

from ffbjax.training.entry import fit
from ffbjax.training.result import Result

__all__ = ["Result", "fit"]
