"""Plans and orders a TPU's loop over the pieces of one large leaf. `tpu_piece_loop` stages it.

Its host calls write their own slices, which a TPU can do with no help from our XLA pass. It stays
apart from `tracing.loops` until the TPU compiler can check a change.
"""

import itertools
from collections.abc import Sequence

from offload_opt._backends import tiles
from offload_opt._backends.record import Backend
from offload_opt._compat import Shape
from offload_opt._compiler.analysis import rules, sharding
from offload_opt._compiler.ir import program as ops
from offload_opt._compiler.ir.graph import Node, Value, free_values
from offload_opt._compiler.ir.program import Slot
from offload_opt._compiler.ir.schedule import Pieces, Region, Work
from offload_opt._compiler.ir.update import Ports
from offload_opt._compiler.passes import order_calls
from offload_opt._compiler.passes.ledger import Ledger
from offload_opt._compiler.passes.placement import Placement
from offload_opt._hlo import proto


def plan(
    placed: Placement, run: list[Node], work: list[Work], wanted: int, backend: Backend
) -> Pieces | None:
    """About `wanted` pieces of the elementwise `run`, which is `work` when it is left whole."""
    if any(map(rules.is_rowwise, run)):
        return None
    inputs, results = free_values(run), placed.results(run)
    view = _view([value for value in inputs + results if value.shape], wanted, backend.tiled)
    buffers = placed.buffers_for_a_loop(run)
    if view is None or buffers is None:
        return None
    starts, ends = placed.starts_on_host, placed.ends_on_host
    ports = Ports([value in starts for value in inputs], [value in ends for value in results])
    calls = [x for x in work if isinstance(x, Region)]
    # Slices can stay on the host only if one region holds everything that touches the state.
    is_contained = (
        backend.writes_slices_in_host_code
        and len(calls) == 1
        and set(calls[0].to_host) == ends.intersection(results)
        and placed.on_device.isdisjoint(starts.intersection(inputs))
        and placed.made_on_host.isdisjoint(inputs)
    )
    return Pieces(inputs, ports, buffers, *view, run, work if is_contained else None)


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
        units = length // (shards * tile)
        choices = [n for n in range(2, min(units, 4 * wanted) + 1) if units % n == 0]
        count = next((n for n in choices if n >= wanted), max(choices, default=0))
        if count and (best is None or best[0][best[1]] < min(count, wanted)):
            parts = (shards, count, length // (shards * count))
            best = (*shape[:axis], *parts, *shape[axis + 1 :]), axis + 1
    return best and (order, *best)


def add(ledger: Ledger, pieces: Pieces) -> None:
    backend, operands = ledger.backend, ledger.loop_operands(pieces.inputs, pieces.ports.inputs)
    results = list(map(Slot, pieces.buffers, pieces.ports.outputs))
    state = list(itertools.compress(pieces.inputs, pieces.ports.inputs))
    unknown_shards = dict.fromkeys([*pieces.inputs, *pieces.buffers])
    is_tiled = (
        backend.tiled
        and pieces.hosted is not None
        and pieces.axis < len(pieces.view) - 2
        and bool(order_calls.tiled_shapes(pieces.nodes, state, unknown_shards))
    )
    row_major: set[Value] = set()
    for call in (x for x in pieces.hosted or () if isinstance(x, Region)):
        arrays = (value for value in call.inputs if value.shape)
        row_major.update(v for v in arrays if order_calls.takes_layout_hint(backend, call, v))
    marks = backend.marks(proto.MARK)
    ledger.ops.append(
        ops.PieceLoop(operands, results, pieces, is_tiled, frozenset(row_major), marks)
    )
    ledger.define(results)
