"""What the XLA pass does inside the TPU and CUDA compilers."""

import functools
import re
import unittest.mock

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.extend import xla
from jaxlib import xla_client

import offload_opt
from offload_opt import offload
from offload_opt._backends import hints
from offload_opt._hlo import hook
from offload_opt._tools.planner.targets import Target
from tests.support.compiling import (
    abstract_params,
    assert_sound,
    both_targets,
    clipped_adamw,
    compile_apply,
    compile_layers,
    compile_pieces,
    compile_step,
    skipping,
)
from tests.support.xla_pass import array_loops, needs_pass, pass_turned

pytestmark = [pytest.mark.compiler, needs_pass]


def host_modules(name, build, *args):
    """Each host call's module, as the CPU compiler goes on to emit it."""
    Target(name)
    platform, seen = "tpu" if name == "v5e" else "cuda", []
    where = {"name": "spy", "stage": xla.PipelineStage.POST_SCHEDULER, "platforms": platform}
    xla.register_hlo_module_transformation(seen.append, **where)
    try:
        with unittest.mock.patch.object(hook, "cores", lambda: 4):
            build(name, *args)
    finally:
        xla.clear_hlo_module_transformation(**where)
    texts = [xla_client.hlo.HloModule.from_serialized_hlo_module_proto(x).to_string() for x in seen]
    return [text for text in texts if text.startswith("HloModule called_computation")]


@both_targets
@pytest.mark.parametrize("devices", [1, 4])
def test_host_code_is_one_loop_on_every_core(compiler, target, devices):
    (text,) = compiler(
        host_modules, target, compile_apply, clipped_adamw, devices, {"w": (2048, 1024)}
    )
    shape = re.search(r"f32\[(\d+,[\d,]+)\]", text)[1].split(",")
    (loop,) = array_loops(text, shape)
    assert 'partitions":["4"]' in loop.replace(" ", "")
    assert text.count("must-alias") == 2


@pytest.mark.parametrize("devices", [1, 4])
def test_a_gpu_writes_each_piece_in_one_loop_on_every_core(compiler, devices):
    (text,) = compiler(host_modules, "H100", compile_pieces, devices)
    work = re.findall(r"= (\(?)f32\[\d+,.* (fusion|copy)\((.*)", text[text.index("\nENTRY") :])
    assert [(is_merged, kind) for is_merged, kind, _ in work] == [("(", "fusion"), ("", "fusion")]
    assert all('partitions":["1","1","1","4"]' in rest.replace(" ", "") for *_, rest in work)
    assert text.count("dynamic-update-slice(") == text.count("must-alias") == 2


def test_a_tpu_computes_each_piece_on_every_core(compiler):
    (text,) = compiler(host_modules, "v5e", compile_pieces, 1)
    loops = re.findall(r"= f32\[\d+,.* (fusion|copy)\((.*)", text[text.index("\nENTRY") :])
    assert [kind for kind, _ in loops] == ["fusion"] * 3
    assert all('partitions":["4"]' in rest.replace(" ", "") for _, rest in loops)


def compile_with_setting(name, setting, fn, *args):
    with pass_turned(setting):
        return fn(name, *args)


@pytest.mark.parametrize("row", ["apply", "update"])
def test_a_gpu_holds_one_array_less(compiler, row):
    on, off = (
        compiler(compile_with_setting, "H100", setting, compile_layers, row)
        for setting in ("on", "off")
    )
    leaf = 4 * 4096 * 1024
    assert off.device_peak - on.device_peak >= 0.9 * leaf
    assert assert_sound(on).link_bytes() == assert_sound(off).link_bytes()
    assert on.host_peak == on.host_arguments < off.host_peak


def compile_variant(name, variant, devices):
    """With plain `jax.jit` and no `out_shardings`, which leaves it to XLA to pair the donations."""
    target, tx = Target(name, {"data": devices}), offload(optax.scale_by_adam())
    params = abstract_params(target, {"w": (1024, 1024)})

    def step(params, state):
        grads = jax.tree.map(jnp.sin, params)
        updates, state = tx.update(grads, state)
        after = {
            "plain": lambda p, g, u: p + u,
            "transposed": lambda p, g, u: p + u.T,
            "gradient read later": lambda p, g, u: g @ u,
        }[variant]
        return jax.tree.map(after, params, grads, updates), state

    traced = jax.jit(step, donate_argnums=(0, 1))
    return target.compile(traced.trace(params, offload_opt.abstract_state(tx, params)))


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("variant", ["plain", "transposed", "gradient read later"])
def test_a_gpu_program_keeps_its_signature_and_donation(compiler, variant, devices):
    on, off = (
        compiler(compile_with_setting, "H100", setting, compile_variant, variant, devices)
        for setting in ("on", "off")
    )
    assert re.search(r"call-start\(.*output_to_operand_aliasing", on.text)
    assert on.text.split(", frontend_attributes")[0] == off.text.split(", frontend_attributes")[0]
    assert on.device_peak <= off.device_peak + 1024
    assert_sound(on)


