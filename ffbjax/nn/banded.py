"""`FeedForward` and `Linear`: Walsh-Hadamard transforms between learned banded matrices.

Weights are stored as small as a dense layer's, and one fixed factor makes up for that. So an optimiser's
step, weight decay and rounding to 16 bits change them by the same share as they change a dense layer's.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ffbjax import checkpoint, checks, ops
from ffbjax.hadamard.lengths import is_power_of_two
from ffbjax.nn.layer import Layer, Params, Shape

NARROWEST = 16  # the kernel's widest vector
MOST_TAPS = 8


@checkpoint.register("nn.FeedForward")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class FeedForward(Layer):
    """A Transformer's feed-forward block, to stand after a norm and inside a skip, where an MLP would.

    It is a few gated stages, each of which also sees what the earlier ones gave. With H for the transform,
    and A, B and C for learned banded matrices, which have `taps` diagonals, and C twice as many::

        z = x + y
        y += C @ H @ ((H @ A @ z) * (H @ B @ z)) / rms(z)

    >>> block = FeedForward(dim=768)
    >>> block.apply(block.init(jax.random.key(0)), jnp.ones((2, 5, 768))).shape, block.size
    ((2, 5, 768), 131840)

    Attributes:
        dim: The size of an input, and of an output.
        width: Units in a stage: a power of two that holds the input, and at least 16. Left at 0, it becomes
            the first that holds twice the input.
        depth: How many stages there are.
        taps: From 1 to 8. There are ``4 * taps * width * depth`` weights.
    """

    dim: int
    width: int = 0
    depth: int = 4
    taps: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        dim = checks.integer("dim", self.dim)
        self._settle(
            dim=dim,
            width=_width(self.width, dim, 2 * dim),
            depth=checks.integer("depth", self.depth),
            taps=checks.integer("taps", self.taps, most=MOST_TAPS),
        )

    @property
    def _input_shape(self) -> Shape:
        return (self.dim,)

    @property
    def _shapes(self) -> dict[str, Shape]:
        depth, taps, width = self.depth, self.taps, self.width
        return {"up": (depth, 2, taps, width), "down": (depth, 2 * taps, width), "bias": (self.dim,)}

    def _weights(self, key: Array) -> Params:
        up, down = jax.random.split(key)
        return {
            "up": jax.random.normal(up, self.shapes["up"], jnp.float32) / _gain(self.dim),
            "down": 0.1 * jax.random.normal(down, self.shapes["down"], jnp.float32) / _gain(self.dim),
        }

    def _outputs(self, params: Params, x: Array) -> Array:
        up = _gain(self.dim) / math.sqrt(self.taps * self.width)
        down = _gain(self.dim) / math.sqrt(2 * self.taps * self.width * self.depth * self.width / self.dim)
        options = {"outputs": self.dim, "scale": up * up * down, "backend": self.backend}
        return ops.bands(x, params["down"], params["up"], **options)  # type: ignore[arg-type]


@checkpoint.register("nn.Linear")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Linear(Layer):
    """A linear map between any sizes, ``C @ H @ A @ x``: the transform, between learned banded matrices.

    It starts as random signs around the transform, so its outputs are as large as its inputs.

    >>> layer = Linear(in_dim=784, out_dim=300)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((32, 784))).shape, layer.size
    ((32, 300), 8492)

    Attributes:
        in_dim: The size of an input.
        out_dim: The size of an output.
        width: The transform's length: a power of two that holds both sizes, and at least 16. Left at 0, it
            becomes the first that does.
        taps: Diagonals in each matrix, from 1 to 8. There are ``2 * taps * width`` weights.
    """

    in_dim: int
    out_dim: int
    width: int = 0
    taps: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = {name: checks.integer(name, getattr(self, name)) for name in ("in_dim", "out_dim")}
        width = _width(self.width, max(sizes.values()), max(sizes.values()))
        self._settle(**sizes, width=width, taps=checks.integer("taps", self.taps, most=MOST_TAPS))

    @property
    def _input_shape(self) -> Shape:
        return (self.in_dim,)

    @property
    def _shapes(self) -> dict[str, Shape]:
        return {"up": (self.taps, self.width), "down": (self.taps, self.width), "bias": (self.out_dim,)}

    def _weights(self, key: Array) -> Params:
        def diagonal(key: Array, size: int) -> Array:
            """Each of `size` features counts alike, though some are repeated once more than others."""
            features = np.arange(self.width) % size
            shares = self.width / size / np.bincount(features)[features]
            sizes = np.float32(np.sqrt(self.taps * shares) / _gain(self.in_dim))
            first = jax.random.rademacher(key, (self.width,), jnp.float32) * sizes
            return jnp.pad(first[None], ((0, self.taps - 1), (0, 0)))

        up, down = jax.random.split(key)
        return {"up": diagonal(up, self.in_dim), "down": diagonal(down, self.out_dim)}

    def _outputs(self, params: Params, x: Array) -> Array:
        scale = _gain(self.in_dim) ** 2 / self.taps * math.sqrt(self.out_dim) / self.width
        down, up = params["down"][None], params["up"][None, None]
        return ops.bands(x, down, up, outputs=self.out_dim, scale=scale, backend=self.backend)


def _gain(fan_in: int) -> float:
    """One over the root mean square of the stored weights. Saved parameters depend on it."""
    return 0.75 * math.sqrt(fan_in)


def _width(given: int, needed: int, wanted: int) -> int:
    def holding(size: int) -> int:
        return max(NARROWEST, 1 << (size - 1).bit_length())

    width = checks.integer("width", given, 0) or holding(wanted)
    if not is_power_of_two(width) or width < holding(needed):
        raise ValueError(
            f"width={width} must be a power of two that holds {needed} features, and at least {NARROWEST}; "
            f"try {holding(max(needed, width))}"
        )
    return checks.integer("width", width, most=2**30)
