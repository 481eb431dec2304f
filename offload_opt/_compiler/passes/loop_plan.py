"""Plans one loop over pieces of several large leaves, whose transfers overlap each other.

This is the second loop over the layers, for work that had to wait for all of them.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from jax import lax

from offload_opt._compat import DEVICE, Array, Shape, Type
from offload_opt._compiler.analysis import pieces, rules
from offload_opt._compiler.ir.graph import Node, Value, free_values
from offload_opt._compiler.ir.schedule import Loop, Schedule
from offload_opt._compiler.ir.update import Ports, Slices, Update, Window
from offload_opt._compiler.passes.placement import Placement
from offload_opt._compiler.tracing import replay, trace


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """Elementwise work on one leaf."""

    nodes: list[Node]
    buffers: dict[Value, Value | None]
    """Each result, and the input whose memory it overwrites."""
    axis: int
    ways: int
    """How many shards there are, or may be, along that axis."""

    @property
    def shape(self) -> Shape:
        return self.nodes[0].outputs[0].shape

    def counts(self, most: int) -> list[int]:
        """The numbers of pieces that it can be cut into."""
        rows, rest = divmod(self.shape[self.axis], self.ways)
        return [] if rest else [n for n in range(2, min(rows, most) + 1) if rows % n == 0]

    def view(self, value: Value, count: int) -> Shape:
        """Every piece takes the same part of every shard, so slicing needs no collective."""
        shape, axis = value.shape, self.axis
        return (
            *shape[:axis],
            self.ways,
            count,
            shape[axis] // (self.ways * count),
            *shape[axis + 1 :],
        )


def find(placed: Placement, nodes: list[Node], wanted: int) -> Run | None:
    """Cuts the leading axis if it can, since only a contiguous piece is copied by DMA."""
    buffers = pieces.buffers_for(placed, nodes)
    arrays = [value for value in (*free_values(nodes), *placed.results(nodes)) if value.shape]
    if buffers is None or len({tuple(value.aval.sharding.spec) for value in arrays}) > 1:
        return None
    shape, aval, shards = arrays[0].shape, arrays[0].aval, placed.shards
    known = [shards[value].shape for value in arrays if value in shards]
    runs = []
    for axis, length in enumerate(shape[:-1] if any(map(rules.is_rowwise, nodes)) else shape):
        ways = (
            math.lcm(*(length // x[axis] for x in known)) if known else pieces.visible_devices(aval)
        )
        runs.append(Run(nodes, buffers, axis, ways))
    most = [max(run.counts(4 * wanted), default=0) for run in runs]
    enough = (run for run, count in zip(runs, most, strict=True) if count and 4 * count >= wanted)
    return next(enough, runs[most.index(max(most))] if any(most) else None)


def count_for(run: Run, wanted: int) -> int:
    counts = run.counts(4 * wanted)
    return next((n for n in counts if n >= wanted), counts[-1])


def plan(
    placed: Placement, runs: Sequence[Run], count: int, inner: Callable[[Update], Schedule]
) -> Loop:
    nodes = [node for run in runs for node in run.nodes]
    buffers = {new: old for run in runs for new, old in run.buffers.items()}
    run_of = {
        value: run for run in runs for node in run.nodes for value in node.values if value.shape
    }
    inputs = free_values(nodes)
    wholes = [*inputs, *(new for new, old in buffers.items() if old is None)]

    def whole_type(value: Value) -> Type:
        run = run_of[value]
        spec = list(value.aval.sharding.spec)
        spec[run.axis + 1 : run.axis + 1] = [None, None]
        sharding = value.aval.sharding.update(spec=type(value.aval.sharding.spec)(*spec))
        return value.aval.update(
            shape=run.view(value, count), sharding=sharding, memory_space=DEVICE
        )

    def piece_type(value: Value) -> Type:
        if not value.shape:
            return value.aval
        whole, axis = whole_type(value), run_of[value].axis + 1
        return whole.update(shape=(*whole.shape[:axis], 1, *whole.shape[axis + 1 :]))

    def body(_: Array, *xs: Array) -> list[Array]:
        known = dict(zip(inputs, xs, strict=False))
        for node in nodes:
            replay.run(
                [node], known, host=False, view=lambda _, node=node: piece_type(node.outputs[0])
            )
        return [known[value] for value in buffers]

    graph = trace.trace(body, [lax.full((), 0, "int32"), *map(piece_type, wholes)])
    piece = dict(zip(wholes, graph.inputs[1:], strict=True))
    windows = {
        piece[v]: Window(Value(whole_type(v)), run_of[v].axis + 1) for v in wholes if v.shape
    }
    # A buffer is on the side of the result that overwrites it, wherever it was made.
    sides = {old: new in placed.ends_on_host for new, old in buffers.items()}
    on_host = [v in inputs and sides.get(v, placed.in_host_memory(v)) for v in wholes]
    ports = Ports(on_host[: len(inputs)], [value in placed.ends_on_host for value in buffers])
    update = Update(
        graph,
        Ports([False, *on_host], ports.outputs),
        placed.update.strategy,
        weights=frozenset(piece[value] for value in inputs if value in placed.weights),
        host_typed=frozenset(
            piece[value] for value, flag in zip(wholes, on_host, strict=True) if flag
        ),
        slices=Slices(
            graph.inputs[0],
            windows,
            {at: piece[old or new] for at, (new, old) in enumerate(buffers.items())},
        ),
        overlapped=True,
    )
    leaf_of = {v: (run_of[v], v.shape) for v in (*inputs, *buffers) if v.shape}
    stored = {leaf_of[v]: v for v in itertools.compress(wholes, on_host) if v.shape}
    ends = zip([*inputs, *buffers], [*ports.inputs, *ports.outputs], strict=True)
    models = {v: stored[leaf_of[v]] for v, flag in ends if not flag and leaf_of.get(v) in stored}
    return Loop(
        inputs,
        ports,
        buffers,
        {v: run_of[v].view(v, count) for v in (*inputs, *buffers) if v.shape},
        models,
        count,
        inner(update),
    )
