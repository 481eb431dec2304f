"""Grows an update back over the step's own work on gradients that wait for each other.

Only an update can take a gradient from the host. So with `gradients="host"`, clipping that is
written in the step becomes part of the update, as if it had been written in the optimizer:

    n = norm g1 g2
    c1 = div g1 n                ->     p1 m1* = update g1 g2 m* p
    p1 m1* = update c1 m* p
"""

import dataclasses
from collections.abc import Mapping

from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value, ancestors, derived
from offload_opt._compiler.ir.update import Shard
from offload_opt._compiler.step import flat_step


def adopt(graph: Graph, marker: Node, shards: Mapping[Value, Shard]) -> Graph:
    raw = _raw_gradients(graph, marker) if flat_step.can_open(marker) else set()
    if not raw:
        return graph
    flat = flat_step.open_markers(graph, [marker], shards)
    owner, reached = dict(flat.owner), set(raw)
    for node in flat.graph.nodes:
        is_plain = not (node.bodies or node.update or node.eqn.effects)
        is_on_device = not any(value.host_typed for value in node.values)
        if node not in owner and is_plain and is_on_device and not reached.isdisjoint(node.inputs):
            owner[node] = marker
            reached.update(node.outputs)
    facts = dataclasses.replace(flat.facts, gradients=(flat.facts.gradients - reached) | raw)
    grown = dataclasses.replace(flat, graph=_gathered(flat.graph, owner), owner=owner, facts=facts)
    return flat_step.close_markers(grown, overlapped=())


def _raw_gradients(graph: Graph, marker: Node) -> set[Value]:
    """The arrays that are reduced to a scalar, and then changed by it on their way to `marker`."""
    update = marker.as_update()
    if update.strategy.parks_from is None:
        return set()
    pairs = zip(update.graph.inputs, marker.inputs, strict=True)
    on_the_way = {outer for inner, outer in pairs if inner in update.facts.gradients}
    earlier, scalars = graph.nodes[: graph.nodes.index(marker)], set[Value]()
    for node in reversed(earlier):
        if not on_the_way.isdisjoint(node.outputs) and rules.is_array_elementwise(node):
            on_the_way.update(value for value in node.inputs if value.shape)
            scalars.update(value for value in node.inputs if not value.shape)
    # What the scalars are made from, as far back as the first array that is on the way.
    behind = ancestors([x for x in earlier if on_the_way.isdisjoint(x.outputs)], scalars)
    reduced = on_the_way.intersection(value for node in behind for value in node.inputs)
    return {
        value for value in reduced - set(graph.inputs) if value.size >= update.strategy.parks_from
    }


def _gathered(graph: Graph, owner: Mapping[Node, Node]) -> Graph:
    """Other nodes go ahead of the update's where they can, so that it stays in one piece."""
    first = next(at for at, node in enumerate(graph.nodes) if node in owner)
    rest = graph.nodes[first:]
    staying = [node for node in rest if node in owner or node.eqn.effects]
    late = derived(rest, [value for node in staying for value in node.outputs])
    ahead = [x for x in rest if x not in owner and not x.eqn.effects and late.isdisjoint(x.inputs)]
    moved = set(ahead)
    nodes = [*graph.nodes[:first], *ahead, *(node for node in rest if node not in moved)]
    return Graph(graph.inputs, nodes, graph.outputs)
