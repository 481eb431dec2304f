"""Runs the passes on a graph, and orders the work so that few bytes are in flight."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from offload_opt._compiler import control_flow, lanes, pacing, pieces, place, rewrite, rules
from offload_opt._compiler.graph import Graph, Node, Value, free_values
from offload_opt._compiler.place import Ports
from offload_opt._compiler.program import Control, Group, Pieces, Program, Region, Step
from offload_opt._compiler.regions import Sides

_LANE_ELEMENTS = 2**16


@dataclasses.dataclass(frozen=True)
class Limits:
    """Sizes in bytes of one array a leaf, such as its gradient, summed over all shards."""

    groups: int = 64
    """A group holds about this fraction of the leaves, within the next two bounds."""
    smallest_group: int = 2**21
    largest_group: int = 2**28
    largest_whole_leaf: int = 2**30 - 1
    """Host work on a larger leaf is cut into pieces, if it is over an eighth of all leaves."""
    smallest_piece: int = 2**24


@dataclasses.dataclass(frozen=True)
class Strategy:
    """The choices that `schedule` leaves to its caller."""

    choose_streamed: Callable[[Sequence["Workload"]], Sequence[bool]] = lambda w: [False] * len(w)
    control_flow: str = "auto"
    """"auto", "inside" host regions, "around" them, or "device", which streams the state."""
    wire_dtype: Any = None
    limits: Limits = Limits()


@dataclasses.dataclass(frozen=True)
class Workload:
    """The bytes that one task moves, for choosing between host compute and streaming."""

    link_if_host: int
    link_if_streamed: int
    host_memory: int
    """Read and written by the CPU if the task runs there."""


def schedule(
    graph: Graph, ports: Ports, strategy: Strategy, ready: Sequence[float] | None = None
) -> Program:
    """Splits `graph`. `ready` ranks its inputs by when they will exist."""
    times = dict(zip(graph.inputs, ready or [0.0] * len(graph.inputs), strict=True))
    state = {v for v, on_host in zip(graph.inputs, ports.inputs, strict=True) if on_host}
    if strategy.control_flow in ("auto", "around"):
        for node, found in place.control_ports(graph, ports).items():
            state.update(itertools.compress(node.outputs, found.outputs))
        graph = rewrite.sink_into_branches(graph, state)
    graph = rewrite.copy_cheap_nodes(graph)
    touching = place.control_ports(graph, ports) if strategy.control_flow != "device" else {}
    inside = [node for node in touching if _goes_inside(node, strategy)]
    split = {node: found for node, found in touching.items() if node not in inside}
    movable = [node for node in graph.nodes if rules.is_array_elementwise(node)]
    host = place.host_nodes(graph, ports, split, inside, movable)
    sides = Sides(graph, ports, split, host, strategy.wire_dtype)

    offloaded = sides.stored | sides.homebound
    large = min([_LANE_ELEMENTS, *(value.size for value in offloaded)])
    tasks = lanes.cut(graph, large, times, host)
    hosted = [task for task in tasks if not host.isdisjoint(task.nodes)]
    choices = strategy.choose_streamed([_workload(task.nodes, sides) for task in hosted])
    streamed = {
        n for task, chosen in zip(hosted, choices, strict=True) if chosen for n in task.nodes
    }
    sides = Sides(graph, ports, split, host - streamed, strategy.wire_dtype)
    groups = _Grouper(sides, strategy, tasks).groups()
    return Program(graph, ports, pacing.pace(list(groups), times, large))


def _goes_inside(node: Node, strategy: Strategy) -> bool:
    if strategy.control_flow == "around":
        return False
    if strategy.control_flow == "auto":
        # Around regions, a loop would cross the link on every turn; a cond can skip the trip.
        return node.name != "cond" and not rules.obstacle_to_host(node, may_be_sharded=True)
    sharded = any(pieces.visible_devices(value.aval) > 1 for value in node.inputs)
    obstacle = rules.obstacle_to_host(node, may_be_sharded=sharded)
    if obstacle:
        warnings.warn(
            f"This {node.name} cannot run inside a host region, because it holds {obstacle}. It "
            'runs on the device, with regions in its bodies. Pass control_flow="auto" to accept '
            "that.",
            stacklevel=2,
        )
    return not obstacle


def _workload(nodes: list[Node], sides: Sides) -> Workload:
    regions = [step for step in sides.steps(nodes, lambda node: node) if isinstance(step, Region)]
    state = sum(v.nbytes for v in free_values(nodes) if v in sides.stored)
    state += sum(v.nbytes for v in sides.results(nodes) if v in sides.homebound)
    crossing = sum(
        region.link_bytes(value)
        for region in regions
        for value in (*(v for v in region.inputs if not sides.in_host_memory(v)), *region.to_device)
    )
    return Workload(link_if_host=crossing, link_if_streamed=state, host_memory=state + crossing)


class _Grouper:
    """Joins small tasks into groups, and cuts large ones into pieces."""

    def __init__(self, sides: Sides, strategy: Strategy, tasks: list[lanes.Task]) -> None:
        self.sides, self.strategy, self.tasks = sides, strategy, tasks
        self.sizes = {task: self._size(task.nodes) for task in tasks if sides.uses_link(task.nodes)}
        self.total = sum({task.lane: size for task, size in self.sizes.items()}.values())
        limits = strategy.limits
        share = max(self.total // limits.groups, limits.smallest_group)
        self.group_bytes = min(share, limits.largest_group)

    def _size(self, nodes: list[Node]) -> int:
        return max(value.nbytes for node in nodes for value in node.values)

    def _is_hosted(self, nodes: list[Node]) -> bool:
        return not self.sides.host.isdisjoint(nodes)

    def _capacity(self, nodes: list[Node]) -> int:
        # Streaming holds the state on the device too, so it takes smaller bites.
        return self.group_bytes if self._is_hosted(nodes) else self.group_bytes // 2

    def groups(self) -> Iterator[Group]:
        for _, tasks in itertools.groupby(self.tasks, key=lambda task: task.phase):
            batches: dict[bool, list[lanes.Task]] = {True: [], False: []}
            filled = {True: 0, False: 0}
            for task in tasks:
                if task not in self.sizes or task.lane < 0:
                    yield (
                        self._group([task])
                        if task in self.sizes
                        else Group(self._steps(task.nodes), [])
                    )
                    continue
                hosted = self._is_hosted(task.nodes)
                if filled[hosted] and filled[hosted] + self.sizes[task] > self._capacity(
                    task.nodes
                ):
                    yield self._group(batches[hosted])
                    batches[hosted], filled[hosted] = [], 0
                batches[hosted].append(task)
                filled[hosted] += self.sizes[task]
            yield from map(self._group, filter(None, batches.values()))

    def _group(self, batch: list[lanes.Task]) -> Group:
        nodes = [node for task in batch for node in task.nodes]
        results, hosted = self.sides.results(nodes), self._is_hosted(nodes)
        if sum(self.sizes[task] for task in batch) <= self._capacity(nodes):
            # XLA merges host calls that could run together, so only copies gain from a window.
            return Group(self._steps(nodes), results, hosted, window=1 if hosted else 2)
        runs = pieces.elementwise_runs(nodes, results)
        looped = [self._pieces(run) for run in runs]
        if not any(looped):
            return Group(self._steps(nodes), results, hosted)
        steps: list[Step] = []
        for run, loop in zip(runs, looped, strict=True):
            steps += [loop] if loop else self._steps(run)
        return Group(steps, results, hosted)

    def _steps(self, nodes: list[Node]) -> list[Step]:
        return self.sides.steps(nodes, self._control)

    def _control(self, node: Node) -> Control:
        ports = self.sides.split[node]
        # The GPU compiler can abort on a loop in a region in a branch.
        strategy = (
            dataclasses.replace(self.strategy, control_flow="around")
            if node.name == "cond"
            else self.strategy
        )
        bodies = []
        for body, positions in zip(node.bodies, control_flow.operand_positions(node), strict=True):
            is_predicate = node.name == "while" and body is node.bodies[0]
            outputs = [False] if is_predicate else ports.outputs
            inner = Ports([ports.inputs[position] for position in positions], outputs)
            bodies.append(schedule(body, inner, strategy))
        return Control(node, ports, bodies)

    def _pieces(self, run: list[Node]) -> Pieces | None:
        sides, limits = self.sides, self.strategy.limits
        if not (rules.is_array_elementwise(run[0]) and sides.uses_link(run)):
            return None
        size, piece = self._size(run), max(self.group_bytes // 2, limits.smallest_piece)
        whole = max(limits.largest_whole_leaf, self.total // 8) if self._is_hosted(run) else piece
        if size <= whole:
            return None
        inputs, results = free_values(run), sides.results(run)
        found = pieces.view([v for v in inputs + results if v.shape], math.ceil(size / piece))

        def suits(result: Value, buffer: Value) -> bool:
            same_side = (result in sides.homebound) == (buffer in sides.stored)
            return same_side and not buffer.kept and buffer not in sides.returned

        buffers = pieces.ancestors_to_overwrite(run, results, suits)
        if found is None or any(buffers[v] is None for v in results if v in sides.homebound):
            return None
        ports = Ports([v in sides.stored for v in inputs], [v in sides.homebound for v in results])
        steps = self._steps(run)
        regions = [step for step in steps if isinstance(step, Region)]
        # Slices can stay on the host only if one region holds everything that touches the state.
        contained = (
            len(regions) == 1
            and set(regions[0].to_host) == sides.homebound.intersection(results)
            and sides.on_device.isdisjoint(v for v in inputs if v in sides.stored)
            and sides.made_on_host.isdisjoint(inputs)
        )
        return Pieces(inputs, ports, buffers, *found, run, steps if contained else None)
