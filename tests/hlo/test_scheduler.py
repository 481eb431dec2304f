"""The list scheduler, and its two plain policies."""

import pytest

from offload_opt._hlo import editing, proto, scheduler
from tests.support.xla_pass import named, needs_pass, order_of, parse

pytestmark = needs_pass
PROGRAM = """
ENTRY main {
  x = f32[] parameter(0)
  a = f32[] add(x, x)
  b = f32[] negate(a)
  ROOT c = f32[] negate(x)
}"""


def scheduled(module, policy, only="xabc"):
    names = {named(module, name).id: name for name in only}
    order = scheduler.schedule([named(module, name) for name in only], policy)
    return "".join(names[this] for this in order)


def following(module, names):
    return scheduler.Following([named(module, name).id for name in names])


def test_first_come_runs_what_was_ready_first():
    assert scheduled(parse(PROGRAM), scheduler.FirstCome()) == "xacb"


@pytest.mark.parametrize(("wish", "order"), [("xcab", "xcab"), ("xbac", "xabc"), ("xab", "xcab")])
def test_an_order_is_kept_as_far_as_operands_allow(wish, order):
    module = parse(PROGRAM)
    assert scheduled(module, following(module, wish)) == order


def test_a_control_edge_binds_like_an_operand():
    module = parse(PROGRAM)
    named(module, "c").control_predecessor_ids.append(named(module, "b").id)
    assert scheduled(module, following(module, "xcab")) == "xabc"


def test_a_source_outside_the_stretch_has_run():
    module = parse(PROGRAM)
    assert scheduled(module, following(module, "cb"), only="bc") == "cb"


def test_a_policy_cannot_break_an_edge():
    module = parse(PROGRAM)

    class Impatient(scheduler.FirstCome):
        def pick(self):
            return named(module, "b").id

    with pytest.raises(RuntimeError, match=r"Impatient picked .* not ready"):
        scheduled(module, Impatient())


def test_a_cycle_is_an_error():
    module = parse(PROGRAM)
    named(module, "a").control_predecessor_ids.append(named(module, "b").id)
    with pytest.raises(RuntimeError, match="2 instructions wait on a cycle"):
        scheduled(module, scheduler.FirstCome())


def test_settling_drops_instructions_and_mends_the_schedule():
    module = parse(PROGRAM)
    main = proto.entry(module)
    named(module, "a").operand_ids[0] = named(module, "c").id
    editing.settle(main, editing.sequences(module)[main.id], [named(module, "b").id])
    assert order_of(module, "main") == [i.name for i in main.instructions] == ["x", "c", "a"]
