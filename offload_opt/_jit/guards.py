"""Checks that need the whole step: what reaches each update, and what becomes of its results."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence

from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.sharding import Sharding

from offload_opt import _backends
from offload_opt._compat import open_jaxpr
from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.step import whole_step
from offload_opt._compiler.tracing import control_flow, trace
from offload_opt._jit.pairing import Buffer

Origins = Mapping[Value, int]
"""For the values that are arguments of the step, passed on as they are: which."""


def check(
    jaxpr: Jaxpr, shardings: Sequence[Sharding | None], donated: Mapping[int, Buffer]
) -> None:
    """`shardings` and `donated` go by the position of the step's argument."""
    graph = trace.graph_of(jaxpr)
    origins = {value: at for at, value in enumerate(graph.inputs)}
    step_checks = set()
    for node, found, is_manual in _markers(graph, origins, False):
        update = node.as_update()
        for value in itertools.compress(node.inputs, update.ports.inputs):
            if not value.host_typed and value in found and found[value] in donated:
                raise ValueError(
                    f"{donated[found[value]].name} is donated, and is in device memory though it "
                    "is offloaded state. Nothing was donated. Move it first: "
                    "state = offload_opt.place(tx, state, params)."
                )
        if update.check_shardings and not (is_manual or node.eqn.params["batches"]):
            pairs = zip(update.graph.inputs, node.inputs, strict=True)
            update.check_shardings({x: shardings[found[v]] for x, v in pairs if v in found})
        step_checks.add(update.check_step)
    for check_step in filter(None, step_checks):
        check_step(graph)


def warn_of_lost_rewrites(jaxpr: Jaxpr) -> None:
    """For a step that cannot be compiled as a whole. Scanned layers lose the most by that."""
    if _backends.likely().rewrites_steps and _has_a_backward_scan(jaxpr):
        warnings.warn(
            "This step takes or changes a jax.Ref or another high-level type, so its updates "
            "cannot move into its scans, and all gradients and weights are on the device at once. "
            "Pass plain arrays in and out of the step.",
            stacklevel=1,
        )


def _has_a_backward_scan(jaxpr: Jaxpr) -> bool:
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        if eqn.primitive.name == "scan" and eqn.params["reverse"]:
            return True
        if any(map(_has_a_backward_scan, jaxprs_in_params(eqn.params))):
            return True
    return False


def _markers(
    graph: Graph, origins: Origins, is_manual: bool
) -> Iterator[tuple[Node, Origins, bool]]:
    """Each marker, the origins in its graph, and whether that is in a `shard_map`."""
    for node in graph.nodes:
        if node.update:
            yield node, origins, is_manual
        elif node.bodies:
            for body, operands in control_flow.bodies_with_operands(node):
                pairs = zip(body.inputs, operands, strict=True)
                given = {x: origins[v] for x, v in pairs if v in origins and x.shape == v.shape}
                yield from _markers(body, given, is_manual)
        else:
            called = filter(whole_step.has_host_work, jaxprs_in_params(node.eqn.params))
            for body in map(trace.graph_of, called):
                pairs = zip(reversed(body.inputs), reversed(node.inputs), strict=False)
                given = {inner: origins[value] for inner, value in pairs if value in origins}
                yield from _markers(body, given, is_manual or node.name == "shard_map")
