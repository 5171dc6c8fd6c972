"""`Local`: local fields as an image layer."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ffbjax import checkpoint, checks, local
from ffbjax.local.fields import TilingWarning
from ffbjax.nn.layer import Layer, Params, Shape

_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}  # of `jnp.pad`


@checkpoint.register("nn.Local")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Local(Layer):
    """A locally connected layer, in any number of dimensions, which may share its weights along any axes.

    Its outputs' shape, padding and defaults are those of Flax's `ConvLocal`, or with `shared=True` of `Conv`.
    Every per-axis option takes one entry for each axis but the channels, or a single value for all.

    >>> layer = Local(input_shape=(28, 28, 1), features=16, kernel_size=(3, 3), strides=2)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((32, 28, 28, 1))).shape
    (32, 14, 14, 16)
    >>> layer.shapes  # the kernel's: positions, features, taps and channels
    {'kernel': (14, 14, 16, 3, 3, 1), 'bias': (14, 14, 16)}

    Attributes:
        input_shape: That of one input, with the channels last.
        features: The channels of an output.
        kernel_size: The taps of a window along each axis.
        strides: The distance between neighbouring windows.
        padding: "SAME", "VALID", "CIRCULAR", "REFLECT", "CAUSAL" (for one axis) or a number of zeros; or,
            for each axis, a number or a `(before, after)` pair.
        kernel_dilation: The distance between neighbouring taps.
        shared: Whether the windows along an axis use the same weights and bias.
    """

    input_shape: Sequence[int]
    features: int
    kernel_size: int | Sequence[int]
    strides: int | Sequence[int] = 1
    padding: str | int | Sequence[int | Sequence[int]] = "SAME"
    kernel_dilation: int | Sequence[int] = 1
    shared: bool | Sequence[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.ndim(self.input_shape) != 1 or (rank := len(self.input_shape) - 1) < 1:
            raise ValueError(
                f"input_shape needs at least one axis and then the channels, not {self.input_shape}"
            )

        def each(name: str, count: int = rank) -> tuple[Any, ...]:
            return checks.per_axis(name, getattr(self, name), count)

        counts = {"input_shape": rank + 1, "kernel_size": rank, "strides": rank, "kernel_dilation": rank}
        self._settle(
            **{name: tuple(checks.integer(name, x) for x in each(name, n)) for name, n in counts.items()}
        )
        self._settle(features=checks.integer("features", self.features), shared=each("shared"))
        if isinstance(self.padding, str):
            checks.choice("padding", self.padding, ("SAME", "VALID", *_MODES, "CAUSAL"))
            if self.padding == "CAUSAL" and rank > 1:
                raise ValueError(f'padding="CAUSAL" is for one axis; give a pair for each of these {rank}')
        else:
            self._settle(padding=each("padding"))
            self._settle(padding=self._fields.padding[:-1])
        self._settle(shared=self._fields.shared[:-1])

    @property
    def output_shape(self) -> Shape:
        """That of one output."""
        return (*self._fields.positions[:-1], self.features)

    @functools.cached_property
    def _fields(self) -> local.Fields:
        """A window spans the channels. Cells that `_MODES` repeat count as input."""
        own: Any = self
        sizes, rank = np.array(own.input_shape), len(own.kernel_size)
        padding = [self.padding] * rank if isinstance(self.padding, str) else own.padding
        if self.padding in tuple(_MODES):
            sizes[:-1], padding = sizes[:-1] + self._reach, [0] * rank
        elif self.padding == "CAUSAL":
            padding = [(self._reach[0], 0)]
        with warnings.catch_warnings(action="ignore", category=TilingWarning):  # as a strided convolution may
            return local.Fields(
                sizes.tolist(),
                (*own.kernel_size, sizes[-1]),
                step=(*own.strides, 1),
                shared=(*own.shared, False),
                units=self.features,
                padding=(*padding, 0),
                dilation=(*own.kernel_dilation, 1),
            )

    @property
    def _reach(self) -> list[int]:
        """From a window's first tap to its last."""
        return np.multiply(np.subtract(self.kernel_size, 1), self.kernel_dilation).tolist()

    @property
    def _input_shape(self) -> Shape:
        return tuple(self.input_shape)

    @property
    def _shapes(self) -> dict[str, Shape]:
        sets = self._fields.weight_shape[: len(self.input_shape) - 1]
        return {"kernel": (*sets, self.features, *self._fields.field_shape), "bias": (*sets, self.features)}

    def _weights(self, key: Array) -> Params:
        drawn = local.make_wb(key, self._fields, init=jax.nn.initializers.lecun_normal(), dtype=jnp.float32)
        return {"kernel": drawn.reshape(self.shapes["kernel"])}

    def _outputs(self, params: Params, x: Array) -> Array:
        if self.padding in _MODES:
            sides = [(reach // 2, reach - reach // 2) for reach in self._reach]
            x = jnp.pad(
                x, [*[(0, 0)] * (x.ndim - len(self.input_shape)), *sides, (0, 0)], _MODES[self.padding]
            )
        kernel = jnp.expand_dims(params["kernel"], len(self.input_shape) - 1)
        return local.mul(x, kernel, self._fields, backend=self.backend)[..., 0, :]
