"""Stages a `Pieces` step: a loop that updates one large leaf a slice at a time, in place."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from offload_opt._compat import DEVICE, HOST
from offload_opt._compiler import hints, host_call, replay, tiles
from offload_opt._compiler.graph import Node, Value
from offload_opt._compiler.program import Pieces, Region

Arrays = dict[Value, Any]


def run(step: Pieces, operands: Sequence[Any]) -> list[Any]:
    """The results of `step`, from operands that are in the memory that its ports name."""

    def looped(turn: Callable[[Pieces, Any, Arrays, Arrays], Arrays]) -> Callable[[], list[Any]]:
        return lambda: _loop(step, operands, turn)

    if step.steps is None:
        return looped(_streamed_turn)()
    return lax.platform_dependent(tpu=looped(_hosted_turn), default=looped(_streamed_turn))


def _loop(step: Pieces, operands: Sequence[Any], turn: Callable[..., Arrays]) -> list[Any]:
    tiled = turn is _hosted_turn and _slices_hold_tiles(step)
    split, join = (tiles.split, tiles.join) if tiled else (lambda x: x,) * 2
    views = {
        value: split(x.transpose(step.order).reshape(step.view)) if value.shape else x
        for value, x in zip(step.inputs, operands, strict=True)
    }
    model = next(views[value] for value in step.inputs if value.shape)
    start = [
        _blank(model, result) if buffer is None else views[buffer]
        for result, buffer in step.buffers.items()
    ]

    def body(index: Any, carry: list[Any]) -> list[Any]:
        wholes = dict(zip(step.buffers, carry, strict=True))
        inputs = views | {b: wholes[r] for r, b in step.buffers.items() if b is not None}
        written = turn(step, index, inputs, wholes)
        return [written[result] for result in step.buffers]

    results = lax.fori_loop(0, step.view[step.axis], body, start)
    stored_shape = [step.nodes[0].outputs[0].shape[axis] for axis in step.order]
    back = [step.order.index(axis) for axis in range(len(step.order))]
    return [join(x).reshape(stored_shape).transpose(back) for x in results]


def _slices_hold_tiles(step: Pieces) -> bool:
    stored = list(itertools.compress(step.inputs, step.ports.inputs))
    ports = dict.fromkeys([*step.inputs, *step.buffers])
    return step.axis < len(step.view) - 2 and bool(tiles.suitable_shapes(step.nodes, stored, ports))


def _blank(model: Any, result: Value) -> Any:
    return jnp.zeros_like(hints.retag(model, DEVICE), result.aval.dtype)


def _read(step: Pieces, x: Any, index: Any) -> Any:
    return lax.dynamic_slice_in_dim(x, index, 1, step.axis, allow_negative_indices=False)


def _write(step: Pieces, whole: Any, x: Any, index: Any) -> Any:
    return lax.dynamic_update_slice_in_dim(whole, x, index, step.axis, allow_negative_indices=False)


def _slices(step: Pieces, index: Any, inputs: Arrays) -> Arrays:
    return {v: _read(step, x, index) if v.shape else x for v, x in inputs.items()}


def _piece_view(slices: Arrays) -> replay.View:
    piece = next(jax.typeof(x) for value, x in slices.items() if value.shape)
    return lambda _: piece


def _streamed_turn(step: Pieces, index: Any, inputs: Arrays, wholes: Arrays) -> Arrays:
    known = {v: host_call.move(x, DEVICE) for v, x in _slices(step, index, inputs).items()}
    replay.run(step.nodes, known, host=False, view=_piece_view(known))
    return {
        v: _write(step, whole, host_call.move(known[v], jax.typeof(whole).memory_space), index)
        for v, whole in wholes.items()
    }


def _hosted_turn(step: Pieces, index: Any, inputs: Arrays, wholes: Arrays) -> Arrays:
    stored = {v for v, x in inputs.items() if jax.typeof(x).memory_space == HOST}
    known = _slices(step, index, inputs)
    view = _piece_view(known)
    written: Arrays = {}
    for part in step.steps or ():
        if isinstance(part, Node):
            replay.run([part], known, host=False, view=view)
            continue
        assert isinstance(part, Region)

        def body(index: Any, *args: Any, region: Region = part) -> tuple[list, list]:
            given = dict(zip(region.inputs, args, strict=True))
            sliced = [_read(step, x, index) if v in stored else x for v, x in given.items()]
            to_host, to_device = host_call.compute(region, sliced, view)
            targets = [given[step.buffers[v] or v] for v in region.to_host]
            return [
                _write(step, *pair, index) for pair in zip(targets, to_host, strict=True)
            ], to_device

        operands = [
            inputs[v] if v in stored else host_call.outbound(part, v, known[v]) for v in part.inputs
        ]
        to_host, to_device = host_call.call(part, body, [index, *operands])
        written.update(zip(part.to_host, to_host, strict=True))
        for value, x in zip(part.to_device, to_device, strict=True):
            known[value] = host_call.restore_type(x, value)
    return written | {
        v: _write(step, whole, known[v], index) for v, whole in wholes.items() if v not in written
    }
