"""A flat data-flow graph: what tracing gives and what the passes read."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

from offload_opt._compat import HOST, Shape, Type

if TYPE_CHECKING:
    from offload_opt._compiler.ir.update import Update


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Value:
    """One array. Values are equal only to themselves."""

    aval: Type
    constant: Any = None
    literal: bool = False
    """A scalar constant that can be written into any code, so it never crosses the link."""

    @property
    def shape(self) -> Shape:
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

    @property
    def host_typed(self) -> bool:
        return getattr(self.aval, "memory_space", None) == HOST

    def twin(self) -> Value:
        """A new value of the same type."""
        return Value(self.aval)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One primitive. `cond`, `while` and `scan` have `bodies`, which replace their jaxprs."""

    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    bodies: tuple[Graph, ...] = ()
    rare: bool = False
    """For a `cond` that all but always takes its cheapest branch."""
    update: Update | None = None
    """For a marker. It replaces the one in the equation."""
    turns: int = 1
    """For a loop whose length is known."""
    source: SourceInfo | None = None
    """Replaces the equation's, which knows nothing of the calls that it was inlined from."""
    owner: Node | None = None
    """While an update is opened into the step around it, the marker that this node came from."""

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def values(self) -> list[Value]:
        return self.inputs + self.outputs

    @property
    def can_be_rewritten(self) -> bool:
        """Whether it is a marker that takes its operands as its graph does: not under `vmap`."""
        return self.update is not None and not self.eqn.params["batches"]

    def as_update(self) -> Update:
        assert self.update is not None, f"{self.name} is not a marker"
        return self.update

    def operands(self) -> dict[Value, Value]:
        """For a marker: the operand that each input of its update stands for."""
        return dict(zip(self.as_update().graph.inputs, self.inputs, strict=True))

    def gradients(self) -> list[Value]:
        """For a marker: the operands that its update takes as gradients."""
        known = self.as_update().facts.gradients
        return [operand for inner, operand in self.operands().items() if inner in known]

    def renamed(self, names: Mapping[Value, Value]) -> Node:
        """With each of its values that is in `names` replaced."""
        if names.keys().isdisjoint(self.values):
            return self
        return self.rewired(renamed(self.inputs, names), renamed(self.outputs, names))

    def copied(self, names: dict[Value, Value]) -> Node:
        """The same with new results, which are added to `names`."""
        names.update((value, value.twin()) for value in self.outputs)
        return self.renamed(names)

    def rewired(self, inputs: list[Value], outputs: list[Value] | None = None) -> Node:
        outputs = self.outputs if outputs is None else outputs
        return dataclasses.replace(self, inputs=inputs, outputs=outputs)


class Names:
    """Numbers values as they are first printed. Those in `on_host` get a star."""

    def __init__(self, on_host: Container[Value] = ()) -> None:
        self.numbers: dict[Value, int] = {}
        self.on_host = on_host

    def of(self, value: Value) -> str:
        if value.literal:
            return f"{np.asarray(value.constant).item():.4g}"
        number = self.numbers.setdefault(value, len(self.numbers))
        return f"v{number}" + "*" * (value in self.on_host)

    def __call__(self, values: Iterable[Value]) -> str:
        return " ".join(map(self.of, values))


def indented(record: object) -> list[str]:
    return [f"  {line}" for line in str(record).splitlines()]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order that can run."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    @property
    def ends(self) -> list[Value]:
        return self.inputs + self.outputs

    @property
    def markers(self) -> list[Node]:
        """Those that a rewrite of the step may change."""
        return [node for node in self.nodes if node.can_be_rewritten]

    @functools.cached_property
    def makers(self) -> dict[Value, Node]:
        return makers(self.nodes)

    @functools.cached_property
    def readers(self) -> Mapping[Value, list[Node]]:
        """The nodes that read each value. A value that nothing reads has an empty list."""
        table = collections.defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                table[value].append(node)
        return table

    def with_nodes(self, nodes: list[Node]) -> Graph:
        return Graph(self.inputs, nodes, self.outputs)

    def without_dead_code(self) -> Graph:
        return self.with_nodes(ancestors(self.nodes, self.outputs, effects=True))

    def walk(self) -> Iterator[Node]:
        """Every node, with those of nested bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def show(self, names: Names, prefix: Callable[[Node], str] = lambda _: "") -> str:
        lines = [f"in {names(self.inputs)}"]
        for node in self.nodes:
            operands = names(node.inputs)  # First, so that they get the lower numbers.
            lines.append(prefix(node) + f"{names(node.outputs)} = {node.name} {operands}".strip())
            for inner in [node.update] if node.update else node.bodies:
                lines += indented(inner)
        return "\n".join([*lines, f"out {names(self.outputs)}"])

    def __str__(self) -> str:
        return self.show(Names())


def renamed(values: Iterable[Value], names: Mapping[Value, Value]) -> list[Value]:
    return [names.get(value, value) for value in values]


def read_by(nodes: Iterable[Node]) -> list[Value]:
    return [value for node in nodes for value in node.inputs]


def made_by(nodes: Iterable[Node]) -> list[Value]:
    return [value for node in nodes for value in node.outputs]


def makers(nodes: Iterable[Node]) -> dict[Value, Node]:
    return {value: node for node in nodes for value in node.outputs}


def free_values(nodes: Sequence[Node]) -> list[Value]:
    """What `nodes` read and do not make, in order of first use and without literals."""
    made = set(made_by(nodes))
    return [v for v in dict.fromkeys(read_by(nodes)) if v not in made and not v.literal]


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


def ancestors(
    nodes: Sequence[Node], values: Iterable[Value], *, effects: bool = False
) -> list[Node]:
    """Those of `nodes` that `values` need, in order. With `effects`, also all that those need."""
    needed, found = set(values), []
    for node in reversed(nodes):
        if (effects and node.eqn.effects) or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            found.append(node)
    return found[::-1]


def derived(nodes: Sequence[Node], values: Iterable[Value]) -> set[Value]:
    """`values`, and all that `nodes` compute from them."""
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def followers(
    nodes: Sequence[Node],
    leader: Node,
    results: Iterable[Value],
    late: Iterable[Value],
    can_join: Callable[[Node], bool],
) -> tuple[list[Node], list[Node], list[Node]]:
    """The other nodes in three lists: before `leader`, joined with it, and after it.

    A node joins if it reads `results` or a node that has joined, and nothing that comes `late`.
    """
    at, inside, late = nodes.index(leader), set(results), set(late)
    before, joined, after = list(nodes[:at]), [], []
    for node in nodes[at + 1 :]:
        follows = not inside.isdisjoint(node.inputs)
        if node.eqn.effects or not late.isdisjoint(node.inputs) or (follows and not can_join(node)):
            after.append(node)
            late.update(node.outputs)
        elif follows:
            joined.append(node)
            inside.update(node.outputs)
        else:
            before.append(node)
    return before, joined, after
