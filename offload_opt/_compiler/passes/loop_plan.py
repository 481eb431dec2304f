"""Plans one loop over pieces of several large leaves, whose transfers overlap each other.

This is the second loop over the layers, for work that had to wait for all of them.

    host(mul add) on f32[32,4096,4096]    ->    32 turns of host(mul add) on f32[1,1,1,4096,4096]
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from offload_opt._compat import DEVICE, Array, Shape, Type
from offload_opt._compiler.analysis import rules, sharding
from offload_opt._compiler.ir import Node, Ports, Slab, Update, Value
from offload_opt._compiler.ir.graph import free_values, made_by
from offload_opt._compiler.ir.schedule import Loop, Schedule
from offload_opt._compiler.passes.placement import Placement
from offload_opt._compiler.tracing import extract, replay


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """Elementwise work on one leaf, and any reductions of it to a scalar."""

    nodes: list[Node]
    buffers: dict[Value, Value | None]
    """Each result, and the input whose memory it overwrites."""
    axis: int
    ways: int
    """How many shards there are, or may be, along that axis."""
    merged: int = 1
    """How many axes, from that one on, are cut as if they were one."""

    @property
    def _axes(self) -> slice:
        return slice(self.axis, self.axis + self.merged)

    @property
    def rows(self) -> int:
        """How long each shard is along those axes. 0 if the shards could be uneven."""
        rows, rest = divmod(math.prod(self.nodes[0].outputs[0].shape[self._axes]), self.ways)
        return 0 if rest else rows

    def slab(self, value: Value, count: int) -> Slab:
        """Every piece takes the same part of every shard, so slicing needs no collective."""
        shape, axis, spec = list(value.shape), self.axis, list(value.aval.sharding.spec)
        shape[self._axes] = self.ways, count, math.prod(shape[self._axes]) // (self.ways * count)
        spec[self._axes] = spec[axis], None, None
        divided = value.aval.sharding.update(spec=type(value.aval.sharding.spec)(*spec))
        whole = value.aval.update(shape=tuple(shape), sharding=divided, memory_space=DEVICE)
        return Slab(Value(whole), axis + 1, count)


def _counts(rows: int, wanted: int) -> list[int]:
    """The numbers of equal pieces that `rows` can be cut into, without far too many."""
    return [count for count in range(2, min(rows, 4 * wanted) + 1) if rows % count == 0]


def count_for(rows: int, wanted: int) -> int:
    """The fewest pieces from `wanted` up, or else the most that there can be. 0 if none."""
    counts = _counts(rows, wanted)
    return next((count for count in counts if count >= wanted), max(counts, default=0))


def find(placed: Placement, nodes: list[Node], wanted: int) -> Run | None:
    """Cuts the leading axes if it can, since only a contiguous piece is copied by DMA."""
    buffers = placed.buffers_for_a_loop(nodes)
    arrays = [value for value in (*free_values(nodes), *placed.results(nodes)) if value.shape]
    if buffers is None or len({tuple(value.aval.sharding.spec) for value in arrays}) > 1:
        return None
    shape, known = arrays[0].shape, placed.facts.shards
    shards: list[Shape] = [known[value].shape for value in arrays if value in known]
    ways = [sharding.visible_devices(arrays[0].aval)] * len(shape)  # Unless the shards are known.
    for axis, lengths in enumerate(zip(*shards, strict=True)):
        ways[axis] = math.lcm(*(shape[axis] // length for length in lengths))
    if any(map(rules.is_rowwise, nodes)):
        ways = ways[:-1]  # A row stays whole.
    best, best_count = None, 0
    for axis, merged in _cuts(ways):
        run = Run(nodes, buffers, axis, ways[axis], merged)
        count = max(_counts(run.rows, wanted), default=0)
        if count and 4 * count >= wanted:
            return run
        if count > best_count:
            best, best_count = run, count
    return best


def _cuts(ways: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The first axis and the number of axes of each way to cut, from the best.

    `ways` has the shards along each axis. A piece of several leading axes, such as part of one
    layer, is contiguous too, unless one of the later ones is sharded.
    """
    for merged in range(1, len(ways) + 1):
        if math.prod(ways[1:merged]) == 1:
            yield 0, merged
    yield from ((axis, 1) for axis in range(1, len(ways)))


def plan(
    placed: Placement, runs: Sequence[Run], count: int, inner: Callable[[Update], Schedule]
) -> Loop:
    """`inner` schedules the update that is one turn."""
    nodes, buffers = list[Node](), dict[Value, Value | None]()
    slabs, leaf_of = dict[Value, Slab](), dict[Value, object]()
    for run in runs:
        nodes += run.nodes
        buffers |= run.buffers
        for value in (value for node in run.nodes for value in node.values if value.shape):
            slabs[value], leaf_of[value] = run.slab(value, count), (run, value.shape)
    inputs = free_values(nodes)

    # A buffer is on the side of the result that overwrites it, wherever it was made.
    on_host = {value: placed.in_host_memory(value) for value in inputs}
    for new, old in buffers.items():
        on_host[old or new] = new in placed.ends_on_host
    ports = Ports([on_host[value] for value in inputs], [v in placed.ends_on_host for v in buffers])

    state_of_leaf = {leaf_of[value]: value for value in inputs if value.shape and on_host[value]}
    state_of = {}
    for value, is_state in zip([*inputs, *buffers], [*ports.inputs, *ports.outputs], strict=True):
        if not is_state and leaf_of.get(value) in state_of_leaf:
            state_of[value] = state_of_leaf[leaf_of[value]]

    views = {value: slabs[value].whole.shape for value in (*inputs, *buffers) if value.shape}
    turn = _one_turn(placed, nodes, buffers, slabs, on_host)
    totals = list(filter(rules.is_total, nodes))
    return Loop(inputs, ports, buffers, totals, views, state_of, count, inner(turn))


def _one_turn(
    placed: Placement,
    nodes: Sequence[Node],
    buffers: Mapping[Value, Value | None],
    slabs: Mapping[Value, Slab],
    on_host: Mapping[Value, bool],
) -> Update:
    """It takes the arrays in `on_host`: the inputs, and then each result that has no buffer."""
    totals = made_by(filter(rules.is_total, nodes))

    def piece_type(value: Value) -> Type:
        return slabs[value].type if value.shape else value.aval

    def update_a_piece(_: Array, *pieces: Array) -> list[Array]:
        known = dict(zip(on_host, pieces, strict=True))
        for node in nodes:
            result = node.outputs[0]
            if rules.is_total(node):
                piece = known[node.inputs[0]]
                every_axis = {"axes": tuple(range(piece.ndim))}
                (known[result],) = replay.bind(node, [piece], changes=every_axis)
            else:
                replay.run([node], known, view=lambda _, v=result: piece_type(v))
        return [known[value] for value in (*buffers, *totals)]

    operands = {v: extract.Operand(v, piece_type(v), slabs.get(v), on_host[v]) for v in on_host}
    writes = [operands[old or new] for new, old in buffers.items()]
    strategy = placed.update.strategy
    return extract.of_turn(update_a_piece, list(operands.values()), writes, strategy, placed.facts)
