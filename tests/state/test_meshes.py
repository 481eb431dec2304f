"""Sharded state, on eight CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt import offload
from tests.support import (
    as_tpu,
    assert_close,
    assert_equal,
    assert_on_host,
    count_compiles,
    gradients,
    make_mesh,
    random_tree,
    train,
)

LAYOUTS = {
    "one device": ({"data": 1}, {"w": P("data"), "v": P("data"), "b": P()}),
    "data parallel": ({"data": 8}, {"w": P(), "v": P(), "b": P()}),
    "fsdp": ({"data": 8}, {"w": P("data"), "v": P(None, "data"), "b": P()}),
    "two dimensions": (
        {"data": 4, "model": 2},
        {"w": P("data", "model"), "v": P("model"), "b": P("model")},
    ),
}
INNER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
both_axis_types = pytest.mark.parametrize("explicit", [False, True])


def sharded(layout, explicit=False):
    axes, specs = LAYOUTS[layout]
    mesh = make_mesh(explicit, **axes)
    return mesh, {
        k: jax.device_put(x, NamedSharding(mesh, specs[k])) for k, x in random_tree().items()
    }


def shard_shapes(tree):
    return jax.tree.map(lambda x: x.sharding.shard_shape(x.shape), tree)


def run(tx, params, state):
    """Three donating steps, of which only the first may compile."""
    step = offload_opt.jit(lambda s, p, i: tx.apply(gradients(p, i), s, p), donate_argnums=(0, 1))
    params, state = step(state, params, 0)
    with count_compiles() as compiles:
        for i in (1, 2):
            params, state = step(state, params, i)
    assert compiles.count == 0
    return params, state


@pytest.mark.sampled(3)
@both_axis_types
@pytest.mark.parametrize("mode", ["host", "stream"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_state_follows_its_parameter(layout, mode, explicit):
    mesh, params = sharded(layout, explicit)
    want, shapes = train(INNER, random_tree()), shard_shapes(params)
    tx = offload(INNER, mode=mode, min_size=0)
    with jax.set_mesh(mesh):
        for state in (
            offload_opt.abstract_state(tx, params),
            jax.jit(tx.init)(params),
            tx.init(params),
        ):
            assert shard_shapes(state[1][0].nu) == shapes
            assert_on_host(state)
        got = run(tx, params, state)
    assert_close(got, want)
    assert shard_shapes(got[0]) == shard_shapes(got[1][1][0].nu) == shapes
    assert_on_host(got[1])


@both_axis_types
def test_without_a_current_mesh(explicit):
    _, params = sharded("fsdp", explicit)
    tx = offload(optax.adamw(0.01), min_size=0)
    state = tx.init(params)
    assert shard_shapes(state[0].mu) == shard_shapes(params)
    assert_close(run(tx, params, state), train(optax.adamw(0.01), random_tree()))


@pytest.mark.parametrize(
    "inner",
    [
        optax.adafactor(0.01, min_dim_size_to_factor=8),
        optax.sm3(0.01),
        optax.novograd(0.01),
        optax.scale_by_lbfgs(),
    ],
)
def test_state_of_other_shapes(inner):
    _, params = sharded("two dimensions")
    tx = offload(inner, min_size=0)
    assert_close(
        run(tx, params, tx.init(params)), train(inner, random_tree()), rtol=1e-3, atol=1e-4
    )


@both_axis_types
@pytest.mark.parametrize("inner", [optax.adamw(0.01), optax.apply_if_finite(optax.adam(0.01), 2)])
def test_inside_shard_map(inner, explicit):
    mesh, params = sharded("fsdp", explicit)
    tx = offload(inner, min_size=100)  # Whole leaves are above this, and shards below.
    state = tx.init(params)
    specs = jax.tree.map(lambda x: x.sharding.spec, (params, state))
    step = jax.shard_map(
        lambda p, s: tx.apply(gradients(p), s, p),
        mesh=mesh,
        in_specs=specs,
        out_specs=specs,
        check_vma=not isinstance(state, optax.ApplyIfFiniteState),
    )
    got = offload_opt.jit(step, donate_argnums=(0, 1))(params, state)
    assert_close(got, train(inner, random_tree(), steps=1))
    assert_on_host(got[1], 100)


@both_axis_types
@pytest.mark.parametrize("mode", ["host", "stream"])
def test_inside_shard_map_over_some_axes(monkeypatch, mode, explicit):
    as_tpu(monkeypatch)
    mesh, inner = make_mesh(explicit, data=2, model=2), optax.trace(0.5)
    whole = random_tree(shapes={"w": (32, 512)})
    params = jax.device_put(whole, NamedSharding(mesh, P("data", "model")))
    tx = offload(inner, mode=mode, min_size=0)
    step = jax.shard_map(
        lambda p, s: tx.apply(gradients(p), s, p),
        in_specs=P("data"),
        out_specs=P("data"),
        axis_names={"data"},
    )
    with jax.set_mesh(mesh):
        got = offload_opt.jit(step, donate_argnums=(0, 1))(params, tx.init(params))
    assert_close(got, train(inner, whole, steps=1))
    assert_on_host(got[1])


@both_axis_types
def test_state_sharding_keeps_one_copy(explicit):
    mesh, params = sharded("data parallel", explicit)
    want = train(INNER, random_tree())
    tx = offload(
        INNER, min_size=0, state_sharding=lambda path, leaf: NamedSharding(mesh, P("data"))
    )
    shards = {"w": (2, 8), "v": (1, 16), "b": (1,)}
    with jax.set_mesh(mesh):
        for state in (
            offload_opt.abstract_state(tx, params),
            jax.jit(tx.init)(params),
            tx.init(params),
        ):
            assert shard_shapes(state[1][0].mu) == shards
        updates, _ = tx.update(gradients(params), state, params)
        got = run(tx, params, state)
    assert_close(got, want)
    assert shard_shapes(got[1][1][0].mu) == shards
    assert all(x.sharding.is_fully_replicated for x in jax.tree.leaves((got[0], updates)))


def test_state_sharding_that_does_not_divide_names_the_leaf():
    mesh, _ = sharded("data parallel")
    tx = offload(
        optax.adam(0.1), min_size=0, state_sharding=lambda *_: NamedSharding(mesh, P("data"))
    )
    with pytest.raises(ValueError, match=r"state\[0\].mu\['odd'\].*\(3,\)"):
        tx.init({"odd": jnp.ones(3)})


@pytest.mark.parametrize(
    ("call", "explicit"), [(lambda f: f, False), (offload_opt.jit, False), (jax.jit, True)]
)
def test_mismatched_shardings_name_the_leaf_and_both(call, explicit):
    tx = offload(optax.adam(0.01), min_size=0)
    state = tx.init(sharded("data parallel", explicit)[1])
    _, params = sharded("fsdp", explicit)
    with pytest.raises(
        ValueError, match=r"state\[0\].mu\['v'\] has sharding .* params\['v'\] has .*data"
    ):
        call(tx.update)(params, state, params)


@pytest.mark.parametrize("call", [lambda f: f, offload_opt.jit])
def test_mismatched_meshes(call):
    tx = offload(optax.adam(0.01), min_size=0)
    _, params = sharded("fsdp")
    with pytest.raises(ValueError, match=r"state\[0\].mu\['b'\] has sharding .* params\['b'\] has"):
        call(tx.update)(params, tx.init(random_tree()), params)


def test_place_and_to_device_after_a_step_on_another_mesh():
    tx = optax.chain(optax.clip(1.0), offload(optax.adam(0.01), min_size=0))
    _, state = train(tx, sharded("fsdp")[1])
    _, params = sharded("two dimensions")
    on_device = offload_opt.to_device(state)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(on_device)} == {"device"}
    assert shard_shapes(on_device) == shard_shapes(state)
    for source in (state, on_device, jax.tree.map(np.asarray, state)):
        placed = offload_opt.place(tx, source, params)
        assert_equal(placed, state)
        assert_on_host(placed)
        assert shard_shapes(placed[1][0].mu) == shard_shapes(params)
    assert offload_opt.place(tx, placed, params)[1][0].mu["w"] is placed[1][0].mu["w"]
    with pytest.raises(ValueError, match=r"state\[1\]\[0\].mu\['b'\] is missing"):
        offload_opt.place(tx, tx.init({"w": params["w"]}), params)


def test_donation_with_only_some_out_shardings():
    _, params = sharded("fsdp")
    tx, want = offload(INNER, min_size=0), train(INNER, random_tree(), steps=1)
    state = tx.init(params)
    only_state = (None, jax.tree.map(lambda x: x.sharding, state))
    step = offload_opt.jit(
        lambda p, s: tx.apply(gradients(p), s, p), donate_argnums=(0, 1), out_shardings=only_state
    )
    assert_close(step(params, state), want)


def test_state_stays_with_parameters_on_another_device():
    params = jax.device_put(random_tree(), jax.devices()[3])
    state = offload(optax.adam(0.1), min_size=0).init(params)
    assert {d for x in jax.tree.leaves(state) for d in x.devices()} == {jax.devices()[3]}
