"""For tests and doctests alike: eight CPU devices, strict promotion, checked shapes, seeded properties."""

import collections
import gc

import hypothesis
import jax
import pytest

import ffbjax
from tests import shapes

shapes.enforce(ffbjax.__name__)

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")  # or a GPU would round to TF32
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "ffbjax",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("ffbjax")


def pytest_sessionstart(session: pytest.Session) -> None:
    """Compiling is most of the work, so the workers share their programs, and keep them for the next run."""
    jax.config.update("jax_compilation_cache_dir", str(session.config.cache.mkdir("xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)
    gc.set_threshold(100_000)  # tracing makes many objects that last, which Python would keep looking through


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """The commonest reasons for skipping, a line each. `pytest -rs` lists every skip."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.most_common(5):
        terminalreporter.line(f"{count:5} skipped: {reason.splitlines()[0][:100]}")
    if len(reasons) > 5:
        terminalreporter.line(
            f"      and more, for {len(reasons) - 5} other reasons: `pytest -rs` lists them"
        )
