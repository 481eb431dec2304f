"""Low-rank adapters: each dense matrix `w` of the layers acts as `w + down @ up`."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from offload_opt._flat import PyTree
from offload_opt._models.decoder import Decoder
from offload_opt._models.parts import DOWN, UP
from offload_opt._models.tensors import Tensor


def init(model: Decoder, rank: int, key: jax.Array) -> PyTree:
    """Float32 adapters, which at first change nothing. They are stacked as the layers are."""
    if not 1 <= rank <= model.width:
        raise ValueError(f"The rank must be from 1 to the model's width, {model.width}.")
    shapes, adapters = model.parameters(), {}
    for number, path in enumerate(model.dense_paths()):
        *layers, rows, columns = Tensor("", path).leaf(shapes).shape
        # As in PEFT: uniform within one over the root of the width that goes in.
        bound, own_key = 1 / math.sqrt(rows), jax.random.fold_in(key, number)
        stack = _branch(adapters, path[:-1])
        stack[path[-1] + DOWN] = jax.random.uniform(
            own_key, (*layers, rows, rank), jnp.float32, -bound, bound
        )
        stack[path[-1] + UP] = jnp.zeros((*layers, rank, columns), jnp.float32)
    return adapters


def _branch(tree: dict, path: tuple[str, ...]) -> dict:
    for key in path:
        tree = tree.setdefault(key, {})
    return tree


def joined(frozen: PyTree, adapters: PyTree) -> PyTree:
    """Parameters for `Decoder.loss` and `Decoder.logits`. No array is copied or merged."""
    inner = {key: joined(frozen[key], x) for key, x in adapters.items() if isinstance(x, dict)}
    return frozen | adapters | inner


def merged(tensor: Tensor, weight: np.ndarray, adapters: PyTree) -> np.ndarray:
    """`weight`, which is `tensor` as we lay it out, with its adapter added if it has one."""
    stack = adapters
    for key in tensor.path[:-1]:
        stack = stack.get(key, {})
    if tensor.path[-1] + DOWN not in stack:
        return weight
    down, up = (np.asarray(stack[tensor.path[-1] + end])[tensor.index] for end in (DOWN, UP))
    return (weight.astype(np.float32) + down @ up).astype(weight.dtype)
