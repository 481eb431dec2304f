"""Runs the passes that turn a graph into a program."""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence

from offload_opt._compiler import control_flow, lanes, pacing, pieces, place, rewrite, rules
from offload_opt._compiler.graph import Graph, Node, free_values
from offload_opt._compiler.grouping import Grouper
from offload_opt._compiler.place import Ports
from offload_opt._compiler.program import Control, Program, Region
from offload_opt._compiler.regions import Sides
from offload_opt._compiler.strategy import Strategy, Workload

_LANE_ELEMENTS = 2**16


def schedule(
    graph: Graph, ports: Ports, strategy: Strategy, ready: Sequence[float] | None = None
) -> Program:
    """Splits `graph`. `ready` ranks its inputs by when they will exist."""
    times = dict(zip(graph.inputs, ready or [0.0] * len(graph.inputs), strict=True))
    state = {v for v, on_host in zip(graph.inputs, ports.inputs, strict=True) if on_host}
    if strategy.control_flow in ("auto", "around"):
        for node, found in place.control_ports(graph, ports).items():
            state.update(itertools.compress(node.outputs, found.outputs))
        graph = rewrite.sink_into_branches(graph, state, [v for v in times if times[v] > 0])
    graph = rewrite.copy_cheap_nodes(graph)
    touching = place.control_ports(graph, ports) if strategy.control_flow != "device" else {}
    inside = [node for node in touching if _goes_inside(node, strategy)]
    split = {node: found for node, found in touching.items() if node not in inside}
    movable = [node for node in graph.nodes if rules.is_array_elementwise(node)]
    host = place.host_nodes(graph, ports, split, inside, movable)
    sides = Sides(graph, ports, split, host, strategy.wire_dtype)

    offloaded = sides.stored | sides.homebound
    large = min([_LANE_ELEMENTS, *(value.size for value in offloaded)])
    tasks = lanes.cut(graph, large, times, host)
    hosted = [task for task in tasks if not host.isdisjoint(task.nodes)]
    if callable(strategy.choose_streamed):
        choices = strategy.choose_streamed([_workload(task.nodes, sides) for task in hosted])
    else:
        choices = [strategy.choose_streamed] * len(hosted)
    streamed = {
        n for task, chosen in zip(hosted, choices, strict=True) if chosen for n in task.nodes
    }
    sides = Sides(graph, ports, split, host - streamed, strategy.wire_dtype)
    groups = Grouper(
        sides, strategy.limits, tasks, lambda n: _control(n, split[n], strategy)
    ).groups()
    paced = pacing.pace(list(groups), times, large)
    return Program(graph, ports, pacing.pipeline(paced, times, strategy.limits))


def _goes_inside(node: Node, strategy: Strategy) -> bool:
    if strategy.control_flow == "around":
        return False
    if strategy.control_flow == "auto":
        # Around regions, a loop would cross the link on every turn; a cond can skip the trip.
        return node.name != "cond" and not rules.obstacle_to_host(node, may_be_sharded=True)
    sharded = any(pieces.visible_devices(value.aval) > 1 for value in node.inputs)
    obstacle = rules.obstacle_to_host(node, may_be_sharded=sharded)
    if obstacle:
        warnings.warn(
            f"This {node.name} cannot run inside a host region, because it holds {obstacle}. It "
            'runs on the device, with regions in its bodies. Pass control_flow="auto" to accept '
            "that.",
            stacklevel=2,
        )
    return not obstacle


def _workload(nodes: list[Node], sides: Sides) -> Workload:
    regions = [step for step in sides.steps(nodes, lambda node: node) if isinstance(step, Region)]
    state = sum(v.nbytes for v in free_values(nodes) if v in sides.stored)
    state += sum(v.nbytes for v in sides.results(nodes) if v in sides.homebound)
    crossing = sum(
        region.link_bytes(value)
        for region in regions
        for value in (*(v for v in region.inputs if not sides.in_host_memory(v)), *region.to_device)
    )
    return Workload(link_if_host=crossing, link_if_streamed=state, host_memory=state + crossing)


def _control(node: Node, ports: Ports, strategy: Strategy) -> Control:
    if node.name == "cond":
        # The GPU compiler can abort on a loop in a region in a branch.
        strategy = dataclasses.replace(strategy, control_flow="around")
    if control_flow.is_rare(node):
        # Its time does not count, and streaming needs the least memory.
        strategy = dataclasses.replace(strategy, choose_streamed=True)
    bodies = []
    for body, positions in zip(node.bodies, control_flow.operand_positions(node), strict=True):
        is_predicate = node.name == "while" and body is node.bodies[0]
        outputs = [False] if is_predicate else ports.outputs
        inner = Ports([ports.inputs[position] for position in positions], outputs)
        bodies.append(schedule(body, inner, strategy))
    return Control(node, ports, bodies)
