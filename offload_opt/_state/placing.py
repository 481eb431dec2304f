"""`place`, which also converts state to and from the compact form, a few rows at a time."""

from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from offload_opt import _backends, _compat
from offload_opt._backends import hints
from offload_opt._compact import Coded, CompactState, is_coded
from offload_opt._compat import DEVICE, Array
from offload_opt._flat import Flat, Path, PyTree, label
from offload_opt._master import Masters, MasterState
from offload_opt._state import capacity, checks, codes
from offload_opt._state.transfers import abstract_state, is_placed, put

_ELEMENTS = 2**26


def place(tx: optax.GradientTransformation, state: PyTree, params: PyTree) -> PyTree:
    """`state`, from NumPy, the device or another mesh, put where `tx.init(params)` puts it.

    A leaf that is already there is returned as it is. The state of the same optimizer with
    another `state_bits` is converted, also inside a chain, a mask or a partition.

    Example:
      >>> params, plain = jnp.ones((256, 256)), optax.adam(1e-3)
      >>> state = offload_opt.place(offload_opt.offload(plain), plain.init(params), params)
      >>> state[0].mu.sharding.memory_kind
      'pinned_host'
    """
    checks.require_optimizer(tx, "place")
    target = abstract_state(tx, params)
    switching = _parts_to_switch(state, target)
    if switching or _moments_to_recode(state, target):
        capacity.require_room(Flat.of(target).arrays)
        leaves, structure = _cut_at(state, switching)
        state = structure.unflatten(
            _switched(x, switching[path], params) if path in switching else x for path, x in leaves
        )
        state = recoded(state, target)
    found, targets = Flat.of(state), Flat.of(target)
    if difference := checks.first_difference(found, targets, "state", dtypes=True):
        raise ValueError(
            f"This is not the optimizer's state for these parameters: {difference}. "
            "offload_opt.abstract_state(tx, params) shows what is expected."
        )
    by_path = dict(found.items())
    leaves = [by_path[path] for path in targets.paths]
    pairs = zip(leaves, targets.arrays, strict=True)
    capacity.require_room(target for x, target in pairs if not is_placed(x, target.sharding))
    return targets.holding(map(put, leaves, targets.arrays)).tree()


def _parts_to_switch(state: PyTree, target: PyTree) -> dict[Path, PyTree]:
    """The target of each optimizer that is compact in only one of the two trees.

    A chain, a mask or a partition may hold any number of them, at any depth.
    """
    places = _compact_places(state) ^ _compact_places(target)
    targets, parts = dict(_cut_at(target, places)[0]), {}
    for path, part in _cut_at(state, places)[0]:
        if path in places and path in targets:
            parts[path] = targets[path]
            if difference := _difference(part, targets[path]):
                raise ValueError(
                    f"This {label('state', path)} cannot be converted to the optimizer's, because "
                    f"{difference}. The two optimizers must differ in state_bits alone."
                )
    return parts


def _compact_places(tree: PyTree) -> set[Path]:
    nodes = jax.tree.leaves_with_path(tree, lambda x: isinstance(x, CompactState))
    return {path for path, x in nodes if isinstance(x, CompactState)}


def _cut_at(tree: PyTree, places: Container[Path]) -> tuple[list[tuple[Path, PyTree]], Any]:
    """`tree` flattened, with whatever lies at each of `places` as one leaf."""
    return jax.tree.flatten_with_path(tree, lambda at, _: at in places, is_leaf_takes_path=True)


def _difference(state: PyTree, target: PyTree) -> str | None:
    """Why one optimizer's state cannot become the other's."""
    compact, plain = (state, target) if isinstance(state, CompactState) else (target, state)
    weights = plain.master.weights if isinstance(plain, MasterState) else None

    def shapes(tree: PyTree) -> dict:
        return {path: np.shape(x) for path, x in Flat.of(tree).items()}

    if shapes(compact.corrections) != shapes(weights):
        return "they have different master weights"
    inner = jax.tree.map(lambda x: x.codes if is_coded(x) else x, compact.inner, is_leaf=is_coded)
    return None if shapes(inner) == shapes(_inner(plain)) else "their leaves differ"


