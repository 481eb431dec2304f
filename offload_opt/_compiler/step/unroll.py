"""Writes out an update's short loops over matmuls, so that their work can be cut into layers.

x2 = scan[2](dot x x) x0     ->     x1 = dot x0 x0
                                    x2 = dot x1 x1
"""

import functools

import jax.numpy as jnp

from offload_opt._compat import Array
from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.tracing import control_flow, replay, trace

MOST_TURNS = 16
"""A longer loop stays as it is, and its gradient whole. Each turn costs compile time."""


def unroll(graph: Graph) -> Graph:
    nodes, renamed = list[Node](), dict[Value, Value]()
    for node in graph.nodes:
        if _is_short_loop_over_stacks(node):
            operands = node.renamed(renamed).inputs
            results = trace.splice(functools.partial(_written_out, node), operands, nodes)
            renamed.update(zip(node.outputs, results, strict=True))
        else:
            nodes.append(node.renamed(renamed))
    outputs = [renamed.get(value, value) for value in graph.outputs]
    return trace.without_dead_code(Graph(graph.inputs, nodes, outputs)) if renamed else graph


def _is_short_loop_over_stacks(node: Node) -> bool:
    if not control_flow.is_long_scan(node) or control_flow.stacked_results(node):
        return False
    matmuls = (inner for inner in node.bodies[0].nodes if inner.name == "dot_general")
    return node.turns <= MOST_TURNS and any(len(x.outputs[0].shape) > 2 for x in matmuls)


def _written_out(scan: Node, *operands: Array) -> list[Array]:
    carried, turns = control_flow.carry_positions(scan), range(scan.turns)
    constants, carry = operands[: carried.start], operands[carried.start : carried.stop]
    for turn in reversed(turns) if scan.eqn.params["reverse"] else turns:
        slabs = [stack[turn] for stack in operands[carried.stop :]]
        carry = replay.run_graph(scan.bodies[0], [*constants, *carry, *slabs], host=False)
    return list(map(jnp.asarray, carry))
