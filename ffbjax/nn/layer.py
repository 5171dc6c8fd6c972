"""What the layers share: their common options, their checks and their dtypes."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Real

from ffbjax import backends, checks
from ffbjax.backends import BackendName

Params = dict[str, Float[Array, "..."]]
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer(abc.ABC):
    """Sizes and options, and no arrays."""

    bias: bool = True  # Whether a learned bias is added to the outputs.
    dtype: DTypeLike | None = None  # What the input is cast to, and the result has. None keeps the input's.
    backend: BackendName | None = None  # None picks the fastest for the platform. A named one runs or raises.

    def __post_init__(self) -> None:
        checks.choice("bias", self.bias, (False, True))
        backends.check_name(self.backend)
        self._settle(bias=bool(self.bias), dtype=None if self.dtype is None else _floating(self.dtype).name)

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each parameter."""
        return {name: shape for name, shape in self._shapes.items() if self.bias or name != "bias"}

    @property
    def size(self) -> int:
        """How many parameters there are."""
        return sum(map(math.prod, self.shapes.values()))

    def init(self, key: PRNGKeyArray, *, dtype: DTypeLike = jnp.float32) -> Params:
        """Random parameters of this dtype, about as large as those of a dense layer. The bias is zero."""
        key, dtype = checks.key(key), _floating(dtype)
        checks.fits_in_memory(repr(self), 4 * self.size, "lower its sizes")
        params = self._weights(key) | ({"bias": jnp.zeros(self.shapes["bias"])} if self.bias else {})
        return {name: value.astype(dtype) for name, value in params.items()}

    def apply(self, params: Mapping[str, Any], x: Real[ArrayLike, "..."]) -> Float[Array, "..."]:
        """The outputs, for an x with any batch axes in front. Sums are taken in at least float32.

        Integers and booleans count as the parameters' dtype.
        """
        return _apply(self, checks.params(params, self.shapes), checks.batched("x", x, self._input_shape))

    def _settle(self, **fields: Any) -> None:
        vars(self).update(fields)

    @property
    @abc.abstractmethod
    def _input_shape(self) -> Shape: ...

    @property
    @abc.abstractmethod
    def _shapes(self) -> dict[str, Shape]:
        """Of the parameters, with "bias" among them."""

    @abc.abstractmethod
    def _weights(self, key: Array) -> Params:
        """The random parameters other than the bias, in float32."""

    @abc.abstractmethod
    def _outputs(self, params: Params, x: Array) -> Array:
        """Before the bias. All arrays are float32, or all float64."""


def _floating(dtype: Any) -> jnp.dtype:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise checks.WrongKindError(f"dtype must be a real floating type, such as bfloat16, not {dtype!r}")
    return jnp.dtype(dtype)


@jax.jit
def _apply(layer: Layer, params: Params, x: Array) -> Array:
    if any(map(jnp.iscomplexobj, (x, *params.values()))):
        raise TypeError("these layers need real numbers; pass real and imaginary parts as features")
    with jax.numpy_dtype_promotion("standard"):
        own = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.result_type(float, *params.values())
    dtype = jax.dtypes.canonicalize_dtype(layer.dtype or own)
    working = dtype if dtype.itemsize > 4 else jnp.float32
    params = {name: value.astype(working) for name, value in params.items()}
    y = layer._outputs(params, x.astype(dtype).astype(working))
    if layer.bias:
        y += jnp.expand_dims(params["bias"], range(y.ndim - params["bias"].ndim))
    return y.astype(dtype)
