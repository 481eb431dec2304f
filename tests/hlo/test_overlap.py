"""Where marked transfers start and end, in schedules that were written by hand."""

import pytest

from offload_opt._hlo import proto
from offload_opt._hlo.device import hazards, overlap
from tests.support.xla_pass import as_text, named, needs_pass, order_of, parse

pytestmark = needs_pass
A, HOSTED = "f32[8,8]{1,0}", "f32[8,8]{1,0:S(5)}"
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
LOOP = f"""
body {{
  ROOT carry = {A} parameter(0)
}}
condition {{
  unused = {A} parameter(0)
  ROOT go = pred[] constant(false)
}}"""


def dot(name, operand):
    return f"{name} = {A} dot({operand}, x), {DOT}"


def transfer(n, source="host", rank=1, after=None):
    """A fetch of `host`, or a copy of another array to the host."""
    old, new = (HOSTED, A) if source == "host" else (A, HOSTED)
    mark = f', frontend_attributes={{{proto.OVERLAP_MARK}="{rank}"}}' if rank else ""
    wait = f", control-predecessors={{{after}}}" if after else ""
    return f"""
    barrier{n} = {old} opt-barrier({source}){mark}{wait}
    start{n} = ({new}, {old}, u32[]) copy-start(barrier{n})
    done{n} = {new} copy-done(start{n})"""


def program(*lines, header=""):
    parameters = [f"x = {A} parameter(0)", f"host = {HOSTED} parameter(1)"]
    callees = LOOP if any("while" in line for line in lines) else ""
    return parse("\n".join([callees, "ENTRY main {", *parameters, *lines, "}"]), header)


def work(module):
    assert not hazards.faults(module)
    as_text(module)
    return " ".join(x for x in order_of(module, "main") if not x.startswith(("x", "host", "barr")))


CASES = {
    "a fetch spans the matmuls": (
        [dot("a", "x"), transfer(1), dot("b", "a")],
        "start1 a b done1",
    ),
    "a reader ends it": (
        [dot("a", "x"), transfer(1), dot("b", "done1"), dot("c", "b")],
        "start1 a done1 b c",
    ),
    "a copy starts once its source is made": (
        [dot("a", "x"), dot("b", "a"), transfer(1, "a"), dot("c", "b")],
        "a start1 b c done1",
    ),
    "the lower rank starts first": (
        [dot("a", "x"), transfer(1, rank=2), transfer(2, rank=1)],
        "start2 start1 a done2 done1",
    ),
    "transfers in a chain share the matmuls": (
        [dot("a", "x"), dot("b", "a"), transfer(1), transfer(2, after="done1")],
        "start1 a done1 start2 b done2",
    ),
    "a small matmul is no fair share": (
        [
            "row = f32[1,8]{1,0} slice(x), slice={[0:1], [0:8]}",
            f"a = f32[1,8]{{1,0}} dot(row, x), {DOT}",
            *(dot("b", "x"), dot("c", "b"), dot("d", "c")),
            *(transfer(1), transfer(2, after="done1")),
        ],
        "start1 row a b c done1 start2 d done2",
    ),
    "a matmul is brought forward so that a loop hides its copy": (
        [f"loop = {A} while(x), condition=condition, body=body", dot("a", "x"), transfer(1, "a")],
        "a start1 loop done1",
    ),
    "a control edge holds a start back": (
        [dot("a", "x"), dot("b", "a"), transfer(1, after="a")],
        "a start1 b done1",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_marked_transfers_start_early_and_end_late(case):
    lines, expected = CASES[case]
    module = program(*lines)
    assert work(module) != expected
    assert overlap.reorder(module)
    assert work(module) == expected


def test_an_unmarked_transfer_stays_where_it_is():
    module = program(dot("a", "x"), transfer(1, rank=None), dot("b", "a"))
    assert not overlap.reorder(module)
    assert work(module) == "a start1 done1 b"


def test_kernels_are_chained_so_that_xla_does_not_recompute_them():
    kernels = [f'{name} = {A} custom-call(x), custom_call_target="f"' for name in "ab"]
    module = program(*kernels, transfer(1))
    overlap.reorder(module)
    overlap.forbid_recomputation(module)
    assert named(module, "b").waits_for == [named(module, "a")]


@pytest.mark.parametrize(
    ("donated", "rank", "gets_one"), [(True, 1, True), (False, 1, False), (True, None, False)]
)
def test_only_a_marked_fetch_over_a_buffer_in_use_gets_its_own(donated, rank, gets_one):
    header = ", input_output_alias={ {}: (0, {}, may-alias) }" if donated else ""
    module = program(dot("a", "x"), transfer(1, rank=rank), header=header)
    assert overlap.give_fetches_buffers(module) == gets_one
    assert work(module) == "a start1 done1" + " done1.copy" * gets_one
    assert module.entry.root.op == ("copy" if gets_one else "copy-done")
