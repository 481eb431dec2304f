"""Finds the parameter that each leaf of optimizer state belongs to, and so its sharding."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from offload_opt._compat import DEVICE_KIND, Array, Type
from offload_opt._flat import Flat, Path
from offload_opt._state import known

_SCALES = jax.tree_util.GetAttrKey("scales")
"""In compact state, one for each block of a row."""


def find(state: Flat, params: Flat, *, guess: bool = False) -> list[int | None]:
    """For each state leaf, the position of the parameter whose path is part of its own.

    With `guess`, a leaf without one takes the first parameter of its shape.
    """
    by_path = {path: position for position, path in enumerate(params.paths)}
    by_shape: dict[tuple[int, ...], int] = {}
    for position, x in enumerate(params.arrays if guess else ()):
        by_shape.setdefault(np.shape(x), position)

    def owner(path: Path, leaf: Array) -> int | None:
        for end in range(len(path), -1, -1):
            for start in range(end + 1):
                if path[start:end] in by_path:
                    return by_path[path[start:end]]
        return by_shape.get(np.shape(leaf))

    return [owner(path, leaf) if np.shape(leaf) else None for path, leaf in state.items()]


def replicated_like(sharding: Sharding) -> Sharding:
    """A whole copy, in device memory, on each of the devices of `sharding`."""
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec(), memory_kind=DEVICE_KIND)
    return sharding.with_memory_kind(DEVICE_KIND)


def default_sharding(arrays: Sequence[object]) -> Sharding:
    """Where JAX would put a new array that is computed together with `arrays`."""
    found = (s for s in map(known.sharding_of, arrays) if s is not None)
    widest = max(found, key=lambda s: (s.num_devices, isinstance(s, NamedSharding)), default=None)
    if widest is not None:
        return replicated_like(widest)
    if not jax.sharding.get_abstract_mesh().empty:
        return NamedSharding(jax.sharding.get_mesh(), PartitionSpec(), memory_kind=DEVICE_KIND)
    with jax.ensure_compile_time_eval():
        return jax.numpy.zeros(()).sharding


def _are_scales(path: Path, aval: Type, param: Any) -> bool:
    return path[-1:] == (_SCALES,) and aval.shape[:-1] == np.shape(param)[:-1]


def shardings(state: Flat, params: Flat) -> list[Sharding]:
    """Device shardings for a state of traced types: each leaf follows its parameter."""
    default = default_sharding(params.arrays)

    def follow(path: Path, aval: Type, owner: int | None) -> Sharding:
        if not isinstance(default, NamedSharding):
            return default
        param = None if owner is None else params.arrays[owner]
        sharding: Any = known.sharding_of(param)
        # Extra leading axes hold a history. Factored state has other shapes, and is small.
        lead = aval.ndim - np.ndim(param)
        follows = (
            isinstance(sharding, NamedSharding)
            and lead >= 0
            and (aval.shape[lead:] == np.shape(param) or _are_scales(path, aval, param))
        )
        if not follows or (lead and not sharding.mesh.auto_axes):
            return default.update(spec=aval.sharding.spec) if any(aval.sharding.spec) else default
        spec = PartitionSpec(*[None] * lead, *sharding.spec) if lead else sharding.spec
        return NamedSharding(sharding.mesh, spec, memory_kind=DEVICE_KIND)

    return list(map(follow, state.paths, state.arrays, find(state, params, guess=True)))
