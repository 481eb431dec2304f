"""Fifty steps of `finetune`'s step, against the curve that tests/support/make_curve.py stored."""

import dataclasses
import functools
import json

import numpy as np
import pytest

pytest.importorskip("transformers")
import offload_opt
from offload_opt.llm import optimizers
from offload_opt.llm.fitting import steps
from offload_opt.llm.settings import Settings
from offload_opt.llm.training import Rows
from tests.support import HOST, ROOT, kinds, make_mesh
from tests.support.pretrained import MODELS, load


@pytest.fixture(autouse=True)
def _offload_small_leaves(monkeypatch):
    """Or nothing of a tiny model would go to the host."""
    to_host = functools.partial(offload_opt.to_host, min_size=256)
    monkeypatch.setattr(optimizers, "offload", functools.partial(offload_opt.offload, min_size=256))
    monkeypatch.setattr("offload_opt._trainer.weights.to_host", to_host)


def test_losses_and_gradient_norms_are_pytorchs():
    curve = dict(np.load(ROOT / "tests/fixtures/curve.npz"))
    settings = Settings(**json.loads(curve["settings"].item()))
    is_clipped = curve["norms"] > settings.max_grad_norm
    assert is_clipped.any() and not is_clipped.all()

    model, params = load(MODELS / "llama3")
    model = model.run_with(saved=("q", "up"), piece_logits=2**12)
    _, count, width = curve["tokens"].shape
    rows = Rows(1, width - 1, micro_batches=count, packed=True)
    route = {"activations": "host", "update_first": True}
    placement = dataclasses.replace(offload_opt.STRATEGIES["weights"], **route)
    fitted = steps.Fitted(model, "float32", rows, placement, variables={})
    trainer = fitted.trainer(settings, make_mesh(data=1))
    trainer.load(params)
    assert HOST in kinds(trainer.params)

    losses, norms = [], []
    for tokens, segments in zip(curve["tokens"], curve["segments"], strict=True):
        scored_a_row = np.float32((tokens >= 0).sum() / count)
        losses.append(trainer.step(np.int32(tokens), scored_a_row, np.int32(segments)))
        norms.append(trainer.gradient_norm)

    # Training magnifies rounding: by the end, PyTorch in float64 has norms 2e-4 from these. With no
    # weight decay or no clipping, losses are over 2e-2 away and norms over 0.2.
    for first, loss_error, norm_error in ((10, 1e-5, 1e-4), (settings.steps, 2e-4, 6e-3)):
        np.testing.assert_allclose(losses[:first], curve["losses"][:first], rtol=loss_error)
        np.testing.assert_allclose(norms[:first], curve["norms"][:first], rtol=norm_error)
