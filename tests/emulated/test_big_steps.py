"""Chunks, activations on the host and updates in the forward pass, against plain optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import offload_opt
from tests.support import runtime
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
