"""Compiles a whole step: finds its updates, and fits each to the work around it."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.sharding import Sharding

from offload_opt import _compat
from offload_opt._backends.gate import Trial
from offload_opt._backends.record import Backend
from offload_opt._compat import Array
from offload_opt._compiler.analysis import readiness, sharding
from offload_opt._compiler.ir import Facts, Graph, Node, Shard, Update, Value
from offload_opt._compiler.ir import program as ops
from offload_opt._compiler.ir.program import Obstacle, Program, Slot
from offload_opt._compiler.passes.emit import emit
from offload_opt._compiler.passes.pin import pin
from offload_opt._compiler.passes.pipeline import compile_update
from offload_opt._compiler.step import (
    absorb,
    activations,
    adopt,
    ahead,
    layer_fetch,
    leaf_fetch,
    marker,
    merge_scans,
    obstacles,
    sink,
)
from offload_opt._compiler.tracing import control_flow, link, trace

step_p = Primitive("offload_step")
step_p.multiple_results = True


def bind(
    jaxpr: Jaxpr,
    operands: Sequence[Array],
    shardings: Sequence[object],
    *,
    parks_activations: bool = False,
    trial: Trial | None = None,
) -> list[Array]:
    """Stages a step as one equation. `shardings` has None where an operand's is not known.

    A `trial` is one of the steps with which an accelerator is checked before its first use.
    """
    x64 = jax.config.values["jax_enable_x64"]
    options = {"x64": x64, "parks_activations": parks_activations, "trial": trial}
    return step_p.bind(*operands, jaxpr=jaxpr, shardings=tuple(shardings), **options)


def has_host_work(jaxpr: Jaxpr) -> bool:
    """Whether it has a marker, or fetches an array from the host."""
    return any(map(_is_host_work, trace.equations_in({"jaxpr": jaxpr})))


def _is_host_work(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "device_put":
        return any(getattr(x.aval, "memory_space", None) == _compat.HOST for x in eqn.invars)
    return eqn.primitive in (marker.update_p, link.fetch_p, link.park_p)


def compile_step(
    jaxpr: Jaxpr,
    shardings: Sequence[Sharding | None],
    backend: Backend,
    *,
    whole: bool = True,
    parks_activations: bool = False,
) -> Program:
    """Unless `whole`, each update stays as it was traced, as under plain `jax.jit`."""
    whole &= backend.rewrites_steps
    graph, shards = trace.graph_of(jaxpr, deep=whole), {}
    for value, found in zip(graph.inputs, shardings, strict=True):
        if found is not None:
            shards[value] = Shard(found.shard_shape(value.shape), getattr(found, "spec", None))
    stored = {value for value in graph.inputs if value.host_typed}
    return _compile(graph, Facts(shards, stored), backend, whole, whole and parks_activations)


def rewrite_step(
    graph: Graph, facts: Facts, parks_activations: bool
) -> tuple[Graph, list[Obstacle]]:
    """The rewrites that need to see beyond an update. `facts` are those of the arguments."""
    graph = graph.with_nodes(list(map(_unranked, graph.nodes))).without_dead_code()
    graph = absorb.absorb(graph, facts.shards)
    graph = adopt.adopt(graph, facts.shards)
    graph = merge_scans.merge(graph)
    graph = layer_fetch.into_loops(graph, facts)
    if parks_activations:
        graph, stacks = activations.to_host(graph)
        facts |= Facts(on_host=stacks)

    as_written = graph  # The rest replace the user's scans, whose lines an obstacle has to name.
    graph, facts = ahead.update_ahead(graph, facts)
    graph, facts, unsunk = sink.sink(graph, facts)
    graph = layer_fetch.into_scans(graph, facts)
    found = [*obstacles.whole_gradients(as_written), *unsunk]
    if facts.on_host:
        found += obstacles.whole_weights(as_written, graph, facts.on_host)
    found += list(obstacles.whole_copies(as_written, graph, found))
    return _in_sequence(leaf_fetch.near_readers(graph, facts.on_host)), found


def _unranked(node: Node) -> Node:
    """Drops what a marker guessed of its caller."""
    if not node.can_be_rewritten:
        return node
    update = readiness.unranked(node.as_update())
    return dataclasses.replace(node, inputs=node.inputs[: len(update.graph.inputs)], update=update)


def _in_sequence(graph: Graph) -> Graph:
    """Tells each update when its inputs will exist, and which update it follows."""
    nodes, previous_results = list[Node](), list[Value]()
    for node in graph.nodes:
        if node.can_be_rewritten:
            update, inputs = node.as_update(), list(node.inputs)
            if not update.turn:
                update, precursors = readiness.ranked(update, inputs, nodes)
                update, inputs = dataclasses.replace(update, in_step=True), inputs + precursors
            follows = [value.twin() for value in previous_results]
            update = update.with_inputs(follows, follows=follows)
            node = dataclasses.replace(node, inputs=inputs + previous_results, update=update)
            previous_results = [value for value in node.outputs if value.shape]
        nodes.append(node)
    return graph.with_nodes(nodes)


def _compile(
    graph: Graph, facts: Facts, backend: Backend, whole: bool, parks_activations: bool
) -> Program:
    """For the step, or for a body of its control flow. `facts` are those of its inputs."""
    found: list[Obstacle] = []
    if whole:
        graph, found = rewrite_step(graph, facts, parks_activations)
        # What a cond passes on is sure to keep its sharding only inside an update.
        facts |= Facts(sharding.known_shards(graph.markers, facts.shards))
    written, slots = list[ops.Op](), dict[Value, Slot]()

    def slots_of(values: Sequence[Value]) -> list[Slot]:
        return [slots.setdefault(value, Slot(value, value.host_typed)) for value in values]

    for node in graph.nodes:
        saves = parks_activations and activations.saves_inside(node)
        ends = slots_of(node.inputs), slots_of(node.outputs)
        if node.can_be_rewritten:
            program = compile_update(_as_called(node, facts), backend)
            written.append(ops.Nested(*ends, node, [program]))
        elif node.eqn.primitive in (link.fetch_p, link.park_p):
            written += _crossing(node, *ends, backend)
        elif node.bodies and (
            saves or any(map(_is_host_work, trace.equations_in(node.eqn.params)))
        ):
            bodies = []
            for body, operands in control_flow.bodies_with_operands(node):
                pairs = zip(body.inputs, operands, strict=True)
                inherited = facts.carried_over((x, v) for x, v in pairs if x.shape == v.shape)
                bodies.append(_compile(body, inherited, backend, whole, saves))
                found += bodies[-1].obstacles
            written.append(ops.Nested(*ends, node, bodies))
        else:
            written.append(ops.Compute(*ends, dataclasses.replace(node, bodies=())))
    program = Program(slots_of(graph.inputs), written, slots_of(graph.outputs), None, found)
    return pin(program, backend)


def _crossing(
    node: Node, inputs: list[Slot], outputs: list[Slot], backend: Backend
) -> Iterator[ops.Op]:
    """The ops for a node of `link`. In a loop, fetches start before any other transfer."""
    (first, *others), slab, prepared = inputs, node.eqn.params["slab"], inputs[0].twin()
    if link.is_parking(node):
        yield ops.Outbound([first], [prepared])
        yield ops.Store([prepared, *others], outputs, slab, backend.overlap_marks(0))
        return
    marks = backend.overlap_marks(-1) if node.eqn.params["overlapped"] else {}
    if slab or not others:
        yield ops.Fetch(inputs, outputs, slab, marks)
    else:
        yield ops.Wait(inputs, [prepared], "readers")
        yield ops.Fetch([prepared], outputs, None, marks)


def _as_called(node: Node, facts: Facts) -> Update:
    update = marker.as_given(node.as_update(), [value.host_typed for value in node.inputs])
    known = Facts(facts.shards).carried_over(node.operands().items())
    return dataclasses.replace(update, facts=update.facts | known)


def _expand(
    backend: Backend,
    *args: Array,
    jaxpr: Jaxpr,
    shardings: Sequence[Sharding | None],
    x64: bool,
    parks_activations: bool,
    **_: Any,
) -> list[Array]:
    if parks_activations and not backend.rewrites_steps:
        warnings.warn(
            f'activations="host" is off on the {backend.platform} backend, whose compiler has not '
            "checked it, so they stay on the device. JAX's checkpoint policies can offload them.",
            stacklevel=1,
        )
    with jax.enable_x64(x64):
        program = compile_step(jaxpr, shardings, backend, parks_activations=parks_activations)
        obstacles.warn(program.obstacles)
        return emit(program, args)


step_p.def_effectful_abstract_eval(
    lambda *_, jaxpr, **params: ([var.aval for var in jaxpr.outvars], _compat.effects_of(jaxpr))
)
marker.lower_with(step_p, _expand)
