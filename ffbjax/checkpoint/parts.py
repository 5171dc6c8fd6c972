"""Taking containers, models and functions apart, one level at a time, and putting them together again."""

import collections
import contextlib
import copy
import copyreg
import dataclasses
import dis
import enum
import functools
import io
import itertools
import sys
import threading
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from ffbjax import checks
from ffbjax.checkpoint import registry
from ffbjax.checkpoint.digests import digest

SCALARS = (type(None), bool, int, float, complex, str)
DICTS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": collections.defaultdict,
}
FACTORIES = {"None": None} | {kind.__name__: kind for kind in (*SCALARS[1:], dict, list, set, tuple)}

# These say where a model runs, not what it computes.
_LOCKS = type(threading.Lock()), type(threading.RLock())
_RESOURCES = (jax.Device, jax.sharding.Mesh, jax.sharding.Sharding, io.IOBase, *_LOCKS)
_PLACEMENT = ("hijax", "mesh", "ref", "sharding", "eager_sharding", "out_sharding", "sharding_names")


@dataclasses.dataclass(frozen=True)
class Parts:
    """One level of a value.

    Attributes:
        node: What the header says of the value itself.
        items: The parts that come back from the file.
        settings: The parts that must agree with the template's. Only the arrays in them come back.
        build: Makes a value like this one from other items and settings.
        sealed: Whether `build` is unable to change the settings.
    """

    node: dict[str, Any]
    items: dict[Any, Any] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    build: Callable[[dict[Any, Any], dict[str, Any]], Any] = lambda items, settings: None
    sealed: bool = False


def of(value: Any, *, named: bool | None = None) -> Parts | None:
    """A value's parts, or None for a number, a string, an array or None. For `named`, see `_function`."""
    kind = type(value)
    if kind in SCALARS or isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return None
    if kind in registry.NAMES:
        return Parts({"type": "registered", "name": registry.NAMES[kind]}, registry.fields_of(value))
    if kind in (list, tuple):
        return Parts({"type": kind.__name__}, dict(enumerate(value)))
    if kind not in DICTS.values():
        return of_pytree(value) or _object(value, named)
    if not all(map(_is_key, value)):
        return _object(value)
    if kind is not collections.defaultdict:
        return Parts({"type": kind.__name__}, dict(value))
    for name, factory in FACTORIES.items():
        if value.default_factory is factory:
            return Parts({"type": kind.__name__, "factory": name}, dict(value))
    return Parts({"type": kind.__name__}, dict(value), {"default_factory": value.default_factory})


def of_pytree(value: Any) -> Parts | None:
    """A container as JAX sees it. Its static fields are its settings."""
    visits = itertools.count()
    treedef: Any
    pairs, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda _: next(visits) > 0)
    if (data := treedef.node_data()) is None:
        return None
    keys = [jax.tree_util.keystr(path, simple=True) for path, _ in pairs]
    keys = keys if len(set(keys)) == len(keys) else [str(index) for index in range(len(keys))]
    node = {"type": "pytree", "name": type(value).__name__}
    items = {key: item for key, (_, item) in zip(keys, pairs, strict=True)}

    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    if is_nnx(value, "Pytree"):
        fields = [name for name in vars(value) if name in items or not name.startswith("_pytree__")]
    named = bool(fields) and set(keys) <= set(fields) and not is_nnx(value, "Variable")
    if named:
        settings = {name: getattr(value, name, None) for name in fields if name not in items}
    elif is_nnx(value, "Variable"):
        settings = {name: item for name, item in value.get_metadata().items() if name not in _PLACEMENT}
    elif data[1] is value:  # the work of `register_static`
        recipe = _Recipe.of(value)
        settings = {"static": (recipe.arguments[1:], recipe.state, recipe.members, recipe.pairs)}
    else:
        settings = {} if data[1] is None else {"static": data[1]}

    def build(new_items: dict[str, Any], new_settings: dict[str, Any]) -> Any:
        result = treedef.unflatten([new_items[key] for key in keys])
        for name, setting in new_settings.items() if named else ():
            if setting is not settings.get(name, ...):
                result = copy.copy(value) if result is value else result
                object.__setattr__(result, name, setting)
        return result

    return Parts(node, items, settings, build, sealed=not named)


def is_nnx(value: Any, *kinds: str) -> bool:
    """Whether it is a Flax NNX module or variable. Those are mutable, so one used twice must stay one."""
    nnx = sys.modules.get("flax.nnx")
    return isinstance(value, tuple(getattr(nnx, kind, ()) for kind in kinds or ("Pytree", "Variable")))


def _is_key(value: Any) -> bool:
    parts = of(value)
    return not parts or (
        parts.node["type"] in ("tuple", "registered") and all(map(_is_key, parts.items.values()))
    )


