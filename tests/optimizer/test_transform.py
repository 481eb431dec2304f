"""`offload` as optax users meet it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import offload_opt
from offload_opt import offload
from offload_opt._state import capacity
from tests.support import (
    HOST,
    assert_close,
    assert_equal,
    assert_on_host,
    count_compiles,
    gradients,
    kinds,
    plain_apply,
    random_tree,
    train,
)

accelerator = pytest.mark.accelerator
MASK = {"w": True, "v": False, "b": True}


def everything(inner, **options):
    return offload(inner, min_size=0, **options)


def adam():
    return optax.adamw(0.01)


def raw_noise():
    def update(grads, key, params=None):
        key, use = jax.random.split(key)
        return jax.tree.map(lambda g: g + jax.random.normal(use, g.shape), grads), key

    return optax.GradientTransformation(lambda _: jax.random.PRNGKey(3), update)


ARRANGEMENTS = {
    "chain outside": lambda wrap: optax.chain(optax.clip_by_global_norm(1.0), wrap(adam())),
    "chain inside": lambda wrap: wrap(optax.chain(optax.clip_by_global_norm(1.0), adam())),
    "masked outside": lambda wrap: optax.masked(wrap(adam()), MASK),
    "partition with an empty group": lambda wrap: optax.partition(
        {"all": wrap(adam()), "none": wrap(adam())}, dict.fromkeys(MASK, "all")
    ),
    "apply_if_finite outside": lambda wrap: optax.apply_if_finite(wrap(adam()), 2),
    "twice": lambda wrap: wrap(wrap(adam())),
    "twice, in a chain": lambda wrap: wrap(optax.chain(optax.clip(0.5), wrap(adam()))),
    "inject outside": lambda wrap: optax.inject_hyperparams(lambda lr: wrap(optax.adam(lr)))(0.01),
    "MultiSteps": lambda wrap: wrap(optax.MultiSteps(adam(), 2)),
    "MultiSteps on a schedule": lambda wrap: wrap(optax.MultiSteps(adam(), lambda n: n + 1, False)),
    "MultiSteps' own transformation": lambda wrap: wrap(
        optax.MultiSteps(adam(), 2).gradient_transformation()
    ),
    "MultiSteps that skips": lambda wrap: wrap(
        optax.MultiSteps(adam(), 2, should_skip_update_fn=lambda g, *_: (g["b"][0] > 0.5, ()))
    ),
    "sam outside": lambda wrap: optax.contrib.sam(wrap(adam()), optax.sgd(0.1)),
    "raw key": lambda wrap: wrap(raw_noise()),
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_arrangements_match_plain_optax(name):
    got = train(ARRANGEMENTS[name](everything), random_tree(), steps=5)
    assert_close(got, train(ARRANGEMENTS[name](lambda tx: tx), random_tree(), steps=5))
    assert HOST in kinds(got[1])


def test_lookahead_outside():
    params = optax.LookaheadParams.init_synced(random_tree())

    def run(wrap):
        tx = optax.lookahead(wrap(adam()), 2, 0.5)
        return jax.jit(tx.update)(gradients(params.fast), tx.init(params), params)

    assert_close(run(everything), run(lambda tx: tx))


@accelerator
@pytest.mark.parametrize(
    "jit",
    [lambda fn: offload_opt.jit(fn, donate_argnums=1), jax.jit, lambda fn: fn],
    ids=["offload_opt.jit", "jax.jit", "eager"],
)
def test_multi_steps_outside(jit):
    tx, params = optax.MultiSteps(everything(adam()), 2), random_tree()
    step = jit(lambda p, s, i: plain_apply(tx)(gradients(p, i), s, p))
    state = tx.init(params)
    for i in range(5):
        params, state = step(params, state, i)
        assert_on_host(state.inner_opt_state)
    assert_close((params, state), train(optax.MultiSteps(adam(), 2), random_tree(), steps=5))


def test_default_threshold():
    params = {"large": jnp.ones((256, 256)), "small": jnp.ones((255, 256)), "none": None}
    _, state = train(offload(adam()), params, steps=1)
    assert_on_host(state, 65_536)
    assert kinds(state).count(HOST) == 2


@pytest.mark.parametrize(
    "select",
    [MASK, lambda params: MASK, lambda path, leaf: "'v'" not in jax.tree_util.keystr(path)],
)
def test_select(select):
    _, state = train(everything(adam(), select=select), random_tree(), steps=1)
    assert {k: x.sharding.memory_kind == HOST for k, x in state[0].nu.items()} == MASK


def test_selecting_nothing_covers_state_that_has_no_parameter():
    tx = everything(optax.flatten(adam()), select=False)
    assert HOST not in kinds(tx.init(random_tree()))


def test_eager_calls_compile_once_and_take_keywords():
    def scaled(updates, state, params=None, *, factor, flip):
        return jax.tree.map(lambda u: (-u if flip else u) * factor, updates), state

    inner = optax.chain(
        optax.scale_by_adam(), optax.GradientTransformationExtraArgs(lambda _: (), scaled)
    )
    tx, params = everything(inner), random_tree()
    got = tx.update(params, tx.init(params), params=None, factor=2.0, flip=True)
    assert_close(got, inner.update(params, inner.init(params), factor=2.0, flip=True))
    with count_compiles() as compiles:
        _, state = tx.update(params, got[1], factor=3.0, flip=True)
    assert compiles.count == 0
    assert_on_host(state)


def test_eager_calls_see_what_a_function_closes_over_now():
    inner, params, scale = optax.lbfgs(), random_tree(), [1.0]

    def value_fn(p):
        return scale[0] * sum(jnp.sum((x - 1) ** 2) for x in p.values())

    tx = everything(inner)
    for scale[0] in (1.0, 50.0):
        value, grad = jax.value_and_grad(value_fn)(params)
        extra = {"value": value, "grad": grad, "value_fn": value_fn}
        got, state = tx.update(grad, tx.init(params), params, **extra)
        assert_close(got, inner.update(grad, inner.init(params), params, **extra)[0], rtol=1e-4)
    reuse = optax.value_and_grad_from_state(value_fn)
    new = optax.apply_updates(params, got)
    assert_close(reuse(new, state=offload_opt.to_device(state))[0], value_fn(new), atol=1e-4)


def test_a_python_float_assigned_to_hyperparams_is_used():
    tx, params = everything(optax.inject_hyperparams(optax.adam)(learning_rate=0.1)), random_tree()
    state = tx.init(params)
    state.hyperparams["learning_rate"] = 0.5
    updates, _ = tx.update(params, state, params)
    np.testing.assert_allclose(np.abs(updates["w"]), 0.5, rtol=1e-3)


def test_optax_state_utilities():
    tx = everything(adam())
    _, state = train(tx, random_tree(), steps=2)
    assert optax.tree.get(state, "count") == 2
    assert optax.tree.get(optax.tree.set(state, count=7), "count") == 7
    shapes = optax.tree_map_params(tx, lambda x: x.shape, state)
    assert shapes[0].mu == {"w": (16, 8), "v": (8, 16), "b": (8,)}


def test_schedule_free_evaluation_parameters():
    inner = optax.contrib.schedule_free_adamw(0.01)
    (params, state), want = train(everything(inner), random_tree()), train(inner, random_tree())
    got = optax.contrib.schedule_free_eval_params(offload_opt.to_device(state), params)
    assert_close(got, optax.contrib.schedule_free_eval_params(want[1], want[0]))


@accelerator
@pytest.mark.parametrize("min_size", [0, 100])
@pytest.mark.parametrize("inner", [optax.contrib.prodigy(), optax.contrib.schedule_free_sgd(0.1)])
def test_state_that_starts_as_the_parameters_can_be_donated_with_them(inner, min_size):
    tx, params = offload(inner, min_size=min_size), random_tree()
    step = offload_opt.jit(lambda p, s: tx.apply(gradients(p), s, p), donate_argnums=(0, 1))
    assert_close(step(params, tx.init(params)), train(inner, random_tree(), steps=1))


def test_frozen_leaves_have_no_state_and_move_nothing():
    params = random_tree()
    tx = everything(
        optax.selective_transform(adam(), freeze_mask={"w": False, "v": True, "b": True})
    )
    assert offload_opt.explain(tx, params).link_bytes == 8 * params["w"].size
    assert_equal(train(tx, params)[0]["v"], params["v"])


@accelerator
@pytest.mark.parametrize("mode", ["host", "stream"])
@pytest.mark.parametrize(
    "inner", [adam(), optax.adamax(0.1), optax.amsgrad(0.1), optax.rprop(0.1), optax.lamb(0.1)]
)
def test_non_finite_gradients_reach_the_same_places(inner, mode):
    params = random_tree()
    grads = gradients(params)
    grads["w"] = grads["w"].at[0, :3].set(jnp.array([jnp.nan, jnp.inf, -jnp.inf]))
    tx = everything(inner, mode=mode)
    got = jax.jit(tx.update)(grads, tx.init(params), params)
    assert_close(got, jax.jit(inner.update)(grads, inner.init(params), params))


@accelerator
def test_a_skipped_step_leaves_the_moments_bit_for_bit():
    tx = everything(optax.apply_if_finite(adam(), 3))
    params, state = train(tx, random_tree())
    new_params, new_state = tx.apply(gradients(params) | {"b": jnp.full(8, jnp.nan)}, state, params)
    assert_equal((new_params, new_state.inner_state), (params, state.inner_state))
    assert new_state.notfinite_count == 1


@accelerator
def test_many_steps_without_blocking():
    tx = everything(adam())
    step = offload_opt.jit(lambda p, s: tx.apply(gradients(p), s, p), donate_argnums=(0, 1))
    ends = []
    for wait in (jax.block_until_ready, lambda x: x):
        carry = random_tree(), tx.init(random_tree())
        for _ in range(100):
            carry = wait(step(*carry))
        ends.append(carry)
    assert_equal(*ends)


def test_state_on_the_device_comes_back_on_the_host():
    params = random_tree()
    got = jax.jit(everything(adam()).update)(params, adam().init(params), params)
    assert_on_host(got[1])
    assert_close(got, adam().update(params, adam().init(params), params))


def test_init_eagerly_jitted_and_abstract():
    tx, params = everything(adam()), random_tree()
    shapes = jax.eval_shape(lambda: params)
    for state in (
        tx.init(params),
        jax.jit(tx.init)(params),
        offload_opt.jit(tx.init)(params),
        tx.init(shapes),
    ):
        assert_equal(state, adam().init(params))
        assert_on_host(state)
    describe = lambda tree: jax.tree.map(lambda x: (x.shape, x.dtype), tree)  # noqa: E731
    assert describe(jax.eval_shape(tx.init, shapes)) == describe(adam().init(params))
    with pytest.raises(TypeError, match="abstract_state"):
        everything(optax.contrib.prodigy()).init(shapes)


@pytest.mark.parametrize(
    ("inner", "transform"),
    [
        *itertools.product(
            [adam(), optax.apply_if_finite(adam(), 2), optax.MultiSteps(adam(), 2)],
            ["scan", "cond", "vmap"],
        ),
        (adam(), "grad"),
    ],
)
def test_inside_jax_transformations(inner, transform):
    params = random_tree()

    def run(tx):
        def step(p, s):
            return plain_apply(tx)(gradients(p), s, p)

        if transform == "vmap":
            stack = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), params)
            return jax.vmap(step)(*jax.jit(jax.vmap(step))(stack, jax.vmap(tx.init)(stack)))
        functions = {
            "scan": lambda p, s: lax.scan(lambda c, _: (step(*c), None), (p, s), length=3)[0],
            "cond": lambda p, s: lax.cond(p["b"][0] < 9, step, lambda *same: same, p, s),
            "grad": jax.grad(lambda p, s: (step(*step(p, s))[0]["w"] ** 2).sum()),
        }
        return jax.jit(functions[transform])(params, tx.init(params))

    assert_close(run(everything(inner)), run(inner), rtol=1e-3, atol=1e-4)


def test_parameters_that_are_not_arrays_pass_through_apply():
    tx = everything(adam())
    arrays = {"w": jnp.ones((4, 4)), "act": None, "rate": None}
    new, _ = tx.apply(arrays, tx.init(arrays), {"w": arrays["w"], "act": jax.nn.relu, "rate": 0.1})
    assert new["act"] is jax.nn.relu
    assert new["rate"] == 0.1
    assert (new["w"] < 1).all()


def test_the_optimizer_is_hashable_and_an_optax_type():
    tx = offload(adam())
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert {tx: 1}[tx] == 1


@pytest.mark.parametrize(
    ("inner", "options", "message"),
    [
        (optax.adam, {}, "Call the factory first"),
        (None, {}, "optax optimizer"),
        (adam(), {"mode": "cpu"}, "mode='cpu'"),
        (adam(), {"min_size": -1}, "min_size"),
        (adam(), {"min_size": "big"}, "min_size"),
        (adam(), {"minsize": 1}, "minsize"),
        (adam(), {"device_budget": float("nan")}, "device_budget"),
        (adam(), {"wire_dtype": jnp.int8}, "wire_dtype"),
        (adam(), {"wire_dtype": jnp.bfloat16, "mode": "stream"}, "wire_dtype"),
        (adam(), {"master_dtype": "wide"}, "master_dtype"),
        (adam(), {"state_sharding": "data"}, "state_sharding"),
        (adam(), {"select": {"other": True}}, "select"),
    ],
)
def test_wrong_options(inner, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        offload(inner, **options).init(random_tree())


@pytest.mark.parametrize(
    "shapes",
    [
        {"w": (16, 8)},
        {"w": (9, 8), "v": (8, 16), "b": (8,)},
        {"w": (1, 8), "v": (8, 16), "b": (8,)},
    ],
)
def test_state_of_other_parameters_names_the_leaf_and_donates_nothing(shapes):
    tx, params = everything(adam()), random_tree()
    state = tx.init(random_tree(shapes=shapes))
    step = offload_opt.jit(lambda p, s: tx.apply(p, s, p), donate_argnums=(0, 1))
    with pytest.raises(ValueError, match=r"does not match the gradients: state\[0\].mu\['[bw]'\]"):
        step(params, state)
    assert not any(x.is_deleted() for x in jax.tree.leaves((params, state)))


def test_a_backend_without_pinned_host(monkeypatch):
    device = jax.devices()[0]
    monkeypatch.setattr(type(device), "addressable_memories", lambda d: [d.default_memory()])
    with pytest.raises(RuntimeError, match="no pinned_host memory"):
        offload(adam()).init(random_tree())


def test_state_larger_than_ram_is_refused_before_allocating():
    with pytest.raises(MemoryError, match=r"8\.0 TiB .* device_budget"):
        offload(adam()).init({"w": jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32)})


def test_state_larger_than_the_pinned_pool_names_the_setting(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(capacity, "available_ram", lambda: 2**40)
    with pytest.raises(
        MemoryError, match=r"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=131 .*PREALLOCATE=true"
    ):
        offload(adam()).init({"w": jax.ShapeDtypeStruct((2**17, 2**17), jnp.float32)})


@pytest.mark.parametrize("call", ["init", "update", "on_host"])
def test_pmap_is_refused_with_the_alternative(call):
    tx, x = everything(optax.trace(0.9)), jnp.ones((1, 4))
    calls = {
        "init": tx.init,
        "update": lambda x: tx.update(x, optax.TraceState(x)),
        "on_host": lambda x: offload_opt.on_host(lambda x, s: (x, s))(x, x),
    }
    with pytest.raises(ValueError, match=r"pmap.*shard_map"):
        jax.pmap(calls[call], "devices")(x)


def test_a_copy_on_the_device_outlives_a_donating_step():
    tx, params = offload(adam(), min_size=100), random_tree()
    carry = train(tx, params)
    kept = offload_opt.to_device(carry)
    offload_opt.jit(lambda p, s: tx.apply(p, s, p), donate_argnums=(0, 1))(*carry)
    assert_close(kept, train(adam(), params))
