"""Weights that stay on the host, and are fetched where they are read."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding

import offload_opt
from offload_opt import offload
from offload_opt._tools.planner.targets import Target
from tests import support
from tests.support import HOST, assert_close, compiling, import_nnx, kinds, scanned
from tests.support.xla_pass import needs_pass

pytestmark = pytest.mark.accelerator
TOKENS = np.arange(16)


def to_host(params):
    return offload_opt.to_host(params, min_size=0)


def step_of(loss, tx):
    def step(params, state, tokens):
        return tx.apply(jax.grad(loss)(offload_opt.to_device(params), tokens), state, params)

    return step


def train(loss, tx, params, jit=offload_opt.jit):
    step, state = jit(step_of(loss, tx), donate_argnums=(0, 1)), tx.init(params)
    for _ in range(2):
        params, state = step(params, state, TOKENS)
    return params


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("name", "model", "options", "devices"),
    [
        ("adamw", scanned.Model(tied=True, stacks=2), {}, 1),
        ("clipped", scanned.Model(axis=1), {"gradients": "host"}, 1),
        ("if finite", scanned.Model(remat=False), {"mode": "stream"}, 1),
        ("frozen", scanned.Model(), {}, 4),
    ],
)
def test_results_are_optaxs_and_stay_on_the_host(name, model, options, devices):
    mesh, params = support.make_mesh(data=devices), model.params()
    params = jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, model.spec(x))), params)
    inner, want = scanned.OPTIMIZERS[name], params
    got = train(model.loss, offload(inner, min_size=0, **options), to_host(params))
    state, step = inner.init(params), jax.jit(model.step(inner))
    for _ in range(2):
        want, state, _ = step(want, state, TOKENS)
    assert_close(got, want, atol=1e-5)
    assert set(kinds(got)) == {HOST}
    evaluate = offload_opt.jit(lambda p: model.loss(offload_opt.to_device(p), TOKENS))
    assert_close(evaluate(got), model.loss(want, TOKENS))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("bits", [None, 8])
def test_with_masters_under_either_jit(bits):
    model = scanned.Model(dtype="bfloat16", width=32)
    tx = offload(scanned.OPTIMIZERS["adamw"], min_size=0, master_dtype="float32", state_bits=bits)
    want = train(model.loss, tx, model.params())
    for jit in (offload_opt.jit, jax.jit):
        got = train(model.loss, tx, to_host(model.params()), jit)
        assert_close(got, want, rtol=0.01, atol=0.005)
        assert set(kinds(got)) == {HOST}


def test_nnx_and_linen():
    nnx = import_nnx()
    import flax.linen as nn

    import offload_opt.linen
    import offload_opt.nnx

    tx, x = offload(optax.adam(0.1), min_size=0), jnp.ones((2, 8))

    def with_nnx(move):
        model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        nnx.update(model, move(nnx.state(model)))

        @offload_opt.nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: m(x).sum())(offload_opt.to_device(model)))

        step(model, offload_opt.nnx.Optimizer(model, tx, wrt=nnx.Param))
        return nnx.state(model)

    def with_linen(move):
        model = nn.Dense(8)
        params = move(model.init(jax.random.key(0), x))
        state = offload_opt.linen.TrainState.create(apply_fn=model.apply, params=params, tx=tx)

        @offload_opt.jit(donate_argnums=0)
        def step(state):
            grads = jax.grad(lambda p: model.apply(p, x).sum())(offload_opt.to_device(state.params))
            return state.apply_gradients(grads=grads)

        return step(state).params

    for run in (with_nnx, with_linen):
        got = run(to_host)
        assert_close(got, run(lambda params: params))
        assert set(kinds(got)) == {HOST}


def test_an_nnx_model_keeps_its_statistics_its_streams_and_its_ties():
    nnx = import_nnx()
    import offload_opt.nnx

    def run(move, fetch):
        rngs, x = nnx.Rngs(0), jax.random.normal(jax.random.key(1), (4, 8))
        tied = nnx.Linear(8, 8, rngs=rngs)
        model = nnx.Sequential(tied, nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), tied)
        nnx.update(model, move(nnx.state(model, nnx.Param)))
        tx = offload(optax.sgd(0.1, 0.9), min_size=0)
        optimizer = offload_opt.nnx.Optimizer(model, tx, wrt=nnx.Param)

        @offload_opt.nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).mean())(fetch(model)))

        for _ in range(3):
            step(model, optimizer)
        return nnx.state(model, nnx.Not(nnx.RngKey))

    assert_close(run(to_host, offload_opt.to_device), run(lambda x: x, lambda x: x))


def test_weights_that_leave_the_host_by_a_slip_warn():
    model, tx = scanned.Model(), offload(optax.adam(0.1), min_size=0)

    def step(params, state):
        params = offload_opt.to_device(params)
        return tx.apply(jax.grad(model.loss)(params, TOKENS), state, params)

    params = to_host(model.params())
    with pytest.warns(UserWarning, match="params.* comes back in device memory"):
        offload_opt.jit(step, donate_argnums=(0, 1)).trace(params, tx.init(params))


def test_a_checkpoint_comes_back_on_the_host(tmp_path):
    checkpoint = pytest.importorskip("offload_opt.checkpoint")
    model = scanned.Model()
    checkpoint.save(tmp_path / "a", to_host(jax.device_get(model.params())))
    got = checkpoint.restore(tmp_path / "a", to_host(model.shapes()))
    assert_close(got, model.params())
    assert set(kinds(got)) == {HOST}


DEEP = scanned.Model(layers=32, width=4096, dtype="bfloat16")
"""Wide enough that cuBLAS's workspace, 32 MiB on an H100, is a small part of a layer."""


