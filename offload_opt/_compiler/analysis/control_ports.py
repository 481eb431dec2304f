"""Finds which operands and results of control flow should be in host memory."""

from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node
from offload_opt._compiler.ir.update import Ports
from offload_opt._compiler.tracing import control_flow, link


def find(graph: Graph, ports: Ports) -> dict[Node, Ports]:
    """The nodes that park a gradient or run control flow on host state."""
    found = dict.fromkeys(filter(link.is_parking, graph.nodes), Ports([True], [True]))
    if not any(node.bodies for node in graph.nodes):
        return found
    on_host_now = {v for v, on_host in zip(graph.inputs, ports.inputs, strict=True) if on_host}
    # The TPU compiler fails on complex host arrays in control flow, so they are streamed.
    on_host_now = {value for value in on_host_now if not rules.is_complex(value)}
    derived = set(on_host_now)
    for node in graph.nodes:
        if node.bodies or rules.is_array_elementwise(node):
            shapes = {value.shape for value in node.inputs if value in derived}
            derived.update(value for value in node.outputs if value.shape in shapes)
    ends_on_host = {v for v, on_host in zip(graph.outputs, ports.outputs, strict=True) if on_host}
    for node in reversed(graph.nodes):
        if node.bodies or rules.is_array_elementwise(node):
            shapes = {value.shape for value in node.outputs if value in ends_on_host}
            ends_on_host.update(v for v in node.inputs if v.shape in shapes and v in derived)
    ends_on_host = {value for value in ends_on_host & derived if not rules.is_complex(value)}

    on_host_now.update(node.outputs[0] for node in found)
    for node in (node for node in graph.nodes if node.bodies):
        inputs = [value in on_host_now or value in ends_on_host for value in node.inputs]
        outputs = [value in ends_on_host and node.name == "cond" for value in node.outputs]
        for position in control_flow.sliced_positions(node):
            inputs[position] = False
        for result, position in enumerate(control_flow.carry_positions(node)):
            outputs[result] = inputs[position] = node.outputs[result] in ends_on_host
        if any(inputs):
            found[node] = Ports(inputs, outputs)
            on_host_now.update(
                v for v, on_host in zip(node.outputs, outputs, strict=True) if on_host
            )
    return found
