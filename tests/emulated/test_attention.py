"""The emulated card claims to have cuDNN, and cannot run it."""

import jax
import pytest

from offload_opt.llm.models import attention
from offload_opt.llm.models.config import Config

pytestmark = pytest.mark.emulated


def test_a_kernel_that_cannot_run_fails_its_check_without_a_crash():
    config = Config(layers=1, width=128, hidden=128, heads=2, kv_heads=1, vocab=8)
    capability, _ = attention.capability_of(jax.devices()[0])
    assert attention.can_be_fused(config, "bfloat16", capability), "or nothing would be tried"
    assert attention.fused_kernel_agrees(config, 64, "bfloat16") is False
    assert jax.numpy.arange(4).sum() == 6, "the card still works"
