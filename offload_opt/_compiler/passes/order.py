"""Turns a schedule into ops: every fetch, store, wait and overwrite, in the order that they run.

group 0: host(add)          v0.1 = outbound v0
group 1: host(add)    ->    v4* v5 = host(add) v0.1 v2*
                            v1.1 = outbound v1
                            v1.2 = wait[readers] v1.1 v4* v5
                            v6* v7 = host(add) v1.2 v3*
"""

import dataclasses
from collections.abc import Mapping

from offload_opt._backends import hints
from offload_opt._backends.record import Backend
from offload_opt._compat import Shape
from offload_opt._compiler.ir import Node, Value
from offload_opt._compiler.ir import program as ops
from offload_opt._compiler.ir.program import Program, Slot
from offload_opt._compiler.ir.schedule import Control, Group, Loop, Pieces, Region, Schedule, Work
from offload_opt._compiler.passes import tpu_pieces
from offload_opt._compiler.passes.ledger import Ledger
from offload_opt._compiler.tracing import link
from offload_opt._hlo import proto


@dataclasses.dataclass(frozen=True)
class _Finished:
    """A group that later ones can wait for."""

    results: list[Slot]
    beside: list[Slot]
    """The results of the group that it did not wait for."""


def order(schedule: Schedule, backend: Backend) -> Program:
    update, ledger = schedule.update, Ledger(schedule, backend)
    finished: dict[bool, list[_Finished]] = {True: [], False: []}
    last_to_move = next((group for group in reversed(schedule.groups) if group.results), None)
    for group in schedule.groups:
        ledger.overlapping = bool(update.turn) or (update.overlapped and group is last_to_move)
        _add_group(ledger, group, finished[group.hosted])
    results = _results(ledger)
    program = Program(list(ledger.given.values()), ledger.ops, results, update)
    if update.in_step and not any(group.hosted for group in schedule.groups):
        return _shown_to_the_xla_pass(program, backend)
    return program


def _add_group(ledger: Ledger, group: Group, finished: list[_Finished]) -> None:
    """`finished` has the earlier groups of its kind: with host calls, or without."""
    if group.results:
        ledger.earlier = [ledger.device[v] for v in group.small_inputs if v in ledger.device]
        if len(finished) >= group.in_flight:
            awaited = finished[-group.in_flight]
            ledger.earlier += awaited.results + awaited.beside
        if finished and group.hosted and group.in_flight > 1:
            ledger.beside = finished[-1].results
        ledger.next_inputs = group.next_inputs
    for work in group.work:
        _add(ledger, work)
    beside = ledger.beside
    ledger.earlier, ledger.beside, ledger.next_inputs = [], [], ()
    # The caller's loop may overwrite what control flow returns. XLA would copy it for a wait.
    is_handed_on = ledger.update.overlapped and any(isinstance(x, Control) for x in group.work)
    if group.results and not is_handed_on:
        outcomes = [x for value in group.results for x in _outcomes(ledger, value, group.hosted)]
        finished.append(_Finished(outcomes, beside))


def _outcomes(ledger: Ledger, value: Value, hosted: bool) -> list[Slot]:
    """The slots whose existence shows that the work on `value` is over."""
    if found := ledger.update.sums.get(value):
        parameter = ledger.given[found.parameter]
        return [ledger.apply("sum", found.add, parameter, ledger.read(value, False))]
    if ledger.backend.rewrites_steps and value in ledger.host and not hosted:
        # If slabs are later written into it, XLA makes the device's value and its copy one array.
        # See `test_nothing_more_is_held_or_moved`.
        return [ledger.host[value]]
    return [side[value] for side in (ledger.device, ledger.host) if value in side]


def _add(ledger: Ledger, work: Work) -> None:
    backend = ledger.backend
    match work:
        case Node() if link.is_parking(work):
            _add_parking(ledger, work)
        case Node():
            operands = [Slot(v) if v.literal else ledger.read(v, False) for v in work.inputs]
            results = [Slot(value, value.host_typed) for value in work.outputs]
            ledger.add(ops.Compute(operands, results, work))
            ledger.send_off(work.outputs)
        case Region():
            _add_region(ledger, work)
        case Control():
            operands = ledger.wait(list(map(ledger.read, work.node.inputs, work.ports.inputs)))
            results = list(map(Slot, work.node.outputs, work.ports.outputs))
            bodies = [order(body, backend) for body in work.bodies]
            ledger.add(ops.Nested(operands, results, work.node, bodies))
            ledger.send_off(work.node.outputs)
        case Loop():
            operands, results = ledger.around_a_loop(work)
            results += [Slot(node.outputs[0]) for node in work.totals]
            ledger.add(ops.Repeat(operands, results, work, [order(work.turn, backend)]))
        case Pieces():
            operands, results = ledger.around_a_loop(work)
            ledger.add(ops.PieceLoop(operands, results, work, backend.marks(proto.MARK)))


def _add_region(ledger: Ledger, region: Region) -> None:
    operands = dict(zip(region.inputs, _operands(ledger, region), strict=True))
    to_host = [Slot(value, True) for value in region.to_host]
    to_device = list(map(Slot, region.to_device))
    ledger.ops.append(_call(ledger, region, operands, to_host + to_device))

    for slot in ledger.hold("readers", to_device, ledger.precursors()):
        if slot.value in region.narrowed:
            dtype = slot.value.aval.dtype
            slot = ledger.apply(f"cast[{dtype}]", lambda x, dtype=dtype: x.astype(dtype), slot)
        ledger.define([slot])
    for slot in to_host:
        ledger.host[slot.value] = ledger.written(slot, ledger.targets.get(slot.value))
    if ledger.backend.calls_write_temporaries:
        _overwrite_state(ledger, region, operands)


