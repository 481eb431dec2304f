"""The offsets of slices of host arrays, in schedules that were written by hand."""

import json

import pytest

from offload_opt._hlo import editing
from offload_opt._hlo.device import dma
from tests.support.xla_pass import named, needs_pass, parse

pytestmark = needs_pass
FLAT = {"loop_index": "0", "byte_offset": "0", "byte_stride": "32"}
LINEAR = FLAT | {"linear": {"byte_offset": "0", "byte_stride": "32"}}
UNKNOWN = FLAT | {"table": {"offsets": ["0", "64"]}}
"""What XLA may have written for a slice in a loop."""


def program(
    starts=(2, 0),
    sizes="1,8",
    *,
    array="f32[4,8]",
    layout="1,0:",
    write=False,
    in_loops=(LINEAR,),
    extra="",
):
    """One slice of a host array. A start of None is known only at run time."""
    dtype = array.partition("[")[0]
    whole, part = f"{array}{{{layout}S(5)}}", f"{dtype}[{sizes}]{{{layout.rstrip(':')}}}"
    cut = f"{part} dynamic-slice(whole, i, j), dynamic_slice_sizes={{{sizes}}}"
    if write:
        cut = f"{whole} dynamic-update-slice(whole, part, i, j)"
    result = whole if write else part
    row, column = ("s32[] negate(index)" if x is None else f"s32[] constant({x})" for x in starts)
    examples = "\n".join(
        f"example{n} = {part} dynamic-slice(host, index, index), dynamic_slice_sizes={{{sizes}}}, "
        f"backend_config={json.dumps({'dynamic_slice_config': setting})}"
        for n, setting in enumerate(in_loops)
    )
    return parse(f"""
    transfer {{
      whole = {whole} parameter(0)
      i = s32[] parameter(1)
      j = s32[] parameter(2)
      part = {part} parameter(3)
      ROOT cut = {cut}
    }}
    ENTRY main {{
      host = {whole} parameter(0)
      index = s32[] parameter(1)
      new = {part} parameter(2)
      {examples}
      row = {row}
      column = {column}
      both = (s32[], s32[]) tuple(column, row)
      barrier = (s32[], s32[]) opt-barrier(both)
      hidden_row = s32[] get-tuple-element(barrier), index=1
      start = (({whole}, s32[], s32[], {part}), {result}, u32[])
        async-start(host, hidden_row, column, new), calls=transfer
      done = {result} async-done(start)
      {extra}
    }}""")


def setting(module):
    changed, config = dma.fix_offsets(module), named(module, "cut").backend_config
    assert changed == bool(config)
    return json.loads(config)["dynamic_slice_config"] if config else None


def linear(offset):
    return {"linear": {"byte_offset": offset, "byte_stride": 0}}


OFFSETS = {
    "a row": ({}, 64),
    "a write": ({"write": True}, 64),
    "two rows": ({"starts": (1, 0), "sizes": "2,8"}, 32),
    "part of a row": ({"starts": (1, 2), "sizes": "1,4"}, 40),
    "past the end": ({"starts": (9, 3)}, 96),
    "before the start": ({"starts": (-1, 0)}, 0),
    "bfloat16": ({"array": "bf16[4,8]"}, 32),
    "booleans": ({"array": "pred[4,8]"}, 16),
    "four bits, packed": ({"array": "s4[4,8]", "layout": "1,0:E(4)"}, 8),
    "four bits, a byte each": ({"array": "s4[4,8]"}, 16),
}


@pytest.mark.parametrize("case", OFFSETS)
def test_a_stretch_at_a_known_place_gets_its_offset(case):
    options, offset = OFFSETS[case]
    assert setting(program(**options)) == linear(offset)


REFUSED = {
    "an unknown index": {"starts": (None, 0)},
    "several stretches": {"sizes": "2,4"},
    "columns first": {"layout": "0,1:"},
    "tiles": {"layout": "1,0:T(2,4)"},
    "starts within a byte": {
        "array": "s4[4,8]",
        "layout": "1,0:E(4)",
        "starts": (0, 1),
        "sizes": "1,2",
    },
    "ends within a byte": {"array": "s4[4,8]", "layout": "1,0:E(4)", "sizes": "1,3"},
    "no form to follow": {"in_loops": ()},
    "only an unknown form": {"in_loops": (UNKNOWN,)},
}


@pytest.mark.parametrize("case", REFUSED)
def test_any_other_slice_is_left_to_a_kernel(case):
    assert setting(program(**REFUSED[case])) is None


def test_the_offset_has_the_form_that_xla_uses():
    assert setting(program(in_loops=(FLAT,))) == {"byte_offset": 64, "byte_stride": 0}
    assert setting(program(in_loops=(UNKNOWN, LINEAR))) == linear(64)


def test_two_slices_that_share_their_code_get_no_offset():
    module = program()
    start = named(module, "start")
    host, _, column, new = start.operands
    editing.add_copy(module.entry, start, [host, column, column, new])
    assert setting(module) is None


@pytest.mark.parametrize(
    ("shapes", "operands"), [("", ""), ("f32[4,8]{1,0:S(5)}, (s32[], s32[])", "host, both")]
)
def test_a_call_with_no_operand_or_with_a_tuple_is_passed_over(shapes, operands):
    call = f"""call = (({shapes}), f32[], u32[]) custom-call-start({operands}),
      custom_call_target="f"
    called = f32[] custom-call-done(call)"""
    assert setting(program(extra=call)) == linear(64)
