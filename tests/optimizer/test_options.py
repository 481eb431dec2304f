"""Mixed precision, `device_budget`, `mode="auto"` and `explain`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt import explain, offload
from offload_opt._hardware import rates
from offload_opt._tools.explain import step_traffic
from tests.support import (
    HOST,
    assert_close,
    assert_equal,
    assert_on_host,
    kinds,
    make_mesh,
    plain_apply,
    random_tree,
    train,
)

CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
LAYERS = {str(i): jax.ShapeDtypeStruct((256, 256 * (1 + i % 3)), jnp.float32) for i in range(24)}
ELEMENTS = sum(x.size for x in LAYERS.values())


def with_masters(inner, **options):
    return offload(inner, min_size=0, master_dtype=jnp.float32, **options)


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


@pytest.mark.accelerator
@pytest.mark.parametrize("through_update", [False, True])
@pytest.mark.parametrize("mode", ["host", "stream"])
@pytest.mark.parametrize("inner", [CLIPPED, optax.lion(0.01), optax.adafactor(0.01)])
def test_masters_follow_float32_training(inner, mode, through_update):
    tx, params = with_masters(inner, mode=mode), random_tree(dtype=jnp.bfloat16)
    wide = cast(params, jnp.float32)
    state, want = tx.init(params), inner.init(wide)
    step = jax.jit(plain_apply(tx) if through_update else tx.apply)
    for seed in range(1, 4):
        grads = random_tree(seed, jnp.bfloat16)
        params, state = step(grads, state, params)
        wide, want = plain_apply(inner)(cast(grads, jnp.float32), want, wide)
    assert state._fields == ("inner", "master")
    assert_close((state.master.weights, state.inner), (wide, want))
    assert_equal(params, cast(offload_opt.to_device(state.master.weights), jnp.bfloat16))
    assert_on_host(state)


def test_updates_too_small_for_bfloat16_add_up():
    def end(tx):
        params = {"w": jnp.ones((4, 4), jnp.bfloat16)}
        state, grads = tx.init(params), params
        for _ in range(100):
            params, state = tx.apply(grads, state, params)
        return float(params["w"][0, 0])

    assert end(offload(optax.sgd(1e-3))) == 1.0
    assert end(with_masters(optax.sgd(1e-3))) == pytest.approx(0.9, abs=2**-8)


@pytest.mark.parametrize(
    "change", [lambda w: w + 1, jnp.flipud, lambda w: w.at[3, 3].add(0.5), jnp.negative]
)
def test_weights_loaded_after_init_are_the_ones_trained(change):
    tx = with_masters(optax.sgd(1e-3))
    params, state = train(tx, random_tree(dtype=jnp.bfloat16))
    loaded = params | {"w": change(params["w"])}
    new, new_state = tx.apply(jax.tree.map(jnp.zeros_like, params), state, loaded)
    assert_equal(new, loaded)
    assert_equal(new_state.master.weights["v"], state.master.weights["v"])


def test_only_narrow_parameters_get_masters():
    params = {"narrow": jnp.ones(4, jnp.bfloat16), "wide": jnp.ones(4)}
    tx = with_masters(optax.adam(0.1))
    new, state = train(tx, params)
    assert state.master.weights["wide"] is None
    assert jax.tree.map(jnp.result_type, new) == jax.tree.map(jnp.result_type, params)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, state)


def test_wire_dtype_rounds_gradients_and_updates_only():
    tx, params = offload(optax.scale_by_adam(), min_size=0, wire_dtype=jnp.bfloat16), random_tree()
    got, state = tx.update(params, tx.init(params))
    rounded = cast(cast(params, jnp.bfloat16), jnp.float32)
    want, want_state = optax.scale_by_adam().update(rounded, optax.scale_by_adam().init(params))
    assert_close(state, want_state, rtol=2**-6)
    assert_close(got, want, rtol=2**-7)


def test_wire_dtype_never_rounds_weights():
    inner = optax.contrib.schedule_free_sgd(1e-4)
    got = train(offload(inner, min_size=0, wire_dtype=jnp.bfloat16), random_tree())
    assert_close(got, train(inner, random_tree()))


@pytest.mark.parametrize(
    ("options", "dtype", "per_parameter"),
    [
        ({}, jnp.float32, 8),
        ({"mode": "stream"}, jnp.float32, 16),
        ({"wire_dtype": jnp.bfloat16}, jnp.float32, 4),
        ({"master_dtype": jnp.float32}, jnp.bfloat16, 4),
    ],
)
def test_explain_counts_link_bytes(options, dtype, per_parameter):
    params = {k: jax.ShapeDtypeStruct(x.shape, dtype) for k, x in LAYERS.items()}
    told = explain(optax.chain(optax.identity(), offload(CLIPPED, **options)), params)
    assert told.link_bytes == per_parameter * ELEMENTS
    assert f"{per_parameter}.0 bytes a parameter" in str(told)
    assert "pinned_host" in str(told)


def test_explain_asks_for_missing_keywords_and_keeps_names_on_one_line():
    told = explain(offload(optax.contrib.momo(), min_size=0), {"a\nb\x1b": jnp.ones(4)})
    assert (told.host_bytes, told.link_bytes) == (16, None)
    assert "keywords" in str(told)
    assert "\x1b" not in str(told)


@pytest.mark.parametrize("share", [0, 0.2, 0.5, 0.9, 1.01])
def test_device_budget_is_filled_and_never_exceeded(share):
    budget = share * 8 * ELEMENTS
    told = explain(offload(optax.adam(0.1), device_budget=budget), LAYERS)
    assert 0.85 * budget <= told.device_bytes <= max(budget, 4)


@pytest.mark.parametrize("budget", [100, 1000])
def test_device_budget_is_for_each_device_and_holds_over_steps(budget):
    params = jax.device_put(random_tree(), NamedSharding(make_mesh(data=8), P("data")))
    tx = offload(CLIPPED, min_size=0, device_budget=budget)
    first = tx.init(params)
    kept = sum(
        x.addressable_shards[0].data.nbytes
        for x in jax.tree.leaves(first)
        if x.sharding.memory_kind != HOST
    )
    assert kept <= budget
    assert (HOST in kinds(first)) == (budget == 100)
    got = train(tx, params)
    assert kinds(got[1]) == kinds(first) == kinds(offload_opt.abstract_state(tx, params))
    assert_close(got, train(CLIPPED, random_tree()))


@pytest.mark.parametrize(
    ("setting", "streamed"),
    [
        ("link=1,host=1000,devices=1", (0, 0)),
        ("link=1000,host=1,devices=8", (0.95, 1)),
        # The link takes 4 + 4 x bytes each way, and the CPU 28 (1 - x).
        ("link=10,host=80,devices=8,ram=1000", (0.7, 0.8)),
        # Together they take 36 - 20 x of RAM, so where that is short it pays to stream.
        ("link=10,host=80,devices=8,ram=100", (0.95, 1)),
    ],
)
def test_auto_mode_balances_link_and_host(monkeypatch, setting, streamed):
    monkeypatch.setenv(rates.VARIABLE, setting)
    moved = step_traffic(offload(CLIPPED, mode="auto"), LAYERS, "cpu")
    assert streamed[0] <= moved.streamed / (8 * ELEMENTS) <= streamed[1]
    if 0 < streamed[0] < streamed[1] < 0.9:
        assumed = rates.parse(setting)
        assert assumed.link_seconds(moved.to_host) == pytest.approx(
            assumed.host_seconds(moved.host_memory), rel=0.15
        )
    got = train(offload(CLIPPED, mode="auto", min_size=0), random_tree())
    assert_close(got, train(CLIPPED, random_tree()))
    assert_on_host(got[1])


@pytest.mark.parametrize(
    "text",
    [
        *("fast", "link=1", "link=0,host=1,devices=1", "link=nan,host=1,devices=1"),
        *("link=1,host=1,devices=1,ram=0", "link=1,host=1,devices=1,disk=1"),
    ],
)
def test_unreadable_rates_say_what_to_write(text):
    with pytest.raises(ValueError, match="link=25,host=100,devices=8"):
        rates.parse(text)


def test_sizes_are_exact():
    told = explain(offload(optax.adam(0.1)), {"w": np.ones((256, 256), np.float32)})
    assert (told.host_bytes, told.device_bytes) == (2 * 4 * 256 * 256, 4)


def descend(params, *optimizers, steps=200):
    @jax.jit
    def step(params, states):
        for at, tx in enumerate(optimizers):
            params, states[at] = tx.apply(optax.tree.ones_like(params), states[at], params)
        return params, states

    states = [tx.init(params) for tx in optimizers]
    for _ in range(steps):
        params, states = step(params, states)
    return params


@pytest.mark.parametrize("rates", [(1e-3, 1e-3), (2e-3, -1e-3), (1e-4, 2e-3)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_two_optimizers_with_masters_share_parameters(rates, dtype):
    end = descend(jnp.ones(4, dtype), *(with_masters(optax.sgd(rate)) for rate in rates))
    assert float(end[0]) == pytest.approx(1 - 200 * sum(rates), abs=2**-6)


@pytest.mark.filterwarnings("ignore:With master_dtype")
@pytest.mark.parametrize("through_update", [False, True])
def test_frozen_values_that_are_not_finite_stay(through_update):
    params, tx = jnp.array([np.inf, -np.inf, np.nan, 1], jnp.bfloat16), with_masters(optax.sgd(0.0))
    apply = plain_apply(tx) if through_update else tx.apply
    assert_equal(apply(jnp.ones_like(params), tx.init(params), params)[0], params)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    ("old", "new"), [(3e-5, 0), (0, 3e-5), (3e-5, 4e-5), (np.inf, 1), (1, np.inf)]
)
def test_an_edit_at_the_edge_of_the_range_is_kept(dtype, old, new):
    tx, edited = with_masters(optax.sgd(0.0)), jnp.full(4, new, dtype)
    got, state = tx.apply(jnp.zeros_like(edited), tx.init(jnp.full(4, old, dtype)), edited)
    assert_equal((got, state.master.weights), (edited, edited.astype(jnp.float32)))


@pytest.mark.parametrize("shapes", [[(2, 4), (4,)], [(4,), ()], [(4,), (4,)], [(2, 2, 2), (2, 2)]])
def test_values_exchanged_between_leaves_are_kept(shapes):
    tx = with_masters(optax.sgd(0.0))
    first, second = (np.full(shape, value, jnp.bfloat16) for value, shape in enumerate(shapes))
    state, step = tx.init([first, second]), jax.jit(tx.apply)
    for here, there in itertools.product(np.ndindex(first.shape), np.ndindex(second.shape)):
        edited = [first.copy(), second.copy()]
        edited[0][here], edited[1][there] = 1, 0
        assert_equal(step(edited, state, edited)[0], edited)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(tx, optax.contrib.reduce_on_plateau()),
        lambda tx: optax.chain(optax.chain(optax.clip(1.0), tx), optax.scale(0.1)),
        lambda tx: optax.named_chain(("step", tx), ("scale", optax.scale(0.1))),
    ],
)
def test_changing_updates_after_masters_warns(wrap):
    with pytest.warns(UserWarning, match=r"offload\(optax.chain\(optimizer, later\)"):
        wrap(with_masters(optax.sgd(0.1))).init(random_tree(dtype=jnp.bfloat16))


def stepping_with(change, tx):
    def step(params, state):
        updates, state = tx.update(params, state, params)
        ratio = optax.tree.norm(jax.tree.map(lambda u, p: (u / p) ** 2, updates, params))
        return optax.apply_updates(params, change(updates)), state, ratio

    return step


@pytest.mark.parametrize("jit", [jax.jit, offload_opt.jit])
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(
    "change",
    [
        lambda updates: optax.tree.scale(0.4, optax.tree.cast(updates, jnp.bfloat16)),
        lambda updates: optax.clip_by_global_norm(1.0).update(updates, ())[0],
        jax.jit(lambda updates: jax.tree.map(lambda u: u.clip(-0.1, 0.1), updates)),
    ],
)
def test_changed_updates_are_refused(change, bits, jit):
    tx = offload_opt.offload(optax.sgd(0.1), master_dtype=jnp.float32, state_bits=bits)
    params = random_tree(dtype=jnp.bfloat16)
    with pytest.raises(ValueError, match=r"offload\(optax.chain\(optimizer, later\)"):
        jit(stepping_with(change, tx), donate_argnums=0)(params, tx.init(params))
    assert not any(x.is_deleted() for x in jax.tree.leaves(params))


def halved(updates):
    return optax.tree.scale(0.5, updates)


def as_vectors(change):
    def changed(updates):
        flat, unravel = ravel_pytree(updates)
        return unravel(change(flat))

    return changed


DETOURS = {
    "a branch": lambda fn: lambda u: jax.lax.cond(u["b"][0] < 9, fn, lambda same: same, u),
    "a loop": lambda fn: lambda u: jax.lax.fori_loop(0, 2, lambda _, x: fn(x), u),
    "a checkpoint": jax.checkpoint,
    "one vector": as_vectors,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("jit", [jax.jit, offload_opt.jit])
@pytest.mark.parametrize("detour", DETOURS)
def test_updates_are_followed_through(detour, jit):
    tx, params = with_masters(optax.sgd(0.1)), random_tree(dtype=jnp.bfloat16)
    state = offload_opt.abstract_state(tx, params)
    jit(stepping_with(DETOURS[detour](lambda same: same), tx)).lower(params, state)
    with pytest.raises(ValueError, match="exact change"):
        jit(stepping_with(DETOURS[detour](halved), tx)).lower(params, state)


def in_a_branch(tx):
    widen = optax.stateless(lambda grads, _: cast(grads, jnp.float32))
    return optax.chain(widen, optax.apply_if_finite(tx, 3))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("jit", [jax.jit, offload_opt.jit])
@pytest.mark.parametrize("wrap", [offload, in_a_branch])
def test_changed_updates_are_refused_outside_a_wrapper(wrap, jit):
    tx, params = wrap(with_masters(optax.sgd(0.1))), random_tree(dtype=jnp.bfloat16)
    state = tx.init(params)
    jit(stepping_with(lambda same: same, tx)).lower(params, state)
    with pytest.raises(ValueError, match="exact change"):
        jit(stepping_with(halved, tx)).lower(params, state)


def test_changed_updates_are_refused_inside_another_offload():
    tx = offload(optax.chain(with_masters(optax.sgd(0.1)), optax.scale(0.5)))
    params = random_tree(dtype=jnp.bfloat16)
    with pytest.raises(ValueError, match="exact change"):
        tx.apply(params, tx.init(params), params)


def test_changed_updates_of_host_weights_are_refused():
    tx = with_masters(optax.sgd(0.1))
    params = offload_opt.to_host(random_tree(dtype=jnp.bfloat16), min_size=0)

    def step(params, state):
        fetched = offload_opt.to_device(params)
        return optax.apply_updates(fetched, halved(tx.update(fetched, state, params)[0]))

    with pytest.raises(ValueError, match="exact change"):
        offload_opt.jit(step).lower(params, tx.init(params))


@pytest.mark.parametrize("jit", [jax.jit, offload_opt.jit, lambda fn: fn])
@pytest.mark.parametrize("bits", [None, 8])
def test_updates_that_leave_their_program_warn_at_the_callers_line(bits, jit):
    tx, params = with_masters(optax.sgd(0.25), state_bits=bits), jnp.ones(8, jnp.bfloat16)
    with pytest.warns(UserWarning, match="cannot be checked. Call tx.apply") as caught:
        updates, _ = jit(tx.update)(params, tx.init(params), params)
    assert [x.filename for x in caught] == [__file__]
    assert optax.apply_updates(params, updates).tolist() == [0.75] * 8


@pytest.mark.parametrize("jit", [jax.jit, offload_opt.jit])
def test_updates_may_be_logged_skipped_accumulated_or_also_used_otherwise(jit):
    def if_finite(updates):
        return jax.tree.map(lambda u: jnp.where(jnp.isfinite(2 * u), u, 0), updates)

    params, inner = {"w": jnp.ones(8, jnp.bfloat16)}, optax.sgd(0.25)
    tx = optax.MultiSteps(offload_opt.offload(inner, master_dtype=jnp.float32), 1)
    state = tx.init(params)
    assert jit(stepping_with(if_finite, tx))(params, state)[0]["w"].tolist() == [0.75] * 8

    def with_a_look_ahead(params, state):
        update = tx.update(params, state, params)[0]["w"]
        return [optax.apply_updates(params["w"], x) for x in (update, 2 * update)]

    assert [x[0] for x in jit(with_a_look_ahead)(params, state)] == [0.75, 0.5]


@pytest.mark.filterwarnings("error")
def test_masters_last_in_a_chain_or_on_many_leaves_do_not_warn():
    tx = optax.chain(optax.clip(1.0), with_masters(optax.chain(optax.sgd(0.1), optax.scale(0.1))))
    state = offload_opt.abstract_state(tx, [jnp.ones(4, jnp.bfloat16)] * 260)
    assert len(state[1].master.weights) == 260


@pytest.mark.filterwarnings("ignore:With master_dtype")
def test_parameters_that_became_wide_warn():
    tx, params = with_masters(optax.sgd(0.1)), random_tree(dtype=jnp.bfloat16)
    with pytest.warns(UserWarning, match="has become float32"):
        tx.update(params, tx.init(params), cast(params, jnp.float32))
