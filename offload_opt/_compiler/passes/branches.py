"""Moves work into the branches of a `cond`, so that no branch hands over every update at once."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping

from offload_opt._backends.record import Backend
from offload_opt._compiler.analysis import control_ports, rules
from offload_opt._compiler.ir.graph import (
    Graph,
    Node,
    Value,
    ancestors,
    derived,
    followers,
    free_values,
)
from offload_opt._compiler.ir.update import Update
from offload_opt._compiler.tracing.trace import without_dead_code


def fill(update: Update, backend: Backend) -> Graph:
    graph, ports = update.graph, update.ports
    if any(map(rules.is_rowwise, graph.nodes)):
        graph = _widen_inside(graph)  # Or no `cond` would seem to read the state.
    state = set(itertools.compress(graph.inputs, ports.inputs))
    for node, found in control_ports.find(graph, ports).items():
        state.update(itertools.compress(node.outputs, found.outputs))
    if not backend.rewrites_steps:
        pending = [value for value, time in update.ready.items() if time > 0]
        return _move_into(graph, state, pending, lambda *_: state)
    finished = {v for v, on_host in zip(graph.outputs, ports.outputs, strict=True) if not on_host}

    def limit(cond: Node, later: list[Node]) -> Collection[Value]:
        """Work on state moves too, such as adding the updates to master weights."""
        if cond.rare:
            return state
        made = finished.intersection(value for node in later for value in node.outputs)
        return made | {value for value in cond.outputs if value in state and value in graph.outputs}

    pending = _after_every_cond_operand(graph, update.ready)
    return _widen_inside(_move_into(graph, state, pending, limit))


def hoist_reductions(update: Update) -> Graph:
    """Takes reductions of the gradients out of branches, if the gradients wait on the host.

    A norm under `apply_if_finite` is then made while each gradient is still on the device.
    """
    graph, nodes = update.graph, []
    if update.strategy.parks_from is None:
        return graph
    state = derived(graph.nodes, itertools.compress(graph.inputs, update.ports.inputs))
    free = derived(graph.nodes, update.facts.gradients) - state
    for node in graph.nodes:
        is_open = node.name == "cond" and node.bodies and not node.rare
        nodes += _hoisted(node, free) if is_open else [node]
    return without_dead_code(Graph(graph.inputs, nodes, graph.outputs))


def _hoisted(cond: Node, free: Collection[Value]) -> list[Node]:
    """The reductions in its branches that read only `free` operands, and the `cond` after them."""
    early, made = list[Node](), dict[Value, Value]()
    for body in cond.bodies:
        outer = {x: v for x, v in zip(body.inputs, cond.inputs[1:], strict=True) if v in free}
        known, reductions = set(outer), []
        for node in body.nodes:
            if all(v.literal or v in known for v in node.inputs) and not node.eqn.effects:
                if rules.is_elementwise(node) or rules.is_fill(node):
                    known.update(node.outputs)
                elif node.name.startswith("reduce_") and not node.outputs[0].shape:
                    reductions += node.outputs
        early += [_renamed(node, outer) for node in ancestors(body.nodes, reductions)]
        made.update((value, outer[value]) for value in reductions)

    def extend(body: Graph) -> Graph:
        own = {value for node in body.nodes for value in node.outputs}
        inputs = body.inputs + [value if value in own else value.twin() for value in made]
        rest = [node for node in body.nodes if made.keys().isdisjoint(node.outputs)]
        return without_dead_code(Graph(inputs, rest, body.outputs))

    bodies = tuple(map(extend, cond.bodies))
    return [
        *early,
        dataclasses.replace(cond.rewired([*cond.inputs, *made.values()]), bodies=bodies),
    ]


def _after_every_cond_operand(graph: Graph, ready: Mapping[Value, float]) -> list[Value]:
    """The inputs that come later than all that some `cond` needs. Others cost it no wait."""

    def starts(cond: Node) -> float:
        needed = (*ancestors(graph.nodes, cond.inputs), cond)
        return max(ready.get(value, 0) for node in needed for value in node.inputs)

    first = min((starts(x) for x in graph.nodes if x.name == "cond" and not x.rare), default=0)
    return [value for value, time in ready.items() if time > first]


def _widen_inside(graph: Graph) -> Graph:
    """Hands a `cond` its operands narrow. A wide one would exist whole, and cross the link so."""
    casts = {x.outputs[0]: x for x in graph.nodes if rules.is_cheap(x) and not rules.is_fill(x)}
    casts = {value: x for value, x in casts.items() if x.name != "pvary"}

    def narrowed(cond: Node) -> Node:
        sources = (casts[v].inputs if v in casts else [v] for v in cond.inputs[1:])
        # Each is passed once, or XLA would copy a parameter that a branch overwrites.
        operands = list(dict.fromkeys(itertools.chain(*sources)))

        def extend(body: Graph) -> Graph:
            inner = {value: value.twin() for value in operands}
            inputs, names, first = list(inner.values()), dict[Value, Value](), []
            for outer, old in zip(cond.inputs[1:], body.inputs, strict=True):
                first += [_renamed(casts[outer], inner)] if outer not in inner else []
                names[old] = inner[outer]
            rest = [x.rewired([names.get(v, v) for v in x.inputs]) for x in body.nodes]
            outputs = [names.get(value, value) for value in body.outputs]
            return without_dead_code(Graph(inputs, first + rest, outputs))

        rewired = cond.rewired([cond.inputs[0], *operands])
        return dataclasses.replace(rewired, bodies=tuple(map(extend, cond.bodies)))

    nodes = [
        narrowed(x)
        if x.name == "cond" and x.bodies and not casts.keys().isdisjoint(x.inputs[1:])
        else x
        for x in graph.nodes
    ]
    return (
        graph
        if nodes == graph.nodes
        else without_dead_code(Graph(graph.inputs, nodes, graph.outputs))
    )


def _move_into(
    graph: Graph,
    state: Collection[Value],
    pending: Collection[Value],
    limit: Callable[[Node, list[Node]], Collection[Value]],
) -> Graph:
    """Moves the work that only finishes the results of a `cond` on `state` into its branches.

    Work stays outside if it would make the `cond` wait for more of the `pending` inputs, or if it
    reads a value that `limit` gives for the `cond` and the nodes after it.
    """
    nodes = list(graph.nodes)
    for cond in [n for n in nodes if n.name == "cond" and n.bodies]:
        if any(value in state for value in cond.inputs):
            fixed = limit(cond, nodes[nodes.index(cond) + 1 :])
            nodes = _grow(cond, nodes, graph.outputs, fixed, _not_awaited(cond, nodes, pending))
    return Graph(graph.inputs, nodes, graph.outputs)


def _not_awaited(cond: Node, nodes: list[Node], pending: Collection[Value]) -> set[Value]:
    """The `pending` inputs that `cond` does not need, and what earlier nodes make from them."""
    earlier = nodes[: nodes.index(cond)]
    needed = {value for node in (*ancestors(earlier, cond.inputs), cond) for value in node.inputs}
    return derived(earlier, set(pending) - needed)


def _grow(
    cond: Node, nodes: list[Node], outputs: list[Value], fixed: Collection[Value], late: set[Value]
) -> list[Node]:
    inside = {value for value in cond.outputs if value.shape and value not in fixed}
    late = {*late, *fixed, *cond.outputs} - inside
    before, moved, after = followers(nodes, cond, inside, late, rules.can_be_cut)
    if not moved:
        return nodes
    needed = {*outputs, *(value for node in after for value in node.inputs)}
    results = [v for node in (cond, *moved) for v in node.outputs if v in needed]
    passed = {*cond.outputs, *cond.inputs[1:]}
    extra = [value for value in free_values(moved) if value not in passed]

    def extend(body: Graph) -> Graph:
        inputs = body.inputs + [value.twin() for value in extra]
        inner = dict(zip(cond.inputs[1:] + extra, inputs, strict=True))
        inner.update(zip(cond.outputs, body.outputs, strict=True))
        tail = [_renamed(node, inner) for node in moved]
        return without_dead_code(Graph(inputs, body.nodes + tail, [inner[v] for v in results]))

    grown = dataclasses.replace(
        cond.rewired(cond.inputs + extra, results), bodies=tuple(map(extend, cond.bodies))
    )
    return [*before, grown, *after]


def _renamed(node: Node, names: dict[Value, Value]) -> Node:
    inputs = [names.get(value, value) for value in node.inputs]
    names.update((value, value.twin()) for value in node.outputs)
    return node.rewired(inputs, [names[value] for value in node.outputs])
