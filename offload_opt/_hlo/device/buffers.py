"""Lets a GPU's host call write its results into the buffers of its operands.

This must come before XLA's copy insertion, which protects an operand that something else still
reads. Results are recognized by `MoveToDevice` and `MoveToHost`. XLA removes those before it
inserts copies, so nothing matches in a module where sharing would come too late.

    new, update = host_call(old, gradient)          new, update = host_call(old, gradient)
    state = overwrite(MoveToHost(new), old)   ->        # new over old, update over gradient
    step = MoveToDevice(update)                     state = opt-barrier(MoveToHost(new))
                                                    step = MoveToDevice(update)
"""

import collections
from typing import NamedTuple

from offload_opt._hlo import proto
from offload_opt._hlo.device.residence import begins_on_host, ends_on_host
from offload_opt._hlo.view import Alias, Instruction, Module


def share(module: Module) -> bool:
    """Edits `module`, and says whether it changed."""
    instructions, changed = list(module.instructions()), False
    for start in instructions:
        if start.op == "async-start":
            changed |= _share_gradients(start)
    for loop in instructions:
        if loop.op == "while" and loop.mark(proto.OVERWRITE_MARK) is not None:
            changed |= _share_state(loop)
    return changed


def _pair(start: Instruction, result: Instruction, operand: int) -> None:
    # A start's value is (operands, results, context).
    start.aliases += (Alias((1, result.index), operand),)


def _share_gradients(start: Instruction) -> bool:
    """The runtime copies device operands out before the call runs, and results back after it."""
    offered = collections.defaultdict(list)
    for position, operand in enumerate(start.operands):
        is_offered = operand.op == "opt-barrier" and operand.mark(proto.MARK) is not None
        if is_offered and not begins_on_host(operand):
            offered[operand.shape].append(position)
    if not offered or start.aliases:
        return False
    for result in _device_results(start):
        if same_shape := offered[result.shape]:
            _pair(start, result, same_shape.pop())
    return bool(start.aliases)


def _device_results(start: Instruction) -> list[Instruction]:
    """The results of a host call that move to the device, each once."""
    found = {}
    for done in start.users:
        for result in done.users:
            targets = {x.target for x in result.users}
            if result.op == "get-tuple-element" and "MoveToDevice" in targets:
                found[result.index] = result
    return list(found.values())


class _Overwrite(NamedTuple):
    """One array that the loop of `hints.overwrite` copies over another."""

    old: Instruction
    new: Instruction
    reader: Instruction
    """Takes it out of the loop's result."""


def _share_state(loop: Instruction) -> bool:
    """Replaces the loop of `hints.overwrite`, which copies a call's results over the old state."""
    overwrites = _overwrites(loop)
    start = _only_source([x.new for x in overwrites])
    if start is None:
        return False
    positions = {operand: at for at, operand in enumerate(start.operands)}
    taken = {alias.operand for alias in start.aliases}
    for old, _, reader in overwrites:
        is_free_operand = old in positions and positions[old] not in taken
        if not (is_free_operand and begins_on_host(old) and ends_on_host(reader)):
            return False
    olds, news = {x.old for x in overwrites}, {x.new for x in overwrites}
    if not len(olds) == len(news) == len(overwrites):  # A buffer can be in only one pair.
        return False

    for old, new, reader in overwrites:
        _pair(start, new.operands[0], positions[old])
        # This leaves the loop with no reader, so XLA removes it.
        reader.op = "opt-barrier"
        reader.set_operands([new])
    return True


def _overwrites(loop: Instruction) -> list[_Overwrite]:
    """Empty unless all that is read from the loop is a copy of another part of its carry."""
    carry, next_carry = loop.operands[0], loop.callees[0].root
    if carry.op != "tuple" or any(x.op != "get-tuple-element" for x in loop.users):
        return []
    found = []
    for reader in loop.users:
        copied = next_carry.operands[reader.index]
        if copied.op != "get-tuple-element":
            return []
        new = carry.operands[copied.index]
        found.append(_Overwrite(carry.operands[reader.index], new, reader))
    return found


def _only_source(moves: list[Instruction]) -> Instruction | None:
    """The start of a host call, if these move its results to the host for one reader each."""
    dones = set[Instruction]()
    for move in moves:
        if move.target != "MoveToHost" or move.operands[0].op != "get-tuple-element":
            return None
        result = move.operands[0]
        done = result.operands[0]
        duplicates = [x for x in done.users if (x.op, x.index) == (result.op, result.index)]
        if any(len(readers) != 1 for readers in (duplicates, result.users, move.users)):
            return None
        dones.add(done)
    if len(dones) != 1:
        return None
    done = dones.pop()
    return done.operands[0] if done.op == "async-done" else None
