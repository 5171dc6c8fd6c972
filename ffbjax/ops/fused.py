"""Layers as one primitive that a kernel can run whole, with its rules for `vmap` and differentiation.

Three primitives make that work. The first gives the outputs. Its JVP is the second, which is linear in the
tangents, and whose transpose is the third: so reverse mode keeps nothing but the operands, and reaches a
fused kernel. Higher derivatives are those of the layers' definition.

There are three operands: the inputs, (*nets, *batch, size), and two arrays of parameters, of which the last
has four axes after those of `nets`. Axes of `nets` with size 1 broadcast. Tangents follow in the same order,
and the outputs and their cotangent are laid out as the inputs are. A back end's kernels get them all as
float32 or all as float64, with one batch axis:

    name(*operands, outputs, scale) -> outputs
    name_backward(*operands, d_outputs, scale, to_inputs) -> each net's three cotangents

Unless ``to_inputs``, the first cotangent has no units.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from ffbjax.backends.base import Backend
from ffbjax.backends.choice import BACKENDS
from ffbjax.ops import primitive
from ffbjax.ops.sharing import for_each_net, for_kernel, nets_of


class Fused:
    """The primitives for ``definition(*operands, outputs, scale, backend)``, which is written in JAX."""

    def __init__(self, name: str, definition: Callable[..., Array]) -> None:
        self.name, self.definition = name, definition
        self.forward_p = primitive.define(f"ffbjax_{name}", _outputs_type, self._run_forward)
        self.tangent_p = primitive.define(f"ffbjax_{name}_tangent", _outputs_type, self._run_tangent)
        self.backward_p = primitive.define(
            f"ffbjax_{name}_backward", _cotangent_types, self._run_backward, multiple_results=True
        )
        ad.primitive_jvps[self.forward_p] = self._jvp
        ad.primitive_transposes[self.tangent_p] = self._transpose
        batching.primitive_batchers[self.forward_p] = functools.partial(batch_forward, self.forward_p)
        for prim, function in ((self.tangent_p, self._tangent), (self.backward_p, self._backward)):
            ad.primitive_jvps[prim] = functools.partial(_jvp_of, function)
            batching.primitive_batchers[prim] = functools.partial(primitive.batch_in_front, prim)

    def __call__(self, *operands: Array, outputs: int, scale: float, backend: str | None) -> Array:
        alike = primitive.varying_alike(*operands)
        return self.forward_p.bind(*alike, outputs=outputs, scale=scale, backend=backend)

    def _tangent(self, *operands: Array, **params: Any) -> Array:
        spread = for_each_net(*operands)
        return jax.jvp(functools.partial(self.definition, **params), spread[:3], spread[3:])[1]

    def _backward(self, *operands: Array, to_inputs: bool, **params: Any) -> list[Array]:
        *primals, d_outputs = for_each_net(*operands)
        d_inputs, *others = jax.vjp(functools.partial(self.definition, **params), *primals)[1](d_outputs)
        return [d_inputs if to_inputs else d_inputs[..., :0], *others]

    def _run_forward(self, backend: Backend, devices: int, *operands: Array, **params: Any) -> Array:
        if not (kernel := backend.kernel(self.name, *operands)):
            return self.definition(*operands, backend=backend.name, **params)
        nets = nets_of(*operands)
        y = kernel(*for_kernel(devices, *operands), **params)
        return y.reshape(*nets, *operands[0].shape[len(nets) : -1], y.shape[-1])

    def _run_tangent(self, backend: Backend, devices: int, *operands: Array, **params: Any) -> Array:
        return self._tangent(*operands, backend=backend.name, **params)

    def _run_backward(
        self, backend: Backend, devices: int, *operands: Array, outputs: int, **params: Any
    ) -> list[Array]:
        if not (kernel := backend.kernel(f"{self.name}_backward", *operands)):
            return self._backward(*operands, outputs=outputs, backend=backend.name, **params)
        nets = nets_of(*operands)
        d_inputs, *shared = kernel(*for_kernel(devices, *operands), **params)
        d_inputs = d_inputs.reshape(*nets, *operands[0].shape[len(nets) : -1], d_inputs.shape[-1])
        return [d_inputs, *(cotangent.sum(len(nets)) for cotangent in shared)]

    def _jvp(self, primals: Any, tangents: Any, *, backend: str | None, **params: Any) -> tuple[Array, Array]:
        if backend and self.name not in BACKENDS[backend].kernels:  # no kernel: storing beats recomputing
            return _jvp_of(self.definition, primals, tangents, backend=backend, **params)
        y = self.forward_p.bind(*primals, backend=backend, **params)
        tangents = map(ad.instantiate_zeros, tangents)
        return y, self.tangent_p.bind(*primals, *tangents, backend=backend, **params)

    def _transpose(self, d_outputs: Any, *operands: Any, **params: Any) -> list[Array | None]:
        primals, tangents = operands[:3], operands[3:]
        if isinstance(d_outputs, ad.Zero):
            return [None] * len(operands)
        to_inputs = ad.is_undefined_primal(tangents[0])
        wanted = zip(
            self.backward_p.bind(*primals, d_outputs, to_inputs=to_inputs, **params), tangents, strict=True
        )
        return [None] * 3 + [
            primitive.sum_to(ct, t.aval) if ad.is_undefined_primal(t) else None for ct, t in wanted
        ]


def per_net(operands: Sequence[ShapedArray], like: ShapedArray, last: int) -> ShapedArray:
    """`like` for the whole population, with `last` as its last size. Explicit shardings carry over."""
    nets = nets_of(*operands)
    sharding = primitive.joint_sharding(operands, len(nets), *tuple(like.sharding.spec)[len(nets) : -1], None)
    return like.update(shape=(*nets, *like.shape[len(nets) : -1], last), sharding=sharding, weak_type=False)


def batch_forward(prim: Primitive, operands: Any, mapped: Any, **params: Any) -> tuple[Any, Any]:
    """A mapped axis is one more axis of nets, or of the batch when only the inputs have it."""
    if any(axis is not None for axis in mapped[1:]):
        return primitive.batch_in_front(prim, operands, mapped, **params)
    rank = operands[2].ndim - 4
    return prim.bind(jnp.moveaxis(operands[0], mapped[0], rank), *operands[1:], **params), rank


def _outputs_type(*operands: ShapedArray, outputs: int, **params: Any) -> ShapedArray:
    return per_net(operands, operands[0], outputs)


def _cotangent_types(*operands: ShapedArray, to_inputs: bool, **params: Any) -> list[ShapedArray]:
    sizes = [operands[0].shape[-1] if to_inputs else 0, operands[1].shape[-1], operands[2].shape[-1]]
    return [per_net(operands, like, last) for like, last in zip(operands[:3], sizes, strict=True)]


def _jvp_of(function: Callable[..., Any], primals: Any, tangents: Any, **params: Any) -> Any:
    return jax.jvp(
        functools.partial(function, **params), list(primals), [*map(ad.instantiate_zeros, tangents)]
    )
