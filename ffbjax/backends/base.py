"""What a back end is asked to compute, and what it must offer."""

import abc
import dataclasses
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from jax import Array
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class Factor:
    """A square matrix of ±1, in a form that can be hashed.

    Attributes:
        cycle: Rows, one or two a step, in an order that makes most of the matrix circulant once odd steps'
            columns are negated. It changes only the speed.
    """

    order: int
    entries: bytes = dataclasses.field(repr=False)
    cycle: tuple[tuple[int, ...], ...] = dataclasses.field(default=(), repr=False, hash=False)

    @classmethod
    def of(cls, matrix: NDArray, cycle: Iterable[Iterable[int]] = ()) -> Self:
        return cls(len(matrix), matrix.astype(np.int8).tobytes(), tuple(map(tuple, cycle)))

    @property
    def matrix(self) -> NDArray[np.int8]:
        return np.frombuffer(self.entries, np.int8).reshape(self.order, self.order)


@dataclasses.dataclass(frozen=True)
class Transform:
    """``scale * kron(factor, H) @ run``, for each run along an axis. H has ``length`` = 2^k rows."""

    length: int
    scale: float = 1.0
    factor: Factor | None = None

    @property
    def order(self) -> int:
        return self.factor.order if self.factor else 1

    @property
    def transposed(self) -> Self:
        return dataclasses.replace(
            self, factor=self.factor and Factor.of(self.factor.matrix.T, self.factor.cycle)
        )


class Backend(abc.ABC):
    """Something that runs the transform, and perhaps more. Its methods are traced while a program is lowered.

    Attributes:
        platform: The only one that it runs on, or None if it is pure JAX.
        automatic: Whether ``backend=None`` may pick it for that platform.
        splits_any_axis: Whether XLA can share any axis of its work among devices, or only leading ones.
        kernels: Its fused kernels, by the name of their primitive, whose module in `ffbjax.ops` gives the
            signature. A primitive without one is composed of the transform and plain JAX.
    """

    name: ClassVar[str]
    platform: ClassVar[str | None] = None
    automatic: ClassVar[bool] = True
    splits_any_axis: ClassVar[bool] = True
    kernels: Mapping[str, Callable[..., Any]] = types.MappingProxyType({})

    def why_not(self) -> str | None:
        """Why it cannot run here, or None if it can."""
        return None

    def kernel(self, primitive: str, *operands: Array) -> Callable[..., Any] | None:
        """Its kernel for a primitive, if it has one that suits these operands."""
        return self.kernels.get(primitive)

    @abc.abstractmethod
    def describe(self) -> str:
        """One line on what it runs, given that it can."""

    @abc.abstractmethod
    def transform(self, x: Array, axis: int, spec: Transform) -> Array:
        """Transform a non-empty floating or complex array, summing in at least 32 bits."""
