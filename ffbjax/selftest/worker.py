"""One back end's part of `ffbjax check`, in a process of its own.

It writes a line of JSON before and after each case, so that a crash leaves the name of its case behind.
"""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ffbjax.backends import BACKENDS
from ffbjax.selftest import cases
from ffbjax.selftest.cases import Case

ROUNDINGS = 64  # of the largest answer, in the dtype of the sums, that a result may be off by
CARD_COPIES = 16  # times as much work is timed on an accelerator, so that it outgrows the caches
QUEUED = 10  # calls between waits for an accelerator, so that the host's delays are no part of a time


def _wide(x: Any) -> NDArray:
    return np.asarray(x).astype(complex if np.iscomplexobj(x) else float)


def arguments_of(case: Case) -> list[NDArray]:
    rng = np.random.default_rng(0)
    arrays: list[NDArray] = [rng.standard_normal(shape) for shape in case.shapes]
    if "complex" in case.dtype:
        arrays = [array + 1j * rng.standard_normal(array.shape) for array in arrays]
    case.prepare(*arrays)
    return [array.astype(jnp.dtype(case.dtype)) for array in arrays]


def mismatch(actual: NDArray, expected: NDArray, dtype: str) -> str | None:
    """How a result is wrong, if it is. Beyond the error of its sums, it may be rounded once."""
    if (actual.shape, actual.dtype) != (expected.shape, jnp.dtype(dtype)):
        return f"gave {actual.dtype} {actual.shape} for {dtype} {expected.shape}"
    own = float(jnp.finfo(actual.dtype).eps)
    allowed = ROUNDINGS * min(own, 2.0**-23) * np.abs(expected).max() + own / 2 * np.abs(expected)
    wrong = ~(np.abs(_wide(actual) - expected) <= allowed)  # NaN too
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    example = f"{_wide(actual[first]):.9g} for {expected[first]:.9g} at {first}"
    return f"{wrong.sum():,} of {wrong.size:,} values are wrong, the first being {example}"


def milliseconds(calls: Mapping[str, Callable[[], Any]], queued: int) -> dict[str, float]:
    """The median for each call. They take turns, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(6):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(queued - 1):
                call()
            jax.block_until_ready(call())
            times[name].append((time.perf_counter() - start) / queued * 1e3)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}  # the first compiles


def _timed(case: Case, backend: str, device: Any, first: NDArray, *others: NDArray) -> tuple[Any, Any]:
    """The results for the last copy, and the times of the back end, of `matmul` and of a copy."""
    on_cpu = device.platform == "cpu"
    copies = case.copies * (1 if on_cpu else CARD_COPIES)
    arguments = jax.device_put((np.broadcast_to(first, (copies, *first.shape)), *others), device)
    calls = {}
    for name in (backend, "matmul"):
        mapped = jax.vmap(functools.partial(case.run, backend=name), (0, *[None] * len(others)))
        calls[name] = functools.partial(jax.jit(mapped), *arguments)
    results = calls[backend]()
    traffic = sum(array.nbytes for array in jax.tree.leaves((arguments, results)))
    as_large = jax.device_put(np.ones(traffic // 8, np.float32), device)  # read once, and written once
    calls["copy"] = functools.partial(jax.jit(jnp.negative), as_large)
    return jax.tree.map(lambda y: y[-1], results), milliseconds(calls, 1 if on_cpu else QUEUED)


def judge(case: Case, backend: str, devices: list[Any]) -> dict[str, Any]:
    """What is wrong with the back end's results, if anything, and its times if the case is timed."""
    arguments = arguments_of(case)
    expected = jax.tree.leaves(case.answer(*map(_wide, arguments)))
    with jax.enable_x64(case.dtype in ("float64", "complex128")):
        if case.copies:
            results, times = _timed(case, backend, devices[0], *arguments)
        else:
            rows = jax.NamedSharding(jax.sharding.Mesh(devices, "rows"), jax.P("rows"))
            first = jax.device_put(arguments[0], rows if case.sharded else devices[0])
            results, times = (
                jax.jit(functools.partial(case.run, backend=backend))(first, *arguments[1:]),
                None,
            )
        pairs = zip(jax.device_get(jax.tree.leaves(results)), expected, strict=True)
        faults = [fault for pair in pairs if (fault := mismatch(*pair, case.dtype))]
    return {"fault": "; ".join(faults), "times": times}


def records(name: str, only: str) -> Iterator[dict[str, Any]]:
    backend = BACKENDS[name]
    if reason := backend.why_not():
        yield {"unavailable": reason}
        return
    devices = jax.local_devices(backend=backend.platform)
    yield {"about": f"{backend.describe()}; on {len(devices)} x {devices[0].device_kind}"}
    for case in [*(cases.for_kernels() if backend.platform else ()), *cases.common(len(devices))]:
        if only not in case.name or (devices[0].platform == "tpu" and case.dtype == "float64"):
            continue
        yield {"starting": case.name}
        try:
            yield {"case": case.name} | judge(case, name, devices)
        except Exception as error:
            yield {"case": case.name, "fault": f"{type(error).__name__}: {error}".splitlines()[0]}


def main(name: str, only: str, path: str) -> None:
    with Path(path).open("w") as file:
        for record in records(name, only):
            print(json.dumps(record), file=file, flush=True)
        print(json.dumps({"finished": True}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
