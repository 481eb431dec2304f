"""Sharded steps, read from what the TPU and CUDA compilers make."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt import offload
from offload_opt._tools.planner.targets import Target
from tests.support.compiling import (
    MATRICES,
    abstract_params,
    assert_sound,
    both_targets,
    clipped_adamw,
    compile_step,
    retiled_bytes,
    skipping,
)

pytestmark = [pytest.mark.compiler, both_targets]


def compile_zero(name, explicit):
    target = Target(name, {"data": 4}, explicit=explicit)
    tx = clipped_adamw(state_sharding=lambda path, leaf: NamedSharding(target.mesh, P("data")))
    params = {k: target.abstract(x) for k, x in abstract_params(target).items()}
    state = offload_opt.abstract_state(tx, params)
    return compile_step(target, lambda p, s, g: tx.apply(g, s, p), params, state, params)


@pytest.mark.parametrize("explicit", [False, True])
def test_state_sharding_divides_state_and_traffic(compiler, target, explicit):
    executable = compiler(compile_zero, target, explicit)
    assert executable.host_arguments == 8 * MATRICES // 4
    assert assert_sound(executable).link_bytes() == 8 * MATRICES // 4


def compile_other_gradient_sharding(name):
    target, tx = Target(name, {"data": 4}), offload(optax.adam(1e-3))
    params = abstract_params(target, {"w": (512, 512)})
    grads = {"w": target.abstract(params["w"], P(None, "data"))}
    state = offload_opt.abstract_state(tx, params)
    step = jax.jit(lambda p, s, g: tx.apply(g, s, p), donate_argnums=(0, 1))
    return target.compile(step.trace(params, state, grads))


def test_gradients_are_resharded_on_the_device(compiler, target):
    assert (
        assert_sound(compiler(compile_other_gradient_sharding, target)).link_bytes()
        == 2 * 512 * 512
    )


def compile_square_leaves(name, make):
    target, tx = Target(name, {"data": 2, "model": 2}), make()
    like = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    specs = {"query": P("data", "model"), "out": P("model", "data")}
    params = {key: target.abstract(like, spec) for key, spec in specs.items()}
    state = offload_opt.abstract_state(tx, params)

    def step(p, s):
        return tx.apply(jax.grad(lambda p: jnp.sin(p["query"] @ p["out"]).sum())(p), s, p)

    return compile_step(target, step, params, state)


@pytest.mark.parametrize("make", [clipped_adamw, skipping])
def test_leaves_of_one_shape_keep_their_own_shardings(compiler, target, make):
    module = assert_sound(compiler(compile_square_leaves, target, make))
    assert module.link_bytes() == 8 * 2 * 256 * 256 // 4
    assert not retiled_bytes(module)


def compile_backward_pass(name, axes):
    target, tx = Target(name, {"data": 4}, explicit=axes != "auto"), offload(optax.adam(1e-3))
    params = abstract_params(target, dict.fromkeys("abc", (2048, 2048)))
    state = offload_opt.abstract_state(tx, params)

    def loss(p):
        return functools.reduce(lambda x, w: jnp.sin(x * w), p.values()).sum()

    def step(p, s):
        return tx.apply(jax.grad(loss)(p), s, p)

    if axes == "manual":
        specs = jax.tree.map(lambda x: x.sharding.spec, (params, state))
        whole = offload_opt.jit(
            jax.shard_map(step, in_specs=specs, out_specs=specs), donate_argnums=1
        )
    else:
        whole = offload_opt.jit(step, donate_argnums=1)
    with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
        traced = whole.trace(params, state)
    return target.compile(traced)


@pytest.mark.parametrize("axes", ["auto", "explicit", "manual"])
def test_calls_that_wait_for_the_backward_pass(compiler, target, axes):
    module = assert_sound(compiler(compile_backward_pass, target, axes))
    assert module.link_bytes() == 8 * 3 * 2048 * 2048 // 4
    assert len(module.host_calls()) == 3


def compile_partly_manual(name):
    target, tx = Target(name, {"data": 2, "model": 2}), offload(optax.trace(0.5), min_size=0)
    params = target.abstract(jax.ShapeDtypeStruct((256, 512), jnp.float32), P("data", "model"))
    step = jax.shard_map(
        lambda p, s: tx.apply(jnp.sin(p), s, p),
        mesh=target.mesh,
        in_specs=P("data"),
        out_specs=P("data"),
        axis_names={"data"},
    )
    return compile_step(target, step, params, offload_opt.abstract_state(tx, params))


def test_shard_map_over_some_axes(compiler, target):
    assert assert_sound(compiler(compile_partly_manual, target)).link_bytes() == 8 * 256 * 512 // 4


def compile_enclosed(name, wrapper):
    target, tx = Target(name, {"data": 4}), offload(optax.adam(1e-3), min_size=1024)
    params = abstract_params(target)
    state = offload_opt.abstract_state(tx, params)

    def step(p, s):
        return tx.apply(jax.tree.map(jnp.sin, p), s, p)

    specs = jax.tree.map(lambda x: x.sharding.spec, (params, state))
    steps = {
        "scan": lambda p, s: lax.scan(lambda c, _: (step(*c), None), (p, s), length=3)[0],
        "cond": lambda p, s: lax.cond(p["b"][0] > 0, step, lambda *same: same, p, s),
        "shard_map": jax.shard_map(step, mesh=target.mesh, in_specs=specs, out_specs=specs),
    }
    return compile_step(target, steps[wrapper], params, state)


@pytest.mark.parametrize(("wrapper", "steps"), [("scan", 3), ("cond", 1), ("shard_map", 1)])
def test_inside_a_users_control_flow(request, compiler, target, wrapper, steps):
    if (jax.__version__, target, wrapper) == ("0.11.2", "v5e", "cond"):
        reason = "This compiler drops the state's alias across a caller's own cond."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    module = assert_sound(compiler(compile_enclosed, target, wrapper))
    assert module.link_bytes() == steps * 8 * MATRICES // 4


def compile_replicated_state(name, in_cond):
    target = Target(name, {"data": 4})

    def fn(x, s):
        s = lax.cond(x[0, 0] > 0, lambda: jnp.sort(x), lambda: s) if in_cond else jnp.sort(s + x)
        return jnp.sort(x * s), s

    like = jax.ShapeDtypeStruct((512, 256), jnp.float32)
    args = target.abstract(like, P("data")), target.abstract(like, P(), "pinned_host")
    return compile_step(target, offload_opt.on_host(fn), *args)


@pytest.mark.parametrize("in_cond", [False, True])
def test_streamed_state_is_resharded_on_the_device(compiler, target, in_cond):
    assert assert_sound(compiler(compile_replicated_state, target, in_cond)).host_parameters()


def compile_batched(name):
    target, tx = Target(name, {"data": 4}), offload(optax.adam(1e-3))
    params = abstract_params(target, {"w": (3, 256, 512)})
    state = offload_opt.abstract_state(tx, params)
    axes = (0, jax.tree.map(lambda x: 0 if x.ndim else None, state))
    step = jax.vmap(lambda p, s: tx.apply(jax.tree.map(jnp.sin, p), s, p), axes, axes)
    return compile_step(target, step, params, state)


def test_inside_vmap(compiler, target):
    assert assert_sound(compiler(compile_batched, target)).link_bytes() == 8 * 3 * 256 * 512 // 4


def compile_callbacks(name):
    def report(updates, params):
        jax.debug.print("largest {}", updates["w"].max())
        return jax.tree.map(lambda u: io_callback(abs, u, u), updates)

    target = Target(name, {"data": 4})
    tx = offload(optax.chain(optax.adam(1e-3), optax.stateless(report)), min_size=0)
    params = abstract_params(target, {"w": (256, 512)})
    state = offload_opt.abstract_state(tx, params)
    specs = jax.tree.map(lambda x: x.sharding.spec, (params, state))
    step = jax.shard_map(
        lambda p, s: tx.apply(p, s, p), mesh=target.mesh, in_specs=specs, out_specs=specs
    )
    return compile_step(target, step, params, state)


def test_callbacks_stay_out_of_host_code(compiler, target):
    if target == "H100":
        pytest.skip("JAX lowers callbacks only for real GPUs.")
    assert len(assert_sound(compiler(compile_callbacks, target)).host_calls()) == 1
