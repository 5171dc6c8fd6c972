"""The proof that a file belongs to the run at hand."""

import functools
import importlib.metadata
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from ffbjax.checkpoint.digests import digest
from ffbjax.run.model import Model
from ffbjax.run.tracing import Traced

LOSS = "loss function"


class Probe(NamedTuple):
    """What a function gives at a few points."""

    name: str  # of the function
    values: np.ndarray
    tolerance: np.ndarray

    @classmethod
    def of_losses(cls, losses: ArrayLike | list[Any]) -> "Probe":
        """Losses may differ by rounding, but not by a visible share of their differences from each other."""
        values = np.asarray(losses)
        sizes = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
        spread = np.ptp(finite) if (finite := values[np.isfinite(values)]).size else 0
        rounding = 8 * np.finfo(values.dtype).eps * sizes
        return cls(LOSS, values, rounding + np.minimum(1e-4 * spread, 1e-3 * sizes))


class Identity(NamedTuple):
    """A call of `fit` or `minimize`, as its file knows it."""

    settings: dict[str, Any]  # all that decides the run's course, but for its functions and its length
    functions: dict[str, Traced]
    probe: Callable[[PyTree, int], list[Probe]]  # of the functions, at a state after so many steps
    model: Model
    params: Callable[[PyTree], PyTree]  # those of a state, in the user's form
    init: Callable[..., PyTree] | None = None  # the trainer's, if a run may go on from its params alone


def describe(identity: Identity) -> dict[str, Any]:
    """The entries of a file that the two checks below read, but for the probes."""
    functions = {
        name: {
            "form": digest(re.sub(r"dense<[^>]*>", "", function.code.text)),
            "numbers": digest([function.code.text, function.constants]),
        }
        for name, function in identity.functions.items()
    }
    return {"settings": identity.settings, "functions": functions, "environment": environment()}


@functools.cache
def environment() -> str:
    """What decides the StableHLO that a function lowers to."""
    names = {"ffbjax", "jax", "jaxlib", "optax", "evosax"}
    versions = {
        f"{x.name} {x.version}" for name in names for x in importlib.metadata.distributions(name=name)
    }
    return ", ".join([*sorted(versions), jax.default_backend()])


def check_settings(saved: dict[str, Any], now: dict[str, Any]) -> None:
    for name, value in now["settings"].items():
        if (old := saved["settings"].get(name)) != value:
            raise ValueError(f"it is of a run with {name}={old}, not {value}")


def check_functions(saved: dict[str, Any], now: dict[str, Any], identity: Identity, *at: Any) -> None:
    """Refuse functions that are not the saved ones. `at` are the arguments of `identity.probe`.

    An optimiser must lower to the same program: no probe could find every turn of a schedule. A loss may be
    rewritten, or moved to another back end, and an upgrade may rewrite either. Those must act the same.
    """
    proven = True
    for name, function in identity.functions.items():
        old, new = saved["functions"].get(name), now["functions"][name]
        proven &= old == new and not function.code.calls_python
        if old is None or old == new:
            continue
        if old["form"] == new["form"]:
            raise ValueError(f"it is of a run with another {name}: a number in it has changed")
        if name != LOSS and saved["environment"] == now["environment"]:
            raise ValueError(f"it is of a run with another {name}")
    for probe, values in () if proven else zip(identity.probe(*at), saved["probes"], strict=False):
        found, tolerance = probe.values[: len(values)], probe.tolerance[: len(values)]
        if not np.isclose(found, values, rtol=0, atol=tolerance, equal_nan=True).all():
            raise ValueError(f"it is of a run with another {probe.name}")
