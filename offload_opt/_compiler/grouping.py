"""Makes groups of bounded size out of tasks of any size."""

import itertools
import math
from collections.abc import Callable, Iterator

from offload_opt._compiler import lanes, pieces, rules
from offload_opt._compiler.graph import Node, Value, free_values
from offload_opt._compiler.place import Ports
from offload_opt._compiler.program import Group, Pieces, Region, Step
from offload_opt._compiler.regions import Sides
from offload_opt._compiler.strategy import Limits


class Grouper:
    """Joins small tasks into groups, and cuts large ones into pieces."""

    def __init__(
        self, sides: Sides, limits: Limits, tasks: list[lanes.Task], control: Callable[[Node], Step]
    ) -> None:
        self.sides, self.limits, self.tasks, self.control = sides, limits, tasks, control
        self.sizes = {task: self._size(task.nodes) for task in tasks if sides.uses_link(task.nodes)}
        self.total = sum({task.lane: size for task, size in self.sizes.items()}.values())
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
        size = sum(self.sizes[task] for task in batch)
        share = size / max(self.total, 1)
        if size <= self._capacity(nodes):
            return Group(self._steps(nodes), results, hosted, 1 if hosted else 2, share)
        runs = pieces.elementwise_runs(nodes, results)
        looped = [self._pieces(run) for run in runs]
        if not any(looped):
            return Group(self._steps(nodes), results, hosted, share=share)
        steps: list[Step] = []
        for run, loop in zip(runs, looped, strict=True):
            steps += [loop] if loop else self._steps(run)
        return Group(steps, results, hosted)

    def _steps(self, nodes: list[Node]) -> list[Step]:
        return self.sides.steps(nodes, self.control)

    def _pieces(self, run: list[Node]) -> Pieces | None:
        sides, limits = self.sides, self.limits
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
