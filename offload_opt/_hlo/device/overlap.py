"""Reorders a GPU's schedule so that marked transfers start early and end late.

The thread that launches kernels blocks at the end of a transfer, so only work between its start
and its end overlaps it. XLA's scheduler leaves about one matmul there. Barriers in the program
bound how many transfers are in flight; this only follows them. See `test_every_matmul_of_a_layer`.
"""

import itertools
from collections.abc import Mapping, Sequence

from offload_opt._hlo import editing, proto
from offload_opt._hlo.device import hazards
from offload_opt._hlo.device.storage import Storage
from offload_opt._hlo.proto import Message


def give_fetches_buffers(module: Message) -> bool:
    """Lets a marked fetch start while the buffer that it was to fill is still being read.

    It gets a buffer of its own, and a copy on the device then fills the old one. Edits `module`,
    and says whether it changed.
    """
    storage, changed = Storage(module), False
    computations = {c.id: c for c in module.computations}
    for computation, order in editing.device_schedules(module):
        instructions = {i.id: i for i in computation.instructions}
        accesses = storage.accesses(computation)
        for start in hazards.waits(accesses, order):
            done = instructions[accesses[start].end]
            is_marked = _rank(instructions[start], instructions, computations) is not None
            is_in_place = bool(accesses[start].reads & accesses[start].writes)
            if is_marked and _is_device_array(done.shape) and not is_in_place:
                _copy_result(done, computation, order)
                changed = True
        proto.sort(computation)
    return changed


def _is_device_array(shape: Message) -> bool:
    return shape.element_type != proto.TUPLE and not proto.is_on_host(shape, ())


def _copy_result(done: Message, computation: Message, order: Message) -> None:
    this = next(proto.unused_ids(computation))
    for reader in computation.instructions:
        reader.operand_ids[:] = [this if x == done.id else x for x in reader.operand_ids]
    if computation.root_id == done.id:
        computation.root_id = this
    computation.instructions.add(
        name=f"{done.name}.copy", opcode="copy", id=this, shape=done.shape, operand_ids=[done.id]
    )
    order.insert(list(order).index(done.id) + 1, this)


def reorder(module: Message) -> bool:
    """Edits `module`, and says whether it changed."""
    sequences, changed = editing.sequences(module), False
    computations = {c.id: c for c in module.computations}
    for computation in module.computations:
        instructions = {i.id: i for i in computation.instructions}
        if computation.id not in sequences:
            continue
        order = list(sequences[computation.id])
        ranks = {x: _rank(instructions[x], instructions, computations) for x in order}
        starts = sorted((x for x in order if ranks[x] is not None), key=lambda x: ranks[x] or 0)
        if starts:
            slow = {x for x in order if editing.is_slow(instructions[x], computations)}
            sequences[computation.id][:] = _Scheduler(instructions, order, starts, slow).run()
            changed = True
    if changed:
        for this, sequence in sequences.items():
            _forbid_recomputation(computations[this], sequence)
    return changed


def _forbid_recomputation(computation: Message, sequence: Sequence[int]) -> None:
    """XLA counts host arrays that a loop carries against the device, and then recomputes matmuls
    to save memory that is not short. It leaves alone an instruction with a control dependency.

    See `test_no_matmul_is_recomputed`.
    """
    instructions = {i.id: i for i in computation.instructions}
    kernels = [
        instructions[x] for x in sequence if instructions[x].opcode in ("custom-call", "fusion")
    ]
    for earlier, later in itertools.pairwise(kernels):
        if earlier.id not in later.control_predecessor_ids:
            later.control_predecessor_ids.append(earlier.id)
    proto.sort(computation)


def _rank(
    start: Message, instructions: Mapping[int, Message], computations: Mapping[int, Message]
) -> int | None:
    """None unless this starts a marked transfer."""
    if start.opcode not in ("async-start", "copy-start"):
        return None
    marked = [start, *editing.host_code(start, computations)]
    for operand in map(instructions.__getitem__, start.operand_ids):
        while operand.opcode in ("bitcast", "copy"):
            operand = instructions[operand.operand_ids[0]]
        marked += [operand] * (operand.opcode == "opt-barrier")
    ranks = (proto.mark_of(instruction, proto.OVERLAP_MARK) for instruction in marked)
    return next((int(rank) for rank in ranks if rank), None)


class _Scheduler:
    """Keeps XLA's order for all else, which it chose to save memory."""

    def __init__(
        self,
        instructions: Mapping[int, Message],
        order: Sequence[int],
        starts: Sequence[int],
        slow: set[int],
    ) -> None:
        self.instructions, self.order, self.slow = instructions, order, slow
        self.place = {this: at for at, this in enumerate(order)}
        done = {i.operand_ids[0]: i.id for i in instructions.values() if i.opcode.endswith("-done")}
        self.done = {start: done[start] for start in starts}
        self.needs = {
            x: editing.upstream(editing.sources(instructions[x]), instructions) for x in starts
        }
        self.slow_loops = {x for x in slow if instructions[x].opcode == "while"}
        self.waiting = list(starts)
        self.running: list[int] = []
        self.result: dict[int, None] = {}

    def run(self) -> list[int]:
        ends = set(self.done.values())
        rest = [x for x in self.order if x not in self.done and x not in ends]
        while rest or self.running or self.waiting:
            self._start_what_is_near(ends)
            rest = [x for x in rest if x not in self.result]
            ready = next((x for x in rest if self._is_ready(x)), None)
            blocking = next(filter(self._blocks_a_start, self.running), None)
            if self.running and (ready is None or (blocking is not None and self._is_overdue())):
                ending = self.running[0] if blocking is None else blocking
                self.running.remove(ending)
                self._add(self.done[ending])
            elif ready is not None:
                if self.instructions[ready].opcode == "while":
                    self._start_before_a_loop(ends)
                self.result[ready] = None
            elif self.waiting:
                self._add(self.waiting[0])
        return list(self.result)

    def _is_ready(self, this: int) -> bool:
        return all(x in self.result for x in editing.sources(self.instructions[this]))

    def _start_what_is_near(self, ends: set[int]) -> None:
        """Starts each transfer that needs no slow work, and the end of no other."""
        for start in list(self.waiting):
            needs = self.needs[start]
            needs.difference_update([x for x in needs if x in self.result])
            if (
                needs.isdisjoint(self.slow)
                and needs.isdisjoint(ends)
                and needs.isdisjoint(self.waiting)
            ):
                self._add(start)

    def _start_before_a_loop(self, ends: set[int]) -> None:
        """A loop hides any transfer, so each that can start first does, whatever work it needs."""
        for start in list(self.waiting):
            needs = self.needs[start] - self.result.keys()
            if needs.isdisjoint(ends) and self.slow_loops.isdisjoint(needs):
                self._add(start)

    def _add(self, this: int) -> None:
        """Schedules `this`, with whatever it still needs."""
        if this in self.result:
            return
        missing = editing.upstream([this], self.instructions) - self.result.keys()
        for x in sorted(missing, key=self.place.__getitem__):
            self.result[x] = None
            if x in self.done:
                self.waiting.remove(x)
                self.running.append(x)

    def _blocks_a_start(self, running: int) -> bool:
        blocked = (self.needs[x] for x in self.waiting if self.done[running] in self.needs[x])
        return any(needs.isdisjoint(self.slow) for needs in blocked)

    def _is_overdue(self) -> bool:
        """Whether the next transfer to end has had its share of the slow work."""
        ended = sum(x in self.result for x in self.done.values())
        passed = sum(x in self.result for x in self.slow)
        return passed * len(self.done) >= (ended + 1) * len(self.slow)
