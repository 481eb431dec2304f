"""Chunks, activations on the host and updates in the forward pass, against plain optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import offload_opt
from tests.support import races, runtime
from tests.support.compiling import with_limits
from tests.support.transformer import Transformer

pytestmark = pytest.mark.emulated
MODEL = Transformer(4, 256, 512, 4, 2, 256, positions=0, gated=True, tied=False)
BATCHES = np.random.default_rng(0).integers(0, MODEL.vocab, (4, 6, 4))


@functools.cache
def expected():
    start = runtime.random_weights(MODEL.parameters())
    return start, runtime.reference(MODEL.loss, runtime.CLIPPED, start, BATCHES)


def loss_with(layer):
    def loss(params, tokens):
        x = params["embed"][tokens]
        if isinstance(params["layers"], list):
            x = functools.reduce(layer, params["layers"], x)
        else:
            x = jax.lax.scan(lambda x, w: (layer(x, w), None), x, params["layers"])[0]
        x *= jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5) * params["norm"]
        logits, following = (x @ params["head"].T).astype(jnp.float32), jnp.roll(tokens, -1, 1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, following).mean()

    return loss


LAYERS = {
    "chunked": offload_opt.chunked(MODEL._layer, 2),
    "with a shorter piece": offload_opt.chunked(MODEL._layer, 4),
    "rematerialized": jax.checkpoint(MODEL._layer),
    "saving matmuls": jax.checkpoint(MODEL._layer, policy=jax.checkpoint_policies.dots_saveable),
}


def case(layer, weights="device", devices=1, *, scanned=True, first=False, rare=False, **options):
    changes = {"weights": weights, "devices": devices, "scanned": scanned, "first": first}
    name = " ".join([layer, *(f"{key}={x}" for key, x in (changes | options).items())])
    marks = [pytest.mark.exhaustive] * rare
    return pytest.param(layer, weights, devices, scanned, first, options, id=name, marks=marks)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("layer", "weights", "devices", "scanned", "first", "options"),
    [
        case("chunked", "host", 2, gradients="host"),
        case("rematerialized", scanned=False, rare=True),
        case("saving matmuls", rare=True),
        case("with a shorter piece", "host", gradients="host", rare=True),
        case("chunked", "host", first=True, gradients="host"),
        case("rematerialized", first=True, mode="auto", rare=True),
        case("chunked", first=True, gradients="host", state_bits=8, rare=True),
        case("chunked", "host", 2, first=True, gradients="host", rare=True),
        case("chunked", "host", scanned=False, first=True, gradients="host", rare=True),
    ],
)
def test_training_is_plain_optaxs(layer, weights, devices, scanned, first, options):
    start, want = expected()
    if not scanned:
        start, want = runtime.separated(start), runtime.separated(want)
    params, loss = runtime.placed(start, devices), loss_with(LAYERS[layer])
    params = offload_opt.to_host(params, min_size=4096) if weights == "host" else params
    tx = offload_opt.offload(runtime.CLIPPED, min_size=4096, master_dtype=jnp.float32, **options)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], ("data",)), jax.P("data"))
    batches = [jax.device_put(x, rows) if devices > 1 else x for x in BATCHES]
    with with_limits(smallest_group=2**18, largest_whole_leaf=2**20, smallest_piece=2**19):
        if first:
            gradient, state = jax.value_and_grad(loss), tx.init(params)
            training = offload_opt.UpdateFirst(gradient, tx, params, state, activations="host")
            for batch in batches:
                training.step(batch)
            got = runtime.masters(training.params, training.state)
        else:
            got = runtime.train(loss, tx, params, batches, activations="host")
    runtime.assert_moved_alike(got, want, start, tolerance=0.1)


def through_two_stacks(params, x):
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
    for stack in (params["encoder"], params["decoder"]):
        x = jax.lax.scan(layer, x, stack)[0]
    return jnp.square(x).mean()


@functools.cache
def two_stacks():
    """The first weights, three batches, and plain optax's weights after them."""
    random = np.random.default_rng(0)
    start = {
        name: np.float32(random.normal(size=(4, 128, 128)) / 11) for name in ("encoder", "decoder")
    }
    batches = np.float32(random.normal(size=(3, 8, 128)))
    return start, batches, runtime.reference(through_two_stacks, runtime.CLIPPED, start, batches)


def assert_no_race(step, *args):
    executable = step.lower(*args).compile().runtime_executable()
    assert not races.Check(jax.devices()[0].client.serialize_executable(executable)).races


@pytest.mark.parametrize("weights", ["device", pytest.param("host", marks=pytest.mark.exhaustive)])
def test_update_first_on_an_encoder_and_a_decoder(weights):
    start, batches, want = two_stacks()
    params = jax.device_put(start)
    params = offload_opt.to_host(params, min_size=4096) if weights == "host" else params
    tx = offload_opt.offload(runtime.CLIPPED, min_size=4096, gradients=weights)
    gradient = jax.value_and_grad(through_two_stacks)
    training = offload_opt.UpdateFirst(gradient, tx, params, tx.init(params))
    for batch in batches:
        training.step(batch)
    held = training._params, training._state, *training._waiting
    assert_no_race(training._middle, *held, (batches[0],))
    runtime.assert_moved_alike(jax.device_get(training.params), want, start, tolerance=0.01)


def test_a_sum_of_micro_batches_is_read_before_it_is_cleared():
    start, batches, want = two_stacks()
    tx = offload_opt.offload(runtime.CLIPPED, min_size=4096, gradients="host")
    summing = offload_opt.sum_gradients()
    params = offload_opt.to_host(start)

    @offload_opt.jit(static_argnames="last", donate_argnums=(0, 1, 2))
    def step(params, state, total, x, last):
        grads = jax.grad(lambda p: through_two_stacks(p, x) / 2)(offload_opt.to_device(params))
        grads, total = summing.update(grads, total, last=last)
        return *(tx.apply(grads, state, params) if last else (params, state)), total

    carried = params, tx.init(params), summing.init(params)
    for batch in batches:
        carried = step(*step(*carried, batch[:4], False), batch[4:], True)
    assert_no_race(step, *carried, batches[0, 4:], True)
    runtime.assert_moved_alike(jax.device_get(carried[0]), want, start, tolerance=0.01)
