"""Has a GPU's host call write its slices itself, into the arrays in host memory.

A JAX program cannot ask for that: XLA keeps a call's result in host memory only if no later call
reads it. So the program has the call return each new slice, which goes to the device and is then
written back. That is right without this rewrite, but crosses the link twice more.

    slice = host_call(whole, i)
    new = dynamic-update-slice(whole, slice, i)   ->   new = host_call(whole, i)  # over `whole`

It runs on the scheduled program, after `hazards.pin` has made each write wait for the readers of
the old array. So a write may move into the call if all that it waits for can come first.
"""

import collections
from collections.abc import Callable, Iterable, Sequence

from offload_opt._hlo import editing, proto, scheduler
from offload_opt._hlo.host import loops
from offload_opt._hlo.shapes import Shape
from offload_opt._hlo.view import Alias, Computation, Instruction, Module

_COPYABLE = loops.ELEMENTWISE | {"bitcast", "constant", "dynamic-update-slice", "parameter"}

_Path = Sequence[Instruction]
"""What lies between one of a call's results and that slice's write:

    done -> [get-tuple-element -> any bitcasts -> the write's start] -> the write's end
"""


def move_into_calls(module: Module) -> bool:
    """Edits `module`, and says whether it changed."""
    changed = False
    for computation in module.device_computations():
        dropped, is_edited = set[Instruction](), False
        for call in _calls_with_slices(computation):
            if not call.code.root.shape.parts:
                call.return_a_tuple()
                is_edited = True
            if call.code.root.op == "tuple":
                dropped |= call.take_writes()
                editing.settle(call.wrapper)
                editing.settle(call.code)
        if dropped or is_edited:
            editing.settle(computation, dropped)
            changed = True
    if changed:
        editing.drop_unused_computations(module)
    return changed


def _calls_with_slices(computation: Computation) -> list["_Call"]:
    found = []
    for start in computation.listed:
        if (code := start.host_code) and start.done and start.mark(proto.SLICES_MARK) is not None:
            is_shared = len(start.callees[0].callers) > 1 or len(code.callers) > 1
            if not is_shared:  # Or the edit would reach others.
                found.append(_Call(start, start.done, code))
    return found


