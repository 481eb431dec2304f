"""Reorders a GPU's schedule so that marked transfers start early and end late.

The thread that launches kernels blocks at the end of a transfer, so only work between its start
and its end overlaps it. XLA's scheduler leaves about one matmul there. Barriers in the program
bound how many transfers are in flight; this only follows them. See `test_every_matmul_of_a_layer`.

    a = dot(x, w)                     start = copy-start(marked)
    start = copy-start(marked)        a = dot(x, w)
    done = copy-done(start)     ->    b = dot(a, w)
    b = dot(a, w)                     done = copy-done(start)
"""

import heapq
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from offload_opt._hlo import editing, proto, scheduler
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
        editing.sort(computation)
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
    computations, changed = {c.id: c for c in module.computations}, False
    for computation, order in editing.device_schedules(module):
        starts = _marked_starts(computation, order, computations)
        if starts:
            policy = _EarlyStartsLateEnds(computation, list(order), starts, computations)
            order[:] = scheduler.schedule(computation.instructions, policy)
            changed = True
    return changed


def _marked_starts(
    computation: Message, order: Sequence[int], computations: Mapping[int, Message]
) -> list[int]:
    """The starts of marked transfers: by rank, and within a rank in XLA's order."""
    instructions = {i.id: i for i in computation.instructions}
    ranks = {}
    for this in order:
        if (rank := _rank(instructions[this], instructions, computations)) is not None:
            ranks[this] = rank
    return sorted(ranks, key=ranks.__getitem__)


def forbid_recomputation(module: Message) -> None:
    """XLA counts host arrays that a loop carries against the device, and then recomputes matmuls
    to save memory that is not short. It leaves alone an instruction with a control dependency.

    See `test_no_matmul_is_recomputed`.
    """
    computations = {c.id: c for c in module.computations}
    for this, sequence in editing.sequences(module).items():
        _chain_kernels(computations[this], sequence)


def _chain_kernels(computation: Message, sequence: Sequence[int]) -> None:
    instructions = {i.id: i for i in computation.instructions}
    kernels = [
        instructions[x] for x in sequence if instructions[x].opcode in ("custom-call", "fusion")
    ]
    for earlier, later in itertools.pairwise(kernels):
        if earlier.id not in later.control_predecessor_ids:
            later.control_predecessor_ids.append(earlier.id)
    editing.sort(computation)


def _rank(
    start: Message, instructions: Mapping[int, Message], computations: Mapping[int, Message]
) -> int | None:
    """None unless this starts a marked transfer."""
    if start.opcode not in ("async-start", "copy-start"):
        return None
    # A host call has the mark itself, or in its code. A copy has it on a barrier before it.
    bearers = [start, *editing.host_code(start, computations)]
    for operand in map(instructions.__getitem__, start.operand_ids):
        while operand.opcode in ("bitcast", "copy"):
            operand = instructions[operand.operand_ids[0]]
        if operand.opcode == "opt-barrier":
            bearers.append(operand)
    for bearer in bearers:
        if rank := proto.mark_of(bearer, proto.OVERLAP_MARK):
            return int(rank)
    return None


