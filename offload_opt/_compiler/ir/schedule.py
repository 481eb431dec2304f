"""A schedule: an update's work in groups, which are in flight one or two at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from offload_opt._compat import Shape
from offload_opt._compiler.ir.graph import Node, Value, indented
from offload_opt._compiler.ir.update import Ports, Update


@dataclasses.dataclass(frozen=True)
class Region:
    """One host call. A value that both sides need is in both lists of results."""

    nodes: list[Node]
    inputs: list[Value]
    to_host: list[Value]
    to_device: list[Value]
    buffers: dict[Value, Value | None]
    """For results that stay on the host, the state that each replaces."""
    narrowed: dict[Value, np.dtype]
    """The values that cross the link in a narrower type, and that type."""
    state: list[Value]
    """The inputs that are in host memory."""
    state_of: dict[Value, Value]
    """For inputs and results, the state of the same leaf, whose sharding they take."""
    guarded: set[Value]
    """The results that XLA might simplify to an operand."""

    def link_bytes(self, value: Value) -> int:
        narrow = self.narrowed.get(value)
        return value.nbytes if narrow is None else value.size * narrow.itemsize

    def takes_layout_hint(self, value: Value, widest: int) -> bool:
        """Whether the elements of this operand cross the link in at most `widest` bytes."""
        return self.link_bytes(value) <= widest * value.size

    def __str__(self) -> str:
        return f"host({' '.join(node.name for node in self.nodes)})"


@dataclasses.dataclass(frozen=True)
class Control:
    """Control flow on the device, with schedules as bodies."""

    node: Node
    ports: Ports
    bodies: list[Schedule]

    def __str__(self) -> str:
        return "\n".join([self.node.name, *(line for x in self.bodies for line in indented(x))])


@dataclasses.dataclass(frozen=True)
class Pieces:
    """Elementwise work on one large leaf, done in a loop over slices of it."""

    inputs: list[Value]
    ports: Ports
    buffers: dict[Value, Value | None]
    """Each result, and the input whose memory it overwrites."""
    order: tuple[int, ...]
    """The leaf's axes as they are stored."""
    view: Shape
    """Its shape in that order, with one axis divided in three: shards, pieces, rows of a piece."""
    axis: int
    """The axis of `view` that counts pieces."""
    nodes: list[Node]
    hosted: Sequence[Node | Region] | None = None
    """The same work around one region. If None, the slices are streamed through the device."""
    tiled: bool = False
    """Whether that region sees its arrays as tiles."""
    row_major: Sequence[Value] = ()
    """The operands of that region that the device lays out first."""

    def __str__(self) -> str:
        return f"{self.view[self.axis]} pieces({_describe(self.hosted or self.nodes)})"


@dataclasses.dataclass(frozen=True)
class Loop:
    """Elementwise work on large leaves. Each turn is an update of its own, on a piece of each."""

    inputs: list[Value]
    ports: Ports
    buffers: dict[Value, Value | None]
    """Each result, and the input whose memory it overwrites."""
    totals: list[Node]
    """Reductions to a scalar. Their results follow the others, and each turn gives a part."""
    views: dict[Value, Shape]
    """The shape that each array is cut in."""
    state_of: dict[Value, Value]
    """For device inputs and results, the host input of the same leaf that each is sharded like."""
    count: int
    turn: Schedule
    """It takes the index, `inputs`, and a new array for each result without a buffer."""

    def __str__(self) -> str:
        return "\n".join([f"{self.count} turns", *indented(self.turn)])


Work = Node | Region | Control | Pieces | Loop


@dataclasses.dataclass(frozen=True)
class Group:
    """Work that is in flight together. Its transfers wait for an earlier group's `results`."""

    work: list[Work]
    results: list[Value]
    """Empty for work that moves nothing, which neither waits nor is waited for."""
    hosted: bool = False
    """Groups with host calls wait for each other, and so do those without: the two overlap."""
    in_flight: int = 1
    """How many groups may run at once with it as the last, and so how far back that one is."""
    share: float = 1.0
    """Its part of all leaves, by bytes. Work in a loop over pieces counts as all."""
    next_inputs: tuple[Value, ...] = ()
    """Inputs that the caller computes next. Until then it may still read what this group
    replaces, so results wait for them; otherwise XLA would keep a copy of the old value."""
    small_inputs: tuple[Value, ...] = ()
    """Small inputs that should exist by now. Left for later, each keeps its operands alive."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    update: Update
    groups: list[Group]
    sent: set[Value]
    """If the device makes one of these, it goes to host memory at once."""

    def __str__(self) -> str:
        return "\n".join(f"group {n}: {_describe(g.work)}" for n, g in enumerate(self.groups))


def _describe(work: Sequence[Work]) -> str:
    return "; ".join(x.name if isinstance(x, Node) else str(x) for x in work)
