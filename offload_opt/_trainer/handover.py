"""Takes the user's arrays over, and puts them where a step wants them."""

import collections
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from offload_opt._flat import Flat, PyTree
from offload_opt._state import capacity, checks, known
from offload_opt._state.transfers import put, snapshot

_COPIED = 2**28
"""Up to this many bytes of JAX arrays are copied. For more, a second copy may not fit."""


def mesh_for(tree: PyTree) -> Mesh:
    """That of the arrays, or the current one. Else one device, or across processes all of them."""
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(tree))
    meshes = [x.mesh for x in shardings if isinstance(x, NamedSharding)]
    for mesh in (*meshes, jax.sharding.get_mesh()):
        if isinstance(mesh, Mesh) and not mesh.empty:
            return mesh
    if jax.process_count() > 1:
        return Mesh(np.array(jax.devices()), ("data",))
    bound = (x for x in _jax_arrays(tree) if x.committed)
    devices = [d for x in bound for d in x.devices() if d.platform == jax.default_backend()]
    return Mesh(np.array([*devices, *jax.devices()][:1]), ("data",))


def is_large(tree: PyTree) -> bool:
    return sum(x.nbytes for x in _jax_arrays(tree)) > _COPIED


def released_bytes(tree: PyTree, mesh: Mesh) -> int:
    """What `take` frees, or reuses, of each device."""
    device = mesh.local_devices[0]
    held = (x for x in _jax_arrays(tree) if device in x.devices() and not known.is_on_host(x))
    return sum(map(capacity.shard_bytes, held)) if is_large(tree) else 0  # pyright: ignore[reportArgumentType]


def require_like(tree: PyTree, targets: PyTree, name: str) -> None:
    found, wanted = Flat.of(tree, ()), Flat.of(targets, ())
    if difference := checks.first_difference(found, wanted, name, dtypes=False):
        raise ValueError(f"These are not the arrays that the Trainer was made for: {difference}.")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in found.arrays):
        raise TypeError(f"{name} must hold arrays with values, and has a ShapeDtypeStruct.")


def take(tree: PyTree, targets: PyTree, *, consumes: bool, is_donated: bool) -> PyTree:
    """`tree`, placed as `targets` say. If it `consumes` them, the user's arrays may be deleted.

    What `is_donated` to a step later shares no buffer with an array that the user keeps.
    """
    pairs = list(zip(jax.tree.leaves(tree), jax.tree.leaves(targets), strict=True))
    capacity.require_room(target for x, target in pairs if not known.is_on_host(x))
    uses = collections.Counter(id(x) for x, _ in pairs)
    placed = []
    for x, target in pairs:
        uses[id(x)] -= 1
        is_last_use = consumes and not uses[id(x)]
        if not _is_there(x, target):
            placed.append(jax.block_until_ready(put(x, target)))
            if is_last_use and isinstance(x, jax.Array):
                x.delete()
            continue
        if is_donated and not is_last_use:
            x = _copy(x)
        placed.append(_relabelled(x, target))
    return jax.tree.structure(targets).unflatten(placed)


def copied_if_small(tree: PyTree) -> PyTree:
    """For arrays that are in place already, and that a step will donate."""
    if is_large(tree):
        return tree
    return jax.tree.map(lambda x: _copy(x) if isinstance(x, jax.Array) else x, tree)


def _copy(x: jax.Array) -> Any:
    return snapshot(x) if known.is_on_host(x) else x.copy()


def _is_there(x: Any, target: jax.ShapeDtypeStruct) -> bool:
    is_alike = isinstance(x, jax.Array) and x.dtype == target.dtype
    return is_alike and x.sharding.is_equivalent_to(target.sharding, x.ndim)


def _relabelled(x: Any, target: jax.ShapeDtypeStruct) -> jax.Array:
    """The same buffers, under the target's own sharding."""
    if x.sharding != target.sharding:
        parts = [shard.data for shard in x.addressable_shards]
        x = jax.make_array_from_single_device_arrays(x.shape, target.sharding, parts)
    return put(x, target)


def _jax_arrays(tree: PyTree) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
