"""Each finding of `audit`, on a program that has that fault."""

import jax
import optax
import pytest

import offload_opt
from benchmarks import contenders
from offload_opt._planner.targets import Target
from tests.compiling import abstract_params
from tests.support import random_tree

ADAM = optax.adam(1e-3)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAM)
CASES = {
    "sound": (lambda: contenders.ours(CLIPPED), 4, (0, 1), set()),
    "not offloaded": (lambda: contenders.plain(ADAM), 1, (0, 1), {"state_on_device"}),
    "not donated": (lambda: contenders.ours(ADAM), 1, (0,), {"not_in_place"}),
    "norm on the host": (lambda: contenders.one_region(CLIPPED), 4, (0, 1), {"host_collective"}),
    "transpose on the host": (
        lambda: contenders.one_region(
            optax.chain(optax.stateless_with_tree_map(lambda g, _: g + g.T), ADAM)
        ),
        1,
        (0, 1),
        {"host_transpose"},
    ),
}


def audit_case(name, case):
    make, devices, donated, _ = CASES[case]
    contender, params = make(), abstract_params(Target(name, {"data": devices}), {"w": (512, 512)})
    step = offload_opt.jit(lambda p, s, g: contender.apply(g, s, p), donate_argnums=donated)
    return offload_opt.audit(
        step.lower(params, offload_opt.abstract_state(contender.tx, params), params).compile()
    )


@pytest.mark.compiler
@pytest.mark.parametrize("case", CASES)
def test_findings(compiler, case):
    report, kinds = compiler(audit_case, "v5e", case), CASES[case][3]
    assert {finding.kind for finding in report.findings} == kinds
    report.check(ignore=kinds)
    if kinds:
        with pytest.raises(AssertionError, match=report.findings[0].message[:20]):
            report.check()
    else:
        assert (report.link_bytes, report.host_calls, report.overlapped_calls) == (
            8 * 512 * 512 // 4,
            1,
            0,
        )


def test_on_the_cpu_it_reads_arguments_and_results():
    tx, params = offload_opt.offload(ADAM, min_size=0), random_tree()

    def kinds(state, **options):
        compiled = jax.jit(tx.apply, **options).lower(params, state, params).compile()
        return [finding.kind for finding in offload_opt.audit(compiled, min_size=0).findings]

    assert kinds(tx.init(params), donate_argnums=(1, 2)) == []
    assert kinds(tx.init(params)) == ["not_in_place"]
    assert kinds(ADAM.init(params)) == ["state_on_device"]


def test_it_asks_for_a_compiled_step():
    with pytest.raises(TypeError, match=r"lower\(\*args\).compile\(\)"):
        offload_opt.audit(jax.jit(abs).lower(1.0))
