"""Graph rewrites that keep the results and give the later passes better choices."""

import dataclasses
import itertools
import warnings
from collections.abc import Collection, Mapping

import numpy as np

from offload_opt._backends.record import Backend
from offload_opt._compiler import control_ports, parking, rules
from offload_opt._compiler.graph import Graph, Node, Value, ancestors, derived, free_values
from offload_opt._compiler.trace import without_dead_code
from offload_opt._compiler.update import Update


def rewrite(update: Update, backend: Backend) -> Update:
    graph, strategy = update.graph, update.strategy
    if update.slices and not backend.uses_pass:
        # Without our XLA pass, a host call's slices would come back through the device.
        strategy = dataclasses.replace(strategy, choose_streamed=True)
    if backend.rewrites_steps and any(
        v.nbytes > strategy.limits.smallest_piece for v in graph.inputs
    ):
        graph = merge_equal_nodes(graph)  # A loop over pieces would store each copy whole.
    if update.strategy.control_flow in ("auto", "around"):
        state = set(itertools.compress(graph.inputs, update.ports.inputs))
        for node, found in control_ports.find(graph, update.ports).items():
            state.update(itertools.compress(node.outputs, found.outputs))
        pending = [value for value, time in update.ready.items() if time > 0]
        if backend.rewrites_steps:
            pairs = zip(graph.outputs, update.ports.outputs, strict=True)
            pending = _after_every_cond_operand(graph, update.ready)
            finished = {value for value, on_host in pairs if not on_host}
            graph = widen_in_branches(move_into_branches(graph, state, pending, finished))
        else:
            graph = move_into_branches(graph, state, pending)
    update = dataclasses.replace(update, graph=copy_cheap_nodes(graph), strategy=strategy)
    if strategy.parks_from is not None and not backend.rewrites_steps:
        warnings.warn(
            f'gradients="host" is not on yet for the {backend.platform} backend, so gradients wait '
            "on the device. The results are the same.",
            stacklevel=1,
        )
        return update
    return parking.park(update)


def copy_cheap_nodes(graph: Graph) -> Graph:
    """Gives each reader its own fills and widening casts.

    Each copy can then run on its reader's side of the link, and only its small operand crosses.
    """
    cheap: dict[Value, Node] = {}
    nodes: list[Node] = []

    def private(value: Value) -> Value:
        if value not in cheap:
            return value
        copy = value.twin()
        nodes.append(cheap[value].rewired([private(v) for v in cheap[value].inputs], [copy]))
        return copy

    for node in graph.nodes:
        if is_cheap(node):
            cheap[node.outputs[0]] = node
        else:
            nodes.append(node.rewired(list(map(private, node.inputs))))
    outputs = list(map(private, graph.outputs))
    return Graph(graph.inputs, nodes, outputs)


def is_cheap(node: Node) -> bool:
    if not rules.is_array_elementwise(node):
        return False
    if node.name in ("convert_element_type", "pvary"):
        return node.outputs[0].itemsize >= node.inputs[0].itemsize
    return rules.is_fill(node)


def _after_every_cond_operand(graph: Graph, ready: Mapping[Value, float]) -> list[Value]:
    """The inputs that come later than all that some `cond` needs. Others cost it no wait."""

    def starts(cond: Node) -> float:
        needed = (*ancestors(graph.nodes, cond.inputs), cond)
        return max(ready.get(value, 0) for node in needed for value in node.inputs)

    first = min((starts(x) for x in graph.nodes if x.name == "cond" and not x.rare), default=0)
    return [value for value, time in ready.items() if time > first]


