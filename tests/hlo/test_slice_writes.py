"""Writes of slices that move into a host call, in schedules that were written by hand."""

import pytest

from offload_opt._hlo import proto
from offload_opt._hlo.device import hazards, slice_writes
from tests.support.xla_pass import aliases, as_text, named, needs_pass, order_of, parse

pytestmark = needs_pass
ROW, HOSTED = "f32[1,8]{1,0}", "f32[4,8]{1,0:S(5)}"
MARK = f', frontend_attributes={{{proto.SLICES_MARK}="1"}}'
READ_OLD = f'reader = {ROW} custom-call(old), custom_call_target="read"'


def program(between="", *, mark=MARK, lone=False):
    """A host call makes a row, and a transfer writes that into `old`. `between` runs in between."""
    results = ROW if lone else f"({ROW})"
    root = "" if lone else f"ROOT rows = {results} tuple(negated)"
    end = f"row = {ROW} async-done(start)"
    if not lone:
        end = f"done = {results} async-done(start)\nrow = {ROW} get-tuple-element(done), index=0"
    module = parse(f"""
    code {{
      inner = {ROW} parameter(0)
      negated = {ROW} negate(inner)
      {root}
    }}
    wrapper {{
      outer = {ROW} parameter(0)
      ROOT call = {results} custom-call(outer), custom_call_target="HostExecute",
        called_computations={{code}}
    }}
    put {{
      whole = {HOSTED} parameter(0)
      part = {ROW} parameter(1)
      i = s32[] parameter(2)
      j = s32[] parameter(3)
      ROOT written = {HOSTED} dynamic-update-slice(whole, part, i, j)
    }}
    ENTRY main {{
      old = {HOSTED} parameter(0)
      gradient = {ROW} parameter(1)
      layer = s32[] parameter(2)
      zero = s32[] constant(0)
      start = (({ROW}), {results}, u32[]) async-start(gradient), calls=wrapper{mark}
      {end}
      {between}
      write = (({HOSTED}, {ROW}, s32[], s32[]), {HOSTED}, u32[])
        async-start(old, row, layer, zero), calls=put
      ROOT new = {HOSTED} async-done(write)
    }}""")
    hazards.pin(module)
    return module


def assert_call_writes(module):
    start, (code,) = named(module, "start"), (c for c in module.computations if c.name == "code")
    operands = [named(module, name) for name in ("gradient", "old", "layer")]
    assert list(start.operands) == operands
    assert aliases(start) == {0: 1}
    assert start.shape.at((1, 0)).on_host
    assert named(module, "new").op == "get-tuple-element"
    assert "write" not in order_of(module, "main")
    assert {c.name for c in module.computations} == {"code", "wrapper", "main"}

    (written,) = code.root.operands
    whole, row, layer, zero = written.operands
    assert written.op == "dynamic-update-slice"
    assert (whole.index, layer.index) == (1, 2)
    assert (row.name, zero.op) == ("negated", "constant")
    assert not hazards.faults(module)
    as_text(module)


@pytest.mark.parametrize("lone", [False, True])
def test_the_call_writes_its_slice_over_the_old_array(lone):
    module = program(lone=lone)
    assert slice_writes.move_into_calls(module)
    assert_call_writes(module)


def test_the_call_then_waits_for_a_reader_of_the_old_array():
    module = program(READ_OLD)
    assert slice_writes.move_into_calls(module)
    assert_call_writes(module)
    order = order_of(module, "main")
    assert order.index("reader") < order.index("start")
    assert named(module, "reader") in named(module, "start").waits_for


REFUSED = {
    "no mark": {"mark": ""},
    "the old array's reader follows the call": {
        "between": f"{READ_OLD}, control-predecessors={{done}}"
    },
    "the slice has another reader": {"between": f"other = {ROW} negate(row)"},
    "the result is taken twice": {"between": f"again = {ROW} get-tuple-element(done), index=0"},
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_write_that_cannot_move_stays(case):
    module = program(**REFUSED[case])
    before = order_of(module, "main")
    assert not slice_writes.move_into_calls(module)
    assert order_of(module, "main") == before
    assert not aliases(named(module, "start"))
