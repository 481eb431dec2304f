"""Moves the per-layer part of each update into the scan that makes its gradients."""

import dataclasses
from collections.abc import Callable, Container, Mapping

from offload_opt._compat import HOST, Shape
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value, ancestors, derived
from offload_opt._compiler.ir.update import Shard
from offload_opt._compiler.step import flat_step, layers
from offload_opt._compiler.step.flat_step import FlatStep
from offload_opt._compiler.step.layer_fetch import Reader
from offload_opt._compiler.step.layer_loop import LayerLoop
from offload_opt._compiler.step.layers import Layers, Obstacle
from offload_opt._compiler.tracing import trace


def sink(
    graph: Graph,
    shards: Mapping[Value, Shard],
    stored: Container[Value],
    is_open: Callable[[Node], bool],
) -> tuple[Graph, list[Obstacle]]:
    """Also returns why some gradients still exist whole. `is_open` tells the markers to look at.

    `stored` are the step's arguments in host memory.
    """
    obstacles: list[Obstacle] = []
    for body in [
        x.bodies[0] for x in graph.nodes if x.name == "scan" and x.eqn.params["length"] > 1
    ]:
        scan = next((node for node in graph.nodes if body in node.bodies), None)
        if scan is None:
            continue
        late = derived(graph.nodes, scan.outputs)
        markers = [x for x in graph.nodes if is_open(x) and any(v in late for v in x.inputs)]
        obstacles += _summed(scan, graph, markers)
        direct = _fed_by(graph, layers.stacked_results(scan))
        markers = [x for x in markers if not direct.isdisjoint(x.inputs) and flat_step.can_open(x)]
        if not markers:
            continue
        flat = flat_step.open_markers(graph, markers, shards)
        found = layers.find(flat, next(node for node in flat.graph.nodes if body in node.bodies))
        obstacles += found.obstacles
        if found.cuts or found.parked:
            graph = _with_loop(flat, found, Reader(flat.graph, found.scan, stored, shards))
    return graph, obstacles


def _fed_by(graph: Graph, values: list[Value]) -> set[Value]:
    """`values`, and what is computed from them without another loop."""
    return derived([node for node in graph.nodes if node.name not in ("scan", "while")], values)


def _summed(scan: Node, graph: Graph, markers: list[Node]) -> list[Obstacle]:
    """Gradients that a scan adds up, over micro-batches for one, are finished only at its end."""
    gradients: dict[Shape, Value] = {
        value.shape: value
        for marker in markers
        if marker.update
        for value, inner in zip(marker.inputs, marker.update.graph.inputs, strict=True)
        if inner in marker.update.gradients and len(value.shape) > 2
    }
    sums = [
        v for v in scan.outputs if v not in layers.stacked_results(scan) and v.shape in gradients
    ]
    reached = _fed_by(graph, sums)
    reason = "it is a sum over the turns of this loop"
    return [Obstacle(v, scan, reason) for v in sums if gradients[v.shape] in reached]


def _with_loop(flat: FlatStep, found: Layers, reader: Reader) -> Graph:
    graph, scan = flat.graph, found.scan
    late = derived(graph.nodes, scan.outputs)
    rest = [node for node in graph.nodes if node is not scan and node not in found.sunk]
    rest = trace.without_dead_code(
        Graph(
            graph.inputs,
            rest,
            [*graph.outputs, *(v for x in (scan, *found.cuts) for v in x.inputs)],
        )
    ).nodes
    inside = {value for node in found.cuts for value in node.outputs}
    loop_reads = {v for x in (scan, *found.cuts) for v in x.inputs if v not in inside}

    # Whatever can be finished goes first, and frees its gradient. Effects keep their order.
    finished = [
        value
        for node in rest
        if late.isdisjoint(node.inputs) and not node.eqn.effects
        for value in node.outputs
        if value in flat.results
        or node not in flat.owner
        or not (value.shape and (rules.is_elementwise(node) or rules.is_rowwise(node)))
    ]
    effects = [x for x in graph.nodes[: graph.nodes.index(scan)] if x.eqn.effects]
    blocked = derived(
        rest, (v for x in rest if x.eqn.effects and x not in effects for v in x.outputs)
    )
    wanted = [
        *loop_reads,
        *(v for v in finished if v not in blocked),
        *(v for x in effects for v in x.inputs),
    ]
    early = {*ancestors(rest, wanted), *effects}
    before = [node for node in rest if node in early]
    after = trace.without_dead_code(
        Graph([], [x for x in rest if x not in early], graph.outputs)
    ).nodes
    read_later = {*graph.outputs, *(value for node in after for value in node.inputs)}

    loop, nodes = LayerLoop(flat, found, read_later, reader), list[Node]()
    moved = dict(zip(loop.outputs, trace.splice(loop, loop.inputs, nodes), strict=True))
    for old, new in moved.items():
        for table in (flat.weights, flat.results):
            if old in table:
                table.add(new)
        if new.aval.memory_space == HOST and old in found.parked:
            flat.kept.add(new)  # It is not state, so it must not take a result.
    owner = flat.owner
    for at, node in enumerate(after):
        after[at] = node.rewired([moved.get(value, value) for value in node.inputs])
        if node in owner:
            owner[after[at]] = owner[node]
    outputs = [moved.get(value, value) for value in graph.outputs]
    flat_step.keep_models_defined(flat, [*before, *nodes, *after], moved)
    before = flat_step.close_markers(
        flat, before, {*read_later, *loop.inputs, *flat.models.values()}, overlapped=True
    )
    after = flat_step.close_markers(dataclasses.replace(flat, owner=owner), after, outputs)
    return trace.without_dead_code(Graph(graph.inputs, [*before, *nodes, *after], outputs))
