"""Makes groups of bounded size out of tasks of any size.

a bias      host(add)          group 0: host(add add)
a gain      host(add)    ->    group 1: 32 turns of host(add)
a stack     host(add)
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from offload_opt._backends.record import Backend
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.analysis.lanes import Task
from offload_opt._compiler.ir import Facts, Node, Ports, Strategy, Update, Value
from offload_opt._compiler.ir.graph import alternate
from offload_opt._compiler.ir.schedule import Control, Group, Loop, Pieces, Schedule, Work
from offload_opt._compiler.passes import loop_plan, pacing, regions, tpu_pieces
from offload_opt._compiler.passes.placement import Placement
from offload_opt._compiler.tracing import control_flow, extract


def group(placed: Placement, backend: Backend, inner: Callable[[Update], Schedule]) -> Schedule:
    """`inner` schedules the bodies of control flow."""
    update = placed.update
    groups = list(_Grouper(placed, backend, inner).groups())
    if update.turn:
        groups = pacing.within_turn(groups, update.turn)
    else:
        groups = pacing.pair_calls(pacing.pace(groups, update.ready, placed.large), update)
    return Schedule(update, groups, placed.ends_on_host - placed.starts_on_host)


def _size(nodes: list[Node]) -> int:
    return max(value.nbytes for node in nodes for value in node.values)


def _joined(runs: Iterable[list[Node]]) -> list[Node]:
    return list(itertools.chain(*runs))


def _elementwise_runs(nodes: Sequence[Node], results: Sequence[Value]) -> list[list[Node]]:
    """Reorders nodes into runs: elementwise work on one shape, or anything else.

    Work on rows counts as elementwise, and joins shapes that differ only in their last axis.
    """
    runs: dict[tuple[int, tuple[int, ...]], list[Node]] = {}
    end = -1 if any(map(rules.is_rowwise, nodes)) else None
    for node, level in alternate(nodes, rules.can_be_cut, set(results)).items():
        shape = node.outputs[0].shape[:end] if level % 2 else ()
        runs.setdefault((level, shape), []).append(node)
    return [runs[key] for key in sorted(runs)]


def _with_their_totals(runs: list[list[Node]]) -> list[list[Node]]:
    """Moves each reduction to a scalar into the elementwise run that makes its operand."""
    joined, run_of = list[list[Node]](), dict[Value, list[Node]]()
    for run in runs:
        joined.append(own := [])
        for node in run:
            home = run_of.get(node.inputs[0], own) if rules.is_total(node) else own
            home.append(node)
            if rules.can_be_cut(node):
                run_of[node.outputs[0]] = own
    return list(filter(None, joined))


@dataclasses.dataclass(frozen=True)
class _Split:
    """A task whose only transfers are in one elementwise run."""

    before: list[Node]
    run: list[Node]
    after: list[Node]


class _Grouper:
    """Joins small tasks into groups, and cuts large ones into pieces."""

    def __init__(
        self, placed: Placement, backend: Backend, inner: Callable[[Update], Schedule]
    ) -> None:
        self.placed, self.backend, self.inner = placed, backend, inner
        self.limits = limits = placed.update.strategy.limits
        self.sizes = {t: _size(t.nodes) for t in placed.tasks if placed.uses_link(t.nodes)}
        """Of the tasks that move something."""
        by_lane = {task.lane: size for task, size in self.sizes.items()}  # A leaf counts once.
        self.total = sum(by_lane.values())
        share = max(self.total // limits.groups, limits.smallest_group)
        self.group_bytes = min(share, limits.largest_group)

    def _is_hosted(self, nodes: list[Node]) -> bool:
        return not self.placed.host.isdisjoint(nodes)

    def _capacity(self, nodes: list[Node]) -> int:
        # Streaming holds the state on the device too, so it takes smaller bites.
        return self.group_bytes if self._is_hosted(nodes) else self.group_bytes // 2

    def groups(self) -> Iterator[Group]:
        for _, tasks in itertools.groupby(self.placed.tasks, key=lambda task: task.phase):
            yield from self._groups_of_a_phase(list(tasks))

    def _groups_of_a_phase(self, tasks: list[Task]) -> Iterator[Group]:
        looped = self._looped_together(tasks)
        # Host work and streamed work fill groups of their own.
        batches: dict[bool, list[Task]] = {True: [], False: []}
        filled = {True: 0, False: 0}
        for task in tasks:
            if task in looped:
                yield from looped[task]
            elif task not in self.sizes:
                yield Group(self._arrange(task.nodes), [])
            elif task.lane < 0:
                yield self._group([task])
            else:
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
        if not self.backend.rewrites_steps or self.placed.update.turn:
            return {}
        left = {task: split for task in tasks if (split := self._split(task))}
        found: dict[Task, list[Group]] = {}
        for largest in sorted(left, key=self.sizes.__getitem__, reverse=True):
            if largest not in left:  # It shares an earlier loop.
                continue
            count, runs = self._companions(largest, left)
            if largest not in runs:
                continue
            splits = [left.pop(task) for task in runs]
            loop = loop_plan.plan(self.placed, list(runs.values()), count, self.inner)
            before = self._arrange(_joined(split.before for split in splits))
            after = self._arrange(_joined(split.after for split in splits))
            nodes = _joined(task.nodes for task in runs)
            results, hosted = self.placed.results(nodes), self._is_hosted(nodes)
            found |= {task: [] for task in runs}
            found[list(runs)[-1]] = [Group([*before, loop, *after], results, hosted)]
        return found

    def _runs(self, nodes: list[Node]) -> list[list[Node]]:
        runs = _elementwise_runs(nodes, self.placed.results(nodes))
        return _with_their_totals(runs) if self.backend.rewrites_steps else runs

    def _split(self, task: Task) -> _Split | None:
        if task.lane < 0 or self.sizes.get(task, 0) <= self._capacity(task.nodes):
            return None
        runs = self._runs(task.nodes)
        moving = [at for at, run in enumerate(runs) if self.placed.uses_link(run)]
        if len(moving) != 1 or not rules.can_be_cut(runs[moving[0]][0]):
            return None
        (at,) = moving
        return _Split(_joined(runs[:at]), runs[at], _joined(runs[at + 1 :]))

    def _companions(
        self, largest: Task, splits: dict[Task, _Split]
    ) -> tuple[int, dict[Task, loop_plan.Run]]:
        """How many pieces `largest` is cut into, and the tasks that can share those turns."""
        wanted = self._pieces_wanted(splits[largest].run)
        own = loop_plan.find(self.placed, splits[largest].run, wanted) if wanted else None
        if own is None:
            return 0, {}
        count, runs = loop_plan.count_for(own.rows, wanted), {}
        for task, split in splits.items():
            if task.phase or task.ready == largest.ready:
                run = own if task is largest else loop_plan.find(self.placed, split.run, count)
                if run and run.rows % count == 0 and all(run.buffers.values()):
                    runs[task] = run
        return count, runs

    def _group(self, batch: list[Task]) -> Group:
        """A batch that is over its capacity is one large leaf, which goes in pieces if it can."""
        nodes = _joined(task.nodes for task in batch)
        results, hosted = self.placed.results(nodes), self._is_hosted(nodes)
        size = sum(self.sizes[task] for task in batch)
        share = size / max(self.total, 1)
        if size <= self._capacity(nodes) or self.placed.update.turn:
            return Group(self._arrange(nodes), results, hosted, 1 if hosted else 2, share)
        runs = self._runs(nodes)
        loops = list(map(self._pieces, runs))
        if not any(loops):
            return Group(self._arrange(nodes), results, hosted, share=share)
        work: list[Work] = []
        for run, loop in zip(runs, loops, strict=True):
            work += [loop] if loop else self._arrange(run)
        return Group(work, results, hosted)

    def _arrange(self, nodes: list[Node]) -> list[Work]:
        work: list[Work] = []
        for x in regions.arrange(self.placed, nodes):
            if isinstance(x, Node) and x.bodies and x in self.placed.device_control:
                x = self._control(x)
            work.append(x)
        return work

    def _control(self, node: Node) -> Control:
        """Each body of control flow on state is scheduled as an update of its own."""
        placed, ports = self.placed, self.placed.device_control[node]
        facts = Facts(
            shards=placed.facts.shards if self.backend.rewrites_steps else {},
            kept=placed.facts.kept & placed.starts_on_host,
        )
        bodies = []
        for body, positions in zip(node.bodies, control_flow.operand_positions(node), strict=True):
            is_predicate = node.name == "while" and body is node.bodies[0]
            given = [ports.inputs[at] for at in positions]
            own_ports = Ports(given, [False] if is_predicate else ports.outputs)
            operands = [node.inputs[at] for at in positions]
            update = extract.of_graph(body, operands, own_ports, self._strategy_in(node), facts)
            # A loop's carry can become a weight on a later turn, so its operands do not tell.
            weights = Facts(weights=placed.facts.weights & set(body.inputs))
            in_step = placed.update.in_step
            update = dataclasses.replace(update, facts=update.facts | weights, in_step=in_step)
            bodies.append(self.inner(update))
        return Control(node, ports, bodies)

    def _strategy_in(self, node: Node) -> Strategy:
        strategy = self.placed.update.strategy
        if node.name == "cond":
            # The GPU compiler can abort on a loop in a region in a branch. See
            # `test_control_flow_compiles_sharded[loop_in_a_switch]`.
            strategy = dataclasses.replace(strategy, control_flow="around")
        if node.rare:
            # Its time does not count, and streaming needs the least memory.
            strategy = dataclasses.replace(strategy, mode="stream")
        if node.rare and self.backend.rewrites_steps:
            limits = dataclasses.replace(self.limits, largest_group=self.limits.largest_group // 4)
            strategy = dataclasses.replace(strategy, limits=limits)
        return strategy

    def _pieces_wanted(self, run: list[Node]) -> int:
        """0 if the run should stay whole."""
        if not (rules.can_be_cut(run[0]) and self.placed.uses_link(run)):
            return 0
        size, piece = _size(run), max(self.group_bytes // 2, self.limits.smallest_piece)
        largest_call = max(self.limits.largest_whole_leaf, self.total // 8)
        # The operand of a reduction would come to the device whole, with no gradient to replace.
        is_one_call = self._is_hosted(run) and not any(map(rules.is_total, run))
        largest_whole = largest_call if is_one_call else piece
        return math.ceil(size / piece) if size > largest_whole else 0

    def _pieces(self, nodes: list[Node]) -> Pieces | Loop | None:
        placed, wanted = self.placed, self._pieces_wanted(nodes)
        if not wanted:
            return None
        if not self.backend.rewrites_steps:
            return tpu_pieces.plan(placed, nodes, wanted, self.backend)
        run = loop_plan.find(placed, nodes, wanted)
        return run and loop_plan.plan(
            placed, [run], loop_plan.count_for(run.rows, wanted), self.inner
        )
