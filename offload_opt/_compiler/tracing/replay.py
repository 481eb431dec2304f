"""Stages nodes as they were traced, all in one place."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from offload_opt._compat import Array, Type
from offload_opt._compiler.ir import Graph, Node, Value
from offload_opt._compiler.tracing import control_flow

View = Callable[[Type], Type] | None
"""For elementwise nodes on slices or views of their arrays: the type that replaces a traced one."""


@contextlib.contextmanager
def context(node: Node) -> Iterator[None]:
    """The source line, the named scopes and the settings under which `node` was traced."""
    source = node.source or node.eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), node.eqn.ctx.manager:
        yield


def bind(
    node: Node,
    operands: Sequence[Array],
    view: View = None,
    changes: Mapping[str, object] | None = None,
) -> list[Array]:
    """Stages one node, with `changes` to its parameters."""
    eqn = node.eqn
    params = dict(eqn.primitive.get_bind_params(eqn.params), **(changes or {}))
    if node.update is not eqn.params.get("update"):
        params.update(update=node.update, jaxpr=None)
    if view is not None:
        for key in ("shape", "sharding"):
            if params.get(key) is not None:
                params[key] = getattr(view(node.outputs[0].aval), key)
    with context(node):
        results = eqn.primitive.bind(*operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def run(
    nodes: Sequence[Node], known: dict[Value, Array], *, host: bool = False, view: View = None
) -> None:
    """Stages `nodes`, adding their results to `known`. `host` says that this is host code."""
    for node in nodes:
        results = run_node(node, read_all(known, node.inputs), host=host, view=view)
        known.update(zip(node.outputs, results, strict=True))


def run_node(
    node: Node, operands: list[Array], *, host: bool = False, view: View = None
) -> list[Array]:
    if node.bodies:
        bodies = [functools.partial(run_graph, body, host=host) for body in node.bodies]
        with context(node):
            return control_flow.run(node, bodies, operands)
    results = bind(node, operands, view)
    if host and node.name in ("max", "min", "clamp"):
        return [_with_nans(results[0], operands)]
    return results


def read(known: Mapping[Value, Array], value: Value) -> Array:
    return known.get(value, value.constant)  # pyright: ignore[reportReturnType]


def read_all(known: Mapping[Value, Array], values: Sequence[Value]) -> list[Array]:
    return [read(known, value) for value in values]


def run_graph(graph: Graph, args: Sequence[Array], *, host: bool = False) -> list[Array]:
    known = dict(zip(graph.inputs, args, strict=True))
    run(graph.nodes, known, host=host)
    return read_all(known, graph.outputs)


def run_turn(scan: Node, operands: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Stages a scan's body once. Returns the new carry, and a slice of each stacked result."""
    results = run_graph(scan.bodies[0], operands)
    count = len(control_flow.carry_positions(scan))
    return results[:count], results[count:]


def _with_nans(result: Array, operands: Sequence[Array]) -> Array:
    """Host code on a GPU machine is built with fast min and max, which drop a NaN."""
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    has_nan = functools.reduce(jnp.logical_or, map(jnp.isnan, operands))
    return lax.select(has_nan, lax.full_like(result, jnp.nan), result)
