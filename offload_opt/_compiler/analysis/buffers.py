"""Chooses the operand whose buffer each result takes."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence

from offload_opt._compiler.ir import Node, Value
from offload_opt._compiler.ir.graph import makers


def to_overwrite(
    nodes: Sequence[Node], results: Sequence[Value], suits: Callable[[Value, Value], bool]
) -> dict[Value, Value | None]:
    """Pairs each result with the nearest unclaimed input that it is computed from and `suits`."""
    maker, pairs, claimed = makers(nodes), dict.fromkeys(results), set[Value]()
    for result in results:
        for value in _inputs_behind(result, maker):
            if value not in claimed and _same_type(value, result) and suits(result, value):
                pairs[result] = value
                claimed.add(value)
                break
    return pairs


def _inputs_behind(result: Value, maker: Mapping[Value, Node]) -> Iterator[Value]:
    """The arrays that `result` is computed from, nearest first."""
    queue, seen = collections.deque([result]), {result}
    while queue:
        value = queue.popleft()
        if value not in maker:
            yield value
            continue
        fresh = [
            operand for operand in maker[value].inputs if operand.shape and operand not in seen
        ]
        seen.update(fresh)
        queue.extend(fresh)


def _same_type(a: Value, b: Value) -> bool:
    return a.aval.update(weak_type=False) == b.aval.update(weak_type=False)
