"""Reads the order of a backward pass off the trace that the gradients belong to."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal

from offload_opt import _compat

_LOOK_BACK = 8


@dataclasses.dataclass(frozen=True)
class Readiness:
    """When one array will exist."""

    depth: int
    """The longest chain of equations behind it; 0 if it is not being computed in this trace.

    A backward pass is one long chain with a gradient hanging off each link, so depth is the
    order in which gradients appear, whatever the leaves are called.
    """
    precursor: Any = None
    """The last thing it waits for: for a weight's gradient, the cotangent of its layer."""


def of(values: Sequence[Any]) -> list[Readiness]:
    depth = _depths(values)
    return [Readiness(depth[id(value)], _precursor(value, depth)) for value in values]


def _precursor(value: Any, depth: dict[int, int]) -> Any:
    """Looks back through casts, transposes and sums to an operand of another size."""
    for _ in range(_LOOK_BACK):
        found = _compat.producer(value)
        if found is None or len(found[0].outvars) > 1:
            return None
        arrays = [
            x for x in found[1] if getattr(x, "ndim", 0) and jnp.issubdtype(x.dtype, jnp.floating)
        ]
        latest = max(arrays, key=lambda x: depth[id(x)], default=None)
        if latest is None or latest.size != value.size or found[0].primitive.name == "dot_general":
            return latest
        value = latest
    return None


def _depths(values: Sequence[Any]) -> dict[int, int]:
    depth: dict[int, int] = {}
    inner_depths: dict[int, dict[Any, int]] = {}
    pending = list(values)
    while pending:
        value = pending[-1]
        found = None if id(value) in depth else _compat.producer(value)
        if found is None:
            depth.setdefault(id(pending.pop()), 0)
            continue
        eqn, operands = found
        unknown = [x for x in operands if id(x) not in depth]
        if unknown:
            pending += unknown
            continue
        if id(eqn) not in inner_depths:
            inner_depths[id(eqn)] = _result_depths(eqn)
        length = inner_depths[id(eqn)].get(_compat.traced_variable(value), 1)
        depth[id(value)] = length + max((depth[id(x)] for x in operands), default=0)
    return depth


def _result_depths(eqn: Any) -> dict[Any, int]:
    """For a call such as `jit` or `checkpoint`, the chain inside it behind each result."""
    if "jaxpr" not in eqn.params or eqn.primitive.name == "scan":
        return {}
    jaxpr, _ = _compat.open_jaxpr(eqn.params["jaxpr"])
    if len(getattr(jaxpr, "outvars", ())) != len(eqn.outvars):
        return {}
    depth: dict[Any, int] = {}

    def behind(atom: Any) -> int:
        return 0 if isinstance(atom, Literal) else depth.get(atom, 0)

    for inner in jaxpr.eqns:
        start, lengths = max(map(behind, inner.invars), default=0), _result_depths(inner)
        depth.update((var, start + lengths.get(var, 1)) for var in inner.outvars)
    pairs = zip(eqn.outvars, jaxpr.outvars, strict=True)
    return {outer: max(behind(inner), 1) for outer, inner in pairs}
