"""A user's leaves as Orbax takes them, and back. Whatever `storable` accepts will restore."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from offload_opt import _compat
from offload_opt._compact import Coded, is_coded
from offload_opt._flat import Path, PyTree, is_array, label


def storable(tree: PyTree) -> PyTree:
    """Raises ValueError, naming the leaf, for anything that could not be read back."""
    if not jax.tree.leaves(tree):
        raise ValueError("the tree holds no arrays or numbers.")
    seen: dict[str, Path] = {}
    for path, _ in jax.tree.leaves_with_path(tree):
        if (other := seen.setdefault(_stored_name(path), path)) != path:
            raise ValueError(
                f"Orbax would store {label('tree', other)} and {label('tree', path)} under one "
                "name. Take the dot out of the key."
            )
    return jax.tree.map_with_path(_storable, tree)


def _stored_name(path: Path) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _by_name(tree: PyTree) -> dict[str, Any]:
    """Orbax stores every container as a dict or a list, so only a leaf's name stays the same."""
    return {_stored_name(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _storable(path: Path, x: object) -> object:
    name = label("tree", path)
    if isinstance(x, _compat.Tracer):
        raise ValueError(f"{name} is being traced. Save outside jit.")
    if isinstance(x, jax.Array) and x.is_deleted():
        raise ValueError(f"{name} was donated or deleted. Save what the last step returned.")
    if isinstance(x, np.generic | complex) and not isinstance(x, str):
        x = np.asarray(x)
    if isinstance(x, jax.Array | np.ndarray):
        if not x.size:
            raise ValueError(f"{name} has no elements, which Orbax cannot store. Make it None.")
        if isinstance(x, np.ndarray) and not _is_numeric(x.dtype):
            raise ValueError(f"{name} has type {x.dtype}. Only arrays of numbers can be stored.")
        return _compat.alias(x)
    if isinstance(x, int) and not -(2**63) <= x < 2**64:
        raise ValueError(f"{name} does not fit in 64 bits. Save it as a string.")
    # Orbax cannot list a bool, and knows no subclass, such as an enum.
    for kind, plain in ((int, int.__int__), (float, float.__float__), (str, str.__str__)):
        if isinstance(x, kind):
            return plain(x)  # pyright: ignore[reportArgumentType]
    raise ValueError(
        f"{name} is a {type(x).__name__}. Only arrays, numbers, strings and None can be stored."
    )


def _is_numeric(dtype: np.dtype) -> bool:
    numeric = jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_
    return numeric and dtype.kind != "m" and dtype not in (np.longdouble, np.clongdouble)


def abstract(x: object) -> object:
    """What Orbax should read for one leaf of a target."""
    if isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        sharding = x.sharding or jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    if isinstance(x, np.generic | complex) and not isinstance(x, str):
        return np.asarray(x)
    return next((kind() for kind in (bool, int, float, str) if isinstance(x, kind)), x)


def restored(target: object, x: Any) -> object:
    """A leaf that Orbax read, as the kind of thing that `target` is."""
    if isinstance(target, np.generic | complex | int | float | str):
        return type(target)(x[()] if isinstance(x, np.ndarray) else x)
    return _compat.retyped(x)


def in_stored_blocks(stored: PyTree, target: PyTree) -> PyTree:
    """The abstract `target`, with 8-bit moments in the blocks of the mesh that saved them."""
    found = _by_name(stored)

    def adapt(path: Path, x: Any) -> object:
        name, like = _stored_name(path), x.codes if is_coded(x) else x
        if is_coded(x) and name in found and np.shape(found[name]) == like.shape:
            # It was not coded there.
            return like.update(dtype=found[name].dtype)
        codes, scales = (found.get(f"{name}.{field}") for field in Coded._fields)
        if codes is None or scales is None or not isinstance(like, jax.ShapeDtypeStruct):
            return x
        if np.shape(codes) != like.shape or (is_coded(x) and scales.shape == x.scales.shape):
            return x
        sharding = like.sharding
        if isinstance(sharding, NamedSharding):  # A block may now span shards.
            sharding = sharding.update(spec=PartitionSpec(*sharding.spec[: like.ndim - 1]))
        wanted = jax.ShapeDtypeStruct(scales.shape, jnp.float32, sharding=sharding)
        return Coded(like.update(dtype=jnp.uint8), wanted)  # pyright: ignore[reportArgumentType]

    return jax.tree.map_with_path(adapt, target, is_leaf=is_coded)


def difference(stored: PyTree, target: PyTree) -> str | None:
    """The first leaf at which a checkpoint's metadata and a target differ."""
    found, wanted = _by_name(stored), _by_name(target)
    for name, x in wanted.items():
        if name not in found:
            return f"it has no {name}"
        if is_array(x) and is_array(found[name]):
            if jnp.issubdtype(x.dtype, jax.dtypes.extended):
                continue
            theirs, ours = (f"{np.dtype(y.dtype).name}{list(y.shape)}" for y in (found[name], x))
            if theirs != ours:
                return f"its {name} is {theirs}, not {ours}"
    return next((f"it also has {name}" for name in found if name not in wanted), None)
