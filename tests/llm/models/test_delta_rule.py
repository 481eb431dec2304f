"""Linear attention in chunks, against its recurrence a token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from offload_opt.llm.models import delta_rule
from offload_opt.llm.models.delta_rule import Inputs
from tests.support import assert_close


def recurrence(inputs, positions):
    def turn(state, token):
        (q, k, v, log_decay, strength), position = token
        q, k = (
            jnp.repeat(x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6), 2, 0) for x in (q, k)
        )
        state *= jnp.exp(log_decay)[:, None, None] * (position > 0)
        correction = strength[:, None] * (v - jnp.einsum("hk,hkv->hv", k, state))
        state += k[:, :, None] * correction[:, None]
        return state, jnp.einsum("hk,hkv->hv", q, state) / 2

    def row(*tokens):
        return jax.lax.scan(turn, jnp.zeros((4, 4, 3)), tokens)[1]

    return jax.vmap(row)(inputs, positions)


@pytest.mark.parametrize(
    ("records", "alike"),
    [([1], False), ([150], False), ([3, 61, 1, 70, 15], False), ([150], True)],
    ids=["one token", "several spans", "packed", "one key again and again"],
)
def test_chunks_change_nothing(monkeypatch, records, alike):
    monkeypatch.setattr(delta_rule, "SPAN", 2)
    random, length = np.random.default_rng(0), sum(records)
    shapes = (2, 4), (2, 4), (4, 3), (4,), (4,)
    q, k, v, g, b = (random.normal(size=(2, length, *x)).astype(np.float32) for x in shapes)
    inputs = Inputs(
        q, 1 + 0.01 * k if alike else k, v, -0.05 * abs(g), jax.nn.sigmoid(b + 3 * alike)
    )
    positions = np.tile(np.concatenate(list(map(np.arange, records))), (2, 1))

    def measured(fn):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(fn(x, positions)).sum()))(inputs)

    in_chunks = measured(lambda *given: delta_rule.attend(*given)[0])
    assert_close(in_chunks, measured(recurrence), rtol=1e-3, atol=1e-4)
