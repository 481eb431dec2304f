"""Donation under a `jit` that is not ours, as in a trainer that compiles the step itself."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt._tools.planner.targets import Target
from tests.support import (
    HOST,
    assert_close,
    assert_on_host,
    compiling,
    gradients,
    kinds,
    make_mesh,
    plain_apply,
    random_tree,
)

INNER = optax.adam(0.01)
TX = offload_opt.offload(INNER, min_size=0)
on_each_layout = pytest.mark.parametrize("devices", [None, 1, 4])


def weights(devices):
    params = random_tree(shapes={"w": (8, 8), "v": (8, 8)})
    if devices is None:
        return params
    return jax.device_put(params, NamedSharding(make_mesh(data=devices), P("data")))


def step(params, state, tx=TX):
    return plain_apply(tx)(gradients(params), state, params)


def in_a_branch(params, state):
    return jax.lax.cond(params["w"][0, 0] < 100, step, lambda *xs: xs, params, state)


def expected():
    params = weights(None)
    return step(params, INNER.init(params), INNER)


def buffers(state):
    arrays = (x for x in jax.tree.leaves(state) if x.ndim)
    return [part.data.unsafe_buffer_pointer() for x in arrays for part in x.addressable_shards]


def assert_right(got):
    assert_close(got, expected())
    assert_on_host(got[1])
    assert HOST not in kinds(got[0])


def test_jax_alone_pairs_across_memories():
    """When this fails, `_backends/aliases.py` can go."""
    params = weights(None)
    moment = TX.init(params)[0].mu["w"]
    lowered = jax.jit(lambda w, m: (w + 1, m + m), donate_argnums=1).lower(params["w"], moment)
    assert re.findall(r"tf.aliasing_output = (\d+)", lowered.as_text()) == ["0"]


@on_each_layout
@pytest.mark.parametrize("fn", [step, in_a_branch])
def test_donating_only_the_state_updates_it_in_place(devices, fn):
    params = weights(devices)
    state = TX.init(params)
    before = buffers(state)
    got = jax.jit(fn, donate_argnums=1)(params, state)
    assert buffers(got[1]) == before
    assert not params["w"].is_deleted()
    assert_right(got)


@pytest.mark.parametrize("donated", [(0,), (0, 1)])
def test_results_in_another_order(donated):
    params = weights(None)
    state = TX.init(params)
    before = buffers(params), buffers(state)
    got = jax.jit(lambda p, s: step(p, s)[::-1], donate_argnums=donated)(params, state)[::-1]
    assert (buffers(got[0]) == before[0], buffers(got[1]) == before[1]) == (True, 1 in donated)
    assert_right(got)


def test_out_shardings_for_only_some_results():
    params = weights(4)
    state = TX.init(params)
    before = buffers(state)
    got = jax.jit(step, donate_argnums=1, out_shardings=(params["w"].sharding, None))(params, state)
    assert sorted(buffers(got[1])) == sorted(before)
    assert_right(got)


@on_each_layout
@pytest.mark.parametrize("fn", [step, jax.jit(step)], ids=["direct", "nested"])
def test_state_that_a_trainer_moved_warns_and_returns_to_the_host(devices, fn):
    params = weights(devices)
    state = offload_opt.to_device(TX.init(params))
    with pytest.warns(UserWarning, match="is in device memory.*offload_opt.place"):
        assert_right(jax.jit(lambda p, s: fn(p, s), donate_argnums=1)(params, state))


def test_state_that_the_step_makes_does_not_warn():
    fresh = jax.jit(lambda p: step(p, jax.tree.map(jnp.copy, INNER.init(p))), donate_argnums=0)
    assert_right(fresh(weights(None)))


def test_state_that_a_trainer_sharded_differently():
    params = weights(4)
    whole = jax.device_put(params, NamedSharding(params["w"].sharding.mesh, P()))
    assert_right(jax.jit(step, donate_argnums=1)(params, TX.init(whole)))


def check_compiled(name):
    target, tx = Target(name), compiling.clipped_adamw()
    params = compiling.abstract_params(target)
    jitted = jax.jit(lambda p, s: step(p, s, tx), donate_argnums=1)
    executable = target.compile(jitted.trace(params, offload_opt.abstract_state(tx, params)))
    compiling.assert_sound(executable)
    return executable.host_aliased


def test_a_gpu_updates_the_state_in_place_when_only_it_is_donated(compiler):
    assert compiler(check_compiled, "H100") == 2 * 4 * compiling.MATRICES
