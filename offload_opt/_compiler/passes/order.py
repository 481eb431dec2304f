"""Turns a schedule into ops: every fetch, store, wait and overwrite, in the order that they run.

group 0: host(add)          v0.1 = outbound v0
group 1: host(add)    ->    v4* v5 = host(add) v0.1 v2*
                            v1.1 = outbound v1
                            v1.2 = wait[readers] v1.1 v4* v5
                            v6* v7 = host(add) v1.2 v3*
"""

import dataclasses
from collections.abc import Sequence

from offload_opt._backends import hints
from offload_opt._backends.record import Backend
from offload_opt._compiler.ir import program as ops
from offload_opt._compiler.ir.graph import Node, Value
from offload_opt._compiler.ir.program import Program, Slot
from offload_opt._compiler.ir.schedule import (
    Control,
    Group,
    Loop,
    Pieces,
    Region,
    Schedule,
    Send,
    Work,
)
from offload_opt._compiler.passes import order_calls, tpu_pieces
from offload_opt._compiler.passes.ledger import Ledger
from offload_opt._compiler.tracing import link


@dataclasses.dataclass(frozen=True)
class _Finished:
    """A group that later ones can wait for."""

    results: list[Slot]
    beside: list[Slot]
    """The results of the group that it did not wait for."""


def order(schedule: Schedule, backend: Backend) -> Program:
    update, ledger = schedule.update, Ledger(schedule.update, backend)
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
    beside, ledger.earlier, ledger.beside, ledger.next_inputs = ledger.beside, [], [], ()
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
    match work:
        case Node():
            operands = [Slot(v) if v.literal else ledger.read(v, False) for v in work.inputs]
            results = [Slot(value, value.host_typed) for value in work.outputs]
            ledger.ops.append(ops.Compute(operands, results, work))
            ledger.define(results)
        case Send():
            ledger.read(work.value, True)
        case Region():
            order_calls.add_region(ledger, work)
        case Control() if link.is_parking(work.node):
            _add_parking(ledger, work.node)
        case Control():
            operands = ledger.wait(list(map(ledger.read, work.node.inputs, work.ports.inputs)))
            results = list(map(Slot, work.node.outputs, work.ports.outputs))
            bodies = [order(body, ledger.backend) for body in work.bodies]
            ledger.ops.append(ops.Nested(operands, results, work.node, bodies))
            ledger.define(results)
        case Loop():
            operands = ledger.loop_operands(work.inputs, work.ports.inputs)
            results = list(map(Slot, work.buffers, work.ports.outputs))
            results += [Slot(node.outputs[0]) for node in work.totals]
            ledger.ops.append(
                ops.Repeat(operands, results, work, [order(work.turn, ledger.backend)])
            )
            ledger.define(results)
        case Pieces():
            tpu_pieces.add(ledger, work)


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
    writes = update.turn.writes if update.turn else {}
    for position, value in enumerate(update.graph.outputs):
        whole = ledger.given[writes[position]] if position in writes else None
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
    written: Sequence[ops.Op] = list(program.ops)
    for at, op in enumerate(written):
        if isinstance(op, ops.Fetch | ops.Store):
            marked = dataclasses.replace(op, marks=op.marks or backend.version_marks())
            return dataclasses.replace(program, ops=[*written[:at], marked, *written[at + 1 :]])
    return program
