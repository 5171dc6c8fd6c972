"""Keeping the devices of a mesh, and the processes that own them, on the same values."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from ffbjax import checks

Mesh = jax.sharding.Mesh | None


def everywhere(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """The function, run by every device of the mesh on the same arguments. Only arrays are passed as such."""
    if mesh is None:
        return function

    def call(*args: PyTree) -> Any:
        leaves, structure = jax.tree.flatten(args)

        def on_arrays(*arrays: Any) -> Any:
            supply = iter(arrays)
            filled = [next(supply) if checks.is_array(x) else x for x in leaves]
            return function(*jax.tree.unflatten(structure, filled))

        # Unchecked, or a loss with a scan inside would have to declare which of its values vary by device.
        mapped = jax.shard_map(on_arrays, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        return mapped(*checks.arrays_in(leaves))

    return call


def as_if_everywhere(mesh: jax.sharding.Mesh) -> AbstractContextManager[Any]:
    """Trace as under `everywhere`."""
    manual = dict.fromkeys(mesh.axis_names, jax.sharding.AxisType.Manual)
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh.update_axis_types(manual))


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    """A copy of the tree's arrays on every device. JAX checks that all processes hold the same ones."""
    if mesh is None:
        return tree
    return jax.tree.map(
        lambda x: _put(x, jax.NamedSharding(mesh, jax.P())) if checks.is_array(x) else x, tree
    )


def placed_like(tree: PyTree, like: PyTree) -> PyTree:
    """The arrays of `tree`, each on the devices that its counterpart is committed to."""
    return jax.tree.map(lambda x, like: _put(x, like.sharding if _is_committed(like) else None), tree, like)


def _put(leaf: Any, sharding: Any) -> jax.Array:
    if checks.is_key(leaf):  # only numbers can go to other processes
        return jax.random.wrap_key_data(
            _put(jax.random.key_data(leaf), sharding), impl=jax.random.key_impl(leaf)
        )
    return jax.device_put(np.asarray(leaf) if isinstance(leaf, np.generic) else leaf, sharding)


def placement(arrays: list[Any]) -> Hashable:
    """All that `jit` reads to decide where a program on these arrays runs, and how they are laid out."""
    shardings = [x.sharding if _is_committed(x) else None for x in arrays]
    if len(distinct := {*filter(None, shardings)}) == 1 and all(x.is_fully_replicated for x in distinct):
        shardings = [*distinct]  # the others will be put there too
    return jax.lax.add(0, 0).sharding, *shardings  # the first is where JAX works by default


def _is_committed(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed


def on_cpu(tree: PyTree) -> bool:
    """Whether a program on this tree's arrays runs on CPUs."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return all(
        device.platform == "cpu" for device in next(filter(_is_committed, arrays), arrays[0]).devices()
    )


def shared_mesh(tree: PyTree) -> Mesh:
    """The mesh of any array in `tree` that other processes hold a part of."""
    arrays = filter(_is_committed, jax.tree.leaves(tree))
    return next((x.sharding.mesh for x in arrays if not x.is_fully_addressable), None)


def leads(mesh: Mesh) -> bool:
    """Whether this is the process that decides and writes for the mesh."""
    return mesh is None or mesh.devices.flat[0].process_index == jax.process_index()


def agree(tree: PyTree, mesh: Mesh) -> PyTree:
    """The leading process's `tree`. Clocks and disks differ between processes, but the run must not."""
    if mesh is None:
        return tree
    return multihost_utils.broadcast_one_to_all(jax.tree.map(np.asarray, tree), is_source=leads(mesh))


def least(values: list[int], mesh: Mesh) -> list[int]:
    """Each value's minimum over the processes."""
    if mesh is None:
        return values
    return multihost_utils.process_allgather(np.array(values, np.int32)).min(axis=0).tolist()


def local(tree: PyTree, mesh: Mesh) -> PyTree:
    """This process's own copy of a replicated `tree`, on which it can compute without the others."""
    if mesh is None:
        return tree
    return jax.tree.map(
        lambda x: x.addressable_data(0) if _is_committed(x) and x.is_fully_replicated else x, tree
    )
