"""What only a card can show."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from ffbjax import wht
from tests import oracles
from tests.helpers import assert_close, normal

HERE = Path(__file__).parent
CACHED = """
import jax, ffbjax
events = []
jax.monitoring.register_event_listener(lambda event, **details: events.append(event))
y = ffbjax.wht(jax.device_put(jax.numpy.arange(4.0)), norm="backward", backend="cuda")
print(y.tolist(), any(event.endswith("cache_misses") for event in events))
"""


def run(*command, **environment):
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment
    return subprocess.run(command, env=environment, cwd=HERE.parent.parent, capture_output=True, text=True)


def test_a_loop_replays_as_a_graph(card):
    # No other test has these plans, so a kernel is first loaded while XLA captures the loop's body.
    def step(_, x):
        return wht(wht(wht(x, block=4, axis=0, backend="cuda"), backend="cuda"), backend="cuda")

    loop = jax.jit(
        lambda x: jax.lax.fori_loop(0, 5, step, x), compiler_options={"xla_gpu_graph_min_graph_size": 1}
    )
    for x in [jax.device_put(normal(12, 512, seed=seed)) for seed in range(3)]:
        assert_close(loop(x), oracles.wht(np.asarray(x), block=4, axis=0) / 2, steps=64)


def test_a_program_from_the_persistent_cache_runs(card, tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for misses in (True, False):
        done = run(sys.executable, "-c", CACHED, **cache)
        assert (done.returncode, done.stdout) == (0, f"[6.0, -2.0, -4.0, 0.0] {misses}\n"), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(card, tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer, from the CUDA toolkit, is not on the path")
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=ffbjax_"]
    tests = [sys.executable, "-m", "pytest", "-q", HERE / "test_kernels.py", "-k", "card", "-n", "4"]
    # XLA's own allocator would hide an overrun inside one large allocation.
    done = run(*sanitizer, "--report-api-errors=no", *tests, XLA_PYTHON_CLIENT_ALLOCATOR="platform")
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer cannot watch this card, as happens in some sandboxes")
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-5000:] + done.stderr[-2000:]
