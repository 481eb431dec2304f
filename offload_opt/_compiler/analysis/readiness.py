"""Reads the order of a backward pass off the graph that computes an update's inputs."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from offload_opt import _compat
from offload_opt._compat import Array
from offload_opt._compiler.ir.graph import Node, Value
from offload_opt._compiler.tracing.trace import sharded_as_p

_LOOK_BACK = 8


@dataclasses.dataclass(frozen=True)
class Readiness:
    """When one array will exist."""

    depth: int
    """The longest chain of nodes behind it; 0 if it is not being computed in this step.

    A backward pass is one long chain with a gradient hanging off each link, so depth is the
    order in which gradients appear, whatever the leaves are called.
    """
    precursor: Value | None = None
    """The last thing it waits for: for a weight's gradient, the cotangent of its layer."""


def of(values: Sequence[Value], nodes: Sequence[Node]) -> list[Readiness]:
    depth: dict[Value, int] = {}
    maker: dict[Value, Node] = {}
    for node in nodes:
        start = max((depth.get(value, 0) for value in node.inputs), default=0)
        lengths = _result_depths(node.eqn) or [1] * len(node.outputs)
        depth.update((v, start + length) for v, length in zip(node.outputs, lengths, strict=True))
        maker.update(dict.fromkeys(node.outputs, node))
    return [Readiness(depth.get(value, 0), _precursor(value, maker, depth)) for value in values]


def _precursor(value: Value, maker: dict[Value, Node], depth: dict[Value, int]) -> Value | None:
    """Looks back through casts, transposes and sums to an operand of another size."""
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


def _result_depths(eqn: JaxprEqn) -> list[int] | None:
    """For a call such as `jit` or `checkpoint`, the chain inside it behind each result."""
    if eqn.params.get("jaxpr") is None or eqn.primitive.name in ("scan", "offload_update"):
        return None
    jaxpr, _ = _compat.open_jaxpr(eqn.params["jaxpr"])
    if len(getattr(jaxpr, "outvars", ())) != len(eqn.outvars):
        return None
    depth: dict[Var, int] = {}

    def behind(atom: Var | Literal) -> int:
        return 0 if isinstance(atom, Literal) else depth.get(atom, 0)

    for inner in jaxpr.eqns:
        start = max(map(behind, inner.invars), default=0)
        lengths = _result_depths(inner) or [1] * len(inner.outvars)
        depth.update((var, start + n) for var, n in zip(inner.outvars, lengths, strict=True))
    return [max(behind(atom), 1) for atom in jaxpr.outvars]


def history(arrays: Sequence[Array]) -> tuple[list[Value], list[Node], dict[Value, Array]]:
    """What the caller's trace has recorded so far: values for `arrays`, and the nodes behind them.

    Last comes the array of each value. Plain `jax.jit` never shows us the step, so this hint is
    all that an update has there. It ends at the nearest enclosing `jit`.
    """
    values: dict[Var, Value] = {}
    behind: dict[Value, Array] = {}
    nodes: list[Node] = []

    def untagged(x: Array) -> Array:
        found = _compat.producer(x)
        return untagged(found[1][0]) if found and found[0].primitive is sharded_as_p else x

    def is_new(x: Array) -> bool:
        return _compat.producer(x) is not None and _compat.traced_variable(x) not in values

    def value_of(x: Array) -> Value:
        var = _compat.traced_variable(x)
        value = values.get(var) if isinstance(var, Var) else None
        value = value or Value(_compat.type_of(x))
        behind[value] = x
        return value

    arrays = list(map(untagged, arrays))
    pending = list(arrays)
    while pending:
        if not is_new(x := pending.pop()):
            continue
        eqn, operands = _compat.producer(x)  # pyright: ignore[reportGeneralTypeIssues]
        operands = list(map(untagged, operands))
        if unknown := list(filter(is_new, operands)):
            pending += [x, *unknown]
            continue
        values.update((var, Value(var.aval)) for var in eqn.outvars)  # pyright: ignore
        nodes.append(Node(eqn, list(map(value_of, operands)), [values[v] for v in eqn.outvars]))
    return list(map(value_of, arrays)), nodes, behind
