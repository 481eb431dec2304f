"""Fetches each whole leaf of host weights shortly before it is read, and again when it next is.

Left to itself, XLA would keep every leaf on the device from the forward pass to the backward one.

    w = device_put w*              w1 = fetch w*
    y = dot x w              ->    y = dot x w1
    ...                            ...
    dx = dot dy w                  w2 = fetch w*, once the work some way before it is done
                                   dx = dot dy w2
"""

import bisect
import collections
import itertools
from collections.abc import Collection, Container

from offload_opt._compat import Array
from offload_opt._compiler.analysis import copies, rules
from offload_opt._compiler.ir import Graph, Node, Value
from offload_opt._compiler.tracing import link, trace

_LEAVES_AHEAD = 2
"""About this many typical leaves are on their way ahead of their readers, and as many are kept."""


def near_readers(graph: Graph, stored: Container[Value], *, begins: Value | None = None) -> Graph:
    """`begins` is given for saved activations. None of them is fetched before it exists."""
    origin = copies.with_views(graph, stored)
    weights = {origin[value] for value in in_the_model(graph) if value in origin}
    origin = {value: source for value, source in origin.items() if source in weights}
    if not origin:
        return graph
    fetcher = _Fetcher(room_for(weights), begins)

    def near(value: Value) -> Value:
        if value not in origin:
            return value
        maker = graph.makers[value]
        if not rules.is_view(maker):
            return fetcher.fetch(origin[value])
        fetcher.nodes.append(maker.rewired([near(maker.inputs[0])], [view := value.twin()]))
        return view

    for node in graph.nodes:
        is_moved = all(value in origin for value in node.outputs)
        if is_moved or origin.keys().isdisjoint(node.inputs):
            fetcher.nodes.append(node)
        else:
            fetcher.add_reader(node.rewired(list(map(near, node.inputs))))
    return graph.with_nodes(fetcher.nodes).without_dead_code()


def room_for(leaves: Collection[Value]) -> int:
    """The bytes of them that may be on their way across the link."""
    sizes = sorted(value.nbytes for value in leaves)
    below = list(itertools.accumulate(sizes))
    # Half of all bytes are in leaves of at least this size, which does not grow with the depth.
    typical = sizes[bisect.bisect_left(below, below[-1] / 2)]
    return _LEAVES_AHEAD * typical


def in_the_model(graph: Graph) -> set[Value]:
    """What a matmul or the like needs. State that a step streams for itself stays as written."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        is_simple = rules.is_elementwise(node) or rules.is_view(node) or node.name == "device_put"
        is_simple = is_simple or node.name.startswith("reduce_") or node.update
        if not (is_simple and found.isdisjoint(node.outputs)):
            found.update(node.inputs)
    return found


class _Fetcher:
    """The nodes so far, and the leaves that were fetched last."""

    def __init__(self, room: int, begins: Value | None) -> None:
        self.room, self.nodes, self.bytes = room, list[Node](), 0
        self.copies: dict[Value, tuple[int, Value]] = {}
        """Each with the bytes that had been fetched by then."""
        self.marks: collections.deque[tuple[int, Value]] = collections.deque()
        """A result of each earlier reader, likewise."""
        self.are_activations = begins is not None
        if begins:
            self.marks.append((-room, begins))

    def fetch(self, stored: Value) -> Value:
        if stored in self.copies and self.bytes - self.copies[stored][0] <= self.room:
            return self.copies[stored][1]
        while len(self.marks) > 1 and self.bytes - self.marks[1][0] >= self.room:
            self.marks.popleft()
        is_due = self.marks and self.bytes - self.marks[0][0] >= self.room
        earlier = [self.marks[0][1]] if is_due else []
        (copy,) = trace.splice(self._fetch, [stored, *earlier], self.nodes)
        self.bytes += stored.nbytes
        self.copies[stored] = self.bytes, copy
        return copy

    def add_reader(self, node: Node) -> None:
        self.nodes.append(node)
        if arrays := [value for value in node.outputs if value.shape and not value.host_typed]:
            self.marks.append((self.bytes, arrays[0]))

    def _fetch(self, stored: Array, *earlier: Array) -> list[Array]:
        return [link.fetch(stored, after=earlier, overlapped=self.are_activations)]
