"""The matmuls of a step that has no GPU program to count them in: one for a TPU, or one that is too
large to compile."""

import math
from collections.abc import Iterable
from typing import cast

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from offload_opt import _compat
from offload_opt._hlo import cost


def matmul_flops(jaxpr: Jaxpr) -> float:
    """Over all devices. It reads the attributes `flops` and `turns`, as for a compiled program.

    A `cond` counts as its dearest branch, and a `while` that states no turns counts once.
    """
    eqns = _needed(_compat.open_jaxpr(jaxpr)[0])
    stated_turns = _stated_turns(eqns)
    total = 0.0
    for eqn in eqns:
        name, turns = eqn.primitive.name, 1
        if name == "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            left, result = (cast(_compat.Type, x.aval) for x in (eqn.invars[0], eqn.outvars[0]))
            total += cost.matmul_flops(left.shape, contracted, result.shape)
        elif name == "ffi_call":
            total += int((eqn.ctx.xla_metadata or {}).get("flops", 0))
        elif name == "scan":
            turns = eqn.params["length"]
        elif name == "while":
            turns = max((stated_turns.get(x, 1) for x in eqn.outvars), default=1)
        elif name == "shard_map":
            turns = math.prod(eqn.params["mesh"].shape[x] for x in eqn.params["mesh"].axis_names)
        inside = list(map(matmul_flops, jaxprs_in_params(eqn.params)))
        total += max(inside) if name == "cond" else turns * sum(inside)
    return total


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Without the work whose results nothing reads, which XLA drops."""
    read, kept = {x for x in jaxpr.outvars if isinstance(x, Var)}, []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not read.isdisjoint(eqn.outvars):
            read.update(x for x in eqn.invars if isinstance(x, Var))
            kept.append(eqn)
    return kept


def _stated_turns(eqns: Iterable[JaxprEqn]) -> dict[Var, int]:
    """`set_xla_metadata(results, turns=n)` marks a loop through its results."""
    found = {}
    for eqn in eqns:
        turns = dict(eqn.params.get("xla_metadata_kvs", ())).get("turns")
        if turns is not None and isinstance(eqn.invars[0], Var):
            found[eqn.invars[0]] = int(turns)
    return found
