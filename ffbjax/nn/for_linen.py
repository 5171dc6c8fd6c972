"""What `to_linen` returns."""

from typing import Any

from flax import linen
from jax import Array


class FFBModule(linen.Module):
    layer: Any
    param_dtype: Any

    @linen.compact
    def __call__(self, x: Array) -> Array:
        def draw(key: Array, name: str) -> Array:
            return self.layer.init(key, dtype=self.param_dtype)[name]

        return self.layer.apply({name: self.param(name, draw, name) for name in self.layer.shapes}, x)
