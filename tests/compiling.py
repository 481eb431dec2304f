"""Builds abstract steps for the real compilers. These functions run in the compiler's process."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt import offload
from offload_opt._planner import hlo
from offload_opt._planner.targets import Target

both_targets = pytest.mark.parametrize("target", ["v5e", "H100"])
SHAPES = {"w": (256, 512), "v": (512, 256), "b": (512,)}
MATRICES = 2 * 256 * 512


def clipped_adamw(**options):
    schedule = optax.warmup_cosine_decay_schedule(0.0, 1e-3, 5, 50)
    return offload(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule)), **options)


def skipping():
    return offload(optax.apply_if_finite(optax.adamw(1e-3), 3))


def accumulating():
    return offload(optax.MultiSteps(optax.adamw(1e-3), 8))


def abstract_params(target, shapes=None, dtype=jnp.float32):
    return {
        name: target.abstract(
            jax.ShapeDtypeStruct(shape, dtype), P(*[None] * (len(shape) - 2), "data")
        )
        for name, shape in (shapes or SHAPES).items()
    }


def compile_step(target, step, *args, donate=(0, 1), **options):
    return target.compile(offload_opt.jit(step, donate_argnums=donate).trace(*args), **options)


def compile_apply(name, make, devices=1, shapes=None, dtype=jnp.float32, explicit=False):
    """`make().apply` on given gradients."""
    target, tx = Target(name, {"data": devices}, explicit=explicit), make()
    params = abstract_params(target, shapes, dtype)
    state = offload_opt.abstract_state(tx, params)
    return compile_step(target, lambda p, s, g: tx.apply(g, s, p), params, state, params)


def assert_sound(executable):
    """State is on the host and updated in place, and host code is local and plain."""
    module = hlo.Module(executable.text)
    assert all(in_place for *_, in_place in module.host_parameters())
    assert executable.host_aliased == executable.host_arguments
    assert not module.host_collectives()
    assert not module.host_custom_calls()
    assert not module.host_transposes()
    return module
