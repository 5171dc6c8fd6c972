"""What `to_equinox` returns."""

from typing import Any

import equinox
from jax import Array


class FFBModule(equinox.Module):
    layer: Any = equinox.field(static=True)
    params: dict[str, Array]

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        """`equinox.nn.Sequential` passes every layer a key."""
        return self.layer.apply(self.params, x)
