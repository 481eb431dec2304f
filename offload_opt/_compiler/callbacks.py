"""Keeps ordered callbacks in order by data dependence.

JAX orders them with a token, and cannot lower a program that has both a token and host memory.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from offload_opt._compiler import hints, trace
from offload_opt._compiler.graph import Graph, Node, Value

_CALLBACKS = ("io_callback", "debug_callback", "debug_print")


def chain_ordered(graph: Graph) -> Graph:
    """Replaces each ordered callback by an unordered one that waits for the one before."""
    if not any(map(_is_ordered, graph.nodes)):
        return graph
    nodes: list[Node] = []
    renamed: dict[Value, Value] = {}
    last: list[Value] = []

    def splice(fn: Callable[..., Sequence[Any]], inputs: list[Value]) -> list[Value]:
        jaxpr = jax.make_jaxpr(fn)([v.aval for v in inputs], [v.aval for v in last])
        return trace.inline(jaxpr, inputs + last, nodes)

    for node in graph.nodes:
        inputs = [renamed.get(value, value) for value in node.inputs]
        if _is_ordered(node) and node.name in _CALLBACKS:
            token, *results = splice(lambda xs, earlier, n=node: _call(n, xs, earlier), inputs)
            renamed.update(zip(node.outputs, results, strict=True))
            last = [token]
        elif _is_ordered(node) and node.bodies:
            inputs[:1] = splice(hints.after, inputs[:1])
            nodes.append(
                Node(node.eqn, inputs, node.outputs, tuple(map(chain_ordered, node.bodies)))
            )
            last = node.outputs or last
        else:
            nodes.append(dataclasses.replace(node, inputs=inputs))
    return Graph(graph.inputs, nodes, [renamed.get(value, value) for value in graph.outputs])


def _is_ordered(node: Node) -> bool:
    return any(type(effect).__name__.startswith("Ordered") for effect in node.eqn.effects)


def _call(node: Node, operands: Sequence[Any], earlier: Sequence[Any]) -> list[Any]:
    eqn = node.eqn

    def run(token: Any, *arrays: Any) -> list[Any]:
        if node.name == "io_callback":
            return [token, *eqn.params["callback"](*arrays)]
        eqn.primitive.impl(*arrays, **eqn.params)
        return [token]

    (token,) = hints.after([np.int32(0)], earlier)
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (token, *(v.aval for v in node.outputs))
    ]
    return io_callback(run, types, token, *operands, sharding=eqn.params.get("sharding"))
