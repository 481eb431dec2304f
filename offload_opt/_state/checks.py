"""Turns mismatched arguments into one error that names the leaf."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from offload_opt import _compat
from offload_opt._compact import CompactState
from offload_opt._flat import Flat, label
from offload_opt._state import known, owners

_DIVIDE_THE_STATE = (
    "To divide the state of replicated parameters, tell the optimizer: offload(..., "
    "state_sharding=lambda path, leaf: NamedSharding(mesh, spec))."
)
_MOVE_THE_STATE = (
    "Shard gradients as their parameters, and move the state with "
    "offload_opt.place(tx, state, params)."
)


def require_optimizer(tx: object, caller: str) -> None:
    if not isinstance(tx, type) and all(callable(getattr(tx, n, None)) for n in ("init", "update")):
        return
    hint = " Call the factory first, as in optax.adamw(1e-3)." if callable(tx) else ""
    raise TypeError(
        f"{caller} needs an optax optimizer, with init and update, but got {tx!r:.100}.{hint}"
    )


def refuse_pmap() -> None:
    if _compat.is_under_pmap():
        raise ValueError(
            "jax.pmap moves every argument and result to device memory, so state cannot stay on "
            "the host. Use offload_opt.jit with arrays sharded over a mesh, or jax.shard_map."
        )


def first_difference(found: Flat, expected: Flat, root: str, *, dtypes: bool = False) -> str | None:
    """Describes the first leaf at which two pytrees differ."""
    mine, theirs = dict(found.items()), dict(expected.items())
    for path, leaf in theirs.items():
        if path not in mine:
            return f"{label(root, path)} is missing"
        if np.shape(mine[path]) != np.shape(leaf):
            return f"{label(root, path)} has shape {np.shape(mine[path])}, not {np.shape(leaf)}"
        if dtypes and getattr(mine[path], "dtype", leaf.dtype) != leaf.dtype:
            return f"{label(root, path)} has type {mine[path].dtype}, not {leaf.dtype}"
    return next(
        (f"{label(root, path)} is not expected" for path in mine if path not in theirs), None
    )


def require_matching_state(state: Flat, expected: Flat) -> None:
    if isinstance(state.tree(), CompactState) and not isinstance(expected.tree(), CompactState):
        raise TypeError(
            "This state is compact, and the optimizer has no state_bits. Pass state_bits=8, or "
            "convert the state: offload_opt.place(tx, state, params)."
        )
    if difference := first_difference(state, expected, "state"):
        raise ValueError(
            f"The optimizer state does not match the gradients: {difference}. Pass the state that "
            "this optimizer's init gave for these parameters, as in update(grads, state, params)."
        )


def _same_layout(a: Sharding, b: Sharding, ndim: int) -> bool:
    """Whether two shardings put the same shards on the same devices, in whichever memory."""
    if any(isinstance(getattr(s, "mesh", None), AbstractMesh) for s in (a, b)):
        if not (isinstance(a, NamedSharding) and isinstance(b, NamedSharding)):
            return False
        a, b = (NamedSharding(s.mesh.abstract_mesh, s.spec) for s in (a, b))
    kind = _compat.DEVICE_KIND
    return a.with_memory_kind(kind).is_equivalent_to(b.with_memory_kind(kind), ndim)


def _visible_sharding(x: object) -> Sharding | None:
    if (sharding := known.sharding_of(x)) is not None:
        return sharding
    if isinstance(x, _compat.Tracer):
        typed = jax.typeof(x).sharding
        return typed if typed.mesh.explicit_axes and not typed.mesh.auto_axes else None
    return None


def require_matching_shardings(
    grads: Flat,
    state: Flat,
    params: Flat,
    on_host: Sequence[bool],
    overrides: Sequence[Sharding | None],
    sharding_of: Callable[[Any], Sharding | None] = _visible_sharding,
) -> None:
    """Raises if offloaded state is known to be sharded unlike its parameter or its gradient."""
    for root, others in (("params", params), ("grads", grads)):
        for at, owner in enumerate(owners.find(state, others)):
            x, override = state.arrays[at], overrides[at]
            if not on_host[at] or owner is None or np.shape(others.arrays[owner]) != x.shape:
                continue
            mine, theirs = sharding_of(x), override or sharding_of(others.arrays[owner])
            if mine is None or theirs is None or _same_layout(mine, theirs, len(x.shape)):
                continue
            is_whole = _same_layout(owners.replicated_like(mine), theirs, len(x.shape))
            if is_whole and root == "grads":
                continue  # Each device cuts its own shard from a whole gradient.
            other = f"{label(root, others.paths[owner])} has"
            raise ValueError(
                f"{label('state', state.paths[at])} has sharding {mine}, but "
                f"{'state_sharding asks for' if override else other} {theirs}. "
                f"{_DIVIDE_THE_STATE if is_whole and not override else _MOVE_THE_STATE}"
            )
