"""Moves work that frees device memory to the first place in a GPU's schedule where it can run.

Once a program has a transfer, the latency-hiding scheduler reorders all of it with little regard
for memory. It puts off the weights' gradients, and so keeps the activations of many layers at once.
See `test_separate_layers_do_not_pile_up_activations`.

    a = forward(x)                a = forward(x)
    b = forward(x)        ->      da = gradient(a)      # frees a before b is made
    da = gradient(a)              b = forward(x)
    db = gradient(b)              db = gradient(b)
"""

import collections
import heapq
import itertools
from collections.abc import Sequence

from offload_opt._hlo import scheduler
from offload_opt._hlo.device.storage import Buffer, Storage, Usage, device_bytes
from offload_opt._hlo.view import BOOKKEEPING, Instruction, Module

_PASSABLE = (*BOOKKEEPING, "conditional", "copy", "copy-done", "copy-start", "fusion")
"""Work may move past these and library matmuls, but not past a host call, loop or collective."""
_FILLING = ("bitcast", "broadcast", "constant", "copy", "fusion", "get-tuple-element")
_NEGLIGIBLE_BYTES = 2**20
_WORTHWHILE = 0.95
"""A new order replaces XLA's only if its peak is below this share of the old one."""
_URGENT_AND_QUICK, _URGENT_AND_SLOW, _NOT_URGENT = range(3)
"""Quick work goes first, so that a copy starts before the next matmul."""

_Order = Sequence[Instruction]


def shorten(module: Module) -> bool:
    """Edits `module`, and says whether it changed."""
    storage, changed = Storage(module), False
    for computation in module.device_computations():
        usage = Usage(storage, computation)
        slow = {i for i in computation.schedule if i.is_slow}
        for reorder in (_reductions_first, _frugal_order):
            old, new = computation.schedule, reorder(usage, computation.schedule, slow)
            if usage.peak(new) < _WORTHWHILE * usage.peak(old) - _NEGLIGIBLE_BYTES:
                computation.schedule, changed = new, True
    return changed


def delay_fills(module: Module) -> None:
    """Makes each array of constants just before it is needed.

    Such an array, like the zeros that a loop starts from, is ready from the first. So a scheduler
    that is waiting for a transfer makes it early. See `test_a_fill_waits_for_its_reader`.
    """
    for computation in module.device_computations():
        fills = set[Instruction]()
        for i in computation.schedule:
            if i.op in _FILLING and fills.issuperset(i.operands):
                fills.add(i)
        computation.schedule = _just_in_time(computation.schedule, fills)


def _just_in_time(order: _Order, late: set[Instruction]) -> list[Instruction]:
    found: dict[Instruction, None] = {}

    def add(i: Instruction) -> None:
        for source in i.sources:
            if source not in found:
                add(source)
        found[i] = None

    for i in sorted(order, key=late.__contains__):
        add(i)
    return list(found)


def _reductions_first(usage: Usage, order: _Order, slow: set[Instruction]) -> list[Instruction]:
    """Runs each reduction of a large array as soon as it can, even past host calls.

    XLA leaves a logged norm for the end of the step, and keeps gradients until then.
    """
    eager = set[Instruction]()
    for i in reversed(order):
        read, made = device_bytes(usage.reads[i]), device_bytes(usage.makes[i])
        if i.op == "fusion" and 0 < made < _NEGLIGIBLE_BYTES <= read and i not in slow:
            eager.add(i)
        if i in eager:
            eager.update(x for x in i.operands if x.op in BOOKKEEPING)
    return scheduler.schedule(order, scheduler.Following([i for i in order if i not in eager]))


def _frugal_order(usage: Usage, order: _Order, slow: set[Instruction]) -> list[Instruction]:
    """Schedules each stretch between the instructions that nothing may pass."""

    def is_passable(i: Instruction) -> bool:
        return i.op in _PASSABLE or (i.op == "custom-call" and i in slow)

    policy, found = _UrgentFirst(usage, order, slow), []
    # What is not passable is a stretch by itself.
    for _, stretch in itertools.groupby(order, lambda i: is_passable(i) or i):
        policy.begin_stretch()
        found += scheduler.schedule(list(stretch), policy)
    return found


class _UrgentFirst:
    """The policy for one stretch after another. It keeps XLA's order for all but the urgent."""

    def __init__(self, usage: Usage, order: _Order, slow: set[Instruction]) -> None:
        self.usage, self.slow = usage, slow
        self.place = {i: at for at, i in enumerate(order)}
        self.readers: dict[Buffer, set[Instruction]] = collections.defaultdict(set)
        """The instructions that have yet to read each buffer. The last of them frees it."""
        for i, buffers in usage.reads.items():
            for buffer in buffers:
                self.readers[buffer].add(i)
        self.ready: set[Instruction] = set()
        self.queue: list[tuple[int, int, Instruction]] = []
        """By rank and place. One that becomes urgent is entered again, ahead of its old entry."""
        self.exposed: set[Instruction] = set()
        """The ends of this stretch's copies that no slow work has run beside yet."""

    def begin_stretch(self) -> None:
        self.exposed.clear()

    def offer(self, i: Instruction) -> None:
        self.ready.add(i)
        rank = _NOT_URGENT
        if self._is_urgent(i):
            rank = _URGENT_AND_SLOW if i in self.slow else _URGENT_AND_QUICK
        heapq.heappush(self.queue, (rank, self.place[i], i))

    def pick(self) -> Instruction:
        _, _, i = heapq.heappop(self.queue)
        while i not in self.ready:  # The old entry of one that has run.
            _, _, i = heapq.heappop(self.queue)
        self.ready.remove(i)

        maybe_urgent = set[Instruction]()
        for buffer in self.usage.reads[i]:
            self.readers[buffer].remove(i)
            if len(self.readers[buffer]) == 1:
                maybe_urgent |= self.readers[buffer]
        if i.op == "copy-start" and i.done:
            self.exposed.add(i.done)
        elif i in self.slow:
            maybe_urgent |= self.exposed
            self.exposed.clear()
        for other in self.ready & maybe_urgent:
            self.offer(other)
        return i

    def _is_urgent(self, i: Instruction) -> bool:
        """True of slow work that saves memory, and of other work that costs none."""
        freed = device_bytes(x for x in self.usage.reads[i] if len(self.readers[x]) == 1)
        made = device_bytes(self.usage.makes[i])
        match i.op:
            case "conditional":  # What its branches hold is not counted.
                return False
            case "copy-done":  # Only the end of a copy to the host frees anything.
                is_fetch = device_bytes(self.usage.makes[i.operands[0]]) > 0
                return not is_fetch and i not in self.exposed
            case "copy-start":
                return made < _NEGLIGIBLE_BYTES
        return freed > made if i in self.slow else made - freed < _NEGLIGIBLE_BYTES
