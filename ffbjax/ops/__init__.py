"""The primitives that carry all the speed, with their rules for `vmap`, differentiation and sharding."""

from ffbjax.ops.bands import bands
from ffbjax.ops.stack import stack
from ffbjax.ops.transform import transform

__all__ = ["bands", "stack", "transform"]
