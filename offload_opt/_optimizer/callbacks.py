"""Keeps ordered callbacks in order by data dependence.

JAX orders them with a token, and cannot lower a program that has both a token and host memory.
Here each callback returns a zero that the next one takes. A barrier would not do: the CPU
backend drops barriers before it schedules.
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
        inputs = [renamed.get(value, value) for value in node.inputs]
        if _is_ordered(node) and node.name in _CALLBACKS:
            token, *results = splice(functools.partial(_call, node), token, *inputs)
            renamed.update(zip(node.outputs, results, strict=True))
        elif _is_ordered(node) and node.bodies:
            if first := _smallest(inputs):
                (inputs[inputs.index(first)],) = splice(_wait, token, first)
            bodies = tuple(map(chain_ordered, node.bodies))
            nodes.append(dataclasses.replace(node, inputs=inputs, bodies=bodies))
            if result := _smallest(node.outputs):
                (token,) = splice(_token_after, token, result)
        else:
            nodes.append(node.rewired(inputs))
    return Graph(graph.inputs, nodes, [renamed.get(value, value) for value in graph.outputs])


def _is_ordered(node: Node) -> bool:
    return any_ordered(node.eqn.effects)


def any_ordered(effects: Iterable[object]) -> bool:
    return any(type(effect).__name__.startswith("Ordered") for effect in effects)


def _smallest(values: Sequence[Value]) -> Value | None:
    plain = (v for v in values if v.size and not jnp.issubdtype(v.aval.dtype, jax.dtypes.extended))
    return min(plain, key=lambda value: value.size, default=None)


def _wait(token: Array, x: Array) -> list[Array]:
    return [jax.lax.select(token == 0, x, jnp.zeros_like(x))]


def _token_after(token: Array, x: Array) -> list[Array]:
    return [io_callback(lambda *_: _ZERO, _TOKEN, token, x)]


def _call(node: Node, token: Array, *operands: Array) -> list[Array]:
    eqn = node.eqn

    def run(_: object, *arrays: np.ndarray) -> list[object]:
        if node.name == "io_callback":
            return [_ZERO, *eqn.params["callback"](*arrays)]
        eqn.primitive.impl(*arrays, **eqn.params)
        return [_ZERO]

    types = [_TOKEN, *(jax.ShapeDtypeStruct(v.shape, v.aval.dtype) for v in node.outputs)]
    return io_callback(run, types, token, *operands, sharding=eqn.params.get("sharding"))