class _EarlyStartsLateEnds:
    """The policy. It keeps XLA's order for all but the transfers, since that order saves memory.

    A transfer is waiting until it starts, and then running. Its end is put off until nothing else
    is ready, or until it holds up another transfer and has had its share of the slow work.
    """

    def __init__(
        self,
        computation: Message,
        order: Sequence[int],
        starts: Sequence[int],
        computations: Mapping[int, Message],
    ) -> None:
        self.instructions = {i.id: i for i in computation.instructions}
        self.place = {this: at for at, this in enumerate(order)}
        self.slow = {x for x in order if editing.is_slow(self.instructions[x], computations)}
        self.effort = _efforts(self.slow, self.instructions, computations)
        self.loops = {x for x in order if self.instructions[x].opcode == "while"}

        all_ends = editing.ends(computation)
        self.end_of = {start: all_ends[start] for start in starts}
        self.ends = set(self.end_of.values())
        self.size = {
            self.end_of[x]: max(_device_bytes(self.instructions[x].shape), 1) for x in starts
        }
        """Of each transfer, by its end."""
        self.needs: dict[int, set[int]] = {}
        """What must still run before each start. `_start_what_is_near` brings it up to date."""
        for start in starts:
            self.needs[start] = editing.upstream([start], self.instructions) - {start}

        self.waiting = list(starts)
        self.running: list[int] = []
        self.picked: set[int] = set()
        self.other_work: list[tuple[int, int]] = []
        """A heap of what was offered and is no marked transfer, by its place in XLA's order."""
        self.picks = self._decide()

    def offer(self, this: int) -> None:
        if this not in self.end_of and this not in self.ends:
            heapq.heappush(self.other_work, (self.place[this], this))

    def pick(self) -> int:
        this = next(self.picks)
        self.picked.add(this)
        if this in self.end_of:
            self.waiting.remove(this)
            self.running.append(this)
        return this

    def _decide(self) -> Iterator[int]:
        """Yields the picks. One decision can make several, such as a start and all it needs."""
        while True:
            yield from self._start_what_is_near()
            work = self._next_work()
            blocking = next(filter(self._blocks_a_start, self.running), None)
            if blocking is not None and (work is None or self._is_overdue(blocking)):
                yield from self._end(blocking)
            elif work is not None:
                if work in self.loops:
                    yield from self._start_before_a_loop()
                yield work
            elif self.running:
                yield from self._end(self.running[0])
            else:
                yield from self._with_needs(self.waiting[0])

    def _next_work(self) -> int | None:
        while self.other_work:
            _, this = self.other_work[0]
            if this not in self.picked:
                return this
            heapq.heappop(self.other_work)
        return None

    def _start_what_is_near(self) -> Iterator[int]:
        """Starts each transfer that needs no slow work, and the start or end of no other."""
        for start in list(self.waiting):
            needs = self.needs[start] = self.needs[start] - self.picked
            if all(needs.isdisjoint(far) for far in (self.slow, self.ends, self.waiting)):
                yield from self._with_needs(start)

    def _start_before_a_loop(self) -> Iterator[int]:
        """A loop hides any transfer, so each that can start first does, whatever work it needs."""
        for start in list(self.waiting):
            needs = self.needs[start] - self.picked
            if needs.isdisjoint(self.ends) and needs.isdisjoint(self.loops):
                yield from self._with_needs(start)

    def _end(self, start: int) -> Iterator[int]:
        self.running.remove(start)
        yield from self._with_needs(self.end_of[start])

    def _with_needs(self, this: int) -> list[int]:
        """Whatever has not run of `this` and all that it needs, in XLA's order."""
        missing = editing.upstream([this], self.instructions) - self.picked
        return sorted(missing, key=self.place.__getitem__)

    def _blocks_a_start(self, running: int) -> bool:
        """Whether a transfer waits for the end of this one, and for no slow work."""
        for start in self.waiting:
            needs = self.needs[start]
            if self.end_of[running] in needs and needs.isdisjoint(self.slow):
                return True
        return False

    def _is_overdue(self, running: int) -> bool:
        """Whether as large a share of the slow work is done as of the bytes, with its own.

        The last slow work is kept for the transfers that this one holds up.
        """
        if len(self.slow - self.picked) == 1 and len(self.slow) > 1:
            return True
        ended = (self.ends & self.picked) | {self.end_of[running]}
        moved = sum(map(self.size.__getitem__, ended))
        passed = sum(map(self.effort.__getitem__, self.slow & self.picked))
        return passed * sum(self.size.values()) >= moved * sum(self.effort.values())


def _device_bytes(shape: Message) -> int:
    if shape.element_type == proto.TUPLE:
        return sum(map(_device_bytes, shape.tuple_shapes))
    return 0 if proto.is_on_host(shape, ()) else proto.nbytes(shape)


def _efforts(
    slow: set[int], instructions: Mapping[int, Message], computations: Mapping[int, Message]
) -> dict[int, int]:
    """The multiplications in each. What is no plain matmul counts as an average one."""
    counts = {x: _multiplications(instructions[x], instructions, computations) for x in slow}
    known = list(filter(None, counts.values())) or [1]
    return {this: count or sum(known) // len(known) for this, count in counts.items()}


def _multiplications(
    i: Message, instructions: Mapping[int, Message], computations: Mapping[int, Message]
) -> int:
    if i.opcode == "fusion":
        inside = {x.id: x for x in computations[i.called_computation_ids[0]].instructions}
        return sum(_multiplications(x, inside, computations) for x in inside.values())
    if i.opcode == "dot":
        axes = i.dot_dimension_numbers.lhs_contracting_dimensions
    elif i.custom_call_target.startswith("__cublas") and (
        found := re.search(rb'"lhs_contracting_dimensions":\[([^]]*)', i.backend_config)
    ):
        axes = map(int, re.findall(rb"\d+", found[1]))
    else:
        return 0
    left, result = instructions[i.operand_ids[0]].shape, (i.shape.tuple_shapes or [i.shape])[0]
    return math.prod(result.dimensions) * math.prod(left.dimensions[axis] for axis in axes)
