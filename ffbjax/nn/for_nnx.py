"""What `to_nnx` returns."""

from typing import Any

from flax import nnx
from jax import Array


class FFBModule(nnx.Module):
    def __init__(self, layer: Any, params: dict[str, Array]) -> None:
        self.layer = nnx.static(layer)
        for name, value in params.items():
            setattr(self, name, nnx.Param(value))

    def __call__(self, x: Array) -> Array:
        return self.layer.apply({name: getattr(self, name)[...] for name in self.layer.shapes}, x)
