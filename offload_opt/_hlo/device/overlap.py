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
from collections.abc import Iterator, Sequence

from offload_opt._hlo import cost, editing, proto, scheduler
from offload_opt._hlo.device import hazards
from offload_opt._hlo.device.storage import Storage
from offload_opt._hlo.view import Instruction, Module


def give_fetches_buffers(module: Module) -> bool:
    """Lets a marked fetch start while the buffer that it was to fill is still being read.

    It gets a buffer of its own, and a copy on the device then fills the old one. Edits `module`,
    and says whether it changed.
    """
    storage, changed = Storage(module), False
    for computation in module.device_computations():
        accesses, fetches = storage.accesses(computation), []
        for start in hazards.waits(storage, computation):
            done, is_in_place = accesses[start].end, accesses[start].reads & accesses[start].writes
            is_fetch = not (done.shape.is_tuple or done.shape.on_host or is_in_place)
            if is_fetch and _rank(start) is not None:
                fetches.append(done)
        for done in fetches:
            _copy_result(done)
            changed = True
        editing.sort(computation)
    return changed


def _copy_result(done: Instruction) -> None:
    computation, readers = done.parent, list(done.users)
    copy = editing.add(computation, f"{done.name}.copy", "copy", done.shape, [done])
    for reader in readers:
        reader.set_operands([copy if x is done else x for x in reader.operands])
    if computation.root is done:
        computation.root = copy
    computation.schedule.insert(computation.schedule.index(done) + 1, copy)


def reorder(module: Module) -> bool:
    """Edits `module`, and says whether it changed."""
    changed = False
    for computation in module.device_computations():
        ranks = {i: rank for i in computation.schedule if (rank := _rank(i)) is not None}
        if ranks:
            # Within a rank, the transfers keep XLA's order.
            starts = sorted(ranks, key=ranks.__getitem__)
            # A host call that sends only scalars must not queue behind large copies.
            starts.sort(key=lambda x: not (x.is_host_call and _sends_no_array(x)))
            policy = _EarlyStartsLateEnds(computation.schedule, starts)
            computation.schedule, changed = scheduler.schedule(computation.schedule, policy), True
    return changed


def forbid_recomputation(module: Module) -> None:
    """XLA counts host arrays that a loop carries against the device, and then recomputes matmuls
    to save memory that is not short. It leaves alone an instruction with a control dependency.

    See `test_no_matmul_is_recomputed`.
    """
    for computation in filter(lambda x: x.schedule, module.computations):
        kernels = [i for i in computation.schedule if i.op in ("custom-call", "fusion")]
        for earlier, later in itertools.pairwise(kernels):
            if earlier not in later.waits_for:
                later.waits_for.append(earlier)
        editing.sort(computation)


def _rank(start: Instruction) -> int | None:
    """None unless this starts a marked transfer."""
    if start.op not in ("async-start", "copy-start"):
        return None
    # A host call has the mark itself. A copy has it on a barrier before it, or else shares that of
    # the host call whose result it sends back.
    bearers = [start]
    for operand in start.operands:
        while operand.op in ("bitcast", "copy"):
            operand = operand.operands[0]
        if operand.op == "opt-barrier":
            bearers.append(operand)
        elif not start.is_host_call and (call := _call_that_returns(operand)):
            bearers.append(call)
    for bearer in bearers:
        if rank := bearer.mark(proto.OVERLAP_MARK):
            return int(rank)
    return None


def _call_that_returns(array: Instruction) -> Instruction | None:
    """The start of the host call that brings this array to the device, if one does."""
    done = array.operands[0] if array.op == "get-tuple-element" else array
    if done.op != "async-done" or any(x.on_host or not x.dims for x in array.results):
        return None
    return done.operands[0] if done.operands[0].is_host_call else None


