"""`sum_gradients`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import offload_opt
from tests.support import HOST, kinds


@pytest.mark.parametrize(("select", "kind"), [(None, HOST), (False, "device")])
def test_it_sums_in_float32_and_starts_afresh(select, kind):
    summing, one = offload_opt.sum_gradients(select=select), jnp.ones((256, 256), jnp.bfloat16)
    add = offload_opt.jit(
        lambda t, g, first: summing.update(g, t, first=first)[1], donate_argnums=0
    )
    total = add(summing.init(one), jnp.nan * one, True)
    # In bfloat16, 256 + 1 is 256.
    for at, value in enumerate([256, 1, 1, 1]):
        total = add(total, value * one, at == 0)
    summed, total = summing.update(one, total, last=True)
    np.testing.assert_array_equal(summed, 260 * one, strict=True)
    np.testing.assert_array_equal(total, np.full(one.shape, 259, np.float32), strict=True)
    assert kinds(total) == kinds(offload_opt.abstract_state(summing, one)) == [kind]


def test_last_cannot_be_traced():
    summing, grads = offload_opt.sum_gradients(), jnp.ones(4)
    with pytest.raises(TypeError, match="last must be True or False"):
        jax.jit(lambda last: summing.update(grads, summing.init(grads), last=last))(True)
