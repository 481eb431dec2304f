"""`cond`, `switch`, `while` and `scan`: how values pass through them, and how to run them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from offload_opt import _compat
from offload_opt._compiler.graph import Node

Body = Callable[[Sequence[Any]], list[Any]]

RARE = "offload_rare"
"""A named scope for a `cond` that all but always takes its cheapest branch."""


def is_rare(node: Node) -> bool:
    return RARE in str(node.eqn.source_info.name_stack)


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


def run(node: Node, bodies: Sequence[Body], operands: Sequence[Any]) -> list[Any]:
    """Stages the node's control flow around new `bodies`."""
    if node.name == "cond":
        branches = [lambda body=body: body(operands[1:]) for body in bodies]
        with jax.named_scope(RARE) if is_rare(node) else contextlib.nullcontext():
            return lax.switch(operands[0], branches)
    carried = carry_positions(node)
    start = list(operands[carried.start : carried.stop])
    if node.name == "while":
        split = node.eqn.params["cond_nconsts"]
        return lax.while_loop(
            lambda carry: bodies[0]([*operands[:split], *carry])[0],
            lambda carry: bodies[1]([*operands[split : carried.start], *carry]),
            start,
        )

    def turn(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = bodies[0]([*operands[: carried.start], *carry, *slices])
        return results[: len(carry)], results[len(carry) :]

    options = {key: node.eqn.params[key] for key in ("length", "reverse", "unroll")}
    final, stacked = lax.scan(turn, start, list(operands[carried.stop :]), **options)
    return [*final, *stacked]
