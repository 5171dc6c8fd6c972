"""The classes that files know by name."""

import dataclasses
from collections.abc import Callable
from typing import Any

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]

TYPES: dict[str, type] = {}
NAMES: dict[type, str] = {}
UPGRADES: dict[str, Upgrade] = {}
CHECKS: dict[type, Callable[[Any], object]] = {}
ANY_SHAPE = {"any_shape": True}  # metadata of a field whose saved shape need not be that in `like=`


def register[T: type](
    name: str, *, upgrade: Upgrade = dict, check: Callable[[Any], object] = id
) -> Callable[[T], T]:
    """A class decorator that lets a dataclass or a NamedTuple load without `like=`.

    Files hold `name` and the fields by name, and `load` calls the constructor with them. So the class may
    move, be renamed or gain fields with defaults, but `name` must stay.

    Args:
        name: What files call the class.
        upgrade: For any other change of fields. It gets the fields of every file, old or new, and returns the
            constructor's keyword arguments.
        check: Gets each value that is about to be saved, and raises if its fields would not bring it back.
    """

    def decorate(cls: T) -> T:
        if not (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")):
            raise TypeError(f"{cls.__name__} is neither a dataclass nor a NamedTuple")
        holder = TYPES.get(name, cls)
        if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"the name {name!r} belongs to {holder.__qualname__}; choose another")
        TYPES[name], NAMES[cls], UPGRADES[name], CHECKS[cls] = cls, name, upgrade, check
        return cls

    return decorate


def fields_of(value: Any) -> dict[str, Any]:
    """What to save of a registered value. A frozen class derives the fields that its constructor lacks."""
    if not dataclasses.is_dataclass(value):
        return value._asdict()
    frozen = value.__dataclass_params__.frozen  # type: ignore[union-attr]
    names = [field.name for field in dataclasses.fields(value) if field.init or not frozen]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def held_to_template(value: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Those of a template's fields that a file's must agree with."""
    own = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {
        name: item
        for name, item in fields.items()
        if name not in [f.name for f in own if f.metadata == ANY_SHAPE]
    }


def construct(name: str, fields: dict[str, Any]) -> Any:
    """The inverse of `fields_of`."""
    cls = TYPES[name]
    later = [f.name for f in dataclasses.fields(cls) if not f.init] if dataclasses.is_dataclass(cls) else []
    value = cls(**{key: item for key, item in fields.items() if key not in later})
    for key in fields.keys() & later:
        object.__setattr__(value, key, fields[key])
    return value
