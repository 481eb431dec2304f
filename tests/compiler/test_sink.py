"""Updates inside the backward scan: their numbers, executed on the CPU, and what `explain` says."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding

import offload_opt
from offload_opt import offload
from offload_opt._compiler.ir import program as ops
from tests.support import (
    HOST,
    assert_close,
    assert_equal,
    assert_on_host,
    examples,
    kinds,
    make_mesh,
    plain_apply,
)
from tests.support.compiling import with_limits
from tests.support.scanned import OPTIMIZERS, Model, all_ops, models, stacks_written_in_loops

pytestmark = pytest.mark.accelerator
ADAM = OPTIMIZERS["adamw"]


def explained(model, tx, params=None):
    params = model.params() if params is None else params
    return str(offload_opt.explain(model.step(tx), params, tx.init(params), np.arange(8)))


def assert_same_training(model, inner, params=None, **options):
    tx = offload(inner, min_size=0, **options)
    got = model.train(tx, params)
    assert_close(
        got,
        model.train(inner, jit=jax.jit),
        rtol=2e-2 if model.cast else 2e-3,
        atol=2e-3 if model.cast else 2e-5,
    )
    assert_on_host(got[1])
    return explained(model, tx, params)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"remat": False},
        {"axis": 1},
        {"stacks": 2},
        {"tied": True},
        {"cast": True},
        {"through_update": True},
        {"logs": "norm"},
        {"logs": "each layer"},
        {"layers": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("mode", ["host", "stream"])
@pytest.mark.sampled(3)
def test_no_gradient_exists_whole(changes, mode):
    model = Model(**changes)
    assert "exist whole" not in assert_same_training(model, ADAM, mode=mode)
    found = model.program(offload(ADAM, min_size=0, mode=mode))
    assert stacks_written_in_loops(found) == 2 * 3 * model.stacks  # Two moments of three leaves.


@pytest.mark.parametrize("gradients", ["device", "host"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(5)
def test_each_kind_of_optimizer(name, gradients):
    with with_limits(smallest_group=64, largest_whole_leaf=1024, smallest_piece=512):
        assert_same_training(Model(logs="norm"), OPTIMIZERS[name], gradients=gradients)
        found = Model().program(offload(OPTIMIZERS[name], min_size=0, gradients=gradients))
    if name in ("adamw", "momentum", "frozen", "masked") or (name, gradients) == (
        "clipped",
        "host",
    ):
        assert stacks_written_in_loops(found)


@pytest.mark.slow
@examples(12)
@given(
    models,
    st.sampled_from(sorted(OPTIMIZERS)),
    st.sampled_from(["host", "stream", "auto"]),
    st.sampled_from(["device", "host"]),
    st.sampled_from([None, {"data": 4}, {"data": 2, "model": 2}]),
    st.booleans(),
)
def test_generated_steps(model, name, mode, gradients, axes, host_weights):
    params = model.params()
    if axes and jax.device_count() >= 4:
        mesh = make_mesh(**axes)
        params = jax.tree.map(
            lambda x: jax.device_put(x, NamedSharding(mesh, model.spec(x, tuple(axes)))), params
        )
    if host_weights and not model.through_update:  # `optax.apply_updates` cannot add to those.
        params = offload_opt.to_host(params, min_size=0)
    with with_limits(smallest_group=64, largest_whole_leaf=1024, smallest_piece=512):
        assert_same_training(model, OPTIMIZERS[name], params, mode=mode, gradients=gradients)


@pytest.mark.parametrize("mode", ["host", "stream"])
def test_the_loop_over_pieces_of_huge_leaves_runs(mode):
    model, inner = Model(layers=4, width=16), OPTIMIZERS["clipped"]
    with with_limits(smallest_group=64, largest_whole_leaf=1024, smallest_piece=2048):
        assert_same_training(model, inner, mode=mode)
        found = model.program(offload(inner, min_size=0, mode=mode))
    (loop,) = (op.loop for op in all_ops(found) if isinstance(op, ops.Repeat))
    moments = [x.shape for x, flag in zip(loop.buffers, loop.ports.outputs, strict=True) if flag]
    assert (loop.count, moments.count((4, 16, 32)), moments.count((4, 32, 16))) == (4, 2, 2)


def placed(model, devices, weights):
    mesh = make_mesh(data=min(devices, jax.device_count()))
    params = jax.tree.map(
        lambda x: jax.device_put(x, NamedSharding(mesh, model.spec(x))), model.params()
    )
    return offload_opt.to_host(params, min_size=0) if weights == "host" else params


@pytest.mark.sampled(3)
@pytest.mark.parametrize("weights", ["device", "host"])
@pytest.mark.parametrize("also_reads", ["whole", "carry", "across"])
def test_a_stack_that_is_also_read_in_another_way_keeps_its_old_values(also_reads, weights):
    model = Model(layers=8, also_reads=also_reads)
    text = assert_same_training(model, OPTIMIZERS["momentum"], placed(model, 1, weights))
    assert "inside the backward pass" in text


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("changes", "name", "options", "devices", "weights"),
    [
        ({"offloads": True}, "adamw", {}, 1, "host"),
        ({"offloads": True}, "clipped", {"gradients": "host"}, 4, "host"),
        ({"offloads": True, "stacks": 2}, "adamw", {"mode": "stream"}, 4, "device"),
        ({"updates": 2}, "adamw", {}, 4, "device"),
        ({"updates": 3}, "adamw", {"mode": "stream"}, 4, "host"),
        ({"updates": 2, "through_update": True}, "clipped", {"gradients": "host"}, 4, "device"),
        ({"updates": 2, "stacks": 2}, "if finite", {}, 4, "host"),
    ],
    ids=str,
)
def test_offloaded_activations_and_several_updates(changes, name, options, devices, weights):
    model = Model(**changes)
    assert_same_training(model, OPTIMIZERS[name], placed(model, devices, weights), **options)


@pytest.mark.parametrize("name", ["adamw", "clipped"])
@pytest.mark.parametrize("gradients", ["device", "host"])
@pytest.mark.parametrize("through_update", [False, True])
@pytest.mark.sampled(3)
def test_master_weights_and_their_fingerprint(name, gradients, through_update):
    model = Model(dtype="bfloat16", through_update=through_update)
    tx = offload(OPTIMIZERS[name], min_size=0, master_dtype=jnp.float32, gradients=gradients)
    params, state, _ = model.train(tx, steps=1)
    want = model.train(tx, jit=jax.jit, steps=1)[1]
    assert_close((state.inner, state.master.weights), (want.inner, want.master.weights), 2e-2, 2e-3)
    assert_equal(params, optax.tree.cast(offload_opt.to_device(state.master.weights), jnp.bfloat16))
    assert state.master.fingerprint == tx.init(params).master.fingerprint


def test_a_gradient_that_is_not_finite_skips_the_step():
    model, tx = Model(), offload(OPTIMIZERS["if finite"], min_size=0, gradients="host")
    params, state, _ = model.train(tx)
    params["stacks"][0]["up"] = params["stacks"][0]["up"].at[1, 0, 0].set(jnp.nan)
    new_params, new_state, _ = offload_opt.jit(model.step(tx))(params, state, np.arange(8))
    assert_equal((new_params, new_state.inner_state), (params, state.inner_state))


def test_state_on_the_device_comes_back_on_the_host():
    model, params = Model(), Model().params()
    step = offload_opt.jit(model.step(offload(ADAM, min_size=0)))
    got = step(params, ADAM.init(params), np.arange(8))
    assert HOST in kinds(got[1])
    assert_close(got, model.step(ADAM)(params, ADAM.init(params), np.arange(8)), 1e-3, 1e-5)


def sorts(updates, params):
    return jax.tree.map(lambda x: jnp.sort(x, axis=0), updates)


@pytest.mark.parametrize(
    ("model", "inner", "reason", "function"),
    [
        (Model(), OPTIMIZERS["clipped"], "waits for a reduce_sum over all layers", Model.step),
        (
            Model(),
            optax.chain(optax.stateless(sorts), ADAM),
            "sort does not treat each layer",
            sorts,
        ),
        (Model(micro_batches=2), ADAM, "a sum over the turns", Model.gradients),
        (Model(logs="gradients"), ADAM, "the step returns it", Model.through),
    ],
)
def test_explain_names_the_line_that_keeps_a_gradient_whole(model, inner, reason, function):
    (line, *_) = (x for x in assert_same_training(model, inner).splitlines() if reason in x)
    source, first = inspect.getsourcelines(function)
    places = (f"{inspect.getfile(function)}:{first + at} " for at in range(len(source)))
    assert any(place in line for place in places)


def test_a_sharded_layer_axis_is_left_whole():
    model, mesh = dataclasses.replace(Model(), layers=4), make_mesh(data=min(4, jax.device_count()))
    params = jax.device_put(model.params(), NamedSharding(mesh, jax.P("data")))
    assert ("layer axis is sharded" in assert_same_training(model, ADAM, params)) == (mesh.size > 1)


def test_equinox():
    eqx = pytest.importorskip("equinox")
    keys, x = jax.random.split(jax.random.key(0), 3), jnp.linspace(-1, 1, 8)
    blocks = eqx.filter_vmap(lambda key: eqx.nn.MLP(8, 8, 16, 1, key=key))(keys)
    params, static = eqx.partition(blocks, eqx.is_array)

    def loss(params):
        layer = eqx.filter_checkpoint(lambda x, w: (x + eqx.combine(w, static)(x), None))
        return jnp.square(jax.lax.scan(layer, x, params)[0]).mean()

    def step_of(apply):
        return lambda p, s: apply(eqx.filter_grad(loss)(p), s, p)

    tx = offload(ADAM, min_size=0)
    step, plain = offload_opt.jit(step_of(tx.apply)), step_of(plain_apply(ADAM))
    assert_close(step(params, tx.init(params)), plain(params, ADAM.init(params)), 1e-3, 1e-5)
    assert "inside the backward pass" in str(offload_opt.explain(step, params, tx.init(params)))


def test_a_skipped_step_keeps_weights_that_were_loaded_before_it():
    tx, first = offload(ADAM, min_size=0, master_dtype=jnp.float32), jnp.ones(8, jnp.bfloat16)

    @offload_opt.jit
    def step(params, state, keep):
        new = tx.apply(0 * params, state, params)
        return jax.tree.map(lambda a, b: jnp.where(keep, a, b), new, (params, state))

    _, state = step(3 * first, tx.init(first), False)
    for params in (first, 3 * first):
        assert_close(step(params, state, True)[0], params)
