"""The race check, on the kinds of step whose figures the docs give."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest

from benchmarks import own_loss
from offload_opt import STRATEGIES
from offload_opt._tools.planner.targets import Target
from offload_opt._trainer.step import Step
from offload_opt._trainer.task import describe
from tests.support import llama_steps, races
from tests.support.own_model import READING_THE_LOSS
from tests.support.xla_pass import needs_pass

pytestmark = [pytest.mark.compiler("cuda"), pytest.mark.slow, needs_pass]
OWN_BATCH = jax.ShapeDtypeStruct((own_loss.ROWS, own_loss.LENGTH + 1), "int32")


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
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))
    if follows_the_loss:
        adamw = optax.chain(adamw, optax.contrib.reduce_on_plateau())

    def with_rows(params, tokens):
        return own_loss.loss(params, tokens), tokens.max(axis=1)

    loss, params = with_rows if has_aux else own_loss.loss, own_loss.parameters()
    task = describe("plan", loss, params, adamw, [OWN_BATCH], accumulate=32, has_aux=has_aux)
    route = {"activations": "host", "update_first": not follows_the_loss}
    return checked_task(card, task, dataclasses.replace(STRATEGIES[strategy], **route))


def looping_on_new_momentum():
    """Its loop must run on the device, and starts from a value that the host computes."""

    def leaf(grad, old):
        def turn(_, x):
            return 0.5 * x + grad * jnp.sort(x.ravel()[:4])[0]

        return jax.lax.fori_loop(0, 3, turn, 0.9 * old + grad)

    def update(grads, state, params=None):
        new = jax.tree.map(leaf, grads, state)
        return new, new

    return optax.GradientTransformation(optax.tree.zeros_like, update)


def checked_optimizer(card, name, strategy):
    optimizer = READING_THE_LOSS[name][0] if name else looping_on_new_momentum()
    task = describe("plan", own_loss.loss, own_loss.parameters(), optimizer, [OWN_BATCH])
    return checked_task(card, task, STRATEGIES[strategy])


def checked_task(card, task, placement):
    target = Target(card)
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


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["host", "stream", "gradients", "weights"])
@pytest.mark.parametrize("name", READING_THE_LOSS)
def test_an_optimizer_that_reads_the_loss_has_no_race(compiler, name, strategy):
    found, _ = compiler(checked_optimizer, "RTX4090", name, strategy)
    assert found == set()


def test_a_loop_in_the_optimizer_compiles_with_gradients_on_the_host(compiler):
    found, _ = compiler(checked_optimizer, "RTX4090", None, "gradients")
    assert found == set()
