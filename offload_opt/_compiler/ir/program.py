"""A program: every step that will be staged, in order, with nothing left to decide."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from offload_opt._compat import Array, Shape
from offload_opt._compiler.ir.graph import Names, Node, Value, indented
from offload_opt._compiler.ir.schedule import Pieces, Region

if TYPE_CHECKING:
    from offload_opt._compiler.step.layers import Obstacle


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Slot:
    """One staged array: a value in one memory, after some steps. It is defined once."""

    value: Value
    on_host: bool = False


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Step:
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]

    @property
    def label(self) -> str:
        return type(self).__name__.lower()


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Compute(Step):
    """One node, on the device."""

    node: Node

    @property
    def label(self) -> str:
        return self.node.name


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Fetch(Step):
    """Copies an array from host memory to the device."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Store(Step):
    """Copies an array from the device to host memory."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Wait(Step):
    """Returns its first inputs, once the others exist."""

    holds: Literal["readers", "maker", "merging"]
    """What it holds back: their readers, the work that makes them, or only XLA, from merging the
    host call that reads them with the one that makes the others."""

    @property
    def label(self) -> str:
        return f"wait[{self.holds}]"


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Overwrite(Step):
    """Returns the first half of its inputs, in the buffers of the second half."""

    offered: bool
    """To our XLA pass, which can then make the copy unnecessary."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Apply(Step):
    """A cast, a view or a hint, which gives one array and moves nothing over the link."""

    name: str
    fn: Callable[..., Array]

    @property
    def label(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class HostCall(Step):
    """Its outputs are the region's results for the host, and then those for the device."""

    region: Region
    tiled: frozenset[Shape]
    """Arrays of these shapes arrive and leave viewed as tiles."""
    marks: Mapping[str, str]
    """The XLA metadata that offers it to our pass."""
    sliced: Mapping[Value, int]
    """Inputs that arrive whole, and the axis to slice. The index is then the last operand."""

    @property
    def label(self) -> str:
        return str(self.region)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class PieceLoop(Step):
    pieces: Pieces
    tiled: bool
    row_major: frozenset[Value]
    """The operands of its region that the device lays out first."""
    marks: Mapping[str, str]

    @property
    def label(self) -> str:
        return str(self.pieces)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Repeat(Step):
    """Runs a program that takes an index and then the inputs. Its results replace some of them."""

    bodies: Sequence[Program]
    turns: int
    replaced: Sequence[int]

    @property
    def label(self) -> str:
        return f"repeat[{self.turns}]"


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Nested(Step):
    """Control flow with programs as bodies, or a marker with one program.

    Each body takes its own operands, and then the last `shared` inputs.
    """

    node: Node
    bodies: Sequence[Program]
    shared: int = 0

    @property
    def label(self) -> str:
        return self.node.name


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    inputs: Sequence[Slot]
    steps: Sequence[Step]
    outputs: Sequence[Slot]
    notes: Sequence[Obstacle] = ()
    """For a whole step: why some stacked gradients exist whole."""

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
        for step in self.steps:
            operands = show(step.inputs)
            lines.append(f"{show(step.outputs)} = {step.label} {operands}".strip())
            for body in step.bodies if isinstance(step, Nested | Repeat) else ():
                lines += indented(body)
        return "\n".join([*lines, f"out {show(self.outputs)}"])


def without_dead_steps(program: Program) -> Program:
    needed, live = set(program.outputs), []
    for step in reversed(program.steps):
        if not needed.isdisjoint(step.outputs) or _has_effects(step):
            needed.update(step.inputs)
            live.append(step)
    return Program(program.inputs, live[::-1], program.outputs)


def _has_effects(step: Step) -> bool:
    return isinstance(step, Compute | Nested) and bool(step.node.eqn.effects)
