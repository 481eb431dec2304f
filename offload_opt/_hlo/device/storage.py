"""Finds which arrays of a scheduled program must lie in one buffer, and who reads and writes each.

XLA has removed its spare copies before it shows us the schedule. A loop's carry and its value for
the next turn are then one buffer, as are a donated argument and its result, with no edge to say so:

    old = get-tuple-element(carry), index=0     # one buffer ...
    y = dot(x, old)
    new = copy-done(copy-start(host))           # ... with this, so it must come after the dot
    ROOT tuple(new, y)

Where XLA's rule is not known, two arrays are taken to share. That can cost speed, but not numbers.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from offload_opt._hlo.shapes import Index, Shape
from offload_opt._hlo.view import BOOKKEEPING, CONTROL_FLOW, Alias, Computation, Instruction, Module

_KNOWN = (*CONTROL_FLOW, "async-start", "copy", "copy-start", "custom-call", "dot", "fusion")
"""These overwrite no operand, or only as their aliases and their callees show."""


@dataclasses.dataclass(eq=False)
class Array:
    """One result of one instruction. It is equal only to itself."""

    shape: Shape


Arrays = dict[Index, Array]
"""The results of one instruction. Bookkeeping passes the same objects on."""
Buffer = Array
"""A buffer goes by one of the arrays that lie in it."""


@dataclasses.dataclass(frozen=True)
class Access:
    """What one instruction touches, from when it is launched until the instruction `end`."""

    reads: frozenset[Buffer]
    writes: frozenset[Buffer]
    end: Instruction
    """Itself, unless it starts asynchronous work."""


class Storage:
    """The buffers of a module. It goes stale when an instruction or an operand changes."""

    def __init__(self, module: Module) -> None:
        self._shared = DisjointSet()
        self._accesses: dict[Computation, dict[Instruction, Access]] = {}
        self.arrays: dict[Instruction, Arrays] = {}
        self._visit(module.entry, is_fused=False)
        arguments = [self.arrays[parameter] for parameter in module.entry.parameters]
        self._share_aliases(module.donations, arguments, self.arrays[module.entry.root])

    def buffer(self, array: Array) -> Buffer:
        return self._shared[array]

    def buffers(self, instructions: Iterable[Instruction]) -> frozenset[Buffer]:
        """Those that hold the results of `instructions`."""
        arrays = (array for i in instructions for array in self.arrays[i].values())
        return frozenset(map(self.buffer, arrays))

    def accesses(self, computation: Computation) -> Mapping[Instruction, Access]:
        """For each instruction that launches work. The end of asynchronous work launches none."""
        if computation not in self._accesses:
            ends = {i.done for i in computation.listed}
            work = (i for i in computation.listed if i.op not in BOOKKEEPING and i not in ends)
            self._accesses[computation] = {i: self._access(i) for i in work}
        return self._accesses[computation]

    def _access(self, i: Instruction) -> Access:
        reads, end = self.buffers(i.operands), i.done or i
        # What a loop only passes on, it does not write.
        writes = frozenset() if i.op in CONTROL_FLOW else self.buffers([end])
        if i.op in (*CONTROL_FLOW, "async-start"):  # It may overwrite an operand and not return it.
            visible = reads | self.buffers([i])
            inside = (x for callee in i.callees for x in self.accesses(callee).values())
            writes = writes.union(*(access.writes & visible for access in inside))
        return Access(reads, writes, end)

    def _visit(self, computation: Computation, *, is_fused: bool) -> None:
        if computation.root in self.arrays:
            return
        for i in computation.listed:
            operands = [self.arrays[x] for x in i.operands]
            passed_on = _passed_on(i, operands)
            if passed_on is not None:
                self.arrays[i] = passed_on
                continue
            results = self.arrays[i] = {at: Array(shape) for at, shape in i.shape.arrays.items()}
            for array in results.values():
                self._shared.add(array)
            self._share_in_place(i, operands, results, is_fused)
            self._share_with_callees(i, operands, results, is_fused)

    def _share(self, one: Arrays, other: Arrays) -> None:
        for index in one.keys() & other.keys():
            self._shared.merge(one[index], other[index])

    def _share_aliases(
        self, aliases: Iterable[Alias], operands: Sequence[Arrays], results: Arrays
    ) -> None:
        for alias in aliases:
            self._share(_part(operands[alias.operand], alias.part), _part(results, alias.result))

    def _share_in_place(
        self, i: Instruction, operands: Sequence[Arrays], results: Arrays, is_fused: bool
    ) -> None:
        """Joins results with the operands that they overwrite."""
        self._share_aliases(i.aliases, operands, results)
        if i.op == "dynamic-update-slice":
            self._share(operands[0], results)
        elif i.op == "scatter":
            for operand, result in zip(operands, results.values(), strict=False):
                self._share(operand, {(): result})
        elif not is_fused and i.op not in _KNOWN:
            self._share_if_possible(operands, results)

    def _share_if_possible(self, operands: Sequence[Arrays], results: Arrays) -> None:
        """For such as a collective. With a result for each operand, each has only its own."""
        given = [array for arrays in operands for array in arrays.values()]
        made = list(results.values())
        is_paired = len(given) == len(made)
        pairs = zip(given, made, strict=True) if is_paired else itertools.product(given, made)
        for operand, result in pairs:
            if operand.shape == result.shape:
                self._shared.merge(operand, result)

    def _share_with_callees(
        self, i: Instruction, operands: Sequence[Arrays], results: Arrays, is_fused: bool
    ) -> None:
        """A callee works in its caller's buffers. So a fusion that ends in a write is in place."""

        def enter(callee: Computation, given: Sequence[Arrays], returned: Arrays) -> None:
            self._visit(callee, is_fused=is_fused or i.op == "fusion")
            for parameter, arrays in zip(callee.parameters, given, strict=True):
                self._share(self.arrays[parameter], arrays)
            self._share(self.arrays[callee.root], returned)

        match i.op:
            case "call" | "fusion":
                enter(i.callees[0], operands, results)
            case "async-start":
                enter(i.callees[0], operands, _part(results, [1]))
            case "conditional":
                for branch, given in zip(i.callees, operands[1:], strict=True):
                    enter(branch, [given], results)
            case "while":
                body, condition = i.callees
                self._share(operands[0], results)
                enter(body, operands, results)
                enter(condition, operands, {})


