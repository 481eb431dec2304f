"""Graph rewrites that keep the results and give the later passes better choices.

Here one cast becomes two, so that each can run beside its reader and only the narrow `v0` crosses:

    v2 = convert_element_type v0        v2 = convert_element_type v0
    v3* = add v1* v2               ->   v3* = add v1* v2
    v4 = sort v2                        v5 = convert_element_type v0
                                        v4 = sort v5
"""

import dataclasses
import warnings
from collections.abc import Hashable, Mapping

import numpy as np

from offload_opt._backends.record import Backend
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir import Graph, Node, Update, Value
from offload_opt._compiler.passes import branches, parking


def rewrite(update: Update, backend: Backend) -> Update:
    graph = branches.hoist_reductions(update) if backend.rewrites_steps else update.graph
    strategy = update.strategy
    if update.turn and not backend.uses_pass:
        # Without our XLA pass, a host call's slices would come back through the device.
        strategy = dataclasses.replace(strategy, mode="stream")
    has_large_leaf = any(value.nbytes > strategy.limits.smallest_piece for value in graph.inputs)
    if backend.rewrites_steps and has_large_leaf:
        graph = merge_equal_nodes(graph)  # A loop over pieces would store each copy whole.
    if strategy.control_flow in ("auto", "around"):
        graph = branches.fill(update.with_graph(graph), backend)
    update = update.with_graph(copy_cheap_nodes(graph), strategy=strategy)
    if strategy.parks_from is None or update.turn:
        return update
    if not backend.rewrites_steps:
        warnings.warn(
            f'gradients="host" is not on yet for the {backend.platform} backend, so gradients wait '
            "on the device. The results are the same.",
            stacklevel=1,
        )
        return update
    return parking.recompute_for_reductions(parking.park(update))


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
        if rules.is_cheap(node):
            cheap[node.outputs[0]] = node
        else:
            nodes.append(node.rewired(list(map(private, node.inputs))))
    outputs = list(map(private, graph.outputs))
    return Graph(graph.inputs, nodes, outputs)


def merge_equal_nodes(graph: Graph) -> Graph:
    """Computes each elementwise value once, as XLA will.

        v1 = square v0        v1 = square v0
        v2 = square v0   ->   v3 = add v1 v1
        v3 = add v1 v2

    Two results stay two arrays. Arrays that are made from scalars alone stay apart too, or they
    would tie leaves together.
    """
    returned = set(graph.outputs)
    first: dict[Hashable, Value] = {}
    merged: dict[Value, Value] = {}  # For a value whose node is dropped, the first equal one.
    uniform: dict[Value, Value] = {}  # The same for arrays made from scalars, whose nodes stay.
    result_of: dict[Value, Value] = {}  # For a value that stands in for a result, that result.
    nodes = []
    for node in graph.nodes:
        node = node.renamed(merged)
        if rules.is_elementwise(node):
            (value,) = node.outputs
            equal = first.setdefault(_computation(node, uniform), value)
            both_returned = value in returned and (equal in returned or equal in result_of)
            if value.shape and all(v in uniform or not v.shape for v in node.inputs):
                uniform[value] = equal
            elif equal is not value and not both_returned:
                merged[value] = equal
                if value in returned:
                    result_of[equal] = value
                continue
        nodes.append(node)
    # Callers know a result by its value, so the node that stayed makes it under that name.
    return graph.with_nodes([node.renamed(result_of) for node in nodes])


def _computation(node: Node, uniform: Mapping[Value, Value]) -> Hashable:
    """Equal for nodes that compute the same. Literals compare by bits, since 0.0 == -0.0."""
    key: list[Hashable] = [node.eqn.primitive, *node.eqn.params.items()]
    for v in node.inputs:
        key.append((v.aval, np.asarray(v.constant).tobytes()) if v.literal else uniform.get(v, v))
    return tuple(key)
