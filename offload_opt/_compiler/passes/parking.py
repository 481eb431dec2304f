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

import dataclasses
from collections.abc import Set

from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value, derived, free_values, readers
from offload_opt._compiler.ir.update import Facts, Update
from offload_opt._compiler.tracing import link, trace


def park(update: Update) -> Update:
    graph, smallest = update.graph, update.strategy.parks_from
    if smallest is None or update.turn:
        return update
    of_one_gradient, waiting = _waiting(graph, update.facts.gradients - set(update.state))
    # Worth parking: what waiting nodes read, exists before the wait, and is not made from state.
    read_late = set(free_values(list(waiting)))
    candidates = (read_late & of_one_gradient) - derived(graph.nodes, update.state)
    nodes: list[Node] = []
    parked: dict[Value, Value] = {}

    def send_off(values: list[Value]) -> None:
        for value in values:
            if value in candidates and value.shape and value.size >= smallest:
                (parked[value],) = trace.splice(lambda x: [link.park(x)], [value], nodes)

    send_off(graph.inputs)
    for node in graph.nodes:
        nodes.append(node.renamed(parked) if node in waiting else node)
        send_off(node.outputs)
    # They are not state, so they take no result.
    facts = update.facts | Facts(kept=set(parked.values()))
    return dataclasses.replace(update, graph=Graph(graph.inputs, nodes, graph.outputs), facts=facts)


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
    read_by, returned = readers(graph), set(graph.outputs)
    for node in filter(rules.can_be_cut, reversed(graph.nodes)):
        if node.outputs[0] not in returned and waiting.issuperset(read_by.get(node.outputs[0], ())):
            waiting.add(node)
    return set(source), waiting