def test_a_gradient_that_is_read_later_is_not_overwritten(compiler):
    plain, later = (
        compiler(compile_variant, "H100", variant, 1)
        for variant in ("plain", "gradient read later")
    )
    leaf = 4 * 1024 * 1024
    assert plain.device_peak < 2.1 * leaf  # The parameter, and one buffer for the other two.
    assert later.device_peak >= 3 * leaf


@pytest.mark.parametrize("make", [clipped_adamw, skipping])
@pytest.mark.parametrize("devices", [1, 4])
def test_a_gpu_updates_state_in_place(compiler, make, devices):
    executable = compiler(compile_apply, "H100", make, devices)
    assert executable.host_peak == executable.host_arguments
    assert not re.search(r"S\(5\)\} copy\(", executable.text)


def test_a_gpu_updates_master_weights_in_place(compiler):
    make = functools.partial(clipped_adamw, master_dtype=jnp.float32)
    shapes = {"reloaded in pieces": (8192, 4096), "whole": (1024, 512)}
    executable = compiler(compile_apply, "H100", make, 1, shapes, jnp.bfloat16)
    assert executable.host_peak == executable.host_arguments


def compile_unusual(name, case):
    target, tx = Target(name), offload(optax.adam(1e-3))
    params = abstract_params(target, {"w": (1024, 512)})
    state = offload_opt.abstract_state(tx, params)

    def once(p, s):
        return tx.apply(jax.tree.map(jnp.sin, p), s, p)

    def as_device(x):  # As JAX types some arrays that are in host memory.
        return hints.retag(x, jax.memory.Space.Device)

    def total(s):
        return offload_opt.to_device(s)[0].mu["w"].sum()

    steps = {
        "not donated": once,
        "state on the device": once,
        "state with a device's type": lambda p, s: once(p, jax.tree.map(as_device, s)),
        "gradient with a device's type": lambda p, s: tx.apply(
            jax.tree.map(as_device, s[0].mu), s, p
        ),
        "old state returned": lambda p, s: (*once(p, s), s),
        "old state read": lambda p, s: (*once(p, s), total(s)),
        "new state read": lambda p, s: (*(new := once(p, s)), total(new[1])),
        "new state returned twice": lambda p, s: (*(new := once(p, s)), new[1]),
        "one array in two slots": lambda p, s: once(p, optax.tree.set(s, nu=s[0].mu)),
        "two steps": lambda p, s: once(*once(p, s)),
        "a loop of steps": lambda p, s: jax.lax.fori_loop(0, 3, lambda _, c: once(*c), (p, s)),
        "one state in two steps": lambda p, s: (*once(p, s), once(jax.tree.map(jnp.cos, p), s)),
    }
    if case == "state on the device":
        state = jax.tree.map(target.abstract, state)
    donate = () if case in ("not donated", "state on the device") else (0, 1)
    return compile_step(target, steps[case], params, state, donate=donate)


@pytest.mark.parametrize(
    "case",
    [
        "not donated",
        "state on the device",
        "state with a device's type",
        "gradient with a device's type",
        "old state returned",
        "old state read",
        "new state read",
        "new state returned twice",
        "one array in two slots",
        "two steps",
        "a loop of steps",
        "one state in two steps",
    ],
)
def test_a_gpu_program_that_needs_its_state_elsewhere(compiler, case):
    on, off = (
        compiler(compile_with_setting, "H100", setting, compile_unusual, case)
        for setting in ("on", "off")
    )
    assert on.module().link_bytes() == off.module().link_bytes()
    assert on.host_peak <= off.host_peak
    assert on.device_peak <= off.device_peak + 1024
    assert on.host_aliased == off.host_aliased


def compile_transposed(name, dtype, shape):
    with jax.enable_x64(dtype == "float64"):
        target, tx = Target(name), offload(optax.adam(1e-3), min_size=0)
        params = abstract_params(target, {"w": shape}, dtype)
        inputs = abstract_params(target, {"w": shape[::-1]}, dtype)

        def step(params, state, inputs):
            return tx.apply(jax.tree.map(lambda x: jnp.sin(x).T, inputs), state, params)

        return compile_step(target, step, params, offload_opt.abstract_state(tx, params), inputs)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(512, 1024), (1, 1024), (8, 1, 64, 128)])
def test_a_transposed_gradient_shares_its_buffer(compiler, dtype, shape):
    """XLA refuses a shared buffer whose two arrays have different layouts."""
    executable = compiler(compile_transposed, "H100", dtype, shape)
    assert_sound(executable)
    assert executable.host_peak == executable.host_arguments
