"""The recipe's step with the real decoder, on XLA's CUDA runtime."""

import dataclasses

import numpy as np
import pytest

import offload_opt
from offload_opt._models.decoder import Decoder
from offload_opt._training.routes import Route
from tests.support import big_step, runtime

pytestmark = pytest.mark.emulated

MODEL = Decoder(3, 128, 256, 2, 1, 128, piece_tokens=8, piece_logits=16 * 128, attention_block=8)


def test_a_big_step_on_the_host_trains_as_with_no_offload():
    start = runtime.random_weights(MODEL.parameters())
    batches = np.random.default_rng(0).integers(0, MODEL.vocab, (3, 2, 1, 17), np.int32)
    tx = offload_opt.offload(runtime.CLIPPED, min_size=4096)
    route = Route("host", update_first=True)
    losses, params = big_step.train(MODEL, tx, start, batches, "weights", route)
    whole = dataclasses.replace(MODEL, remat=False, piece_logits=2**20, attention_block=16)
    want_losses, want = big_step.train(whole, tx, start, batches, "resident", Route())
    assert losses == pytest.approx(want_losses, rel=1e-4)
    runtime.assert_moved_alike(params, want, start, tolerance=0.01)
