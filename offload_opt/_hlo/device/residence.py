"""Predicts which values of a GPU program XLA will leave in host memory.

It decides that later, by following each value as this does. Anything unfamiliar counts as no.
"""

import collections
from collections.abc import Iterator

from offload_opt._hlo import proto
from offload_opt._hlo.proto import Message

Index = tuple[int, ...]


class Residence:
    def __init__(self, module: Message) -> None:
        self.signature, self.entry = module.host_program_shape, module.entry_computation_id
        self.computations = {c.id: c for c in module.computations}
        self.instructions = {i.id: i for c in module.computations for i in c.instructions}
        self.parent = {i.id: c for c in module.computations for i in c.instructions}
        self.users: dict[int, list[Message]] = collections.defaultdict(list)
        self.elements: dict[tuple[int, int], list[Message]] = collections.defaultdict(list)
        """The instructions that take one element of a tuple."""
        self.uses: dict[int, list[tuple[Message, int]]] = collections.defaultdict(list)
        """All others that read a value, and at which position."""
        self.callers: dict[int, list[Message]] = collections.defaultdict(list)
        for instruction in self.instructions.values():
            for position, operand in enumerate(instruction.operand_ids):
                self.users[operand].append(instruction)
                if instruction.opcode == "get-tuple-element":
                    self.elements[operand, instruction.tuple_index].append(instruction)
                else:
                    self.uses[operand].append((instruction, position))
            for callee in instruction.called_computation_ids:
                self.callers[callee].append(instruction)

    def operand(self, instruction: Message, position: int = 0) -> Message:
        return self.instructions[instruction.operand_ids[position]]

    def begins_on_host(self, value: Message, index: Index = ()) -> bool:
        """Whether this element of `value` is a host argument, or was moved to the host."""
        match value.opcode:
            case "get-tuple-element":
                return self.begins_on_host(self.operand(value), (value.tuple_index, *index))
            case "tuple":
                return self.begins_on_host(self.operand(value, index[0]), index[1:])
            case "opt-barrier" | "reshape":
                return self.begins_on_host(self.operand(value), index)
            case "custom-call" if value.custom_call_target == "LayoutConstraint":
                return self.begins_on_host(self.operand(value), index)
            case "while" if self._fills_in(value, index):
                return self.begins_on_host(self.operand(value), index)
            case "conditional":
                roots = (self.computations[c].root_id for c in value.called_computation_ids)
                return all(self.begins_on_host(self.instructions[x], index) for x in roots)
            case "parameter" if self.parent[value.id].id == self.entry:
                return proto.is_on_host(self.signature.parameters[value.parameter_number], index)
            case "parameter" if self._loop_of(value):
                return self.begins_on_host(self.operand(self._loop_of(value)), index)
            case "parameter":
                branch = self.parent[value.id].id
                return all(
                    caller.opcode == "conditional"
                    and all(
                        self.begins_on_host(self.operand(caller, 1 + number), index)
                        for number, callee in enumerate(caller.called_computation_ids)
                        if callee == branch
                    )
                    for caller in self.callers[branch]
                )
        return value.custom_call_target == "MoveToHost"

    def _loop_of(self, value: Message) -> Message:
        """The loop in whose body `value` is, or None. JAX keeps a carry in one memory."""
        body = self.parent[value.id].id
        callers = self.callers[body]
        is_body = (
            len(callers) == 1
            and callers[0].opcode == "while"
            and callers[0].called_computation_ids[0] == body
        )
        return callers[0] if is_body else None

    def _fills_in(self, loop: Message, index: Index) -> bool:
        """Whether each turn only writes a slice from the device into this part of the carry."""
        root = self.instructions[self.computations[loop.called_computation_ids[0]].root_id]
        if root.opcode != "tuple" or len(index) != 1:
            return False
        write = self.operand(root, index[0])
        if write.opcode != "dynamic-update-slice":
            return False
        whole = self.operand(write)
        return (
            (whole.opcode, whole.tuple_index) == ("get-tuple-element", index[0])
            and self.operand(whole).opcode == "parameter"
            and self.operand(write, 1).custom_call_target == "MoveToHost"
        )

    def ends_on_host(self, value: Message) -> bool:
        """Whether `value` is returned in host memory, and nothing computes with it on the way."""
        return set(self._ends(value, ())) == {True}

    def _ends(self, value: Message, index: Index) -> Iterator[bool]:
        parent = self.parent[value.id]
        if value.id == parent.root_id and parent.id == self.entry:
            yield proto.is_on_host(self.signature.result, index)
        elif value.id == parent.root_id:
            for caller in self.callers[parent.id]:
                passes_on = caller.opcode == "conditional" or self._loop_of(value)
                yield from self._ends(caller, index) if passes_on else [False]
        for element in self.elements[value.id, index[0]] if index else ():
            yield from self._ends(element, index[1:])
        for user, position in self.uses[value.id]:
            if user.opcode == "tuple":
                yield from self._ends(user, (position, *index))
            elif user.opcode == "opt-barrier" or user.custom_call_target == "MoveToHost":
                yield from self._ends(user, index)
            else:
                yield False
