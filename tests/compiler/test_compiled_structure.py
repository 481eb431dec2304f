"""Placement, aliasing and traffic, read from what the TPU and CUDA compilers make."""

import functools
import math
import os
import unittest.mock

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt import _compat, offload
from offload_opt._tools.planner.targets import Target
from tests.support import programs
from tests.support.compiling import (
    MATRICES,
    abstract_params,
    accumulating,
    assert_sound,
    both_targets,
    clipped_adamw,
    compile_apply,
    compile_layers,
    compile_pieces,
    compile_step,
    retiled_bytes,
    skipping,
)

pytestmark = [pytest.mark.compiler, both_targets]


def branch_link_bytes(module):
    """For each conditional in device code, what each of its branches moves."""
    conditionals = (i for i in module.code(on_host=False) if i.op == "conditional")
    return [[branch.link_bytes for branch in i.callees] for i in conditionals]


def hosts_pieces(target):
    """Without the XLA pass, a GPU streams them."""
    return target == "v5e" or _compat.SUPPORTS_XLA_PASS


@pytest.mark.parametrize(
    ("options", "devices", "explicit", "link"),
    [
        ({}, 1, False, 8),
        ({}, 4, False, 2),
        ({}, 4, True, 2),
        ({"mode": "stream"}, 1, False, 16),
        ({"wire_dtype": jnp.bfloat16}, 1, False, 4),
    ],
)
def test_link_bytes_a_parameter(compiler, target, options, devices, explicit, link):
    make = functools.partial(clipped_adamw, **options)
    module = assert_sound(compiler(compile_apply, target, make, devices, explicit=explicit))
    assert module.link_bytes() == link * MATRICES
    assert bool(module.host_calls()) == (options.get("mode") != "stream")
    assert not retiled_bytes(module)


def test_master_weights_move_four_bytes_unless_reloaded(compiler, target):
    make = functools.partial(clipped_adamw, master_dtype=jnp.float32)
    module = assert_sound(compiler(compile_apply, target, make, dtype=jnp.bfloat16))
    ((reload, keep),) = branch_link_bytes(module)
    assert (reload, keep) == (8 * MATRICES, 0)
    assert module.link_bytes() == 4 * MATRICES


@pytest.mark.parametrize(("make", "cheap"), [(skipping, 0), (accumulating, 4)])
def test_a_step_that_skips_the_update_skips_its_traffic(compiler, target, make, cheap):
    module = assert_sound(compiler(compile_apply, target, make))
    assert [cheap * MATRICES, 8 * MATRICES] in branch_link_bytes(module)
    assert module.link_bytes() == 8 * MATRICES


def compile_conditional(name, variant):
    target = Target(name)
    like = jax.ShapeDtypeStruct((1024 * 1024,), jnp.float32)
    args = target.abstract(like), target.abstract(like, kind="pinned_host")
    return compile_step(target, programs.conditional_as(variant), *args)


@pytest.mark.parametrize(("variant", "inside"), [("inside", True), ("optax", False)])
def test_a_conditional_update(compiler, target, variant, inside):
    module = assert_sound(compiler(compile_conditional, target, variant))
    assert len(module.host_calls()) == 1
    assert any(i.op == "conditional" for i in module.code(on_host=True)) == inside
    assert not any(i.op == "log" for i in module.code(on_host=True))


def compile_program(name, program, control_flow, devices):
    target = Target(name, {"data": devices})
    like = jax.ShapeDtypeStruct((64, 128), jnp.float32)
    args = target.abstract(like, P("data")), target.abstract(like, P("data"), "pinned_host")
    return compile_step(target, offload_opt.on_host(programs.ALL[program], control_flow), *args)


@pytest.mark.parametrize("program", programs.ALL)
def test_control_flow_compiles_sharded(compiler, target, program):
    assert assert_sound(compiler(compile_program, target, program, "auto", 4)).host_parameters()


@pytest.mark.parametrize("program", programs.CONTROL_FLOW)
def test_control_flow_compiles_inside_one_region(compiler, target, program):
    assert (
        len(assert_sound(compiler(compile_program, target, program, "inside", 1)).host_calls()) == 1
    )


def compile_init(name, devices):
    target = Target(name, {"data": devices})
    params = abstract_params(target, {"w": (2048, 2048), "v": (2048, 2048)})
    return target.compile(jax.jit(offload(optax.adam(1e-3)).init, keep_unused=True).trace(params))


@pytest.mark.parametrize("devices", [1, 4])
def test_init_never_holds_state_on_the_device(compiler, target, devices):
    executable = compiler(compile_init, target, devices)
    leaf = 4 * 2048 * 2048 // devices
    assert executable.host_peak >= 4 * leaf > executable.host_peak / 2
    assert executable.device_peak < 2.1 * leaf  # The parameters alone.


