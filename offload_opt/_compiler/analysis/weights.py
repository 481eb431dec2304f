"""Follows weights through a graph, since they never cross the link in a narrower type."""

from collections.abc import Iterable, Mapping

from offload_opt._compiler.ir import Graph, Node, Value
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
        # A result that holds weights makes its input one too, so go round until nothing is added.
        again = {graph.inputs[to] for at, to in carried.items() if graph.outputs[at] in found}
        if again <= found:
            return found
        found |= again


def _through_bodies(node: Node, outer: set[Value]) -> set[Value]:
    """What control flow computes from `outer`, in its bodies and among its results."""
    found: set[Value] = set()
    for body, operands in control_flow.bodies_with_operands(node):
        given = [x for x, operand in zip(body.inputs, operands, strict=True) if operand in outer]
        if node.name == "while" and body is node.bodies[0]:
            found |= reached(body, given, {})  # The condition gives none of the node's results.
            continue
        skipped = len(node.inputs) - len(operands)  # A body takes the node's last operands.
        carries = [position - skipped for position in control_flow.carry_positions(node)]
        found |= reached(body, given, dict(enumerate(carries)))
        found.update(v for v, x in zip(node.outputs, body.outputs, strict=True) if x in found)
    return found
