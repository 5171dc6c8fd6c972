"""The `cuda` back end on XLA's CPU devices: the real plans, kernel sources and launcher, on a mock driver."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import jax

from ffbjax.backends import library
from ffbjax.backends.cuda import backend, compiler

HERE = Path(__file__).parent


def _compile(source, folder, *arguments):
    """A library, named by all that goes into it, so that later runs and other workers can use it too."""
    # Unoptimised code is the quickest to build. An access that is misaligned for its vector is a crash.
    flags = ["-std=c++17", "-O0", "-w", "-fPIC", "-shared", "-fsanitize=alignment"]
    flags += ["-fsanitize-undefined-trap-on-error", f"-I{HERE}", f"-I{compiler.SOURCES}"]
    command = [*shlex.split(os.environ.get("CXX", "c++")), *flags, *map(str, arguments), "-x", "c++", "-"]
    headers = [path.read_text() for path in (HERE / "shim.h", *sorted(Path(compiler.SOURCES).glob("*.*h")))]
    name = hashlib.sha256(repr((source, command, headers, jax.__version__)).encode()).hexdigest()[:32]
    if not (target := folder / f"{name}.so").exists():
        draft = folder / f"{name}.{os.getpid()}"
        subprocess.run([*command, "-o", draft], input=source, text=True, check=True)
        draft.replace(target)
    return target


class Emulated(backend.Cuda):
    name, platform, automatic = "emulated", "cpu", False
    architectures = (90,)
    _failure = None

    def __init__(self, folder):
        self.folder, self.built = folder, {}
        source = (HERE / "mock_driver.cc").read_text()
        self.path = _compile(source, folder, "-isystem", jax.ffi.include_dir())
        self.driver = ctypes.CDLL(str(self.path), ctypes.RTLD_LOCAL)
        handlers = library.handlers(backend.TARGET)
        self.driver.mock_wrap(handlers["initialize"], handlers["execute"])
        jax.devices()
        jax.ffi.register_ffi_target(backend.TARGET, jax.ffi.pycapsule(self.driver.mock_handler))
        jax.ffi.register_ffi_target_as_batch_partitionable(backend.TARGET)

    def library_for(self, plan):
        if plan not in self.built:
            source = f'#include "shim.h"\n{compiler.source(plan)}'
            self.built[plan] = _compile(source, self.folder, "-nostdlib", "-Wl,--no-as-needed", self.path)
        return self.built[plan]

    def images(self, plan):
        # As long as a real one, which XLA stores in another form than it does short arrays.
        return [f"{number:<30000}\n{self.library_for(plan)}\0".encode() for number in self.architectures]

    def variable(self, name, count=1):
        """One of the mock driver's arrays of integers."""
        return (ctypes.c_int * count).in_dll(self.driver, f"mock_{name}")
