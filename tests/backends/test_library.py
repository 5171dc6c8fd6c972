"""A native library that is missing, stale or too new costs speed and nothing else."""

import os
import platform
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import jax
import pytest

from ffbjax.backends import build

ROOT = Path(__file__).parents[2]
SCRIPT = """
import jax, ffbjax
print(ffbjax.wht([1, 2, 3, 4], norm="backward").tolist())
try:
    ffbjax.wht([1, 2], backend="cpu")
except RuntimeError as error:
    print(error)
"""


def python(script, folder):
    environment = os.environ | {"PYTHONPATH": str(folder), "JAX_PLATFORMS": "cpu", "FFBJAX_BACKEND": ""}
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.fixture
def checkout(tmp_path):
    for folder in ("ffbjax", "kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def test_a_library_from_other_sources_is_not_used(on_cpu, checkout):
    with (checkout / "kernels" / "cpu" / "wht.h").open("a") as source:
        source.write("// changed\n")
    answer, error = python(SCRIPT, checkout).splitlines()
    assert answer == "[10.0, -2.0, -4.0, 0.0]"
    assert re.search(r"backend='cpu' is not available.*built from other sources.*build\.py", error)


def test_a_library_that_does_not_load_warns_once_and_says_how_to_build_it(checkout):
    (checkout / "ffbjax" / "backends" / build.library_path().name).write_bytes(b"")
    script = """
import warnings, ffbjax
with warnings.catch_warnings(record=True, action="always") as caught:
    ffbjax.wht([1, 2]), ffbjax.wht([1, 2, 3, 4])
print(*(warning.message for warning in caught), sep="\\n")
"""
    (warning,) = python(script, checkout).splitlines()
    assert re.search(r"plain JAX.*does not load.*-static-libstdc\+\+ python .*build\.py.*=matmul", warning)


@pytest.mark.slow
def test_a_library_that_jaxlib_rejects_does_not_stop_jax(on_cpu, checkout, tmp_path):
    headers = shutil.copytree(Path(jax.ffi.include_dir(), "xla", "ffi"), tmp_path / "include" / "xla" / "ffi")
    api = headers / "api" / "c_api.h"
    api.write_text(re.sub(r"(#define XLA_FFI_API_MINOR) \d+", r"\1 999", api.read_text()))
    (tmp_path / "empty.cc").write_text(
        '#include "binding.h"\n'
        "template <ffbjax::Isa, class Job> bool ffbjax::run(const Job&, Pool&) { return true; }\n"
        + "".join(f'#include "{path}"\n' for path in build.SOURCES.glob("cpu/*_handlers.cc"))
    )
    build.run_compiler(
        *("-O0", "-w", "-shared", "-I", tmp_path / "include", "-I", build.SOURCES / "cpu"),
        tmp_path / "empty.cc",
        *("-o", checkout / "ffbjax" / "backends" / build.library_path().name),
    )
    answer, error = python(SCRIPT, checkout).split("\n", 1)
    assert answer == "[10.0, -2.0, -4.0, 0.0]"
    assert "this jaxlib rejects the native library" in error


@pytest.mark.parametrize("system", ["linux", "darwin"])
def test_only_linux_gets_the_cuda_launcher(system, tmp_path, monkeypatch):
    commands = []

    def compile_nothing(command, check):
        commands.append(" ".join(map(str, command)))
        command[-1].touch()

    monkeypatch.setattr(build, "HERE", tmp_path)
    monkeypatch.setattr(build, "sys", types.SimpleNamespace(platform=system))
    monkeypatch.setattr(subprocess, "run", compile_nothing)
    monkeypatch.setenv("FFBJAX_BINDING_CXX", "other++")
    assert build.build().exists()
    assert any("launcher.cc" in command for command in commands) == (system == "linux")
    assert ("-ldl" in commands[-1].split()) == (system == "linux")
    assert all(command.startswith("other++") != ("_variant.cc" in command) for command in commands)


def test_windows_gets_no_kernels(monkeypatch):
    monkeypatch.setattr(build, "sys", types.SimpleNamespace(platform="win32"))
    with pytest.raises(OSError, match="use WSL"):
        build.build()


def test_the_wheels_tag_is_one_that_pip_accepts_and_promises_no_more(monkeypatch):
    hatch_build = pytest.importorskip("hatch_build", reason="needs hatchling")
    assert "manylinux" not in hatch_build.wheel_tag()
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.5", ("", "", ""), "arm64"))
    assert hatch_build.wheel_tag() == "py3-none-macosx_15_0_arm64"


def test_importing_starts_no_device_and_changes_no_setting():
    script = """
import jax
before = dict(jax.config.values)
import ffbjax, ffbjax.cli
assert {name: jax.config.values[name] for name in before} == before
jax.config.update("jax_num_cpu_devices", 3)  # refused once a device has started
print(len(jax.devices()))
"""
    assert python(script, ROOT) == "3\n"
