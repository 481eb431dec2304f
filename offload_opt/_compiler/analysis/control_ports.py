"""Finds which operands and results of control flow should be in host memory."""

from collections.abc import Mapping, Set
from itertools import compress

from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir import Graph, Node, Ports, Value
from offload_opt._compiler.tracing import control_flow, link


def find(graph: Graph, ports: Ports) -> dict[Node, Ports]:
    """The nodes that park a gradient or run control flow on host state."""
    found = dict.fromkeys(filter(link.is_parking, graph.nodes), Ports([True], [True]))
    control = [node for node in graph.nodes if node.bodies]
    if not control:
        return found
    # The TPU compiler fails on complex host arrays in control flow, so they are streamed.
    state = {v for v in compress(graph.inputs, ports.inputs) if not rules.is_complex(v)}
    becomes_state = _between(graph, state, set(compress(graph.outputs, ports.outputs)))
    on_host = state | {parking.outputs[0] for parking in found}
    for node in control:
        inputs = [value in on_host or value in becomes_state for value in node.inputs]
        outputs = [value in becomes_state and node.name == "cond" for value in node.outputs]
        # A scan slices and stacks on the device, and a carry stays in one memory for all turns.
        for position in control_flow.sliced_positions(node):
            inputs[position] = False
        for result, position in enumerate(control_flow.carry_positions(node)):
            outputs[result] = inputs[position] = node.outputs[result] in becomes_state
        if any(inputs):
            found[node] = Ports(inputs, outputs)
            on_host.update(compress(node.outputs, outputs))
    return found


def carrying_only_state(found: Mapping[Node, Ports], state: Set[Value]) -> dict[Node, Ports]:
    """Moves to the device each carry that does not start as `state` that is on the host already.

    XLA aborts on a host carry that starts as a host call's result and is written in pieces, and on
    the gradients that a line search carries.
    """
    kept, on_host = dict[Node, Ports](), set(state)
    for node, ports in found.items():
        inputs, outputs = list(ports.inputs), list(ports.outputs)
        if node.bodies:
            for result, position in enumerate(control_flow.carry_positions(node)):
                if node.inputs[position] not in on_host:
                    outputs[result] = inputs[position] = False
            on_host.update(compress(node.outputs, outputs))
        kept[node] = Ports(inputs, outputs)
    return kept


def host_results(found: Mapping[Node, Ports]) -> set[Value]:
    results: set[Value] = set()
    for node, ports in found.items():
        results.update(compress(node.outputs, ports.outputs))
    return results


def _between(graph: Graph, old: set[Value], new: set[Value]) -> set[Value]:
    """The arrays on a path from `old` to `new` that keeps their shape: state, partly updated."""
    nodes = [node for node in graph.nodes if node.bodies or rules.is_array_elementwise(node)]
    from_old, to_new = set(old), set(new)
    for node in nodes:
        shapes = {value.shape for value in node.inputs if value in from_old}
        from_old.update(value for value in node.outputs if value.shape in shapes)
    for node in reversed(nodes):
        shapes = {value.shape for value in node.outputs if value in to_new}
        to_new.update(v for v in node.inputs if v.shape in shapes and v in from_old)
    return {value for value in from_old & to_new if not rules.is_complex(value)}
