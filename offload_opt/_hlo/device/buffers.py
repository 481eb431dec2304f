"""Lets a GPU's host call write its results into the buffers of its operands.

This must come before XLA's copy insertion, which protects an operand that something else still
reads. Results are recognized by `MoveToDevice` and `MoveToHost`. XLA removes those before it
inserts copies, so nothing matches in a module where sharing would come too late.
"""

import collections

from offload_opt._hlo import proto
from offload_opt._hlo.device.residence import Residence
from offload_opt._hlo.proto import Message


def share(module: Message) -> bool:
    """Edits `module`, and says whether it changed."""
    starts = [i for c in module.computations for i in c.instructions if i.opcode == "async-start"]
    if not starts:
        return False
    residence = Residence(module)
    changed = [_share_gradients(start, residence) for start in starts] + [
        _share_state(loop, residence)
        for loop in residence.instructions.values()
        if loop.opcode == "while" and proto.is_marked(loop, proto.OVERWRITE_MARK)
    ]
    return any(changed)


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
    results = {
        result.tuple_index: result.shape.SerializeToString()
        for done in residence.users[start.id]
        for result in residence.users[done.id]
        if result.opcode == "get-tuple-element"
        and any(x.custom_call_target == "MoveToDevice" for x in residence.users[result.id])
    }
    for number, shape in results.items():
        if offered[shape]:
            _pair(start, number, offered[shape].pop())
    return bool(start.output_operand_aliasing)


def _share_state(loop: Message, residence: Residence) -> bool:
    """Replaces the loop of `hints.overwrite`, which copies a call's results over the old state."""
    carry, readers = residence.operand(loop), residence.users[loop.id]
    if carry.opcode != "tuple" or {x.opcode for x in readers} != {"get-tuple-element"}:
        return False
    written = residence.instructions[residence.computations[loop.called_computation_ids[0]].root_id]
    slots = [residence.operand(written, reader.tuple_index) for reader in readers]
    if any(slot.opcode != "get-tuple-element" for slot in slots):
        return False
    olds, news = ([residence.operand(carry, x.tuple_index) for x in xs] for xs in (readers, slots))
    start = _only_source(news, residence)
    if start is None:
        return False
    positions = {operand: at for at, operand in enumerate(start.operand_ids)}
    taken = {pair.operand_index for pair in start.output_operand_aliasing}
    free = {positions[old.id] for old in olds if old.id in positions} - taken
    if not (
        len(free) == len(olds) == len({new.id for new in news})
        and all(map(residence.begins_on_host, olds))
        and all(map(residence.ends_on_host, readers))
    ):
        return False
    for reader, old, new in zip(readers, olds, news, strict=True):
        _pair(start, residence.operand(new).tuple_index, positions[old.id])
        reader.opcode, reader.tuple_index, reader.operand_ids[:] = "opt-barrier", 0, [new.id]
    return True


def _only_source(moves: list[Message], residence: Residence) -> Message | None:
    """The start of a host call, if these move its results to the host for one reader each."""
    dones = set()
    for move in moves:
        if move.custom_call_target != "MoveToHost":
            return None
        result = residence.operand(move)
        if result.opcode != "get-tuple-element":
            return None
        copies = residence.elements[result.operand_ids[0], result.tuple_index]
        if {len(copies), len(residence.users[result.id]), len(residence.users[move.id])} != {1}:
            return None
        dones.add(result.operand_ids[0])
    done = residence.instructions[dones.pop()]
    return residence.operand(done) if done.opcode == "async-done" and not dones else None
