"""From a plan to machine code, through NVRTC."""

import ctypes
import dataclasses
import functools
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from ffbjax.backends import build
from ffbjax.backends.cuda.plans import Plan
from ffbjax.backends.library import UnavailableError

SOURCES = build.SOURCES / "cuda"
_TYPES = {"float16": "Float16", "bfloat16": "Bfloat16", "float32": "float", "float64": "double"}
_KERNEL = """\
#include "{plan.kernel}.cuh"
namespace ffbjax {{
struct Plan {{
{members}
}};
extern "C" __global__ void __launch_bounds__({plan.threads}, {plan.resident_blocks})
ffbjax_{plan.kernel}(const __grid_constant__ Arguments arguments) {{ {plan.kernel}<Plan>(arguments); }}
}}
"""


def _member(name: str, value: Any) -> str:
    name = name.title().replace("_", "")
    if isinstance(value, np.dtype):
        return f"using {name} = {_TYPES[value.name]};"
    if isinstance(value, tuple):
        return f"using {name} = List<{', '.join(map(str, value))}>;"
    return f"static constexpr Index k{name} = {value};"


def source(plan: Plan) -> str:
    """The CUDA C++ that instantiates a plan's kernel."""
    members = dataclasses.asdict(plan) | {"shared_bytes": plan.shared_bytes}
    return _KERNEL.format(plan=plan, members="\n".join(_member(*item) for item in members.items()))


def _nvrtc(name: str, *arguments: Any, index: int = -1) -> Any:
    """Call one of NVRTC's functions, and return one of its results, of which the first is a status."""
    from cuda.bindings import nvrtc

    results = getattr(nvrtc, f"nvrtc{name}")(*arguments)
    if results[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"nvrtc{name} failed with {results[0].name}")
    return results[index]


def _fetch(what: str, program: Any) -> bytes:
    buffer = bytearray(_nvrtc(f"Get{what}Size", program))
    _nvrtc(f"Get{what}", program, buffer)
    return bytes(buffer)


def advice() -> str:
    """Which extra to install. It must match JAX's plugin, since two plugins in one environment clash."""
    for version, extra in ((12, "cuda12"), (13, "cuda")):
        if importlib.util.find_spec(f"jax_cuda{version}_plugin"):
            return f'install the extra "{extra}", which suits your jax[cuda{version}]'
    return 'install the extra "cuda", or "cuda12" if `nvidia-smi` shows CUDA 12'


def major_version() -> int:
    """The version of CUDA that NVRTC compiles for. An older driver does not load its cubins."""
    return _nvrtc("Version", index=1)


@functools.cache
def _load_builtins() -> None:
    """NVRTC opens this library by name, and 13.0 does not look for it in its own folder."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    for path in Path(load_nvidia_dynamic_lib("nvrtc").abs_path).parent.glob("libnvrtc-builtins.so.*.*"):
        ctypes.CDLL(str(path))


def architectures() -> list[int]:
    """The compute capabilities that NVRTC can compile for, with 9.0 as 90."""
    try:
        return list(_nvrtc("GetSupportedArchs"))
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise UnavailableError(f"NVRTC does not load ({cause}); {advice()}") from error


def compile_with_log(plan: Plan, architecture: int, *options: str) -> tuple[bytes, str]:
    """The cubin, and what the compiler had to say."""
    _load_builtins()
    # The headers go by content, so that the cubin, and with it JAX's cache key, depends on no path.
    paths = [*SOURCES.glob("*.cuh"), *SOURCES.glob("*.h")]
    headers, names = [path.read_bytes() for path in paths], [path.name.encode() for path in paths]
    flags = [flag.encode() for flag in (f"-arch=sm_{architecture}", "-std=c++17", *options)]
    program = _nvrtc("CreateProgram", source(plan).encode(), b"kernel.cu", len(paths), headers, names)
    try:
        _nvrtc("CompileProgram", program, len(flags), flags)
        return _fetch("CUBIN", program), _fetch("ProgramLog", program).decode()
    except RuntimeError as error:
        raise RuntimeError(f"{plan} does not compile:\n{_fetch('ProgramLog', program).decode()}") from error
    finally:
        _nvrtc("DestroyProgram", program)


@functools.cache
def cubin(plan: Plan, architecture: int) -> bytes:
    """A plan's machine code, compiled once in each process."""
    return compile_with_log(plan, architecture)[0]
