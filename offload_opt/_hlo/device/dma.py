"""Has the copy engine, and not a kernel, move a host array's slice at a fixed offset.

XLA works out a slice's offset only inside a loop. Outside one, as for the first and the last layer,
a kernel reads across the link, which is slower and takes cores from the matmuls. This writes the
offset down in the form that XLA uses in loops. See `test_no_kernel_reads_across_the_link`.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence

from offload_opt._hlo import editing, proto
from offload_opt._hlo.host import loops
from offload_opt._hlo.proto import Message

_KEY = "dynamic_slice_config"
_FIRST_INDEX = {"dynamic-slice": 1, "dynamic-update-slice": 2}
"""The operand at which the start indices begin."""


def fix_offsets(module: Message) -> bool:
    """Edits `module`, and says whether it changed."""
    computations = {c.id: c for c in module.computations}
    example = next(_settings_in_loops(module), None)
    if example is None:
        return False
    changed = False
    for computation, _ in editing.device_schedules(module):
        instructions = {i.id: i for i in computation.instructions}
        for start in computation.instructions:
            if start.opcode == "async-start" and proto.is_on_host(start.shape, (0, 0)):
                body = editing.async_body(start, computations)
                given = [_constant(instructions[x], instructions) for x in start.operand_ids]
                changed |= _fix_offset(body, given, example)
    return changed


def _settings_in_loops(module: Message) -> Iterator[Mapping[str, object]]:
    """What XLA wrote for other slices. Its fields differ between versions."""
    for computation in module.computations:
        for i in computation.instructions:
            if i.opcode in _FIRST_INDEX and _KEY.encode() in i.backend_config:
                yield json.loads(i.backend_config)[_KEY]


def _constant(i: Message, instructions: Mapping[int, Message]) -> int | None:
    """The value of a 32-bit index, if only barriers and copies hide it."""
    elements = []
    while i.opcode in ("copy", "get-tuple-element", "opt-barrier", "tuple"):
        if i.opcode == "get-tuple-element":
            elements.append(i.tuple_index)
        position = elements.pop() if i.opcode == "tuple" else 0
        i = instructions[i.operand_ids[position]]
    return i.literal.s32s[0] if i.opcode == "constant" and len(i.literal.s32s) == 1 else None


def _fix_offset(body: Message, given: Sequence[int | None], example: Mapping[str, object]) -> bool:
    """`given` has the value of each parameter of `body` that is a known index."""
    cut, steps = proto.root(body), {i.id: i for i in body.instructions}
    others = {i.opcode for i in body.instructions if i.id != cut.id}
    if cut.opcode not in _FIRST_INDEX or others != {"parameter"} or cut.backend_config:
        return False
    operands = [steps[x] for x in cut.operand_ids]
    whole = operands[0].shape
    part = cut.shape if cut.opcode == "dynamic-slice" else operands[1].shape
    starts = [given[x.parameter_number] for x in operands[_FIRST_INDEX[cut.opcode] :]]
    offset = _byte_offset(whole, part, starts)
    if offset is None:
        return False
    line = {"byte_offset": offset, "byte_stride": 0}
    cut.backend_config = json.dumps(
        {_KEY: {"linear": line} if "linear" in example else line}
    ).encode()
    return True


def _byte_offset(whole: Message, part: Message, starts: Sequence[int | None]) -> int | None:
    """None unless the slice is one stretch of memory, at a known place."""
    if not (loops.is_row_major(whole) and loops.is_row_major(part) and proto.nbytes(part)):
        return None
    elements, is_inside_a_row = 0, False
    for length, size, start in zip(whole.dimensions, part.dimensions, starts, strict=True):
        if start is None or (is_inside_a_row and size != length):
            return None
        is_inside_a_row |= size > 1
        elements = elements * length + min(max(start, 0), length - size)
    offset, stray_bits = divmod(elements * proto.nbytes(whole), math.prod(whole.dimensions))
    return None if stray_bits else offset
