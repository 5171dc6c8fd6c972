"""A tree as the header's nodes and the archive's arrays. docs/saving.md has the format."""

import math
from typing import Any

import jax
import numpy as np

from ffbjax import checks
from ffbjax.checkpoint import parts, registry

DEEPEST = 200  # levels of nesting; `load` recurses, and Python allows it about half as many again
LONGEST_DTYPE = 2**15  # characters that describe a structured array


class Encoder:
    """Encodes one tree, and gathers its `arrays`."""

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self._open: dict[int, dict[str, Any]] = {}  # the nodes being encoded, by their value's id
        self._mutable: dict[int, tuple[int, Any]] = {}  # each NNX object's number, by its id
        self._leaves: dict[int, tuple[Any, Any]] = {}  # each array's node, by its id, so that it is held once

    def encode(self, value: Any, where: str = "tree", *, inside: bool = False) -> Any:
        """The node for `value`. Any object will do `inside` a function, an object or a static field."""
        try:
            opened = parts.of(value)
        except TypeError as error:
            raise TypeError(f"cannot save {where}: {error}; save its arrays in a dict") from None
        if opened is None:
            return self._leaf(value, where)
        if len(self._open) == DEEPEST:
            raise TypeError(f"cannot save {where[:40]}..., which nests over {DEEPEST} deep; flatten it")
        node = dict(opened.node)
        if node["type"] == "registered":
            registry.CHECKS[type(value)](value)
        if node["type"] == "object" and not (inside or _stands_alone(value, opened)):
            raise TypeError(
                f"cannot save {where}, of type {type(value).__name__}; "
                "use arrays, numbers, strings and pytrees of them"
            )
        if parts.is_nnx(value):
            if id(value) in self._mutable:
                return {"type": "shared", "id": self._mutable[id(value)][0]}
            node["id"] = len(self._mutable)
            self._mutable[id(value)] = node["id"], value
        elif id(value) in self._open:
            self._open[id(value)]["cyclic"] = True
            return {"type": "cycle"}

        self._open[id(value)] = node
        inside |= node["type"] == "object"
        if node["type"] not in ("list", "tuple"):
            node["keys"] = [self.encode(key, f"a key of {where}") for key in opened.items]
        node["items"] = [
            self.encode(x, f"{where}[{key!r}]", inside=inside) for key, x in opened.items.items()
        ]
        for name, setting in opened.settings.items():
            encoded = self.encode(setting, f"{where}.{name}", inside=True)
            node.setdefault("settings", {})[name] = encoded
            if opened.sealed and holds_arrays(encoded):
                raise TypeError(
                    f"cannot save {where}: load could not put back the arrays in its {name}; "
                    "save them beside it, or pass them as arguments of functools.partial"
                )
        del self._open[id(value)]
        if "cyclic" in node and (not inside or holds_arrays(node)):
            raise TypeError(f"cannot save {where}, which contains itself; save its arrays in a dict")
        return node

    def _leaf(self, value: Any, where: str) -> Any:
        if type(value) is complex or (type(value) is float and not math.isfinite(value)):
            return {"type": type(value).__name__, "value": repr(value)}
        if type(value) in parts.SCALARS:
            return value
        if isinstance(value, jax.ShapeDtypeStruct):
            raise TypeError(f"cannot save {where}, a shape with no values; use it as like= in load")
        if id(value) not in self._leaves:
            self._leaves[id(value)] = self._array(value, where), value
        return self._leaves[id(value)][0]

    def _array(self, value: Any, where: str) -> dict[str, Any]:
        node: dict[str, Any] = {"type": "numpy", "entry": str(len(self.arrays))}
        if isinstance(value, jax.Array):
            node["type"] = "jax"
            if checks.is_key(value):
                node |= {"type": "key", "impl": str(jax.random.key_impl(value))}
                value = jax.random.key_data(value)
            elif value.weak_type:
                node["weak"] = True
        elif isinstance(value, np.generic):
            node["type"] = "scalar"
        if value.dtype.hasobject or np.ma.isMaskedArray(value):
            raise TypeError(f"cannot save {where}, an array of objects or with a mask; use plain numbers")
        array = np.asarray(value)
        if array.dtype.isbuiltin == 2:  # not NumPy's own, as bfloat16 is not: npz would forget the dtype
            node["dtype"] = array.dtype.name
            array = array.view(f"u{array.itemsize}")
        description = np.lib.format.dtype_to_descr(array.dtype)
        if len(repr(description)) > LONGEST_DTYPE or np.lib.format.descr_to_dtype(description) != array.dtype:
            raise TypeError(
                f"cannot save {where}: NumPy's format cannot hold its dtype; save its fields apart"
            )
        self.arrays[node["entry"]] = array
        return node


def contains(node: Any, *kinds: str) -> bool:
    """Whether a node, or one within it, has one of these types."""
    if not isinstance(node, dict):
        return False
    inner = [*node.get("items", ()), *node.get("settings", {}).values()]
    return node["type"] in kinds or any(contains(part, *kinds) for part in inner)


def holds_arrays(node: Any) -> bool:
    return contains(node, "jax", "numpy", "key", "shared")


def _stands_alone(value: Any, opened: parts.Parts) -> bool:
    """Whether an object may be a leaf: a function, a model, or a marker such as `eqx.nn.Shared` leaves."""
    is_marker = getattr(value, "__dict__", None) == {} and not (opened.items or opened.settings)
    return (
        callable(value) or parts.is_nnx(value) or (is_marker and opened.node["name"] == type(value).__name__)
    )
