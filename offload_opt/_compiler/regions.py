"""Turns placed nodes into steps: device nodes, host regions, and the stores between them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from scipy.cluster.hierarchy import DisjointSet

from offload_opt._compiler import control_flow, pieces, rules
from offload_opt._compiler.graph import Graph, Node, Value, alternate, free_values, readers
from offload_opt._compiler.place import Ports
from offload_opt._compiler.program import Region, Step, Store


class Sides:
    """Where each node of one graph runs, and so in which memory each value is needed."""

    def __init__(
        self, graph: Graph, ports: Ports, split: dict[Node, Ports], host: set[Node], wire: Any
    ) -> None:
        self.split, self.host, self.wire = split, host, wire
        self.readers = readers(graph)
        self.returned = set(graph.outputs)
        self.stored = _where(graph.inputs, ports.inputs, True)
        """Values that begin in host memory."""
        self.homebound = _where(graph.outputs, ports.outputs, True)
        """Values that must end in host memory."""
        self.on_device = _where(graph.outputs, ports.outputs, False)
        """Values that the device needs."""
        for node in graph.nodes:
            if node in split:
                self.stored |= _where(node.outputs, split[node].outputs, True)
                self.homebound |= _where(node.inputs, split[node].inputs, True)
                self.on_device |= _where(node.inputs, split[node].inputs, False)
            elif node not in host:
                self.on_device.update(node.inputs)
        self.made_on_host = {value for node in host for value in node.outputs}

    def in_host_memory(self, value: Value) -> bool:
        return value in self.stored or value in self.made_on_host

    def uses_link(self, nodes: Sequence[Node]) -> bool:
        return any(
            node in self.host
            or any(map(self.in_host_memory, node.inputs))
            or not self.homebound.isdisjoint(node.outputs)
            for node in nodes
        )

    def results(self, nodes: Sequence[Node]) -> list[Value]:
        """What `nodes` make for the rest of the graph."""
        members = set(nodes)
        return [
            value
            for node in nodes
            for value in node.outputs
            if value in self.returned or not members.issuperset(self.readers.get(value, ()))
        ]

    def steps(self, nodes: Sequence[Node], control: Callable[[Node], Step]) -> list[Step]:
        """`nodes` as alternating stages of device and host work."""
        stages: dict[int, list[Node]] = {}
        for node, stage in alternate(
            nodes, self.host.__contains__, set(self.results(nodes))
        ).items():
            stages.setdefault(stage, []).append(node)
        steps: list[Step] = []
        for stage, members in sorted(stages.items()):
            if stage % 2:
                steps.append(self._region(members))
                continue
            for node in members:
                steps.append(control(node) if node in self.split else node)
                homebound = (value for value in node.outputs if value in self.homebound)
                steps += [Store(value) for value in homebound if value not in self.stored]
        return steps

    def _region(self, nodes: list[Node]) -> Region:
        members = set(nodes)
        inputs, results = free_values(nodes), self.results(nodes)
        if not any(value.shape for value in inputs):
            # Such a call needs an operand to wait on, and one that XLA cannot see is constant.
            inputs += dict.fromkeys(v for node in nodes for v in node.inputs if v.literal)

        def stays(value: Value) -> bool:
            later = (node for node in self.readers.get(value, ()) if node not in members)
            return value in self.homebound or not self.host.isdisjoint(later)

        to_host = [value for value in results if value.shape and stays(value)]
        to_device = [value for value in results if value in self.on_device or not value.shape]
        crossing = [value for value in inputs if not self.in_host_memory(value)] + to_device
        narrowed = dict.fromkeys(filter(self._can_narrow, crossing), self.wire)

        def is_spent(_: Value, old: Value) -> bool:
            unread = members.issuperset(self.readers[old]) and old not in self.returned
            return old in self.stored and unread

        state = [value for value in to_host if value in self.homebound]
        buffers = pieces.ancestors_to_overwrite(nodes, state, is_spent)
        anchors = _anchors(nodes, [v for v in inputs if self.in_host_memory(v)], inputs + results)
        guarded = self._guarded(nodes, inputs, results)
        return Region(nodes, inputs, to_host, to_device, buffers, narrowed, anchors, guarded)

    def _guarded(self, nodes: list[Node], inputs: list[Value], results: list[Value]) -> set[Value]:
        # A reader of the unguarded value would compute it again, from a copy of the old state.
        origins = set(results)
        for node in reversed(nodes):
            if rules.is_retyping(node) and node.outputs[0] in origins:
                (source,) = node.inputs
                if not (source.literal or source in inputs):
                    origins.remove(node.outputs[0])
                    origins.add(source)
        return origins - rules.irreducible(nodes, self.stored)

    def _can_narrow(self, value: Value) -> bool:
        return (
            self.wire is not None
            and bool(value.shape)
            and not value.exact
            and jnp.issubdtype(value.aval.dtype, jnp.floating)
            and value.itemsize > self.wire.itemsize
        )


def _anchors(nodes: list[Node], stored: list[Value], values: list[Value]) -> dict[Value, Value]:
    """Follows the data, because two leaves of one shape may be sharded differently."""
    leaves = DisjointSet(values)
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


def _where(values: Sequence[Value], on_host: Sequence[bool], side: bool) -> set[Value]:
    return {value for value, flag in zip(values, on_host, strict=True) if flag == side}
