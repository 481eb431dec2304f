"""Has a scan read its layers from the weights as they are stored, and not from a whole copy.

Casts, transposes and reshapes of a stack move into the loop. Host weights are fetched there too,
each layer one turn before it is needed.

    w = device_put w*                 y = for each layer i:
    t = transpose w             ->        fetch w*[i + 1]
    y = scan(layer) x t                   x = layer x (transpose w[i])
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
    """One layer of the stored array."""
    views: Sequence[tuple[Node, Cut]]
    """What turns that into a layer of the operand."""
    is_fetched: bool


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
        self._maker, self._arguments = makers(graph.nodes), set(graph.inputs)
        self._sources = {stack: self._source(stack, stored, shards) for stack in stacks}
        self._fetched = {stack: x.slab for stack, x in self._sources.items() if x.is_fetched}
        self.fetched_stacks = [slab.whole for slab in self._fetched.values()]
        self.device_stacks = [x.slab.whole for x in self._sources.values() if not x.is_fetched]
        self.inputs = [*self._wholes, *self.device_stacks, *self.fetched_stacks]

    @property
    def saves_a_copy(self) -> bool:
        return any(source.slab.whole is not stack for stack, source in self._sources.items())

    def _source(
        self, stack: Value, stored: Container[Value], shards: Mapping[Value, Shard]
    ) -> _Source:
        """Follows a stack back to an argument of which each device has a part of every layer."""
        as_it_is = _Source(Slab(stack, 0, self.count), (), False)
        value, axis, views, is_fetched = stack, 0, list[tuple[Node, Cut]](), False
        while (node := self._maker.get(value)) and not is_fetched:
            if on_host := fetched_from(node, value, stored):
                value, is_fetched = on_host, True
                continue
            cut = slicing.from_result(node, axis) if len(node.inputs) == 1 else None
            if cut is None or cut.inputs[0] is None or not cut.divides(node, self.count):
                return as_it_is
            views.append((node, cut))
            value, axis = node.inputs[0], cut.inputs[0]
        shard = shards.get(value)
        is_divided = value.aval.sharding.spec[axis] or (
            shard and shard.shape[axis] != value.shape[axis]
        )
        if is_divided or value not in self._arguments or value.host_typed != is_fetched:
            return as_it_is
        return _Source(Slab(value, axis, self.count, shard and shard.spec), views[::-1], is_fetched)

    def axes_of(self, value: Value) -> set[int | None]:
        """The axes along which the scan reads `value`. None stands for all of it at once."""
        slabs = (source.slab for source in self._sources.values())
        axes: set[int | None] = {slab.axis for slab in slabs if slab.whole is value}
        return axes | {None} if value in self._wholes else axes

    def start(self, given: Arrays) -> list[Array]:
        return [jnp.asarray(replay.read(given, self.scan.inputs[at])) for at in self.carried]

    def fetch(self, given: Arrays, index: Array) -> list[Array]:
        """One layer of each of `fetched_stacks`."""
        return [link.fetch_slab(given[x.whole], index, x) for x in self._fetched.values()]

    def run(
        self, given: Arrays, carry: Sequence[Array], fetched: Sequence[Array], index: Array
    ) -> tuple[list[Array], list[Array]]:
        """The new carry, and a slab of each stacked result."""
        scan, ahead = self.scan, dict(zip(self._fetched, fetched, strict=True))

        def layer_of(stack: Value) -> Array:
            source, x = self._sources[stack], ahead.get(stack)
            if x is None:
                whole = replay.read(given, source.slab.whole)
                x = slicing.read(whole, index, source.slab.axis, self.count)
            for node, cut in source.views:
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
        if reader and reader.saves_a_copy:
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
        reader.count,
        start,
        compute,
        fetch=fetch if reader.fetched_stacks else None,
        reverse=reader.reverse,
    )
    return users + stacks
