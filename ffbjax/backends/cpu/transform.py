"""The call to the kernel for the transform."""

import math

import numpy as np
from jax import Array

from ffbjax.backends import ffi
from ffbjax.backends.base import Transform
from ffbjax.backends.cpu import factors

TARGETS = ["ffbjax_cpu_wht"]


def transform(x: Array, axis: int, spec: Transform) -> Array:
    (y,) = ffi.call(
        "ffbjax_cpu_wht",
        [x],
        [x.shape],
        batch_axes=axis,
        in_place=True,
        length=np.int64(spec.length),
        inner=np.int64(math.prod(x.shape[axis + 1 :])),
        order=np.int64(spec.order),
        factor=factors.packed(spec.factor, x.dtype),
        scale=np.float64(spec.scale),
    )
    return y
