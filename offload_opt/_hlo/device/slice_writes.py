"""Has a GPU's host call write its slices itself, into the arrays in host memory.

A JAX program cannot ask for that: XLA keeps a call's result in host memory only if no later call
reads it. So the program has the call return each new slice, which goes to the device and is then
written back. That is right without this rewrite, but crosses the link twice more.

It runs on the scheduled program, after `hazards.pin` has made each write wait for the readers of
the old array. So a write may move into the call if all that it waits for can come first.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence

from offload_opt._hlo import editing, proto
from offload_opt._hlo.host import loops
from offload_opt._hlo.proto import Message

_COPYABLE = loops.ELEMENTWISE | {"bitcast", "constant", "dynamic-update-slice", "parameter"}


def move_into_calls(module: Message) -> bool:
    """Edits `module`, and says whether it changed."""
    computations = {c.id: c for c in module.computations}
    sequences = editing.sequences(module)
    everything = [i for c in module.computations for i in c.instructions]
    callers = collections.Counter(c for i in everything for c in i.called_computation_ids)
    changed = False
    for computation in module.computations:
        dropped, is_edited = list[int](), False
        for start in [i for i in computation.instructions if i.opcode == "async-start"]:
            wrapper = computations[start.called_computation_ids[0]]
            steps = editing.host_code(start, computations)
            if not (steps and any(proto.is_marked(i, proto.SLICES_MARK) for i in (start, *steps))):
                continue
            code = computations[proto.root(wrapper).called_computation_ids[0]]
            if not callers[wrapper.id] == callers[code.id] == 1:
                continue
            if not proto.root(code).shape.tuple_shapes:
                _return_a_tuple(computation, start, wrapper, code, sequences[computation.id])
                is_edited = True
            if proto.root(code).opcode == "tuple":
                dropped += _Call(computation, start, wrapper, code, computations).take_writes()
                for edited in (wrapper, code):
                    editing.settle(edited, sequences.get(edited.id))
        if dropped or is_edited:
            editing.settle(computation, sequences[computation.id], dropped)
            changed = True
    if changed:
        editing.drop_unused_computations(module)
    return changed


def _return_a_tuple(
    around: Message, start: Message, wrapper: Message, code: Message, sequence: Message
) -> None:
    """Gives a call with one result, such as an accumulator's, the form that the others have."""
    old = proto.root(code)
    shape = type(old.shape)(element_type=proto.TUPLE, tuple_shapes=[old.shape])
    code.root_id = next(proto.unused_ids(code))
    name = f"results.{code.root_id}"
    code.instructions.add(
        name=name, id=code.root_id, opcode="tuple", shape=shape, operand_ids=[old.id]
    )
    (result,) = editing.users(around.instructions)[start.id]
    done = editing.append(around, result, proto.unused_ids(around), [start.id])
    done.control_predecessor_ids[:] = result.control_predecessor_ids
    for results in (proto.root(wrapper).shape, start.shape.tuple_shapes[1], done.shape):
        results.CopyFrom(type(shape)(element_type=proto.TUPLE, tuple_shapes=[results]))
    for pair in start.output_operand_aliasing:
        pair.output_shape_index.append(0)
    element = type(result)(name=result.name, id=result.id, shape=result.shape)
    element.opcode, element.operand_ids[:] = "get-tuple-element", [done.id]
    result.CopyFrom(element)
    sequence.insert(list(sequence).index(result.id), done.id)


