"""Has a scan fetch its layers of host weights itself, each one turn before it is needed."""

import dataclasses
from collections.abc import Container, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from offload_opt._backends import hints
from offload_opt._compat import DEVICE, Array
from offload_opt._compiler.analysis import slicing
from offload_opt._compiler.analysis.slicing import Cut
from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.ir.update import Shard
from offload_opt._compiler.tracing import control_flow, replay, trace

Arrays = Mapping[Value, Array]


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a scan's stacked operand comes from."""

    stored: Value
    axis: int
    nodes: Sequence[tuple[Node, Cut]]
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
        self.scan, self.count = scan, scan.eqn.params["length"]
        self.shards = shards
        self.carried = control_flow.carry_positions(scan)
        maker = {value: node for node in graph.nodes for value in node.outputs}
        found = {v: _source(v, maker, stored) for v in scan.inputs[self.carried.stop :]}
        self.sources = {v: x for v, x in found.items() if x and _is_local(x, shards)}
        inputs = [*scan.inputs[: self.carried.stop], *(v for v in found if v not in self.sources)]
        self.inputs = [*inputs, *(x.stored for x in self.sources.values())]

    def axes_of(self, value: Value) -> set[int | None]:
        """The axes along which the scan reads `value`. None stands for all of it at once."""
        axes: set[int | None] = {x.axis for x in self.sources.values() if x.stored is value}
        for position, operand in enumerate(self.scan.inputs):
            if operand is value:
                axes.add(0 if position >= self.carried.stop else None)
        return axes

    def layer(self, turn: Array) -> Array:
        return self.count - 1 - turn if self.scan.eqn.params["reverse"] else turn

    def fixed_layer(self, turn: int) -> Array:
        """A constant index would make XLA move the slicing out of a host call."""
        return hints.opaque(jnp.int32(self.layer(turn)))[0]  # pyright: ignore

    def start(self, given: Arrays) -> list[Array]:
        return [jnp.asarray(replay.read(given, self.scan.inputs[at])) for at in self.carried]

    def fetch(self, given: Arrays, index: Array) -> list[Array]:
        def one(source: Source) -> Array:
            x = slicing.read_one(hints.overlapped(given[source.stored], -1), index, source.axis)
            fetched, shard = jax.device_put(x, DEVICE), self.shards.get(source.stored)
            if not (shard and hints.has_hidden_sharding(source.stored.aval)):
                return hints.shard_like(fetched, x)
            # Behind a barrier, or XLA reads these weights again for a reader that wants a part.
            (fetched,) = hints.opaque(hints.shard_like(hints.shard_exactly(fetched, shard.spec), x))
            return hints.shard_exactly(fetched, shard.spec)

        return list(map(one, self.sources.values()))

    def run(
        self, given: Arrays, carry: Sequence[Array], fetched: Sequence[Array], index: Array
    ) -> tuple[list[Array], list[Array]]:
        """The new carry, and a slice of each stacked result."""
        scan, ahead = self.scan, dict(zip(self.sources, fetched, strict=True))

        def sliced(value: Value) -> Array:
            if value not in ahead:
                return slicing.read(replay.read(given, value), index, 0, self.count)
            x = ahead[value]
            for node, cut in self.sources[value].nodes:
                x = slicing.run(node, cut, [x], index, self.count)
            return x

        operands = [
            *(replay.read(given, value) for value in scan.inputs[: self.carried.start]),
            *carry,
            *(lax.squeeze(sliced(value), [0]) for value in scan.inputs[self.carried.stop :]),
        ]
        with replay.context(scan):
            results = list(map(jnp.asarray, replay.run_graph(scan.bodies[0], operands, host=False)))
        return results[: len(carry)], [x[None] for x in results[len(carry) :]]


def _source(value: Value, maker: Mapping[Value, Node], stored: Container[Value]) -> Source | None:
    axis, nodes = 0, []
    while node := maker.get(value):
        if found := fetched_from(node, value, stored):
            return Source(found, axis, nodes[::-1])
        cut = slicing.from_result(node, axis) if len(node.inputs) == 1 else None
        if cut is None or cut.inputs[0] is None:
            break
        nodes.append((node, cut))
        value, axis = node.inputs[0], cut.inputs[0]
    return None


def _is_local(source: Source, shards: Mapping[Value, Shard]) -> bool:
    """Whether every device has its part of every layer."""
    stored, axis = source.stored, source.axis
    is_whole = stored not in shards or shards[stored].shape[axis] == stored.shape[axis]
    return is_whole and not stored.aval.sharding.spec[axis]


def into_scans(graph: Graph, stored: Container[Value], shards: Mapping[Value, Shard]) -> Graph:
    nodes, renamed = list[Node](), dict[Value, Value]()
    for node in graph.nodes:
        is_loop = node.name == "scan" and node.bodies and node.eqn.params["length"] > 1
        reader = Reader(graph, node, stored, shards) if is_loop else None
        if reader and reader.sources:
            inputs = [value for value in dict.fromkeys(reader.inputs) if not value.literal]
            results = trace.splice(
                lambda *xs, x=reader, given=inputs: _loop(x, dict(zip(given, xs, strict=True))),
                [renamed.get(value, value) for value in inputs],
                nodes,
            )
            renamed.update(zip(node.outputs, results, strict=True))
        else:
            nodes.append(node.rewired([renamed.get(value, value) for value in node.inputs]))
    outputs = [renamed.get(value, value) for value in graph.outputs]
    return trace.without_dead_code(Graph(graph.inputs, nodes, outputs))


def _loop(reader: Reader, given: Arrays) -> list[Array]:
    """The last layer, which has none to fetch, comes after the loop."""
    last = reader.count - 1

    def run(index: Array, carry: list, stacks: list, fetched: list) -> tuple[list, list]:
        carry, slices = reader.run(given, carry, fetched, index)
        return carry, [slicing.write(*pair, index, 0) for pair in zip(stacks, slices, strict=True)]

    def take_turn(state: tuple) -> tuple:
        turn = state[0]
        ahead = reader.fetch(given, reader.layer(turn + 1))
        return turn + 1, *run(reader.layer(turn), *state[1:]), ahead

    stacks = [slicing.blank(v.aval) for v in reader.scan.outputs[len(reader.carried) :]]
    first = reader.fetch(given, reader.fixed_layer(0))
    start = control_flow.counter(last), reader.start(given), stacks, first
    state = lax.while_loop(lambda state: state[0] < last, take_turn, start)
    carry, stacks = run(reader.fixed_layer(last), *state[1:])
    return carry + stacks
