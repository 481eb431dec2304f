"""A placement: where each node of an update runs, and so in which memory each value is needed."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from offload_opt._compiler.analysis import buffers, control_ports, sharding, weights
from offload_opt._compiler.analysis.lanes import Task
from offload_opt._compiler.ir import Facts, Node, Ports, Update, Value
from offload_opt._compiler.ir.graph import Names, made_by, read_by
from offload_opt._compiler.tracing import link


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    update: Update
    host: set[Node]
    """The nodes that run on the host."""
    device_control: dict[Node, Ports]
    """Control flow that stays on the device, with some of its values in host memory."""
    tasks: Sequence[Task] = ()
    """All the nodes, by leaf, in the order that they should run."""
    large: int = 0
    """An array of this many elements counts as part of a leaf."""

    @functools.cached_property
    def returned(self) -> set[Value]:
        return set(self.update.graph.outputs)

    @functools.cached_property
    def facts(self) -> Facts:
        """Those of the inputs, and what follows from them for the other values."""
        given = self.update.facts
        shards = sharding.known_shards(self.device_control, given.shards)
        return given | Facts(shards, weights=weights.reached(self.update.graph, given.weights, {}))

    @functools.cached_property
    def made_on_host(self) -> set[Value]:
        return set(made_by(self.host))

    @functools.cached_property
    def starts_on_host(self) -> set[Value]:
        return control_ports.host_results(self.device_control).union(self.update.state)

    @functools.cached_property
    def ends_on_host(self) -> set[Value]:
        return {value for value, on_host in self._handed_on() if on_host}

    @functools.cached_property
    def on_device(self) -> set[Value]:
        """The values that the device needs."""
        others = self.host.union(self.device_control)
        read = read_by(node for node in self.update.graph.nodes if node not in others)
        return {*read, *(value for value, on_host in self._handed_on() if not on_host)}

    def _handed_on(self) -> Iterator[tuple[Value, bool]]:
        yield from zip(self.update.graph.outputs, self.update.ports.outputs, strict=True)
        for node, ports in self.device_control.items():
            yield from zip(node.inputs, ports.inputs, strict=True)

    def in_host_memory(self, value: Value) -> bool:
        return value in self.starts_on_host or value in self.made_on_host

    def uses_link(self, nodes: Sequence[Node]) -> bool:
        return any(
            node in self.host
            or link.is_parking(node)
            or any(map(self.in_host_memory, node.inputs))
            or not self.ends_on_host.isdisjoint(node.outputs)
            for node in nodes
        )

    def results(self, nodes: Sequence[Node]) -> list[Value]:
        """What `nodes` make for the rest of the graph."""
        members, readers = set(nodes), self.update.graph.readers
        return [
            v for v in made_by(nodes) if v in self.returned or not members.issuperset(readers[v])
        ]

    def buffers_for_a_loop(self, nodes: Sequence[Node]) -> dict[Value, Value | None] | None:
        """The input that each result of `nodes` overwrites. None if one on the host has none."""

        def suits(result: Value, buffer: Value) -> bool:
            is_free = buffer not in self.facts.kept and buffer not in self.returned
            return is_free and (result in self.ends_on_host) == (buffer in self.starts_on_host)

        arrays = [value for value in self.results(nodes) if value.shape]
        found = buffers.to_overwrite(nodes, arrays, suits)
        is_complete = all(old or new not in self.ends_on_host for new, old in found.items())
        return found if is_complete else None

    def __str__(self) -> str:
        names = Names(self.starts_on_host | self.ends_on_host)
        return self.update.graph.show(names, lambda n: "host    " if n in self.host else "device  ")
