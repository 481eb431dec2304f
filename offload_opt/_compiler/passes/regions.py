"""Gathers the nodes that run on the host into regions, each of which is one host call.

device  v2 = exp v0               exp
host    v3 = mul v1* 0.9    ->    host(mul add)
host    v4* = add v3 v2           sort
device  v5* = sort v4*
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from offload_opt._compiler.analysis import buffers, rules, sharding
from offload_opt._compiler.ir import Node, Value
from offload_opt._compiler.ir.graph import alternate, free_values, read_by
from offload_opt._compiler.ir.schedule import Region
from offload_opt._compiler.passes.placement import Placement


def arrange(placed: Placement, nodes: Sequence[Node]) -> list[Node | Region]:
    """`nodes` as alternating stages of device and host work."""
    stages: dict[int, list[Node]] = {}
    results = set(placed.results(nodes))
    for node, stage in alternate(nodes, placed.host.__contains__, results).items():
        stages.setdefault(stage, []).append(node)
    work: list[Node | Region] = []
    for stage, members in sorted(stages.items()):
        work += [_region(placed, members)] if stage % 2 else members  # The odd ones are the host's.
    return work


def _region(placed: Placement, nodes: list[Node]) -> Region:
    members, readers = set(nodes), placed.update.graph.readers
    inputs, results = free_values(nodes), placed.results(nodes)
    if not any(value.shape for value in inputs):
        # Such a call needs an operand to wait on, and one that XLA cannot see is constant.
        inputs += dict.fromkeys(value for value in read_by(nodes) if value.literal)

    def stays(value: Value) -> bool:
        """Whether it is new state, or a later region reads it."""
        later = (node for node in readers[value] if node not in members)
        return value in placed.ends_on_host or not placed.host.isdisjoint(later)

    to_host = [value for value in results if value.shape and stays(value)]
    to_device = [value for value in results if value in placed.on_device or not value.shape]
    outbound = [value for value in inputs if not placed.in_host_memory(value)]
    narrowed = _narrowed(placed, outbound + to_device)

    def is_spent(_: Value, old: Value) -> bool:
        """Whether `old` is state that nothing needs after this region, so it can be overwritten."""
        unread = members.issuperset(readers[old]) and old not in placed.returned
        return old in placed.starts_on_host and old not in placed.facts.kept and unread

    state = [value for value in to_host if value in placed.ends_on_host]
    replaced = buffers.to_overwrite(nodes, state, is_spent)
    stored = list(filter(placed.in_host_memory, inputs))
    state_of = sharding.state_of_same_leaf(nodes, stored, inputs + results)
    guarded = _origins(nodes, inputs, results) - rules.irreducible(nodes, placed.starts_on_host)
    return Region(nodes, inputs, to_host, to_device, replaced, narrowed, stored, state_of, guarded)


def _narrowed(placed: Placement, crossing: list[Value]) -> dict[Value, np.dtype]:
    """The arrays that cross in the wire's type: wider floats, and never weights."""
    wire = placed.update.strategy.wire_dtype
    if wire is None:
        return {}
    floats = [v for v in crossing if v.shape and jnp.issubdtype(v.aval.dtype, jnp.floating)]
    return {v: wire for v in floats if v.itemsize > wire.itemsize and v not in placed.facts.weights}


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
