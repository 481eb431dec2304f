"""The race check, on the kinds of step whose figures the docs give."""

import dataclasses

import jax
import optax
import pytest

from benchmarks import own_loss
from offload_opt import STRATEGIES
from offload_opt._tools.planner.targets import Target
from offload_opt._trainer.step import Step
from offload_opt._trainer.task import describe
from tests.support import llama_steps, races
from tests.support.xla_pass import needs_pass

pytestmark = [pytest.mark.compiler("cuda"), pytest.mark.slow, needs_pass]


def checked(_, name, size):
    """The races, and the bytes a parameter that kernels move across the link."""
    row = dataclasses.replace(llama_steps.ROWS[name], size=size or llama_steps.ROWS[name].size)
    target, traced, count = llama_steps.trace(row, None, 1 if size else 4)
    options = target.options()
    found = races.Check(target.compiler.compile(traced, target.devices, options).serialize())
    return found.races, found.by_kernels / count


@pytest.mark.sampled(11)
@pytest.mark.parametrize("name", llama_steps.ROWS)
def test_no_row_has_a_race(compiler, name):
    assert compiler(checked, "H100", name, "small")[0] == set()


@pytest.mark.sampled(11)
@pytest.mark.parametrize("name", llama_steps.ROWS)
def test_no_kernel_reads_across_the_link_and_nothing_races_at_full_size(compiler, name):
    found, by_kernels = compiler(checked, "H100", name, None)
    assert found == set()
    assert by_kernels <= 0.5


def checked_own_loss(card, strategy, follows_the_loss, has_aux):
    target, adamw = Target(card), optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))
    if follows_the_loss:
        adamw = optax.chain(adamw, optax.contrib.reduce_on_plateau())
    batch = jax.ShapeDtypeStruct((own_loss.ROWS, own_loss.LENGTH + 1), "int32")

    def with_rows(params, tokens):
        return own_loss.loss(params, tokens), tokens.max(axis=1)

    loss, params = with_rows if has_aux else own_loss.loss, own_loss.parameters()
    task = describe("plan", loss, params, adamw, [batch], accumulate=32, has_aux=has_aux)
    route = {"activations": "host", "update_first": not follows_the_loss}
    placement = dataclasses.replace(STRATEGIES[strategy], **route)
    step = Step(task, placement, target.mesh)
    traced = step.jitted().trace(*step.arguments())
    found = races.Check(
        target.compiler.compile(traced, target.devices, target.options()).serialize()
    )
    return found.races, found.by_kernels / sum(x.size for x in jax.tree.leaves(step.params))


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["gradients", "weights"])
@pytest.mark.parametrize("follows_the_loss", [False, True])
@pytest.mark.parametrize("has_aux", [False, True])
def test_a_users_loss_that_goes_layer_by_layer_has_no_race(
    compiler, strategy, follows_the_loss, has_aux
):
    found, by_kernels = compiler(checked_own_loss, "RTX4090", strategy, follows_the_loss, has_aux)
    assert found == set()
    assert by_kernels <= 0.5