def _inner(state: PyTree) -> PyTree:
    return state.inner if isinstance(state, CompactState | MasterState) else state


def _switched(state: PyTree, target: PyTree, params: PyTree) -> PyTree:
    """One optimizer's state, in the form of `target`."""
    by_path = dict(Flat.of(params, ()).items())

    def convert(path: Path, stored: Array, like: jax.ShapeDtypeStruct) -> Array:
        param = by_path.get(path)  # By path, since a mask hides some from the optimizer.
        if param is None or param.shape != like.shape:
            raise ValueError(
                f"{label('masters', path)} cannot be converted, because a wrapper gives its "
                "optimizer other parameters than these. Call place on that optimizer alone, with "
                "its part of the state and the parameters as it sees them."
            )
        if isinstance(target, CompactState):
            return put(_by_rows(codes.correction, stored, dtype=param.dtype), like)
        if isinstance(param, jax.ShapeDtypeStruct):
            raise TypeError(
                "With state_bits=8 a master is a correction to its parameter, so converting it "
                "needs the real parameters, and these are abstract."
            )
        return put(_by_rows(codes.master, param, stored), like)

    inner = jax.tree.map(_recoded, _inner(state), _inner(target), is_leaf=is_coded)
    if isinstance(target, CompactState):
        corrections = target.corrections
        if isinstance(state, MasterState):
            corrections = jax.tree.map_with_path(convert, state.master.weights, corrections)
        return CompactState(inner, corrections, jnp.uint32(0))
    if not isinstance(target, MasterState):
        return inner
    weights = jax.tree.map_with_path(convert, state.corrections, target.master.weights)
    # With no fingerprint, the next step compares each master with its parameter, and keeps it.
    return MasterState(inner, Masters(weights, np.uint32(0)))  # pyright: ignore


def recoded(tree: PyTree, target: PyTree) -> PyTree:
    """`tree`, with each moment in the blocks that the abstract `target` has, or in none.

    Blocks differ between meshes that cut rows differently.
    """
    targets = _moments_to_recode(tree, target)
    return jax.tree.map_with_path(
        lambda path, x: _recoded(x, targets[path]) if path in targets else x, tree, is_leaf=is_coded
    )


def _recoded(x: Any, like: Any) -> Array | Coded:
    if is_coded(x):
        x = _by_rows(codes.decode, *x, dtype=np.float32 if is_coded(like) else like.dtype)
    if not is_coded(like):
        return put(x, like)
    block = x.shape[-1] // like.scales.shape[-1]
    scales = put(_by_rows(codes.scales, x, block=block), like.scales)
    return Coded(put(_by_rows(codes.encode, x, scales), like.codes), scales)


def _moments_to_recode(tree: PyTree, target: PyTree) -> dict[Path, Any]:
    """The target of each moment that has the same shape there, and other scales or none."""
    targets, found = dict(jax.tree.leaves_with_path(target, is_coded)), {}
    for path, x in jax.tree.leaves_with_path(tree, is_coded):
        like = targets.get(path, x)
        ours, theirs = (list(map(np.shape, y if is_coded(y) else [y])) for y in (x, like))
        if ours[0] == theirs[0] and ours != theirs:
            found[path] = like
    return found


def _by_rows(fn: Callable[..., Array], *arrays: Array, **options: object) -> Any:
    run = _backends.host_jit(lambda *xs: fn(*(hints.move(x, DEVICE) for x in xs), **options))
    if np.ndim(arrays[0]) < 2 or not all(getattr(x, "is_fully_addressable", True) for x in arrays):
        return run(*arrays)
    views, first = [np.asarray(_compat.alias(x)) for x in arrays], arrays[0]
    rows = max(_ELEMENTS * len(first) // max(first.size, 1), 1)
    starts = range(0, max(len(first), 1), rows)
    return np.concatenate([run(*(x[at : at + rows] for x in views)) for at in starts])
