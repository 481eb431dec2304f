"""Graph rewrites that keep the results and give the later passes better choices."""

import dataclasses
import warnings

import numpy as np

from offload_opt._backends.record import Backend
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.ir.update import Update
from offload_opt._compiler.passes import branches, parking


def rewrite(update: Update, backend: Backend) -> Update:
    graph = branches.hoist_reductions(update) if backend.rewrites_steps else update.graph
    strategy = update.strategy
    if update.turn and not backend.uses_pass:
        # Without our XLA pass, a host call's slices would come back through the device.
        strategy = dataclasses.replace(strategy, mode="stream")
    if backend.rewrites_steps and any(
        v.nbytes > strategy.limits.smallest_piece for v in graph.inputs
    ):
        graph = merge_equal_nodes(graph)  # A loop over pieces would store each copy whole.
    if update.strategy.control_flow in ("auto", "around"):
        graph = branches.fill(dataclasses.replace(update, graph=graph), backend)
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
        if rules.is_cheap(node):
            cheap[node.outputs[0]] = node
        else:
            nodes.append(node.rewired(list(map(private, node.inputs))))
    outputs = list(map(private, graph.outputs))
    return Graph(graph.inputs, nodes, outputs)


def merge_equal_nodes(graph: Graph) -> Graph:
    """Computes each elementwise value once, as XLA will. Two results stay two arrays.

    Arrays that are made from scalars alone stay apart too, or they would tie leaves together.
    """
    returned = set(graph.outputs)
    first: dict[object, Value] = {}
    same: dict[Value, Value] = {}
    """The value that stands for each of a set of equal ones."""
    uniform: dict[Value, Value] = {}
    """The same for those that stay apart."""
    result_of: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        node = node.rewired([same.get(value, value) for value in node.inputs])
        if rules.is_elementwise(node):
            (value,) = node.outputs
            operands = (
                (v.aval, np.asarray(v.constant).tobytes()) if v.literal else uniform.get(v, v)
                for v in node.inputs
            )
            twin = first.setdefault(
                (node.eqn.primitive, *node.eqn.params.items(), *operands), value
            )
            if value.shape and all(v in uniform or not v.shape for v in node.inputs):
                uniform[value] = twin
            elif twin is not value and not (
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