def compile_case(name, case, devices):
    target, model = Target(name, {"data": devices}), DEEP
    stored = jax.tree.map(lambda x: target.abstract(x, model.spec(x)), model.shapes())
    stored = offload_opt.to_host(stored, min_size=2**18)  # The matrices of the layers.
    tokens = target.abstract(TOKENS.astype(np.int32))
    options = {"master_dtype": "float32", "gradients": "host"}
    tx = offload(scanned.OPTIMIZERS["clipped"], state_bits=8 if case == "8" else None, **options)

    def adapted(gain, frozen, tokens):
        params = offload_opt.to_device(frozen)
        return model.loss(params | {"stacks": [params["stacks"][0] | {"gain": gain}]}, tokens)

    def fixed(fn, *args):
        return compiling.compile_step(target, fn, *args, donate=())

    if case in ("evaluate", "adapter"):
        fn = jax.grad(adapted) if case == "adapter" else adapted
        return fixed(fn, stored["stacks"][0]["gain"], stored, tokens)
    args = stored, offload_opt.abstract_state(tx, stored), tokens
    return compiling.compile_step(target, step_of(model.loss, tx), *args)


@needs_pass
@pytest.mark.compiler("cuda")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "devices", "host", "link"),
    [("evaluate", 1, 2, 2), ("adapter", 1, 2, 4), ("32", 1, 16, 6), ("8", 4, 8.25, 20.5)],
)
@pytest.mark.sampled(2)
def test_the_device_holds_a_few_layers(compiler, case, devices, host, link):
    compiled, count = compiler(compile_case, "H100", case, devices), DEEP.size / devices
    # The most is a turn of the 8-bit update: a gradient, old and new weights, the state in and out,
    # and that state decoded to float32. Half a layer is for all that is outside the stack.
    assert compiled.device_peak < (3 + 4.25 + 6 + 0.5) * DEEP.layer_bytes
    assert compiled.host_peak / count == pytest.approx(host, rel=0.03)
    assert compiled.module().link_bytes() / count == pytest.approx(link, rel=0.03)


def waiting_step(case):
    """Steps whose gradients wait for more than a plain norm."""
    clipped, options = scanned.OPTIMIZERS["clipped"], {"gradients": "host", "min_size": 0}
    inner = optax.apply_if_finite(clipped, 3) if case == "if finite" else clipped
    tx = offload(inner, master_dtype="float32", **options)

    def add(grads, total, params=None):
        new = optax.tree.add(total, grads)
        return optax.tree.cast_like(new, grads), new if case == "add" else total

    adder = offload(optax.GradientTransformation(lambda p: optax.tree.cast(p, "float32"), add))

    def step(params, state, total, tokens):
        grads = jax.grad(DEEP.loss)(params, tokens)
        grads, total = (grads, total) if case == "if finite" else adder.update(grads, total)
        return (params, state, total) if case == "add" else (*tx.apply(grads, state, params), total)

    return step, tx, adder


def compile_waiting(name, case):
    target, (step, *optimizers) = Target(name), waiting_step(case)
    params, tokens = jax.tree.map(target.abstract, (DEEP.shapes(), TOKENS.astype(np.int32)))
    states = (offload_opt.abstract_state(tx, params) for tx in optimizers)
    with compiling.with_limits(largest_whole_leaf=2**28, smallest_piece=2**27):
        return compiling.compile_step(target, step, params, *states, tokens, donate=(0, 1, 2))


@needs_pass
@pytest.mark.compiler("cuda")
@pytest.mark.slow
@pytest.mark.parametrize(("case", "link"), [("add", 2), ("sum", 8), ("if finite", 4)])
def test_summed_and_checked_gradients_stay_off_the_device(compiler, case, link):
    compiled = compiler(compile_waiting, "H100", case)
    # Two layers of weights cut out, three of gradients, and a float32 sum in and out for two.
    assert compiled.device_peak < DEEP.nbytes + (2 + 3 + 2 * 4) * DEEP.layer_bytes
    assert compiled.module().link_bytes() / DEEP.size == pytest.approx(link, rel=0.03)
