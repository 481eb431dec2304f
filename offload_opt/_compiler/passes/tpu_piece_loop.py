"""Stages a `PieceLoop`, which updates one large leaf a slice at a time, in place."""

from collections.abc import Sequence

import jax
from jax import lax

from offload_opt._backends import hints, tiles
from offload_opt._compat import DEVICE, HOST, Array
from offload_opt._compiler.analysis import slicing
from offload_opt._compiler.ir.graph import Node, Value
from offload_opt._compiler.ir.program import PieceLoop
from offload_opt._compiler.ir.schedule import Pieces, Region
from offload_opt._compiler.passes import host_call
from offload_opt._compiler.tracing import replay

Arrays = dict[Value, Array]


def run(loop: PieceLoop, operands: Sequence[Array]) -> list[Array]:
    """The loop's results, from operands that are in the memory that its ports name."""
    pieces = loop.pieces
    turn = _streamed_turn if pieces.hosted is None else _hosted_turn
    view, unview = (tiles.view, tiles.unview) if loop.tiled else (lambda x: x,) * 2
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


def _read(pieces: Pieces, x: Array, index: Array) -> Array:
    return lax.dynamic_slice_in_dim(x, index, 1, pieces.axis, allow_negative_indices=False)


def _write(pieces: Pieces, whole: Array, x: Array, index: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(
        whole, x, index, pieces.axis, allow_negative_indices=False
    )


def _slices(pieces: Pieces, index: Array, inputs: Arrays) -> Arrays:
    return {v: _read(pieces, x, index) if v.shape else x for v, x in inputs.items()}


def _piece_view(slices: Arrays) -> replay.View:
    piece = next(jax.typeof(x) for value, x in slices.items() if value.shape)
    return lambda _: piece


def _streamed_turn(loop: PieceLoop, index: Array, inputs: Arrays, wholes: Arrays) -> Arrays:
    pieces = loop.pieces
    known = {v: hints.move(x, DEVICE) for v, x in _slices(pieces, index, inputs).items()}
    replay.run(pieces.nodes, known, host=False, view=_piece_view(known))
    return {
        v: _write(pieces, whole, hints.move(known[v], jax.typeof(whole).memory_space), index)
        for v, whole in wholes.items()
    }


def _outbound(loop: PieceLoop, region: Region, value: Value, x: Array) -> Array:
    x = x.astype(region.narrowed[value]) if value in region.narrowed else x
    return hints.row_major(x) if value in loop.row_major else x


def _hosted_turn(loop: PieceLoop, index: Array, inputs: Arrays, wholes: Arrays) -> Arrays:
    pieces = loop.pieces
    stored = {v for v, x in inputs.items() if jax.typeof(x).memory_space == HOST}
    known = _slices(pieces, index, inputs)
    view = _piece_view(known)
    written: Arrays = {}
    for part in pieces.hosted or ():
        if isinstance(part, Node):
            replay.run([part], known, host=False, view=view)
            continue
        assert isinstance(part, Region)

        def body(index: Array, *args: Array, region: Region = part) -> host_call.Results:
            given = dict(zip(region.inputs, args, strict=True))
            sliced = [_read(pieces, x, index) if v in stored else x for v, x in given.items()]
            to_host, to_device = host_call.compute(region, sliced, view)
            targets = [given[pieces.buffers[v] or v] for v in region.to_host]
            return [
                _write(pieces, *pair, index) for pair in zip(targets, to_host, strict=True)
            ], to_device

        operands = [
            inputs[v] if v in stored else _outbound(loop, part, v, known[v]) for v in part.inputs
        ]
        to_host, to_device = host_call.call(part, body, [index, *operands], loop.marks)
        written.update(zip(part.to_host, to_host, strict=True))
        for value, x in zip(part.to_device, to_device, strict=True):
            known[value] = host_call.restore_type(x, value)
    return written | {
        v: _write(pieces, whole, known[v], index) for v, whole in wholes.items() if v not in written
    }
