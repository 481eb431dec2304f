"""A step that logs or averages its new weights keeps the savings, or is told why it does not."""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt._tools import audit, signature
from offload_opt._tools.peak import report, roles
from offload_opt._tools.planner.targets import Executable, Target
from tests.support import assert_close, races
from tests.support.scanned import Model
from tests.support.watching import Watching
from tests.support.xla_pass import needs_pass

TOKENS = np.arange(8)
DEEP = Model(layers=16, width=1024)
MASTERS = Model(layers=16, width=1024, dtype="bfloat16")
FULL_SIZE = Model(layers=32, width=8192, dtype="bfloat16")


def name_of(case):
    return f"{case.form}, {case.optimizer}, {'host' if case.on_host else 'device'}"


@pytest.mark.parametrize(
    "case",
    [
        Watching("norm"),
        Watching("norm in place", optimizer="clipped"),
        Watching("update norm", optimizer="clipped"),
        Watching("change"),
        Watching("each layer"),
        Watching("average", on_host=False),
        Watching("average of trees", optimizer="clipped"),
        Watching("optax.ema of weights"),
    ],
    ids=name_of,
)
@pytest.mark.sampled(2)
def test_the_numbers_are_plain_optaxs_and_no_stack_is_copied(case):
    assert_close(case.train(), case.in_plain_optax().train(), rtol=1e-4, atol=1e-6)
    assert {x.kind for x in case.program().obstacles} <= {"stacked gradients"}


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Watching("spread"), "the step works on a copy of the stack"),
        (Watching("each layer", optimizer="clipped"), "the step works on a copy of the stack"),
        (Watching("optax.ema of weights", optimizer="clipped"), "an optimizer is given a copy"),
    ],
)
def test_explain_names_a_stack_that_comes_whole(case, reason):
    text = str(offload_opt.explain(case.step, *case.arguments(case.model.params()), TOKENS))
    (line,) = [line for line in text.splitlines() if "of host arrays exist whole" in line]
    assert "watching.py" in line
    assert reason in line
    assert "Scanned layers are updated one at a time" not in text


class Measured(NamedTuple):
    peak_in_layers: float
    races: set
    warnings: list[str]
    findings: list[str]


def measured(name, case):
    target = Target(name)
    with warnings.catch_warnings(record=True, action="always") as said:
        executable = target.compiler.compile(case.traced(target), target.devices, target.options())
    compiled = Executable.of(executable)
    params, state, average = case.arguments(jax.tree.map(target.abstract, case.model.shapes()))
    arguments = signature.declared("weights", roles.WEIGHTS, (params, average))
    arguments += signature.declared("state", roles.STATE, state)
    peak = report.of(compiled.module(), compiled.device_peak, arguments)
    return Measured(
        compiled.device_peak / case.model.layer_bytes,
        races.Check(executable.serialize()).races,
        [str(x.message) for x in said],
        [x.kind for x in audit.of_module(compiled.module(), (), None, peak).findings],
    )


@needs_pass
@pytest.mark.compiler("cuda")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("norm", {"model": DEEP}),
        ("average", {"model": MASTERS, "optimizer": "clipped", "gradients": "host"}),
        ("average", {"model": DEEP, "on_host": False}),
        ("change", {"model": MASTERS, "optimizer": "clipped", "gradients": "host"}),
        ("update norm", {"model": DEEP}),
        ("update norm", {"model": MASTERS, "optimizer": "clipped", "on_host": False}),
        ("each layer", {"model": MASTERS}),
        ("optax.ema of weights", {"model": DEEP}),
        pytest.param("norm", {"model": FULL_SIZE}, marks=pytest.mark.exhaustive),
        pytest.param(
            "average",
            {"model": FULL_SIZE, "optimizer": "clipped", "gradients": "host"},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
@pytest.mark.sampled(4)
def test_the_peak_stays_within_two_layers_and_nothing_races(compiler, form, options):
    without = compiler(measured, "H100", Watching("nothing", **options))
    found = compiler(measured, "H100", Watching(form, **options))
    assert found.peak_in_layers <= without.peak_in_layers + 2
    assert (found.races, found.warnings, found.findings) == (set(), [], [])


@needs_pass
@pytest.mark.compiler("cuda")
@pytest.mark.slow
def test_a_stack_that_comes_whole_is_a_warning_and_a_finding(compiler):
    found = compiler(measured, "H100", Watching("spread", DEEP))
    assert found.findings == ["stack_on_device"]
    assert any("128.0 MiB of host arrays exist whole" in text for text in found.warnings)


def compile_sharded(name, average_spec):
    target, case = Target(name, {"data": 2}), Watching("average", Model(layers=4, width=256))

    def placed(x, spec):
        return target.abstract(x, spec if x.ndim == 3 else P())

    def sharded(spec):
        return case.arguments(
            jax.tree.map(functools.partial(placed, spec=spec), case.model.shapes())
        )

    (params, state, _), (*_, average) = sharded(P(None, "data")), sharded(average_spec)
    tokens = target.abstract(jax.ShapeDtypeStruct((16,), jnp.int32))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # As of a whole stack.
        return target.compile(case.jitted().trace(params, state, average, tokens))


@needs_pass
@pytest.mark.compiler("cuda")
@pytest.mark.slow
@pytest.mark.parametrize("spec", [P(None, None, "data"), P(None, "data")], ids=["other", "alike"])
@pytest.mark.sampled(2)
def test_an_average_puts_no_collective_in_host_code_however_it_is_sharded(compiler, spec):
    assert not compiler(compile_sharded, "H100", spec).module().host_collectives()