class _Call:
    """One host call. Its `start` runs a `wrapper`, whose root calls the host's `code`."""

    def __init__(self, start: Instruction, done: Instruction, code: Computation) -> None:
        self.start, self.done, self.wrapper, self.code = start, done, start.callees[0], code

    def return_a_tuple(self) -> None:
        """Gives a call with one result, such as an accumulator's, the form that the others have."""
        start, code, result = self.start, self.code, self.done
        shape = Shape.tuple_of([code.root.shape])
        code.root = editing.add(code, "results.{id}", "tuple", shape, [code.root])
        # The old end keeps its readers, and becomes the first element of a new end.
        self.done = start.done = editing.add_copy(start.parent, result, [start])
        self.done.waits_for = result.waits_for
        editing.replace(result, "get-tuple-element", self.done)
        start.parent.schedule.insert(start.parent.schedule.index(result), self.done)
        self._restate_results(lambda old: Shape.tuple_of([old]))
        start.aliases = tuple(x._replace(result=(*x.result, 0)) for x in start.aliases)

    def _restate_results(self, changed: Callable[[Shape], Shape]) -> None:
        """In each place outside its host code where the call states the shape of its results."""
        for i in (self.wrapper.root, self.done):
            i.shape = changed(i.shape)
        self.start.shape = self.start.shape.with_part(1, changed(self.start.shape.parts[1]))

    def take_writes(self) -> set[Instruction]:
        """Returns the instructions that are no longer needed."""
        results, dropped = list(self.done.users), set[Instruction]()
        if any(x.op != "get-tuple-element" for x in results):
            return dropped
        readers = collections.Counter(x.index for x in results)
        paths = [_path_to_write(result) for result in results if readers[result.index] == 1]
        for path in paths:
            if path and _is_plain_write(path) and self._can_move(path):
                self._move(path)
                dropped.update(path)
        return dropped

    def _can_move(self, path: _Path) -> bool:
        """Whether all that the write waits for can precede the call, and its array is free."""
        start, write = self.start, path[-1]
        needed = self._waits(path) + self._outside(path, write.operands)
        overwritten = [start.operands[alias.operand] for alias in start.aliases]
        return start not in scheduler.upstream(needed) and write.operands[0] not in overwritten

    def _outside(self, path: _Path, sources: Iterable[Instruction]) -> list[Instruction]:
        """The call and the path become one, so an edge between them no longer means anything."""
        return [x for x in dict.fromkeys(sources) if x not in (self.start, self.done, *path)]

    def _waits(self, path: _Path) -> list[Instruction]:
        """The control predecessors of the write, such as the readers of the old array."""
        return self._outside(path, (x for i in (self.done, *path) for x in i.waits_for))

    def _move(self, path: _Path) -> None:
        start, write, number = self.start, path[-1], path[0].index
        (write_end,) = write.users
        start.waits_for += [x for x in self._waits(path) if x not in start.waits_for]

        # The host code does the write, and returns the whole array in place of the slice.
        root = self.code.root
        results = list(root.operands)
        given = [results[number] if x in path else self._parameter(x) for x in write.operands]
        results[number] = _copy(write.work, given, self.code)
        root.set_operands(results)
        root.shape = root.shape.with_part(number, results[number].shape)
        self._restate_results(lambda old: old.with_part(number, write_end.shape))
        start.aliases += (Alias((1, number), start.operands.index(write.operands[0])),)

        # What read the written array, or waited for the path, now follows that result.
        end_waits = self._outside(path, write_end.waits_for)
        editing.replace(write_end, "get-tuple-element", self.done, number)
        write_end.waits_for = end_waits
        gone = set(path)
        for later in start.parent.listed:
            if not gone.isdisjoint(later.waits_for):
                kept = (write_end if x in gone else x for x in later.waits_for)
                later.waits_for = list(dict.fromkeys(kept))

    def _parameter(self, source: Instruction) -> Instruction:
        """What stands for an instruction inside the host code. The call is given it if need be."""
        start, call, shape = self.start, self.wrapper.root, source.shape
        if source.op == "constant":
            return editing.add_copy(self.code, source, ())
        if source not in start.operands:
            at = len(start.operands)
            outer = editing.add(self.wrapper, "given.{id}", "parameter", shape, index=at)
            editing.add(
                self.code, "given.{id}", "parameter", shape.without_memory_space(), index=at
            )
            call.set_operands([*call.operands, outer])
            start.set_operands([*start.operands, source])
            given = Shape.tuple_of([*start.shape.parts[0].parts, shape])
            start.shape = start.shape.with_part(0, given)
        return self.code.parameters[start.operands.index(source)]


def _path_to_write(result: Instruction) -> _Path | None:
    """None if the slice has another reader, which would still need it on the device."""
    path = [result]
    while path[-1].op != "async-start":
        readers = path[-1].users
        if len(set(readers)) != 1 or readers[0].op not in ("bitcast", "async-start"):
            return None
        path.append(readers[0])
    return path


def _is_plain_write(path: _Path) -> bool:
    """Whether it writes into its first operand, a host array, by steps that host code has."""
    *leading, write = path
    body = write.work
    return (
        write.shape.at((0, 0)).on_host
        and body.root.op == "dynamic-update-slice"
        and body.root.operands[0] is body.parameters[0]
        and all(step.op in _COPYABLE for step in body.listed)
        # A bitcast becomes a reshape, which is the same only in this layout.
        and all(x.shape.is_row_major for x in (*leading, *body.listed))
    )


def _copy(body: Computation, given: Sequence[Instruction], code: Computation) -> Instruction:
    """Appends the steps of `body` to host code, and returns their root."""
    copies = dict(zip(body.parameters, given, strict=True))
    for step in body.parameters:
        if copies[step].shape.dims != step.shape.dims:
            copies[step] = editing.add_copy(code, step, [copies[step]])
            copies[step].op = "reshape"
    for step in body.listed:
        if step.op != "parameter":
            copy = copies[step] = editing.add_copy(code, step, [copies[x] for x in step.operands])
            copy.op = "reshape" if step.op == "bitcast" else step.op
            copy.shape, copy.backend_config = step.shape.without_memory_space(), b""
    return copies[body.root]
