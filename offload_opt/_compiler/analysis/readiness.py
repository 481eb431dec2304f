"""Reads the order of a backward pass off the graph that computes an update's inputs."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from offload_opt import _compat
from offload_opt._compat import Array
from offload_opt._compiler.ir import Graph, Node, Ports, Update, Value
from offload_opt._compiler.ir.graph import makers
from offload_opt._compiler.tracing.trace import sharded_as_p

_LOOK_BACK = 8
"""How many nodes may lie between a gradient and its precursor."""


def ranked(
    update: Update, operands: Sequence[Value], nodes: Sequence[Node]
) -> tuple[Update, list[Value]]:
    """Tells `update` when `nodes` will make its `operands`. It takes the returned values too."""
    depth, maker = depths(nodes), makers(nodes)
    ready, precursors, extra = {}, {}, dict[Value, Value]()
    for value, operand in zip(update.graph.inputs, operands, strict=True):
        ready[value] = depth.get(operand, 0)
        if found := _precursor(operand, maker, depth):
            precursors[value] = extra.setdefault(found, found.twin())
    return update.with_inputs(list(extra.values()), ready=ready, precursors=precursors), list(extra)


def unranked(update: Update) -> Update:
    graph, ports = update.graph, update.ports
    count = len(graph.inputs) - len(set(update.precursors.values()))
    graph = Graph(graph.inputs[:count], graph.nodes, graph.outputs)
    ports = Ports(ports.inputs[:count], ports.outputs)
    return update.with_graph(graph, ports=ports, ready={}, precursors={})


def depths(nodes: Sequence[Node]) -> dict[Value, int]:
    """For each value that `nodes` make, the longest chain of nodes behind it.

    A backward pass is one long chain with a gradient hanging off each link, so depth is the order
    in which gradients appear, whatever the leaves are called.
    """
    depth: dict[Value, int] = {}
    for node in nodes:
        start = max((depth.get(value, 0) for value in node.inputs), default=0)
        lengths = _chain_lengths(node.eqn, len(node.outputs))  # A pass may have changed how many.
        for value, length in zip(node.outputs, lengths, strict=True):
            depth[value] = start + length
    return depth


def _precursor(value: Value, maker: dict[Value, Node], depth: dict[Value, int]) -> Value | None:
    """The last thing that `value` waits for: for a weight's gradient, the cotangent of its layer.

    It looks back through casts, transposes and sums to an operand of another size.
    """
    for _ in range(_LOOK_BACK):
        node = maker.get(value)
        if node is None or len(node.outputs) > 1:
            return None
        arrays = [x for x in node.inputs if x.shape and jnp.issubdtype(x.aval.dtype, jnp.floating)]
        latest = max(arrays, key=lambda x: depth.get(x, 0), default=None)
        if latest is None or latest.size != value.size or node.name == "dot_general":
            return latest
        value = latest
    return None


def _chain_lengths(eqn: JaxprEqn, results: int) -> list[int]:
    """For each result 1, or for a call such as `jit` or `checkpoint`, the chain inside it."""
    if eqn.params.get("jaxpr") is None or eqn.primitive.name in ("scan", "offload_update"):
        return [1] * results
    jaxpr, _ = _compat.open_jaxpr(eqn.params["jaxpr"])
    if len(getattr(jaxpr, "outvars", ())) != len(eqn.outvars):
        return [1] * results
    depth: dict[Var, int] = {}

    def behind(atom: Var | Literal) -> int:
        return 0 if isinstance(atom, Literal) else depth.get(atom, 0)

    for inner in jaxpr.eqns:
        start = max(map(behind, inner.invars), default=0)
        lengths = _chain_lengths(inner, len(inner.outvars))
        for var, length in zip(inner.outvars, lengths, strict=True):
            depth[var] = start + length
    return [max(behind(atom), 1) for atom in jaxpr.outvars]


def history(arrays: Sequence[Array]) -> tuple[list[Value], list[Node], dict[Value, Array]]:
    """What the caller's trace has recorded so far: values for `arrays`, and the nodes behind them.

    Last comes the array of each value. Plain `jax.jit` never shows us the step, so this hint is
    all that an update has there. It ends at the nearest enclosing `jit`.
    """
    values: dict[Var, Value] = {}
    behind: dict[Value, Array] = {}
    nodes: list[Node] = []

    def is_new(x: Array) -> bool:
        return _compat.producer(x) is not None and _compat.traced_variable(x) not in values

    def value_of(x: Array) -> Value:
        var = _compat.traced_variable(x)
        value = values.get(var) if isinstance(var, Var) else None
        value = value or Value(_compat.type_of(x))
        behind[value] = x
        return value

    # Depth first, with a stack of our own: a backward pass is deeper than Python's.
    arrays = list(map(_untagged, arrays))
    pending = list(arrays)
    while pending:
        if not is_new(x := pending.pop()):
            continue
        eqn, operands = _compat.producer(x)  # pyright: ignore[reportGeneralTypeIssues]
        operands = list(map(_untagged, operands))
        if unknown := list(filter(is_new, operands)):
            pending += [x, *unknown]  # Its turn comes again once its operands have nodes.
            continue
        results = [Value(var.aval) for var in eqn.outvars]  # pyright: ignore[reportArgumentType]
        values.update(zip(eqn.outvars, results, strict=True))
        nodes.append(Node(eqn, list(map(value_of, operands)), results))
    return list(map(value_of, arrays)), nodes, behind


def _untagged(x: Array) -> Array:
    """The array behind any notes of its sharding, which compute nothing and so add no depth."""
    eqn, operands = _compat.producer(x) or (None, [x])
    return _untagged(operands[0]) if eqn is not None and eqn.primitive is sharded_as_p else x
