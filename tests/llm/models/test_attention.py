"""Attention in blocks, against JAX's own over all pairs at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from offload_opt.llm.models import blocked_attention
from offload_opt.llm.models.attention_kernels import Plain
from tests.support import assert_close, make_mesh


def blocked(q, k, v, window=None, block=4, wide=(), kernel=Plain, **more):
    return blocked_attention.attend(kernel(block, wide=wide), q, k, v, window, **more)


def whole(q, k, v, window=None, reach=None, sinks=None):
    distances = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
    mask = (distances >= 0) & (distances < (window or q.shape[1]))
    mask = mask if reach is None else mask & (distances <= reach[:, None, :, None])
    mask = jnp.broadcast_to(mask, (len(q), q.shape[2], *distances.shape))
    if sinks is None:
        return jax.nn.dot_product_attention(q, k, v, mask=mask)
    k, v = (jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in (k, v))
    of_sinks = jnp.broadcast_to(sinks[:, None, None], (*mask.shape[:3], 1))
    bias = jnp.concatenate([jnp.where(mask, 0, -1e9), of_sinks], -1)
    return jax.nn.dot_product_attention(q, k, v, bias=bias)


def with_gradients(attend):
    def run(*given):
        result, backward = jax.vjp(attend, *given[:-1])
        return result, backward(given[-1])

    return jax.jit(run)


def arrays(length, dtype=jnp.float32):
    random = np.random.default_rng(0)
    return [random.normal(size=(2, length, heads, 8)).astype(dtype) for heads in (4, 2, 2, 4)]


def reach_of(*rows):
    return np.stack([np.concatenate([np.arange(length) for length in row]) for row in rows])


@pytest.mark.parametrize(
    ("length", "window", "records", "wide"),
    [
        (16, None, None, ()),
        (3, 2, None, ()),
        (14, 1, None, ()),
        (19, 6, None, ()),
        (43, None, None, (4, 2)),
        (27, None, ([1, 22, 4], [9, 9, 9]), (2,)),
        (27, 17, ([27], [2, 25]), (8, 2)),
    ],
)
def test_results_and_gradients(length, window, records, wide):
    reach = records and reach_of(*records)
    got = with_gradients(lambda *x: blocked(*x, window, wide=wide, reach=reach))(*arrays(length))
    want = with_gradients(lambda *x: whole(*x, window, reach))(*arrays(length))
    assert_close(got, want, atol=1e-5)


@pytest.mark.parametrize("length", [3, 11])
def test_sinks(length):
    *given, gradient = arrays(length)
    given = *given, np.float32([-1, 0, 1, 3]), gradient
    got = with_gradients(lambda *x: blocked(*x[:3], 5, sinks=x[3]))(*given)
    assert_close(got, with_gradients(lambda *x: whole(*x[:3], 5, sinks=x[3]))(*given), atol=1e-5)


def test_bfloat16_on_a_mesh_needs_no_collective():
    rows = jax.NamedSharding(make_mesh(data=2), jax.P("data"))
    given = jax.device_put(arrays(16, jnp.bfloat16), rows)
    compiled = with_gradients(blocked).lower(*given).compile()
    assert not any(name in compiled.as_text() for name in ("all-gather", "all-reduce", "all-to"))
    want = with_gradients(lambda *x: whole(*x, None))(*given)
    assert_close(compiled(*given), want, rtol=0.03, atol=0.06)


def test_memory_follows_the_length():
    def total(q, k, v):
        layer = jax.checkpoint(lambda q, _: (blocked(q, k, v, None, 32), None))
        return jax.lax.scan(layer, q, length=2)[0].sum()

    def temporaries(length):
        compiled = jax.jit(jax.grad(total)).lower(*arrays(length)[:3]).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(2048) <= 4 * temporaries(512)


@pytest.mark.parametrize(
    ("window", "records", "single", "wide"),
    [(None, [32], 8 + 4, 6), (4, [32], 8 + 7, 0), (None, [8] * 4, 8 + 4, 0), (None, [4] * 8, 8, 0)],
)
def test_blocks_that_no_query_sees_are_skipped(window, records, single, wide):
    sizes = []

    class Counting(Plain):
        def forward(self, pair):
            jax.debug.callback(lambda: sizes.append(pair.q.shape[1]))
            return super().forward(pair)

    reach = jnp.asarray(reach_of(records, records))
    blocked(*arrays(32)[:3], window, wide=(2,), kernel=Counting, reach=reach)
    jax.effects_barrier()
    assert sorted(sizes) == [4] * single + [8] * wide
