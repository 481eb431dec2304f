"""Has each remaining scan move its own layers across the link, and do its own casts and views.

w = device_put w*                 y h* = for each layer i:
y h = scan(layer) x w       ->        fetch w*[i + 1]
h* = park h                           h*[i] = park x
                                      x = layer x w[i]
"""

from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.ir.update import Facts
from offload_opt._compiler.step.layer_loop import ForwardLoop, parks_of
from offload_opt._compiler.step.reader import Reader
from offload_opt._compiler.tracing import control_flow, trace


def into_scans(graph: Graph, facts: Facts) -> Graph:
    nodes, renamed, absorbed = list[Node](), dict[Value, Value](), set[Node]()
    for node in graph.nodes:
        if loop := _loop_for(node, graph, facts):
            operands = [renamed.get(value, value) for value in loop.inputs]
            renamed.update(zip(loop.outputs, trace.splice(loop, operands, nodes), strict=True))
            absorbed.update(loop.parks.values())
        elif node not in absorbed:
            nodes.append(node.renamed(renamed))
    outputs = [renamed.get(value, value) for value in graph.outputs]
    return trace.without_dead_code(Graph(graph.inputs, nodes, outputs))


def _loop_for(node: Node, graph: Graph, facts: Facts) -> ForwardLoop | None:
    if not control_flow.is_long_scan(node):
        return None
    reader, parks = Reader(graph, node, facts), parks_of(graph, node)
    return ForwardLoop(reader, parks) if reader.saves_a_copy or parks else None
