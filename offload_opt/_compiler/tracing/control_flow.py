"""`cond`, `switch`, `while` and `scan`: how values pass through them, and how to run them."""

from collections.abc import Callable, Sequence

import jax
from jax import lax

from offload_opt import _compat
from offload_opt._backends import hints
from offload_opt._compat import Array
from offload_opt._compiler.ir.graph import Node

Body = Callable[[Sequence[Array]], list[Array]]

RARE_SCOPE = "offload_rare"
"""Names a rare `cond` in compiled code, for `audit` and for profiles."""
rarely_changes_p = hints.identity("rarely_changes")


def rarely_changes(choice: Array) -> Array:
    """The predicate of a `cond` that brings a cache up to date, and all but always leaves it be.

    `choice` compares the cache's stored key with a new one. Both results are as good as the old.
    """
    return rarely_changes_p.bind(choice, count=1)[0]


counter_p = hints.identity("counter")


def counter(turns: int) -> Array:
    """Zero, as the first carry of a `while` that counts to `turns`.

    A `scan` would have a counter of its own, and XLA copies a slice by DMA only if it can compute
    the index from the one counter that it knows.
    """
    return counter_p.bind(jax.numpy.int32(0), count=1, turns=turns)[0]


def operand_positions(node: Node) -> list[Sequence[int]]:
    """For each body, the node's operand that feeds each of the body's inputs."""
    count = len(node.inputs)
    if node.name == "cond":
        return [range(1, count)] * len(node.bodies)
    if node.name == "scan":
        return [range(count)]
    first = node.eqn.params["cond_nconsts"]
    return [[*range(first), *carry_positions(node)], range(first, count)]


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


def run(node: Node, bodies: Sequence[Body], operands: Sequence[Array]) -> list[Array]:
    """Stages the node's control flow around new `bodies`."""
    if node.name == "cond":
        branches = [lambda body=body: body(operands[1:]) for body in bodies]
        if not node.rare:
            return lax.switch(operands[0], branches)
        with jax.named_scope(RARE_SCOPE):
            return lax.switch(rarely_changes(operands[0]), branches)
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
