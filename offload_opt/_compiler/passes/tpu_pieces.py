"""Plans and stages a TPU's loop over the pieces of one large leaf, which it updates in place.

Its host calls write their own slices, which a TPU can do with no help from our XLA pass. It stays
apart from `tracing.loops` until the TPU compiler can check a change.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
from jax import lax

from offload_opt._backends import hints, tiles
from offload_opt._backends.record import Backend
from offload_opt._compat import DEVICE, Array, Shape
from offload_opt._compiler.analysis import rules, sharding, slicing
from offload_opt._compiler.ir import Node, Ports, Value
from offload_opt._compiler.ir.graph import free_values
from offload_opt._compiler.ir.program import PieceLoop
from offload_opt._compiler.ir.schedule import Pieces, Region
from offload_opt._compiler.passes import host_call, loop_plan, regions
from offload_opt._compiler.passes.placement import Placement
from offload_opt._compiler.tracing import replay

Arrays = dict[Value, Array]


def plan(placed: Placement, run: list[Node], wanted: int, backend: Backend) -> Pieces | None:
    """About `wanted` pieces of the elementwise `run`."""
    if any(map(rules.is_rowwise, run)):
        return None
    inputs, results = free_values(run), placed.results(run)
    found = _view([value for value in inputs + results if value.shape], wanted, backend.tiled)
    buffers = placed.buffers_for_a_loop(run)
    if found is None or buffers is None:
        return None
    starts, ends = placed.starts_on_host, placed.ends_on_host
    ports = Ports([value in starts for value in inputs], [value in ends for value in results])
    work = regions.arrange(placed, run)
    calls = [x for x in work if isinstance(x, Region)]
    # Slices can stay on the host only if one region holds everything that touches the state.
    is_contained = (
        backend.writes_slices_in_host_code
        and len(calls) == 1
        and set(calls[0].to_host) == ends.intersection(results)
        and placed.on_device.isdisjoint(starts.intersection(inputs))
        and placed.made_on_host.isdisjoint(inputs)
    )
    order, view, axis = found
    if not is_contained:
        return Pieces(inputs, ports, buffers, order, view, axis, run)
    state, unknown = [v for v in inputs if v in starts], dict.fromkeys(inputs + results)
    tiled = backend.tiled and axis < len(view) - 2 and bool(tiled_shapes(run, state, unknown))
    widest, (call,) = backend.widest_layout_hint, calls
    row_major = [v for v in call.inputs if v.shape and call.takes_layout_hint(v, widest)]
    return Pieces(inputs, ports, buffers, order, view, axis, run, work, tiled, row_major)


def _view(values: Sequence[Value], wanted: int, tiled: bool) -> tuple[Shape, Shape, int] | None:
    """For arrays of one shape: an order of axes, a new shape, and its axis of `wanted` slices.

    One axis becomes (shards, pieces, rest), so that however the array is sharded, every piece
    takes the same part of every shard and slicing needs no collective. None if no axis divides,
    or if the stored order is unknown: in any other, XLA would copy the whole leaf on every turn.
    """
    order = tiles.stored_order(values[0].aval) if tiled else tuple(range(len(values[0].shape)))
    specs = {tuple(value.aval.sharding.spec) for value in values}
    if order is None or len(specs) > 1:
        return None
    shape = tuple(values[0].shape[axis] for axis in order)
    shards = max(sharding.visible_devices(value.aval) for value in values)
    best = None
    # A cut through a TPU's tiles is a copy, and a cut of its last axis would tile the count.
    for axis, length in enumerate(shape[:-1] if tiled else shape):
        tile = {len(shape) - 2: tiles.TILE[0], len(shape) - 1: tiles.TILE[1]}.get(axis, 1)
        if length % (shards * tile):
            continue
        count = loop_plan.count_for(length // (shards * tile), wanted)
        if count and (best is None or best[0][best[1]] < min(count, wanted)):
            parts = (shards, count, length // (shards * count))
            best = (*shape[:axis], *parts, *shape[axis + 1 :]), axis + 1
    return best and (order, *best)


def tiled_shapes(
    nodes: Sequence[Node], state: Sequence[Value], shards: Mapping[Value, Shape | None]
) -> frozenset[Shape]:
    """The shapes of host arrays among `state` that `nodes` can work on in tiles.

    `shards` holds all their operands and results, each with a shard's shape if that is known.
    """
    if not all(map(rules.is_elementwise, nodes)):
        return frozenset()
    shapes: set[Shape] = {value.shape for value in state if len(value.shape) > 1}
    # Narrower types have other tiles, which differ between chips.
    shapes -= {value.shape for value in state if value.itemsize != 4}
    for value, shard in shards.items():
        if value.shape in shapes and not tiles.has_whole_tiles(value.aval, shard):
            shapes.remove(value.shape)
    return frozenset(shapes)


def run(loop: PieceLoop, operands: Sequence[Array]) -> list[Array]:
    """The loop's results, from operands that are in the memory that its ports name."""
    pieces = loop.pieces
    turn = _streamed_turn if pieces.hosted is None else _hosted_turn
    view, unview = (tiles.view, tiles.unview) if pieces.tiled else (lambda x: x,) * 2
    views = {
        value: view(x.transpose(pieces.order).reshape(pieces.view)) if value.shape else x
        for value, x in zip(pieces.inputs, operands, strict=True)
    }
    first = next(views[value] for value in pieces.inputs if value.shape)
    start = [
        slicing.blank_like(first, result) if buffer is None else views[buffer]
        for result, buffer in pieces.buffers.items()
    ]

    def body(index: Array, carry: list[Array]) -> list[Array]:
        wholes = dict(zip(pieces.buffers, carry, strict=True))
        inputs = views | {b: wholes[r] for r, b in pieces.buffers.items() if b is not None}
        written = turn(loop, index, inputs, wholes)
        return [written[result] for result in pieces.buffers]

    results = lax.fori_loop(0, pieces.view[pieces.axis], body, start)
    stored_shape = [pieces.nodes[0].outputs[0].shape[axis] for axis in pieces.order]
    back = [pieces.order.index(axis) for axis in range(len(pieces.order))]
    return [unview(x).reshape(stored_shape).transpose(back) for x in results]