def compile_first_step(name, offloaded_init):
    target, inner = Target(name), optax.trace(0.9)
    tx = offload(inner)

    def step(params):
        state = (tx if offloaded_init else inner).init(params)
        return tx.update(jax.tree.map(jnp.sin, params), state)

    return target.compile(jax.jit(step).trace(abstract_params(target)))


@pytest.mark.parametrize("offloaded_init", [True, False])
def test_state_that_the_compiler_knows_to_be_zero(compiler, target, offloaded_init):
    executable = compiler(compile_first_step, target, offloaded_init)
    assert executable.host_peak >= 4 * MATRICES


@pytest.mark.parametrize("devices", [1, 4])
def test_a_huge_leaf_goes_in_pieces(compiler, target, devices):
    executable = compiler(compile_pieces, target, devices)
    leaf = 4 * 4 * 1024 * 1024 // devices
    module = assert_sound(executable)
    assert module.link_bytes() == (2 if hosts_pieces(target) else 4) * leaf
    assert not retiled_bytes(module)
    assert executable.host_peak <= 1.15 * 2 * leaf
    assert executable.device_peak <= 2 * leaf + 8 * 2**20  # Parameter, gradient, a few pieces.


@pytest.mark.parametrize("mode", ["host", "stream"])
@pytest.mark.parametrize("shape", [(48, 6400, 1600), (128, 3000, 1000), (2**20, 320)])
def test_pieces_of_a_leaf_that_a_tpu_stores_transposed(compiler, target, shape, mode):
    executable = compiler(
        compile_apply, target, functools.partial(clipped_adamw, mode=mode), 1, {"w": shape}
    )
    leaf = 4 * math.prod(shape)
    hosted = hosts_pieces(target) and mode == "host"
    assert assert_sound(executable).link_bytes() == (2 if hosted else 4) * leaf
    assert executable.host_peak == 2 * leaf
    assert executable.device_peak <= 2.15 * leaf


@pytest.mark.parametrize("explicit", [False, True])
def test_a_sharded_leaf_that_a_tpu_stores_transposed(compiler, target, explicit):
    shapes = {"w": (48, 6144, 1600)}
    executable = compiler(compile_apply, target, clipped_adamw, 4, shapes, explicit=explicit)
    shard = math.prod(shapes["w"])  # Four bytes an element, over four devices.
    assert assert_sound(executable).link_bytes() == (2 if hosts_pieces(target) else 4) * shard
    assert executable.host_peak == 2 * shard


def test_a_huge_vector_crosses_the_link_once(compiler, target):
    executable = compiler(compile_apply, target, clipped_adamw, 1, {"w": (2**28 + 2**20,)})
    leaf = 4 * (2**28 + 2**20)
    assert assert_sound(executable).link_bytes() == (2 if hosts_pieces(target) else 4) * leaf
    assert executable.host_peak == 2 * leaf


@pytest.mark.slow
@pytest.mark.parametrize("row", ["apply", "update", "masters"])
def test_leaves_follow_the_backward_pass_one_at_a_time(compiler, target, row):
    executable = compiler(compile_layers, target, row)
    calls = assert_sound(executable).host_calls()
    assert len(calls) == 9
    assert sum(any(i.is_matmul for i in call.beside()) for call in calls) >= 7
    one_leafs_state = (3 if row == "masters" else 2) * 4 * 4096 * 1024
    assert executable.host_peak - executable.host_arguments <= one_leafs_state


def test_host_calls_run_in_pairs_once_every_gradient_exists(compiler, target):
    shapes = {f"w{i}": (1024, 512) for i in range(16)}
    executable = compiler(compile_apply, target, clipped_adamw, 1, shapes)
    calls = assert_sound(executable).host_calls()
    assert len(calls) == 16
    starts_and_ends = {*calls, *(call.done for call in calls)}
    assert sum(not starts_and_ends.isdisjoint(call.beside()) for call in calls) >= 12
    assert executable.host_peak <= 1.15 * executable.host_arguments


def compile_auto(name):
    shapes = {f"w{i}": (1024, 512) for i in range(8)}
    rates = "link=20,host=30,devices=1,ram=100"
    with unittest.mock.patch.dict(os.environ, OFFLOAD_OPT_RATES=rates):
        return compile_apply(name, lambda: offload(optax.adam(1e-3), mode="auto"), 1, shapes)


def test_auto_mode_mixes_host_calls_and_streaming(compiler, target):
    module = assert_sound(compiler(compile_auto, target))
    hosted = len(module.host_calls())
    assert 0 < hosted < 8
    assert module.link_bytes() == (8 * hosted + 16 * (8 - hosted)) * 1024 * 512