def _passed_on(i: Instruction, operands: Sequence[Arrays]) -> Arrays | None:
    """The results of an instruction that makes no array of its own."""
    match i.op:
        case "tuple":
            return {
                (position, *index): array
                for position, arrays in enumerate(operands)
                for index, array in arrays.items()
            }
        case "get-tuple-element":
            return _part(operands[0], [i.index])
        case "add-dependency" | "async-update" | "bitcast" | "opt-barrier":
            return operands[0]
        case "copy" if i.shape.is_tuple:  # It copies only the pointers.
            return operands[0]
        case "async-done":
            return _part(operands[0], [1])
        case "copy-done":
            return _part(operands[0], [0])
    return None


def _part(arrays: Arrays, prefix: Sequence[int]) -> Arrays:
    """One element of a tuple, or of tuples within tuples."""
    start, depth = tuple(prefix), len(prefix)
    if start in arrays:
        return {(): arrays[start]}
    return {index[depth:]: array for index, array in arrays.items() if index[:depth] == start}


class Usage:
    """The temporary buffers that each instruction of a computation makes and reads."""

    def __init__(self, storage: Storage, computation: Computation) -> None:
        order, accesses = computation.instructions, storage.accesses(computation)
        self.makes = {i: set[Buffer]() for i in order}
        self.reads = {i: set[Buffer]() for i in order}
        callers_own = storage.buffers([computation.root, *computation.parameters])
        temporary = set[Buffer]()
        for i in filter(accesses.__contains__, order):
            self.reads[i] = temporary & accesses[i].reads
            self.makes[i] = set(accesses[i].writes - callers_own - temporary)
            temporary |= self.makes[i]
            if i.done:  # A transfer holds both sides until it ends.
                self.reads[i.done] = self.reads[i] | self.makes[i]

    def frees(self, order: Sequence[Instruction]) -> Iterator[tuple[Instruction, set[Buffer]]]:
        """Each instruction, with the buffers that it is the last to use in this order."""
        last_use = {buffer: i for i in order for buffer in self.makes[i] | self.reads[i]}
        for i in order:
            yield i, {buffer for buffer in self.makes[i] | self.reads[i] if last_use[buffer] is i}

    def peak(self, order: Sequence[Instruction]) -> int:
        live = peak = 0
        for i, freed in self.frees(order):
            live += device_bytes(self.makes[i])
            peak = max(peak, live)
            live -= device_bytes(freed)
        return peak


def device_bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.shape.device_bytes for buffer in buffers)
