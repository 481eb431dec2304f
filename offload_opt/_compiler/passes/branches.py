"""Moves work into the branches of a `cond`, so that no branch hands over every update at once.

    u m2* = cond ok g m*            p2 m2* = cond ok g m* p
      ...                             ...
      out u m2*               ->      p2 = add p u
    p2 = add p u                      out p2 m2*

Each update is then used up inside, before the next comes back from the host.
"""

import dataclasses
import itertools
from collections.abc import Collection, Mapping

from offload_opt._backends.record import Backend
from offload_opt._compiler.analysis import control_ports, rules
from offload_opt._compiler.ir import Graph, Node, Update, Value
from offload_opt._compiler.ir.graph import (
    ancestors,
    derived,
    followers,
    free_values,
    made_by,
    read_by,
    renamed,
)
from offload_opt._compiler.tracing import control_flow


def fill(update: Update, backend: Backend) -> Graph:
    """Moves the work that only finishes the results of a `cond` on state into its branches."""
    graph = update.graph
    if any(map(rules.is_rowwise, graph.nodes)):
        graph = _widen_inside(graph)  # Or no `cond` would seem to read the state.
    state = control_ports.host_results(control_ports.find(graph, update.ports)).union(update.state)
    # No work moves in if it would make its `cond` wait for more of the pending inputs.
    start = _first_cond_starts(graph, update.ready) if backend.rewrites_steps else 0
    pending = {value for value, time in update.ready.items() if time > start}
    results = zip(graph.outputs, update.ports.outputs, strict=True)
    device_results = {value for value, on_host in results if not on_host}

    nodes = graph.nodes
    for cond in filter(_is_cond, graph.nodes):
        if state.isdisjoint(cond.inputs):
            continue
        at = nodes.index(cond)
        fixed = state  # What reads one of these stays outside.
        if backend.rewrites_steps and not cond.rare:
            # Work on state moves too, such as adding the updates to master weights. It ends at
            # what the update returns.
            fixed = device_results.intersection(made_by(nodes[at + 1 :]))
            fixed |= state.intersection(cond.outputs, graph.outputs)
        not_awaited = derived(nodes[:at], pending - _needed_by(cond, nodes[:at]))
        nodes = _grow(cond, nodes, graph.outputs, fixed, not_awaited)
    graph = graph.with_nodes(nodes)
    return _widen_inside(graph) if backend.rewrites_steps else graph


def _first_cond_starts(graph: Graph, ready: Mapping[Value, float]) -> float:
    """When some `cond` first has all its operands. Earlier inputs cost none of them a wait."""
    starts = []
    for node in graph.nodes:
        if node.name == "cond" and not node.rare:
            starts.append(max(ready.get(value, 0) for value in _needed_by(node, graph.nodes)))
    return min(starts, default=0)


def _needed_by(cond: Node, nodes: list[Node]) -> set[Value]:
    """Its operands, and all that `nodes` compute them from."""
    return set(read_by([*ancestors(nodes, cond.inputs), cond]))


def _grow(
    cond: Node, nodes: list[Node], outputs: list[Value], fixed: Collection[Value], late: set[Value]
) -> list[Node]:
    """Copies into each branch the work on its results that reads nothing `fixed` or `late`."""
    inside = {value for value in cond.outputs if value.shape and value not in fixed}
    late = {*late, *fixed, *cond.outputs} - inside
    before, moved, after = followers(nodes, cond, inside, late, rules.can_be_cut)
    if not moved:
        return nodes
    needed = {*outputs, *free_values(after)}
    results = [value for value in made_by([cond, *moved]) if value in needed]
    passed = {*cond.outputs, *cond.inputs[1:]}
    extra = [value for value in free_values(moved) if value not in passed]
    bodies = []
    for body, operands in control_flow.bodies_with_operands(cond):
        inputs = body.inputs + [value.twin() for value in extra]
        inner = dict(zip(operands + extra + cond.outputs, inputs + body.outputs, strict=True))
        tail = [node.copied(inner) for node in moved]
        bodies.append(Graph(inputs, body.nodes + tail, [inner[value] for value in results]))
    return [*before, _with_bodies(cond.rewired(cond.inputs + extra, results), bodies), *after]


