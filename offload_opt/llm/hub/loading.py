"""Reads a model's tensors into a decoder's parameters, and out of them again."""

import collections
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from offload_opt import to_host
from offload_opt.llm import processes
from offload_opt.llm.console import InputError
from offload_opt.llm.hub.stored import Stored
from offload_opt.llm.models import lora, rounding
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.parts import DOWN
from offload_opt.llm.models.tensors import HEAD, Tensor

DEVICE_KIND, HOST_KIND = "device", "pinned_host"


def check(stored: Stored, model: Decoder) -> None:
    """Refuses files that do not hold exactly the tensors of `model`."""
    extra = {name for name in stored.locations if not name.endswith("inv_freq")}
    extra -= {HEAD, *model.unused_tensors()}
    for tensor in model.tensors():
        if not (location := stored.locations.get(tensor.name)):
            raise InputError(
                f"{stored.model} lacks the tensor {tensor.name}, which its config.json implies."
            )
        dtype, shape = stored.dtype(location), stored.shape(location)
        if shape != tensor.stored_shape or dtype not in ("F32", "F16", "BF16"):
            raise InputError(
                f"{tensor.name} of {stored.model} is {dtype} {list(shape)}. Its config.json "
                f"implies F32, F16 or BF16 {list(tensor.stored_shape)}."
            )
        extra.discard(tensor.name)
    if extra:
        raise InputError(
            f"{stored.model} has tensors such as {min(extra)}, which are not implemented."
        )


def load(stored: Stored, model: Decoder, target: PyTree) -> PyTree:
    """Arrays like the abstract `target`. Besides them, RAM holds one leaf at a time."""
    tensors = tensors_by_leaf(model)

    def read(tensor: Tensor) -> np.ndarray:
        return tensor.turned(stored.read(stored.locations[tensor.name]))

    def leaf(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> jax.Array:
        keys = tuple(entry.key for entry in path)  # pyright: ignore[reportAttributeAccessIssue]
        return placed(assembled(like, tensors[keys], read), like)

    return jax.tree.map_with_path(leaf, target)


def tensors_by_leaf(model: Decoder) -> dict[tuple[str, ...], list[Tensor]]:
    by_leaf = collections.defaultdict(list)
    for tensor in model.tensors():
        by_leaf[tensor.path].append(tensor)
    return by_leaf


def assembled(
    like: jax.ShapeDtypeStruct, tensors: list[Tensor], read: Callable[[Tensor], np.ndarray]
) -> np.ndarray:
    """A leaf's values. What no tensor covers stays zero."""
    values = np.zeros(like.shape, like.dtype)
    for tensor in tensors:
        values[(*tensor.index, *map(slice, tensor.shape))] = read(tensor)
    return values


def placed(values: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    """A leaf that belongs on the host goes there without touching the device."""
    made = jax.make_array_from_callback(like.shape, like.sharding, lambda index: values[index])
    is_on_device = like.sharding.memory_kind == DEVICE_KIND
    return jax.block_until_ready(made if is_on_device else to_host(made))


def fetched(leaf: jax.Array, tensor: Tensor) -> np.ndarray:
    """A copy of one tensor of `leaf`, as we lay it out. Only the last axis is ever sharded."""
    if leaf.sharding.memory_kind == DEVICE_KIND:
        part = processes.whole(leaf[tensor.index])  # NumPy would keep a copy of the whole leaf.
    elif not leaf.is_fully_addressable:
        part = processes.whole(_on_the_devices(leaf, tensor))
    else:
        shards = {x.index[-1].start or 0: x.data for x in leaf.addressable_shards}
        views = [np.asarray(shards[start])[tensor.index] for start in sorted(shards)]
        part = np.concatenate(views, axis=-1)
    return part[tuple(map(slice, tensor.shape))]


def _on_the_devices(leaf: jax.Array, tensor: Tensor) -> jax.Array:
    """One tensor of a leaf on the host. Processes exchange arrays only through their devices."""
    assert isinstance(leaf.sharding, NamedSharding)
    axes = len(tensor.index)
    sharding = NamedSharding(leaf.sharding.mesh, PartitionSpec(*tuple(leaf.sharding.spec)[axes:]))
    parts = [
        jax.device_put(np.asarray(x.data)[tensor.index], x.device) for x in leaf.addressable_shards
    ]
    return jax.make_array_from_single_device_arrays(leaf.shape[axes:], sharding, parts)


def merge(model: Decoder, frozen: PyTree, adapters: PyTree, scale: float = 1.0) -> PyTree:
    """Parameters without adapters, placed as `frozen` is, which it uses up."""
    stacks = jax.tree.map(processes.whole, adapters["layers"])
    tensors = tensors_by_leaf(model)

    def merged(leaf: jax.Array, tensor: Tensor) -> np.ndarray:
        return lora.merged(tensor, fetched(leaf, tensor), {"layers": stacks}, scale)

    layers = dict(frozen["layers"])
    for name in [name for name in layers if name + DOWN in stacks]:
        read = functools.partial(merged, layers[name])
        layers[name] = _replaced(layers[name], tensors["layers", name], read)
    return frozen | adapters | {"layers": layers}


def from_masters(model: Decoder, params: PyTree, state: PyTree) -> PyTree:
    """`params`, which it uses up, with its bfloat16 leaves rounded anew from their masters."""
    tensors, has_corrections = tensors_by_leaf(model), hasattr(state, "corrections")

    def rounded(weight: jax.Array, stored: jax.Array, tensor: Tensor) -> np.ndarray:
        master = np.array(fetched(stored, tensor))
        if has_corrections:  # With 8-bit state, a master is stored as its distance from its weight.
            bits = fetched(weight, tensor).astype(np.float32).view(np.int32)
            master = (bits + master).view(np.float32)
        return rounding.to_bfloat16(master, rounding.seeded_by(tensor))

    def renewed(path: jax.tree_util.KeyPath, weight: jax.Array, stored: jax.Array) -> jax.Array:
        if weight.dtype == np.float32:  # An adapter.
            return weight
        keys = tuple(entry.key for entry in path)  # pyright: ignore[reportAttributeAccessIssue]
        return _replaced(weight, tensors[keys], functools.partial(rounded, weight, stored))

    masters = state.corrections if has_corrections else state.master.weights
    return jax.tree.map_with_path(renewed, params, masters)


def _replaced(
    leaf: jax.Array, tensors: list[Tensor], read: Callable[[Tensor], np.ndarray]
) -> jax.Array:
    """Deletes `leaf` before it places its successor, so the device needs no more room."""
    like = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
    values = assembled(like, tensors, read)
    leaf.delete()
    return placed(values, like)
