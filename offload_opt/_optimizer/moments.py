"""Finds the moments that need care when they are rounded to 8 bits, from what is done with them."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp

from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.tracing import control_flow

_Fact = TypeVar("_Fact")
_ROOTS = ("sqrt", "rsqrt", "pow", "log")
_Powers = dict[Value, float]
"""The power of each leaf of state with which an array grows."""
_EXPONENTS = {"sqrt": 1 / 2, "rsqrt": -1 / 2, "cbrt": 1 / 3, "square": 2}


class Quotient(NamedTuple):
    power: float
    """The p in `numerator / divisor**p`."""
    is_ahead: bool
    """Whether the numerator also feeds its divisor, as a sum of gradients does. It can then hold
    values that the divisor has not seen yet, so a large quotient is no sign of rounding."""


def quotients(graph: Graph, state: Iterable[Value]) -> dict[tuple[Value, Value], Quotient]:
    """Each of `state` that is divided by another, as Adam's first moment is by its second's root.

    Division magnifies the rounding of a small numerator, so `codes.capped` bounds it.
    """
    found: dict[tuple[Value, Value], Quotient] = {}

    def note(above: _Powers, below: _Powers) -> None:
        for numerator, rising in above.items():
            for divisor, falling in below.items():
                # AdaBelief's first moment is on both sides, and is no divisor.
                if rising > 0 > falling and divisor not in above:
                    found[numerator, divisor] = Quotient(-falling / rising, numerator in below)

    def rule(node: Node, given: Sequence[_Powers]) -> _Powers:
        if not _follows_sizes(node):
            return {}
        if node.name not in ("mul", "div"):
            return _raised(_joined_powers(given), _exponent(node))
        left, right = given[0], _raised(given[1], -1 if node.name == "div" else 1)
        note(left, right)
        note(right, left)
        return {x: left.get(x, 0) + right.get(x, 0) for x in left | right}

    _follow(graph, {x: {x: 1.0} for x in state if x.shape}, rule, _joined_powers)
    return found


def _follows_sizes(node: Node) -> bool:
    """Whether each element of the result depends on how large that element of an operand is."""
    if node.name == "sign" or not rules.is_elementwise(node):
        return False
    return jnp.issubdtype(node.outputs[0].aval.dtype, jnp.floating)


def _exponent(node: Node) -> float:
    if node.name == "integer_pow":
        return node.eqn.params["y"]
    if node.name == "pow" and node.inputs[1].literal:
        return float(node.inputs[1].constant)
    return _EXPONENTS.get(node.name, 1)


def _raised(powers: _Powers, exponent: float) -> _Powers:
    return {x: power * exponent for x, power in powers.items()}


def _joined_powers(terms: Sequence[_Powers]) -> _Powers:
    """Of a sum or a choice. The first term that holds a leaf gives its power."""
    return {x: power for term in reversed(terms) for x, power in term.items()}


class _Origin(NamedTuple):
    state: frozenset[Value] = frozenset()
    """What an array is computed from."""
    opposed: frozenset[Value] = frozenset()
    """The part of that whose rounding can change its sign."""


def cancelling(graph: Graph, state: Iterable[Value]) -> set[Value]:
    """Those of `state` that must stay exact, because a root is taken of their difference.

    A centered variance, `sqrt(nu - mu**2)`, is such a case: rounding can make it NaN.
    """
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

    _follow(graph, {x: _Origin(frozenset([x])) for x in state if x.shape}, rule, _joined)
    return found


def _joined(origins: Iterable[_Origin]) -> _Origin:
    return _Origin(*(frozenset().union(*parts) for parts in zip(*origins, strict=True)))


def _is_square(node: Node) -> bool:
    if node.name == "integer_pow":
        return node.eqn.params["y"] % 2 == 0
    return node.name == "square" or (node.name == "mul" and node.inputs[0] is node.inputs[1])


def _follow(
    graph: Graph,
    facts: dict[Value, _Fact],
    rule: Callable[[Node, Sequence[_Fact]], _Fact],
    join: Callable[[Sequence[_Fact]], _Fact],
) -> None:
    """Adds to `facts`, which starts with those of the inputs. A loop is followed for one turn.

    `rule` gives the fact of a node's results from those of its operands. `join` merges the facts
    of several branches, and of none gives the fact of a scalar or a constant.
    """
    nothing = join([])
    for node in graph.nodes:
        if not node.bodies:
            fact = rule(node, [facts.get(x, nothing) for x in node.inputs])
            facts.update((x, fact) for x in node.outputs if x.shape)
            continue
        for body, operands in control_flow.bodies_with_operands(node):
            facts.update(zip(body.inputs, [facts.get(x, nothing) for x in operands], strict=True))
            _follow(body, facts, rule, join)
            for outer, inner in zip(node.outputs, body.outputs, strict=False):
                facts[outer] = join([facts.get(x, nothing) for x in (outer, inner)])
