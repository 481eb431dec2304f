"""Turns placed nodes into work: device nodes, host regions, and what is sent between them."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp

from offload_opt._compiler.analysis import buffers, rules, sharding
from offload_opt._compiler.ir.graph import Node, Value, alternate, free_values
from offload_opt._compiler.ir.schedule import Region, Send, Work
from offload_opt._compiler.passes.placement import Placement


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
        and value not in placed.facts.weights
        and jnp.issubdtype(value.aval.dtype, jnp.floating)
        and value.itemsize > wire.itemsize
    }

    def is_spent(_: Value, old: Value) -> bool:
        unread = members.issuperset(placed.readers[old]) and old not in placed.returned
        return old in placed.starts_on_host and old not in placed.facts.kept and unread

    state = [value for value in to_host if value in placed.ends_on_host]
    replaced = buffers.to_overwrite(nodes, state, is_spent)
    stored = list(filter(placed.in_host_memory, inputs))
    state_of = sharding.state_of_same_leaf(nodes, stored, inputs + results)
    guarded = _origins(nodes, inputs, results) - rules.irreducible(nodes, placed.starts_on_host)
    return Region(nodes, inputs, to_host, to_device, replaced, narrowed, stored, state_of, guarded)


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
