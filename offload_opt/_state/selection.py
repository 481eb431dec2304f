"""Chooses the leaves of state that live on the host."""

import inspect
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Sharding

from offload_opt._compat import HOST, Type
from offload_opt._compiler.analysis.sharding import visible_devices
from offload_opt._flat import Flat, PyTree
from offload_opt._state import owners
from offload_opt._state.options import Options


def can_offload(aval: Type) -> bool:
    """Scalars feed device code, and GPUs cannot hold an empty array on the host."""
    return aval.ndim > 0 and aval.size > 0


def choose(
    options: Options, state: Flat, params: Flat, shardings: Sequence[Sharding | None] | None = None
) -> list[bool]:
    """A flag for each leaf of a state of types. A leaf that is on the host stays there."""
    flags = []
    for aval, is_selected in zip(
        state.arrays, _selected(options.select, state, params), strict=True
    ):
        is_wanted = is_selected and aval.size >= options.min_size
        flags.append(can_offload(aval) and (is_wanted or aval.memory_space == HOST))
    if options.device_budget is None:
        return flags
    sizes = list(map(_bytes_a_device, state.arrays, shardings or [None] * len(flags)))
    room = options.device_budget - sum(n for n, flag in zip(sizes, flags, strict=True) if not flag)
    # One parameter's leaves stay together where they can: split up, they save no traffic.
    families: dict[object, list[int]] = {}
    for index, owner in enumerate(owners.find(state, params)):
        if flags[index] and state.arrays[index].memory_space != HOST:
            families.setdefault(("leaf", index) if owner is None else owner, []).append(index)
    # The largest that fits comes back to the device first: whole families, and then single leaves.
    singles = [[index] for family in families.values() for index in family]
    for groups in (list(families.values()), singles):
        for group in sorted(groups, key=lambda g: -sum(sizes[index] for index in g)):
            needed = sum(sizes[index] for index in group if flags[index])
            if needed <= room:
                room -= needed
                for index in group:
                    flags[index] = False
    return flags


def _bytes_a_device(aval: Type, sharding: Sharding | None) -> float:
    """Without a sharding, the least that it can be, so that what `init` kept still fits."""
    if sharding is None:
        mesh = aval.sharding.mesh
        hidden = visible_devices(aval) // math.prod(mesh.shape[a] for a in mesh.explicit_axes)
        shape = aval.sharding.shard_shape(aval.shape) if mesh.explicit_axes else aval.shape
        return math.prod(shape) * aval.dtype.itemsize / hidden
    return math.prod(sharding.shard_shape(aval.shape)) * aval.dtype.itemsize


def _selected(select: PyTree, state: Flat, params: Flat) -> list[bool]:
    if select is None or not state.arrays:
        return [True] * len(state.arrays)
    if callable(select) and jax.tree_util.all_leaves([select]):
        if _takes_path_and_leaf(select):
            return [
                can_offload(aval)
                and bool(select(path, jax.ShapeDtypeStruct(aval.shape, aval.dtype)))
                for path, aval in state.items()
            ]
        select = select(params.tree())
    if (mask := _broadcast_mask(select, params)) is not None:
        return [any(mask) if owner is None else mask[owner] for owner in owners.find(state, params)]
    if (mask := _broadcast_mask(select, state)) is not None:
        return mask
    if not params.arrays:
        return [True] * len(state.arrays)
    raise ValueError(
        "select must be a pytree of booleans that is a prefix of the parameters or of the state, "
        f"or a function of (path, leaf). Got {select!r:.200} for parameters "
        f"{params.structure!s:.200}."
    )


def _takes_path_and_leaf(fn: Callable[..., object]) -> bool:
    try:
        inspect.signature(fn).bind(None, None)
    except TypeError:
        return False
    return True


def _broadcast_mask(mask: PyTree, flat: Flat) -> list[bool] | None:
    if not all(isinstance(leaf, bool | np.bool_) for leaf in jax.tree.leaves(mask)):
        return None
    try:
        by_path = dict(Flat.of(jax.tree.broadcast(mask, flat.tree()), (bool,)).items())
    except (TypeError, ValueError):
        return None
    return [bool(by_path.get(path, False)) for path in flat.paths]
