"""Buffers that XLA shares with no edge to show it, in schedules that were written by hand."""

import pytest

from offload_opt._hlo import hook, proto
from offload_opt._hlo.device import hazards, overlap
from offload_opt._hlo.device.storage import Storage
from tests.support.xla_pass import named, needs_pass, order_of, parse

pytestmark = needs_pass
A, HOSTED = "f32[8,8]{1,0}", "f32[8,8]{1,0:S(5)}"
CARRY = f"({A}, {A}, {HOSTED})"
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
MARK = f'frontend_attributes={{{proto.OVERLAP_MARK}="1"}}'
FETCHING_LOOP = f"""
body {{
  carry = {CARRY} parameter(0)
  x = {A} get-tuple-element(carry), index=0
  weights = {A} get-tuple-element(carry), index=1
  host = {HOSTED} get-tuple-element(carry), index=2
  first = {A} dot(x, weights), {DOT}
  second = {A} dot(first, weights), {DOT}
  marked = {HOSTED} opt-barrier(host), {MARK}
  start = ({A}, {HOSTED}, u32[]) copy-start(marked)
  done = {A} copy-done(start)
  ROOT next = {CARRY} tuple(second, done, host)
}}
condition {{
  unused = {CARRY} parameter(0)
  ROOT go = pred[] constant(true)
}}
ENTRY main {{
  given = {CARRY} parameter(0)
  ROOT loop = {CARRY} while(given), condition=condition, body=body
}}
"""
"""XLA has removed the copy between the fetch and the carry, since the matmuls come first."""


def work(module):
    wanted = ("first", "second", "start", "done", "done.copy")
    return " ".join(name for name in order_of(module, "body") if name in wanted)


def test_a_fetch_overlaps_the_matmuls_in_a_buffer_of_its_own():
    module = hook._after_scheduling(parse(FETCHING_LOOP))
    assert work(module) == "start first second done done.copy"
    assert not hazards.faults(module)


def test_without_that_buffer_it_waits_for_the_last_reader():
    module = parse(FETCHING_LOOP)
    hazards.pin(module)
    assert overlap.reorder(module)
    assert work(module) == "first second start done"


def test_following_edges_alone_is_a_fault():
    module = parse(FETCHING_LOOP)
    assert not hazards.faults(module)
    overlap.reorder(module)
    assert work(module) == "start first second done"
    assert "first reads a buffer that has been overwritten" in hazards.faults(module)


def runs_backwards(module):
    for computation in module.device_computations():
        computation.schedule.reverse()


@pytest.mark.parametrize(
    ("planted", "message"),
    [(overlap.reorder, "overwritten"), (runs_backwards, "before something that it needs")],
)
def test_a_planted_fault_keeps_xlas_order_and_warns(monkeypatch, planted, message):
    monkeypatch.setattr(hook, "_reschedule", planted)
    with pytest.warns(UserWarning, match=f"{message}.*keeps XLA's order"):
        module = hook._after_scheduling(parse(FETCHING_LOOP))
    assert order_of(module, "body") == order_of(parse(FETCHING_LOOP), "body")


CALLEES = f"""
write {{
  whole = {A} parameter(0)
  flat = f32[64]{{0}} bitcast(whole)
  zero = s32[] constant(0)
  row = f32[1]{{0}} constant({{1}})
  written = f32[64]{{0}} dynamic-update-slice(flat, row, zero)
  ROOT square = {A} bitcast(written)
}}
negate {{
  positive = {A} parameter(0)
  ROOT negative = {A} negate(positive)
}}
keep {{
  ROOT kept = {A} parameter(0)
}}
replace {{
  ignored = {A} parameter(0)
  ROOT fresh = {A} custom-call(), custom_call_target="make"
}}
"""
WRITERS = {
    "a fusion that writes a slice": ("fusion(old), kind=kLoop, calls=write", "", True),
    "an alias": (
        'custom-call(old), custom_call_target="f", output_to_operand_aliasing={{}: (0, {})}',
        "",
        True,
    ),
    "a branch": (
        "conditional(flag, old, old), true_computation=keep, false_computation=replace",
        "",
        True,
    ),
    "a donation": (
        'custom-call(), custom_call_target="make"',
        ", input_output_alias={ {0}: (0, {}, may-alias) }",
        True,
    ),
    "an unknown rule": ("collective-permute(old), source_target_pairs={{0,1}}", "", True),
    "another fusion": ("fusion(old), kind=kLoop, calls=negate", "", False),
    "a copy": ("copy(old)", "", False),
}


@pytest.mark.parametrize("case", WRITERS)
def test_a_writer_waits_for_the_end_of_a_transfer_that_reads_its_buffer(case):
    writer, header, shares = WRITERS[case]
    entry = f"""
    ENTRY main {{
      old = {A} parameter(0)
      flag = pred[] parameter(1)
      start = ({HOSTED}, {A}, u32[]) copy-start(old)
      done = {HOSTED} copy-done(start)
      new = {A} {writer}
      ROOT results = ({A}, {HOSTED}) tuple(new, done)
    }}"""
    module = parse(CALLEES + entry, header)
    found = {i.name: i for i in module.entry.instructions}
    waits = hazards.waits(Storage(module), module.entry)
    assert waits == ({found["new"]: {found["done"]}} if shares else {})
    module.entry.schedule = [found[x] for x in ("old", "flag", "start", "new", "done", "results")]
    assert hazards.faults(module) == (
        {"new uses a buffer while a transfer does"} if shares else set()
    )


OVERWRITE = 'custom_call_target="f", output_to_operand_aliasing={{}: (0, {})}'


def pinned_after(text, name):
    """The names of what an instruction waits for, once the hazards are pinned."""
    module = parse(text)
    hazards.pin(module)
    return {i.name for i in named(module, name).waits_for}


def test_the_copy_of_a_tuple_shares_its_arrays():
    text = f"""
    ENTRY main {{
      old = {A} parameter(0)
      packed = ({A}) tuple(old)
      shallow = ({A}) copy(packed)
      same = {A} get-tuple-element(shallow), index=0
      reader = {A} dot(old, old), {DOT}
      ROOT new = {A} custom-call(same), {OVERWRITE}
    }}"""
    assert "reader" in pinned_after(text, "new")


def test_asynchronous_work_may_overwrite_an_operand_that_it_does_not_return():
    text = f"""
    code {{
      given = {A} parameter(0)
      scratch = {A} custom-call(given), {OVERWRITE}
      ROOT product = {A} dot(scratch, scratch), {DOT}
    }}
    ENTRY main {{
      old = {A} parameter(0)
      reader = {A} dot(old, old), {DOT}
      start = (({A}), {A}, u32[]) call-start(old), to_apply=code
      ROOT done = {A} call-done(start)
    }}"""
    assert pinned_after(text, "start") == {"reader"}


def test_a_writer_that_only_seems_to_share_does_not_hide_a_transfer_from_the_next():
    text = f"""
    ENTRY main {{
      old = {A} parameter(0)
      start = ({HOSTED}, {A}, u32[]) copy-start(old)
      seeming = {A} collective-permute(old), source_target_pairs={{{{0,1}}}}
      done = {HOSTED} copy-done(start)
      ROOT new = {A} custom-call(old), {OVERWRITE}
    }}"""
    assert pinned_after(text, "seeming") == {"start"}
    assert "done" in pinned_after(text, "new")
