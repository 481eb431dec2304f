"""Turns placed nodes into work: device nodes, host regions, and what is sent between them."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
from scipy.cluster.hierarchy import DisjointSet

from offload_opt._compiler.analysis import pieces, rules
from offload_opt._compiler.ir.graph import Node, Value, alternate, free_values
from offload_opt._compiler.ir.schedule import Region, Send, Work
from offload_opt._compiler.passes.placement import Placement
from offload_opt._compiler.tracing import control_flow


def arrange(
    placed: Placement, nodes: Sequence[Node], control: Callable[[Node], Work]
) -> list[Work]:
    """`nodes` as alternating stages of device and host work."""
    stages: dict[int, list[Node]] = {}
    results = set(placed.results(nodes))
    for node, stage in alternate(nodes, placed.host.__contains__, results).items():
        stages.setdefault(stage, []).append(node)
    work: list[Work] = []
    for stage, members in sorted(stages.items()):
        if stage % 2:
            work.append(_region(placed, members))
            continue
        for node in members:
            work.append(control(node) if node in placed.device_control else node)
            leaving = (value for value in node.outputs if value in placed.ends_on_host)
            work += [Send(value) for value in leaving if value not in placed.starts_on_host]
    return work


def _region(placed: Placement, nodes: list[Node]) -> Region:
    members = set(nodes)
    inputs, results = free_values(nodes), placed.results(nodes)
    if not any(value.shape for value in inputs):
        # Such a call needs an operand to wait on, and one that XLA cannot see is constant.
        inputs += dict.fromkeys(v for node in nodes for v in node.inputs if v.literal)

    def stays(value: Value) -> bool:
        later = (node for node in placed.readers.get(value, ()) if node not in members)
        return value in placed.ends_on_host or not placed.host.isdisjoint(later)

    to_host = [value for value in results if value.shape and stays(value)]
    to_device = [value for value in results if value in placed.on_device or not value.shape]
    crossing = [value for value in inputs if not placed.in_host_memory(value)] + to_device
    wire = placed.update.strategy.wire_dtype
    narrowed = {
        value: wire
        for value in crossing
        if wire is not None
        and value.shape
        and value not in placed.weights
        and jnp.issubdtype(value.aval.dtype, jnp.floating)
        and value.itemsize > wire.itemsize
    }

    def is_spent(_: Value, old: Value) -> bool:
        unread = members.issuperset(placed.readers[old]) and old not in placed.returned
        return old in placed.starts_on_host and old not in placed.update.kept and unread

    state = [value for value in to_host if value in placed.ends_on_host]
    buffers = pieces.ancestors_to_overwrite(nodes, state, is_spent)
    anchors = anchors_of(nodes, [v for v in inputs if placed.in_host_memory(v)], inputs + results)
    guarded = _origins(nodes, inputs, results) - rules.irreducible(nodes, placed.starts_on_host)
    return Region(nodes, inputs, to_host, to_device, buffers, narrowed, anchors, guarded)


def _origins(nodes: list[Node], inputs: list[Value], results: list[Value]) -> set[Value]:
    """Where to guard `results`. A reader of an unguarded value would compute it from old state."""
    origins = set(results)
    for node in reversed(nodes):
        if rules.is_retyping(node) and node.outputs[0] in origins:
            (source,) = node.inputs
            if not (source.literal or source in inputs):
                origins.remove(node.outputs[0])
                origins.add(source)
    return origins


def anchors_of(nodes: list[Node], stored: list[Value], values: list[Value]) -> dict[Value, Value]:
    """For `values`, the `stored` one of the same leaf. Two of one shape may differ in sharding."""
    leaves = DisjointSet([*values, *stored])
    for one, other in _aligned(nodes):
        if one.shape and one.shape == other.shape:
            leaves.add(one)
            leaves.add(other)
            leaves.merge(one, other)
    found = {leaves[value]: value for value in stored}
    return {value: found[leaves[value]] for value in values if leaves[value] in found}


def _aligned(nodes: list[Node]) -> Iterator[tuple[Value, Value]]:
    """Pairs of values whose elements meet, if their shapes agree."""
    for node in nodes:
        if not node.bodies:
            yield from itertools.product(node.inputs, node.outputs)
            continue
        for body, positions in zip(node.bodies, control_flow.operand_positions(node), strict=True):
            yield from zip(body.inputs, (node.inputs[at] for at in positions), strict=True)
            yield from _aligned(body.nodes)
            yield from zip(body.outputs, node.outputs, strict=False)
