"""The arrays that a step takes and returns, and which of them are weights or optimizer state."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from offload_opt._compat import HOST_KIND
from offload_opt._flat import Path, PyTree, label
from offload_opt._tools.peak.roles import INPUTS, STATE, WEIGHTS, Argument


def declared(name: str, part: str, tree: PyTree) -> list[Argument]:
    """For abstract arrays with shardings, whose part the caller knows."""
    found = jax.tree.leaves_with_path(tree)
    return [_argument(label(name, path), part, x, x.sharding) for path, x in found]


def inferred(compiled: Any) -> tuple[list[Argument], list[Argument]]:
    """The arguments and the results of one of JAX's compiled steps.

    Weights are the floating-point arguments that come back, or that live on the host.
    """
    given, returned, unmatched = [], [], collections.Counter()
    for path, array, sharding, is_state in _leaves(compiled.out_info, compiled.output_shardings):
        part = STATE if is_state else INPUTS
        returned.append(_argument(label("results", path), part, array, sharding))
        unmatched[array.shape, array.dtype] += not is_state
    for path, array, sharding, is_state in _leaves(compiled.args_info, compiled.input_shardings):
        part = STATE
        if not is_state:
            unmatched[array.shape, array.dtype] -= 1
            is_kept = unmatched[array.shape, array.dtype] >= 0 or sharding.memory_kind == HOST_KIND
            part = WEIGHTS if is_kept and jnp.issubdtype(array.dtype, jnp.inexact) else INPUTS
        given.append(_argument(label("args", path[1:]), part, array, sharding))
    return given, returned


def _leaves(tree: PyTree, shardings: PyTree) -> Iterator[tuple[Path, Any, Sharding, bool]]:
    """Each array's path, type and sharding, and whether it is optimizer state."""

    def is_optax_state(node: object) -> bool:
        modules = ("optax.", "offload_opt._master", "offload_opt._compact")
        return type(node).__module__.startswith(modules)

    by_path = {tuple(path): x for path, x in jax.tree.leaves_with_path(shardings)}
    for outer, node in jax.tree.leaves_with_path(tree, is_leaf=is_optax_state):
        is_state = is_optax_state(node) or "opt_state" in jax.tree_util.keystr(outer)
        for inner, array in jax.tree.leaves_with_path(node):
            # An argument that the step never reads has no sharding, and no buffer.
            if sharding := by_path.get(path := (*outer, *inner)):
                yield path, array, sharding, is_state


def _argument(name: str, part: str, array: Any, sharding: Sharding) -> Argument:
    shard = sharding.shard_shape(array.shape)
    nbytes, on_host = math.prod(shard) * array.dtype.itemsize, sharding.memory_kind == HOST_KIND
    return Argument(
        name, part, array.shape, shard, nbytes, on_host, getattr(array, "donated", False)
    )