def _operands(ledger: Ledger, region: Region) -> list[Slot]:
    """In the form that they cross the link in, and held back until the call may start."""
    operands, widest = [], ledger.backend.widest_layout_hint
    for value in region.inputs:
        if value in ledger.host:
            operands.append(ledger.host[value])
            continue
        slot = ledger.read(value, False) if ledger.beside else ledger.made_late(value)
        row_major = len(value.shape) > 1 and region.takes_layout_hint(value, widest)
        dtype = region.narrowed.get(value)
        operands.append(ledger.outbound(slot, dtype=dtype, row_major=row_major))
    operands = ledger.wait(operands)
    if ledger.follows:
        at = next((at for at, x in enumerate(operands) if x.value.shape and not x.on_host), 0)
        operands[at : at + 1] = ledger.hold("merging", operands[at : at + 1], ledger.follows)
        ledger.follows = []
    if not any(value.shape for value in region.inputs):
        # The partitioner clones a constant call for each result, with the others unsharded.
        operands = [ledger.apply("computed", hints.computed, slot) for slot in operands]
    return operands


def _call(
    ledger: Ledger, region: Region, operands: Mapping[Value, Slot], results: list[Slot]
) -> ops.HostCall:
    backend, inputs = ledger.backend, list(operands.values())
    slabs = {value: ledger.slabs[x] for value, x in operands.items() if x in ledger.slabs}
    names = [proto.MARK, proto.SLICES_MARK] if ledger.update.turn else [proto.MARK]
    sent = [value for value in region.inputs if value.shape and value not in ledger.host]
    shares_buffers = backend.calls_write_temporaries and backend.uses_pass
    return ops.HostCall(
        [*inputs, ledger.index] if slabs else inputs,
        results,
        region,
        slabs,
        _tiled(ledger, region, [slot.value for slot in inputs if slot.on_host]),
        {**backend.marks(*names), **ledger.overlap_marks()},
        frozenset(sent if shares_buffers else ()),
    )


def _overwrite_state(ledger: Ledger, region: Region, operands: Mapping[Value, Slot]) -> None:
    # The XLA pass shares a buffer only with the call's own operand, which may have had to wait.
    replaced = {}
    for new, old in region.buffers.items():
        if old and operands[old].on_host and operands[old] not in ledger.slabs:
            replaced[new] = operands[old]
    if replaced:
        settled = [Slot(value, True) for value in replaced]
        both = [*(ledger.host[value] for value in replaced), *replaced.values()]
        ledger.add(ops.Overwrite(both, settled, ledger.backend.marks(proto.OVERWRITE_MARK)))


def _tiled(ledger: Ledger, region: Region, state: list[Value]) -> frozenset[Shape]:
    if not (ledger.backend.tiled and state):
        return frozenset()
    shards: dict[Value, Shape | None] = {}
    for value in (*region.inputs, *region.to_host, *region.to_device):
        shard = ledger.update.facts.shards.get(region.state_of.get(value, value))
        shards[value] = shard.shape if shard else None
    return tpu_pieces.tiled_shapes(region.nodes, state + region.to_host, shards)


def _add_parking(ledger: Ledger, node: Node) -> None:
    (gradient,), (parked,) = node.inputs, node.outputs
    if gradient not in ledger.host:
        ledger.device[gradient] = ledger.made_late(gradient)
        # A transposed gradient would keep its layout on the host, which a call cannot take.
        is_matrix = len(gradient.shape) > 1
        ledger.host[gradient] = ledger.store(ledger.device[gradient], None, row_major=is_matrix)
    ledger.host[parked] = ledger.read(gradient, True)


def _results(ledger: Ledger) -> list[Slot]:
    update, results = ledger.update, list[Slot]()
    writes = update.turn.writes if update.turn else ()
    for position, value in enumerate(update.graph.outputs):
        whole = ledger.given[writes[position]] if position < len(writes) else None
        if not update.ports.outputs[position]:
            results.append(ledger.written(ledger.read(value, False), whole))
        elif whole is ledger.targets.get(value):
            results.append(ledger.read(value, True))
        else:  # One value goes into a second array.
            results.append(ledger.store(ledger.read(value, False), whole))
    if sum(update.ports.outputs) == 1 and not update.turn:
        # XLA aborts if a move to the host is the only result of a branch, ours or the
        # caller's. See `test_streamed_state_is_resharded_on_the_device`.
        at = list(update.ports.outputs).index(True)
        results[at] = ledger.apply("opaque", lambda x: hints.opaque(x)[0], results[at])
    return results


def _shown_to_the_xla_pass(program: Program, backend: Backend) -> Program:
    """With no host call, nothing else would bring the step to the pass that mends its schedule."""
    written = list(program.ops)
    for at, op in enumerate(written):
        if isinstance(op, ops.Fetch | ops.Store):
            written[at] = dataclasses.replace(op, marks=op.marks or backend.version_marks())
            break
    return dataclasses.replace(program, ops=written)
