"""Predicts which values of a GPU program XLA will leave in host memory.

It decides that later, by following each value as this does. Anything unfamiliar counts as no.
The module has no memory spaces in its shapes yet.

    state = parameter(0)            # begins on the host, if the signature says so
    doubled = add(state, state)     # does not, and so `state` does not end there
    ROOT new = MoveToHost(doubled)  # begins there, and ends there if the signature says so
"""

from collections.abc import Iterator

from offload_opt._hlo.shapes import Index
from offload_opt._hlo.view import Computation, Instruction


def begins_on_host(value: Instruction, index: Index = ()) -> bool:
    """Whether this element of `value` is a host argument, or was moved to the host."""
    module = value.parent.module
    match value.op:
        case "get-tuple-element":
            return begins_on_host(value.operands[0], (value.index, *index))
        case "tuple":
            return begins_on_host(value.operands[index[0]], index[1:])
        case "opt-barrier" | "reshape":
            return begins_on_host(value.operands[0], index)
        case "custom-call" if value.target == "LayoutConstraint":
            return begins_on_host(value.operands[0], index)
        case "while" if _fills_in(value, index):
            return begins_on_host(value.operands[0], index)
        case "conditional":
            return all(begins_on_host(branch.root, index) for branch in value.callees)
        case "parameter" if value.parent is module.entry:
            return module.declared_parameters[value.index].at(index).on_host
        case "parameter" if loop := _loop_of(value.parent):
            return begins_on_host(loop.operands[0], index)
        case "parameter":
            return _is_given_host_array(value.parent, index)
    return value.target == "MoveToHost"


def _is_given_host_array(branch: Computation, index: Index) -> bool:
    """Whether only conditionals call this computation, each with a host array at `index`."""
    for caller in branch.callers:
        if caller.op != "conditional":
            return False
        # The first operand chooses the branch, and each of the others is for one branch.
        for callee, given in zip(caller.callees, caller.operands[1:], strict=True):
            if callee is branch and not begins_on_host(given, index):
                return False
    return True


def _loop_of(body: Computation) -> Instruction | None:
    """The loop whose body this is. JAX keeps a carry in one memory."""
    callers = body.callers
    is_body = len(callers) == 1 and callers[0].op == "while" and callers[0].callees[0] is body
    return callers[0] if is_body else None


def _fills_in(loop: Instruction, index: Index) -> bool:
    """Whether each turn only writes a slice from the device into this part of the carry."""
    root = loop.callees[0].root
    if root.op != "tuple" or len(index) != 1:
        return False
    write = root.operands[index[0]]
    if write.op != "dynamic-update-slice":
        return False
    whole = write.operands[0]
    return (
        whole.op == "get-tuple-element"
        and whole.index == index[0]
        and whole.operands[0].op == "parameter"
        and write.operands[1].target == "MoveToHost"
    )


def ends_on_host(value: Instruction) -> bool:
    """Whether `value` is returned in host memory, and nothing computes with it on the way."""
    return set(_ends(value, ())) == {True}


def _ends(value: Instruction, index: Index) -> Iterator[bool]:
    """For each place where this element of `value` ends up, whether that is the host."""
    parent, module = value.parent, value.parent.module
    if value is module.entry.root:
        yield module.declared_result.at(index).on_host
    elif value is parent.root:
        for caller in parent.callers:
            if caller.op == "conditional" or _loop_of(parent):
                yield from _ends(caller, index)
            else:
                yield False
    for user in dict.fromkeys(value.users):
        if user.op == "get-tuple-element":
            if index[:1] == (user.index,):
                yield from _ends(user, index[1:])
        elif user.op == "tuple":
            for position, operand in enumerate(user.operands):
                if operand is value:
                    yield from _ends(user, (position, *index))
        elif user.op == "opt-barrier" or user.target == "MoveToHost":
            yield from _ends(user, index)
        else:
            yield False
