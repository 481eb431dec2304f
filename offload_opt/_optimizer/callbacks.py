"""Keeps ordered callbacks in order by data dependence.

JAX orders them with a token, and cannot lower a program that has both a token and host memory.
Here each callback returns a zero that the next one takes. A barrier would not do: the CPU
backend drops barriers before it schedules.

                                        t0 = 0
    io_callback[ordered] a         ->   t1 = io_callback t0 a
    b = io_callback[ordered] c          t2 b = io_callback t1 c
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from offload_opt._compat import Array
from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.tracing import trace

_CALLBACKS = ("io_callback", "debug_callback", "debug_print")
_ZERO = np.int32(0)
_TOKEN = jax.ShapeDtypeStruct((), jnp.int32)


def chain_ordered(graph: Graph) -> Graph:
    """Replaces each ordered callback by an unordered one that waits for the one before."""
    nodes: list[Node] = []
    renamed: dict[Value, Value] = {}

    def splice(fn: Callable[..., Sequence[Any]], *inputs: Value) -> list[Value]:
        return trace.splice(fn, inputs, nodes)

    (token,) = splice(lambda: [_ZERO])
    for node in graph.nodes:
        node = node.renamed(renamed)
        is_ordered = any_ordered(node.eqn.effects)
        if is_ordered and node.name in _CALLBACKS:
            token, *results = splice(functools.partial(_call, node), token, *node.inputs)
            renamed.update(zip(node.outputs, results, strict=True))
        elif is_ordered and node.bodies:
            # Each body has a chain of its own. To join it to ours, one operand waits for the
            # token, and the next token waits for one result.
            inputs = list(node.inputs)
            if operand := _smallest(inputs):
                (inputs[inputs.index(operand)],) = splice(_wait, token, operand)
            bodies = tuple(map(chain_ordered, node.bodies))
            nodes.append(dataclasses.replace(node, inputs=inputs, bodies=bodies))
            if result := _smallest(node.outputs):
                (token,) = splice(_token_after, token, result)
        else:
            nodes.append(node)
    return Graph(graph.inputs, nodes, [renamed.get(value, value) for value in graph.outputs])


def any_ordered(effects: Iterable[object]) -> bool:
    return any(type(effect).__name__.startswith("Ordered") for effect in effects)


def _smallest(values: Sequence[Value]) -> Value | None:
    """The cheapest array to hang an order on. An empty one or a random key cannot carry it."""
    plain = (v for v in values if v.size and not jnp.issubdtype(v.aval.dtype, jax.dtypes.extended))
    return min(plain, key=lambda value: value.size, default=None)


def _wait(token: Array, x: Array) -> list[Array]:
    """`x`, once `token` exists. XLA cannot know that the token is always zero."""
    return [jax.lax.select(token == 0, x, jnp.zeros_like(x))]


def _token_after(token: Array, x: Array) -> list[Array]:
    return [io_callback(lambda *_: _ZERO, _TOKEN, token, x)]


def _call(node: Node, token: Array, *operands: Array) -> list[Array]:
    """The node's callback, unordered: it takes a token, and returns one before its results."""
    eqn = node.eqn

    def run(_: object, *arrays: np.ndarray) -> list[object]:
        if node.name == "io_callback":
            return [_ZERO, *eqn.params["callback"](*arrays)]
        eqn.primitive.impl(*arrays, **eqn.params)
        return [_ZERO]

    types = [_TOKEN, *(jax.ShapeDtypeStruct(v.shape, v.aval.dtype) for v in node.outputs)]
    return io_callback(run, types, token, *operands, sharding=eqn.params.get("sharding"))
