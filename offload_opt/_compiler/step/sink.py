"""Moves the per-layer part of each update into the scan that makes its gradients.

g = scan(backward) w                     w1 m1* = for each layer i:
w1 m1* = update g m* w           ->          g = backward w[i]
                                             w[i], m*[i] = update g m*[i] w[i]
"""

import dataclasses
from collections.abc import Iterable, Iterator

from offload_opt._compat import Shape
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir import Facts, Graph, Node, Value
from offload_opt._compiler.ir.graph import ancestors, derived, made_by, read_by
from offload_opt._compiler.ir.program import Obstacle
from offload_opt._compiler.step import flat_step, layers
from offload_opt._compiler.step.flat_step import FlatStep
from offload_opt._compiler.step.layer_loop import LayerLoop
from offload_opt._compiler.step.layer_work import LayerWork
from offload_opt._compiler.step.layers import Layers
from offload_opt._compiler.step.obstacles import SCAN_THE_STACK
from offload_opt._compiler.step.reader import Reader
from offload_opt._compiler.tracing import control_flow, trace


def sink(graph: Graph, facts: Facts) -> tuple[Graph, Facts, list[Obstacle]]:
    """Also returns why some gradients still exist whole."""
    obstacles: list[Obstacle] = []
    for body in scanned_bodies(graph):
        scan = scan_with(body, graph)
        if scan is None:
            continue
        late = derived(graph.nodes, scan.outputs)
        markers = [x for x in graph.markers if not late.isdisjoint(x.inputs)]
        obstacles += _asked_about(_summed(scan, graph, markers), markers)
        direct = _fed_by(graph, control_flow.stacked_results(scan))
        markers = [x for x in markers if not direct.isdisjoint(x.inputs) and can_divide(x)]
        if not markers:
            continue
        flat = flat_step.open_markers(graph, markers, facts.shards)
        scan = scan_with(body, flat.graph) or scan
        found, left_whole = layers.find(flat, scan)
        obstacles += _asked_about(left_whole, markers)
        if found.cuts or found.parked:
            graph, facts = with_loop(flat, found, Reader(flat.graph, scan, facts), facts)
    return graph, facts, obstacles


def scanned_bodies(graph: Graph) -> list[Graph]:
    """A rewrite replaces nodes, so each scan is found again by its body."""
    return [node.bodies[0] for node in graph.nodes if control_flow.is_long_scan(node)]


def scan_with(body: Graph, graph: Graph) -> Node | None:
    return next((node for node in graph.nodes if body in node.bodies), None)


def can_divide(marker: Node) -> bool:
    """Whether its work can be opened and cut into layers.

    A loop that was made for another scan leaves its first and last turn among the step's nodes.
    Those markers take whole stacks and work on one layer, so their graphs do not fit the step's.
    """
    return marker.as_update().turn is None and flat_step.can_open(marker)


def _asked_about(obstacles: Iterable[Obstacle], markers: list[Node]) -> Iterator[Obstacle]:
    """Notes which of these gradients `gradients="host"` was meant for."""
    for obstacle in obstacles:
        is_unwanted = any(x.as_update().strategy.parks(obstacle.array) for x in markers)
        yield dataclasses.replace(obstacle, is_unwanted=is_unwanted)


def _fed_by(graph: Graph, values: list[Value]) -> set[Value]:
    """`values`, and what is computed from them without another loop."""
    return derived([node for node in graph.nodes if node.name not in ("scan", "while")], values)


def _summed(scan: Node, graph: Graph, markers: list[Node]) -> Iterator[Obstacle]:
    """Gradients that a scan adds up, over micro-batches for one, are finished only at its end."""
    stacks: dict[Shape, Value] = {}
    for marker in markers:
        stacks.update((x.shape, x) for x in marker.gradients() if len(x.shape) > 2)
    sums = [value for value in control_flow.final_carry(scan) if value.shape in stacks]
    reached = _fed_by(graph, sums)
    for value in sums:
        if stacks[value.shape] in reached:
            yield Obstacle(value, scan, "it is a sum over the turns of this loop", SCAN_THE_STACK)


def with_loop(flat: FlatStep, found: Layers, reader: Reader, facts: Facts) -> tuple[Graph, Facts]:
    """The step with a loop in place of the scan, and `facts` with those of the updates' results."""
    before, after = _around_the_loop(flat, found, reader)
    loop = LayerLoop(LayerWork(flat, found, {*flat.graph.outputs, *read_by(after)}, reader))
    step = trace.Rewriter(flat.graph)
    step.keep(*before)
    step.replace(loop.outputs, loop, loop.inputs)
    step.keep(*after)

    moved = [(new, old) for old, new in step.names.items()]
    # A parked gradient is not state, so it must not take a result.
    inherited = Facts(weights=flat.facts.weights, kept=found.parked).carried_over(moved)
    rewritten = dataclasses.replace(flat, graph=step.graph(), facts=flat.facts | inherited)
    closed = flat_step.close_markers(rewritten, overlapped=set(before))
    facts |= flat.facts_of_results()
    return closed.without_dead_code(), facts | facts.carried_over(moved)


def _around_the_loop(
    flat: FlatStep, found: Layers, reader: Reader
) -> tuple[list[Node], list[Node]]:
    """The nodes that run before the loop, and those that run after it."""
    graph, scan = flat.graph, reader.scan
    operands = {*reader.inputs, *read_by(found.cuts)}
    outside = [node for node in graph.nodes if node is not scan and node not in found.sunk]
    outside = ancestors(outside, [*graph.outputs, *operands], effects=True)

    # Effects keep their order, so what follows a later one cannot move ahead of the loop.
    earlier_effects = [x for x in graph.nodes[: graph.nodes.index(scan)] if x.eqn.effects]
    later_effects = [x for x in outside if x.eqn.effects and x not in earlier_effects]
    late = derived(graph.nodes, made_by([scan, *found.sunk, *later_effects]))

    # Whatever can be finished goes first, and frees its gradient.
    wanted = operands.difference(made_by(found.cuts)).union(read_by(earlier_effects))
    for node in outside:
        if not node.eqn.effects:
            wanted.update(v for v in node.outputs if v not in late and _is_finished(v, node, flat))
    early = {*ancestors(outside, wanted), *earlier_effects}
    rest = [node for node in outside if node not in early]
    return [x for x in outside if x in early], ancestors(rest, graph.outputs, effects=True)


def _is_finished(value: Value, node: Node, flat: FlatStep) -> bool:
    """False for an array in the middle of an update, which would have to be stored."""
    is_midway = value.shape and (rules.is_elementwise(node) or rules.is_rowwise(node))
    return value in flat.results or not node.owner or not is_midway
