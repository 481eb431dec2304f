"""Every route of the step trains as plain optax does."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import offload_opt
from offload_opt import STRATEGIES, _backends
from offload_opt._backends import cuda, gate
from offload_opt._compiler.step.whole_step import compile_step
from offload_opt._hardware.need import Need
from offload_opt._trainer import host_need, routes
from offload_opt._trainer.step import Step
from offload_opt._trainer.task import describe
from offload_opt.llm import muon
from offload_opt.llm.models.decoder import Decoder
from tests.support import assert_close, make_mesh, plain_apply, runtime
from tests.support.decoders import loss_of

BOTH = {"activations": "host", "update_first": True}
MODEL = Decoder(3, 16, 32, 2, 1, 32).run_with(piece_tokens=8)
START = runtime.random_weights(MODEL.parameters())
BATCHES = np.random.default_rng(0).integers(0, 32, (4, 3, 1, 9), np.int32)


@functools.cache
def expected():
    gradient = jax.value_and_grad(loss_of(MODEL.run_with(remat=False)))

    @jax.jit
    def step(params, state, tokens):
        loss, grads = gradient(params, tokens)
        return *plain_apply(runtime.CLIPPED)(grads, state, params), loss

    params, state, losses = START, runtime.CLIPPED.init(START), []
    for rows in BATCHES:
        params, state, loss = step(params, state, rows.reshape(-1, 9))
        losses.append(float(loss))
    return losses, params


def placement(strategy, **route):
    return dataclasses.replace(STRATEGIES[strategy], **route)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "strategy", [placement("gradients", **BOTH), placement("host", summed=3)], ids=str
)
def test_a_loss_that_takes_the_whole_batch_trains_as_the_ordinary_loop(strategy):
    tx, batches = offload_opt.offload(runtime.CLIPPED, min_size=1024), BATCHES.reshape(4, 3, 9)
    options = {"accumulate": 3, "takes_whole_batch": True, "strategy": strategy}
    trainer, losses = offload_opt.Trainer(loss_of(MODEL), START, tx, batches[0], **options), []
    for number, batch in enumerate(batches):
        losses.append(float(trainer.step(batch)))
        if number == 1:
            assert trainer.state  # As for a checkpoint, which applies a waiting update.
    assert_close((losses, trainer.params), expected(), rtol=1e-4, atol=1e-5)


def step_for(placement, batch=(), devices=1):
    mesh, tx = make_mesh(data=devices), offload_opt.offload(runtime.CLIPPED, min_size=0)
    return Step(
        describe("plan", loss_of(MODEL), MODEL.parameters(mesh=mesh), tx, batch), placement, mesh
    )


@pytest.mark.parametrize("devices", [1, 2])
def test_updating_first_outside_set_mesh_fetches_no_whole_stack_of_activations(devices):
    batch = [jax.ShapeDtypeStruct((5 * devices, 9), "int32")]
    step = step_for(placement("gradients", **BOTH), batch, devices)
    given, backend = step.arguments(), gate.assuming_pass(cuda.BACKEND)
    shardings = [x.sharding for x in jax.tree.leaves(given)]
    jaxpr = jax.make_jaxpr(step.main)(*given)
    program = compile_step(jaxpr, shardings, backend, parks_activations=True)
    read = (slot.value for op in program.ops if op.outputs for slot in op.inputs)
    stacks = [value for value in read if value.shape == (3, 5, devices, 8, 16)]
    # On the device there are only the zeros that XLA turns into the host's empty stack.
    assert len(stacks) > 1 == sum(not value.host_typed for value in stacks)


@pytest.mark.parametrize(
    ("optimizer", "waits"),
    [
        (optax.adamw(0.1), False),
        (optax.chain(optax.clip_by_block_rms(1.0), optax.lamb(0.1)), False),
        (runtime.CLIPPED, True),
        (optax.apply_if_finite(optax.adamw(0.1), 2), True),
    ],
)
def test_an_update_waits_if_it_reads_every_gradient(optimizer, waits):
    task = describe("plan", print, MODEL.parameters(), optimizer, ())
    assert routes.update_waits(task) == waits


def test_the_hosts_need_names_its_activations():
    step = step_for(placement("gradients", **BOTH))
    gradients = 4 * MODEL.size
    need = host_need.itemized(
        step, Need(3 * gradients, 1000), step.arguments()[2], _backends.named("cpu")
    )
    assert need == Need(2 * gradients, gradients, activations=1000)
    assert need.ram(None) == 3 * gradients + 1000
    assert "1000 B of activations" in str(need)


@pytest.mark.parametrize(
    ("strategy", "update_first", "copies"),
    [("host", True, 2), ("gradients", True, 1), ("gradients", False, 0), ("stream", True, 0)],
)
def test_an_update_between_steps_stages_what_is_on_the_device(strategy, update_first, copies):
    step = step_for(placement(strategy, update_first=update_first))

    def staged(platform):
        need = host_need.itemized(step, Need(0), step.arguments()[2], _backends.named(platform))
        return need.other_staging

    assert sum(staged("cuda")) == pytest.approx(copies * 4 * MODEL.size, rel=0.01)
    assert staged("tpu") == ()


def test_muon_takes_the_matrices_of_each_layer():
    params = dataclasses.replace(MODEL, biases=("q",)).parameters()
    state = jax.eval_shape(muon.on_stacks(0.1).init, params).inner_states["muon"]
    taken = {path[-1].key for path, x in jax.tree.leaves_with_path(state) if x.ndim > 1}
    assert taken == {"q", "k", "v", "out", "gate", "up", "down"}
