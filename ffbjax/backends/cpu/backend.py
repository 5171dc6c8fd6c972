"""The `cpu` back end, and the choice of instruction set."""

import contextlib
from collections.abc import Iterator
from functools import cached_property

from jax import Array

from ffbjax.backends import build, library
from ffbjax.backends.base import Backend, Transform
from ffbjax.backends.cpu import fused, local, products, rotation, transform


class Cpu(Backend):
    name = platform = "cpu"
    splits_any_axis = False
    kernels = fused.KERNELS | rotation.KERNELS | local.KERNELS | products.KERNELS

    @cached_property
    def _failure(self) -> str | None:
        try:
            modules = transform, fused, rotation, local, products
            library.register([target for module in modules for target in module.TARGETS], "cpu")
        except library.UnavailableError as error:
            return str(error)
        library.load().ffbjax_use_simd(instruction_sets()[-1].encode())
        return None

    def why_not(self) -> str | None:
        return self._failure

    def describe(self) -> str:
        return f"C++ kernels, {instruction_sets()[-1]}"

    def transform(self, x: Array, axis: int, spec: Transform) -> Array:
        return transform.transform(x, axis, spec)


CPU = Cpu()


def instruction_sets() -> list[str]:
    """The kernel variants that this processor can run, the best last."""
    return [name for name in build.VARIANTS if library.load().ffbjax_has_simd(name.encode())]


@contextlib.contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Run every `cpu` kernel of this process on the named variant, for tests and benchmarks.

    The choice is made when a kernel runs, so wait for results before the block ends.
    """
    if reason := CPU.why_not():
        raise library.UnavailableError(reason)
    if not library.load().ffbjax_use_simd(name.encode()):
        raise ValueError(f"this processor cannot run {name!r}; choose from {instruction_sets()}")
    try:
        yield
    finally:
        library.load().ffbjax_use_simd(instruction_sets()[-1].encode())
