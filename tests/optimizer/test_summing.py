"""`sum_gradients`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import offload_opt
from recipes import stepping
from tests.support import HOST, assert_close, kinds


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


def test_the_recipes_micro_batches_make_one_batchs_step():
    def loss(params, tokens, count):
        return jnp.sum(params[tokens] ** 2) / count

    def trained(micro_batches):
        tx = offload_opt.offload(optax.sgd(0.1, momentum=0.9))
        step = stepping.Step(loss, tx, micro_batches, offloads=True)
        state = step.init(jax.device_put(np.ones((256, 256), np.float32), PartitionSpec()))
        assert set(state) == {"params", "opt_state"}  # All that a run folder holds.
        for _ in range(2):
            state, _ = step(state, np.arange(24, dtype=np.int32).reshape(6, 4) % 5)
        return state

    with jax.set_mesh(Mesh(jax.devices()[:1], ("data",))):
        assert_close(trained(3), trained(1))
