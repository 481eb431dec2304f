"""Stages a program into the caller's trace. It decides nothing.

v1.1 = wait[readers] v1 v5     ->     offload_after, twice
v6* v7 = host(add) v1.1 v3*           compute_on
"""

import functools
from collections.abc import Sequence

import jax

from offload_opt._backends import hints
from offload_opt._compat import DEVICE, HOST, Array
from offload_opt._compiler.analysis import slicing
from offload_opt._compiler.ir import Slab
from offload_opt._compiler.ir import program as ops
from offload_opt._compiler.ir.program import Program, Slot
from offload_opt._compiler.ir.verify import verify
from offload_opt._compiler.passes import host_call, tpu_pieces
from offload_opt._compiler.tracing import control_flow, loops, replay


def emit(program: Program, args: Sequence[Array]) -> list[Array]:
    return _run(verify(program), args)


def _run(program: Program, args: Sequence[Array]) -> list[Array]:
    known = dict(zip(program.inputs, args, strict=True))

    def read(slots: Sequence[Slot]) -> list[Array]:
        return [known.get(slot, slot.value.constant) for slot in slots]  # pyright: ignore

    for op in program.ops:
        known.update(zip(op.outputs, _stage(op, read(op.inputs)), strict=True))
    return read(program.outputs)


def _stage(op: ops.Op, xs: list[Array]) -> Sequence[Array]:
    count = len(op.outputs)
    match op:
        case ops.Compute():
            return replay.run_node(op.node, xs)
        case ops.Apply():
            return [op.fn(*xs)]
        case ops.Wait(holds="readers"):
            return hints.after(xs[:count], xs[count:])
        case ops.Wait(holds="maker"):
            return [hints.made_after(xs[0], xs[1:])]
        case ops.Wait(holds="merging"):
            return [hints.apart_from(xs[0], xs[1:])]
        case ops.Outbound():
            return [host_call.outbound(xs[0], op.dtype, op.row_major)]
        case ops.Pin():
            return [_pinned(op, *xs) if xs[1:] else xs[0]]
        case ops.Write():
            return [slicing.write(xs[1], xs[0], xs[2], op.slab.axis)]
        case ops.Overwrite():
            return hints.overwrite(xs[:count], xs[count:], op.marks)
        case ops.Fetch():
            return [jax.device_put(_cut(hints.marked(xs[0], op.marks), op.slab, xs[-1]), DEVICE)]
        case ops.Store():
            stored = jax.device_put(hints.marked(xs[0], op.marks), HOST)
            return [slicing.write(xs[1], stored, xs[2], op.slab.axis) if op.slab else stored]
        case ops.HostCall():
            return host_call.run(op, xs)
        case ops.PieceLoop():
            with jax.named_scope("offload_pieces"):
                return tpu_pieces.run(op, xs)
        case ops.Repeat():
            with jax.named_scope("offload_pieces"):
                return _repeat(op, xs)
        case ops.Nested():
            with replay.context(op.node):
                return _nested(op, xs)
    raise TypeError(f"{op.label} is not an op.")


def _cut(x: Array, slab: Slab | None, index: Array) -> Array:
    return slicing.read(x, index, slab.axis, slab.count) if slab else x


def _pinned(op: ops.Pin, x: Array, state: Array, *index: Array) -> Array:
    like = _cut(state, op.slab, *index) if index else state
    if not op.slab or op.slab.spec is None or op.outputs[0].on_host:
        return hints.shard_like(x, like)
    # In a loop the partitioner may divide the state anew too, so a slab gets the exact sharding.
    x = hints.shard_like(hints.shard_exactly(x, op.slab.spec), like)
    # Without a barrier, XLA would fetch the slab again for a reader that wants only a part.
    return hints.shard_exactly(hints.opaque(x)[0], op.slab.spec)


def _repeat(op: ops.Repeat, xs: list[Array]) -> list[Array]:
    loop = op.loop
    arrays = dict(zip(loop.inputs, xs, strict=True))
    for value, view in loop.views.items():
        if value in arrays:
            arrays[value] = arrays[value].reshape(view)
    for new, old in loop.buffers.items():
        if old is None:
            like = next(value for value in loop.inputs if loop.views.get(value) == loop.views[new])
            arrays[new] = slicing.blank_like(arrays[like], new)
    buffers = [old or new for new, old in loop.buffers.items()]

    def update_a_piece(carry: tuple[list, list], _: tuple, index: Array) -> tuple[tuple, None]:
        current = arrays | dict(zip(buffers, carry[0], strict=True))
        results = _run(op.bodies[0], [index, *current.values()])
        totals = map(slicing.combine, loop.totals, carry[1], results[len(buffers) :])
        return (results[: len(buffers)], list(totals)), None

    start = [arrays[value] for value in buffers], list(map(slicing.no_parts, loop.totals))
    results, totals = loops.pipelined(loop.count, start, update_a_piece)
    pairs = zip([*results, *totals], op.outputs, strict=True)
    return [
        x.reshape(slot.value.shape) if slot.value.shape else x.astype(slot.value.aval.dtype)
        for x, slot in pairs
    ]


def _nested(op: ops.Nested, xs: list[Array]) -> list[Array]:
    if op.node.update:
        return _run(op.bodies[0], xs)
    own = len(xs) - op.shared

    def run(body: Program, args: Sequence[Array]) -> list[Array]:
        return _run(body, [*args, *xs[own:]])

    return control_flow.run(op.node, [functools.partial(run, x) for x in op.bodies], xs[:own])
