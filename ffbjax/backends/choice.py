"""Which back end runs a primitive."""

import functools
import os
import warnings
from typing import Literal

from ffbjax import checks
from ffbjax.backends.base import Backend
from ffbjax.backends.cpu import CPU
from ffbjax.backends.cuda import CUDA
from ffbjax.backends.library import UnavailableError
from ffbjax.backends.pure import Butterfly, Matmul

BackendName = Literal["butterfly", "matmul", "cpu", "cuda"]
"""The names that `backend=` accepts."""
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (Butterfly(), Matmul(), CPU, CUDA)}
"""Every back end by name. Its `why_not()` says why it cannot run here, or returns None."""
VARIABLE = "FFBJAX_BACKEND"  # of the environment: names the default for that back end's platform
# Longer rows take a third product, or two of the largest. The sums and differences then cost a CPU less.
_MATMUL_WINS_ON_CPU = range(4, 2**14)


def check_name(name: object) -> None:
    """Refuse anything but None and the name of a back end."""
    checks.choice("backend", name, [*BACKENDS, None])


def pick(name: str | None, platform: str, *, for_export: bool = False, length: int = 128) -> Backend:
    """The named back end, or else the default for the platform and for transforms of this length.

    An exported program holds no kernels.
    """
    if name is not None:
        return _require(name, platform, f"backend={name!r}")
    platforms = [None] if for_export else [None, platform]
    if preferred := os.environ.get(VARIABLE):
        checks.choice(VARIABLE, preferred, BACKENDS)
        if BACKENDS[preferred].platform in platforms:
            return _require(preferred, platform, f"{VARIABLE}={preferred}")
    for backend in BACKENDS.values():
        if backend.automatic and backend.platform in platforms[1:]:
            if not (reason := backend.why_not()):
                return backend
            _warn_once(f"`{backend.name}` is not available: {reason}")
    return BACKENDS["butterfly" if platform == "cpu" and length not in _MATMUL_WINS_ON_CPU else "matmul"]


@functools.cache
def _warn_once(cause: str) -> None:
    hint = f"To do without it and this warning, set {VARIABLE}=matmul."
    warnings.warn(f"ffbjax runs on plain JAX, which is many times slower. {cause}. {hint}", stacklevel=1)


def _require(name: str, platform: str, request: str) -> Backend:
    backend = BACKENDS[name]
    if reason := backend.why_not():
        raise UnavailableError(f"{request} is not available: {reason}")
    if backend.platform not in (None, platform):
        raise UnavailableError(
            f"{request} runs on the {backend.platform} platform, and this program is for {platform}; "
            "move the arrays there, or pass backend=None"
        )
    return backend
