"""A scheduled program: what `schedule` gives, `emit` runs and `explain` describes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from offload_opt._compiler.graph import Graph, Node, Value
from offload_opt._compiler.place import Ports


@dataclasses.dataclass(frozen=True)
class Region:
    """One host call. A value that both sides need is in both lists of results."""

    nodes: list[Node]
    inputs: list[Value]
    to_host: list[Value]
    to_device: list[Value]
    buffers: dict[Value, Value | None]
    """For results that stay on the host, the state that each replaces."""
    narrowed: dict[Value, Any]
    """The values that cross the link in a narrower type, and that type."""
    anchors: dict[Value, Value]
    """For operands and results, a host operand of the same leaf, whose sharding they take."""
    guarded: set[Value]
    """The results that XLA might simplify to an operand."""

    def link_bytes(self, value: Value) -> int:
        narrow = self.narrowed.get(value)
        return value.nbytes if narrow is None else value.size * narrow.itemsize


@dataclasses.dataclass(frozen=True)
class Control:
    """Control flow on the device, with programs of its own as bodies."""

    node: Node
    ports: Ports
    bodies: list[Program]


@dataclasses.dataclass(frozen=True)
class Pieces:
    """Elementwise work on one large leaf, done in a loop over slices of it."""

    inputs: list[Value]
    ports: Ports
    buffers: dict[Value, Value | None]
    """Each result, and the input whose memory it overwrites."""
    order: tuple[int, ...]
    """The leaf's axes as they are stored."""
    view: tuple[int, ...]
    """Its shape in that order, with one axis split in three: shards, pieces, rows of a piece."""
    axis: int
    """The axis of `view` that counts pieces."""
    nodes: list[Node]
    steps: list[Step] | None
    """The same work around one region, for TPUs. A GPU region would copy the whole leaf on
    every turn, so there, and where this is None, the slices are streamed through the device."""


@dataclasses.dataclass(frozen=True)
class Store:
    """Sends a device value to host memory."""

    value: Value


Step = Node | Region | Control | Pieces | Store


@dataclasses.dataclass(frozen=True)
class Group:
    """Work that is in flight together. Its transfers wait for an earlier group's `results`."""

    steps: list[Step]
    results: list[Value]
    """Empty for work that moves nothing, which neither waits nor is waited for."""
    hosted: bool = False
    """Groups with host calls wait for each other, and so do those without: the two overlap."""
    window: int = 1
    """How many groups back that earlier one is."""
    share: float = 1.0
    """Its part of all leaves, by bytes. Work in a loop over pieces counts as all."""
    upcoming: tuple[Value, ...] = ()
    """Inputs that the caller computes next. Until then it may still read what this group
    replaces, so results wait for them; otherwise XLA would keep a copy of the old value."""
    overdue: tuple[Value, ...] = ()
    """Small inputs that should exist by now. Left for later, each keeps its operands alive."""


@dataclasses.dataclass(frozen=True)
class Program:
    graph: Graph
    ports: Ports
    groups: list[Group]

    def steps(self) -> Iterator[Step]:
        for group in self.groups:
            yield from group.steps

    def __str__(self) -> str:
        return "\n".join(
            f"group {number}: " + "; ".join(map(_describe, group.steps))
            for number, group in enumerate(self.groups)
        )


def _describe(step: Step) -> str:
    match step:
        case Node():
            return step.name
        case Region():
            return f"host({' '.join(node.name for node in step.nodes)})"
        case Control():
            return f"{step.node.name}({' | '.join(map(str, step.bodies))})"
        case Pieces():
            inner = "; ".join(map(_describe, step.steps or step.nodes))
            return f"{step.view[step.axis]} pieces({inner})"
        case Store():
            return "store"
