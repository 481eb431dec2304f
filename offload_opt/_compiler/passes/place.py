"""Decides, node by node, what runs on the host."""

import dataclasses
import itertools
import operator
import warnings

from offload_opt._backends.record import Backend
from offload_opt._compiler.analysis import control_ports, lanes, min_cut, pieces, rules
from offload_opt._compiler.ir.graph import Node, free_values
from offload_opt._compiler.ir.schedule import Region
from offload_opt._compiler.ir.update import Strategy, Update, Workload
from offload_opt._compiler.passes import regions
from offload_opt._compiler.passes.placement import Placement

_LANE_ELEMENTS = 2**16


def place(update: Update, backend: Backend) -> Placement:
    graph, ports, strategy = update.graph, update.ports, update.strategy
    touching = control_ports.find(graph, ports) if strategy.control_flow != "device" else {}
    inside = [node for node in touching if node.bodies and _goes_inside(node, strategy)]
    around = {node: found for node, found in touching.items() if node not in inside}
    movable = [node for node in graph.nodes if rules.is_array_elementwise(node)]
    host = min_cut.host_nodes(graph, ports, around, inside, movable)
    placed = Placement(update, host, around, [], 0)

    offloaded = itertools.chain(placed.starts_on_host, placed.ends_on_host)
    large = min([_LANE_ELEMENTS, *(value.size for value in offloaded)])
    ready = {value: update.ready.get(value, 0.0) for value in graph.inputs}
    state = list(itertools.compress(graph.inputs, ports.inputs)) if backend.rewrites_steps else []
    tasks = lanes.cut(graph, large, ready, host, state)
    hosted = [task for task in tasks if not host.isdisjoint(task.nodes)]
    if callable(strategy.choose_streamed):
        choices = strategy.choose_streamed(
            [_workload(task.nodes, placed, backend) for task in hosted]
        )
    else:
        choices = [strategy.choose_streamed] * len(hosted)
    streamed = {node for task in itertools.compress(hosted, choices) for node in task.nodes}
    return dataclasses.replace(placed, host=host - streamed, tasks=tasks, large=large)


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


def _workload(nodes: list[Node], placed: Placement, backend: Backend) -> Workload:
    calls = [x for x in regions.arrange(placed, nodes, lambda n: n) if isinstance(x, Region)]
    fetched = sum(v.nbytes for v in free_values(nodes) if v in placed.starts_on_host)
    stored = sum(v.nbytes for v in placed.results(nodes) if v in placed.ends_on_host)
    out = sum(x.link_bytes(v) for x in calls for v in x.inputs if not placed.in_host_memory(v))
    back = sum(x.link_bytes(v) for x in calls for v in x.to_device)
    link = max if backend.uses_pass and backend.rewrites_steps else operator.add
    return Workload(link(out, back), link(fetched, stored), fetched + stored + out + 2 * back)
