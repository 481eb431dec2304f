"""An update at the start of the next step: the ordinary loop's numbers, inside the forward pass."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import offload_opt
from offload_opt import _backends
from offload_opt._backends import cuda, gate, tpu
from offload_opt._tools import traffic
from offload_opt._tools.explain import compiled_step
from offload_opt._update_first import Halves
from tests.support import assert_close, make_mesh
from tests.support.scanned import OPTIMIZERS, Model, stacks_written_in_loops

BATCHES = [(np.arange(8) * 3 + number) % 16 for number in range(4)]


def ordinary(model, inner, extra=lambda *_: {}):
    @jax.jit
    def step(params, state, tokens):
        loss, grads = jax.value_and_grad(model.loss)(params, tokens)
        updates, state = inner.update(grads, state, params, **extra(loss, grads, tokens))
        return optax.apply_updates(params, updates), state, loss

    params, losses = model.params(), []
    state = inner.init(params)
    for tokens in BATCHES:
        params, state, loss = step(params, state, tokens)
        losses.append(loss)
    return params, state, losses


def started(model, tx, params=None, **options):
    params = model.params() if params is None else params
    gradient = jax.value_and_grad(model.loss)
    return offload_opt.UpdateFirst(gradient, tx, params, tx.init(params), **options)


def finished(training):
    losses = [training.step(tokens) for tokens in BATCHES]
    return training.params, training.state, losses


_QUICK = ("clipped", "clipped if finite", "lamb", "frozen", "accumulating")


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.exhaustive] * (x not in _QUICK)) for x in OPTIMIZERS],
)
def test_any_optimizer_trains_as_in_the_ordinary_loop(name):
    tx = offload_opt.offload(OPTIMIZERS[name], min_size=0, gradients="host")
    assert_close(finished(started(Model(), tx)), ordinary(Model(), OPTIMIZERS[name]), 2e-3, 2e-5)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("model", "options", "weights", "devices"),
    [
        (Model(axis=1, stacks=2, tied=True), {"mode": "stream"}, "host", 1),
        (Model(also_reads="whole", remat=False), {}, "device", 1),
        (Model(also_reads="carry", offloads=True), {}, "device", 1),
        (Model(also_reads="across", layers=8), {}, "device", 1),
        (Model(layers=1), {"gradients": "host"}, "host", 1),
        (Model(), {"gradients": "host"}, "host", 2),
    ],
)
def test_any_model_does(model, options, weights, devices):
    mesh, inner = make_mesh(data=devices), OPTIMIZERS["clipped"]
    params = jax.tree.map(
        lambda x: jax.device_put(x, jax.NamedSharding(mesh, model.spec(x))), model.params()
    )
    params = offload_opt.to_host(params, min_size=0) if weights == "host" else params
    tx = offload_opt.offload(inner, min_size=0, **options)
    got = finished(started(model, tx, params, activations="host"))
    assert_close(got, ordinary(model, inner), 2e-3, 2e-5)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"state_bits": 8}, marks=pytest.mark.exhaustive)]
)
def test_masters_and_eight_bits_end_as_in_our_ordinary_step(options):
    model = Model(dtype="bfloat16", width=32)
    tx = offload_opt.offload(
        OPTIMIZERS["clipped"], min_size=0, master_dtype=jnp.float32, gradients="host", **options
    )
    assert_close(finished(started(model, tx))[0], model.train(tx, steps=4)[0], 0.02, 2e-3)


def test_no_reader_sees_an_update_missing():
    model, inner = Model(), OPTIMIZERS["clipped"]
    tx = offload_opt.offload(inner, min_size=0, gradients="host")
    training = started(model, tx)
    for tokens in BATCHES[:2]:
        training.step(tokens)
    assert int(optax.tree.get(training.state, "count")) == 2
    gradient = jax.value_and_grad(model.loss)
    resumed = offload_opt.UpdateFirst(gradient, tx, training.params, training.state)
    resumed.step(BATCHES[2])
    with pytest.raises(TypeError):
        resumed.step(BATCHES[3].astype(np.float32))  # A refused batch loses no update.
    resumed.step(BATCHES[3])
    assert_close((resumed.params, resumed.state), ordinary(model, inner)[:2], 2e-3, 2e-5)


@pytest.mark.parametrize("gradients", ["device", "host"])
def test_an_optimizer_that_needs_the_loss(gradients):
    def extra(value, grads, tokens):
        return {"value": value}

    inner = optax.chain(optax.polyak_sgd(0.1), optax.trace(0.5))
    tx = offload_opt.offload(inner, min_size=0, gradients=gradients)
    got = finished(started(Model(), tx, extra=extra))
    assert_close(got, ordinary(Model(), inner, extra), 2e-3, 2e-5)


@pytest.mark.parametrize("view", [lambda x: x, jax.device_put], ids=["numpy", "jax"])
def test_extra_gets_the_batch_as_it_was_before_a_loader_refilled_it(view):
    def extra(value, grads, tokens):
        return {"value": value * (1 + tokens[0])}

    inner, memory = optax.polyak_sgd(100.0), np.zeros(32, np.int32)
    start = -memory.ctypes.data % 64 // memory.itemsize  # JAX shares only aligned memory.
    buffer, training = memory[start : start + 8], started(Towers(), inner, extra=extra)
    for tokens in BATCHES:
        buffer[:] = tokens
        training.step(view(buffer)).block_until_ready()
    assert_close(training.params, ordinary(Towers(), inner, extra)[0], 2e-3, 2e-5)


def rotated_program(model, tx):
    halves, params = Halves(jax.value_and_grad(model.loss), tx), model.params()
    state = tx.init(params)
    pending, _ = offload_opt.jit(halves.differentiate)(params, state, (BATCHES[0],))
    args = params, state, pending, (), (BATCHES[0],)
    return compiled_step(halves.step, args, gate.assuming_pass(cuda.BACKEND)), pending


def test_each_layer_is_updated_in_the_forward_loop():
    tx = offload_opt.offload(OPTIMIZERS["clipped"], min_size=0)
    program, _ = rotated_program(Model(), tx)
    assert stacks_written_in_loops(program) == 2 * 3  # Two moments of three stacks.


class Towers(Model):
    """Three scans, each of which reads the last one's result."""

    def params(self):
        random = np.random.default_rng(0)
        shapes = {"encoder": (4, 16, 16), "bridge": (2, 16, 16), "decoder": (4, 16, 16)}
        return {name: jnp.float32(random.normal(size=x) / 4) for name, x in shapes.items()}

    def loss(self, params, tokens):
        x, layer = jax.nn.one_hot(tokens, 16), jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        for name in ("encoder", "bridge", "decoder"):
            x = jax.lax.scan(layer, x, params[name])[0]
        return jnp.square(x - 0.5).mean()