class _EarlyStartsLateEnds:
    """The policy. It keeps XLA's order for all but the transfers, since that order saves memory.

    A transfer is waiting until it starts, and then running. Its end is put off until nothing else
    is ready, or until it holds up another transfer and has had its share of the slow work.
    """

    def __init__(self, order: Sequence[Instruction], starts: Sequence[Instruction]) -> None:
        self.place = {i: at for at, i in enumerate(order)}
        self.effort = _efforts([i for i in order if i.is_slow])
        self.slow = set(self.effort)
        self.loops = {i for i in order if i.op == "while"}

        self.end_of = {start: start.done or start for start in starts}
        self.ends = set(self.end_of.values())
        self.needs = {start: scheduler.upstream(start.sources) for start in starts}
        """What must still run before each start. `_start_what_is_near` brings it up to date."""
        self.size = {self.end_of[start]: _size(start) for start in self._in_a_row(starts)}
        """By its end, of each transfer that takes a share of the slow work."""

        self.waiting = list(starts)
        self.running: list[Instruction] = []
        self.picked: set[Instruction] = set()
        self.other_work: list[tuple[int, Instruction]] = []
        """A heap of what was offered and is no marked transfer, by its place in XLA's order."""
        self.picks = self._decide()

    def _in_a_row(self, starts: Sequence[Instruction]) -> Sequence[Instruction]:
        """Leaves out the copies to the host that can run beside later fetches and host calls.

        The link carries both directions at once. So if no fetch waits for another transfer, what
        is sent adds only the time of its largest part that one fetch holds up.
        """
        fetches = [x for x in starts if x.is_host_call or _sends_no_array(x)]
        if not fetches or any(self.needs[fetch] & self.ends for fetch in fetches):
            return starts
        held_up = ([x for x in starts if self.end_of[y] in self.needs[x]] for y in fetches)
        return fetches + max(held_up, key=lambda sends: sum(map(_size, sends)))

    def offer(self, i: Instruction) -> None:
        if i not in self.end_of and i not in self.ends:
            heapq.heappush(self.other_work, (self.place[i], i))

    def pick(self) -> Instruction:
        i = next(self.picks)
        self.picked.add(i)
        if i in self.end_of:
            self.waiting.remove(i)
            self.running.append(i)
        return i

    def _decide(self) -> Iterator[Instruction]:
        """Yields the picks. One decision can make several, such as a start and all it needs."""
        while True:
            yield from self._start_what_is_near()
            work = self._next_work()
            blocking = next(filter(self._blocks_a_start, self.running), None)
            if blocking is not None and self._is_overdue(blocking):
                yield from self._end(blocking)
            elif work is not None:
                if work in self.loops:
                    yield from self._start_before_a_loop()
                yield work
            elif self.running:
                yield from self._end(self._most_needed(blocking))
            else:
                yield from self._with_needs(self.waiting[0])

    def _next_work(self) -> Instruction | None:
        while self.other_work:
            _, i = self.other_work[0]
            if i not in self.picked:
                return i
            heapq.heappop(self.other_work)
        return None

    def _most_needed(self, blocking: Instruction | None) -> Instruction:
        """The running transfer that holds up the next loop, or else `blocking`, or the oldest."""
        upcoming = sorted(self.slow - self.picked, key=self.place.__getitem__)[:1]
        needs = scheduler.upstream(self.loops.intersection(upcoming))
        otherwise = self.running[0] if blocking is None else blocking
        return next((x for x in self.running if self.end_of[x] in needs), otherwise)

    def _start_what_is_near(self) -> Iterator[Instruction]:
        """Starts each transfer that needs no slow work, and the start or end of no other."""
        for start in list(self.waiting):
            needs = self.needs[start] = self.needs[start] - self.picked
            if all(needs.isdisjoint(far) for far in (self.slow, self.ends, self.waiting)):
                yield from self._with_needs(start)

    def _start_before_a_loop(self) -> Iterator[Instruction]:
        """A loop hides any transfer, so each that can start first does, whatever work it needs."""
        for start in list(self.waiting):
            needs = self.needs[start] - self.picked
            if needs.isdisjoint(self.ends) and needs.isdisjoint(self.loops):
                yield from self._with_needs(start)

    def _end(self, start: Instruction) -> Iterator[Instruction]:
        self.running.remove(start)
        yield from self._with_needs(self.end_of[start])

    def _with_needs(self, i: Instruction) -> list[Instruction]:
        """Whatever has not run of `i` and all that it needs, in XLA's order."""
        missing = scheduler.upstream([i]) - self.picked
        return sorted(missing, key=self.place.__getitem__)

    def _blocks_a_start(self, running: Instruction) -> bool:
        """Whether a transfer waits for the end of this one, and for no slow work."""
        for start in self.waiting:
            needs = self.needs[start]
            if self.end_of[running] in needs and needs.isdisjoint(self.slow):
                return True
        return False

    def _is_overdue(self, running: Instruction) -> bool:
        """Whether as large a share of the slow work is done as of the bytes, with its own.

        The last slow work is kept for the transfers that this one holds up.
        """
        if len(self.slow - self.picked) == 1 and len(self.slow) > 1:
            return True
        ended = (self.ends & self.picked) | {self.end_of[running]}
        moved = sum(self.size.get(end, 0) for end in ended)
        passed = sum(map(self.effort.__getitem__, self.slow & self.picked))
        return passed * sum(self.size.values()) >= moved * sum(self.effort.values())


def _sends_no_array(start: Instruction) -> bool:
    return all(x.on_host or not x.dims for operand in start.operands for x in operand.results)


def _size(start: Instruction) -> int:
    return max(sum(array.device_bytes for array in start.results), 1)


def _efforts(slow: Sequence[Instruction]) -> dict[Instruction, int]:
    """The multiplications in each. What is no plain matmul counts as an average one."""
    counts = {i: 0 if i.is_hand_written else cost.flops(i) // 2 for i in slow}
    known = list(filter(None, counts.values())) or [1]
    return {i: count or sum(known) // len(known) for i, count in counts.items()}
