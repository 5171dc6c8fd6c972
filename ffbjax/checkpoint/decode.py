"""The header's nodes as a tree again, held to a template. Where there is none, the template is `...`."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ffbjax import checks
from ffbjax.checkpoint import parts, registry
from ffbjax.checkpoint.encode import Encoder, contains, holds_arrays

_ADVICE = "build like= as the saved tree was built, or pass strict=False to let like= decide"


class Decoder:
    """Decodes one file's tree."""

    need_like: tuple[str, ...] = ("pytree", "object")

    def __init__(self, arrays: dict[str, Any], strict: bool) -> None:
        self._arrays, self._strict = arrays, strict
        self._leaves: dict[str, Any] = {}  # by entry, since many nodes may refer to one
        self._mutable: dict[int, Any] = {}  # the NNX objects made so far
        self._changes = 0  # of values from the template's: an object with none is the template's own

    def decode(self, node: Any, like: Any, where: str = "tree", *, mode: str = "tree") -> Any:
        """The value of a node. `mode` is "setting" within a setting, or else "object" within an object."""
        kind = node["type"] if isinstance(node, dict) else None
        if like is ... and kind == "object" and node["name"] == "Ellipsis":
            return ...
        if like is ... and (kind in self.need_like or (kind and "settings" in node)):
            what = f"{kind} {node.get('name', 'with a function')}"
            raise ValueError(f"{where} is the {what}; pass like=, a tree of the same structure")
        if kind == "shared":
            self._changes += 1
            return self._mutable.get(node["id"], like)
        is_fixed = kind == "object" or mode == "setting"
        if kind == "cycle" or (is_fixed and not self._strict and not holds_arrays(node)):
            return like
        if kind and "items" in node:
            return self._container(node, like, where, "setting" if "cyclic" in node else mode)

        leaf = self._leaf(node) if kind else node
        if mode == "setting" and not holds_arrays(node):
            if parts.of(like) or not (identical(leaf, like) or np.array_equal(leaf, like)):
                raise mismatch(repr(leaf), outline(like) if parts.of(like) else repr(like), where, mode)
            return like
        if like is not ... and outline(leaf) != outline(like):
            raise mismatch(outline(leaf), outline(like), where, "tree")
        self._changes += mode != "tree" and not identical(leaf, like)
        return _placed(leaf, like)

    def _leaf(self, node: dict[str, Any]) -> Any:
        if node["type"] in ("float", "complex"):
            return (float if node["type"] == "float" else complex)(node["value"])
        if (entry := node["entry"]) not in self._leaves:
            self._leaves[entry] = self._array(node, self._arrays[entry])
        return self._leaves[entry]

    def _array(self, node: dict[str, Any], array: np.ndarray) -> Any:
        if "dtype" in node:
            array = array.view(jnp.dtype(node["dtype"]))
        if node["type"] == "key":
            return jax.random.wrap_key_data(jnp.asarray(array), impl=node["impl"])
        # Without jax_enable_x64 a JAX array would round 64-bit values, so those stay with NumPy.
        if node["type"] != "jax" or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            return array[()] if node["type"] == "scalar" else array
        if (
            node.get("weak")
            and (weak := jnp.full(array.shape, array.dtype.type().item())).dtype == array.dtype
        ):
            return weak.at[...].set(array)
        return jnp.asarray(array)

    def _container(self, node: dict[str, Any], like: Any, where: str, mode: str) -> Any:
        kind = node["type"]
        keys = [self.decode(key, ...) for key in node.get("keys", range(len(node["items"])))]
        nodes = dict(zip(keys, node["items"], strict=True))
        template = parts.Parts(node) if like is ... else self._template(node, keys, like, where, mode)
        mode = "object" if kind == "object" and mode == "tree" else mode
        if kind == "registered":
            return self._registered(node["name"], nodes, like, template.items, where, mode)

        shell = object.__new__(type(like)) if parts.is_nnx(like, "Pytree") else None
        if shell is not None and "id" in node:  # its parts may refer to it before it is whole
            self._mutable[node["id"]] = shell
        before = self._changes
        items = {
            key: self.decode(item, template.items.get(key, ...), f"{where}[{key!r}]", mode=mode)
            for key, item in nodes.items()
        }
        settings = self._settings(node, template, where, mutable=shell is not None)
        self._changes += parts.is_nnx(like)  # the template's own would change as the result is trained
        if (kind == "object" or mode == "setting") and self._changes == before:
            return like
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(items.values())
        if kind == "defaultdict":
            factory = (
                settings["default_factory"] if settings else parts.FACTORIES.get(node.get("factory", ""))
            )
            return collections.defaultdict(factory, items)
        if kind in parts.DICTS:
            return parts.DICTS[kind](items)

        value = template.build(items, settings)
        if shell is not None:
            vars(shell).update(vars(value))
            value = shell
        return self._tied(node, like, value) if parts.is_nnx(like) else value

    def _template(
        self, node: dict[str, Any], keys: list[Any], like: Any, where: str, mode: str
    ) -> parts.Parts:
        """The parts of `like`, which must be the same kind of thing as the node."""
        kind = node["type"]
        template = parts.of(like, named=node.get("named", False))
        if kind == "pytree" and type(like) not in (dict, list, tuple, type(None)):
            template = parts.of_pytree(like)  # also what was saved before it had a type or a name of its own
        if template is None or not _same_kind(node, template.node):
            raise mismatch(_title(node), outline(like), where, mode)
        # The name of a class that only holds data may change. That of a model says what it computes.
        is_model = kind == "pytree" and (callable(like) or parts.is_nnx(like))
        if self._strict and (kind == "object" or is_model) and not self._same_name(node, template.node):
            saved, other = (part.get("origin", part["name"]) for part in (node, template.node))
            raise mismatch(saved, other, where, "setting")
        if kind != "registered" and set(keys) != set(template.items):
            saved, other = (f"keyed by {sorted(part, key=str)}" for part in (keys, template.items))
            raise mismatch(saved, other, where, mode)
        return template

    def _settings(
        self, node: dict[str, Any], template: parts.Parts, where: str, mutable: bool
    ) -> dict[str, Any]:
        settings = {}
        for name, setting in node.get("settings", {}).items():
            like = template.settings.get(name)
            if mutable and type(like) in parts.SCALARS and type(setting) in parts.SCALARS:
                settings[name] = setting  # such as the flags that `eval` sets
            elif name in template.settings:
                settings[name] = self.decode(setting, like, f"{where}.{name}", mode="setting")
            elif holds_arrays(setting) or (self._strict and "origin" not in node):  # functions change inside
                raise mismatch("a setting", "missing", f"{where}.{name}", "setting")
        return settings

    def _registered(
        self, name: str, nodes: dict[str, Any], like: Any, likes: dict[str, Any], where: str, mode: str
    ) -> Any:
        if name not in registry.TYPES:
            raise ValueError(f"{where} has the unknown type {name}; upgrade ffbjax, or register the type")
        if mode != "setting" and like is not ... and not jax.tree.leaves(like):  # static, as a net is
            likes = {key: item for key, item in likes.items() if contains(nodes.get(key), *self.need_like)}
        likes, fields, misfits = registry.held_to_template(like, likes), {}, set()
        for key, node in nodes.items():
            try:
                fields[key] = self.decode(node, likes.get(key, ...), f"{where}[{key!r}]", mode=mode)
            except ValueError:
                if registry.UPGRADES[name] is dict or contains(node, *self.need_like):
                    raise
                fields[key] = self.decode(node, ..., f"{where}[{key!r}]")
                misfits.add(key)
        upgraded = registry.UPGRADES[name](dict(fields))
        for key in misfits & upgraded.keys():  # these must fit now
            encoder = Encoder()
            node = encoder.encode(upgraded[key])
            decoder = Decoder(encoder.arrays, self._strict)
            upgraded[key] = decoder.decode(node, likes[key], f"{where}[{key!r}]", mode=mode)
        try:
            return registry.construct(name, upgraded)
        except TypeError as error:
            raise ValueError(f"{where} may be of a newer format ({error}); upgrade ffbjax") from None

    def _tied(self, node: dict[str, Any], like: Any, value: Any) -> Any:
        """The one object that stands for an NNX object, however often it is used."""
        return self._mutable.setdefault(node["id"], value)

    def _same_name(self, saved: dict[str, Any], other: dict[str, Any]) -> bool:
        return saved.get("origin", saved["name"]) == other.get("origin", other["name"])


