"""Which values are predicted to lie in host memory, in a module that was written by hand."""

import pytest

from offload_opt._hlo.device import residence
from tests.support.xla_pass import named, needs_pass, parse

pytestmark = needs_pass
A, HOSTED = "f32[8]{0}", "f32[8]{0:S(5)}"
PAIR = f"({A}, {A})"
SIGNATURE = f"({HOSTED}, {A}, pred[])->({HOSTED}, {A}, {HOSTED}, {HOSTED})"
PROGRAM = f"""
body {{
  carry = {PAIR} parameter(0)
  host_carry = {A} get-tuple-element(carry), index=0
  device_carry = {A} get-tuple-element(carry), index=1
  zero = s32[] constant(0)
  piece = f32[1]{{0}} slice(device_carry), slice={{[0:1]}}
  sent = f32[1]{{0}} custom-call(piece), custom_call_target="MoveToHost"
  filled = {A} dynamic-update-slice(host_carry, sent, zero)
  ROOT next = {PAIR} tuple(filled, device_carry)
}}
condition {{
  unused = {PAIR} parameter(0)
  ROOT go = pred[] constant(true)
}}
keep {{
  ROOT kept = {A} parameter(0)
}}
send {{
  unsent = {A} parameter(0)
  ROOT sent_in_branch = {A} custom-call(unsent), custom_call_target="MoveToHost"
}}
compute {{
  positive = {A} parameter(0)
  ROOT negative = {A} negate(positive)
}}
ENTRY main {{
  host = {A} parameter(0)
  device = {A} parameter(1)
  flag = pred[] parameter(2)
  both = {PAIR} tuple(host, device)
  barrier = {PAIR} opt-barrier(both)
  host_element = {A} get-tuple-element(barrier), index=0
  device_element = {A} get-tuple-element(barrier), index=1
  loop = {PAIR} while(both), condition=condition, body=body
  after_loop = {A} get-tuple-element(loop), index=0
  either = {A} conditional(flag, host, device), true_computation=keep, false_computation=send
  mixed = {A} conditional(flag, host, host), true_computation=keep, false_computation=compute
  computed = {A} negate(host)
  moved = {A} custom-call(computed), custom_call_target="MoveToHost"
  also_read = {A} custom-call(device), custom_call_target="MoveToHost"
  reader = {A} negate(also_read)
  ROOT results = ({A}, {A}, {A}, {A}) tuple(moved, reader, also_read, either)
}}"""


def predicted(question, name):
    module = parse(PROGRAM, f", entry_computation_layout={{{SIGNATURE}}}")
    return question(named(module, name))


@pytest.mark.parametrize(
    "name", ["host", "host_element", "moved", "host_carry", "after_loop", "kept", "either"]
)
def test_begins_on_the_host(name):
    assert predicted(residence.begins_on_host, name)


@pytest.mark.parametrize(
    "name", ["device", "device_element", "computed", "device_carry", "unsent", "mixed"]
)
def test_does_not_begin_on_the_host(name):
    assert not predicted(residence.begins_on_host, name)


@pytest.mark.parametrize("name", ["moved", "computed", "either", "sent_in_branch"])
def test_ends_on_the_host(name):
    assert predicted(residence.ends_on_host, name)


@pytest.mark.parametrize("name", ["reader", "also_read", "after_loop", "host"])
def test_does_not_end_on_the_host(name):
    """Returned on the device, computed with on the way, or not returned at all."""
    assert not predicted(residence.ends_on_host, name)
