"""Predicts which values of a GPU program XLA will leave in host memory.

It decides that later, by following each value as this does. Anything unfamiliar counts as no.

    state = parameter(0)            # begins on the host, if the signature says so
    doubled = add(state, state)     # does not, and so `state` does not end there
    ROOT new = MoveToHost(doubled)  # begins there, and ends there if the signature says so
"""

import collections
from collections.abc import Iterator

from offload_opt._hlo import proto
from offload_opt._hlo.proto import Message

Index = tuple[int, ...]


class Residence:
    """Follows values through a module that has no memory spaces in its shapes yet."""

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

    def root(self, computation_id: int) -> Message:
        return self.instructions[self.computations[computation_id].root_id]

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
                roots = map(self.root, value.called_computation_ids)
                return all(self.begins_on_host(root, index) for root in roots)
            case "parameter" if self.parent[value.id].id == self.entry:
                return proto.is_on_host(self.signature.parameters[value.parameter_number], index)
            case "parameter" if loop := self._loop_of(value):
                return self.begins_on_host(self.operand(loop), index)
            case "parameter":
                return self._is_given_host_array(self.parent[value.id].id, index)
        return value.custom_call_target == "MoveToHost"

    def _is_given_host_array(self, branch: int, index: Index) -> bool:
        """Whether only conditionals call this computation, each with a host array at `index`."""
        for caller in self.callers[branch]:
            if caller.opcode != "conditional":
                return False
            # The first operand chooses the branch, and each of the others is for one branch.
            for position, callee in enumerate(caller.called_computation_ids, start=1):
                given = self.operand(caller, position)
                if callee == branch and not self.begins_on_host(given, index):
                    return False
        return True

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
        root = self.root(loop.called_computation_ids[0])
        if root.opcode != "tuple" or len(index) != 1:
            return False
        write = self.operand(root, index[0])
        if write.opcode != "dynamic-update-slice":
            return False
        whole = self.operand(write)
        return (
            whole.opcode == "get-tuple-element"
            and whole.tuple_index == index[0]
            and self.operand(whole).opcode == "parameter"
            and self.operand(write, 1).custom_call_target == "MoveToHost"
        )

    def ends_on_host(self, value: Message) -> bool:
        """Whether `value` is returned in host memory, and nothing computes with it on the way."""
        return set(self._ends(value, ())) == {True}

    def _ends(self, value: Message, index: Index) -> Iterator[bool]:
        """For each place where this element of `value` ends up, whether that is the host."""
        parent = self.parent[value.id]
        if value.id == parent.root_id and parent.id == self.entry:
            yield proto.is_on_host(self.signature.result, index)
        elif value.id == parent.root_id:
            for caller in self.callers[parent.id]:
                if caller.opcode == "conditional" or self._loop_of(value):
                    yield from self._ends(caller, index)
                else:
                    yield False
        if index:
            for element in self.elements[value.id, index[0]]:
                yield from self._ends(element, index[1:])
        for user, position in self.uses[value.id]:
            if user.opcode == "tuple":
                yield from self._ends(user, (position, *index))
            elif user.opcode == "opt-barrier" or user.custom_call_target == "MoveToHost":
                yield from self._ends(user, index)
            else:
                yield False
