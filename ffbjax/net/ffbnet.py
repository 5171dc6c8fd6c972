"""The fixed filter bank net, after Sean O'Connor."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Real

from ffbjax import backends, checkpoint, checks
from ffbjax.backends import BackendName
from ffbjax.hadamard.lengths import is_power_of_two
from ffbjax.net import inputs
from ffbjax.ops.net import net as whole_net

Params = dict[str, Float[Array, "..."]]


@checkpoint.register("FFBNet")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class FFBNet:
    """A net whose weighted sums are fixed, and whose activations are learned.

    With H the orthonormal Walsh-Hadamard transform::

        h = H @ (signs * tile(x)) + bias
        h = H @ (h * where(h < 0, slopes[layer, :, 0], slopes[layer, :, 1]))    for each layer
        y = h[:out_dim] + out_bias

    >>> net = FFBNet(in_dim=784, out_dim=10, depth=4)
    >>> params = net.init(jax.random.key(0))
    >>> net.apply(params, jnp.ones((32, 784))).shape, params["slopes"].shape
    ((32, 10), (4, 2048, 2))

    Attributes:
        in_dim: The size of an input. Inputs should be standardised.
        out_dim: The size of an output.
        depth: How many layers of activations there are.
        width: Units in a layer: a power of two that holds both the input and the output. Left at 0, it
            becomes the first that holds twice the larger, and at least 64.
        bias: Whether there are the two biases.
        group: Each run of this many units maps as ``W₊ @ max(h, 0) + W₋ @ min(h, 0)``. A power of two.
            Above 1, "slopes" is (depth, width, group, 2): to each unit, from each unit of its run.
        seed: Chooses the fixed signs.
        backend: None picks the fastest for the platform. A named one runs or raises.
    """

    in_dim: int
    out_dim: int
    depth: int
    width: int = 0
    bias: bool = True
    group: int = 1
    seed: int = 0
    backend: BackendName | None = None

    def __post_init__(self) -> None:
        for name, least in {"in_dim": 1, "out_dim": 1, "depth": 1, "group": 1, "seed": 0}.items():
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), least))
        needed = max(self.in_dim, self.out_dim)
        width = checks.integer("width", self.width or max(64, 1 << (2 * needed - 1).bit_length()))
        object.__setattr__(self, "width", width)
        if not is_power_of_two(width) or width < needed:
            raise ValueError(
                f"width={width} must be a power of two that holds in_dim={self.in_dim} and "
                f"out_dim={self.out_dim}, such as {1 << (max(needed, width) - 1).bit_length()}"
            )
        if not is_power_of_two(self.group) or self.group > width:
            raise ValueError(f"group={self.group} must be a power of two, and at most the width, {width}")
        if self.seed >= 2**64:
            raise ValueError(f"seed must be below 2**64, not {self.seed}")
        if not isinstance(self.bias, bool):
            raise TypeError(f"bias must be True or False, not {self.bias!r}")
        backends.check_name(self.backend)

    @staticmethod
    def classic(dim: int, depth: int, *, backend: BackendName | None = None) -> "FFBNet":
        """O'Connor's original net, from `dim` inputs to `dim` outputs. `dim` is a power of two.

        It has twice that width and no biases, and it scales each input to a mean square of 1.
        """
        if not is_power_of_two(checks.integer("dim", dim)):
            raise ValueError(f"dim={dim} must be a power of two; FFBNet(in_dim=, out_dim=, depth=) takes any")
        return _Classic(in_dim=dim, out_dim=dim, depth=depth, width=2 * dim, bias=False, backend=backend)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter, in the order of `to_flat`."""
        slopes = (self.depth, self.width, *([self.group] if self.group > 1 else []), 2)
        return {"slopes": slopes} | (
            {"bias": (self.width,), "out_bias": (self.out_dim,)} if self.bias else {}
        )

    @property
    def size(self) -> int:
        """How many parameters there are."""
        return sum(map(math.prod, self.shapes.values()))

    def init(self, key: PRNGKeyArray, *, dtype: DTypeLike = jnp.float32) -> Params:
        """Random parameters, with which every layer but the last keeps its input's length, at any depth.

        A unit's slopes are ±(1 - a, 1 + a) / sqrt(1 + a²) with a = 1 / sqrt(depth), so deeper nets start
        closer to linear. The last layer's are a tenth of that. Units of a group start unconnected.
        """
        sign_key, bias_key = jax.random.split(key)
        bend = 1 / math.sqrt(self.depth)
        sides = jnp.array([[[1 - bend, 1 + bend]]], jnp.float32) / math.hypot(1, bend)
        slopes = jax.random.rademacher(sign_key, (self.depth, self.width, 1), jnp.float32) * sides
        slopes = slopes.at[-1].multiply(0.1)
        if self.group > 1:
            own = jnp.tile(jnp.eye(self.group, dtype=jnp.float32), (self.width // self.group, 1))
            slopes = slopes[:, :, None] * own[None, :, :, None]
        params = {"slopes": slopes}
        if self.bias:
            params["bias"] = 0.5 * jax.random.normal(bias_key, (self.width,), jnp.float32)
            params["out_bias"] = jnp.zeros(self.out_dim)
        return {name: value.astype(dtype) for name, value in params.items()}

    def apply(self, params: Mapping[str, Any], x: Real[ArrayLike, "*batch in"]) -> Float[Array, "*batch out"]:
        """The outputs, in the wider dtype of the parameters and x. Sums are taken in at least float32.

        To run many sets of parameters, use `jax.vmap`: the whole population is one call to the kernel.
        """
        params = checks.params(params, self.shapes)
        x = checks.array("x", x, to_float=True)
        if x.shape[-1:] != (self.in_dim,):
            raise ValueError(f"x must have shape (..., {self.in_dim}), the net's in_dim, but has {x.shape}")
        return _forward(self, params, x)

    def from_flat(self, weights: Real[ArrayLike, " size"]) -> Params:
        """Parameters from one vector. For the classic net, the order is that of O'Connor's ``weights[]``."""
        weights = checks.array("weights", weights, to_float=True)
        if weights.shape != (self.size,):
            raise ValueError(f"weights must have shape ({self.size},) for this net, but has {weights.shape}")
        weights = weights if jnp.issubdtype(weights.dtype, jnp.inexact) else weights.astype(float)
        pieces = jax.lax.split(weights, [math.prod(shape) for shape in self.shapes.values()])
        return {
            name: piece.reshape(self.shapes[name]) for name, piece in zip(self.shapes, pieces, strict=True)
        }

    def to_flat(self, params: Mapping[str, Any]) -> Float[Array, " size"]:
        """The inverse of `from_flat`."""
        return jnp.concatenate([value.ravel() for value in checks.params(params, self.shapes).values()])

    def with_backend(self, backend: BackendName | None) -> Self:
        """The same net on another back end."""
        return dataclasses.replace(self, backend=backend)

    def _signed(self, x: Array) -> tuple[Array, np.ndarray]:
        """What the net repeats over its width, and the signs that it flips those copies by."""
        return x, inputs.hashed_signs(self.width, self.seed)

    @property
    def _scales(self) -> tuple[float, float]:
        """What multiplies the first unscaled transform, and each later one."""
        return (1 / math.sqrt(self.width),) * 2


@checkpoint.register("ClassicFFBNet")
@jax.tree_util.register_static
class _Classic(FFBNet):
    def __repr__(self) -> str:
        backend = f", backend={self.backend!r}" if self.backend else ""
        return f"FFBNet.classic({self.in_dim}, {self.depth}{backend})"

    def __post_init__(self) -> None:
        super().__post_init__()
        form = (self.out_dim, self.width, self.bias, self.group, self.seed)
        if form != (self.in_dim, 2 * self.in_dim, False, 1, 0):
            raise ValueError(
                "a classic net has only dim, depth and backend; use FFBNet(...) for other options"
            )

    def init(self, key: PRNGKeyArray, *, dtype: DTypeLike = jnp.float32) -> Params:
        """Slopes drawn uniformly from -1 to 1."""
        return {"slopes": jax.random.uniform(key, self.shapes["slopes"], jnp.float32, -1, 1).astype(dtype)}

    def _signed(self, x: Array) -> tuple[Array, np.ndarray]:
        return inputs.sphere(x), inputs.classic_signs(self.in_dim)

    @property
    def _scales(self) -> tuple[float, float]:
        return 1.0, 1.7 * self.width ** (-0.5 - 0.5 / self.depth)


@jax.jit
def _forward(net: FFBNet, params: dict[str, Array], x: Array) -> Array:
    if any(map(jnp.iscomplexobj, (x, *params.values()))):
        raise TypeError(
            "an FFB net's activation needs real numbers; pass real and imaginary parts as features"
        )
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(float, x, *params.values())
        working = jnp.promote_types(dtype, jnp.float32)
    params = {name: value.astype(working) for name, value in params.items()}
    x, signs = net._signed(x.astype(working))
    bias = params["bias"] if net.bias else jnp.zeros(net.width, working)
    # Adding -0 changes nothing, not even the sign of a zero, so XLA leaves it out.
    out_bias = params["out_bias"] if net.bias else jnp.full(net.out_dim, -0.0, working)
    slopes = params["slopes"].reshape(net.depth, net.width, net.group, 2)
    y = whole_net(x, bias, slopes, out_bias, signs=signs, scales=net._scales, backend=net.backend)
    return y.astype(dtype)
