"""Gradients that wait in host memory from one step to the next, with their reductions made.

A norm is cheap while a gradient is on the device, and would later take a pass over the host's copy.
So an update is cut in two, whatever the optimizer:

                          this step                the next
    n = reduce_sum g      n = reduce_sum g
    u = div g n      ->   g* = copy g              u = div g* n
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jax import lax

from offload_opt._compat import Array
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value, ancestors
from offload_opt._compiler.ir.update import Facts, Ports, Strategy, Update
from offload_opt._compiler.passes import branches
from offload_opt._compiler.tracing import replay
from offload_opt._flat import Flat, PyTree
from offload_opt._optimizer.staging import Traced


class Pending(NamedTuple):
    grads: PyTree
    reductions: list[Array]


def set_aside(update: Update, values: Sequence[Value], grads: Flat) -> Pending:
    """Stages the first part of `update`, whose graph knows the arrays of `grads` as `values`."""
    graph = branches.hoist_reductions(update)
    totals = [node.outputs[0] for node in _reductions(graph, update)]
    early = Graph(list(values), ancestors(graph.nodes, totals), totals)

    def copy_and_reduce(tree: PyTree) -> tuple[PyTree, list[Array]]:
        arrays = Flat.of(tree).arrays
        copies = grads.holding(map(lax.copy_p.bind, arrays)).tree()
        return copies, replay.run_graph(early, arrays, host=False)

    traced, smallest = Traced.of(copy_and_reduce, grads), update.strategy.parks_from
    assert smallest is not None
    parked = [bool(x.shape) and x.size >= smallest and x.itemsize > 0 for x in values]
    marker = traced.update({}, {0: parked}, Strategy("stream"), {})
    gradients = traced.inputs[0].arrays
    marker = dataclasses.replace(marker, facts=Facts(gradients=frozenset(gradients)))
    return Pending(*(flat.tree() for flat in traced.run(marker, [grads])))


def resumed(update: Update, on_host: set[Value]) -> Update:
    """The second part. It takes the reductions last, and the gradients `on_host` where they are."""
    graph = branches.hoist_reductions(update)
    made = _reductions(graph, update)
    inputs = [*graph.inputs, *(node.outputs[0] for node in made)]
    done = set(made)
    rest = Graph(inputs, [node for node in graph.nodes if node not in done], graph.outputs)
    state = set(update.state) | on_host
    return dataclasses.replace(
        update,
        graph=rest.without_dead_code(),
        ports=Ports([value in state for value in inputs], update.ports.outputs),
        facts=update.facts | Facts(kept=on_host),  # They are not state, so they take no result.
    )


def _reductions(graph: Graph, update: Update) -> list[Node]:
    """Those to a scalar that need only gradients."""
    known, found = set(update.facts.gradients), []
    for node in graph.nodes:
        if all(value.literal or value in known for value in node.inputs) and not node.eqn.effects:
            known.update(node.outputs)
            if rules.is_total(node):
                found.append(node)
    return found
