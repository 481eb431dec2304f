"""Compiles a whole step: finds its updates, and fits each to the work around it."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.sharding import Sharding

from offload_opt import _compat
from offload_opt._backends.record import Backend
from offload_opt._compat import Array
from offload_opt._compiler.analysis import readiness
from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.ir.program import Compute, Nested, Program, Slot, Step
from offload_opt._compiler.ir.update import Shard, Update
from offload_opt._compiler.passes.emit import emit
from offload_opt._compiler.passes.pipeline import compile_update
from offload_opt._compiler.step import absorb, layer_fetch, leaf_fetch, marker, sink
from offload_opt._compiler.step.layers import Obstacle
from offload_opt._compiler.tracing import control_flow, trace

Shards = Mapping[Value, Shard]
"""For the values whose sharding is known."""

step_p = Primitive("offload_step")
step_p.multiple_results = True


def bind(jaxpr: Jaxpr, operands: Sequence[Array], shardings: Sequence[object]) -> list[Array]:
    """Stages a step as one equation. `shardings` has None where an operand's is not known."""
    x64 = jax.config.values["jax_enable_x64"]
    return step_p.bind(*operands, jaxpr=jaxpr, shardings=tuple(shardings), x64=x64)


def has_host_work(jaxpr: Jaxpr) -> bool:
    """Whether it has a marker, or fetches an array from the host."""
    return any(_holds_host_work(eqn) for eqn in _compat.open_jaxpr(jaxpr)[0].eqns)


def _holds_host_work(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "device_put":
        return any(getattr(x.aval, "memory_space", None) == _compat.HOST for x in eqn.invars)
    return eqn.primitive is marker.update_p or any(map(has_host_work, jaxprs_in_params(eqn.params)))


def compile_step(
    jaxpr: Jaxpr, shardings: Sequence[Sharding | None], backend: Backend, *, whole: bool = True
) -> Program:
    """Unless `whole`, each update stays as it was traced, as under plain `jax.jit`."""
    whole &= backend.rewrites_steps
    graph = trace.graph_of(jaxpr, deep=whole)
    pairs = zip(graph.inputs, shardings, strict=True)
    shards = {
        v: Shard(s.shard_shape(v.shape), getattr(s, "spec", None))
        for v, s in pairs
        if s is not None
    }
    return _compile(graph, shards, {v for v in graph.inputs if v.host_typed}, backend, whole)


def rewrite_step(
    graph: Graph, shards: Shards, stored: Collection[Value] = ()
) -> tuple[Graph, list[Obstacle]]:
    """The rewrites that need to see beyond an update. `stored` are arguments on the host."""
    nodes = [_unranked(node) if _is_open(node) else node for node in graph.nodes]
    graph = trace.without_dead_code(Graph(graph.inputs, nodes, graph.outputs))
    graph = absorb.absorb(graph, list(filter(_is_open, graph.nodes)))
    graph, obstacles = sink.sink(graph, shards, stored, _is_open)
    if stored:
        graph = leaf_fetch.near_readers(layer_fetch.into_scans(graph, stored, shards), stored)
    nodes, previous = [], None
    for node in graph.nodes:
        if _is_open(node):
            node = previous = _following(_ranked(node, nodes), previous)
        nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs), obstacles


def _is_open(node: Node) -> bool:
    """Whether this is a marker that takes its operands as its graph does, and not under `vmap`."""
    return node.update is not None and not node.eqn.params["batches"]


def _unranked(node: Node) -> Node:
    """Drops what the marker guessed of its caller."""
    assert node.update is not None
    update = marker.without_readiness(node.update)
    return dataclasses.replace(node, inputs=node.inputs[: len(update.graph.inputs)], update=update)


def _ranked(node: Node, earlier: Sequence[Node]) -> Node:
    assert node.update is not None
    if node.update.slices:
        return node
    update, extra = marker.with_readiness(node.update, readiness.of(node.inputs, earlier))
    update = dataclasses.replace(update, in_step=True)
    return dataclasses.replace(node, inputs=node.inputs + extra, update=update)


def _following(node: Node, previous: Node | None) -> Node:
    assert node.update is not None
    earlier = [value for value in previous.outputs if value.shape] if previous else []
    inner = [value.twin() for value in earlier]
    update = node.update.with_inputs(inner, follows=inner)
    return dataclasses.replace(node, inputs=node.inputs + earlier, update=update)


def _compile(
    graph: Graph, shards: Shards, stored: Collection[Value], backend: Backend, whole: bool
) -> Program:
    graph, notes = rewrite_step(graph, shards, stored) if whole else (graph, [])
    known, slots = dict(shards), dict[Value, Slot]()

    def slots_of(values: Sequence[Value]) -> list[Slot]:
        return [slots.setdefault(value, Slot(value, value.host_typed)) for value in values]

    steps: list[Step] = []
    for node in graph.nodes:
        ends = slots_of(node.inputs), slots_of(node.outputs)
        if _is_open(node):
            steps.append(Nested(*ends, node, [compile_update(_as_called(node, known), backend)]))
            if whole:
                known.update(_result_shards(node, known))
        elif node.bodies and _holds_host_work(node.eqn):
            pairs = zip(bodies_of(node, known), bodies_of(node, dict.fromkeys(stored)), strict=True)
            bodies = [_compile(*body, inner, backend, whole) for body, (_, inner) in pairs]
            notes += [note for body in bodies for note in body.notes]
            steps.append(Nested(*ends, node, bodies))
        else:
            steps.append(Compute(*ends, dataclasses.replace(node, bodies=())))
    return Program(slots_of(graph.inputs), steps, slots_of(graph.outputs), notes)


def _as_called(node: Node, known: Shards) -> Update:
    assert node.update is not None
    pairs = zip(node.update.graph.inputs, node.inputs, strict=True)
    shards = {inner: known[value] for inner, value in pairs if value in known}
    update = marker.as_given(node.update, [value.host_typed for value in node.inputs])
    return dataclasses.replace(update, shards={**update.shards, **shards})


def _result_shards(node: Node, known: Shards) -> Shards:
    assert node.update is not None
    outer = dict(zip(node.update.graph.inputs, node.inputs, strict=True))
    pairs = ((node.outputs[at], outer[model]) for at, model in node.update.sharded_like.items())
    return {new: known[old] for new, old in pairs if old in known and new.shape == old.shape}


def bodies_of(node: Node, known: Mapping[Value, Any]) -> Iterator[tuple[Graph, dict[Value, Any]]]:
    """Each body of control flow, and what `known` says of the operands that it takes whole."""
    for body, positions in zip(node.bodies, control_flow.operand_positions(node), strict=True):
        pairs = zip(body.inputs, (node.inputs[at] for at in positions), strict=True)
        yield body, {x: known[v] for x, v in pairs if v in known and x.shape == v.shape}


def _expand(
    backend: Backend, *args: Array, jaxpr: Jaxpr, shardings: Sequence[Sharding | None], x64: bool
) -> list[Array]:
    with jax.enable_x64(x64):
        return emit(compile_step(jaxpr, shardings, backend), args)


step_p.def_effectful_abstract_eval(
    lambda *_, jaxpr, **params: ([var.aval for var in jaxpr.outvars], _compat.effects_of(jaxpr))
)
marker.lower_with(step_p, _expand)
