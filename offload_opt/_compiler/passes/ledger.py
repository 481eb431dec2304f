"""What the order pass has written so far, and the moves and waits that it builds from."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from offload_opt._backends.record import Backend
from offload_opt._compat import Array
from offload_opt._compiler.analysis import slicing
from offload_opt._compiler.ir import Slab, Value
from offload_opt._compiler.ir import program as ops
from offload_opt._compiler.ir.program import Marks, Slot
from offload_opt._compiler.ir.schedule import Loop, Pieces, Schedule


class Ledger:
    """The ops so far, and the latest slot of each value on each side of the link."""

    def __init__(self, schedule: Schedule, backend: Backend) -> None:
        self.update, self.sent, self.backend = schedule.update, schedule.sent, backend
        self.ops: list[ops.Op] = []
        self.host: dict[Value, Slot] = {}
        self.device: dict[Value, Slot] = {}
        self.given: dict[Value, Slot] = {}
        self.slabs: dict[Slot, Slab] = {}
        """The slots that hold a whole array in place of one slab."""
        self.targets: dict[Value, Slot] = {}
        """For each result that is a slab, the array that it is first written into."""
        self._take_inputs()
        self.follows = [self.given[value] for value in self.update.follows]
        self._ranks = itertools.count()

        # The rest is set anew for each group.
        self.overlapping = False
        """Whether our XLA pass should start its transfers early and end them late."""
        self.earlier: list[Slot] = []
        """What its transfers wait for."""
        self.beside: list[Slot] = []
        """The results of a group whose host calls may still be running."""
        self.next_inputs: Sequence[Value] = ()

    def _take_inputs(self) -> None:
        update, turn = self.update, self.update.turn
        for value, is_state in zip(update.graph.inputs, update.ports.inputs, strict=True):
            slab = turn.slabs.get(value) if turn else None
            slot = Slot(slab.whole if slab else value, value in update.facts.on_host)
            self.given[value] = slot
            if slab:
                self.slabs[slot] = slab
            # State that is typed as device memory still counts as the host's: a region takes it
            # from wherever it really is.
            (self.host if is_state or slot.on_host else self.device)[value] = slot
        for result, target in zip(update.graph.outputs, turn.writes if turn else (), strict=False):
            self.targets.setdefault(result, self.given[target])

    @property
    def index(self) -> Slot:
        assert self.update.turn is not None
        return self.given[self.update.turn.index]

    def add(self, op: ops.Op) -> None:
        self.ops.append(op)
        self.define(op.outputs)

    def define(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            (self.host if slot.on_host else self.device)[slot.value] = slot

    def read(self, value: Value, on_host: bool) -> Slot:
        """`value` on one side of the link. It crosses now, unless it has before."""
        if value not in self.host and value not in self.device:
            self.device[value] = self.apply("constant", jnp.asarray, Slot(value))
        if on_host:
            slot = self.host.get(value) or self.device[value]
            self.host[value] = slot if slot.on_host else self.store(slot, self.targets.get(value))
            return self.host[value]
        if value not in self.device:
            (source,) = self.wait([self.host[value]], self.precursors())
            slab = self.slabs.get(source)
            inputs = [source, self.index] if slab else [source]
            self.add(ops.Fetch(inputs, [Slot(value)], slab, self.overlap_marks()))
        elif slab := self.slabs.get(self.device[value]):
            cut = functools.partial(slicing.read, axis=slab.axis, count=slab.count)
            self.add(ops.Apply([self.device[value], self.index], [Slot(value)], "slice", cut))
        return self.device[value]

    def send_off(self, values: Sequence[Value]) -> None:
        for value in filter(self.sent.__contains__, values):
            self.read(value, True)

    def store(self, slot: Slot, whole: Slot | None, **form: Any) -> Slot:
        """A host copy of `slot`, or the host array `whole` with `slot` as a slab of it."""
        inputs, stored = [self.outbound(slot, **form)], Slot(slot.value, True)
        if whole:
            inputs, stored = [*inputs, whole, self.index], self.twin(whole)
        self.ops.append(ops.Store(inputs, [stored], self.slabs.get(stored), self.overlap_marks()))
        return stored

    def written(self, slot: Slot, whole: Slot | None) -> Slot:
        """`whole` with the slab `slot` in it, or `slot` if there is no such array."""
        if whole is None:
            return slot
        result = self.twin(whole)
        self.ops.append(ops.Write([slot, whole, self.index], [result], self.slabs[whole]))
        return result

    def outbound(self, slot: Slot, **form: Any) -> Slot:
        self.ops.append(ops.Outbound([slot], [result := self.twin(slot)], **form))
        return result

    def overlap_marks(self) -> Marks:
        """For the next transfer. Our XLA pass starts them in the order of these calls."""
        return self.backend.overlap_marks(next(self._ranks)) if self.overlapping else {}

    def apply(self, name: str, fn: Callable[..., Array], slot: Slot, *others: Slot) -> Slot:
        self.ops.append(ops.Apply([slot, *others], [result := self.twin(slot)], name, fn))
        return result

    def twin(self, slot: Slot) -> Slot:
        later = slot.twin()
        if slot in self.slabs:
            self.slabs[later] = self.slabs[slot]
        return later

    def hold(self, holds: Any, slots: Sequence[Slot], earlier: Sequence[Slot]) -> list[Slot]:
        """`slots` behind a `Wait` for `earlier`."""
        if not (slots and earlier):
            return list(slots)
        held = list(map(self.twin, slots))
        self.ops.append(ops.Wait([*slots, *earlier], held, holds))
        return held

    def wait(self, operands: list[Slot], also: Sequence[Slot] = ()) -> list[Slot]:
        """Holds back whatever reads `operands`, through one of them: a device array if any."""
        if not operands:
            return operands
        ranks = [(not slot.value.shape, slot.on_host) for slot in operands]
        at = ranks.index(min(ranks))
        held = self.hold("readers", [operands[at]], [*self.earlier, *also])
        return [*operands[:at], *self.hold("merging", held, self.beside), *operands[at + 1 :]]

    def made_late(self, value: Value) -> Slot:
        """`value` on the device, where it is not even computed until the group may start."""
        slot = self.read(value, False)
        if self.backend.computes_ahead and value.shape and self.next_inputs:
            (slot,) = self.hold("maker", [slot], self.earlier)
        return slot

    def precursors(self) -> list[Slot]:
        known = self.update.precursors
        return [self.given[known[value]] for value in self.next_inputs if value in known]

    def around_a_loop(self, loop: Loop | Pieces) -> tuple[list[Slot], list[Slot]]:
        """Its operands, which wait until the caller has stopped reading them, and its arrays."""
        operands = list(map(self.read, loop.inputs, loop.ports.inputs))
        operands = list(map(self.outbound, operands))
        following = self.precursors() or [self.read(value, False) for value in self.next_inputs]
        return self.wait(operands, following), list(map(Slot, loop.buffers, loop.ports.outputs))
