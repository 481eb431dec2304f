"""The loop builder, with stages that record what they were given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from offload_opt._compiler.tracing import loops


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("fetches", [False, True])
@pytest.mark.parametrize("sends", [False, True])
def test_it_computes_what_a_scan_does(count, reverse, fetches, sends):
    stack = jnp.arange(1.0, count + 1)

    def layer(x, weight):
        return 2 * x + weight, x * weight

    def fetch(carry, index):
        return carry, jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)

    def send(carry, made, index):
        return carry[0], carry[1].at[index].set(made)

    def compute(carry, fetched, index):
        x, made = layer(carry[0], fetched if fetches else stack[index])
        return ((x, carry[1]), made) if sends else (send((x, carry[1]), made, index), None)

    stages = {"fetch": fetch if fetches else None, "send": send if sends else None}
    start = jnp.float32(1), jnp.zeros(count)
    got = jax.jit(lambda: loops.pipelined(count, start, compute, **stages, reverse=reverse))()
    np.testing.assert_equal(
        *jax.device_get((got, jax.lax.scan(layer, 1.0, stack, reverse=reverse)))
    )
