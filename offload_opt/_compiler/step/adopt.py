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
from offload_opt._compiler.ir import Graph, Node, Shard, Value
from offload_opt._compiler.ir.graph import ancestors, read_by
from offload_opt._compiler.step import flat_step
from offload_opt._compiler.step.flat_step import FlatStep


def adopt(graph: Graph, shards: Mapping[Value, Shard]) -> Graph:
    for marker in graph.markers:
        if marker not in graph.nodes or not flat_step.can_open(marker):
            continue
        if raw := _raw_gradients(graph, marker):
            flat = flat_step.open_markers(graph, [marker], shards)
            graph = flat_step.close_markers(_with_work_on(raw, flat, marker), overlapped=())
    return graph


def _raw_gradients(graph: Graph, marker: Node) -> set[Value]:
    """The arrays that are reduced to a scalar, and then changed by it on their way to `marker`."""
    on_the_way, scalars = set(marker.gradients()), set[Value]()
    earlier = graph.nodes[: graph.nodes.index(marker)]
    for node in reversed(earlier):
        if not on_the_way.isdisjoint(node.outputs) and rules.is_array_elementwise(node):
            on_the_way.update(value for value in node.inputs if value.shape)
            scalars.update(value for value in node.inputs if not value.shape)
    # What the scalars are made from, as far back as the first array that is on the way.
    behind = ancestors([x for x in earlier if on_the_way.isdisjoint(x.outputs)], scalars)
    reduced = on_the_way.intersection(read_by(behind)).difference(graph.inputs)
    return set(filter(marker.as_update().strategy.parks, reduced))


def _with_work_on(raw: set[Value], flat: FlatStep, marker: Node) -> FlatStep:
    """Hands `marker` what the step computes from the `raw` gradients."""
    nodes, reached = list[Node](), set(raw)
    for node in flat.graph.nodes:
        is_plain = not (node.owner or node.bodies or node.update or node.eqn.effects)
        is_on_device = not any(value.host_typed for value in node.values)
        if is_plain and is_on_device and not reached.isdisjoint(node.inputs):
            node = dataclasses.replace(node, owner=marker)
            reached.update(node.outputs)
        nodes.append(node)
    facts = dataclasses.replace(flat.facts, gradients=(flat.facts.gradients - reached) | raw)
    return dataclasses.replace(flat, graph=flat.graph.with_nodes(_gathered(nodes)), facts=facts)


def _gathered(nodes: list[Node]) -> list[Node]:
    """Other nodes go ahead of the update's where they can, so that it stays in one piece."""
    first = next(at for at, node in enumerate(nodes) if node.owner)
    ahead, behind, late = nodes[:first], list[Node](), set[Value]()
    for node in nodes[first:]:
        if node.owner or node.eqn.effects or not late.isdisjoint(node.inputs):
            behind.append(node)
            late.update(node.outputs)
        else:
            ahead.append(node)
    return ahead + behind
