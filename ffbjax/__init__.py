"""Layers that cost far less than a dense one, for JAX."""

from ffbjax import backends, boltzmann, checkpoint, local, nn, search, training
from ffbjax.checkpoint import load, save
from ffbjax.hadamard import (
    Codes,
    dequantize,
    hadamard_matrix,
    iwht,
    nearest,
    quantize,
    rotate,
    unrotate,
    wht,
    wht_step,
    zero_codes,
)
from ffbjax.net import FFBNet
from ffbjax.net.sine import task as sine_task
from ffbjax.run.status import Status
from ffbjax.training import fit

__version__ = "0.3.0"
__all__ = [
    "Codes",
    "FFBNet",
    "Status",
    "backends",
    "boltzmann",
    "checkpoint",
    "dequantize",
    "fit",
    "hadamard_matrix",
    "iwht",
    "load",
    "local",
    "nearest",
    "nn",
    "quantize",
    "rotate",
    "save",
    "search",
    "sine_task",
    "training",
    "unrotate",
    "wht",
    "wht_step",
    "zero_codes",
]
