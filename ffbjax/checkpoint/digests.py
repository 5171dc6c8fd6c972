"""Short stand-ins for values that a file need only recognise. Files hold them, so no recipe may change."""

import dataclasses
import hashlib
import re
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ffbjax import checks

ADDED = {"added": True}  # the metadata of a field that a class has gained: as None, it is not described


def digest(tree: PyTree) -> str:
    """A hash of a tree's arrays and strings."""
    hasher = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, str):
            hasher.update(leaf.encode())
            continue
        if isinstance(leaf, jax.Array):
            leaf = jax.random.key_data(leaf) if checks.is_key(leaf) else leaf
            leaf = leaf if leaf.is_fully_addressable else leaf.addressable_data(0)
        array = np.asarray(leaf)
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        hasher.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return f"<hash {hasher.hexdigest()[:16]}>"


def describe(value: Any) -> str:
    """A dataclass's name and attributes, without the addresses that differ between processes."""
    added = {f.name for f in dataclasses.fields(value) if f.metadata == ADDED}
    items = sorted((name, item) for name, item in vars(value).items() if not (name in added and item is None))
    fields = ", ".join(f"{name}={item!r}" for name, item in items)
    arrays = checks.arrays_in(vars(value))
    return re.sub(r" at 0x\w+", "", f"{type(value).__name__}({fields})") + (digest(arrays) if arrays else "")
