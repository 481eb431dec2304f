"""Cuts a graph into tasks, each one leaf's work between two points where leaves meet."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping

from scipy.cluster.hierarchy import DisjointSet

from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value, readers

_NO_LANE, _MANY_LANES = -1, -2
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
    lane_ready: dict[int, float] = {}
    for value, time in ready.items():
        if value in lane_of:
            lane_ready[lane_of[value]] = max(time, lane_ready.get(lane_of[value], time))

    made_at: dict[Value, tuple[int, int]] = {}
    slots: dict[Node, tuple[int, int]] = {}
    last_effect: list[tuple[int, int]] = []
    for node in graph.nodes:
        sources = [made_at[value] for value in node.inputs if value in made_at]
        if node.eqn.effects:
            sources += last_effect
        lane = next((lane_of[value] for value in node.values if value in lane_of), None)
        if lane is not None and node in junctions:
            lane = len(lane_of) + len(slots)
        if lane is None:
            seen = {source for _, source in sources} - {_NO_LANE}
            lane = _MANY_LANES if len(seen) > 1 else next(iter(seen), _NO_LANE)
        phase = max((p + (0 <= source != lane) for p, source in sources), default=0)
        made_at.update(dict.fromkeys(node.outputs, (phase, lane)))
        if node.eqn.effects:
            last_effect = [(phase, lane)]
        slots[node] = (phase, lane)
    _postpone(graph, slots)

    tasks: dict[tuple[int, int], Task] = {}
    for node, (phase, lane) in slots.items():
        key = (phase, max(lane, _NO_LANE))
        if key not in tasks:
            tasks[key] = Task(*key, lane_ready.get(lane, 0.0))
        tasks[key].nodes.append(node)
    # With nothing else to go on, later leaves come first, as they do in a backward pass.
    return sorted(tasks.values(), key=lambda t: (t.phase, t.lane >= 0, t.ready, -t.lane))


def _postpone(graph: Graph, slots: dict[Node, tuple[int, int]]) -> None:
    """Elementwise work waits for its first reader, or else for its lane's last phase.

    So `decay * moment` waits for the clipped gradient, and a leaf visits the host once.
    """
    read_by = readers(graph)
    last_phase: dict[int, int] = {}
    for phase, lane in slots.values():
        last_phase[lane] = max(phase, last_phase.get(lane, 0))
    for node in reversed(graph.nodes):
        lane = slots[node][1]
        if lane >= 0 and rules.can_be_cut(node):
            later = (slots[reader] for reader in read_by.get(node.outputs[0], ()))
            phase = min((p - (other != lane) for p, other in later), default=last_phase[lane])
            slots[node] = (phase, lane)


def _is_junction(node: Node) -> bool:
    """Control flow may take every leaf, so it has a lane of its own and joins no others."""
    return bool(node.bodies) and (node.name == "cond" or len(node.outputs) > _ONE_LEAF)


def _lanes(graph: Graph, large: int, junctions: set[Node], shared: set[Value]) -> dict[Value, int]:
    def is_large(value: Value) -> bool:
        return bool(value.shape) and value.size >= large and value not in shared

    joined = DisjointSet(filter(is_large, graph.inputs))
    for node in graph.nodes:
        arrays = list(filter(is_large, node.values))
        for value in arrays:
            joined.add(value)
            if node not in junctions:
                joined.merge(arrays[0], value)
    numbers: dict[Value, int] = {}
    return {value: numbers.setdefault(joined[value], len(numbers)) for value in joined}


def _shared(graph: Graph, large: int, junctions: set[Node], state: Collection[Value]) -> set[Value]:
    """The arrays that are not made from `state`, and that more than a few of its leaves read."""
    if len(state) <= _ONE_LEAF:
        return set()
    leaves = DisjointSet(state)
    for node in graph.nodes:
        arrays = [value for value in node.values if value.shape and value.size >= large]
        if sources := [value for value in arrays if value in leaves]:
            for value in (value for value in arrays if value in leaves or value in node.outputs):
                leaves.add(value)
                if node not in junctions:
                    leaves.merge(sources[0], value)
    served: dict[Value, set[Value]] = {}
    for node in reversed(graph.nodes):
        reached = {leaves[value] for value in node.values if value in leaves}
        reached.update(leaf for value in node.outputs for leaf in served.get(value, ()))
        for value in node.inputs if node not in junctions else ():
            if value.shape and value.size >= large and value not in leaves:
                served.setdefault(value, set()).update(itertools.islice(reached, _ONE_LEAF + 1))
    return {value for value, readers in served.items() if len(readers) > _ONE_LEAF}
