"""Carries a fact about each array forward through a graph, and through its control flow."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.tracing import control_flow

Fact = TypeVar("Fact")


def follow(
    graph: Graph,
    facts: dict[Value, Fact],
    rule: Callable[[Node, Sequence[Fact]], Fact],
    join: Callable[[Sequence[Fact]], Fact],
) -> None:
    """Adds to `facts`, which starts with those of the inputs. A loop is followed for one turn.

    `rule` gives the fact of a node's results from those of its operands. `join` merges the facts
    of several branches, and of none gives the fact of a scalar or a constant.
    """
    nothing = join([])
    for node in graph.nodes:
        given = [facts.get(value, nothing) for value in node.inputs]
        if not node.bodies:
            fact = rule(node, given)
            facts.update((x, fact) for x in node.outputs if x.shape)
            continue
        for body, at in zip(node.bodies, control_flow.operand_positions(node), strict=True):
            facts.update(zip(body.inputs, (given[i] for i in at), strict=True))
            follow(body, facts, rule, join)
            for outer, inner in zip(node.outputs, body.outputs, strict=False):
                facts[outer] = join([facts.get(x, nothing) for x in (outer, inner)])
