"""Scans that read, save or update more than usual, on XLA's CUDA runtime."""

import jax
import pytest

import offload_opt
from tests.support import assert_close
from tests.support.scanned import OPTIMIZERS, Model

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize(
    "model",
    [
        Model(offloads=True),
        Model(layers=8, also_reads="across"),
        Model(also_reads="whole", updates=2),
    ],
    ids=["offloaded activations", "a second axis", "the whole stack, twice"],
)
def test_with_weights_on_the_host(model):
    tx = offload_opt.offload(OPTIMIZERS["adamw"], min_size=0)
    got = model.train(tx, offload_opt.to_host(model.params(), min_size=0))
    with jax.default_device(jax.devices("cpu")[0]):
        want = model.train(OPTIMIZERS["adamw"], jit=jax.jit)
    assert_close(got, want, rtol=2e-3, atol=2e-5)
