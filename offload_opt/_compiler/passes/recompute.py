"""Gives a reduction of host arrays its own copy of the elementwise work before it.

The reduction and the later work can then each run in pieces, and no array between them is held
whole on the device. It costs a second pass, so it is for `gradients="host"` alone.

    t = add sum* g*             t1 = add sum* g*
    n = reduce_sum t      ->    n = reduce_sum t1
    u = div t n                 t = add sum* g*
                                u = div t n
"""

from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value, ancestors
from offload_opt._compiler.ir.update import Update
from offload_opt._compiler.tracing.trace import without_dead_code


def for_reductions(update: Update) -> Graph:
    graph, strategy = update.graph, update.strategy
    if strategy.parks_from is None or update.turn:
        return graph
    returned, from_host = set(graph.outputs), set(update.state)
    elementwise, nodes = list[Node](), list[Node]()
    for node in graph.nodes:
        arrays = [value for value in node.inputs if value.shape]
        reads_only_the_host = from_host.issuperset(arrays)
        if reads_only_the_host and rules.can_be_cut(node) and node.outputs[0] not in returned:
            elementwise.append(node)
            from_host.update(node.outputs)
        elif reads_only_the_host and rules.is_total(node) and _is_large(arrays[0], update):
            copies: dict[Value, Value] = {}
            for earlier in ancestors(elementwise, arrays):
                copies[earlier.outputs[0]] = earlier.outputs[0].twin()
                nodes.append(earlier.renamed(copies))
            node = node.renamed(copies)
        nodes.append(node)
    return without_dead_code(Graph(graph.inputs, nodes, graph.outputs))


def _is_large(value: Value, update: Update) -> bool:
    return value.nbytes > update.strategy.limits.smallest_piece
