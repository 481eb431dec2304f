"""The arrays that a step takes and returns, and which of them are weights or optimizer state."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from offload_opt._compat import HOST_KIND
from offload_opt._flat import Path, PyTree, label
from offload_opt._tools.peak.roles import INPUTS, STATE, WEIGHTS, Argument


@dataclasses.dataclass(frozen=True)
class Leaf:
    path: Path
    array: Any
    """It has a shape and a type. An argument's also says whether it is donated."""
    is_state: bool
    sharding: Sharding | None

    @property
    def memory_kind(self) -> str | None:
        return self.sharding and self.sharding.memory_kind


def leaves(tree: PyTree, shardings: PyTree) -> list[Leaf]:
    def is_optax_state(node: object) -> bool:
        return type(node).__module__.startswith(
            ("optax.", "offload_opt._master", "offload_opt._compact")
        )

    by_path = {tuple(path): x for path, x in jax.tree.leaves_with_path(shardings)}
    found = []
    for outer, node in jax.tree.leaves_with_path(tree, is_leaf=is_optax_state):
        is_state = is_optax_state(node) or "opt_state" in jax.tree_util.keystr(outer)
        for inner, array in jax.tree.leaves_with_path(node):
            path = (*outer, *inner)
            found.append(Leaf(path, array, is_state, by_path.get(path)))
    return found


def inferred(given: Sequence[Leaf], returned: Sequence[Leaf]) -> list[Argument]:
    """Weights are the floating-point arguments that come back, or that live on the host."""
    results = collections.Counter(
        (x.array.shape, x.array.dtype) for x in returned if not x.is_state
    )

    def part(leaf: Leaf) -> str:
        if leaf.is_state:
            return STATE
        kind = leaf.array.shape, leaf.array.dtype
        results[kind] -= 1
        is_kept = results[kind] >= 0 or leaf.memory_kind == HOST_KIND
        return WEIGHTS if is_kept and jnp.issubdtype(leaf.array.dtype, jnp.inexact) else INPUTS

    # An argument that the step never reads has no sharding, and no buffer.
    return [
        _argument(label("args", x.path[1:]), part(x), x.array, x.sharding)
        for x in given
        if x.sharding
    ]


def declared(name: str, part: str, tree: PyTree) -> list[Argument]:
    """For abstract arrays with shardings, whose part the caller knows."""
    found = jax.tree.leaves_with_path(tree)
    return [_argument(label(name, path), part, x, x.sharding) for path, x in found]


def _argument(name: str, part: str, array: Any, sharding: Sharding) -> Argument:
    shard = sharding.shard_shape(array.shape)
    nbytes = math.prod(shard) * array.dtype.itemsize
    return Argument(name, part, array.shape, shard, nbytes, sharding.memory_kind == HOST_KIND)
