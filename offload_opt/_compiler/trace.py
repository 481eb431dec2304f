"""Turns a function into a graph: trace with device types, inline calls, drop dead code."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from offload_opt import _compat
from offload_opt._compiler.graph import Graph, Node, Value


def trace(fn: Callable[..., Sequence[Any]], args: Sequence[Any]) -> Graph:
    """The graph of `fn`, which takes and returns flat arrays.

    Every argument is typed as device memory, so `fn` traces as it would with no offload.
    """
    types = [_compat.abstract_type(x, _compat.DEVICE) for x in args]
    # A new function each time: JAX would otherwise cache a trace that may hold outer tracers.
    return _graph(jax.make_jaxpr(lambda *flat: fn(*flat))(*types))


def _graph(jaxpr: Any) -> Graph:
    inputs = [Value(var.aval) for var in _compat.open_jaxpr(jaxpr)[0].invars]
    nodes: list[Node] = []
    outputs = inline(jaxpr, inputs, nodes)
    return without_dead_code(Graph(inputs, nodes, outputs))


def inline(closed: Any, inputs: Sequence[Value], nodes: list[Node]) -> list[Value]:
    """Appends the equations of a jaxpr to `nodes`, and returns its results."""
    jaxpr, constants = _compat.open_jaxpr(closed)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, constant in zip(jaxpr.constvars, constants, strict=True):
        known[var] = Value(var.aval, constant=constant)

    def read(atom: Any) -> Value:
        if isinstance(atom, Literal):
            scalar = not getattr(atom.aval, "shape", ())
            return Value(atom.aval, constant=atom.val, literal=scalar)
        return known[atom]

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if _is_plain_call(eqn):
            results = inline(eqn.params["jaxpr"], operands, nodes)
        else:
            results = [Value(var.aval) for var in eqn.outvars]
            nodes.append(Node(eqn, operands, results, tuple(map(_graph, _bodies(eqn)))))
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _is_plain_call(eqn: JaxprEqn) -> bool:
    """A `jit` that pins no sharding. Inlining also keeps the host from sharing a callee."""
    if eqn.primitive.name != "jit":
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return not any(isinstance(s, jax.sharding.Sharding) for s in shardings)


def _bodies(eqn: JaxprEqn) -> Sequence[Any]:
    match eqn.primitive.name:
        case "cond" if eqn.params.get("branches_platforms") is None:
            return eqn.params["branches"]
        # Under `vmap` a loop may have one condition an element, which only its own rule lowers.
        case "while" if not eqn.params["cond_jaxpr"].out_avals[0].shape:
            return eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        case "scan":
            return (eqn.params["jaxpr"],)
        case _:
            return ()


def without_dead_code(graph: Graph) -> Graph:
    """Drops nodes that have no effect and whose results nothing needs."""
    needed = set(graph.outputs)
    live = []
    for node in reversed(graph.nodes):
        if node.eqn.effects or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return Graph(graph.inputs, live[::-1], graph.outputs)
