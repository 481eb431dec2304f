"""Rejects a program that a pass has got wrong, before XLA aborts on it or trains wrongly."""

from collections.abc import Sequence

from offload_opt._backends import hints
from offload_opt._compiler.ir import program as ops
from offload_opt._compiler.ir.program import Op, Program, Slot


class CompilerFault(RuntimeError):
    def __init__(self, fault: str) -> None:
        super().__init__(
            f"offload_opt compiled this step wrongly: {fault}. Nothing was run. Please report it."
        )


def verify(program: Program) -> Program:
    """Returns `program`."""
    require_definitions(program)
    require_no_stale_reads(program)
    _require_pins(program)
    for op in program.ops:
        for body in ops.bodies_of(op):
            verify(body)
    return program


def _with_return(program: Program) -> list[Op]:
    return [*program.ops, ops.Apply(program.outputs, [], "the result", lambda *results: results[0])]


def require_definitions(program: Program) -> None:
    defined = set(program.inputs)
    for op in _with_return(program):
        for slot in op.inputs:
            if slot not in defined and slot.value.constant is None:
                raise CompilerFault(f"{op.label} reads an array that nothing defines")
        defined.update(op.outputs)


def require_no_stale_reads(program: Program) -> None:
    overwritten: set[Slot] = set()
    for op in _with_return(program):
        if not overwritten.isdisjoint(_data_of(op)):
            raise CompilerFault(f"{op.label} reads a buffer after its overwrite")
        if isinstance(op, ops.Overwrite):
            overwritten.update(op.inputs[len(op.outputs) :])


def _data_of(op: Op) -> Sequence[Slot]:
    """Its inputs, without those of which it takes only the time or the sharding."""
    if isinstance(op, ops.Wait | ops.Pin):
        return op.inputs[: len(op.outputs)]
    return op.inputs[: len(op.inputs) - op.shared] if isinstance(op, ops.Nested) else op.inputs


def needs_a_pin(slot: Slot) -> bool:
    """Whether XLA could reshard this array as it crosses the link, on the host's side."""
    return (
        bool(slot.value.shape) and not slot.on_host and hints.has_hidden_sharding(slot.value.aval)
    )


def _require_pins(program: Program) -> None:
    pinned: set[Slot] = set()
    arrived: set[Slot] = set()
    for op in _with_return(program):
        if isinstance(op, ops.Pin):
            pinned.update(op.outputs)
            continue
        if not arrived.isdisjoint(op.inputs):
            raise CompilerFault(f"{op.label} reads an array that crossed the link with no pin")
        if isinstance(op, ops.Wait):
            pinned.update(
                new for new, old in zip(op.outputs, op.inputs, strict=False) if old in pinned
            )
        elif isinstance(op, ops.Crossing):
            if not pinned.issuperset(filter(needs_a_pin, op.inputs)):
                raise CompilerFault(f"{op.label} takes an array across the link with no pin")
            arrived.update(filter(needs_a_pin, op.outputs))
