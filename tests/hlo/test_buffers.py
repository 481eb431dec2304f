"""Which results of a host call overwrite its operands, in modules that were written by hand."""

import pytest

from offload_opt._hlo import editing, proto
from offload_opt._hlo.device import buffers
from tests.support.xla_pass import aliases, as_text, named, needs_pass, parse

pytestmark = needs_pass
A, HOSTED = "f32[8]{0}", "f32[8]{0:S(5)}"
PAIR = f"({A}, {A})"
STATE, GRADIENT = {0: 0}, {1: 1}


def program(
    *, old=HOSTED, new=HOSTED, gradient=A, offer=proto.MARK, loop=proto.OVERWRITE_MARK, extra=""
):
    """One update. `old`, `new` and `gradient` are those arrays' shapes in the signature."""
    text = f"""
    wrapper {{
      a = {A} parameter(0)
      b = {A} parameter(1)
      ROOT call = {PAIR} custom-call(a, b), custom_call_target="HostExecute"
    }}
    body {{
      carry = {PAIR} parameter(0)
      second = {A} get-tuple-element(carry), index=1
      ROOT next = {PAIR} tuple(second, second)
    }}
    condition {{
      unused = {PAIR} parameter(0)
      ROOT go = pred[] constant(true)
    }}
    ENTRY main {{
      old = {A} parameter(0)
      gradient = {A} parameter(1)
      offered = {A} opt-barrier(gradient), frontend_attributes={{{offer}="1"}}
      start = ({PAIR}, {PAIR}, u32[]) async-start(old, offered), calls=wrapper
      done = {PAIR} async-done(start)
      state = {A} get-tuple-element(done), index=0
      update = {A} get-tuple-element(done), index=1
      moved = {A} custom-call(state), custom_call_target="MoveToHost"
      fetched = {A} custom-call(update), custom_call_target="MoveToDevice"
      both = {PAIR} tuple(old, moved)
      loop = {PAIR} while(both), condition=condition, body=body, frontend_attributes={{{loop}="1"}}
      new = {A} get-tuple-element(loop), index=0
      {extra}
      ROOT results = {PAIR} tuple(new, fetched)
    }}"""
    return parse(text, f", entry_computation_layout={{({old}, {gradient})->({new}, {A})}}")


def test_results_overwrite_the_state_and_the_gradient():
    module = program()
    assert buffers.share(module)
    assert aliases(named(module, "start")) == STATE | GRADIENT
    new = named(module, "new")
    assert (new.op, new.operands) == ("opt-barrier", (named(module, "moved"),))
    as_text(module)


STATE_IS_KEPT = {
    "the loop is not ours": {"loop": "other"},
    "the old state is on the device": {"old": A},
    "the new state returns on the device": {"new": A},
    "the device computes with the new state": {"extra": f"other = {A} negate(new)"},
    "the result has another reader": {"extra": f"other = {A} negate(state)"},
}


@pytest.mark.parametrize("case", STATE_IS_KEPT)
def test_state_that_cannot_be_overwritten_keeps_its_loop(case):
    module = program(**STATE_IS_KEPT[case])
    buffers.share(module)
    assert aliases(named(module, "start")) == GRADIENT
    assert named(module, "new").operands == (named(module, "loop"),)


@pytest.mark.parametrize("options", [{"offer": "other"}, {"gradient": HOSTED}], ids=str)
def test_a_gradient_must_be_offered_and_on_the_device(options):
    module = program(**options)
    buffers.share(module)
    assert aliases(named(module, "start")) == STATE


def test_a_call_with_no_marks_is_left_alone():
    module = program(offer="other", loop="other")
    before = module.message.SerializeToString()
    assert not buffers.share(module)
    assert editing.serialize(module) == before
