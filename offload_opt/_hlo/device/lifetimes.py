"""Moves work that frees device memory to the first place in a GPU's schedule where it can run.

Once a program has a transfer, the latency-hiding scheduler reorders all of it with little regard
for memory. It puts off the weights' gradients, and so keeps the activations of many layers at once.
See `test_separate_layers_do_not_pile_up_activations`.
"""

import collections
import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence

from offload_opt._hlo import editing
from offload_opt._hlo.device.storage import BOOKKEEPING, Buffer, Storage
from offload_opt._hlo.device.usage import Usage
from offload_opt._hlo.proto import Message

_PASSABLE = (*BOOKKEEPING, "conditional", "copy", "copy-done", "copy-start", "fusion")
_NEGLIGIBLE_BYTES = 2**20
_WORTHWHILE = 0.95
"""A new order replaces XLA's only if its peak is below this share of the old one."""


def shorten(module: Message) -> bool:
    """Edits `module`, and says whether it changed."""
    computations = {c.id: c for c in module.computations}
    storage, changed = Storage(module), False
    for computation, order in editing.device_schedules(module):
        usage = Usage(storage, computation, order)
        found = _Scheduler(usage, computations).run(order)
        if usage.peak(found) < _WORTHWHILE * usage.peak(order) - _NEGLIGIBLE_BYTES:
            order[:], changed = found, True
    return changed


class _Scheduler:
    """Keeps XLA's order for all but the urgent. Nothing passes a host call, loop or collective."""

    def __init__(self, usage: Usage, computations: Mapping[int, Message]) -> None:
        self.usage, self.instructions = usage, usage.instructions
        self.slow = {x for x, i in self.instructions.items() if editing.is_slow(i, computations)}
        self.readers: dict[Buffer, set[int]] = collections.defaultdict(set)
        """Those that have not run yet."""
        for this, buffers in usage.reads.items():
            for buffer in buffers:
                self.readers[buffer].add(this)
        self.exposed: set[int] = set()
        """The ends of copies that no slow work has run beside yet."""

    def run(self, order: Sequence[int]) -> list[int]:
        stretches = itertools.groupby(order, self._is_passable)
        return [x for free, stretch in stretches for x in self._sorted(list(stretch), free)]

    def _is_passable(self, this: int) -> bool:
        opcode = self.instructions[this].opcode
        return opcode in _PASSABLE or (opcode == "custom-call" and this in self.slow)

    def _sorted(self, stretch: list[int], free: bool) -> Iterator[int]:
        place = {this: at for at, this in enumerate(stretch)}
        waiting = {x: place.keys() & editing.sources(self.instructions[x]) for x in stretch}
        followers = collections.defaultdict(list)
        for this, earlier in waiting.items():
            for source in earlier:
                followers[source].append(this)
        ready: list[tuple[int, int, int]] = []
        affected = stretch
        while waiting:
            for x in affected:
                if x in waiting and not waiting[x]:
                    heapq.heappush(ready, (self._rank(x) if free else 0, place[x], x))
            this, affected = heapq.heappop(ready)[-1], []
            if waiting.pop(this, None) is not None:
                yield this
                for follower in followers[this]:
                    waiting[follower].remove(this)
                affected = followers[this] + self._ran(this, followers[this])

    def _ran(self, this: int, followers: Sequence[int]) -> list[int]:
        """Returns what may have become urgent."""
        affected = []
        if self.instructions[this].opcode == "copy-start":
            self.exposed.update(followers)
        elif this in self.slow:
            affected, self.exposed = list(self.exposed), set()
        for buffer in self.usage.reads[this]:
            self.readers[buffer].remove(this)
            affected += self.readers[buffer] if len(self.readers[buffer]) == 1 else ()
        return affected

    def _rank(self, this: int) -> int:
        """Quick urgent work goes first, so that a copy starts before the next matmul."""
        return int(this in self.slow) if self._is_urgent(this) else 2

    def _is_urgent(self, this: int) -> bool:
        """True of slow work that saves memory, and of other work that costs none."""
        reads = self.usage.reads[this]
        freed = sum(x.device_bytes for x in reads if len(self.readers[x]) == 1)
        made = sum(x.device_bytes for x in self.usage.makes[this])
        match self.instructions[this].opcode:
            case "conditional":  # What its branches hold is not counted.
                return False
            case "copy-done":
                source = self.usage.makes[self.instructions[this].operand_ids[0]]
                return this not in self.exposed and not any(x.device_bytes for x in source)
            case "copy-start":
                return made < _NEGLIGIBLE_BYTES
        return freed > made if this in self.slow else made - freed < _NEGLIGIBLE_BYTES
