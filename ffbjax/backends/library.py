"""Loading the native library, and telling XLA of its handlers."""

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import jax

from ffbjax.backends import build


class UnavailableError(RuntimeError):
    """A back end cannot run here. The message says why, and what to change."""


@functools.cache
def load() -> ctypes.CDLL:
    """The library that was built from the sources at hand."""
    path = build.library_path()
    if not path.exists():
        stale = any(build.HERE.glob("native-*.so"))
        cause = "was built from other sources" if stale else "was not built"
        raise UnavailableError(
            f"the native library {cause}; with a C++17 compiler on the path, run `python {build.__file__}`"
        )
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        # Python's own libstdc++, such as conda's, may be older than the one that the compiler links.
        raise UnavailableError(
            f"the native library does not load ({error}); build it here with its own C++ library: "
            f"`LDFLAGS=-static-libstdc++ python {build.__file__}`"
        ) from error
    library.ffbjax_use_simd.restype = library.ffbjax_has_simd.restype = ctypes.c_bool
    return library


def handlers(name: str) -> dict[str, Any]:
    """A target's functions in the library, by XLA's stage. Only a CUDA kernel has one to initialize it."""
    symbols = {"initialize": f"{name}_initialize"} if hasattr(load(), f"{name}_initialize") else {}
    return {stage: getattr(load(), symbol) for stage, symbol in (symbols | {"execute": name}).items()}


def register(names: Iterable[str], platform: str) -> None:
    """Make the library's handlers of these names XLA's targets of the same names."""
    load()
    # XLA checks a handler's FFI version when it has both the handler and a running client. Were the
    # client to come second, a library that it rejects would stop it from starting at all.
    jax.devices()
    try:
        for name in names:
            stages = {stage: jax.ffi.pycapsule(function) for stage, function in handlers(name).items()}
            jax.ffi.register_ffi_target(name, stages, platform=platform)
            jax.ffi.register_ffi_target_as_batch_partitionable(name)
    except jax.errors.JaxRuntimeError as error:
        raise UnavailableError(
            f"this jaxlib rejects the native library ({error}); rebuild it with `python {build.__file__}`"
        ) from error
