"""Grows each update over the elementwise work that finishes its results.

`optax.apply_updates` then runs inside it, as does a caller's choice between old and new state.
"""

import dataclasses

from offload_opt._compat import DEVICE
from offload_opt._compiler.analysis import control_ports, rules
from offload_opt._compiler.ir.graph import Graph, Node, Value, ancestors, followers
from offload_opt._compiler.ir.update import Ports
from offload_opt._compiler.tracing.trace import without_dead_code


def absorb(graph: Graph, markers: list[Node]) -> Graph:
    for marker in markers:
        graph = _grow(graph, marker)
    return graph


def _grow(graph: Graph, marker: Node) -> Graph:
    can_move = rules.finishing(graph).__contains__
    before, moved, after = followers(graph.nodes, marker, marker.outputs, (), can_move)
    if not any(node.outputs[0].shape for node in moved):
        return graph
    # A fill would cross the link as an array, and so it comes along.
    read = {value for node in moved for value in node.inputs}
    fills = [node for node in before if rules.is_fill(node) and node.outputs[0] in read]
    needed = {*graph.outputs, *(value for node in after for value in node.inputs)}
    grown = _with_nodes(marker, fills, moved, needed)
    return without_dead_code(Graph(graph.inputs, [*before, grown, *after], graph.outputs))


def _with_nodes(marker: Node, fills: list[Node], moved: list[Node], needed: set[Value]) -> Node:
    update = marker.update
    assert update is not None
    inner = dict(zip(marker.values, update.graph.ends, strict=True))
    replaces = dict(update.replaces)
    models = {marker.outputs[at]: model for at, model in update.sharded_like.items()}
    extra, nodes, fresh = [], list(update.graph.nodes), _refreshed(update.graph)

    def within(value: Value) -> Value:
        inner[value] = Value(value.aval.update(memory_space=DEVICE))
        return inner[value]

    for node in (*fills, *moved):
        extra += dict.fromkeys(v for v in node.inputs if v not in inner and not v.literal)
        inputs = [v if v.literal else inner.get(v) or within(v) for v in node.inputs]
        inputs = [fresh.get(value, value) for value in inputs]
        (result,) = node.outputs
        nodes.append(node.rewired(inputs, [within(result)]))
        for source in (value for value in node.inputs if value.shape == result.shape):
            if source in models:
                models[result] = models[source]
            if result.host_typed and inner.get(source) in replaces:
                replaces[inner[result]] = replaces[inner[source]]

    results = [value for node in (marker, *moved) for value in node.outputs if value in needed]
    outputs = [inner[value] for value in results]
    still_read = {inner[value] for value in marker.inputs + extra if value in needed}
    inputs = [*update.graph.inputs, *(inner[value] for value in extra)]
    added = {value for node in moved for value in node.inputs}
    grown = dataclasses.replace(
        update,
        graph=without_dead_code(Graph(inputs, nodes, outputs)),
        ports=Ports(
            [*update.ports.inputs, *(value.host_typed for value in extra)],
            [value.host_typed for value in results],
        ),
        kept=frozenset(still_read & {*update.kept, *(inner[value] for value in extra)}),
        replaces=replaces,
        sharded_like={at: models[value] for at, value in enumerate(results) if value in models},
        sums={
            inner[value]: update.sums[inner[value]]
            for value in marker.outputs
            if inner[value] in update.sums and value not in added
        },
    )
    return Node(marker.eqn, marker.inputs + extra, results, update=grown)


def _refreshed(graph: Graph) -> dict[Value, Value]:
    """What a rare `cond` makes of a cache and its key. To keep the old would take a copy."""
    found = {}
    for cond in (node for node in graph.nodes if node.rare):
        comparison = next(
            (x for x in ancestors(graph.nodes, cond.inputs[:1])[::-1] if x.name == "eq"), None
        )
        if comparison and comparison.inputs[1] in graph.inputs:
            found[comparison.inputs[1]] = comparison.inputs[0]
            found.update((old, new) for new, old in control_ports.passed_on(cond).items())
    return found
