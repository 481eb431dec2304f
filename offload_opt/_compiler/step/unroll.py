"""Writes out an update's short loops over matmuls, so that their work can be cut into layers.

x2 = scan[2](dot x x) x0     ->     x1 = dot x0 x0
                                    x2 = dot x1 x1
"""

import functools

import jax.numpy as jnp

from offload_opt._compat import Array
from offload_opt._compiler.ir import Graph, Node
from offload_opt._compiler.tracing import control_flow, replay, trace

MOST_TURNS = 16
"""A longer loop stays as it is, and its gradient whole. Each turn costs compile time."""


def unroll(graph: Graph) -> Graph:
    if not any(map(_is_short_loop_over_stacks, graph.nodes)):
        return graph
    update = trace.Rewriter(graph)
    for node in graph.nodes:
        if _is_short_loop_over_stacks(node):
            update.replace(node.outputs, functools.partial(_written_out, node), node.inputs)
        else:
            update.keep(node)
    return update.graph().without_dead_code()


def _is_short_loop_over_stacks(node: Node) -> bool:
    if not control_flow.is_long_scan(node) or control_flow.stacked_results(node):
        return False
    matmuls = (inner for inner in node.bodies[0].nodes if inner.name == "dot_general")
    return node.turns <= MOST_TURNS and any(len(x.outputs[0].shape) > 2 for x in matmuls)


def _written_out(scan: Node, *operands: Array) -> list[Array]:
    constants, carry, stacks = control_flow.split(scan, operands)
    turns = range(scan.turns)
    for turn in reversed(turns) if scan.eqn.params["reverse"] else turns:
        carry, _ = replay.run_turn(scan, [*constants, *carry, *(x[turn] for x in stacks)])
    return list(map(jnp.asarray, carry))
