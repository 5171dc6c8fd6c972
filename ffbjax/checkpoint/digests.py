"""Short stand-ins for values that a file need only recognise. Files hold them, so no recipe may change."""

import hashlib
import re

import jax
import numpy as np
from jaxtyping import PyTree

from ffbjax import checks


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


def describe(value: object) -> str:
    """An object's class and attributes, without the addresses that differ between processes."""
    fields = ", ".join(f"{name}={item!r}" for name, item in sorted(vars(value).items()))
    arrays = checks.arrays_in(vars(value))
    return re.sub(r" at 0x\w+", "", f"{type(value).__name__}({fields})") + (digest(arrays) if arrays else "")