def _placed(leaf: Any, like: Any) -> Any:
    """The leaf on the devices that its counterpart is committed to."""
    is_placed = isinstance(like, jax.ShapeDtypeStruct) or (isinstance(like, jax.Array) and like.committed)
    if not is_placed or like.sharding is None:
        return leaf
    if isinstance(leaf, np.ndarray) and jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        raise ValueError(f"an array of {leaf.dtype} would be rounded on a device; turn on jax_enable_x64")
    mesh = getattr(like.sharding, "mesh", None)
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return jax.device_put(leaf, like.sharding)
    is_current = not mesh.empty and mesh == jax.sharding.get_abstract_mesh()  # as from `jax.eval_shape`
    return jax.device_put(leaf, like.sharding.spec) if is_current else leaf


def identical(leaf: Any, like: Any) -> bool:
    if not isinstance(leaf, jax.Array | np.ndarray) or not isinstance(like, jax.Array | np.ndarray):
        return type(leaf) is type(like) and (leaf is like or repr(leaf) == repr(like))
    if checks.is_key(leaf):
        leaf, like = jax.random.key_data(leaf), jax.random.key_data(like)
    return np.asarray(leaf).tobytes() == np.asarray(like).tobytes()


def _same_kind(saved: dict[str, Any], other: dict[str, Any]) -> bool:
    return saved["type"] == other["type"] and (
        saved["type"] != "registered" or saved["name"] == other["name"]
    )


def _title(node: dict[str, Any]) -> str:
    return f"a {node.get('name', node['type'])}"


def outline(value: Any) -> str:
    """What must agree between a saved leaf and its counterpart in `like`."""
    if opened := parts.of(value):
        return _title(opened.node)
    if hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, bool | int | float | complex):  # jit turns these into arrays: either may stand here
        return f"{jax.dtypes.canonicalize_dtype(type(value))}[]"
    return f"a {type(value).__name__}"


def mismatch(saved: str, other: str, where: str, mode: str) -> ValueError:
    advice = f"; {_ADVICE}" if mode == "setting" else ""
    return ValueError(f"{where} is {saved} in the file, but {other} in like={advice}")
