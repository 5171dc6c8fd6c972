"""The Walsh-Hadamard transform, its matrices, and the random rotations and codes built on it."""

from ffbjax.hadamard.codes import Codes
from ffbjax.hadamard.quantization import dequantize, nearest, quantize, zero_codes
from ffbjax.hadamard.rotation import rotate, unrotate
from ffbjax.hadamard.transform import hadamard_matrix, iwht, wht, wht_step

__all__ = [
    "Codes",
    "dequantize",
    "hadamard_matrix",
    "iwht",
    "nearest",
    "quantize",
    "rotate",
    "unrotate",
    "wht",
    "wht_step",
    "zero_codes",
]