def widen_in_branches(graph: Graph) -> Graph:
    """Hands a `cond` its operands narrow. A wide one would exist whole, and cross the link so."""
    casts = {
        x.outputs[0]: x for x in graph.nodes if x.name == "convert_element_type" and is_cheap(x)
    }

    def narrowed(cond: Node) -> Node:
        found = [casts.get(value) for value in cond.inputs[1:]]

        def extend(body: Graph) -> Graph:
            inputs, first = list(body.inputs), []
            for at, cast in enumerate(found):
                if cast:
                    inputs[at] = cast.inputs[0].twin()
                    first.append(cast.rewired([inputs[at]], [body.inputs[at]]))
            return without_dead_code(Graph(inputs, first + body.nodes, body.outputs))

        operands = [x.inputs[0] if x else v for x, v in zip(found, cond.inputs[1:], strict=True)]
        bodies = tuple(map(extend, cond.bodies))
        return dataclasses.replace(cond.rewired([cond.inputs[0], *operands]), bodies=bodies)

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


def move_into_branches(
    graph: Graph,
    state: Collection[Value],
    pending: Collection[Value],
    finished: Collection[Value] | None = None,
) -> Graph:
    """Moves device work that only finishes a `cond`'s results into its branches.

    Otherwise a branch must hand over every update before the first one can be applied. Work
    stays outside if it would make the `cond` wait for more of the `pending` inputs.
    Given the results that end on the device, work on state moves too, such as adding the updates
    to master weights, up to those `finished` values.
    """
    nodes = list(graph.nodes)
    for cond in [n for n in nodes if n.name == "cond" and n.bodies]:
        if any(value in state for value in cond.inputs):
            fixed = state
            if finished is not None and not cond.rare:
                later = {v for x in nodes[nodes.index(cond) + 1 :] for v in x.outputs}
                fixed = later.intersection(finished)
                fixed.update(v for v in cond.outputs if v in state and v in graph.outputs)
            nodes = _grow(cond, nodes, graph.outputs, fixed, _not_awaited(cond, nodes, pending))
    return Graph(graph.inputs, nodes, graph.outputs)


def _not_awaited(cond: Node, nodes: list[Node], pending: Collection[Value]) -> set[Value]:
    """The `pending` inputs that `cond` does not need, and what earlier nodes make from them."""
    earlier = nodes[: nodes.index(cond)]
    needed = {value for node in (*ancestors(earlier, cond.inputs), cond) for value in node.inputs}
    return derived(earlier, set(pending) - needed)


def _grow(
    cond: Node, nodes: list[Node], outputs: list[Value], state: Collection[Value], late: set[Value]
) -> list[Node]:
    at = nodes.index(cond)
    inside = {value for value in cond.outputs if value.shape and value not in state}
    late = late | (set(cond.outputs) - inside)
    moved, before, after = [], nodes[:at], []
    for node in nodes[at + 1 :]:
        reads_result = not inside.isdisjoint(node.inputs)
        blocked = bool(node.eqn.effects) or any(v in late or v in state for v in node.inputs)
        if blocked or (reads_result and not rules.is_array_elementwise(node)):
            after.append(node)
            late.update(node.outputs)
        elif reads_result:
            moved.append(node)
            inside.update(node.outputs)
        else:
            before.append(node)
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


def merge_equal_nodes(graph: Graph) -> Graph:
    """Computes each elementwise value once, as XLA will. Two results stay two arrays."""
    returned = set(graph.outputs)
    first: dict[object, Value] = {}
    same: dict[Value, Value] = {}
    """The value that stands for each of a set of equal ones."""
    result_of: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        node = node.rewired([same.get(value, value) for value in node.inputs])
        if rules.is_elementwise(node):
            (value,) = node.outputs
            operands = (
                (v.aval, np.asarray(v.constant).tobytes()) if v.literal else v for v in node.inputs
            )
            twin = first.setdefault(
                (node.eqn.primitive, *node.eqn.params.items(), *operands), value
            )
            if twin is not value and not (
                value in returned and (twin in returned or twin in result_of)
            ):
                same[value] = twin
                if value in returned:
                    result_of[twin] = value
                continue
        nodes.append(node)

    def named(values: list[Value]) -> list[Value]:
        return [result_of.get(value, value) for value in values]

    return Graph(
        graph.inputs, [x.rewired(named(x.inputs), named(x.outputs)) for x in nodes], graph.outputs
    )
