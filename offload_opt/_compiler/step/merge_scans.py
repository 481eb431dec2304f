"""Joins scans whose stacked results are added up, so that the sum can be made a layer at a time.

Two passes through one model give two backward scans, and two whole gradients:

    g1 = scan(backward) dy1 w
    g2 = scan(backward) dy2 w     ->     g1 g2 = scan(backward, backward) dy1 dy2 w
    g = add_any g1 g2                    g = add_any g1 g2
"""

import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import lax

from offload_opt._compat import Array
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value, derived, free_values
from offload_opt._compiler.tracing import control_flow, replay, trace


def merge(graph: Graph) -> Graph:
    while pair := next(_mergeable(graph), None):
        graph = _merged(graph, *pair)
    return graph


def _mergeable(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Pairs of scans, in their order, that run alike and of which neither needs the other."""
    source: dict[Value, Node] = {}
    for node in graph.nodes:
        scans = list(dict.fromkeys(source[value] for value in node.inputs if value in source))
        if control_flow.is_long_scan(node) and not node.eqn.effects:
            source.update(dict.fromkeys(control_flow.stacked_results(node), node))
        elif scans and (rules.is_view(node) or rules.is_elementwise(node)):
            source[node.outputs[0]] = scans[0]
            if len(scans) == 2 and node.name in ("add", "add_any"):
                first, second = sorted(scans, key=graph.nodes.index)
                if _can_run_together(first, second, graph):
                    yield first, second


def _can_run_together(first: Node, second: Node, graph: Graph) -> bool:
    is_alike = all(first.eqn.params[key] == second.eqn.params[key] for key in ("length", "reverse"))
    between = graph.nodes[graph.nodes.index(first) : graph.nodes.index(second)]
    is_independent = derived(between, first.outputs).isdisjoint(second.inputs)
    return is_alike and is_independent and not any(node.eqn.effects for node in between)


def _merged(graph: Graph, first: Node, second: Node) -> Graph:
    """The new scan takes the place of `second`. What needs `first` before then moves after it."""
    at = graph.nodes.index(second)
    earlier = [node for node in graph.nodes[:at] if node is not first]
    late = derived(earlier, first.outputs)
    nodes = [node for node in earlier if late.isdisjoint(node.inputs)]
    moved = [node for node in earlier if not late.isdisjoint(node.inputs)]
    inputs = free_values([first, second])
    results = trace.splice(functools.partial(_one_scan, [first, second], inputs), inputs, nodes)
    renamed = dict(zip(first.outputs + second.outputs, results, strict=True))
    nodes += [node.renamed(renamed) for node in (*moved, *graph.nodes[at + 1 :])]
    return Graph(graph.inputs, nodes, [renamed.get(value, value) for value in graph.outputs])


def _one_scan(scans: Sequence[Node], inputs: Sequence[Value], *arrays: Array) -> list[Array]:
    given = dict(zip(inputs, arrays, strict=True))
    carried = [control_flow.carry_positions(scan) for scan in scans]
    stacks = [scan.inputs[at.stop :] for scan, at in zip(scans, carried, strict=True)]
    shared = list(dict.fromkeys(value for own in stacks for value in own))

    def read(values: Sequence[Value]) -> list[Array]:
        return [jnp.asarray(replay.read(given, value)) for value in values]

    def turn(carries: list[list[Array]], slabs: list[Array]) -> tuple[list, list]:
        layer, new_carries, stacked = dict(zip(shared, slabs, strict=True)), [], []
        for scan, at, own, carry in zip(scans, carried, stacks, carries, strict=True):
            operands = [*read(scan.inputs[: at.start]), *carry, *(layer[value] for value in own)]
            with replay.context(scan):
                results = replay.run_graph(scan.bodies[0], operands, host=False)
            new_carries.append(results[: len(at)])
            stacked.append(results[len(at) :])
        return new_carries, stacked

    start = [read(scan.inputs[at.start : at.stop]) for scan, at in zip(scans, carried, strict=True)]
    options = {key: scans[0].eqn.params[key] for key in ("length", "reverse")}
    with replay.context(scans[0]):
        finals, stacked = lax.scan(turn, start, read(shared), **options)
    return [x for final, own in zip(finals, stacked, strict=True) for x in (*final, *own)]
