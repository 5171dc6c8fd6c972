"""Layers for your own models, and adapters that make a Flax or Equinox module of any of them."""

from ffbjax.nn.adapters import to_equinox, to_linen, to_nnx
from ffbjax.nn.banded import FeedForward, Linear
from ffbjax.nn.image import Local

__all__ = ["FeedForward", "Linear", "Local", "to_equinox", "to_linen", "to_nnx"]
