"""`cond`, `switch`, `while` and `scan`: how values pass through them, and how to run them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
from jax import lax

from offload_opt import _compat
from offload_opt._backends import hints
from offload_opt._compat import Array
from offload_opt._compiler.ir import Graph, Node, Value
from offload_opt._hlo import proto

Item = TypeVar("Item")
Body = Callable[[Sequence[Array]], list[Array]]

rarely_changes_p = hints.identity("rarely_changes")
"""Marks the index of a `cond` as rare. Graphs leave it out, and note it on the node."""
_cache_check_p = hints.identity("cache_check")


def is_cache_current(*, stored: Array, current: Array) -> Array:
    """The predicate of a `cond` that brings a cache up to date, and all but always leaves it be.

    It compares the cache's `stored` key with the `current` one. The `cond`'s results and the
    current key are as good as the old ones, and a caller who keeps those may be given these.
    """
    (matches,) = _cache_check_p.bind(current == stored, stored, current, count=1)
    return rarely_changes_p.bind(matches, count=1)[0]


def cache_keys(node: Node) -> tuple[Value, Value] | None:
    """The stored key and the current one, if this is the node of `is_cache_current`."""
    return (node.inputs[1], node.inputs[2]) if node.eqn.primitive is _cache_check_p else None


counter_p = hints.identity("counter")
"""Marks the first carry of a `while` as counting to `turns`. Graphs note that on the node."""


def operand_positions(node: Node) -> list[Sequence[int]]:
    """For each body, the node's operand that feeds each of the body's inputs."""
    count = len(node.inputs)
    if node.name == "cond" or not node.bodies:
        return [range(1, count)] * len(node.bodies)
    if node.name == "scan":
        return [range(count)]
    first = node.eqn.params["cond_nconsts"]
    return [[*range(first), *carry_positions(node)], range(first, count)]


def bodies_with_operands(node: Node) -> Iterator[tuple[Graph, list[Value]]]:
    """Each body of a node, and the node's operands that feed the body's inputs."""
    for body, positions in zip(node.bodies, operand_positions(node), strict=True):
        yield body, [node.inputs[at] for at in positions]


def carry_positions(node: Node) -> range:
    """The operands that a loop carries. The nth of them becomes its nth result."""
    if node.name == "cond":
        return range(0)
    if node.name == "scan":
        constants, carries = _compat.scan_arity(node.eqn)
        return range(constants, constants + carries)
    return range(len(node.inputs) - len(node.outputs), len(node.inputs))


def sliced_positions(node: Node) -> range:
    """The operands that a `scan` reads a slice at a time."""
    return range(carry_positions(node).stop, len(node.inputs)) if node.name == "scan" else range(0)


def split(scan: Node, operands: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
    """Divides what stands for a scan's operands into its constants, its carry and its stacks."""
    carried, given = carry_positions(scan), list(operands)
    return given[: carried.start], given[carried.start : carried.stop], given[carried.stop :]


def final_carry(scan: Node) -> list[Value]:
    return scan.outputs[: len(carry_positions(scan))]


def stacked_results(scan: Node) -> list[Value]:
    return scan.outputs[len(carry_positions(scan)) :]


def is_long_scan(node: Node) -> bool:
    """Whether it is a scan with a next layer to work ahead on."""
    return node.name == "scan" and bool(node.bodies) and node.turns > 1


def passed_on(node: Node) -> dict[Value, Value]:
    """For results of a `cond`, the operand that some branch returns as it is."""
    found = {}
    for body in node.bodies if node.name == "cond" else ():
        given = dict(zip(body.inputs, node.inputs[1:], strict=True))
        for result, returned in zip(node.outputs, body.outputs, strict=True):
            if returned in given:
                found[result] = given[returned]
    return found


def run(node: Node, bodies: Sequence[Body], operands: Sequence[Array]) -> list[Array]:
    """Stages the node's control flow around new `bodies`."""
    if node.name == "cond":
        branches = [lambda body=body: body(operands[1:]) for body in bodies]
        if not node.rare:
            return lax.switch(operands[0], branches)
        with jax.named_scope(proto.RARE_SCOPE):
            return lax.switch(rarely_changes_p.bind(operands[0], count=1)[0], branches)
    carried = carry_positions(node)
    start = list(operands[carried.start : carried.stop])
    if node.name == "while":
        first = node.eqn.params["cond_nconsts"]
        if node.turns > 1:
            start[0] = counter_p.bind(start[0], count=1, turns=node.turns)[0]
        return lax.while_loop(
            lambda carry: bodies[0]([*operands[:first], *carry])[0],
            lambda carry: bodies[1]([*operands[first : carried.start], *carry]),
            start,
        )

    def turn(carry: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        results = bodies[0]([*operands[: carried.start], *carry, *slices])
        return results[: len(carry)], results[len(carry) :]

    options = {key: node.eqn.params[key] for key in ("length", "reverse", "unroll")}
    final, stacked = lax.scan(turn, start, list(operands[carried.stop :]), **options)
    return [*final, *stacked]
