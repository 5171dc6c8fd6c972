"""The `cuda` back end: which kernels a call needs, and what their launcher is told."""

import ctypes
import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ffbjax.backends import ffi, library
from ffbjax.backends.base import Backend, Transform
from ffbjax.backends.cuda import compiler, plans
from ffbjax.backends.library import UnavailableError
from ffbjax.backends.pure import Matmul

TARGET = "ffbjax_cuda_launch"
OLDEST = 80  # Ampere: the first to convert to bfloat16
# These give a block 163 KiB of shared memory or more. The others since Ampere give it 99 KiB.
_ROOMY = (80, 87, 90, 100, 101, 103, 110)


def use_driver(path: str) -> int:
    """Have the launcher call the driver in this library. Returns the major version of CUDA that it is for."""
    use = library.load().ffbjax_cuda_use_driver
    use.restype = ctypes.c_char_p
    if reason := use(path.encode()):
        raise UnavailableError(f"NVIDIA's driver does not load ({reason.decode()})")
    version = ctypes.c_int()
    ctypes.CDLL(path).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


class Cuda(Backend):
    name = platform = "cuda"
    splits_any_axis = False
    automatic = False  # until the kernels have passed their tests on a card

    @cached_property
    def kernels(self) -> dict[str, Callable[..., Any]]:  # type: ignore[override]
        return {"stack": self.stack}

    @cached_property
    def architectures(self) -> list[int]:
        """The compute capabilities of this process's cards, with 9.0 as 90, the newest first."""
        try:
            cards = jax.local_devices(backend="cuda")
        except RuntimeError as error:
            raise UnavailableError(f"JAX sees no NVIDIA GPU; with one, {compiler.advice()}") from error
        return sorted({int(card.compute_capability.replace(".", "")) for card in cards}, reverse=True)

    @cached_property
    def _failure(self) -> str | None:
        try:
            for architecture in self.architectures:
                card = f"a card has compute capability {architecture / 10}"
                if architecture < OLDEST:
                    return f"{card}, and the kernels need {OLDEST / 10}; hide it with CUDA_VISIBLE_DEVICES"
                if architecture not in compiler.architectures():
                    return f"{card}, which this NVRTC does not know; upgrade NVRTC"
            if (driver := use_driver("libcuda.so.1")) < compiler.major_version():
                mismatch = f"the driver is for CUDA {driver}, and NVRTC for {compiler.major_version()}"
                return f"{mismatch}; upgrade the driver, or {compiler.advice()}"
            self.images(plans.stack(np.dtype(np.float32), 1, 1, 1, 1))  # the quickest to compile
            library.register([TARGET], "CUDA")
        except RuntimeError as error:
            return str(error)
        return None

    def why_not(self) -> str | None:
        return self._failure

    def describe(self) -> str:
        cards = ", ".join(f"sm_{architecture}" for architecture in self.architectures)
        kernels = f"CUDA {compiler.major_version()} kernels for {cards}"
        return kernels if self.automatic else f"{kernels}, off unless named or in FFBJAX_BACKEND"

    @property
    def tile_bytes(self) -> int:
        """The most that one block can hold, on any of the cards."""
        return 2**17 if all(architecture in _ROOMY for architecture in self.architectures) else 2**16

    def images(self, plan: plans.Plan) -> list[bytes]:
        """A kernel for each kind of card, since a lowering does not know which it is for."""
        return [compiler.cubin(plan, architecture) for architecture in self.architectures]

    def transform(self, x: Array, axis: int, spec: Transform) -> Array:
        dtype = np.dtype(jnp.finfo(x.dtype).dtype)  # a complex number is a pair of these
        inner = math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize // dtype.itemsize
        if not plans.can_stride(inner):
            return jnp.moveaxis(self.transform(jnp.moveaxis(x, axis, -1), x.ndim - 1, spec), -1, axis)
        if spec.factor and not plans.suits_kernel(spec.factor):
            return self._transform_then_multiply(x, axis, spec)

        y = x
        steps = plans.passes(dtype, spec.length, inner, spec.factor, self.tile_bytes)
        for step in steps:
            # To XLA, the float32 sums between a 16-bit transform's passes are twice as many elements.
            shape = (*x.shape[:-1], x.shape[-1] * step.result.itemsize // dtype.itemsize)
            y = self._launch(
                step,
                [y],
                shape,
                own_axes=x.ndim - axis,
                jobs_per_item=x.shape[axis] * inner // step.inner,
                jobs_per_block=step.tile // step.columns,
                blocks_across=step.inner // step.columns,
                scale=spec.scale if step is steps[-1] else 1.0,
                in_place=step.operand == step.result,
            )
        return y

    def _transform_then_multiply(self, x: Array, axis: int, spec: Transform) -> Array:
        """A large factor is a matrix product, which XLA does best."""
        y = self.transform(
            x.astype(jnp.float32) if x.dtype.itemsize == 2 else x, axis, Transform(spec.length)
        )
        y = y.reshape(*x.shape[:axis], x.shape[axis] // spec.length, spec.length, *x.shape[axis + 1 :])
        y = Matmul().transform(y, axis, Transform(1, spec.scale, spec.factor))
        return y.reshape(x.shape).astype(x.dtype)

    def kernel(self, primitive: str, *operands: Array) -> Callable[..., Any] | None:
        fits = operands[0].shape[-1] * operands[0].dtype.itemsize <= self.tile_bytes  # a row, in one block
        return self.kernels.get(primitive) if fits else None

    def stack(self, inputs: Array, bias: Array, slopes: Array, *, outputs: int, scale: float) -> Array:
        nets = jnp.broadcast_shapes(inputs.shape[:-2], bias.shape[:-1], slopes.shape[:-4])
        batch, (depth, width, group, _) = inputs.shape[-2], slopes.shape[-4:]
        plan = plans.stack(inputs.dtype, batch, width, group, outputs)
        return self._launch(
            plan,
            [inputs, bias, slopes],
            (*nets, batch, outputs),
            own_axes=2,
            jobs_per_item=-(-batch // plan.samples),
            jobs_per_block=plan.tile // (plan.samples * width),
            blocks_across=1,
            sizes=(batch, depth),
            scale=scale,
        )

    def _launch(
        self,
        plan: plans.Plan,
        operands: Sequence[Array],
        shape: tuple[int, ...],
        *,
        scale: float,
        sizes: Sequence[int] = (),
        in_place: bool = False,
        **grid: int,
    ) -> Array:
        """Call kernels/cuda/launcher.cc. The call holds the kernel, so a cached program still runs."""
        images = self.images(plan)
        joined = b"".join(images)
        integers = grid | {"threads": plan.threads, "shared_bytes": plan.shared_bytes}
        (result,) = ffi.call(
            TARGET,
            operands,
            [shape],
            batch_axes=len(shape) - grid["own_axes"],
            dtypes=None,
            in_place=in_place,
            name=f"ffbjax_{plan.kernel}",
            digest=hashlib.sha256(joined).hexdigest(),
            images=np.frombuffer(joined, np.uint8),
            image_sizes=np.array([len(image) for image in images], np.int64),
            sizes=np.array(sizes, np.int64),
            scale=np.float64(scale),
            **{name: np.int64(value) for name, value in integers.items()},
        )
        return result


CUDA = Cuda()