def hoist_reductions(update: Update) -> Graph:
    """Takes reductions of the gradients out of branches, if the gradients wait on the host.

    A norm under `apply_if_finite` is then made while each gradient is still on the device:

        u = cond ok g               s = reduce_sum g
          s = reduce_sum g    ->    u = cond ok g s
          u = div g s                 u = div g s
    """
    graph, nodes = update.graph, []
    if update.strategy.parks_from is None:
        return graph
    free = derived(graph.nodes, update.facts.gradients) - derived(graph.nodes, update.state)
    for node in graph.nodes:
        nodes += _hoisted(node, free) if _is_cond(node) and not node.rare else [node]
    return graph.with_nodes(nodes).without_dead_code()


def _hoisted(cond: Node, free: Collection[Value]) -> list[Node]:
    """The reductions in its branches that read only `free` operands, and the `cond` after them."""
    early: list[Node] = []
    hoisted: dict[Value, Value] = {}  # For a reduction in a branch, its copy outside.
    for body, operands in control_flow.bodies_with_operands(cond):
        outer = {x: v for x, v in zip(body.inputs, operands, strict=True) if v in free}
        reductions = _reductions_of(body, set(outer))
        early += [node.copied(outer) for node in ancestors(body.nodes, reductions)]
        hoisted.update((value, outer[value]) for value in reductions)
    bodies = []
    for body in cond.bodies:
        # Branches take the same operands, so each also takes the others' reductions, unread.
        own = body.makers
        inputs = body.inputs + [value if value in own else value.twin() for value in hoisted]
        rest = [node for node in body.nodes if hoisted.keys().isdisjoint(node.outputs)]
        bodies.append(Graph(inputs, rest, body.outputs))
    return [*early, _with_bodies(cond.rewired([*cond.inputs, *hoisted.values()]), bodies)]


def _reductions_of(body: Graph, inputs: set[Value]) -> list[Value]:
    """The scalars that `body` reduces from `inputs`, with only elementwise work on the way."""
    known, reductions = set(inputs), []
    for node in body.nodes:
        if all(v.literal or v in known for v in node.inputs) and not node.eqn.effects:
            if rules.is_elementwise(node) or rules.is_fill(node):
                known.update(node.outputs)
            elif node.name.startswith("reduce_") and not node.outputs[0].shape:
                reductions += node.outputs
    return reductions


def _widen_inside(graph: Graph) -> Graph:
    """Hands a `cond` its operands narrow. A wide one would exist whole, and cross the link so.

    w = convert_element_type g        u = cond ok g
    u = cond ok w                ->     w = convert_element_type g
      u = neg w                         u = neg w
    """
    casts: dict[Value, Node] = {}
    nodes = []
    for node in graph.nodes:
        if rules.is_cheap(node) and not rules.is_fill(node) and node.name != "pvary":
            casts[node.outputs[0]] = node
        elif _is_cond(node) and not casts.keys().isdisjoint(node.inputs[1:]):
            node = _with_casts_inside(node, casts)
        nodes.append(node)
    if nodes == graph.nodes:
        return graph
    return graph.with_nodes(nodes).without_dead_code()


def _with_casts_inside(cond: Node, casts: Mapping[Value, Node]) -> Node:
    index, *wide = cond.inputs
    sources = (casts[value].inputs if value in casts else [value] for value in wide)
    # Each is passed once, or XLA would copy a parameter that a branch overwrites.
    narrow = list(dict.fromkeys(itertools.chain(*sources)))
    bodies = []
    for body in cond.bodies:
        inputs = [value.twin() for value in narrow]
        inner, names, nodes = dict(zip(narrow, inputs, strict=True)), {}, []
        for operand, old_input in zip(wide, body.inputs, strict=True):
            if operand not in inner:
                nodes.append(casts[operand].copied(inner))
            names[old_input] = inner[operand]
        nodes += [node.renamed(names) for node in body.nodes]
        bodies.append(Graph(inputs, nodes, renamed(body.outputs, names)))
    return _with_bodies(cond.rewired([index, *narrow]), bodies)


def _is_cond(node: Node) -> bool:
    """One that picks its branch by platform has no bodies, and is left alone."""
    return node.name == "cond" and bool(node.bodies)


def _with_bodies(cond: Node, bodies: list[Graph]) -> Node:
    return dataclasses.replace(cond, bodies=tuple(map(Graph.without_dead_code, bodies)))
