"""`Fields`: the geometry of a layer of local fields, checked once and then static."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ffbjax import checkpoint, checks
from ffbjax.ops.local.geometry import Axis, Geometry

AxisPadding = str | int | Sequence[int]


class TilingWarning(UserWarning):
    """Some cells of the input lie in no field."""


@checkpoint.register("Fields")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class Fields:
    """Where the windows lie on the input, and which of them share their weights.

    Every per-axis argument takes one entry for each axis, or a single value for all of them. Channels are
    an axis like any other, which the field spans.

    Args:
        input_shape: The shape of one input, without batch axes.
        field_shape: The taps of a window along each axis.
        step: The distance between neighbouring windows.
        shared: Whether the windows along an axis use the same weights: booleans, or 0 and 1.
        units: The outputs of each window.
        padding: Zeros around the input: "VALID" (none), "SAME" (enough for `ceil(size / step)` windows)
            or a number of cells; or, for each axis, one of these or a `(before, after)` pair.
        dilation: The distance between neighbouring taps of a window.

    >>> fields = Fields((30, 30), (6, 6), step=2, shared=(True, False), units=7)
    >>> fields.output_shape, fields.weight_shape
    ((13, 13, 7), (1, 13, 7, 6, 6))
    """

    input_shape: tuple[int, ...]
    field_shape: tuple[int, ...]
    step: tuple[int, ...]
    shared: tuple[bool, ...]
    units: int
    padding: tuple[str | tuple[int, int], ...]
    dilation: tuple[int, ...]

    def __init__(
        self,
        input_shape: int | Sequence[int],
        field_shape: int | Sequence[int],
        step: int | Sequence[int] = 1,
        shared: bool | Sequence[int] = False,
        units: int = 1,
        *,
        padding: str | int | Sequence[AxisPadding] = "VALID",
        dilation: int | Sequence[int] = 1,
    ) -> None:
        rank = 1 if checks.is_single(input_shape) else np.size(input_shape)
        if rank == 0:
            raise ValueError("input_shape is empty; give it at least one axis.")

        def sizes(name: str, value: Any) -> tuple[int, ...]:
            return tuple(checks.integer(name, entry) for entry in checks.per_axis(name, value, rank))

        vars(self).update(
            input_shape=sizes("input_shape", input_shape),
            field_shape=sizes("field_shape", field_shape),
            step=sizes("step", step),
            shared=tuple(map(_flag, checks.per_axis("shared", shared, rank))),
            units=checks.integer("units", units),
            padding=tuple(map(_padding, checks.per_axis("padding", padding, rank))),
            dilation=sizes("dilation", dilation),
        )
        for index, axis in enumerate(self.axes):
            if axis.span > axis.padded_size:
                raise ValueError(
                    f"The field spans {axis.span} cells along axis {index}, but the input has only "
                    f"{axis.padded_size}, padding included. Lower field_shape or dilation, or add padding."
                )
        checks.integer("The padded input's size", math.prod(a.padded_size for a in self.axes), most=2**40)
        _warn_of_uncovered_cells(self.axes)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The same geometry an axis at a time, with the padding worked out."""
        return geometry_of(self).axes

    @property
    def positions(self) -> tuple[int, ...]:
        """The number of windows along each axis."""
        return self.output_shape[:-1]

    @property
    def output_shape(self) -> tuple[int, ...]:
        """`(*positions, units)`."""
        return geometry_of(self).output_shape

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """`(*positions, units, *field_shape)`, with 1 for the positions of each shared axis."""
        return geometry_of(self).weight_shape

    def resized(self, input_shape: int | Sequence[int]) -> "Fields":
        """The same fields on an input of another size, for use with the same weights.

        >>> Fields((30, 30), (6, 6), step=2, shared=True, units=7).resized((100, 100)).output_shape
        (48, 48, 7)
        """
        sizes = checks.per_axis("input_shape", input_shape, len(self.input_shape))
        new = Fields(sizes, **{name: value for name, value in vars(self).items() if name != "input_shape"})
        for index, (old_axis, axis) in enumerate(zip(self.axes, new.axes, strict=True)):
            if not axis.shared and axis.positions != old_axis.positions:
                raise ValueError(
                    f"Resizing {self.input_shape} to {new.input_shape} would change the weights' shape from "
                    f"{self.weight_shape} to {new.weight_shape}, because axis {index} is not shared. "
                    "Resize only the shared axes."
                )
        return new


@functools.lru_cache(maxsize=1024)
def geometry_of(fields: Fields) -> Geometry:
    """The fields as the primitive takes them."""
    columns = fields.input_shape, fields.field_shape, fields.step, fields.dilation, fields.padding
    return Geometry(tuple(map(_axis, *columns, fields.shared)), fields.units)


def _axis(size: int, field: int, step: int, dilation: int, padding: Any, shared: bool) -> Axis:
    axis = Axis(size, field, step, dilation, (0, 0), shared)
    if padding == "SAME":
        total = max((size - 1) // step * step + axis.span - size, 0)
        padding = total // 2, total - total // 2
    return axis._replace(padding=padding)


def _warn_of_uncovered_cells(axes: Sequence[Axis]) -> None:
    gaps = [
        f"cells {np.array2string(cells, separator=', ', threshold=8)} of axis {index}"
        for index, axis in enumerate(axes)
        if (cells := axis.uncovered()).size
    ]
    if gaps:
        message = f"The fields do not tile the input: none reads {' or '.join(gaps)}."
        warnings.warn(f"{message} Change field_shape, step or padding.", TilingWarning, stacklevel=3)


def _flag(value: Any) -> bool:
    if value not in (0, 1):
        raise ValueError(f"shared takes True or False (or 1 or 0) for each axis; got {value!r}.")
    return bool(value)


def _padding(value: Any) -> str | tuple[int, int]:
    """One axis's padding as a pair; only "SAME" stays a word, because it depends on the input's size."""
    if isinstance(value, str):
        if value.upper() not in ("SAME", "VALID"):
            raise ValueError(f'padding takes "SAME", "VALID", a number or a pair; got {value!r}.')
        return "SAME" if value.upper() == "SAME" else (0, 0)
    pair = (value, value) if checks.is_single(value) else value
    if len(pair) != 2:
        raise ValueError(f"An axis's padding is a (before, after) pair; got {value!r}.")
    return checks.integer("padding", pair[0], least=0), checks.integer("padding", pair[1], least=0)
