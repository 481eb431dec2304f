"""The list scheduler: it finds what may run next, and a policy says which of those does.

An instruction is ready once its operands and its control predecessors have run, so no policy can
break an edge. After `hazards.pin`, every such order computes the same.

    a = negate(x)           policy                               order
    b = negate(a)           FirstCome()                          x a c b
    c = negate(x)           Following([x, c, a, b])              x c a b
                            Following([x, b, a, c])              x a b c

The policies that save memory and hide transfers are in `device.lifetimes` and `device.overlap`.
"""

import collections
import heapq
from collections.abc import Iterable, Sequence
from typing import Protocol

from offload_opt._hlo.proto import Message


class Policy(Protocol):
    def offer(self, this: int) -> None:
        """Learns that an instruction is ready. Each is offered once."""
        ...

    def pick(self) -> int:
        """The one to run next, of those that were offered and not yet picked. There is one."""
        ...


def sources(instruction: Message) -> tuple[int, ...]:
    """What must run before it."""
    return (*instruction.operand_ids, *instruction.control_predecessor_ids)


def schedule(instructions: Iterable[Message], policy: Policy) -> list[int]:
    """Their ids, in the order to run them. A source that is not among them has run already."""
    edges = {i.id: sources(i) for i in instructions}
    followers: dict[int, list[int]] = {this: [] for this in edges}
    unmet = dict.fromkeys(edges, 0)
    for this, earlier in edges.items():
        for source in earlier:
            if source in followers:
                followers[source].append(this)
                unmet[this] += 1
        if not unmet[this]:
            policy.offer(this)

    ready = {this for this, count in unmet.items() if not count}
    order = []
    while ready:
        this = policy.pick()
        if this not in ready:
            raise RuntimeError(f"{type(policy).__name__} picked {this}, which is not ready")
        ready.remove(this)
        order.append(this)
        for follower in followers[this]:
            unmet[follower] -= 1
            if not unmet[follower]:
                ready.add(follower)
                policy.offer(follower)
    if len(order) < len(edges):
        raise RuntimeError(f"{len(edges) - len(order)} instructions wait on a cycle of edges")
    return order


class FirstCome:
    """Runs instructions in the order that they become ready."""

    def __init__(self) -> None:
        self._ready = collections.deque[int]()

    def offer(self, this: int) -> None:
        self._ready.append(this)

    def pick(self) -> int:
        return self._ready.popleft()


class Following:
    """Keeps an earlier order as far as the edges allow. What is new runs as soon as it can."""

    def __init__(self, order: Sequence[int]) -> None:
        self._place = {this: at for at, this in enumerate(order)}
        self._ready: list[tuple[int, int]] = []

    def offer(self, this: int) -> None:
        heapq.heappush(self._ready, (self._place.get(this, -1), this))

    def pick(self) -> int:
        _, this = heapq.heappop(self._ready)
        return this
