"""Updates inside the backward pass of Flax's scans: Linen's `nn.scan`, and `nnx.scan`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import offload_opt
from offload_opt import _compat, offload
from tests.support import assert_close, assert_on_host, import_nnx, plain_apply

nnx = import_nnx()
nn = pytest.importorskip("flax.linen")
import offload_opt.nnx  # noqa: E402

pytestmark = pytest.mark.accelerator
LAYERS, WIDTH, STEPS = 3, 16, 3
X = np.linspace(-1, 1, 4 * WIDTH, dtype=np.float32).reshape(4, WIDTH)
ADAM = optax.adamw(0.01)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), ADAM)
CLIPPING = [("device", "on the device"), ("host", "in host memory")]


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(WIDTH)(nn.LayerNorm()(x))), None


class LinenNet(nn.Module):
    remat: bool

    @nn.compact
    def __call__(self, x):
        block = nn.remat(LinenBlock) if self.remat else LinenBlock
        stack = nn.scan(
            block, variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS
        )
        return nn.Dense(2)(stack()(nn.Dense(WIDTH)(x), None)[0])


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.linear(self.norm(x)))


class NnxNet(nnx.Module):
    def __init__(self, remat):
        keys = jax.random.split(jax.random.key(0), LAYERS)
        self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(keys)
        self.head = nnx.Linear(WIDTH, 2, rngs=nnx.Rngs(1))
        self.remat = remat

    def __call__(self, x):
        def layer(x, block):
            return block(x)

        layer = nnx.remat(layer) if self.remat else layer
        stack = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(stack(x, self.blocks))


def train_linen(inner, remat=False, around_apply=lambda apply: apply, **options):
    """Checks the numbers against plain optax's, and returns the step with its arguments."""
    model, tx = LinenNet(remat), offload(inner, min_size=0, **options)

    def train(jit, init, apply):
        def step(params, state, x):
            grads = jax.grad(lambda p: jnp.mean(model.apply(p, x) ** 2))(params)
            return apply(grads, state, params)

        step, params = jit(step, donate_argnums=(0, 1)), model.init(jax.random.key(0), X)
        state = init(params)
        for _ in range(STEPS):
            params, state = step(params, state, X)
        return step, (params, state)

    step, got = train(offload_opt.jit, tx.init, around_apply(tx.apply))
    assert_close(got, train(jax.jit, inner.init, plain_apply(inner))[1], 2e-3, 2e-5)
    assert_on_host(got[1])
    return step, *got, X


def train_nnx(inner, remat=False, **options):
    """Checks the numbers against plain optax's, and returns the step with its arguments."""

    def train(library, tx):
        @library.jit(donate_argnums=(0, 1))
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(lambda m: jnp.mean(m(x) ** 2))(model))

        model = NnxNet(remat)
        optimizer = library.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(STEPS):
            step(model, optimizer, X)
        return step, (model, optimizer)

    step, got = train(offload_opt.nnx, offload(inner, min_size=0, **options))
    want = train(nnx, inner)[1]
    assert_close(nnx.as_pure(nnx.state(got)), nnx.as_pure(nnx.state(want)), 2e-3, 2e-5)
    assert_on_host(nnx.state(got[1]))
    return step, *got, X


def computes_on_the_host_in_a_loop(step, *args):
    text = step.lower(*args).as_text()
    bodies = re.findall(r"^( +)\} do \{\n(.*?)^\1\}", text, re.MULTILINE | re.DOTALL)
    return any('_xla_compute_type = "host"' in body for _, body in bodies)


def assert_sunk(step, *args):
    assert "inside the backward pass" in str(offload_opt.explain(step, *args))
    # Without the XLA pass, the loop streams its state.
    assert computes_on_the_host_in_a_loop(step, *args) == _compat.SUPPORTS_XLA_PASS


@pytest.mark.parametrize("remat", [False, True])
def test_linen_layers_are_updated_in_the_backward_scan(remat):
    assert_sunk(*train_linen(ADAM, remat))


def test_an_inner_jit_around_apply_changes_nothing():
    assert_sunk(*train_linen(ADAM, around_apply=jax.jit))


@pytest.mark.parametrize("remat", [False, True])
def test_nnx_layers_are_updated_in_the_backward_scan(remat):
    assert_sunk(*train_nnx(ADAM, remat))


def test_explain_reads_a_bare_nnx_step_and_refuses_flaxs_jit():
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(X).sum())(model))

    model = NnxNet(remat=False)
    optimizer = offload_opt.nnx.Optimizer(model, offload(ADAM, min_size=0), wrt=nnx.Param)
    jitted = offload_opt.explain(offload_opt.nnx.jit(step), model, optimizer)
    assert offload_opt.explain(step, model, optimizer).link_bytes == jitted.link_bytes > 0
    with pytest.raises(TypeError, match="cannot read this step"):
        offload_opt.explain(nnx.jit(step), model, optimizer)


@pytest.mark.parametrize(("gradients", "where"), CLIPPING)
@pytest.mark.parametrize("train", [train_linen, train_nnx])
def test_clipping_keeps_the_gradients_whole(train, gradients, where):
    trained = train(CLIPPED, gradients=gradients)
    text = str(offload_opt.explain(*trained))
    assert f"exist whole {where}" in text
    assert "in optax's clip_by_global_norm" in text
    if gradients == "device":
        assert not computes_on_the_host_in_a_loop(*trained)
