"""Compile the native library, in place. Needs only the standard library, jaxlib and a C++17 compiler.

Installing the package runs this. In a checkout it is also one plain command:

    python ffbjax/backends/build.py

``CXX`` names the compiler, and ``CXXFLAGS`` and ``LDFLAGS`` add flags. ``FFBJAX_BINDING_CXX`` names another
compiler for XLA's bindings and the link. Only those depend on the system's libraries, so `make wheel` builds
them for an old glibc, and the numeric core is still the code that ``CXX`` makes.
"""

import hashlib
import importlib.resources
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
# A wheel carries the sources beside this file; a checkout has them at its top.
SOURCES = HERE / "kernels" if (HERE / "kernels").is_dir() else HERE.parent.parent / "kernels"

_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-fvisibility=hidden", "-ffp-contract=fast", "-pthread"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
# Instruction set: bytes in a vector, and compiler flags. The best comes last.
VARIANTS = {"portable": (16, []), "avx2": (32, _AVX2), "avx512": (64, _AVX512)}


def library_path() -> Path:
    """Where the library for these sources belongs. Its name holds their hash, so a stale one is not found."""
    digest = hashlib.sha256()
    for path in sorted(path for path in SOURCES.glob("*/*") if path.suffix in (".h", ".cc")):
        digest.update(path.read_bytes())
    return HERE / f"native-{digest.hexdigest()[:16]}.so"


def run_compiler(*arguments: str | Path, binding: bool = False) -> None:
    """Run the C++ compiler. Raises OSError if there is none, and CalledProcessError if it fails."""
    compiler = (binding and os.environ.get("FFBJAX_BINDING_CXX")) or os.environ.get("CXX", "c++")
    command, flags = map(shlex.split, (compiler, os.environ.get("CXXFLAGS", "")))
    subprocess.run([*command, *_FLAGS, "-fPIC", *flags, *arguments], check=True)


def build() -> Path:
    """Compile the library, remove older ones, and return its path."""
    if sys.platform == "win32":  # MinGW would misalign vectors on the stack: GCC's bug 54412
        raise OSError("the kernels do not build on Windows; use WSL")
    headers = str(importlib.resources.files("jaxlib") / "include")
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    on_linux = sys.platform == "linux"  # JAX has CUDA nowhere else, so only here is there a launcher
    # Of two copies of an inline function the linker keeps the first, so the plainest code comes first.
    bindings = sorted(SOURCES.glob("cpu/*_handlers.cc")) + [SOURCES / "cuda" / "launcher.cc"] * on_linux
    units: list[list[str | Path]] = [[source, "-isystem", headers, "-O1", "-w"] for source in bindings]
    for name, (size, flags) in VARIANTS.items():
        if on_x86 or not flags:
            defines = [f"-DFFBJAX_VARIANT={name}", f"-DFFBJAX_VECTOR_BYTES={size}"]
            units += [[source, *defines, *flags] for source in sorted(SOURCES.glob("cpu/*_variant.cc"))]

    def compile_unit(unit: list[str | Path], target: Path) -> None:
        run_compiler("-c", *unit, "-o", target, binding=unit[0] in bindings)

    library = library_path()
    with tempfile.TemporaryDirectory(dir=HERE) as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [Path(folder, f"{index}.o") for index in range(len(units))]
        list(pool.map(compile_unit, units, objects))
        links = [*shlex.split(os.environ.get("LDFLAGS", "")), *["-ldl"] * on_linux]
        run_compiler("-shared", *objects, *links, "-o", Path(folder, library.name), binding=True)
        Path(folder, library.name).replace(library)
    for older in set(HERE.glob("native-*.so")) - {library}:
        older.unlink()
    return library


if __name__ == "__main__":
    print(build())
