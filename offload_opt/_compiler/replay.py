"""Stages nodes as they were traced, all in one place."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from offload_opt._compiler import control_flow
from offload_opt._compiler.graph import Graph, Node, Value

View = Callable[[Any], Any] | None
"""For elementwise nodes on slices or views of their arrays: the type that replaces a traced one."""


def bind(node: Node, operands: Sequence[Any], view: View = None) -> list[Any]:
    """Stages one node."""
    eqn = node.eqn
    params = dict(eqn.primitive.get_bind_params(eqn.params))
    if view is not None:
        for key in ("shape", "sharding"):
            if params.get(key) is not None:
                params[key] = getattr(view(node.outputs[0].aval), key)
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with source, eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def run(nodes: Sequence[Node], known: dict[Value, Any], *, host: bool, view: View = None) -> None:
    """Stages `nodes`, adding their results to `known`. `host` says that this is host code."""
    for node in nodes:
        operands = [read(known, value) for value in node.inputs]
        results = run_node(node, operands, host=host, view=view)
        known.update(zip(node.outputs, results, strict=True))


def run_node(node: Node, operands: list[Any], *, host: bool, view: View = None) -> list[Any]:
    if node.bodies:
        bodies = [functools.partial(_run_graph, body, host=host) for body in node.bodies]
        return control_flow.run(node, bodies, operands)
    results = bind(node, operands, view)
    if host and node.name in ("max", "min", "clamp"):
        return [_with_nans(results[0], operands)]
    return results


def read(known: Mapping[Value, Any], value: Value) -> Any:
    return known.get(value, value.constant)


def _run_graph(graph: Graph, args: Sequence[Any], *, host: bool) -> list[Any]:
    known = dict(zip(graph.inputs, args, strict=True))
    run(graph.nodes, known, host=host)
    return [read(known, value) for value in graph.outputs]


def _with_nans(result: Any, operands: Sequence[Any]) -> Any:
    """Host code on a GPU machine is built with fast min and max, which drop a NaN."""
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    has_nan = functools.reduce(jnp.logical_or, map(jnp.isnan, operands))
    return lax.select(has_nan, lax.full_like(result, jnp.nan), result)