class _Call:
    def __init__(
        self,
        around: Message,
        start: Message,
        wrapper: Message,
        code: Message,
        computations: Mapping[int, Message],
    ) -> None:
        self.start, self.wrapper, self.code, self.computations = start, wrapper, code, computations
        self.instructions = {i.id: i for i in around.instructions}
        self.users = editing.users(around.instructions)
        (self.done,) = self.users[start.id]
        self.ids = proto.unused_ids(code)

    def take_writes(self) -> list[int]:
        """Returns the instructions that are no longer needed."""
        results = self.users[self.done.id]
        readers = collections.Counter(x.tuple_index for x in results)
        if {x.opcode for x in results} != {"get-tuple-element"}:
            return []
        paths = (self._path_to_write(x) for x in results if readers[x.tuple_index] == 1)
        return [this for path in filter(None, paths) for this in self._take(path)]

    def _path_to_write(self, result: Message) -> list[Message] | None:
        """From a result, through any bitcast, to the start of the copy that alone reads it."""
        path = [result]
        while len(self.users[path[-1].id]) == 1 and path[-1].opcode != "async-start":
            path += self.users[path[-1].id]
            if path[-1].opcode not in ("bitcast", "async-start"):
                return None
        write = path[-1]
        if write.opcode != "async-start" or not proto.is_on_host(write.shape, (0, 0)):
            return None
        body = editing.async_body(write, self.computations)
        steps = {step.id: step for step in body.instructions}
        root = steps[body.root_id]
        is_plain = root.opcode == "dynamic-update-slice" and all(
            step.opcode in _COPYABLE and loops.is_row_major(step.shape) for step in steps.values()
        )
        in_place = is_plain and steps[root.operand_ids[0]] == editing.parameters(body)[0]
        return path if in_place and all(loops.is_row_major(x.shape) for x in path[:-1]) else None

    def _take(self, path: Sequence[Message]) -> list[int]:
        start, done, write, number = self.start, self.done, path[-1], path[0].tuple_index
        gone = [x.id for x in path]
        own = {start.id, done.id, *gone}
        ordered = {x for i in (done, *path) for x in i.control_predecessor_ids} - own
        earlier = ordered | set(write.operand_ids) - own
        taken = {start.operand_ids[pair.operand_index] for pair in start.output_operand_aliasing}
        if (
            start.id in editing.upstream(earlier, self.instructions)
            or write.operand_ids[0] in taken
        ):
            return []
        start.control_predecessor_ids.extend(ordered - set(start.control_predecessor_ids))

        root = proto.root(self.code)
        given = [
            root.operand_ids[number] if x in gone else self._parameter(x) for x in write.operand_ids
        ]
        written = _copy(editing.async_body(write, self.computations), given, self.code, self.ids)
        root.operand_ids[number] = written.id
        root.shape.tuple_shapes[number].CopyFrom(written.shape)
        (finished,) = self.users[write.id]
        for results in (proto.root(self.wrapper).shape, start.shape.tuple_shapes[1], done.shape):
            results.tuple_shapes[number].CopyFrom(finished.shape)
        whole = list(start.operand_ids).index(write.operand_ids[0])
        start.output_operand_aliasing.add(output_shape_index=[1, number], operand_index=whole)

        element = type(finished)(name=finished.name, id=finished.id, shape=finished.shape)
        element.opcode, element.tuple_index, element.operand_ids[:] = (
            "get-tuple-element",
            number,
            [done.id],
        )
        element.control_predecessor_ids.extend(set(finished.control_predecessor_ids) - own)
        finished.CopyFrom(element)
        for later in self.instructions.values():
            if not set(gone).isdisjoint(later.control_predecessor_ids):
                kept = {finished.id if x in gone else x for x in later.control_predecessor_ids}
                later.control_predecessor_ids[:] = kept
        return gone

    def _parameter(self, operand: int) -> int:
        """What stands for an instruction inside the host code. The call is given it if need be."""
        source, start = self.instructions[operand], self.start
        if source.opcode == "constant":
            return editing.append(self.code, source, self.ids, []).id
        if operand not in start.operand_ids:
            fields = {
                "opcode": "parameter",
                "shape": source.shape,
                "parameter_number": len(start.operand_ids),
            }
            outer_id, inner_id = next(proto.unused_ids(self.wrapper)), next(self.ids)
            self.wrapper.instructions.add(name=f"given.{outer_id}", id=outer_id, **fields)
            inner = self.code.instructions.add(name=f"given.{inner_id}", id=inner_id, **fields)
            inner.shape.layout.memory_space = 0
            call = proto.root(self.wrapper)
            call.operand_ids.append(outer_id)
            start.operand_ids.append(operand)
            start.shape.tuple_shapes[0].tuple_shapes.append(source.shape)
        return editing.parameters(self.code)[list(start.operand_ids).index(operand)].id


def _copy(body: Message, given: Sequence[int], code: Message, ids: Iterator[int]) -> Message:
    """Appends the steps of `body` to host code, and returns their root."""
    known = {step.id: this for step, this in zip(editing.parameters(body), given, strict=True)}
    shapes = {step.id: step.shape for step in code.instructions}
    for step in editing.parameters(body):
        if shapes[known[step.id]].dimensions != step.shape.dimensions:
            reshaped = editing.append(code, step, ids, [known[step.id]])
            reshaped.opcode, reshaped.parameter_number = "reshape", 0
            known[step.id] = reshaped.id
    for step in body.instructions:
        if step.opcode != "parameter":
            copy = editing.append(code, step, ids, [known[x] for x in step.operand_ids])
            copy.opcode = "reshape" if step.opcode == "bitcast" else step.opcode
            copy.shape.layout.memory_space, copy.backend_config = 0, b""
            known[step.id] = copy.id
    return next(step for step in code.instructions if step.id == known[body.root_id])
