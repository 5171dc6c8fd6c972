"""A whole net as one primitive: the tiling, the first transform, the stack and the output bias.

It exists so that a kernel can do all four in one pass. Its derivatives are those of the four in turn.
The operands are the stack's (see `fused`), with inputs of any size, and then ``out_bias``, (*nets, outputs).
A back end's kernel gets them as the stack's does, and ``gains``, the signs times the first scale:

    net(inputs, bias, slopes, out_bias, gains, *, scale) -> outputs
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad, batching
from numpy.typing import NDArray

from ffbjax.backends.base import Backend, Transform
from ffbjax.ops import primitive
from ffbjax.ops.bands import tile
from ffbjax.ops.fused import batch_forward, per_net
from ffbjax.ops.sharing import for_kernel, nets_of
from ffbjax.ops.stack import STACK
from ffbjax.ops.transform import transform


@dataclasses.dataclass(frozen=True)
class _Entry:
    """The signs and the scale of the first transform, in a form that can be hashed."""

    packed: bytes = dataclasses.field(repr=False)
    scale: float

    @property
    def signs(self) -> NDArray[np.int8]:
        return np.frombuffer(self.packed, np.int8)


def net(
    inputs: Array,
    bias: Array,
    slopes: Array,
    out_bias: Array,
    *,
    signs: NDArray[np.int8],
    scales: tuple[float, float],
    backend: str | None = None,
) -> Array:
    """``stack(scales[0] * H @ (signs * tile(inputs)), bias, slopes, scale=scales[1]) + out_bias``."""
    alike = primitive.varying_alike(inputs, bias, slopes, out_bias)
    return net_p.bind(*alike, entry=_Entry(signs.tobytes(), scales[0]), scale=scales[1], backend=backend)


def _in_turn(*operands: Array, entry: _Entry, scale: float, backend: str | None) -> Array:
    inputs, bias, slopes, out_bias = operands
    width = bias.shape[-1]
    signs = jnp.asarray(entry.signs, inputs.dtype).reshape(*[1] * (inputs.ndim - 1), width)
    first = transform(tile(inputs, width) * signs, Transform(width, entry.scale), backend=backend)
    y = STACK.forward_p.bind(first, bias, slopes, outputs=out_bias.shape[-1], scale=scale, backend=backend)
    return y + jnp.expand_dims(out_bias, range(out_bias.ndim - 1, y.ndim - 1))


def _implement(backend: Backend, devices: int, *operands: Array, entry: _Entry, scale: float) -> Array:
    inputs, bias, slopes, out_bias = operands
    nets = nets_of(*operands)
    kernel = backend.kernel("net", *operands)
    # The first transform has no parameters, so nets that share their inputs share that too.
    if not kernel or inputs.shape[: len(nets)] != nets:
        return _in_turn(*operands, entry=entry, scale=scale, backend=backend.name)
    gains = jnp.asarray(entry.scale * entry.signs.reshape(*[1] * bias.ndim, -1), inputs.dtype)
    y = kernel(*for_kernel(devices, inputs, bias, slopes), out_bias[..., None, :], gains, scale=scale)
    return y.reshape(*inputs.shape[:-1], out_bias.shape[-1])


def _outputs_type(*operands: ShapedArray, **params: Any) -> ShapedArray:
    return per_net(operands, operands[0], operands[3].shape[-1])


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    """Operands without a tangent are held constant, so that nothing is computed for them."""
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def outputs(*values: Array) -> Array:
        operands = dict(enumerate(primals)) | dict(zip(moving, values, strict=True))
        return _in_turn(*operands.values(), **params)

    return jax.jvp(outputs, [primals[index] for index in moving], [tangents[index] for index in moving])


net_p = primitive.define(
    "ffbjax_net", _outputs_type, _implement, length=lambda inputs, bias, *rest, **params: bias.shape[-1]
)
ad.primitive_jvps[net_p] = _jvp
batching.primitive_batchers[net_p] = functools.partial(batch_forward, net_p)
