"""Builds abstract steps for the real compilers. These functions run in the compiler's process."""

import dataclasses
import unittest.mock

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt import offload
from offload_opt._compiler.ir.update import Limits
from offload_opt._state.options import Options
from offload_opt._tools.planner.targets import Target
from tests.support import plain_apply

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


def compile_step(target, step, *args, donate=(0, 1)):
    return target.compile(offload_opt.jit(step, donate_argnums=donate).trace(*args))


def compile_apply(name, make, devices=1, shapes=None, dtype=jnp.float32, explicit=False):
    """`make().apply` on given gradients."""
    target, tx = Target(name, {"data": devices}, explicit=explicit), make()
    params = abstract_params(target, shapes, dtype)
    state = offload_opt.abstract_state(tx, params)
    return compile_step(target, lambda p, s, g: tx.apply(g, s, p), params, state, params)


def assert_sound(executable):
    """State is on the host and updated in place, and host code is local and plain."""
    module = executable.module()
    assert all(in_place for *_, in_place in module.host_parameters())
    assert executable.host_aliased == executable.host_arguments
    assert not module.host_collectives()
    host_code = module.code(on_host=True)
    assert {i.target for i in host_code if i.op == "custom-call"} <= {"HostExecute"}
    assert not module.host_transposes()
    return module


def retiled_bytes(module):
    """Of the host calls' host arrays whose tiles are not in linear order, and need rearranging."""

    def is_linear(array):
        """Untiled, or in tiles as wide as the array."""
        width = array.tiles[0][1:] if array.tiles else ()
        return not width or (array.dims[-1:] == width and len(array.tiles) == 1)

    ports = (x for call in module.host_calls() for x in call.ports)
    return sum(x.nbytes for x in ports if x.on_host and not is_linear(x))


def with_limits(**limits):
    """Lets small leaves count as huge ones."""
    strategy = Options.strategy
    return unittest.mock.patch.object(
        Options, "strategy", lambda x: dataclasses.replace(strategy(x), limits=Limits(**limits))
    )


def compile_pieces(name, devices):
    with with_limits(largest_whole_leaf=2**20, smallest_piece=2**20):
        return compile_apply(name, clipped_adamw, devices, {"w": (4, 1024, 1024)})


def compile_layers(name, row, jit=jax.jit):
    """Four separate layers of a residual MLP, with a tied embedding."""
    target, dtype = Target(name), jnp.bfloat16 if row == "masters" else jnp.float32
    tx = offload(optax.adamw(1e-3), master_dtype=jnp.float32 if row == "masters" else None)
    layer = abstract_params(
        target, {"up": (1024, 4096), "down": (4096, 1024), "gain": (1024,)}, dtype
    )
    params = {"layers": [layer] * 4} | abstract_params(target, {"table": (1024, 1024)}, dtype)
    apply = {
        "update": plain_apply(tx),
        "inner apply": jax.jit(tx.apply),
        "inner update": plain_apply(optax.GradientTransformation(tx.init, jax.jit(tx.update))),
    }.get(row, tx.apply)

    def loss(params, tokens):
        x = params["table"][tokens]
        for w in params["layers"]:
            x += jax.nn.relu((x * w["gain"]) @ w["up"]) @ w["down"]
        return optax.softmax_cross_entropy_with_integer_labels(x @ params["table"].T, tokens).mean()

    def step(params, state, tokens):
        return apply(jax.grad(loss)(params, tokens), state, params)

    args = params, offload_opt.abstract_state(tx, params)
    step = jit(step, donate_argnums=(0, 1), out_shardings=jax.tree.map(lambda x: x.sharding, args))
    return target.compile(
        step.trace(*args, target.abstract(jax.ShapeDtypeStruct((4, 128), "int32")))
    )
