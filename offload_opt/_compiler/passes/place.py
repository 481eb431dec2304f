"""Decides, node by node, what runs on the host.

v2 = exp v0               device  v2 = exp v0
v3* = add v1* v2    ->    host    v3* = add v1* v2
v4 = sort v3*             device  v4 = sort v3*
"""

import dataclasses
import itertools
import warnings

from offload_opt._backends.record import Backend
from offload_opt._compiler.analysis import control_ports, lanes, min_cut, rules, sharding
from offload_opt._compiler.ir import Node, Strategy, Update
from offload_opt._compiler.ir.graph import free_values
from offload_opt._compiler.ir.schedule import Region
from offload_opt._compiler.passes import regions
from offload_opt._compiler.passes.placement import Placement
from offload_opt._hardware import rates

_LANE_ELEMENTS = 2**16


def place(update: Update, backend: Backend) -> Placement:
    placed = _with_tasks(_with_fewest_bytes_crossing(update, backend), backend)
    hosted = [task.nodes for task in placed.tasks if not placed.host.isdisjoint(task.nodes)]
    if update.strategy.mode == "auto":
        choices = [_choice(nodes, placed) for nodes in hosted]
        # With our XLA pass the link's two directions overlap. Without it they take turns.
        is_duplex = backend.uses_pass and backend.rewrites_steps
        is_streamed = rates.balance(choices, backend.rates, is_duplex=is_duplex)
        streamed = itertools.compress(hosted, is_streamed)
    else:
        streamed = hosted if update.strategy.mode == "stream" else []
    return dataclasses.replace(placed, host=placed.host.difference(*streamed))


def _with_fewest_bytes_crossing(update: Update, backend: Backend) -> Placement:
    graph, ports, strategy = update.graph, update.ports, update.strategy
    on_state = control_ports.find(graph, ports) if strategy.control_flow != "device" else {}
    inside = [node for node in on_state if node.bodies and _goes_inside(node, strategy)]
    around = {node: found for node, found in on_state.items() if node not in inside}
    if backend.rewrites_steps:
        # A gradient that waits on the host is an operand like state, but may not be overwritten.
        state = set(update.state) - update.facts.gradients - update.facts.kept
        around = control_ports.carrying_only_state(around, state)
    movable = list(filter(rules.is_array_elementwise, graph.nodes))
    return Placement(update, min_cut.host_nodes(graph, ports, around, inside, movable), around)


def _with_tasks(placed: Placement, backend: Backend) -> Placement:
    update = placed.update
    offloaded = placed.starts_on_host | placed.ends_on_host
    large = min([_LANE_ELEMENTS, *(value.size for value in offloaded)])
    ready = {value: update.ready.get(value, 0.0) for value in update.graph.inputs}
    state = update.state if backend.rewrites_steps else []
    tasks = lanes.cut(update.graph, large, ready, placed.host, state)
    return dataclasses.replace(placed, tasks=tasks, large=large)


def _goes_inside(node: Node, strategy: Strategy) -> bool:
    if strategy.control_flow == "around":
        return False
    if strategy.control_flow == "auto":
        # Around regions, a loop would cross the link on every turn; a cond can skip the trip.
        return node.name != "cond" and not rules.obstacle_to_host(node, may_be_sharded=True)
    sharded = any(sharding.visible_devices(value.aval) > 1 for value in node.inputs)
    obstacle = rules.obstacle_to_host(node, may_be_sharded=sharded)
    if obstacle:
        warnings.warn(
            f"This {node.name} cannot run inside a host region, because it holds {obstacle}. It "
            'runs on the device, with regions in its bodies. Pass control_flow="auto" to accept '
            "that.",
            stacklevel=2,
        )
    return not obstacle


def _choice(nodes: list[Node], placed: Placement) -> rates.Choice:
    fetched = sum(v.nbytes for v in free_values(nodes) if v in placed.starts_on_host)
    stored = sum(v.nbytes for v in placed.results(nodes) if v in placed.ends_on_host)
    out = back = 0
    for call in regions.arrange(placed, nodes):
        if isinstance(call, Region):
            out += sum(call.link_bytes(v) for v in call.inputs if v not in call.state)
            back += sum(map(call.link_bytes, call.to_device))
    # The CPU reads a result's buffer before it writes there.
    by_cpu = fetched + stored + out + 2 * back
    return rates.Choice(rates.Load(out, back, by_cpu), rates.Load(stored, fetched))
