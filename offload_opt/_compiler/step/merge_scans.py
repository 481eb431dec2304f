"""Joins scans whose stacked results are added up, so that the sum can be made a layer at a time.

Two passes through one model give two backward scans, and two whole gradients:

    g1 = scan(backward) dy1 w
    g2 = scan(backward) dy2 w     ->     g1 g2 = scan(backward, backward) dy1 dy2 w
    g = add_any g1 g2                    g = add_any g1 g2
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import lax

from offload_opt._compat import Array
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir import Graph, Node, Value
from offload_opt._compiler.ir.graph import derived, free_values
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
    step, inputs = trace.Rewriter(graph), free_values([first, second])
    step.keep(*(node for node in earlier if late.isdisjoint(node.inputs)))
    both = functools.partial(_one_scan, [first, second], inputs)
    step.replace(first.outputs + second.outputs, both, inputs)
    step.keep(*(node for node in earlier if not late.isdisjoint(node.inputs)))
    step.keep(*graph.nodes[at + 1 :])
    return step.graph()


def _one_scan(scans: Sequence[Node], inputs: Sequence[Value], *arrays: Array) -> list[Array]:
    given = dict(zip(inputs, arrays, strict=True))
    constants, carries, stacks = zip(*(control_flow.split(x, x.inputs) for x in scans), strict=True)
    shared = list(dict.fromkeys(itertools.chain(*stacks)))  # A stack that both read is sliced once.

    def read(values: Sequence[Value]) -> list[Array]:
        return list(map(jnp.asarray, replay.read_all(given, values)))

    def turn(carried: list[list[Array]], slices: list[Array]) -> tuple[list, list]:
        layer, results = dict(zip(shared, slices, strict=True)), []
        for at, scan in enumerate(scans):
            operands = [*read(constants[at]), *carried[at], *replay.read_all(layer, stacks[at])]
            with replay.context(scan):
                results.append(replay.run_turn(scan, operands))
        return [carry for carry, _ in results], [stacked for _, stacked in results]

    start, reverse = list(map(read, carries)), scans[0].eqn.params["reverse"]
    with replay.context(scans[0]):
        finals, stacked = lax.scan(turn, start, read(shared), scans[0].turns, reverse)
    return [*finals[0], *stacked[0], *finals[1], *stacked[1]]