def _slices(pieces: Pieces, index: Array, inputs: Arrays) -> Arrays:
    return {
        v: slicing.read_from(x, index, 1, pieces.axis) if v.shape else x for v, x in inputs.items()
    }


def _piece_view(slices: Arrays) -> replay.View:
    piece = next(jax.typeof(x) for value, x in slices.items() if value.shape)
    return lambda _: piece


def _streamed_turn(loop: PieceLoop, index: Array, inputs: Arrays, wholes: Arrays) -> Arrays:
    pieces = loop.pieces
    known = {v: hints.move(x, DEVICE) for v, x in _slices(pieces, index, inputs).items()}
    replay.run(pieces.nodes, known, view=_piece_view(known))
    written = {}
    for value, whole in wholes.items():
        piece = hints.move(known[value], jax.typeof(whole).memory_space)
        written[value] = slicing.write(whole, piece, index, pieces.axis)
    return written


def _hosted_turn(loop: PieceLoop, index: Array, inputs: Arrays, wholes: Arrays) -> Arrays:
    pieces, written = loop.pieces, dict[Value, Array]()
    known = _slices(pieces, index, inputs)
    view = _piece_view(known)
    stored = {value for value, x in inputs.items() if hints.is_on_host(x)}

    def in_place(region: Region, index: Array, *operands: Array) -> host_call.Results:
        """Host code, which takes the state whole and writes its own slices."""
        given = dict(zip(region.inputs, operands, strict=True))
        state = {value: x for value, x in given.items() if value in stored}
        sliced = given | _slices(pieces, index, state)
        to_host, to_device = host_call.compute(region, list(sliced.values()), view)
        targets = [given[pieces.buffers[value] or value] for value in region.to_host]
        pairs = zip(targets, to_host, strict=True)
        return [slicing.write(whole, x, index, pieces.axis) for whole, x in pairs], to_device

    def operand(region: Region, value: Value) -> Array:
        if value in stored:
            return inputs[value]
        return host_call.outbound(
            known[value], region.narrowed.get(value), value in pieces.row_major
        )

    for part in pieces.hosted or ():
        if isinstance(part, Node):
            replay.run([part], known, view=view)
            continue
        operands = [index, *(operand(part, value) for value in part.inputs)]
        body = functools.partial(in_place, part)
        to_host, to_device = host_call.call(part, body, operands, loop.marks)
        written.update(zip(part.to_host, to_host, strict=True))
        for value, x in zip(part.to_device, to_device, strict=True):
            known[value] = host_call.restore_type(x, value)
    for value, whole in wholes.items():
        if value not in written:
            written[value] = slicing.write(whole, known[value], index, pieces.axis)
    return written
