"""Has gradients that must wait for other gradients do so in host memory."""

import dataclasses
from collections.abc import Set

from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value, derived, readers
from offload_opt._compiler.ir.update import Facts, Update
from offload_opt._compiler.tracing import link, trace

_MANY = object()


def park(update: Update) -> Update:
    graph, smallest = update.graph, update.strategy.parks_from
    if smallest is None or update.turn:
        return update
    state = update.state
    from_state = derived(graph.nodes, state)
    source, waiting = _waiting(graph, update.facts.gradients - set(state))
    parked: dict[Value, Value] = {}
    sending: dict[Value, list[Node]] = {}
    for value in (value for node in graph.nodes if node in waiting for value in node.inputs):
        is_gradient = source.get(value, _MANY) is not _MANY and value not in from_state
        if is_gradient and value.shape and value.size >= smallest and value not in parked:
            nodes = sending[value] = []
            (parked[value],) = trace.splice(lambda x: [link.park(x)], [value], nodes)
    made_late = {value for node in waiting for value in node.outputs}
    parked = {value: copy for value, copy in parked.items() if value not in made_late}
    nodes = [node for value in graph.inputs if value in parked for node in sending[value]]
    for node in graph.nodes:
        nodes.append(
            node.rewired([parked.get(v, v) for v in node.inputs]) if node in waiting else node
        )
        nodes += (x for value in node.outputs if value in parked for x in sending[value])
    # They are not state, so they take no result.
    facts = update.facts | Facts(kept=set(parked.values()))
    return dataclasses.replace(update, graph=Graph(graph.inputs, nodes, graph.outputs), facts=facts)


def _waiting(graph: Graph, gradients: Set[Value]) -> tuple[dict[Value, object], set[Node]]:
    """The gradient behind each value, and the nodes that need several or only serve such nodes."""
    source: dict[Value, object] = {value: value for value in gradients}
    waiting = set()
    for node in graph.nodes:
        if found := {source[value] for value in node.inputs if value in source}:
            one = found.pop() if len(found) == 1 else _MANY
            source.update(dict.fromkeys(node.outputs, one))
            if one is _MANY:
                waiting.add(node)
    read_by, returned = readers(graph), set(graph.outputs)
    for node in filter(rules.can_be_cut, reversed(graph.nodes)):
        if node.outputs[0] not in returned and waiting.issuperset(read_by.get(node.outputs[0], ())):
            waiting.add(node)
    return source, waiting
