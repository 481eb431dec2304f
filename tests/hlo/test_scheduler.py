"""The list scheduler, and the edits that use it."""

import pytest

from offload_opt._hlo import editing, scheduler
from tests.support.xla_pass import named, needs_pass, parse

pytestmark = needs_pass
PROGRAM = """
ENTRY main {
  x = f32[] parameter(0)
  a = f32[] add(x, x)
  b = f32[] negate(a)
  ROOT c = f32[] negate(x)
}"""


def scheduled(module, policy, only="xabc"):
    order = scheduler.schedule([named(module, name) for name in only], policy)
    return "".join(i.name for i in order)


def following(module, names):
    return scheduler.Following([named(module, name) for name in names])


def test_sorting_lists_what_was_ready_first():
    main = parse(PROGRAM).entry
    main.listed.sort(key=lambda i: i.name)
    editing.sort(main)
    assert "".join(i.name for i in main.listed) == "xacb"


@pytest.mark.parametrize(("wish", "order"), [("xcab", "xcab"), ("xbac", "xabc"), ("xab", "xcab")])
def test_an_order_is_kept_as_far_as_operands_allow(wish, order):
    module = parse(PROGRAM)
    assert scheduled(module, following(module, wish)) == order


def test_a_control_edge_binds_like_an_operand():
    module = parse(PROGRAM)
    named(module, "c").waits_for.append(named(module, "b"))
    assert scheduled(module, following(module, "xcab")) == "xabc"


def test_a_source_outside_the_stretch_has_run():
    module = parse(PROGRAM)
    assert scheduled(module, following(module, "cb"), only="bc") == "cb"


def test_a_policy_cannot_break_an_edge():
    module = parse(PROGRAM)

    class Impatient(scheduler.Following):
        def pick(self):
            return named(module, "b")

    with pytest.raises(ValueError, match=r"node b .*not ready"):
        scheduled(module, Impatient([]))


def test_a_cycle_is_an_error():
    module = parse(PROGRAM)
    named(module, "a").waits_for.append(named(module, "b"))
    with pytest.raises(ValueError, match=r"cycle.*\[a, b, a\]"):
        scheduled(module, following(module, "xabc"))


def test_settling_drops_instructions_and_mends_the_schedule():
    module = parse(PROGRAM)
    a, b, c, x = (named(module, name) for name in "abcx")
    a.set_operands([c, x])
    editing.settle(module.entry, [b])
    assert module.entry.schedule == module.entry.listed == [x, c, a]
    assert (a.users, c.users) == ([], [a])
