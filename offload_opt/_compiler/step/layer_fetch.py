"""Has a scan fetch its layers of host weights itself, each one turn before it is needed.

w = device_put w*                 y = for each layer i:
y = scan(layer) x w         ->        fetch w*[i + 1]
                                      x = layer x w[i]
"""

import dataclasses
import functools
from collections.abc import Container, Mapping, Sequence

import jax.numpy as jnp
from jax import lax

from offload_opt._compat import DEVICE, Array
from offload_opt._compiler.analysis import slicing
from offload_opt._compiler.analysis.slicing import Cut
from offload_opt._compiler.ir.graph import Graph, Node, Value, makers
from offload_opt._compiler.ir.update import Shard, Slab
from offload_opt._compiler.tracing import control_flow, link, loops, replay, trace

Arrays = Mapping[Value, Array]


@dataclasses.dataclass(frozen=True)
class _Source:
    """Where a scan's stacked operand comes from."""

    slab: Slab
    """One layer of an array on the host."""
    views: Sequence[tuple[Node, Cut]]
    """The casts and transposes that follow the fetch."""


def fetched_from(node: Node, value: Value, stored: Container[Value]) -> Value | None:
    """The `stored` array of which `node` makes `value` a copy on the device."""
    if node.name != "device_put" or value.host_typed:
        return None
    source = node.inputs[node.outputs.index(value)]
    is_alike = source.aval.update(memory_space=DEVICE) == value.aval
    return source if source in stored and is_alike else None


class Reader:
    """Reads one layer of a scan's operands, and runs its body on that."""

    def __init__(
        self, graph: Graph, scan: Node, stored: Container[Value], shards: Mapping[Value, Shard]
    ) -> None:
        self.scan, self.carried = scan, control_flow.carry_positions(scan)
        self.count, self.reverse = scan.eqn.params["length"], scan.eqn.params["reverse"]
        self._wholes, stacks = scan.inputs[: self.carried.stop], scan.inputs[self.carried.stop :]
        self._sources: dict[Value, _Source] = {}
        maker = makers(graph.nodes)
        for stack in stacks:
            if source := self._source(stack, maker, stored, shards):
                self._sources[stack] = source
        self.fetched_stacks = [source.slab.whole for source in self._sources.values()]
        self.device_stacks = [stack for stack in stacks if stack not in self._sources]
        self.inputs = [*self._wholes, *self.device_stacks, *self.fetched_stacks]

    def _source(
        self,
        value: Value,
        maker: Mapping[Value, Node],
        stored: Container[Value],
        shards: Mapping[Value, Shard],
    ) -> _Source | None:
        """Follows a stack back to the host, if every device has its part of every layer there."""
        axis, views = 0, []
        while node := maker.get(value):
            if whole := fetched_from(node, value, stored):
                shard = shards.get(whole)
                if whole.aval.sharding.spec[axis] or (
                    shard and shard.shape[axis] != whole.shape[axis]
                ):
                    return None
                return _Source(Slab(whole, axis, self.count, shard and shard.spec), views[::-1])
            cut = slicing.from_result(node, axis) if len(node.inputs) == 1 else None
            if cut is None or cut.inputs[0] is None:
                return None
            views.append((node, cut))
            value, axis = node.inputs[0], cut.inputs[0]
        return None

    def axes_of(self, value: Value) -> set[int | None]:
        """The axes along which the scan reads `value`. None stands for all of it at once."""
        slabs = (source.slab for source in self._sources.values())
        axes: set[int | None] = {slab.axis for slab in slabs if slab.whole is value}
        if value in self.device_stacks:
            axes.add(0)
        if value in self._wholes:
            axes.add(None)
        return axes

    def start(self, given: Arrays) -> list[Array]:
        return [jnp.asarray(replay.read(given, self.scan.inputs[at])) for at in self.carried]

    def fetch(self, given: Arrays, index: Array) -> list[Array]:
        """One layer of each of `fetched_stacks`."""
        slabs = (source.slab for source in self._sources.values())
        return [link.fetch_slab(given[slab.whole], index, slab) for slab in slabs]

    def run(
        self, given: Arrays, carry: Sequence[Array], fetched: Sequence[Array], index: Array
    ) -> tuple[list[Array], list[Array]]:
        """The new carry, and a slab of each stacked result."""
        scan, ahead = self.scan, dict(zip(self._sources, fetched, strict=True))

        def layer_of(stack: Value) -> Array:
            if stack not in ahead:
                return slicing.read(replay.read(given, stack), index, 0, self.count)
            x = ahead[stack]
            for node, cut in self._sources[stack].views:
                x = slicing.run(node, cut, [x], index, self.count)
            return x

        constants = [replay.read(given, value) for value in scan.inputs[: self.carried.start]]
        layers = [lax.squeeze(layer_of(stack), [0]) for stack in scan.inputs[self.carried.stop :]]
        with replay.context(scan):
            results = replay.run_graph(scan.bodies[0], [*constants, *carry, *layers], host=False)
        results = list(map(jnp.asarray, results))
        return results[: len(carry)], [x[None] for x in results[len(carry) :]]


def into_scans(graph: Graph, stored: Container[Value], shards: Mapping[Value, Shard]) -> Graph:
    nodes, renamed = list[Node](), dict[Value, Value]()
    for node in graph.nodes:
        reader = Reader(graph, node, stored, shards) if control_flow.is_long_scan(node) else None
        if reader and reader.fetched_stacks:
            inputs = [value for value in dict.fromkeys(reader.inputs) if not value.literal]
            operands = [renamed.get(value, value) for value in inputs]
            results = trace.splice(functools.partial(_loop, reader, inputs), operands, nodes)
            renamed.update(zip(node.outputs, results, strict=True))
        else:
            nodes.append(node.renamed(renamed))
    outputs = [renamed.get(value, value) for value in graph.outputs]
    return trace.without_dead_code(Graph(graph.inputs, nodes, outputs))


def _loop(reader: Reader, inputs: Sequence[Value], *arrays: Array) -> list[Array]:
    given = dict(zip(inputs, arrays, strict=True))

    def fetch(carry: tuple, index: Array) -> tuple[tuple, list[Array]]:
        return carry, reader.fetch(given, index)

    def compute(carry: tuple, fetched: list[Array], index: Array) -> tuple[tuple, None]:
        users, slabs = reader.run(given, carry[0], fetched, index)
        stacks = [slicing.write(*pair, index, 0) for pair in zip(carry[1], slabs, strict=True)]
        return (users, stacks), None

    blanks = [slicing.blank(value.aval) for value in control_flow.stacked_results(reader.scan)]
    start = reader.start(given), blanks
    users, stacks = loops.pipelined(
        reader.count, start, compute, fetch=fetch, reverse=reader.reverse
    )
    return users + stacks
