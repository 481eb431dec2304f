"""Finds the cut between host and device that the fewest bytes cross.

Each node that could run on either side is a vertex. All that is bound to the host is one more, and
so is all that is bound to the device. An array crosses once if it touches vertices on both sides.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from scipy.sparse import csgraph, csr_array

from offload_opt._compiler.ir import Graph, Node, Ports, Value

_HOST_SIDE, _DEVICE_SIDE = 0, 1
_UNCUTTABLE = 2**24


def host_nodes(
    graph: Graph,
    ports: Ports,
    device_control: dict[Node, Ports],
    forced: Collection[Node],
    movable: Collection[Node],
) -> set[Node]:
    """`forced`, and those of `movable` that should join them on the host.

    `device_control` stays on the device, with some of its values on the host.
    Of two equal cuts, the one that leaves state in place wins, then the one with less host work.
    """
    vertex = {node: index for index, node in enumerate(movable, 2)}
    vertex.update(dict.fromkeys(forced, _HOST_SIDE))
    # The vertices that make or read each array, and the arrays that must be in host memory.
    touching: defaultdict[Value, set[int]] = defaultdict(set)
    stored: set[Value] = set()

    def attach(values: Sequence[Value], on_host: Sequence[bool]) -> None:
        for value, is_host in zip(values, on_host, strict=True):
            touching[value].add(_HOST_SIDE if is_host else _DEVICE_SIDE)
            if is_host:
                stored.add(value)

    attach(graph.ends, [*ports.inputs, *ports.outputs])
    for node in graph.nodes:
        if node in device_control:
            attach(node.values, [*device_control[node].inputs, *device_control[node].outputs])
        else:
            for value in node.values:
                touching[value].add(vertex.get(node, _DEVICE_SIDE))
        for value in node.inputs:
            if value.constant is not None:
                touching[value].add(_DEVICE_SIDE)

    # Elementwise nodes join arrays of one shape only, so bits an element are the whole cost.
    # State costs one more, which only breaks ties.
    costs = []
    for value, vertices in touching.items():
        if value.shape and len(vertices) > 1:
            costs.append((8 * value.itemsize + (value in stored), vertices))
    reached = _smallest_source_side(len(movable) + 2, costs)
    return {node for node, index in vertex.items() if index in reached}


def _smallest_source_side(count: int, costs: Sequence[tuple[int, set[int]]]) -> set[int]:
    """Cuts a hypergraph: each entry is paid for once if its vertices end up on both sides."""
    edges: list[tuple[int, int, int]] = []
    for cost, vertices in costs:
        # Every path between two of its vertices goes through one edge, which holds the cost.
        entry, leave, count = count, count + 1, count + 2
        edges.append((entry, leave, cost))
        for index in vertices:
            edges += [(index, entry, _UNCUTTABLE), (leave, index, _UNCUTTABLE)]
    if not edges:
        return {_HOST_SIDE}
    tails, heads, weights = np.array(edges, np.int32).T
    capacity = csr_array((weights, (tails, heads)), shape=(count, count))
    # After a maximum flow, the smallest side is what the source can still reach.
    spare = capacity - csgraph.maximum_flow(capacity, _HOST_SIDE, _DEVICE_SIDE).flow
    order = csgraph.breadth_first_order(spare > 0, _HOST_SIDE, return_predecessors=False)
    return set(np.asarray(order).tolist())
