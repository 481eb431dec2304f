"""Reads the order of a backward pass off the trace that the gradients belong to."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from offload_opt import _compat


def depths(values: Sequence[Any]) -> list[float]:
    """The longest chain of equations behind each value; 0 for one that is not being traced.

    A backward pass is one long chain with a gradient hanging off each link, so depth is the
    order in which gradients appear, whatever the names of the leaves and whatever follows.
    """
    depth: dict[int, float] = {}
    inner_depths: dict[int, dict[Any, int]] = {}
    pending = list(values)
    while pending:
        value = pending[-1]
        found = None if id(value) in depth else _compat.producer(value)
        if found is None:
            depth.setdefault(id(pending.pop()), 0.0)
            continue
        eqn, operands = found
        unknown = [x for x in operands if id(x) not in depth]
        if unknown:
            pending += unknown
            continue
        if id(eqn) not in inner_depths:
            inner_depths[id(eqn)] = _result_depths(eqn)
        length = inner_depths[id(eqn)].get(_compat.traced_variable(value), 1)
        depth[id(value)] = length + max((depth[id(x)] for x in operands), default=0.0)
    return [depth[id(value)] for value in values]


def _result_depths(eqn: Any) -> dict[Any, int]:
    """For a call such as `jit` or `checkpoint`, the chain inside it behind each result."""
    if "jaxpr" not in eqn.params:
        return {}
    jaxpr, _ = _compat.open_jaxpr(eqn.params["jaxpr"])
    if len(getattr(jaxpr, "outvars", ())) != len(eqn.outvars):
        return {}
    depth: dict[Any, int] = {}

    def of(atom: Any) -> int:
        return 0 if isinstance(atom, Literal) else depth.get(atom, 0)

    for inner in jaxpr.eqns:
        start, lengths = max(map(of, inner.invars), default=0), _result_depths(inner)
        depth.update((var, start + lengths.get(var, 1)) for var in inner.outvars)
    return {outer: max(of(var), 1) for outer, var in zip(eqn.outvars, jaxpr.outvars, strict=True)}
