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
from offload_opt._hlo.device.residence import Residence
from offload_opt._hlo.proto import Message


def share(module: Message) -> bool:
    """Edits `module`, and says whether it changed."""
    starts = [i for c in module.computations for i in c.instructions if i.opcode == "async-start"]
    if not starts:
        return False
    residence = Residence(module)
    changed = False
    for start in starts:
        changed |= _share_gradients(start, residence)
    for loop in residence.instructions.values():
        if loop.opcode == "while" and proto.is_marked(loop, proto.OVERWRITE_MARK):
            changed |= _share_state(loop, residence)
    return changed


def _pair(start: Message, result: int, operand: int) -> None:
    # A start's value is (operands, results, context).
    start.output_operand_aliasing.add(output_shape_index=[1, result], operand_index=operand)


def _share_gradients(start: Message, residence: Residence) -> bool:
    """The runtime copies device operands out before the call runs, and results back after it."""
    offered = collections.defaultdict(list)
    for position in range(len(start.operand_ids)):
        operand = residence.operand(start, position)
        is_offered = operand.opcode == "opt-barrier" and proto.is_marked(operand)
        if is_offered and not residence.begins_on_host(operand):
            offered[operand.shape.SerializeToString()].append(position)
    if not offered or start.output_operand_aliasing:
        return False
    for number, result in _device_results(start, residence).items():
        if same_shape := offered[result.shape.SerializeToString()]:
            _pair(start, number, same_shape.pop())
    return bool(start.output_operand_aliasing)


def _device_results(start: Message, residence: Residence) -> dict[int, Message]:
    """The results of a host call that move to the device, by number."""
    found = {}
    for done in residence.users[start.id]:
        for result in residence.users[done.id]:
            targets = {x.custom_call_target for x in residence.users[result.id]}
            if result.opcode == "get-tuple-element" and "MoveToDevice" in targets:
                found[result.tuple_index] = result
    return found


class _Overwrite(NamedTuple):
    """One array that the loop of `hints.overwrite` copies over another."""

    old: Message
    new: Message
    reader: Message
    """Takes it out of the loop's result."""


def _share_state(loop: Message, residence: Residence) -> bool:
    """Replaces the loop of `hints.overwrite`, which copies a call's results over the old state."""
    overwrites = _overwrites(loop, residence)
    start = _only_source([x.new for x in overwrites], residence) if overwrites else None
    if start is None:
        return False
    positions = {operand: at for at, operand in enumerate(start.operand_ids)}
    taken = {pair.operand_index for pair in start.output_operand_aliasing}
    for old, _, reader in overwrites:
        is_free_operand = old.id in positions and positions[old.id] not in taken
        stays_on_host = residence.begins_on_host(old) and residence.ends_on_host(reader)
        if not (is_free_operand and stays_on_host):
            return False
    olds, news = {x.old.id for x in overwrites}, {x.new.id for x in overwrites}
    if not len(olds) == len(news) == len(overwrites):  # A buffer can be in only one pair.
        return False

    for old, new, reader in overwrites:
        _pair(start, residence.operand(new).tuple_index, positions[old.id])
        # This leaves the loop with no reader, so XLA removes it.
        reader.opcode = "opt-barrier"
        reader.operand_ids[:] = [new.id]
        reader.ClearField("tuple_index")
    return True


def _overwrites(loop: Message, residence: Residence) -> list[_Overwrite]:
    """Empty unless all that is read from the loop is a copy of another part of its carry."""
    carry, readers = residence.operand(loop), residence.users[loop.id]
    if carry.opcode != "tuple" or any(x.opcode != "get-tuple-element" for x in readers):
        return []
    next_carry = residence.root(loop.called_computation_ids[0])
    found = []
    for reader in readers:
        copied = residence.operand(next_carry, reader.tuple_index)
        if copied.opcode != "get-tuple-element":
            return []
        old = residence.operand(carry, reader.tuple_index)
        new = residence.operand(carry, copied.tuple_index)
        found.append(_Overwrite(old, new, reader))
    return found


def _only_source(moves: list[Message], residence: Residence) -> Message | None:
    """The start of a host call, if these move its results to the host for one reader each."""
    dones = set()
    for move in moves:
        if move.custom_call_target != "MoveToHost":
            return None
        result = residence.operand(move)
        if result.opcode != "get-tuple-element":
            return None
        duplicates = residence.elements[result.operand_ids[0], result.tuple_index]
        readers = (duplicates, residence.users[result.id], residence.users[move.id])
        if any(len(x) != 1 for x in readers):
            return None
        dones.add(result.operand_ids[0])
    if len(dones) != 1:
        return None
    done = residence.instructions[dones.pop()]
    return residence.operand(done) if done.opcode == "async-done" else None
