"""Has the copy engine, and not a kernel, move a host array's slice at a fixed offset.

XLA works out a slice's offset only inside a loop. Outside one, as for the first and the last layer,
a kernel reads across the link, which is slower and takes cores from the matmuls. This writes the
offset down in the form that XLA uses in loops. See `test_no_kernel_reads_across_the_link`.

    dynamic-slice(f32[4,8] whole, 2, 0), sizes={1,8}   ->   the same, with byte_offset=64
"""

import json
from collections.abc import Sequence
from typing import Literal

from offload_opt._hlo.shapes import Shape
from offload_opt._hlo.view import Computation, Instruction, Module

_KEY = "dynamic_slice_config"
_FIRST_INDEX = {"dynamic-slice": 1, "dynamic-update-slice": 2}
"""The operand at which the start indices begin."""
_FLAT_FIELDS = {"loop_index", "byte_offset", "byte_stride"}
"""All that the setting has in an XLA that does not yet nest the offset under `linear`."""

_Form = Literal["linear", "flat"]


def fix_offsets(module: Module) -> bool:
    """Edits `module`, and says whether it changed."""
    form = _form_in_loops(module)
    if form is None:
        return False
    changed = False
    for computation in module.device_computations():
        for start in filter(_starts_on_a_host_array, computation.instructions):
            if len(start.callees[0].callers) > 1 or len(start.work.callers) > 1:
                continue  # The offset would also apply to the other caller's slice.
            changed |= _fix_offset(start.work, list(map(_constant, start.operands)), form)
    return changed


def _starts_on_a_host_array(i: Instruction) -> bool:
    return i.op == "async-start" and bool(i.operands) and i.shape.at((0, 0)).on_host


def _form_in_loops(module: Module) -> _Form | None:
    """How this version of XLA writes an offset, or None if no other slice shows it."""
    fields = set[str]()
    for i in module.instructions():
        if i.op in _FIRST_INDEX and _KEY.encode() in i.backend_config:
            fields.update(i.config[_KEY])
    if "linear" in fields:
        return "linear"
    return "flat" if fields and fields <= _FLAT_FIELDS else None


def _constant(i: Instruction) -> int | None:
    """The value of a 32-bit index, if only barriers and copies hide it."""
    elements = []
    while i.op in ("copy", "get-tuple-element", "opt-barrier", "tuple"):
        position = 0
        if i.op == "get-tuple-element":
            elements.append(i.index)
        elif i.op == "tuple":
            if not elements:  # The operand is the whole tuple, and so no index.
                return None
            position = elements.pop()
        i = i.operands[position]
    return i.integers[0] if i.op == "constant" and len(i.integers) == 1 else None


def _fix_offset(body: Computation, given: Sequence[int | None], form: _Form) -> bool:
    """`given` has the value of each parameter of `body` that is a known index."""
    cut = body.root
    others = {i.op for i in body.instructions if i is not cut}
    if cut.op not in _FIRST_INDEX or others != {"parameter"} or cut.backend_config:
        return False
    part = cut if cut.op == "dynamic-slice" else cut.operands[1]
    starts = [given[x.index] for x in cut.operands[_FIRST_INDEX[cut.op] :]]
    offset = _byte_offset(cut.operands[0].shape, part.shape, starts)
    if offset is None:
        return False
    line = {"byte_offset": offset, "byte_stride": 0}
    setting = {"linear": line} if form == "linear" else line
    cut.backend_config = json.dumps({_KEY: setting}).encode()
    return True


def _byte_offset(whole: Shape, part: Shape, starts: Sequence[int | None]) -> int | None:
    """None unless the slice is one stretch of memory, at a known place."""
    if any(x.tiles or not x.is_row_major for x in (whole, part)):
        return None
    elements_before, is_inside_a_row = 0, False
    for length, size, start in zip(whole.dims, part.dims, starts, strict=True):
        # After the first axis on which it takes several elements, a stretch takes whole axes.
        if start is None or (is_inside_a_row and size != length):
            return None
        is_inside_a_row |= size > 1
        clamped = min(max(start, 0), length - size)  # As XLA does, to keep the slice inside.
        elements_before = elements_before * length + clamped
    bits = whole.stored_bits
    offset_bits, size_bits = elements_before * bits, part.size * bits
    is_whole_bytes = offset_bits % 8 == 0 and size_bits % 8 == 0
    if not (size_bits and is_whole_bytes and part.stored_bits == bits):
        return None
    return offset_bits // 8