def _object(value: Any, named: bool | None = None) -> Parts:
    """Anything that JAX takes for a leaf. No file holds code, so it is rebuilt from the template's."""

    def node(name: str = type(value).__name__) -> dict[str, Any]:
        return {"type": "object", "name": name}

    items: dict[str, Any]
    settings: dict[str, Any]
    if isinstance(value, type | types.ModuleType):
        return Parts(node(value.__name__))
    if isinstance(value, enum.Enum | np.dtype | bytes | PurePath):
        return Parts(node(str(value)))
    serial_number = getattr(sys.modules.get("flax.ids"), "FlaxId", ())  # each Linen module gets a new one
    if isinstance(value, (*_RESOURCES, serial_number)):
        return Parts(node("resource"))
    module, name = _public_name(value) if callable(value) else ("", "")
    if name and _is_library(module):
        return Parts(node(value.__name__) | {"origin": f"{module.partition('.')[0]}.{name}"})
    if isinstance(value, types.FunctionType):
        return _function(value, bool(name) if named is None else named)
    if isinstance(value, types.MethodType):
        items, settings = {"__self__": value.__self__}, {"__func__": value.__func__}
        return Parts(node(), items, settings, lambda i, s: types.MethodType(s["__func__"], i["__self__"]))
    if type(value) is functools.partial:
        items = {"func": value.func, "args": value.args, "keywords": value.keywords}
        return Parts(
            node(), items, {}, lambda i, _: functools.partial(i["func"], *i["args"], **i["keywords"])
        )
    if _is_library(type(value).__module__) and hasattr(value, "__wrapped__"):  # as from `jax.jit`
        return Parts(node("wrapper"), settings={"__wrapped__": value.__wrapped__}, sealed=True)
    if isinstance(value, jax.tree_util.PyTreeDef):
        return Parts(node(), settings={"node": value.node_data(), "children": value.children()}, sealed=True)
    if isinstance(value, set | frozenset | types.MappingProxyType):
        members = dict(value) if isinstance(value, types.MappingProxyType) else sorted(value, key=repr)
        return Parts(node(), settings={"members": members}, sealed=True)

    recipe = _Recipe.of(value)
    if isinstance(recipe.make, str):
        return Parts(node(recipe.make))
    items = {
        name: part for name in ("state", "members", "pairs") if (part := getattr(recipe, name)) is not None
    }
    bare = len(recipe.arguments) == 1 and recipe.arguments[0] is type(value)
    settings = {} if bare else {"arguments": recipe.arguments}
    return Parts(node(), items, settings, lambda i, s: copy.copy(dataclasses.replace(recipe, **i, **s)))


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """An object as `copy` takes it apart. A copy of the recipe is such an object."""

    make: Any
    arguments: tuple[Any, ...] = ()
    state: Any = None
    members: Any = None
    pairs: Any = None

    @classmethod
    def of(cls, value: Any) -> "_Recipe":
        reduce: Any = copyreg.dispatch_table.get(type(value), lambda _: value.__reduce_ex__(4))
        try:
            steps = reduce(value)
        except Exception as error:  # each class refuses in its own way
            raise TypeError(f"a {type(value).__name__} does not show what it holds") from error
        if isinstance(steps, str):
            return cls(steps)
        return cls(*steps[:3], *(part and list(part) for part in steps[3:5]))

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return self.make, self.arguments, self.state, self.members, self.pairs


def _function(function: types.FunctionType, named: bool) -> Parts:
    """Its settings are what it reads from outside: its closure, its defaults and, in user code, globals.

    If its module offers it by name, it is `named`, and like that module's data it belongs to the program.
    Arrays among its globals are then not stored, but only recognised.
    """
    code, module = function.__code__, function.__globals__.get("__name__", "")
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    node: dict[str, Any] = {"type": "object", "name": function.__name__, "origin": function.__name__}
    outer = {}
    if _is_library(module):
        node["origin"] = f"{module.partition('.')[0]}.{code.co_qualname}"
    else:
        outer = {
            name: function.__globals__[name] for name in sorted(_globals_read(code) & {*function.__globals__})
        }
    if named:
        node["named"] = True
        hashes = {name: digest(arrays) for name, item in outer.items() if (arrays := checks.arrays_in(item))}
        outer = hashes | {name: item for name, item in outer.items() if isinstance(item, types.FunctionType)}

    attributes = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    attributes |= {f".{name}": item for name, item in vars(function).items() if not name.startswith("_")}
    settings = outer | attributes
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # an empty cell
            settings[name] = cell.cell_contents

    def build(_: dict[Any, Any], new: dict[str, Any]) -> Any:
        new = {name: item for name, item in new.items() if item is not settings[name]}
        closure = tuple(types.CellType(new[name]) if name in new else cell for name, cell in cells.items())
        changed = {name: new[name] for name in new.keys() & outer.keys() - cells.keys()}
        scope = function.__globals__ | changed if changed else function.__globals__
        result = functools.update_wrapper(types.FunctionType(code, scope, closure=closure), function)
        del result.__wrapped__
        for name, item in attributes.items():
            setattr(result, name.removeprefix("."), new.get(name, item))
        return result

    return Parts(node, {}, settings, build)


def _is_library(module: str) -> bool:
    """Whether a module is installed. Its functions are then known by name, so that files outlast upgrades."""
    folders = PurePath(getattr(sys.modules.get(module), "__file__", None) or "").parts
    return module != "__main__" and (
        module.partition(".")[0] in {"ffbjax", "jax", "jaxlib", *sys.stdlib_module_names}
        or not {"site-packages", "dist-packages"}.isdisjoint(folders)
    )


def _public_name(function: Any) -> tuple[str, str]:
    """A function's module, and its name if the module offers this very one under that name."""
    module = getattr(function, "__module__", None) or ""
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", "")
    found = functools.reduce(
        lambda owner, key: getattr(owner, key, None), name.split("."), sys.modules.get(module)
    )
    return module, name if found is function else ""


def _globals_read(code: types.CodeType) -> set[str]:
    inner = (_globals_read(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}.union(*inner)