@pytest.mark.parametrize("weights", ["device", "host"])
def test_stacks_in_a_row_are_each_updated_in_their_own_loop(weights):
    model, inner = Towers(), OPTIMIZERS["clipped"]
    tx = offload_opt.offload(inner, min_size=0, gradients=weights)
    params = offload_opt.to_host(model.params(), min_size=0) if weights == "host" else None
    assert_close(finished(started(model, tx, params)), ordinary(model, inner), 2e-3, 2e-5)
    if weights == "device":
        assert stacks_written_in_loops(rotated_program(model, tx)[0]) == 2 * 3


def test_waiting_gradients_cross_the_link_once_and_their_norm_is_not_made_again():
    model = Model()
    tx = offload_opt.offload(OPTIMIZERS["clipped"], min_size=0, gradients="host")
    program, pending = rotated_program(model, tx)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(pending.grads)} == {"pinned_host"}
    assert stacks_written_in_loops(program) == 3 * 3
    assert program.obstacles == []
    moved = traffic.count(program, gate.assuming_pass(cuda.BACKEND))
    assert moved.streamed == 0
    assert moved.to_device <= model.nbytes  # The updates.


def test_a_tpu_runs_the_ordinary_step_and_warns(monkeypatch):
    model, inner = Model(), OPTIMIZERS["clipped"]
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="off on the tpu backend"):
        patch.setattr(_backends, "likely", lambda: tpu.BACKEND)
        training = started(model, inner)
    assert_close(finished(training), ordinary(model, inner), 1e-4, 1e-6)


@pytest.mark.parametrize("has_aux", [False, True])
def test_a_function_that_gives_no_value_is_refused(has_aux):
    model, tx = Model(), optax.sgd(0.1)
    loss = (lambda *given: (model.loss(*given), 0)) if has_aux else model.loss
    training = offload_opt.UpdateFirst(
        jax.grad(loss, has_aux=has_aux), tx, model.params(), tx.init(None)
    )
    with pytest.raises(TypeError, match="value_and_grad"):
        training.step(BATCHES[0])
