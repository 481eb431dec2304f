"""Finds how to cut a large leaf into slices, and which buffers the results can reuse."""

import collections
import math
from collections.abc import Callable, Sequence

from offload_opt._backends import tiles
from offload_opt._compat import Shape, Type
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Node, Value, alternate
from offload_opt._compiler.passes.placement import Placement


def elementwise_runs(nodes: Sequence[Node], results: Sequence[Value]) -> list[list[Node]]:
    """Reorders nodes into runs: elementwise work on one shape, or anything else.

    Work on rows counts as elementwise, and joins shapes that differ only in their last axis.
    """
    runs: dict[tuple[int, tuple[int, ...]], list[Node]] = {}
    end = -1 if any(map(rules.is_rowwise, nodes)) else None
    for node, level in alternate(nodes, rules.can_be_cut, set(results)).items():
        runs.setdefault((level, node.outputs[0].shape[:end] if level % 2 else ()), []).append(node)
    return [runs[key] for key in sorted(runs)]


def view(values: Sequence[Value], wanted: int, tiled: bool) -> tuple[Shape, Shape, int] | None:
    """For arrays of one shape: an order of axes, a new shape, and its axis of `wanted` slices.

    One axis becomes (shards, pieces, rest), so that however the array is sharded, every piece
    takes the same part of every shard and slicing needs no collective. None if no axis divides,
    or if the stored order is unknown: in any other, XLA would copy the whole leaf on every turn.
    """
    order = tiles.stored_order(values[0].aval) if tiled else tuple(range(len(values[0].shape)))
    specs = {tuple(value.aval.sharding.spec) for value in values}
    if order is None or len(specs) > 1:
        return None
    shape = tuple(values[0].shape[axis] for axis in order)
    shards = max(visible_devices(value.aval) for value in values)
    best = None
    # A cut through a TPU's tiles is a copy, and a cut of its last axis would tile the count.
    for axis, length in enumerate(shape[:-1] if tiled else shape):
        tile = {len(shape) - 2: tiles.TILE[0], len(shape) - 1: tiles.TILE[1]}.get(axis, 1)
        if length % (shards * tile):
            continue
        units = length // (shards * tile)
        choices = [n for n in range(2, min(units, 4 * wanted) + 1) if units % n == 0]
        count = next((n for n in choices if n >= wanted), max(choices, default=0))
        if count and (best is None or best[0][best[1]] < min(count, wanted)):
            parts = (shards, count, length // (shards * count))
            best = (*shape[:axis], *parts, *shape[axis + 1 :]), axis + 1
    return best and (order, *best)


def visible_devices(aval: Type) -> int:
    """How many ways a type says that its array could be sharded."""
    mesh = aval.sharding.mesh
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def buffers_for(placed: Placement, nodes: Sequence[Node]) -> dict[Value, Value | None] | None:
    """The input that each result of a loop overwrites. None if one on the host has none."""
    starts, ends = placed.starts_on_host, placed.ends_on_host

    def suits(result: Value, buffer: Value) -> bool:
        is_free = buffer not in placed.update.kept and buffer not in placed.returned
        return is_free and (result in ends) == (buffer in starts)

    buffers = ancestors_to_overwrite(nodes, placed.results(nodes), suits)
    return None if any(old is None and new in ends for new, old in buffers.items()) else buffers


def ancestors_to_overwrite(
    nodes: Sequence[Node], results: Sequence[Value], suits: Callable[[Value, Value], bool]
) -> dict[Value, Value | None]:
    """Pairs each result with the nearest unclaimed input that it is computed from and `suits`."""
    maker = {value: node for node in nodes for value in node.outputs}
    pairs: dict[Value, Value | None] = {}
    claimed: set[Value] = set()
    for result in results:
        pairs[result] = None
        queue, seen = collections.deque([result]), {result}
        while queue:
            value = queue.popleft()
            if value in maker:
                fresh = [v for v in maker[value].inputs if v.shape and v not in seen]
                seen.update(fresh)
                queue.extend(fresh)
            elif value not in claimed and _same_type(value, result) and suits(result, value):
                pairs[result] = value
                claimed.add(value)
                break
    return pairs


def _same_type(a: Value, b: Value) -> bool:
    return a.aval.update(weak_type=False) == b.aval.update(weak_type=False)
