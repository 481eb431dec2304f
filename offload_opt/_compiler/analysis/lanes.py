"""Cuts a graph into tasks, each one leaf's work between two points where leaves meet.

A lane is all the work on one leaf. A phase ends where something needs another lane's result, as a
global norm does:

    sa = reduce_sum a         phase 0, lane of a
    sb = reduce_sum b         phase 0, lane of b
    s = add sa sb        ->   phase 1, shared
    a2 = div a s              phase 1, lane of a
    b2 = div b s              phase 1, lane of b
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping

from scipy.cluster.hierarchy import DisjointSet

from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir import Graph, Node, Value

_Slot = tuple[int, int]
"""A phase and a lane."""
_NO_LANE, _MANY_LANES = -1, -2
"""For small work that reads no lane, and that reads several. Both go to the shared task."""
_ONE_LEAF = 4
"""A loop with no more results than this is taken to work on one leaf."""


@dataclasses.dataclass(eq=False)
class Task:
    """Nodes that need only earlier phases, the shared task of their phase, and each other."""

    phase: int
    lane: int
    """Negative for the shared task: schedules, counters, and sums over all leaves."""
    ready: float
    """When the lane's last input exists, on the scale of `cut`'s argument."""
    nodes: list[Node] = dataclasses.field(default_factory=list)


def cut(
    graph: Graph,
    large: int,
    ready: Mapping[Value, float],
    host: Collection[Node],
    state: Collection[Value],
) -> list[Task]:
    """Tasks in the order they should run. Arrays of `large` elements or more join a lane.

    An array that serves many leaves of `state`, such as a list of rows, joins none.
    """
    junctions = {node for node in graph.nodes if node not in host and _is_junction(node)}
    lane_of = _lanes(graph, large, junctions, _shared(graph, large, junctions, state))
    slots = _earliest_slots(graph, lane_of, junctions)
    _postpone(graph, slots)

    lane_ready: dict[int, float] = {}
    for value in ready.keys() & lane_of.keys():
        lane_ready[lane_of[value]] = max(ready[value], lane_ready.get(lane_of[value], 0.0))
    tasks: dict[_Slot, Task] = {}
    for node, (phase, lane) in slots.items():
        key = (phase, max(lane, _NO_LANE))
        tasks.setdefault(key, Task(*key, lane_ready.get(lane, 0.0))).nodes.append(node)
    # With nothing else to go on, later leaves come first, as they do in a backward pass.
    return sorted(tasks.values(), key=lambda t: (t.phase, t.lane >= 0, t.ready, -t.lane))


def _earliest_slots(
    graph: Graph, lane_of: Mapping[Value, int], junctions: set[Node]
) -> dict[Node, _Slot]:
    """Each node's lane, and the first phase in which its operands exist."""
    made_at: dict[Value, _Slot] = {}
    slots: dict[Node, _Slot] = {}
    last_effect: list[_Slot] = []
    for node in graph.nodes:
        sources = [made_at[value] for value in node.inputs if value in made_at]
        if node.eqn.effects:
            sources += last_effect
        if own := [lane_of[value] for value in node.values if value in lane_of]:
            # A junction takes a number that no other lane has.
            lane = len(lane_of) + len(slots) if node in junctions else own[0]
        else:
            # Small work follows its operands, as long as they come from one lane.
            seen = {source for _, source in sources} - {_NO_LANE}
            lane = _MANY_LANES if len(seen) > 1 else next(iter(seen), _NO_LANE)
        phase = 0
        for made_in, source in sources:
            # The shared task runs first in its phase. Another lane's result is there in the next.
            phase = max(phase, made_in + 1 if source >= 0 and source != lane else made_in)
        slots[node] = (phase, lane)
        made_at.update(dict.fromkeys(node.outputs, slots[node]))
        if node.eqn.effects:
            last_effect = [slots[node]]
    return slots


def _postpone(graph: Graph, slots: dict[Node, _Slot]) -> None:
    """Elementwise work waits for its first reader, or else for its lane's last phase.

    So `decay * moment` waits for the clipped gradient, and a leaf visits the host once.
    """
    last_phase: dict[int, int] = {}
    for phase, lane in slots.values():
        last_phase[lane] = max(phase, last_phase.get(lane, 0))
    for node in reversed(graph.nodes):
        lane = slots[node][1]
        if lane >= 0 and rules.can_be_cut(node):
            later = (slots[reader] for reader in graph.readers[node.outputs[0]])
            deadlines = (phase if other == lane else phase - 1 for phase, other in later)
            slots[node] = (min(deadlines, default=last_phase[lane]), lane)


def _is_junction(node: Node) -> bool:
    """Control flow may take every leaf, so it has a lane of its own and joins no others."""
    return bool(node.bodies) and (node.name == "cond" or len(node.outputs) > _ONE_LEAF)


def _arrays(values: Iterable[Value], large: int) -> list[Value]:
    return [value for value in values if value.shape and value.size >= large]


def _join(sets: DisjointSet, arrays: list[Value], *, apart: bool) -> None:
    """Adds `arrays` to `sets`, all in one set unless they are to stay `apart`."""
    for value in arrays:
        sets.add(value)
        if not apart:
            sets.merge(arrays[0], value)


def _lanes(graph: Graph, large: int, junctions: set[Node], shared: set[Value]) -> dict[Value, int]:
    """Large arrays that meet in a node share a lane. Lanes are numbered as they first appear."""
    joined = DisjointSet(value for value in _arrays(graph.inputs, large) if value not in shared)
    for node in graph.nodes:
        arrays = [value for value in _arrays(node.values, large) if value not in shared]
        _join(joined, arrays, apart=node in junctions)
    numbers: dict[Value, int] = {}
    return {value: numbers.setdefault(joined[value], len(numbers)) for value in joined}


def _shared(graph: Graph, large: int, junctions: set[Node], state: Collection[Value]) -> set[Value]:
    """The arrays that are not made from `state`, and that more than a few of its leaves read."""
    if len(state) <= _ONE_LEAF:
        return set()
    # Forward: what is made from state belongs to that state's leaf.
    leaves = DisjointSet(state)
    for node in graph.nodes:
        if sources := [value for value in _arrays(node.inputs, large) if value in leaves]:
            _join(leaves, sources + _arrays(node.outputs, large), apart=node in junctions)
    # Backward: any other array serves the leaves of its readers. Counting a few is enough.
    served: dict[Value, set[Value]] = {}
    for node in reversed(graph.nodes):
        if node in junctions:
            continue
        reached = {leaves[value] for value in node.values if value in leaves}
        for value in node.outputs:
            reached.update(served.get(value, ()))
        for value in _arrays(node.inputs, large):
            if value not in leaves:
                served.setdefault(value, set()).update(itertools.islice(reached, _ONE_LEAF + 1))
    return {value for value, found in served.items() if len(found) > _ONE_LEAF}
