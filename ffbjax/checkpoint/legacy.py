"""Every reader of an older format: 1, which ffbjax 0.1 wrote, and 2, which 0.2 wrote."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ffbjax.checkpoint import decode
from ffbjax.checkpoint.digests import describe
from ffbjax.checkpoint.encode import Encoder, holds_arrays
from ffbjax.checkpoint.registry import register


class _Format2(decode.Decoder):
    """A user's function had hashes of its bytecode, and an `origin` that named its module."""

    def _same_name(self, saved: dict[str, Any], other: dict[str, Any]) -> bool:
        return saved["name"] == other["name"] if "code" in saved else super()._same_name(saved, other)


class _Format1(decode.Decoder):
    """A callable was only a name, a container's name was not checked, and NNX objects were copied."""

    need_like = (*decode.Decoder.need_like, "function")

    def decode(self, node: Any, like: Any, where: str = "tree", *, mode: str = "tree") -> Any:
        if like is ... or not (isinstance(node, dict) and node["type"] == "function"):
            return super().decode(node, like, where, mode=mode)
        if not self._strict:
            return like
        other = getattr(like, "__name__", type(like).__name__) if callable(like) else decode.outline(like)
        if node["name"] != other:
            raise decode.mismatch(f"the function {node['name']}", other, where, "setting")
        with contextlib.suppress(TypeError):  # arrays that are out of reach
            if not holds_arrays(Encoder().encode(like, where)):
                return like
        raise ValueError(
            f"{where} holds arrays, and ffbjax 0.1 saved none from inside a callable; "
            "pass strict=False to keep those of like="
        )

    def _same_name(self, saved: dict[str, Any], other: dict[str, Any]) -> bool:
        return True

    def _tied(self, node: dict[str, Any], like: Any, value: Any) -> Any:
        """Equal copies of what is one object in `like` become one."""
        first = self._mutable.setdefault(id(like), value)
        return first if all(map(decode.identical, jax.tree.leaves(first), jax.tree.leaves(value))) else value


DECODERS: dict[int, type[decode.Decoder]] = {1: _Format1, 2: _Format2}


def _record(name: str, fields: str) -> type:
    return register(name)(collections.namedtuple(name.replace(".", "_"), fields))


# Types that only old files hold.
_record("training.Saved", "params opt_state state step")
_record("search.Mirrored.Memory", "reach velocity path average log_shape log_gain")
_record("search.Mirrored.Control", "phase successes level step window idle")
_record("search.Mirrored.Groups", "of members")
_SECOND_MEMORY = _record(
    "search.Mirrored.Memory.2",
    "velocity path trail age ratio largest repeatable control groups columns one_sided short",
)


def search_state(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `search.State`. It had a planned length, and in format 2 its loss as float64 bits."""
    fields.pop("generations", None)
    if (bits := fields.pop("loss_bits", None)) is not None:
        exact, loss = np.array(bits, "<u4").view("<f8")[..., 0], np.nan_to_num(fields["loss"], posinf=0)
        fields["remainder"] = float(exact) - float(loss) if exact.ndim == 0 and exact else 0.0
    if isinstance(fields["memory"], _SECOND_MEMORY):
        fields["memory"] = {"version 2": jax.tree.leaves(fields["memory"])}
    return fields


def run(
    read: Callable[..., Any], version: int, settings: dict[str, Any], model: Any, start: Any
) -> dict[str, Any]:
    """The entries of today's file of a run, from those of an older one. A `state` may lack any field.

    Args:
        read: `Archive.read`.
        version: The file's format.
        settings: Those of the call that is to resume it.
        model: That call's `Model`. The file has its params only in the user's form.
        start: That call's first state.
    """
    saved = read("settings")
    if ("strategy" in saved) != ("strategy" in settings):
        raise ValueError("it is of another kind of training")
    model = model.split(read("state", "params", like=model.join(model.weights), strict=False))
    narrow = [x for x in model.weights if x.dtype.itemsize < 4]
    content = {"settings": saved, "functions": {}, "names": {}, "history": read("history")}
    if "strategy" in saved:
        vector = np.concatenate([np.ravel(x).astype(start.params.dtype) for x in model.weights])
        content |= {"weights": [vector], "state": {}, "aux": [], "monitor": None}
        return content | (_search_1(read, settings) if version == 1 else _search_2(read, bool(narrow)))

    state = {
        "opt_state": read("state", "opt_state"),
        "state": read("state", "state"),
        "carried": model.carried,
    }
    content |= {"weights": model.weights, "state": state, "aux": read("aux"), "probes": read("probe")}
    if narrow:  # the optimiser then worked in the weights' own dtype
        saved["opt_state"], content["probes"] = settings["opt_state"], content["probes"][:1]
        if len(old := state["opt_state"]) == len(start.opt_state):
            state["opt_state"] = [x.astype(new.dtype) for x, new in zip(old, start.opt_state, strict=True)]
        state["masters"] = [x.astype(np.float32) for x in narrow]
    _, all_finite = read("more")
    return content | {"monitor": [np.int32(not all_finite)]}


def _search_1(read: Callable[..., Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Strategies remembered other things, and `Mirrored()` held sizes where it now has None."""
    saved, sizes = read("settings"), {"sigma": 0.3, "rate": 0.1}
    unset = [
        n
        for n in sizes
        if getattr(saved["strategy"], n, None) == sizes[n] and f"{n}=None" in settings["strategy"]
    ]
    strategy = describe(dataclasses.replace(saved["strategy"], **dict.fromkeys(unset)))
    return {"settings": saved | {"strategy": strategy}, "probes": [np.array([read("probe")])]}


def _search_2(read: Callable[..., Any], narrow: bool) -> dict[str, Any]:
    """Children of 16 bits were scored unrounded, so their losses do not stand, nor do most probes."""
    (probe,), content = read("probe"), {"aux": read("aux")}
    if narrow:
        return content | {"probes": [probe[:2]]}
    state = {name: read("state", name) for name in ("loss", "generation", "centre", "scale", "memory")}
    return content | {"probes": [probe], "state": state, "monitor": read("more")}
