"""Rebuilds host code that updates slices of whole arrays, so that it touches nothing else.

XLA compiles it as if the arrays had to be kept: it copies each, and loops once for each result.
This writes all of a leaf's slices in place, in one loop. XLA's CPU backend cannot make a result
of another shape in that loop, so a second one makes the result for the device from the new slices.
"""

import dataclasses
import graphlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from offload_opt._hlo import editing, proto
from offload_opt._hlo.host import loops
from offload_opt._hlo.proto import Message

_READ, _WRITE = "dynamic-slice", "dynamic-update-slice"


class _Unknown(Exception):
    """The code is not of the form that this rewrite knows."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Step:
    """An instruction, without the fusion or the copies around it. Equal steps are one object."""

    like: Message
    operands: tuple["_Step", ...]

    def walk(self, stop: Mapping["_Step", object], seen: set["_Step"]) -> Iterator["_Step"]:
        """Itself and what it is made from, operands first."""
        if self not in seen:
            seen.add(self)
            for operand in () if self in stop else self.operands:
                yield from operand.walk(stop, seen)
            yield self


def rebuild(module: Message, pairs: Mapping[int, int]) -> bool:
    """`pairs` gives the parameter that some results overwrite. Says whether `module` changed."""
    main = proto.entry(module)
    given = editing.parameters(main)
    try:
        results = _Reader(module).results(main, [_Step(_copied(x), ()) for x in given])
        writes = [results[number] for number in pairs]
        if not all(
            x.like.opcode == _WRITE and x.operands[0].like.id == given[at].id
            for x, at in zip(writes, pairs.values(), strict=True)
        ):
            return False
        plan = _plan(results, writes)
    except (_Unknown, graphlib.CycleError):
        return False
    _Writer(module, main).write(plan, results)
    return True


def _copied(instruction: Message) -> Message:
    copy = type(instruction)()
    copy.CopyFrom(instruction)
    return copy


class _Reader:
    def __init__(self, module: Message) -> None:
        self.computations = {c.id: c for c in module.computations}
        self.steps: dict[tuple[bytes, tuple[_Step, ...]], _Step] = {}

    def results(self, computation: Message, given: Sequence[_Step]) -> list[_Step]:
        known: dict[int, list[_Step]] = {}
        for i in computation.instructions:
            operands = [step for x in i.operand_ids for step in known[x]]
            match i.opcode:
                case "parameter":
                    known[i.id] = [given[i.parameter_number]]
                case "tuple":
                    known[i.id] = operands
                case "copy" if loops.is_row_major(i.shape):
                    known[i.id] = operands
                case "get-tuple-element":
                    known[i.id] = [operands[i.tuple_index]]
                case "fusion" | "call":
                    known[i.id] = self.results(
                        self.computations[i.called_computation_ids[0]], operands
                    )
                case _:
                    known[i.id] = [self._step(i, tuple(operands))]
        return known[computation.root_id]

    def _step(self, i: Message, operands: tuple[_Step, ...]) -> _Step:
        is_scalar = [math.prod(x.like.shape.dimensions) == 1 for x in operands]
        is_known = (
            i.opcode in loops.ELEMENTWISE
            or (i.opcode in (_READ, _WRITE) and operands[0].like.opcode == "parameter")
            or (i.opcode in ("broadcast", "bitcast", "reshape") and all(is_scalar))
            or (i.opcode == "constant" and not i.shape.dimensions)
        )
        if not (is_known and loops.is_row_major(i.shape)):
            raise _Unknown
        bare = _copied(i)
        for field in (
            "name",
            "id",
            "operand_ids",
            "control_predecessor_ids",
            "metadata",
            "frontend_attributes",
            "backend_config",
        ):
            bare.ClearField(field)
        key = bare.SerializeToString(deterministic=True), operands
        return self.steps.setdefault(key, _Step(_copied(i), operands))


@dataclasses.dataclass(frozen=True)
class _Loop:
    results: list[_Step]
    reread: Mapping[_Step, _Step]
    """New slices that it reads back from memory, and the write that put each there."""


def _plan(results: Sequence[_Step], writes: Sequence[_Step]) -> list[_Loop]:
    """Loops, in an order in which none reads an old slice that an earlier one has replaced."""
    write_of = {write.operands[0]: write for write in writes}
    new_slices = {write.operands[1]: write for write in writes}

    def old_reads(step: _Step, stop: Mapping[_Step, _Step]) -> set[_Step]:
        """The writes to the arrays that `step` reads as they were."""
        found = set()
        for x in (x for x in step.walk(stop, set()) if x not in stop):
            if x.like.opcode == _WRITE or (
                x.like.opcode != _READ and not write_of.keys().isdisjoint(x.operands)
            ):
                raise _Unknown
            if x.like.opcode == _READ and (write := write_of.get(x.operands[0])):
                if (
                    x.operands[1:] != write.operands[2:]
                    or x.like.shape != write.operands[1].like.shape
                ):
                    raise _Unknown
                found.add(write)
        return found

    others = [step for step in dict.fromkeys(results) if step not in writes]
    if len(others) + len(writes) != len(results) or any(
        x.like.opcode == "parameter" for x in others
    ):
        raise _Unknown
    first = [_Loop([x], {}) for x in others if old_reads(x, new_slices)]
    last = [_Loop([x], new_slices) for x in others if not old_reads(x, new_slices)]

    leaves = DisjointSet(writes)
    first_reader: dict[_Step, _Step] = {}
    for write in writes:
        for x in write.operands[1].walk({}, set()):
            if x.like.opcode == "parameter" and x.like.shape.dimensions:
                leaves.merge(write, first_reader.setdefault(x, write))
        for other in old_reads(write.operands[1], {}):
            leaves.merge(write, other)
    by_leaf = ([x for x in writes if x in leaf] for leaf in leaves.subsets())
    return [*first, *(x for leaf in by_leaf for x in _loops_of_leaf(leaf, old_reads)), *last]


def _loops_of_leaf(
    writes: list[_Step], old_reads: Callable[[_Step, Mapping[_Step, _Step]], set[_Step]]
) -> list[_Loop]:
    """A loop writes slices of one type. A later one reads back what earlier ones have written.

    So a host weight follows its master, though each is computed from the other's old value.
    """

    def kind(write: _Step) -> object:
        return write.like.shape, write.operands[1].like.shape, write.operands[2:]

    found, written = list[_Loop](), dict[_Step, _Step]()
    while writes:
        needs = {x: old_reads(x.operands[1], written) - {x} for x in writes}
        for leader in sorted(writes, key=lambda x: -sum(kind(y) == kind(x) for y in writes)):
            run = [x for x in writes if kind(x) == kind(leader)]
            while run:  # What the others still need as it was must wait.
                stop = written | {x.operands[1]: x for x in run}
                rest = [x for x in writes if x not in run]
                blocked = {y for x in rest for y in old_reads(x.operands[1], stop)}
                if blocked.isdisjoint(run):
                    break
                run = [x for x in run if x not in blocked]
            if run:
                break
        else:
            raise _Unknown
        readers = {x: {y for y in run if x in needs[y]} for x in run}
        found.append(_Loop(list(graphlib.TopologicalSorter(readers).static_order()), written))
        writes, written = rest, stop  # pyright: ignore[reportPossiblyUnboundVariable]
    return found


class _Writer:
    def __init__(self, module: Message, main: Message) -> None:
        self.module, self.main, self.ids = module, main, proto.unused_ids(main)
        self.read = next(
            (_copied(i) for c in module.computations for i in c.instructions if i.opcode == _READ),
            None,
        )
        self.made: dict[_Step, int] = {}

    def write(self, plan: Sequence[_Loop], results: Sequence[_Step]) -> None:
        main, shape = self.main, _copied(proto.root(self.main)).shape
        old = {i.id for i in main.instructions if i.opcode != "parameter"}
        previous: list[int] = []
        for loop in plan:
            fusion = self._fuse(loop)
            fusion.control_predecessor_ids[:], previous = previous, [fusion.id]
            for index, step in enumerate(loop.results):
                self.made[step] = (
                    fusion.id
                    if len(loop.results) == 1
                    else self._add(
                        "get-tuple-element", step.like.shape, [fusion.id], tuple_index=index
                    ).id
                )
        main.root_id = self._add("tuple", shape, [self.made[step] for step in results]).id
        editing.settle(main, None, old)
        editing.drop_unused_computations(self.module)

    def _add(
        self, opcode: str, shape: Message, operands: Sequence[int], **fields: object
    ) -> Message:
        this = next(self.ids)
        return self.main.instructions.add(
            name=f"slices.{this}",
            id=this,
            opcode=opcode,
            shape=shape,
            operand_ids=operands,
            **fields,
        )

    def _fuse(self, loop: _Loop) -> Message:
        number = max(c.id for c in self.module.computations) + 1
        body = self.module.computations.add(name=f"slices_loop.{number}", id=number)
        # An instruction's id begins with its computation's.
        ids, operands, inside = itertools.count(number << 32), [], dict[_Step, int]()

        def parameter(source: int, shape: Message) -> int:
            this = next(ids)
            body.instructions.add(
                name=f"given.{this}",
                id=this,
                opcode="parameter",
                shape=shape,
                parameter_number=len(operands),
            )
            operands.append(source)
            return this

        def add(step: _Step) -> int:
            if step in inside:
                return inside[step]
            if write := loop.reread.get(step):
                if self.read is None:
                    raise RuntimeError("host code writes slices and reads none")
                whole = parameter(self.made[write], write.like.shape)
                made = editing.append(body, self.read, ids, [whole, *map(add, write.operands[2:])])
                made.shape.CopyFrom(step.like.shape)
                made.dynamic_slice_sizes[:] = step.like.shape.dimensions
                inside[step] = made.id
            elif step.like.opcode == "parameter":
                inside[step] = parameter(step.like.id, step.like.shape)
            else:
                inside[step] = editing.append(
                    body, step.like, ids, list(map(add, step.operands))
                ).id
            return inside[step]

        roots = list(map(add, loop.results))
        shape = loop.results[0].like.shape
        body.root_id = roots[0]
        if len(roots) > 1:
            shape = type(shape)(
                element_type=proto.TUPLE, tuple_shapes=[x.like.shape for x in loop.results]
            )
            body.root_id = next(ids)
            body.instructions.add(
                name=f"results.{body.root_id}",
                id=body.root_id,
                opcode="tuple",
                shape=shape,
                operand_ids=roots,
            )
        return self._add(
            "fusion", shape, operands, fusion_kind="kLoop", called_computation_ids=[number]
        )
