"""cuDNN's attention, compiled for an RTX 4090. See tests/support/cudnn.py for what that needs."""

import dataclasses
import functools
import os
import unittest.mock
import warnings
from typing import NamedTuple

import jax
import optax
import pytest

import offload_opt
from offload_opt._hlo import cost, view
from offload_opt._trainer.step import Step
from offload_opt._trainer.task import describe
from offload_opt.llm.models import attention
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.execution import Execution
from offload_opt.llm.training import Rows, Training
from tests.support import cudnn, races
from tests.support.xla_pass import needs_pass

pytestmark = pytest.mark.compiler("cuda")
CARD = "RTX4090"


@pytest.fixture(scope="module", autouse=True)
def _start_the_compiler_with_cudnn(tmp_path_factory):
    with unittest.mock.patch.dict(os.environ, cudnn.environment(tmp_path_factory.mktemp("driver"))):
        yield


class Case(NamedTuple):
    rows: int
    length: int
    heads: int
    kv_heads: int
    head: int
    packed: bool
    call_lengths: tuple[int, ...]
    """The tokens that each of the forward pass's calls should get."""


class Call(NamedTuple):
    flops: int
    workspace: int
    target: str
    tokens: int


CASES = {
    "packed": Case(1, 2048, 32, 8, 128, True, (2048,)),
    "unpacked": Case(2, 2048, 8, 8, 128, False, (2048,)),
    "an odd length": Case(2, 1001, 8, 2, 64, True, (1024,)),
    "several blocks": Case(1, 8192, 8, 2, 128, True, (2048, 2048, 4096)),
}
EACH_CASE = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@functools.cache
def compiled_attention(card, kernel, case):
    """The kernel's calls, forwards and backwards, and the program's peak memory."""
    target = cudnn.target(card)

    def with_gradients(q, k, v, reach, gradient):
        execution = Execution(attention=kernel)
        attend = functools.partial(attention.attend, execution, window=None, reach=reach)
        result, backward = jax.vjp(attend, q, k, v)
        return result, backward(gradient)

    def abstract(dtype, *sizes):
        return target.abstract(jax.ShapeDtypeStruct((case.rows, case.length, *sizes), dtype))

    q, k = (abstract("bfloat16", heads, case.head) for heads in (case.heads, case.kv_heads))
    reach = abstract("int32") if case.packed else None
    executable = cudnn.compile(target, jax.jit(with_gradients).trace(q, k, k, reach, q))
    calls = [
        Call(cost.flops(i), i.results[-1].nbytes, i.target, i.operands[0].shape.dims[1])
        for i in view.Module.of(executable).instructions()
        if i.is_hand_written
    ]
    return sorted(calls), view.peak_bytes(executable)


@EACH_CASE
def test_attention_calls_cudnn_both_ways(compiler, case):
    calls, _ = compiler(compiled_attention, CARD, "cudnn", case)
    forward = "__cudnn$fmhaScaleBiasSoftmax" if case.packed else "__cudnn$fmhaSoftmax"
    wanted = [(name, n) for name in (forward, f"{forward}Backward") for n in case.call_lengths]
    assert sorted((x.target, x.tokens) for x in calls) == wanted


@EACH_CASE
def test_the_stand_in_has_cudnns_memory(compiler, case):
    real, real_peak = compiler(compiled_attention, CARD, "cudnn", case)
    calls, peak = compiler(compiled_attention, CARD, "stand-in", case)
    assert [(x.flops, x.workspace) for x in calls] == [(x.flops, x.workspace) for x in real]
    assert peak == pytest.approx(real_peak, rel=0.01)


class WithoutWaits(races.Check):
    """As if no stream waited for another."""

    def _wait(self, agent, clock):
        pass


def checked_step(card):
    """The names of cuDNN's calls, the races, and the races if nothing waited."""
    target, rows = cudnn.target(card), Rows(1, 2048, 4, packed=True)
    model = Decoder(4, 1024, 2816, 8, 2, 8192).run_with(attention="cudnn", saved=("attention", "q"))
    training = Training.of(model, rows, "bfloat16", target.mesh)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    given = training.loss, training.params, adamw, training.batch(rows.batch)
    route = {"activations": "host", "update_first": True}
    placement = dataclasses.replace(offload_opt.STRATEGIES["weights"], **route)
    step = Step(describe("plan", *given, **training.keywords), placement, target.mesh)
    with warnings.catch_warnings(action="error", category=UserWarning):
        executable = cudnn.compile(target, step.jitted().trace(*step.arguments()))
    calls = {i.name for i in view.Module.of(executable).instructions() if i.is_attention}
    serialized = executable.serialize()
    return calls, races.Check(serialized).races, WithoutWaits(serialized).races


@needs_pass
def test_nothing_races_in_an_offloaded_step(compiler):
    calls, found, without_waits = compiler(checked_step, CARD)
    assert found == set()
    # The step has cuDNN's calls, and the check would report one that ran too early.
    assert calls & {name for pair in without_waits for name in pair}
