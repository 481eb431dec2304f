"""The list scheduler: it finds what may run next, and a policy says which of those does.

An instruction is ready once its operands and its control predecessors have run, so no policy can
break an edge. After `hazards.pin`, every such order computes the same.

    a = negate(x)           policy                               order
    b = negate(a)           Following([x, c, a, b])              x c a b
    c = negate(x)           Following([x, b, a, c])              x a b c

The policies that save memory and hide transfers are in `device.lifetimes` and `device.overlap`.
"""

import graphlib
import heapq
from collections.abc import Iterable, Sequence
from typing import Protocol

from offload_opt._hlo.view import Instruction, reached


class Policy(Protocol):
    def offer(self, i: Instruction) -> None:
        """Learns that an instruction is ready. Each is offered once."""
        ...

    def pick(self) -> Instruction:
        """The one to run next, of those that were offered and not yet picked. There is one."""
        ...


def upstream(instructions: Iterable[Instruction]) -> set[Instruction]:
    """`instructions`, and all that must run before them."""
    return reached(instructions, lambda i: i.sources)


def graph_of(instructions: Sequence[Instruction]) -> graphlib.TopologicalSorter[Instruction]:
    """A source that is not among `instructions` has run already."""
    members = dict.fromkeys(instructions, ())
    graph = graphlib.TopologicalSorter(members)  # Those that are ready together keep this order.
    for i in instructions:
        graph.add(i, *filter(members.__contains__, i.sources))
    return graph


def schedule(instructions: Sequence[Instruction], policy: Policy) -> list[Instruction]:
    """The order to run them in. Raises ValueError for a cycle, or a pick that is not ready."""
    graph, order = graph_of(instructions), []
    graph.prepare()
    while graph.is_active():
        for ready in graph.get_ready():
            policy.offer(ready)
        order.append(policy.pick())
        graph.done(order[-1])
    return order


class Following:
    """Keeps an earlier order as far as the edges allow. What is new runs as soon as it can."""

    def __init__(self, order: Sequence[Instruction]) -> None:
        self._place = {i: at for at, i in enumerate(order)}
        self._ready: list[tuple[int, int, Instruction]] = []

    def offer(self, i: Instruction) -> None:
        heapq.heappush(self._ready, (self._place.get(i, -1), i.id, i))

    def pick(self) -> Instruction:
        return heapq.heappop(self._ready)[-1]
