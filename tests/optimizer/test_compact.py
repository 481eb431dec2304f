"""`state_bits=8`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt import offload
from tests import support
from tests.support import assert_close, assert_equal, optimizers, plain_apply, scanned

SHAPES = {"w": (16, 32), "v": (8, 64), "b": (8,)}


def compact(inner, **options):
    return offload(inner, **{"min_size": 0, "state_bits": 8, **options})


def tree(dtype=jnp.float32):
    return support.random_tree(dtype=dtype, shapes=SHAPES)


def distance(a, b):
    a, b = (optax.tree.cast(offload_opt.to_device(x), jnp.float32) for x in (a, b))
    return float(optax.tree.norm(optax.tree.sub(a, b)))


def test_adamw_with_masters_takes_four_and_a_quarter_bytes():
    params = {"w": jax.ShapeDtypeStruct((16, 512, 512), jnp.bfloat16)}
    tx = offload(optax.adamw(1e-3), master_dtype=jnp.float32, state_bits=8)
    assert offload_opt.explain(tx, params).host_bytes == 4.25 * 2**22


OTHER_GRADIENTS = {"lookahead", "contrib.dpsgd", "contrib.differentially_private_aggregate"}
CALL_THE_LOSS = {
    "contrib.sophia",
    "lbfgs",
    "scale_by_backtracking_linesearch",
    "scale_by_zoom_linesearch",
}
REFUSED = OTHER_GRADIENTS | CALL_THE_LOSS
SAMPLE = {"adamw", "lion", "adafactor", "contrib.schedule_free_adamw", "MultiSteps", "lookahead"}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in SAMPLE else [pytest.mark.exhaustive])
        for name in optimizers.factories()
    ],
)
def test_every_optimizer_goes_where_optax_goes_or_is_refused(name):
    def run(tx):
        params = optimizers.parameters(name, tree())
        apply, state = getattr(tx, "apply", plain_apply(tx)), tx.init(params)

        @jax.jit
        def step(params, state):
            grads, extra = optimizers.arguments(name, params)
            return apply(grads, state, params, **extra)

        for _ in range(40):
            params, state = step(params, state)
        return params

    start, want = optimizers.parameters(name, tree()), run(optimizers.build(name))
    try:
        got = run(compact(optimizers.build(name)))
    except ValueError as error:
        assert "Drop state_bits" in str(error)
        assert name in REFUSED
        return
    assert name not in REFUSED
    if np.isfinite(distance(want, start)):  # A link of a chain, with no descent, may diverge.
        assert distance(got, want) <= 0.1 * distance(want, start)


def test_explain_says_what_is_not_compact():
    inner = optax.contrib.schedule_free_adamw(0.1)
    params = tree() | {"odd": jnp.ones((16, 33))}
    text = str(offload_opt.explain(compact(inner, min_size=100), params))
    lines = dict(line.split(": ", 1) for line in text.splitlines() if "8 bits" in line)
    assert "nu['w']" in lines["In 8 bits"]
    assert "z['w']" in lines["Not in 8 bits (made from the weights)"]
    assert "nu['b']" in lines["Not in 8 bits (small)"]
    assert "nu['odd']" in lines["Not in 8 bits (a shard's rows do not divide by 8)"]


def test_nan_reaches_what_it_does_in_optax_and_a_skipped_step_changes_nothing():
    params, adam = tree(), optax.adam(0.1)
    bad = params | {"w": params["w"].at[0, :2].set(jnp.array([jnp.nan, jnp.inf]))}

    def where_nan(tx):
        new, state = getattr(tx, "apply", plain_apply(tx))(bad, tx.init(params), params)
        return jax.tree.map(np.isnan, support.train(tx, params, 1, state)[0] | {"new": new})

    assert_equal(where_nan(compact(adam)), where_nan(adam))
    tx = compact(optax.apply_if_finite(adam, 3))
    params, before = support.train(tx, params)
    after = tx.apply(bad, before, params)[1]
    assert_equal(after.inner.inner_state, before.inner.inner_state)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("adamw", scanned.Model(width=32)),
        ("clipped", scanned.Model(width=32, axis=1)),
        ("adamw", scanned.Model(width=8, layers=8, axis=1)),
    ],
)
@pytest.mark.sampled(3)
def test_inside_the_backward_pass_it_gives_what_it_gives_outside(name, model):
    tx = compact(scanned.OPTIMIZERS[name], gradients="host")
    got, want = (model.train(tx, jit=jit)[0] for jit in (offload_opt.jit, jax.jit))
    assert distance(got, want) < 1e-3 * distance(want, model.params())


@pytest.mark.parametrize("explicit", [False, True])
def test_blocks_stay_inside_a_shard(explicit):
    mesh, tx = support.make_mesh(explicit, x=4), compact(optax.adam(0.1))
    params = {"w": tree()["v"]}
    with jax.set_mesh(mesh):
        sharded = jax.device_put(params, NamedSharding(mesh, P(None, "x")))
        got, state = support.train(tx, sharded)
    scales = state.inner[0].mu["w"].scales
    assert (scales.shape, scales.sharding.shard_shape(scales.shape)) == ((8, 4), (8, 1))
    want = support.train(optax.adam(0.1), params)[0]
    assert distance(jax.device_get(got), want) < 0.05 * distance(want, params)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_run_can_switch_either_way(dtype):
    options = {"min_size": 0, "master_dtype": None if dtype == jnp.float32 else jnp.float32}
    wide, narrow = offload(optax.adam(0.01), **options), compact(optax.adam(0.01), **options)
    params, state = support.train(wide, tree(dtype))
    small = offload_opt.place(narrow, state, params)
    back = offload_opt.place(wide, small, params)
    support.assert_on_host((small, back))
    assert_close(offload_opt.place(narrow, back, params), small)
    if options["master_dtype"]:
        assert_equal(back.master.weights, state.master.weights)
    want = support.train(wide, params, state=state)[0]
    for tx, start in ((narrow, small), (wide, back)):
        got = support.train(tx, params, state=start)[0]
        assert distance(got, want) < 0.15 * distance(want, params)
    with pytest.raises(ValueError, match="differ in state_bits alone"):
        offload_opt.place(compact(optax.lion(0.1), **options), state, params)
    with pytest.raises((TypeError, ValueError), match=r"offload_opt\.place"):
        narrow.apply(params, state, params)
    with pytest.raises((TypeError, ValueError), match=r"offload_opt\.place"):
        wide.apply(params, small, params)


@pytest.mark.parametrize(
    "options",
    [
        {"state_bits": 4},
        {"wire_dtype": jnp.bfloat16},
        {"master_dtype": jnp.float16},
        {"state_sharding": lambda *_: None},
    ],
)
def test_unsupported_combinations_say_so(options):
    with pytest.raises(ValueError, match="state_bits"):
        compact(optax.adam(0.1), **options)


def test_optax_finds_and_sets_a_hyperparameter():
    tx, params = compact(optax.inject_hyperparams(optax.adam)(learning_rate=0.1)), tree()
    state = optax.tree.set(tx.init(params), learning_rate=jnp.float32(0))
    assert optax.tree.get(state, "learning_rate") == 0
    assert_equal(tx.apply(params, state, params)[0], params)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.apply_if_finite(tx, 3)])
def test_moments_under_the_root_of_a_difference_stay_exact(wrap):
    inner = wrap(optax.rmsprop(1e-3, centered=True, momentum=0.5))
    tx, params = compact(inner), tree()
    text = str(offload_opt.explain(tx, params))
    lines = dict(line.split(": ", 1) for line in text.splitlines() if "8 bits" in line)
    exact = lines["Not in 8 bits (a root is taken of their difference)"]
    assert "mu['w']" in exact and "nu['w']" in exact
    assert "trace['w']" in lines["In 8 bits"]
    step = jax.jit(lambda p, s: tx.apply(jax.tree.map(lambda x: x - 9, p), s, p))
    state = tx.init(params)
    for _ in range(60):
        params, state = step(params, state)
    assert all(np.isfinite(x).all() for x in params.values())


@pytest.mark.parametrize("make", [optax.adabelief, optax.yogi, optax.adan, optax.amsgrad])
def test_other_differences_do_not_keep_moments_exact(make):
    tx = compact(optax.chain(optax.trace(0.9), make(0.1)))
    assert "difference" not in str(offload_opt.explain(tx, tree()))


@pytest.mark.parametrize(("saved", "restored", "explicit"), [(8, 1, True), (1, 8, False)])
def test_state_moves_between_meshes_with_other_blocks(tmp_path, saved, restored, explicit):
    checkpoint = pytest.importorskip("offload_opt.checkpoint")
    tx = compact(optax.adam(0.1))

    def on(devices):
        mesh = support.make_mesh(explicit, x=devices)
        leaves = {name: tree()[name] for name in "wv"}
        return mesh, jax.device_put(leaves, NamedSharding(mesh, P(None, "x")))

    def moments(state, params):
        return jax.device_get(offload_opt.place(offload(optax.adam(0.1)), state, params)[0].mu)

    mesh, params = on(saved)
    with jax.set_mesh(mesh):
        state = support.train(tx, params)[1]
        want = moments(state, params)
    checkpoint.save(tmp_path / "state", state)
    mesh, params = on(restored)
    with jax.set_mesh(mesh):
        target = offload_opt.abstract_state(tx, params)
        for got in (
            checkpoint.restore(tmp_path / "state", target),
            offload_opt.place(tx, state, params),
        ):
            assert_equal(*(jax.tree.map(lambda x: np.array(x.shape), s) for s in (got, target)))
            support.assert_on_host(got)
            assert distance(moments(got, params), want) < 0.02 * optax.tree.norm(want)
            tx.apply(params, got, params)
