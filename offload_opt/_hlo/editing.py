"""Small edits that several rewrites make."""

import collections
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence

from offload_opt._hlo import proto
from offload_opt._hlo.proto import Message


def sources(instruction: Message) -> tuple[int, ...]:
    """What must run before it."""
    return (*instruction.operand_ids, *instruction.control_predecessor_ids)


def users(instructions: Iterable[Message]) -> dict[int, list[Message]]:
    found = collections.defaultdict(list)
    for instruction in instructions:
        for operand in dict.fromkeys(instruction.operand_ids):
            found[operand].append(instruction)
    return found


def parameters(computation: Message) -> list[Message]:
    found = (i for i in computation.instructions if i.opcode == "parameter")
    return sorted(found, key=lambda i: i.parameter_number)


def host_code(start: Message, computations: Mapping[int, Message]) -> Sequence[Message]:
    """What a host call runs. On Explicit axes, only this keeps the call's marks."""
    wrappers = (proto.root(computations[x]) for x in start.called_computation_ids)
    call = next((x for x in wrappers if x.custom_call_target == "HostExecute"), None)
    return computations[call.called_computation_ids[0]].instructions if call else ()


def async_body(start: Message, computations: Mapping[int, Message]) -> Message:
    """The computation that holds a start's work, whose parameters are the start's operands."""
    wrapper = computations[start.called_computation_ids[0]]
    root = proto.root(wrapper)
    is_direct = list(root.operand_ids) == [x.id for x in parameters(wrapper)]
    if root.opcode == "fusion" and is_direct:
        return computations[root.called_computation_ids[0]]
    return wrapper


def ends(computation: Message) -> dict[int, int]:
    """For each start of asynchronous work, the instruction that waits for it."""
    instructions, found = {i.id: i for i in computation.instructions}, {}
    for done in computation.instructions:
        if done.opcode.endswith("-done"):
            start = instructions[done.operand_ids[0]]
            while start.opcode == "async-update":
                start = instructions[start.operand_ids[0]]
            if start.opcode not in ("get-tuple-element", "parameter"):  # As from an earlier turn.
                found[start.id] = done.id
    return found


def is_slow(instruction: Message, computations: Mapping[int, Message]) -> bool:
    """Matmuls, library calls and loops: the work that can hide a transfer."""
    if instruction.opcode == "fusion":
        inside = computations[instruction.called_computation_ids[0]].instructions
        return any(is_slow(step, computations) for step in inside)
    is_library = instruction.custom_call_target.startswith(("__cublas", "__cudnn"))
    return is_library or instruction.opcode in ("dot", "convolution", "while")


def upstream(ids: Iterable[int], instructions: Mapping[int, Message]) -> set[int]:
    """`ids`, and all that must run before them."""
    found, pending = set(), list(ids)
    while pending:
        if (this := pending.pop()) not in found:
            found.add(this)
            pending += sources(instructions[this])
    return found


def append(
    computation: Message, like: Message, ids: Iterator[int], operands: Sequence[int]
) -> Message:
    """Adds a copy of `like` that reads `operands`."""
    computation.instructions.append(like)
    copy = computation.instructions[-1]
    copy.id, copy.operand_ids[:], copy.control_predecessor_ids[:] = next(ids), operands, []
    copy.name = f"{like.name.partition('.')[0]}.{copy.id}"
    return copy


def sequences(module: Message) -> dict[int, Message]:
    """For each scheduled computation, the ids of its instructions in the order that they run."""
    return {x.computation_id: x.sequence.instruction_ids for x in module.schedule.orders}


def device_schedules(module: Message) -> Iterator[tuple[Message, Message]]:
    """The entry and the bodies of its control flow, each with its order, which can be edited."""
    computations, orders = {c.id: c for c in module.computations}, sequences(module)
    pending = [module.entry_computation_id]
    seen = set(pending)
    while pending:
        computation = computations[pending.pop()]
        yield computation, orders[computation.id]
        for i in computation.instructions:
            if i.opcode in ("call", "conditional", "while"):
                pending += [x for x in i.called_computation_ids if x not in seen]
                seen.update(i.called_computation_ids)


def settle(computation: Message, sequence: Message | None, dropped: Iterable[int] = ()) -> None:
    """After edits: removes `dropped`, and mends the schedule with as few moves as it takes."""
    proto.sort(computation, set(dropped))
    computation.ClearField("program_shape")
    if sequence is None:
        return
    place = {this: at for at, this in enumerate(sequence)}
    waiting = {i.id: set(sources(i)) for i in computation.instructions}
    followers = collections.defaultdict(list)
    for this, earlier in waiting.items():
        for source in earlier:
            followers[source].append(this)
    ready = sorted((place.get(this, -1), this) for this, earlier in waiting.items() if not earlier)
    del sequence[:]
    while ready:
        _, this = heapq.heappop(ready)
        sequence.append(this)
        for follower in followers[this]:
            waiting[follower].remove(this)
            if not waiting[follower]:
                heapq.heappush(ready, (place.get(follower, -1), follower))


def drop_unused_computations(module: Message) -> None:
    computations = {c.id: c for c in module.computations}
    called = {module.entry_computation_id: 0}

    def visit(this: int) -> None:
        for callee in (
            c for i in computations[this].instructions for c in i.called_computation_ids
        ):
            if callee not in called:
                called[callee] = 0
                visit(callee)
        called[this] = next(finished)

    finished = iter(range(len(computations)))
    visit(module.entry_computation_id)
    module.computations.sort(key=lambda c: called.get(c.id, len(called)))  # Callees come first.
    del module.computations[len(called) :]
    orders = module.schedule.orders
    for at in reversed([at for at, x in enumerate(orders) if x.computation_id not in called]):
        del orders[at]
