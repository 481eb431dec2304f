"""Grows each update over the elementwise work that finishes its results.

`optax.apply_updates` then runs inside it, as does a caller's choice between old and new state.

    u m1* = update g m*
    p1 = add p u              ->    p1 m1* = update g m* p
"""

import dataclasses

from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value, ancestors, followers, free_values
from offload_opt._compiler.ir.update import Ports, Update
from offload_opt._compiler.tracing import control_flow, extract
from offload_opt._compiler.tracing.trace import without_dead_code


def absorb(graph: Graph, markers: list[Node]) -> Graph:
    for marker in markers:
        graph = _grow(graph, marker)
    return graph


def _grow(graph: Graph, marker: Node) -> Graph:
    can_move = rules.finishing(graph).__contains__
    before, moved, after = followers(graph.nodes, marker, marker.outputs, (), can_move)
    needed = {*graph.outputs, *(value for node in after for value in node.inputs)}
    if not any(node.outputs[0].shape for node in moved) and not _has_a_spare_copy(marker, needed):
        return graph
    # A fill would cross the link as an array, and so it comes along.
    read = {value for node in moved for value in node.inputs}
    fills = [node for node in before if rules.is_fill(node) and node.outputs[0] in read]
    grown = _with_nodes(marker, fills, moved, needed)
    return without_dead_code(Graph(graph.inputs, [*before, grown, *after], graph.outputs))


def _has_a_spare_copy(marker: Node, needed: set[Value]) -> bool:
    """Whether it also returns some of its new state on the device, where nothing reads it."""
    update = marker.as_update()
    state, pairs = set(update.new_state), zip(marker.outputs, update.graph.outputs, strict=True)
    return any(inner in state and not v.host_typed and v not in needed for v, inner in pairs)


def _with_nodes(marker: Node, fills: list[Node], moved: list[Node], needed: set[Value]) -> Node:
    """`marker`, with `fills` and `moved` after its own nodes. `needed` is read after them."""
    update, added = marker.as_update(), [*fills, *moved]
    inner = dict(zip(marker.values, update.graph.ends, strict=True))
    extra = [value for value in free_values(added) if value not in inner]
    for value in [*extra, *(node.outputs[0] for node in added)]:
        inner[value] = extract.without_memory(value)
    refreshed = _refreshed(update.graph)
    nodes = [*update.graph.nodes, *(node.renamed(inner).renamed(refreshed) for node in added)]
    results = [value for node in (marker, *moved) for value in node.outputs if value in needed]
    new_inputs = [inner[value] for value in extra]
    graph = Graph([*update.graph.inputs, *new_inputs], nodes, [inner[value] for value in results])

    still_read = {inner[value] for value in marker.inputs + extra if value in needed}
    kept = still_read & {*update.facts.kept, *new_inputs}
    summed_here = {inner.get(value) for node in moved for value in node.inputs}
    like, replaces = _inherited(update, marker, added, inner)
    grown = dataclasses.replace(
        update,
        graph=without_dead_code(graph),
        ports=Ports(
            [*update.ports.inputs, *(value.host_typed for value in extra)],
            [value.host_typed for value in results],
        ),
        facts=dataclasses.replace(update.facts, kept=kept),
        replaces=replaces,
        sharded_like={at: like[value] for at, value in enumerate(results) if value in like},
        sums={value: x for value, x in update.sums.items() if value not in summed_here},
    )
    return Node(marker.eqn, marker.inputs + extra, results, update=grown)


def _inherited(
    update: Update, marker: Node, added: list[Node], inner: dict[Value, Value]
) -> tuple[dict[Value, Value], dict[Value, Value]]:
    """What each new result is sharded like, and the state that it replaces: as its operand."""
    like = {marker.outputs[at]: value for at, value in update.sharded_like.items()}
    replaces = dict(update.replaces)
    for node in added:
        (result,) = node.outputs
        for source in (value for value in node.inputs if value.shape == result.shape):
            if source in like:
                like[result] = like[source]
            if result.host_typed and inner.get(source) in replaces:
                replaces[inner[result]] = replaces[inner[source]]
    return like, replaces


def _refreshed(graph: Graph) -> dict[Value, Value]:
    """What a rare `cond` makes of a cache and its key. To keep the old would take a copy."""
    found = {}
    for cond in (node for node in graph.nodes if node.rare):
        checks = filter(None, map(control_flow.cache_keys, ancestors(graph.nodes, cond.inputs[:1])))
        for stored, current in checks:
            if stored in graph.inputs:
                found[stored] = current
                found.update((old, new) for new, old in control_flow.passed_on(cond).items())
    return found
