"""Every optimizer in optax, in both modes, against plain optax."""

import jax
import optax
import pytest

import offload_opt
from tests.support import assert_close, assert_on_host, optimizers, random_tree

pytestmark = pytest.mark.accelerator


def test_introspection_finds_the_optimizers():
    names = optimizers.factories()
    assert {"adamw", "lbfgs", "contrib.muon", "apply_if_finite", "MultiSteps"} <= set(names)
    assert len(names) > 100


def stepper(name, tx):
    @jax.jit
    def step(params, state):
        grads, extra = optimizers.arguments(name, params)
        updates, state = tx.update(grads, state, params, **extra)
        return updates, state

    return step


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", optimizers.factories())
def test_matches_plain_optax(name):
    inner = optimizers.build(name)
    params = jax.device_put(optimizers.parameters(name, random_tree()), jax.devices()[0])
    wrapped = [offload_opt.offload(inner, mode=mode, min_size=0) for mode in ("host", "stream")]
    plain_step, steps = stepper(name, inner), [stepper(name, tx) for tx in wrapped]
    want = jax.device_put(inner.init(params), jax.devices()[0])
    states = [wrapped[0].init(params)] * 2
    assert_close(states[0], want)
    assert_on_host(states[0])
    for _ in range(4):
        want_updates, want = plain_step(params, want)
        for index, step in enumerate(steps):
            updates, states[index] = step(params, states[index])
            assert_close((updates, states[index]), (want_updates, want), rtol=1e-4)
            assert_on_host(states[index])
            assert {x.sharding.memory_kind for x in jax.tree.leaves(updates)} == {"device"}
        params = optax.apply_updates(params, want_updates)
