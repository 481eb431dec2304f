"""Has gradients that must wait for other gradients do so in host memory.

What needs one gradient alone reads it while it is on the device. What needs all reads the copy:

                              pa* = park a
                              pb* = park b
    sa = reduce_sum a         sa = reduce_sum a
    sb = reduce_sum b    ->   sb = reduce_sum b
    s = add sa sb             s = add sa sb
    a2 = div a s              a2 = div pa* s
    b2 = div b s              b2 = div pb* s
"""

from collections.abc import Set

from offload_opt._compat import DEVICE
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir import Facts, Graph, Node, Update, Value
from offload_opt._compiler.ir.graph import ancestors, derived, free_values
from offload_opt._compiler.tracing import link, trace


def park(update: Update) -> Update:
    graph = update.graph
    of_one_gradient, waiting = _waiting(graph, update.facts.gradients - set(update.state))
    # Worth parking: what waiting nodes read, exists before the wait, and is not made from state.
    read_late = set(free_values(list(waiting)))
    candidates = (read_late & of_one_gradient) - derived(graph.nodes, update.state)
    nodes: list[Node] = []
    parked: dict[Value, Value] = {}

    def send_off(values: list[Value]) -> None:
        for value in values:
            if value in candidates and value.shape and update.strategy.parks(value):
                (parked[value],) = trace.splice(lambda x: [link.park(x, DEVICE)], [value], nodes)

    send_off(graph.inputs)
    for node in graph.nodes:
        nodes.append(node.renamed(parked) if node in waiting else node)
        send_off(node.outputs)
    # They are not state, so they take no result.
    facts = update.facts | Facts(kept=set(parked.values()))
    return update.with_graph(graph.with_nodes(nodes), facts=facts)


def _waiting(graph: Graph, gradients: Set[Value]) -> tuple[set[Value], set[Node]]:
    """The values that are made from one gradient alone, and the nodes that wait for several."""
    source = {value: value for value in gradients}
    mixed: set[Value] = set()
    waiting: set[Node] = set()
    for node in graph.nodes:
        found = {source[value] for value in node.inputs if value in source}
        if len(found) > 1 or not mixed.isdisjoint(node.inputs):
            waiting.add(node)
            mixed.update(node.outputs)
        elif found:
            source.update(dict.fromkeys(node.outputs, found.pop()))
    # Elementwise work that only serves waiting nodes waits too, so its operand is what is parked.
    returned = set(graph.outputs)
    for node in filter(rules.can_be_cut, reversed(graph.nodes)):
        if node.outputs[0] not in returned and waiting.issuperset(graph.readers[node.outputs[0]]):
            waiting.add(node)
    return set(source), waiting


def recompute_for_reductions(update: Update) -> Update:
    """Gives a reduction of large host arrays its own copy of the elementwise work before it.

    At the cost of a second pass, the reduction and the later work can then each run in pieces, and
    no array between them is held whole on the device.

        t = add sum* g*             t1 = add sum* g*
        n = reduce_sum t      ->    n = reduce_sum t1
        u = div t n                 t = add sum* g*
                                    u = div t n
    """
    graph, piece = update.graph, update.strategy.limits.smallest_piece
    returned, from_host = set(graph.outputs), set(update.state)
    elementwise, nodes = list[Node](), list[Node]()
    for node in graph.nodes:
        arrays = [value for value in node.inputs if value.shape]
        reads_only_the_host = from_host.issuperset(arrays)
        if reads_only_the_host and rules.can_be_cut(node) and node.outputs[0] not in returned:
            elementwise.append(node)
            from_host.update(node.outputs)
        elif reads_only_the_host and rules.is_total(node) and arrays[0].nbytes > piece:
            copies: dict[Value, Value] = {}
            nodes += [earlier.copied(copies) for earlier in ancestors(elementwise, arrays)]
            node = node.renamed(copies)
        nodes.append(node)
    return update.with_graph(graph.with_nodes(nodes).without_dead_code())
