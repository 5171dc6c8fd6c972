"""A layer as a module of Flax or Equinox. Each library is imported only when its adapter is called."""

from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from ffbjax.net import FFBNet
from ffbjax.nn.layer import Layer


def to_nnx(layer: Layer | FFBNet, *, rngs: Any, param_dtype: DTypeLike = jnp.float32) -> Any:
    """A `flax.nnx.Module` with an `nnx.Param` for each of the layer's parameters, drawn from `rngs`."""
    from ffbjax.nn.for_nnx import FFBModule

    if not hasattr(rngs, "params"):
        raise TypeError(f"rngs must be a flax.nnx.Rngs, such as nnx.Rngs(0), not {type(rngs).__name__}")
    return FFBModule(_checked(layer), layer.init(rngs.params(), dtype=param_dtype))


def to_linen(layer: Layer | FFBNet, *, param_dtype: DTypeLike = jnp.float32, name: str | None = None) -> Any:
    """A `flax.linen.Module` whose "params" are the layer's."""
    from ffbjax.nn.for_linen import FFBModule

    return FFBModule(_checked(layer), param_dtype, name=name)


def to_equinox(layer: Layer | FFBNet, *, key: PRNGKeyArray, param_dtype: DTypeLike = jnp.float32) -> Any:
    """An `equinox.Module` that holds the layer's `params`. It takes one input, or any batch of them."""
    from ffbjax.nn.for_equinox import FFBModule

    return FFBModule(_checked(layer), layer.init(key, dtype=param_dtype))


def _checked(layer: Any) -> Any:
    if not isinstance(layer, Layer | FFBNet):
        raise TypeError(f"layer must be an FFBNet or a layer such as nn.FeedForward(dim=64), not {layer!r}")
    return layer
