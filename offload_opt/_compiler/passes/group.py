"""Makes groups of bounded size out of tasks of any size."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

from offload_opt._backends.record import Backend
from offload_opt._compiler.analysis import pieces, rules
from offload_opt._compiler.analysis.lanes import Task
from offload_opt._compiler.ir.graph import Node, free_values
from offload_opt._compiler.ir.schedule import Control, Group, Loop, Pieces, Region, Schedule, Work
from offload_opt._compiler.ir.update import Ports, Update
from offload_opt._compiler.passes import loop_plan, pacing, regions
from offload_opt._compiler.passes.placement import Placement
from offload_opt._compiler.tracing import control_flow


def group(placed: Placement, backend: Backend, inner: Callable[[Update], Schedule]) -> Schedule:
    """`inner` schedules the bodies of control flow."""
    update = placed.update
    groups = list(_Grouper(placed, backend, inner).groups())
    if update.slices:
        return Schedule(update, pacing.within_turn(groups))
    paced = pacing.pace(groups, update.ready, placed.large)
    return Schedule(update, pacing.pair_calls(paced, update))


def _size(nodes: list[Node]) -> int:
    return max(value.nbytes for node in nodes for value in node.values)


def _joined(runs: list[list[Node]]) -> list[Node]:
    return [node for run in runs for node in run]


class _Grouper:
    """Joins small tasks into groups, and cuts large ones into pieces."""

    def __init__(
        self, placed: Placement, backend: Backend, inner: Callable[[Update], Schedule]
    ) -> None:
        self.placed, self.backend, self.inner = placed, backend, inner
        self.limits = limits = placed.update.strategy.limits
        self.sizes = {t: _size(t.nodes) for t in placed.tasks if placed.uses_link(t.nodes)}
        self.total = sum({task.lane: size for task, size in self.sizes.items()}.values())
        share = max(self.total // limits.groups, limits.smallest_group)
        self.group_bytes = min(share, limits.largest_group)

    def _is_hosted(self, nodes: list[Node]) -> bool:
        return not self.placed.host.isdisjoint(nodes)

    def _capacity(self, nodes: list[Node]) -> int:
        # Streaming holds the state on the device too, so it takes smaller bites.
        return self.group_bytes if self._is_hosted(nodes) else self.group_bytes // 2

    def groups(self) -> Iterator[Group]:
        for _, phase in itertools.groupby(self.placed.tasks, key=lambda task: task.phase):
            tasks = list(phase)
            together = self._looped_together(tasks)
            batches: dict[bool, list[Task]] = {True: [], False: []}
            filled = {True: 0, False: 0}
            for task in tasks:
                if task in together:
                    yield from together[task]
                    continue
                if task not in self.sizes:
                    yield Group(self._arrange(task.nodes), [])
                    continue
                if task.lane < 0:
                    yield self._group([task])
                    continue
                hosted, room = self._is_hosted(task.nodes), self._capacity(task.nodes)
                if filled[hosted] and filled[hosted] + self.sizes[task] > room:
                    yield self._group(batches[hosted])
                    batches[hosted], filled[hosted] = [], 0
                batches[hosted].append(task)
                filled[hosted] += self.sizes[task]
            yield from map(self._group, filter(None, batches.values()))

    def _looped_together(self, tasks: list[Task]) -> dict[Task, list[Group]]:
        """Large leaves that are ready at once and updated in place share the loop of the largest.

        The last task of each loop holds its group.
        """
        if not self.backend.rewrites_steps or self.placed.update.slices:
            return {}
        parts: dict[Task, tuple[list[Node], list[Node], list[Node]]] = {}
        for task in tasks:
            if task.lane >= 0 and self.sizes.get(task, 0) > self._capacity(task.nodes):
                runs = pieces.elementwise_runs(task.nodes, self.placed.results(task.nodes))
                moving = [at for at, run in enumerate(runs) if self.placed.uses_link(run)]
                if len(moving) == 1 and rules.can_be_cut(runs[at := moving[0]][0]):
                    parts[task] = _joined(runs[:at]), runs[at], _joined(runs[at + 1 :])
        found: dict[Task, list[Group]] = {}
        for first in sorted(parts, key=self.sizes.__getitem__, reverse=True):
            wanted = 0 if first in found else self._pieces_wanted(parts[first][1])
            if not (wanted and (largest := loop_plan.find(self.placed, parts[first][1], wanted))):
                continue
            count, members = loop_plan.count_for(largest, wanted), {}
            for task in (
                x for x in parts if x not in found and (x.phase or x.ready == first.ready)
            ):
                run = (
                    largest if task is first else loop_plan.find(self.placed, parts[task][1], count)
                )
                if run and count in run.counts(count) and all(run.buffers.values()):
                    members[task] = run
            if first in members:
                loop = loop_plan.plan(self.placed, list(members.values()), count, self.inner)
                before, after = (
                    self._arrange(_joined([parts[x][at] for x in members])) for at in (0, 2)
                )
                nodes = _joined([task.nodes for task in members])
                group = Group(
                    [*before, loop, *after], self.placed.results(nodes), self._is_hosted(nodes)
                )
                found |= {task: [] for task in members} | {list(members)[-1]: [group]}
        return found

    def _group(self, batch: list[Task]) -> Group:
        nodes = [node for task in batch for node in task.nodes]
        results, hosted = self.placed.results(nodes), self._is_hosted(nodes)
        size = sum(self.sizes[task] for task in batch)
        share = size / max(self.total, 1)
        if size <= self._capacity(nodes) or self.placed.update.slices:
            return Group(self._arrange(nodes), results, hosted, 1 if hosted else 2, share)
        runs = pieces.elementwise_runs(nodes, results)
        looped = [self._pieces(run) for run in runs]
        if not any(looped):
            return Group(self._arrange(nodes), results, hosted, share=share)
        work: list[Work] = []
        for run, loop in zip(runs, looped, strict=True):
            work += [loop] if loop else self._arrange(run)
        return Group(work, results, hosted)

    def _arrange(self, nodes: list[Node]) -> list[Work]:
        return regions.arrange(self.placed, nodes, self._control)

    def _control(self, node: Node) -> Control:
        placed = self.placed
        ports, strategy = placed.device_control[node], placed.update.strategy
        if not node.bodies:
            return Control(node, ports, [])
        if node.name == "cond":
            # The GPU compiler can abort on a loop in a region in a branch. See
            # `test_control_flow_compiles_sharded[loop_in_a_switch]`.
            strategy = dataclasses.replace(strategy, control_flow="around")
        if node.rare:
            # Its time does not count, and streaming needs the least memory.
            strategy = dataclasses.replace(strategy, choose_streamed=True)
        if node.rare and self.backend.rewrites_steps:
            limits = dataclasses.replace(self.limits, largest_group=self.limits.largest_group // 4)
            strategy = dataclasses.replace(strategy, limits=limits)
        bodies, shards = [], placed.shards if self.backend.rewrites_steps else {}
        for body, positions in zip(node.bodies, control_flow.operand_positions(node), strict=True):
            is_predicate = node.name == "while" and body is node.bodies[0]
            given = [ports.inputs[position] for position in positions]
            pairs = list(zip(body.inputs, (node.inputs[at] for at in positions), strict=True))
            update = Update(
                body,
                Ports(given, [False] if is_predicate else ports.outputs),
                strategy,
                weights=frozenset(placed.weights.intersection(body.inputs)),
                kept=frozenset(
                    v
                    for v, outer in pairs
                    if outer in placed.update.kept and outer in placed.starts_on_host
                ),
                shards={
                    v: shards[outer]
                    for v, outer in pairs
                    if outer in shards and v.shape == outer.shape
                },
                host_typed=frozenset(itertools.compress(body.inputs, given)),
                in_step=placed.update.in_step,
            )
            bodies.append(self.inner(update))
        return Control(node, ports, bodies)

    def _pieces_wanted(self, run: list[Node]) -> int:
        """0 if the run should stay whole."""
        if self.placed.update.slices or not (
            rules.can_be_cut(run[0]) and self.placed.uses_link(run)
        ):
            return 0
        size, piece = _size(run), max(self.group_bytes // 2, self.limits.smallest_piece)
        whole = (
            max(self.limits.largest_whole_leaf, self.total // 8) if self._is_hosted(run) else piece
        )
        return math.ceil(size / piece) if size > whole else 0

    def _pieces(self, run: list[Node]) -> Pieces | Loop | None:
        placed = self.placed
        if not (wanted := self._pieces_wanted(run)):
            return None
        if self.backend.rewrites_steps:
            cut = loop_plan.find(placed, run, wanted)
            return cut and loop_plan.plan(
                placed, [cut], loop_plan.count_for(cut, wanted), self.inner
            )
        if any(map(rules.is_rowwise, run)):
            return None
        inputs, results = free_values(run), placed.results(run)
        found = pieces.view([v for v in inputs + results if v.shape], wanted, self.backend.tiled)
        starts, ends = placed.starts_on_host, placed.ends_on_host
        buffers = pieces.buffers_for(placed, run)
        if found is None or buffers is None:
            return None
        ports = Ports([v in starts for v in inputs], [v in ends for v in results])
        work = self._arrange(run)
        calls = [x for x in work if isinstance(x, Region)]
        # Slices can stay on the host only if one region holds everything that touches the state.
        contained = (
            self.backend.writes_slices_in_host_code
            and len(calls) == 1
            and set(calls[0].to_host) == ends.intersection(results)
            and placed.on_device.isdisjoint(v for v in inputs if v in starts)
            and placed.made_on_host.isdisjoint(inputs)
        )
        return Pieces(inputs, ports, buffers, *found, run, work if contained else None)
