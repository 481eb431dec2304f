"""A program: every op that will be staged, in order, with nothing left to decide."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

from offload_opt._compat import Array, Shape
from offload_opt._compiler.ir.graph import Names, Node, Value, indented
from offload_opt._compiler.ir.schedule import Loop, Pieces, Region
from offload_opt._compiler.ir.update import Slab, Update

Marks = Mapping[str, str]
"""The XLA metadata that offers an instruction to our pass."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Slot:
    """One staged array: a value in one memory, after some ops. It is defined once."""

    value: Value
    on_host: bool = False

    def twin(self) -> Slot:
        """A slot for a later version of the same array."""
        return Slot(self.value, self.on_host)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One that works on a slab takes the loop's index as its last input."""

    inputs: Sequence[Slot]
    outputs: Sequence[Slot]

    @property
    def label(self) -> str:
        match self:
            case Compute() | Nested():
                return self.node.name
            case Apply():
                return self.name
            case Wait():
                return f"wait[{self.holds}]"
            case HostCall():
                return str(self.region)
            case Repeat():
                return f"repeat[{self.loop.count}]"
            case PieceLoop():
                return str(self.pieces)
        return type(self).__name__.lower()


@dataclasses.dataclass(frozen=True, eq=False)
class Compute(Op):
    """One node, on the device."""

    node: Node


@dataclasses.dataclass(frozen=True, eq=False)
class Apply(Op):
    """A cast, a slice or a hint, which gives one array and moves nothing over the link."""

    name: str
    fn: Callable[..., Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Wait(Op):
    """Returns its first inputs, once the others exist."""

    holds: Literal["readers", "maker", "merging"]
    """What it holds back: their readers, the work that makes them, or only XLA, from merging the
    host call that reads them with the one that makes the others."""


@dataclasses.dataclass(frozen=True, eq=False)
class Outbound(Op):
    """A device array as it should cross the link."""

    dtype: np.dtype | None = None
    row_major: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Pin(Op):
    """Returns its first input, sharded like the second. With no second, XLA may choose."""

    slab: Slab | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Write(Op):
    """Returns its second input with the first as one slab of it. Both are in one memory."""

    slab: Slab


@dataclasses.dataclass(frozen=True, eq=False)
class Overwrite(Op):
    """Returns the first half of its inputs, in the buffers of the second half."""

    marks: Marks


class Crossing(Op):
    """An op that moves arrays between the two memories."""


@dataclasses.dataclass(frozen=True, eq=False)
class Fetch(Crossing):
    """Copies an array, or a slab of one, from host memory to the device."""

    slab: Slab | None
    marks: Marks


@dataclasses.dataclass(frozen=True, eq=False)
class Store(Crossing):
    """Copies an array to host memory. A slab goes into the second input, which is returned."""

    slab: Slab | None
    marks: Marks


@dataclasses.dataclass(frozen=True, eq=False)
class HostCall(Crossing):
    """Its outputs are the region's results for the host, and then those for the device."""

    region: Region
    slabs: Mapping[Value, Slab]
    """The region's inputs that arrive whole, and are sliced on the host."""
    tiled: frozenset[Shape]
    """Arrays of these shapes arrive and leave viewed as tiles."""
    marks: Marks
    expendable: frozenset[Value]
    """The device operands whose buffers our XLA pass may give to results."""


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat(Crossing):
    """Runs the program of one turn for each piece of some large leaves."""

    loop: Loop
    bodies: Sequence[Program]


@dataclasses.dataclass(frozen=True, eq=False)
class PieceLoop(Crossing):
    """A TPU's loop over the pieces of one large leaf."""

    pieces: Pieces
    marks: Marks


@dataclasses.dataclass(frozen=True, eq=False)
class Nested(Op):
    """Control flow with programs as bodies, or a marker with one program.

    Each body takes its own operands, and then the last `shared` inputs.
    """

    node: Node
    bodies: Sequence[Program]
    shared: int = 0


def bodies_of(op: Op) -> Sequence[Program]:
    return op.bodies if isinstance(op, Nested | Repeat) else ()


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """Why a stack of gradients, or of host weights, still exists whole."""

    array: Value
    node: Node
    reason: str
    remedy: str = ""
    kind: str = "stacked gradients"
    is_unwanted: bool = False
    """Whether the user asked to keep it off the device."""
    parked: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    inputs: Sequence[Slot]
    ops: Sequence[Op]
    outputs: Sequence[Slot]
    update: Update | None = None
    """What it was compiled from, unless it is a step."""
    obstacles: Sequence[Obstacle] = ()
    """For a step."""

    def without_dead_ops(self) -> Program:
        needed, live = set(self.outputs), []
        for op in reversed(self.ops):
            has_effects = isinstance(op, Compute | Nested) and op.node.eqn.effects
            if has_effects or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                live.append(op)
        return dataclasses.replace(self, ops=live[::-1])

    def __str__(self) -> str:
        names, versions, seen = Names(), dict[Slot, int](), dict[tuple[Value, bool], int]()

        def name(slot: Slot) -> str:
            """A star marks host memory, and a number after a dot a later version of a value."""
            if slot not in versions:
                key = slot.value, slot.on_host
                versions[slot] = seen[key] = seen.get(key, -1) + 1
            version = f".{versions[slot]}" if versions[slot] and not slot.value.literal else ""
            return names.of(slot.value) + version + "*" * slot.on_host

        def show(slots: Iterable[Slot]) -> str:
            return " ".join(map(name, slots))

        lines = [f"in {show(self.inputs)}"]
        for op in self.ops:
            operands = show(op.inputs)
            lines.append(f"{show(op.outputs)} = {op.label} {operands}".strip())
            for body in bodies_of(op):
                lines += indented(body)
        return "\n".join([*lines, f"out {show(self.outputs)}"])
