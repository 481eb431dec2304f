"""A flat data-flow graph: what tracing gives and what the passes read."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """One array. Values are equal only to themselves."""

    aval: Any
    name: str = ""
    constant: Any = None
    literal: bool = False
    """A scalar constant that can be written into any code, so it never crosses the link."""
    kept: bool = False
    """The caller still needs this input, so its buffer cannot take a result."""
    exact: bool = False
    """It holds weights, so it never crosses the link in a narrower type."""

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return getattr(getattr(self.aval, "dtype", None), "itemsize", 0)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def twin(self) -> Value:
        """A new value of the same type and role."""
        return Value(self.aval, self.name, kept=self.kept, exact=self.exact)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One primitive. `cond`, `while` and `scan` have `bodies`, which replace their jaxprs."""

    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    bodies: tuple[Graph, ...] = ()

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def values(self) -> list[Value]:
        return self.inputs + self.outputs


@dataclasses.dataclass(eq=False, slots=True)
class Graph:
    """Nodes in an order that can run."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def walk(self) -> Iterator[Node]:
        """Every node, with those of nested bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def __str__(self) -> str:
        numbers: dict[Value, int] = {}

        def show(values: Iterable[Value]) -> str:
            return " ".join(f"v{numbers.setdefault(v, len(numbers))}" for v in values)

        lines = [f"in {show(self.inputs)}"]
        for node in self.nodes:
            lines.append(f"{show(node.outputs)} = {node.name} {show(node.inputs)}")
            lines += [f"  {line}" for body in node.bodies for line in str(body).splitlines()]
        return "\n".join([*lines, f"out {show(self.outputs)}"])


def free_values(nodes: Sequence[Node]) -> list[Value]:
    """What `nodes` read and do not make, in order of first use and without literals."""
    made = {value for node in nodes for value in node.outputs}
    read = (value for node in nodes for value in node.inputs)
    return list(dict.fromkeys(v for v in read if v not in made and not v.literal))


def readers(graph: Graph) -> dict[Value, list[Node]]:
    """The nodes that read each value."""
    table: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        for value in dict.fromkeys(node.inputs):
            table.setdefault(value, []).append(node)
    return table


def alternate(
    nodes: Sequence[Node], is_odd: Callable[[Node], bool], results: Collection[Value]
) -> dict[Node, int]:
    """The fewest levels for two kinds of node, one on even levels and one on odd.

    An odd node waits for its first reader, so that few values are held between levels.
    """
    level: dict[Node, int] = {}
    made_at: dict[Value, int] = {}
    last_effect = 0
    for node in nodes:
        at = max((made_at.get(value, 0) for value in node.inputs), default=0)
        at += at % 2 != is_odd(node)
        if node.eqn.effects:
            at = last_effect = max(at, last_effect)
        level[node] = at
        made_at.update(dict.fromkeys(node.outputs, at))
    first_read: dict[Value, int] = {}
    for node in reversed(nodes):
        if is_odd(node) and not any(value in results for value in node.outputs):
            latest = min(
                (first_read[v] for v in node.outputs if v in first_read), default=level[node]
            )
            level[node] = latest - (latest % 2 == 0)
        for value in node.inputs:
            first_read[value] = min(level[node], first_read.get(value, level[node]))
    return level
