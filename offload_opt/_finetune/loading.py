"""Reads a model's weights into a decoder's parameters."""

import collections

import jax
import numpy as np

from offload_opt._compat import DEVICE_KIND
from offload_opt._finetune.console import InputError
from offload_opt._finetune.stored import Stored
from offload_opt._flat import PyTree
from offload_opt._models.decoder import Decoder
from offload_opt._models.tensors import HEAD, Tensor
from offload_opt._state.transfers import to_host


def check(stored: Stored, model: Decoder) -> None:
    """Refuses files that do not hold exactly the tensors of `model`."""
    extra = {name for name in stored.locations if not name.endswith("inv_freq")} - {HEAD}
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
    """Arrays like the abstract `target`. Each tensor goes straight into its leaf's shard."""
    by_leaf = collections.defaultdict(list)
    for tensor in model.tensors():
        by_leaf[tensor.path].append(tensor)

    def leaf(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> jax.Array:
        tensors = by_leaf[tuple(entry.key for entry in path)]  # pyright: ignore[reportAttributeAccessIssue]
        made = jax.make_array_from_callback(
            like.shape,
            like.sharding,
            lambda index: _shard(stored, tensors, like, index[-1]),  # pyright: ignore[reportOptionalSubscript]
        )
        is_on_device = like.sharding.memory_kind == DEVICE_KIND
        return jax.block_until_ready(made if is_on_device else to_host(made))

    return jax.tree.map_with_path(leaf, target)


def _shard(
    stored: Stored, tensors: list[Tensor], like: jax.ShapeDtypeStruct, columns: slice
) -> np.ndarray:
    """Only the last axis is ever split. What no tensor covers stays zero."""
    shard = np.zeros(like.sharding.shard_shape(like.shape), like.dtype)
    for tensor in tensors:
        part = tensor.turned(stored.read(stored.locations[tensor.name]))[..., columns]
        shard[(*tensor.index, *map(slice, part.shape))] = part
    return shard
