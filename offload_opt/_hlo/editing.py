"""Adds and removes the nodes of a `view`, and writes it back as XLA's proto.

A rewrite assigns an instruction's plain attributes itself. It ends with `sort` if it added an
edge, or with `settle` if the schedule or a computation's signature has to follow.
"""

import copy
import graphlib
import itertools
from collections.abc import Collection, Iterable

from offload_opt._hlo import proto, scheduler
from offload_opt._hlo.shapes import Shape
from offload_opt._hlo.view import Alias, Computation, Instruction, Module, reached

_MUST_ALIAS = 2


def add(
    computation: Computation,
    name: str,
    op: str,
    shape: Shape,
    operands: Iterable[Instruction] = (),
    index: int = 0,
) -> Instruction:
    """A new instruction. `{id}` in its `name` stands for its id."""
    new = Instruction(proto.new("Instruction", opcode=op), computation)
    new.shape, new.index = shape, index
    return _enter(new, name, operands)


def add_copy(
    computation: Computation, like: Instruction, operands: Iterable[Instruction]
) -> Instruction:
    """An instruction that does to `operands` what `like` does to its own."""
    new = copy.copy(like)
    new.parent, new.operands, new.users, new.waits_for = computation, (), [], []
    return _enter(new, like.name.partition(".")[0] + ".{id}", operands)


def add_loop(
    computation: Computation,
    name: str,
    body: Computation,
    operands: Iterable[Instruction],
    named_after: Instruction | None = None,
) -> Instruction:
    """A fusion that runs `body` for each element, with the source line of `named_after`."""
    loop = add(computation, name, "fusion", body.root.shape, operands)
    loop.message.fusion_kind, loop.callees = "kLoop", (body,)
    if named_after:
        loop.message.metadata.CopyFrom(named_after.message.metadata)
    return loop


def _enter(new: Instruction, name: str, operands: Iterable[Instruction]) -> Instruction:
    new.set_operands(operands)
    new.id = next(new.parent.unused_ids)
    new.name = name.replace("{id}", str(new.id))
    new.parent.listed.append(new)
    return new


def replace(i: Instruction, op: str, operand: Instruction, index: int = 0) -> None:
    """Makes it another operation. It keeps its name, its shape and its users, and nothing else."""
    i.message, i.op, i.index = proto.new("Instruction"), op, index
    i.backend_config, i.aliases, i.callees, i.waits_for = b"", (), (), []
    i.set_operands([operand])


def operation(i: Instruction) -> bytes:
    """Equal for two instructions, as XLA made them, that give the same from the same operands."""
    bare = copy.deepcopy(i.message)
    for field in ("name", "id", "metadata", "frontend_attributes", "backend_config"):
        bare.ClearField(field)
    del bare.operand_ids[:], bare.control_predecessor_ids[:]
    return bare.SerializeToString(deterministic=True)


def new_computation(module: Module, name: str) -> Computation:
    number = max(computation.id for computation in module.computations) + 1
    new = Computation(proto.new("Computation", name=f"{name}.{number}", id=number), module)
    module.computations.append(new)
    return new


def successor(old: Computation) -> Computation:
    """An empty computation with the name and the ids of `old`, which must lose its callers."""
    old.message.ClearField("program_shape")
    new = Computation(old.message, old.module)
    new.unused_ids = itertools.count(min(i.id for i in old.listed))
    return new


def donate(module: Module, alias: Alias) -> None:
    module.donations.append(alias)
    module.message.input_output_alias.entries.add(
        output_shape_index=alias.result, parameter_number=alias.operand, kind=_MUST_ALIAS
    )


def sort(computation: Computation, dropped: Collection[Instruction] = ()) -> None:
    """Lists each instruction after its sources again, without those that are `dropped`."""
    for i in dropped:
        i.set_operands(())
    kept = [i for i in computation.listed if i not in dropped]
    computation.listed = list(scheduler.graph_of(kept).static_order())


def settle(computation: Computation, dropped: Collection[Instruction] = ()) -> None:
    """Sorts, and mends the schedule with as few moves as it takes."""
    sort(computation, dropped)
    computation.message.ClearField("program_shape")  # XLA works it out again.
    if computation.schedule:
        policy = scheduler.Following(computation.schedule)
        computation.schedule = scheduler.schedule(computation.listed, policy)


def drop_unused_computations(module: Module) -> None:
    """It also lists each computation after its callees, as XLA reads them."""

    def callees(computation: Computation) -> list[Computation]:
        return [callee for i in computation.listed for callee in i.callees]

    used = sorted(reached([module.entry], callees), key=lambda computation: computation.id)
    graph = graphlib.TopologicalSorter({computation: callees(computation) for computation in used})
    module.computations = list(graph.static_order())
    vars(module).pop("callers", None)  # It is cached.


def serialize(module: Module) -> bytes:
    message = copy.deepcopy(module.message)
    del message.computations[:]
    if module.is_scheduled:
        del message.schedule.orders[:]
    for computation in module.computations:
        message.computations.append(computation.message)
        written = message.computations[-1]
        written.name, written.root_id = computation.name, computation.root.id
        del written.instructions[:]
        for i in computation.listed:
            written.instructions.append(i.message)
            _write(i, written.instructions[-1])
        if computation.schedule:
            order = message.schedule.orders.add(computation_id=computation.id)
            order.sequence.instruction_ids[:] = [i.id for i in computation.schedule]
    return message.SerializeToString()


def _write(i: Instruction, message: proto.Message) -> None:
    """Puts all that an edit can change into a copy of the instruction's message."""
    message.id, message.name, message.opcode = i.id, i.name, i.op
    message.backend_config = i.backend_config
    message.shape.CopyFrom(i.shape.message)
    message.parameter_number = i.index if i.op == "parameter" else 0
    message.tuple_index = i.index if i.op == "get-tuple-element" else 0
    if i.op == "dynamic-slice":
        message.dynamic_slice_sizes[:] = i.shape.dims
    message.operand_ids[:] = [x.id for x in i.operands]
    message.control_predecessor_ids[:] = [x.id for x in i.waits_for]
    message.called_computation_ids[:] = [x.id for x in i.callees]
    del message.output_operand_aliasing[:]
    for result, operand, part in i.aliases:
        message.output_operand_aliasing.add(
            output_shape_index=result, operand_index=operand, operand_shape_index=part
        )

    # When XLA takes a module back from a pass, the numbers of stack frames no longer match its
    # table, and name other lines. It also compiles host code without the table, and logs each
    # frame that it misses. This can go when `test_lines_survive_the_pass` passes without it.
    if frame := message.metadata.stack_frame_id:
        if line := i.parent.module.users_line(frame):
            message.metadata.source_file, message.metadata.source_line = line
        message.metadata.ClearField("stack_frame_id")
