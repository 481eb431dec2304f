"""Turns a schedule into steps: every fetch, store, wait and overwrite, in the order they run."""

import itertools
from collections.abc import Sequence

from offload_opt._backends import hints
from offload_opt._backends.record import Backend
from offload_opt._compiler.analysis import control_ports
from offload_opt._compiler.ir import program as steps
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
from offload_opt._compiler.passes import order_calls, order_pieces
from offload_opt._compiler.passes.ledger import Ledger


def order(schedule: Schedule, backend: Backend) -> Program:
    return _program(Ledger(schedule, backend, {}))


def _program(ledger: Ledger, shared: Sequence[Slot] = ()) -> Program:
    update = ledger.update
    # State that is typed as device memory still counts as the host's: a region takes it
    # from wherever it really is.
    for (value, slot), flag in zip(ledger.given.items(), update.ports.inputs, strict=True):
        (ledger.host if flag or slot.on_host else ledger.device)[value] = slot
    moving = [group for group in ledger.schedule.groups if group.results]
    for group in ledger.schedule.groups:
        is_last = update.overlapped and bool(moving) and group is moving[-1]
        ledger.overlapping = ledger.backend.uses_pass and (is_last or update.slices is not None)
        _add_group(ledger, group)
    results = list(
        map(ledger.result, itertools.count(), update.graph.outputs, update.ports.outputs)
    )
    if sum(update.ports.outputs) == 1 and not update.slices:
        # XLA aborts if a move to the host is the only result of a branch, ours or the
        # caller's. See `test_streamed_state_is_resharded_on_the_device`.
        at = list(update.ports.outputs).index(True)
        results[at] = ledger.apply("opaque", lambda x: hints.opaque(x)[0], results[at])
    for at, model in update.sharded_like.items():
        results[at] = ledger.shard_like(results[at], ledger.given[model])
    inputs = [*ledger.given.values(), *shared]
    return steps.without_dead_steps(Program(inputs, ledger.steps, results))


def _add_group(ledger: Ledger, group: Group) -> None:
    finished = ledger.finished[group.hosted]
    if group.results:
        ledger.earlier = [ledger.device[v] for v in group.small_inputs if v in ledger.device]
        if len(finished) >= group.window:
            outcomes, beside = finished[-group.window]
            ledger.earlier += outcomes + beside
        ledger.beside = finished[-1][0] if finished and group.hosted and group.window > 1 else []
        ledger.next_inputs = group.next_inputs
    for work in group.work:
        _add(ledger, work)
    beside, ledger.earlier, ledger.beside, ledger.next_inputs = ledger.beside, [], [], ()
    # The caller's loop may overwrite what control flow returns. XLA would copy it for a wait.
    is_handed_on = ledger.update.overlapped and any(isinstance(x, Control) for x in group.work)
    if group.results and not is_handed_on:
        finished.append(
            ([x for value in group.results for x in _outcomes(ledger, value, group.hosted)], beside)
        )


def _outcomes(ledger: Ledger, value: Value, hosted: bool) -> list[Slot]:
    if found := ledger.update.sums.get(value):
        return [
            ledger.apply("sum", found.add, ledger.given[found.parameter], ledger.read(value, False))
        ]
    if ledger.backend.rewrites_steps and value in ledger.host and not hosted:
        # If slices are later written into it, XLA makes the device's value and its copy one array.
        # See `test_nothing_more_is_held_or_moved`.
        return [ledger.host[value]]
    return [side[value] for side in (ledger.device, ledger.host) if value in side]


def _add(ledger: Ledger, work: Work) -> None:
    match work:
        case Node():
            operands = [Slot(v) if v.literal else ledger.read(v, False) for v in work.inputs]
            results = [Slot(value, value.host_typed) for value in work.outputs]
            ledger.steps.append(steps.Compute(operands, results, work))
            ledger.define(results)
        case Send():
            ledger.read(work.value, True)
        case Region():
            order_calls.add_region(ledger, work)
        case Control() if not work.bodies:
            _add_parking(ledger, work.node)
        case Loop():
            order_pieces.add_loop(ledger, work, order(work.turn, ledger.backend))
        case Control():
            _add_control(ledger, work)
        case Pieces():
            order_pieces.add_pieces(ledger, work)


def _add_control(ledger: Ledger, control: Control) -> None:
    node, ports = control.node, control.ports
    operands = ledger.wait(list(map(ledger.read, node.inputs, ports.inputs)))
    # What a branch passes on is sharded as before, even where later work replaces it again.
    passed = control_ports.passed_on(node) if ledger.backend.rewrites_steps else {}
    replaced = {new: ledger.host[old] for new, old in passed.items() if old in ledger.host}
    replaced |= ledger.replaced
    replacing = [v for v in itertools.compress(node.outputs, ports.outputs) if v in replaced]
    pinned = [v for v in replacing if hints.has_hidden_sharding(v.aval)]
    bodies = []
    for body in control.bodies:
        models = {value: Slot(replaced[value].value, True) for value in pinned}
        results = zip(
            body.update.graph.outputs, body.update.ports.outputs, node.outputs, strict=False
        )
        outer = {mine: models[v] for mine, on_host, v in results if on_host and v in models}
        bodies.append(_program(Ledger(body, ledger.backend, outer), list(models.values())))
    results = list(map(Slot, node.outputs, ports.outputs))
    shared = [replaced[value] for value in pinned]
    ledger.steps.append(steps.Nested([*operands, *shared], results, node, bodies, len(shared)))
    ledger.define([ledger.shard_like(x, replaced.get(x.value)) for x in results])


def _add_parking(ledger: Ledger, node: Node) -> None:
    (gradient,), (parked,) = node.inputs, node.outputs
    if gradient not in ledger.host and ledger.backend.computes_ahead and ledger.next_inputs:
        (ledger.device[gradient],) = ledger.hold(
            "maker", [ledger.read(gradient, False)], ledger.earlier
        )
    anchor = ledger.anchors.get(parked)
    if gradient not in ledger.host and anchor:
        ledger.device[gradient] = ledger.shard_like(ledger.read(gradient, False), anchor)
    if gradient not in ledger.host and len(gradient.shape) > 1:
        # A transposed gradient would keep its layout on the host, which a call cannot take.
        x = ledger.read(gradient, False)
        ledger.device[gradient] = ledger.apply("row_major", hints.row_major, x)
    ledger.host[parked] = ledger.shard_like(ledger.read(gradient, True), anchor)
