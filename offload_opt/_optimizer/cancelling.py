"""Finds moments that cannot be rounded apart, because a root is taken of their difference.

A centered variance, `sqrt(nu - mu**2)`, is such a case: rounded, the difference can be negative.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._optimizer import flow

_ROOTS = ("sqrt", "rsqrt", "pow", "log")


class _Origin(NamedTuple):
    state: frozenset[Value] = frozenset()
    """What an array is computed from."""
    opposed: frozenset[Value] = frozenset()
    """The part of that whose rounding can change its sign."""


def find(graph: Graph, state: Iterable[Value]) -> set[Value]:
    """Those of the inputs `state` that must stay exact."""
    found: set[Value] = set()

    def rule(node: Node, given: Sequence[_Origin]) -> _Origin:
        sources, opposed = _joined(given)
        if node.name in _ROOTS:
            found.update(opposed)
        if _is_square(node) or node.name == "sign" or not rules.is_elementwise(node):
            opposed = frozenset()
        elif node.name == "sub" and all(x.state and x.state != sources for x in given):
            opposed = sources
        return _Origin(sources, opposed)

    flow.follow(graph, {x: _Origin(frozenset([x])) for x in state if x.shape}, rule, _joined)
    return found


def _joined(origins: Iterable[_Origin]) -> _Origin:
    return _Origin(*(frozenset().union(*parts) for parts in zip(*origins, strict=True)))


def _is_square(node: Node) -> bool:
    if node.name == "integer_pow":
        return node.eqn.params["y"] % 2 == 0
    return node.name == "square" or (node.name == "mul" and node.inputs[0] is node.inputs[1])
