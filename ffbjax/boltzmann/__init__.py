"""The Spiking Boltzmann Machine of Hinton and Brown. See docs/boltzmann.md."""

from ffbjax.boltzmann.machine import Machine
from ffbjax.boltzmann.stack import Stack
from ffbjax.boltzmann.units import Params

__all__ = ["Machine", "Params", "Stack"]
