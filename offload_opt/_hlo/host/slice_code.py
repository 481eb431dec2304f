"""Rebuilds host code that updates slices of whole arrays, so that it touches nothing else.

XLA compiles it as if the arrays had to be kept: it copies each, and loops once for each result.
This writes all of a leaf's slices in place, in one loop. XLA's CPU backend cannot make a result
of another shape in that loop, so a second one makes the result for the device from the new slices.
"""

import dataclasses
import functools
import graphlib
from collections.abc import Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from offload_opt._hlo import editing
from offload_opt._hlo.host import loops
from offload_opt._hlo.shapes import Shape
from offload_opt._hlo.view import Computation, Instruction, Module, reached

_READ, _WRITE = "dynamic-slice", "dynamic-update-slice"


class _Unknown(Exception):
    """The code is not of the form that this rewrite knows."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Step:
    """An instruction, without the fusion or the copies around it. Equal steps are one object."""

    like: Instruction
    operands: tuple["_Step", ...]


_Written = Mapping[_Step, _Step]
"""New slices that can be read back from memory, and the write that put each there."""


@dataclasses.dataclass(frozen=True)
class _Loop:
    results: list[_Step]
    reread: _Written


def rebuild(module: Module, pairs: Mapping[int, int]) -> bool:
    """`pairs` gives the parameter that some results overwrite. Says whether `module` changed."""
    given = [_Step(parameter, ()) for parameter in module.entry.parameters]
    try:
        results = _flattened(module.entry, given, {})
        for result, number in pairs.items():
            if results[result].like.op != _WRITE or results[result].operands[0] != given[number]:
                return False
        plan = _Planner([results[result] for result in pairs]).loops(results)
    except (_Unknown, graphlib.CycleError):
        return False
    _write_code(module, plan, results)
    return True


def _flattened(
    computation: Computation, given: Sequence[_Step], steps: dict[object, _Step]
) -> list[_Step]:
    """The step for each of its results. `steps` has all so far, by what they compute."""
    known: dict[Instruction, list[_Step]] = {}
    for i in computation.listed:
        operands = [step for x in i.operands for step in known[x]]
        if i.op == "parameter":
            known[i] = [given[i.index]]
        elif i.op == "tuple" or (i.op == "copy" and i.shape.is_row_major):
            known[i] = operands
        elif i.op == "get-tuple-element":
            known[i] = [operands[i.index]]
        elif i.op in ("fusion", "call"):
            known[i] = _flattened(i.callees[0], operands, steps)
        elif _is_known(i, operands) and i.shape.is_row_major:
            step = _Step(i, tuple(operands))
            known[i] = [steps.setdefault((editing.operation(i), step.operands), step)]
        else:
            raise _Unknown
    return known[computation.root]


def _is_known(i: Instruction, operands: Sequence[_Step]) -> bool:
    if i.op in (_READ, _WRITE):
        return operands[0].like.op == "parameter"
    if i.op in ("broadcast", "bitcast", "reshape"):
        return all(x.like.shape.size == 1 for x in operands)
    return i.op in loops.ELEMENTWISE or (i.op == "constant" and not i.shape.dims)


def _made_from(step: _Step, written: _Written) -> set[_Step]:
    """Itself, and all that it must compute because it cannot read it back."""
    return reached([step], lambda x: () if x in written else x.operands).difference(written)


class _Planner:
    """Finds loops, in an order in which none reads an old slice that an earlier one has replaced.

    The operands of a write are the whole array, the new slice, and then its offsets.
    """

    def __init__(self, writes: Sequence[_Step]) -> None:
        self.writes = writes
        self.write_of = {write.operands[0]: write for write in writes}

    def loops(self, results: Sequence[_Step]) -> list[_Loop]:
        others = [step for step in dict.fromkeys(results) if step not in self.writes]
        has_repeats = len(others) + len(self.writes) != len(results)
        if has_repeats or any(x.like.op == "parameter" for x in others):
            raise _Unknown
        new_slices = {write.operands[1]: write for write in self.writes}
        first = [_Loop([x], {}) for x in others if self._old_reads(x, new_slices)]
        last = [_Loop([x], new_slices) for x in others if not self._old_reads(x, new_slices)]
        writing = [loop for leaf in self._leaves() for loop in self._loops_of_leaf(leaf)]
        return [*first, *writing, *last]

    def _old_reads(self, step: _Step, written: _Written) -> set[_Step]:
        """The writes to the arrays that `step` reads as they were."""
        found = set()
        for x in _made_from(step, written):
            reads_whole = x.like.op != _READ and not self.write_of.keys().isdisjoint(x.operands)
            if reads_whole or x.like.op == _WRITE:
                raise _Unknown
            if x.like.op == _READ and (write := self.write_of.get(x.operands[0])):
                _, new_slice, *offsets = write.operands
                if list(x.operands[1:]) != offsets or x.like.shape != new_slice.like.shape:
                    raise _Unknown
                found.add(write)
        return found

    def _leaves(self) -> list[list[_Step]]:
        """The writes, in groups that share no array."""
        leaves = DisjointSet(self.writes)
        first_reader: dict[_Step, _Step] = {}
        for write in self.writes:
            for x in _made_from(write.operands[1], {}):
                if x.like.op == "parameter" and x.like.shape.dims:
                    leaves.merge(write, first_reader.setdefault(x, write))
            for other in self._old_reads(write.operands[1], {}):
                leaves.merge(write, other)
        return [sorted(leaf, key=self.writes.index) for leaf in leaves.subsets()]

    def _loops_of_leaf(self, writes: list[_Step]) -> list[_Loop]:
        """A later loop reads back what earlier ones have written.

        So a host weight follows its master, though each is computed from the other's old value.
        """
        found, written = list[_Loop](), dict[_Step, _Step]()
        while writes:
            run = self._next_run(writes, written)
            needs = {x: self._old_reads(x.operands[1], written) - {x} for x in run}
            readers = {x: [y for y in run if x in needs[y]] for x in run}
            found.append(_Loop(list(graphlib.TopologicalSorter(readers).static_order()), written))
            written = written | {x.operands[1]: x for x in run}
            writes = [x for x in writes if x not in run]
        return found

    def _next_run(self, writes: Sequence[_Step], written: _Written) -> list[_Step]:
        """A loop writes slices of one type at one offset. The commonest kind is tried first."""
        kinds: dict[object, list[_Step]] = {}
        for x in writes:
            kinds.setdefault((x.like.shape, x.operands[1].like.shape, x.operands[2:]), []).append(x)
        for run in sorted(kinds.values(), key=len, reverse=True):
            while run:  # What the others still need as it was must wait.
                afterwards = {**written, **{x.operands[1]: x for x in run}}
                rest = [x for x in writes if x not in run]
                blocked = {y for x in rest for y in self._old_reads(x.operands[1], afterwards)}
                if blocked.isdisjoint(run):
                    return run
                run = [x for x in run if x not in blocked]
        raise _Unknown


def _write_code(module: Module, plan: Sequence[_Loop], results: Sequence[_Step]) -> None:
    """Replaces all of the entry but its parameters."""
    main = module.entry
    old = {i for i in main.listed if i.op != "parameter"}
    made: dict[_Step, Instruction] = {}
    previous = []
    for loop in plan:
        fusion = _fuse(module, loop, made)
        fusion.waits_for, previous = previous, [fusion]
        if len(loop.results) == 1:
            made[loop.results[0]] = fusion
            continue
        for at, step in enumerate(loop.results):
            shape = step.like.shape
            made[step] = editing.add(main, "slices.{id}", "get-tuple-element", shape, [fusion], at)
    returned = [made[step] for step in results]
    main.root = editing.add(main, "slices.{id}", "tuple", main.root.shape, returned)
    editing.settle(main, dropped=old)
    editing.drop_unused_computations(module)


def _fuse(module: Module, loop: _Loop, made: Mapping[_Step, Instruction]) -> Instruction:
    """Adds `loop` to the entry. `made` has the results of the loops before it."""
    body, operands = editing.new_computation(module, "slices_loop"), []

    def parameter(source: Instruction) -> Instruction:
        operands.append(source)
        return editing.add(body, "given.{id}", "parameter", source.shape, index=len(operands) - 1)

    @functools.cache
    def add(step: _Step) -> Instruction:
        if write := loop.reread.get(step):
            any_read = next((i for i in module.instructions() if i.op == _READ), None)
            if any_read is None:
                raise RuntimeError("host code writes slices and reads none")
            whole = parameter(made[write])
            read = editing.add_copy(body, any_read, [whole, *map(add, write.operands[2:])])
            read.shape = step.like.shape
            return read
        if step.like.op == "parameter":
            return parameter(step.like)
        return editing.add_copy(body, step.like, list(map(add, step.operands)))

    roots = list(map(add, loop.results))
    body.root = roots[0]
    if len(roots) > 1:
        shape = Shape.tuple_of(root.shape for root in roots)
        body.root = editing.add(body, "results.{id}", "tuple", shape, roots)
    return editing.add_loop(module.entry, "slices.{id}", body, operands)
