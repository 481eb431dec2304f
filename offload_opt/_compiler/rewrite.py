"""Graph rewrites that keep the results and give the later passes better choices."""

from collections.abc import Collection, Mapping

from offload_opt._compiler import control_flow, rules
from offload_opt._compiler.graph import Graph, Node, Value, free_values
from offload_opt._compiler.trace import without_dead_code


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
        nodes.append(Node(cheap[value].eqn, [private(v) for v in cheap[value].inputs], [copy]))
        return copy

    for node in graph.nodes:
        if _is_cheap(node):
            cheap[node.outputs[0]] = node
        else:
            nodes.append(Node(node.eqn, list(map(private, node.inputs)), node.outputs, node.bodies))
    outputs = list(map(private, graph.outputs))
    return Graph(graph.inputs, nodes, outputs)


def _is_cheap(node: Node) -> bool:
    if not rules.is_array_elementwise(node):
        return False
    if node.name in ("convert_element_type", "pvary"):
        return node.outputs[0].itemsize >= node.inputs[0].itemsize
    return rules.is_fill(node)


def sink_into_branches(graph: Graph, state: Collection[Value], pending: Collection[Value]) -> Graph:
    """Moves device work that only finishes a `cond`'s results into its branches.

    Otherwise a branch must hand over every update before the first one can be applied. Work
    stays outside if it would make the `cond` wait for more of the `pending` inputs.
    """
    nodes = list(graph.nodes)
    for cond in [n for n in nodes if n.name == "cond" and n.bodies]:
        if any(value in state for value in cond.inputs):
            nodes = _sink(cond, nodes, graph.outputs, state, _not_awaited(cond, nodes, pending))
    return Graph(graph.inputs, nodes, graph.outputs)


def _not_awaited(cond: Node, nodes: list[Node], pending: Collection[Value]) -> set[Value]:
    """The `pending` inputs that `cond` does not need, and what earlier nodes make from them."""
    earlier, needed = nodes[: nodes.index(cond)], set(cond.inputs)
    for node in reversed(earlier):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    found = set(pending) - needed
    for node in earlier:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _sink(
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

    grown = Node(cond.eqn, cond.inputs + extra, results, tuple(map(extend, cond.bodies)))
    return [*before, grown, *after]


def _renamed(node: Node, names: dict[Value, Value]) -> Node:
    inputs = [names.get(value, value) for value in node.inputs]
    names.update((value, value.twin()) for value in node.outputs)
    return Node(node.eqn, inputs, [names[value] for value in node.outputs])


def mark_exact(graph: Graph, carried: Mapping[int, int]) -> None:
    """Spreads `Value.exact` from the inputs to every array computed from them.

    `carried` maps an output's position to the input that it becomes on the next call.
    """
    while True:
        for node in graph.nodes:
            _mark_node(node)
        inputs = [graph.inputs[i] for o, i in carried.items() if graph.outputs[o].exact]
        if all(value.exact for value in inputs):
            return
        for value in inputs:
            value.exact = True


def _mark_node(node: Node) -> None:
    if not node.bodies:
        if any(value.exact for value in node.inputs):
            for value in node.outputs:
                value.exact = bool(value.shape)
        return
    carries = control_flow.carry_positions(node)
    for body, positions in zip(node.bodies, control_flow.operand_positions(node), strict=True):
        for inner, position in zip(body.inputs, positions, strict=True):
            inner.exact |= node.inputs[position].exact
        if node.name == "while" and body is node.bodies[0]:
            mark_exact(body, {})
            continue
        mark_exact(body, {o: list(positions).index(p) for o, p in enumerate(carries)})
        for outer, inner in zip(node.outputs, body.outputs, strict=True):
            outer.exact |= inner.exact
