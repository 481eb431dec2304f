"""Decides, node by node, what runs on the host: a minimum cut of the bytes on the link."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
from scipy.sparse import csgraph, csr_array

from offload_opt._compiler import control_flow, rules
from offload_opt._compiler.graph import Graph, Node, Value, readers

_HOST_SIDE, _DEVICE_SIDE = 0, 1
_UNCUTTABLE = 2**24


@dataclasses.dataclass(frozen=True)
class Ports:
    """Which operands and results of a graph, or of a control-flow node, are in host memory."""

    inputs: Sequence[bool]
    outputs: Sequence[bool]


def control_ports(graph: Graph, ports: Ports) -> dict[Node, Ports]:
    """The control-flow nodes that touch host state, and where their values should be."""
    if not any(node.bodies for node in graph.nodes):
        return {}
    stored = {v for v, on_host in zip(graph.inputs, ports.inputs, strict=True) if on_host}
    # The TPU compiler fails on complex host arrays in control flow, so they are streamed.
    stored = {value for value in stored if not rules.is_complex(value)}
    derived = set(stored)
    for node in graph.nodes:
        if node.bodies or rules.is_array_elementwise(node):
            shapes = {value.shape for value in node.inputs if value in derived}
            derived.update(value for value in node.outputs if value.shape in shapes)
    homebound = {v for v, on_host in zip(graph.outputs, ports.outputs, strict=True) if on_host}
    for node in reversed(graph.nodes):
        if node.bodies or rules.is_array_elementwise(node):
            shapes = {value.shape for value in node.outputs if value in homebound}
            homebound.update(v for v in node.inputs if v.shape in shapes and v in derived)
    homebound = {value for value in homebound & derived if not rules.is_complex(value)}

    found = {}
    for node in (node for node in graph.nodes if node.bodies):
        inputs = [value in stored or value in homebound for value in node.inputs]
        outputs = [value in homebound and node.name == "cond" for value in node.outputs]
        for position in control_flow.sliced_positions(node):
            inputs[position] = False
        for result, position in enumerate(control_flow.carry_positions(node)):
            outputs[result] = inputs[position] = node.outputs[result] in homebound
        if any(inputs):
            found[node] = Ports(inputs, outputs)
            stored.update(v for v, on_host in zip(node.outputs, outputs, strict=True) if on_host)
    return found


def host_nodes(
    graph: Graph,
    ports: Ports,
    split: dict[Node, Ports],
    forced: Collection[Node],
    movable: Collection[Node],
) -> set[Node]:
    """`forced`, and those of `movable` that should join them on the host.

    `split` holds control flow that stays on the device with some of its values on the host.
    Of two equal cuts, the one that leaves state in place wins, then the one with less host work.
    """
    vertex = {node: index for index, node in enumerate(movable, 2)}
    vertex.update(dict.fromkeys(forced, _HOST_SIDE))
    ends: dict[Value, set[int]] = {}
    stored: set[Value] = set()

    def attach(values: Sequence[Value], on_host: Sequence[bool]) -> None:
        for value, is_host in zip(values, on_host, strict=True):
            ends.setdefault(value, set()).add(_HOST_SIDE if is_host else _DEVICE_SIDE)
            if is_host:
                stored.add(value)

    attach(graph.inputs, ports.inputs)
    attach(graph.outputs, ports.outputs)
    for node in graph.nodes:
        if node in split:
            attach(node.values, [*split[node].inputs, *split[node].outputs])
        else:
            for value in node.values:
                ends.setdefault(value, set()).add(vertex.get(node, _DEVICE_SIDE))
    for value in readers(graph):
        if value.constant is not None:
            ends.setdefault(value, set()).add(_DEVICE_SIDE)

    # Elementwise nodes join arrays of one shape only, so bytes an element are the whole cost.
    costs = [
        (8 * value.itemsize + (value in stored), touching)
        for value, touching in ends.items()
        if value.shape and len(touching) > 1
    ]
    reached = _smallest_source_side(len(movable) + 2, costs)
    return {node for node, index in vertex.items() if index in reached}


def _smallest_source_side(count: int, costs: Sequence[tuple[int, set[int]]]) -> set[int]:
    """Cuts a hypergraph: each entry is paid for once if its vertices end up on both sides."""
    edges: list[tuple[int, int, int]] = []
    for cost, vertices in costs:
        entry, leave, count = count, count + 1, count + 2
        edges.append((entry, leave, cost))
        for index in vertices:
            edges += [(index, entry, _UNCUTTABLE), (leave, index, _UNCUTTABLE)]
    if not edges:
        return {_HOST_SIDE}
    tails, heads, weights = np.array(edges, np.int32).T
    capacity = csr_array((weights, (tails, heads)), shape=(count, count))
    spare = capacity - csgraph.maximum_flow(capacity, _HOST_SIDE, _DEVICE_SIDE).flow
    order = csgraph.breadth_first_order(spare > 0, _HOST_SIDE, return_predecessors=False)
    return set(np.asarray(order).tolist())
