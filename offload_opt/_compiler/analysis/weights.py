"""Follows weights through a graph, since they never cross the link in a narrower type."""

from collections.abc import Iterable, Mapping

from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.tracing import control_flow


def reached(graph: Graph, inputs: Iterable[Value], carried: Mapping[int, int]) -> set[Value]:
    """`inputs`, and every array that `graph` or its bodies compute from them.

    `carried` maps an output's position to the input that it becomes on the next call.
    """
    found = set(inputs)
    while True:
        for node in graph.nodes:
            if node.bodies:
                found |= _through_bodies(node, found)
            elif not found.isdisjoint(node.inputs):
                found.update(value for value in node.outputs if value.shape)
        again = {graph.inputs[i] for o, i in carried.items() if graph.outputs[o] in found}
        if again <= found:
            return found
        found |= again


def _through_bodies(node: Node, outer: set[Value]) -> set[Value]:
    found: set[Value] = set()
    carries = control_flow.carry_positions(node)
    for body, positions in zip(node.bodies, control_flow.operand_positions(node), strict=True):
        given = (
            v for v, at in zip(body.inputs, positions, strict=True) if node.inputs[at] in outer
        )
        if node.name == "while" and body is node.bodies[0]:
            found |= reached(body, given, {})
            continue
        found |= reached(body, given, {o: list(positions).index(p) for o, p in enumerate(carries)})
        found.update(
            v for v, inner in zip(node.outputs, body.outputs, strict=True) if inner in found
        )
    return found
