"""Each way to write the Llama, on XLA's CUDA runtime against plain optax."""

import functools

import jax
import numpy as np
import optax
import pytest

import offload_opt
from tests.support import runtime
from tests.support.compiling import with_limits
from tests.support.forms import FORMS
from tests.support.transformer import Transformer

pytestmark = pytest.mark.emulated
MODEL = Transformer(4, 256, 512, 4, 2, 256, positions=0, gated=True, tied=False)


@pytest.mark.parametrize(
    ("name", "weights", "devices"),
    [
        *((name, "device", 1) for name in FORMS),
        ("pairs of layers", "host", 1),
        *(pytest.param(name, "host", 2, marks=pytest.mark.exhaustive) for name in FORMS),
    ],
)
@pytest.mark.sampled(4)
def test_training_is_plain_optaxs(name, weights, devices):
    form = FORMS[name]
    start = form.stored(runtime.random_weights(MODEL.parameters()))
    batches = np.random.default_rng(0).integers(0, MODEL.vocab, (4, 2, 8))
    params = runtime.placed(start, devices, form.dtype)
    params = offload_opt.to_host(params, min_size=4096) if weights == "host" else params
    with with_limits(smallest_group=2**18, largest_whole_leaf=2**20, smallest_piece=2**19):
        tx = form.offloaded(min_size=4096)
        step, state = offload_opt.jit(form.step(MODEL, tx), donate_argnums=(0, 1)), tx.init(params)
        for batch in batches[:-1]:
            params, state, _ = step(params, state, batch)
        before_last = jax.tree.map(lambda x: np.array(x).astype(np.float32), params)
        params, state, norm = step(params, state, batches[-1])

    with jax.default_device(jax.devices("cpu")[0]):
        want, _, _ = form.train(MODEL, form.optimizer, jax.tree.map(np.copy, start), batches)
        # At our weights: over four steps, bfloat16 alone moves plain optax's norm by a sixth.
        want_grads = jax.jit(functools.partial(form.gradient, MODEL))(before_last, batches[-1])
        assert float(norm) == pytest.approx(float(optax.tree.norm(want_grads)), rel=0.05)
    runtime.assert_moved_alike(runtime.masters(params, state), jax.device_get(want), start, 0.1)
