"""Moves tensors into a decoder's parameters, out of them, and through them for an export.

Each of these works on one leaf at a time, so RAM never holds a second copy of the model.
"""

import collections
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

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
_Reader = Callable[[Tensor], np.ndarray]


def check(stored: Stored, model: Decoder) -> None:
    """Refuses files that do not hold exactly the tensors of `model`."""
    owner = stored.source.name
    extra = {name for name in stored.located if not name.endswith("inv_freq")}
    extra -= {HEAD, *model.unused_tensors()}
    for tensor in model.tensors():
        if not (entry := stored.located.get(tensor.name)):
            raise InputError(
                f"{owner} lacks the tensor {tensor.name}, which its config.json implies."
            )
        if entry.shape != tensor.stored_shape or entry.dtype not in ("F32", "F16", "BF16"):
            raise InputError(
                f"{tensor.name} of {owner} is {entry.dtype} {list(entry.shape)}. Its config.json "
                f"implies F32, F16 or BF16 {list(tensor.stored_shape)}."
            )
        extra.discard(tensor.name)
    if extra:
        raise InputError(f"{owner} has tensors such as {min(extra)}, which are not implemented.")


def load(stored: Stored, model: Decoder, target: PyTree) -> PyTree:
    """Arrays like the abstract `target`."""

    def read(tensor: Tensor) -> np.ndarray:
        return tensor.turned(stored.located[tensor.name].read())

    def loaded(tensors: list[Tensor], like: jax.ShapeDtypeStruct) -> jax.Array:
        return _placed(_assembled(like, tensors, read), like.sharding)

    return _map_leaves(loaded, model, target)


def merge(model: Decoder, frozen: PyTree, adapters: PyTree, scale: float = 1.0) -> PyTree:
    """Parameters without adapters, placed as `frozen` is, which it uses up."""
    stacks = {"layers": jax.tree.map(processes.whole, adapters["layers"])}

    def read(tensor: Tensor) -> np.ndarray:
        return lora.merged(tensor, fetched(frozen, tensor), stacks, scale)

    layers, tensors = dict(frozen["layers"]), tensors_by_leaf(model)
    for name, leaf in frozen["layers"].items():
        if name + DOWN in stacks["layers"]:
            layers[name] = _replaced(leaf, tensors["layers", name], read)
    return frozen | adapters | {"layers": layers}


def from_masters(model: Decoder, params: PyTree, state: PyTree) -> PyTree:
    """`params`, which it uses up, with its bfloat16 leaves rounded anew from their masters."""

    def read(tensor: Tensor) -> np.ndarray:
        if hasattr(state, "corrections"):  # 8-bit state has each master's distance from its weight.
            bits = fetched(params, tensor).astype(np.float32).view(np.int32)
            master = (bits + fetched(state.corrections, tensor)).view(np.float32)
        else:
            master = np.array(fetched(state.master.weights, tensor))
        return rounding.to_bfloat16(master, rounding.seeded_by(tensor))

    def renewed(tensors: list[Tensor], leaf: jax.Array) -> jax.Array:
        is_an_adapter = leaf.dtype == np.float32
        return leaf if is_an_adapter else _replaced(leaf, tensors, read)

    return _map_leaves(renewed, model, params)


def tensors_by_leaf(model: Decoder) -> dict[tuple[str, ...], list[Tensor]]:
    by_leaf = collections.defaultdict(list)
    for tensor in model.tensors():
        by_leaf[tensor.path].append(tensor)
    return by_leaf


def _map_leaves(fn: Callable[..., jax.Array], model: Decoder, params: PyTree) -> PyTree:
    """Calls `fn` with the tensors that each leaf holds, and with that leaf."""
    tensors = tensors_by_leaf(model)
    return jax.tree.map_with_path(
        lambda path, leaf: fn(tensors[tuple(step.key for step in path)], leaf), params
    )


def _assembled(
    like: jax.ShapeDtypeStruct | jax.Array, tensors: list[Tensor], read: _Reader
) -> np.ndarray:
    """A leaf's values. What no tensor covers stays zero."""
    values = np.zeros(like.shape, like.dtype)
    for tensor in tensors:
        values[(*tensor.index, *map(slice, tensor.shape))] = read(tensor)
    return values


def _placed(values: np.ndarray, sharding: Sharding) -> jax.Array:
    """A leaf that belongs on the host goes there without touching the device."""
    made = jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])
    return jax.block_until_ready(made if sharding.memory_kind == DEVICE_KIND else to_host(made))


def _replaced(leaf: jax.Array, tensors: list[Tensor], read: _Reader) -> jax.Array:
    """Deletes `leaf` before it places its successor, so the device needs no more room."""
    values, sharding = _assembled(leaf, tensors, read), leaf.sharding
    leaf.delete()
    return _placed(values, sharding)


def fetched(params: PyTree, tensor: Tensor) -> np.ndarray:
    """A copy of one tensor of `params`, as we lay it out. Only the last axis is ever sharded."""
    leaf = tensor.leaf(params)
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
