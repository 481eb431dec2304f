"""A flat data-flow graph: what tracing gives and what the passes read."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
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
