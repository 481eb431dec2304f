"""`chunked` against the function that it cuts up."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offload_opt import chunked
from tests.support import assert_close, examples, make_mesh

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(RANDOM.normal(size=shape), jnp.float32)


def layer(x, w, name="unused"):
    y = jnp.tanh(x["h"] @ w["w"]) * x["scale"]
    return {"y": y, "twice": (2 * y,)}


def total(fn):
    return lambda *args: sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(*args)))


@examples(8)
@given(length=st.integers(1, 7), size=st.integers(1, 8), axis=st.sampled_from([0, 1, -2]))
def test_values_and_gradients_are_those_of_the_whole(length, size, axis):
    lead = (length, 3) if axis == 0 else (3, length)
    args = {"h": normal(*lead, 4), "scale": normal(*lead, 1), "no": None}, {"w": normal(4, 5)}

    def both(fn):
        return jax.jit(lambda *xs: (fn(*xs, "text"), jax.grad(total(fn), (0, 1))(*xs)))(*args)

    assert_close(both(chunked(layer, size, axis)), both(layer), 1e-4, 1e-5)


def test_pieces_follow_each_other_and_the_last_is_shorter():
    sums = chunked(lambda x: x.sum(keepdims=True), size=3)(jnp.arange(8))
    assert sums.tolist() == [0 + 1 + 2, 3 + 4 + 5, 6 + 7]


def test_a_narrow_weights_gradient_is_summed_in_float32():
    """In bfloat16, a sum of ones stops growing at 256."""
    scaled = chunked(lambda x, w: x * w, size=1)
    x, w = jnp.ones((1024, 2), jnp.bfloat16), jnp.ones(2, jnp.bfloat16)
    gradient = jax.grad(lambda w: scaled(x, w).astype(jnp.float32).sum())(w)
    assert (gradient.dtype, gradient.tolist()) == (jnp.bfloat16, [1024, 1024])


def test_it_works_forwards_twice_and_under_vmap():
    x, w = normal(5, 4).astype(jnp.bfloat16), normal(2, 4, 4).astype(jnp.bfloat16)

    def results(fn):
        loss = total(lambda w: fn(x, w).astype(jnp.float32))
        return jax.jit(lambda: (jax.jvp(jax.grad(loss), [w[0]], [w[1]]), jax.vmap(loss)(w)))()

    assert_close(results(chunked(jnp.dot, 2)), results(jnp.dot), 0.05, 0.3)


def test_a_scan_of_it_saves_each_layers_input_and_nothing_else():
    block = chunked(lambda x, w: x + jnp.tanh(jnp.tanh(x @ w) @ w.T), size=2)

    def through(stack, x):
        return jax.lax.scan(lambda x, w: (block(x, w), None), x, stack)[0]

    stack, x = jnp.ones((3, 8, 64), jnp.bfloat16), jnp.ones((6, 8), jnp.bfloat16)
    saved = jax.tree.leaves(jax.eval_shape(lambda *xs: jax.vjp(through, *xs)[1], stack, x))
    assert sorted(y.size for y in saved if y.size > 1) == [len(stack) * x.size, stack.size]


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(("rows", "size"), [(16, 4), (20, 8), (16, 8)])
def test_a_sharded_batch_stays_on_its_devices(explicit, rows, size):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=make_mesh(data=4).devices.flat)
    x = jax.device_put(normal(rows, 8), jax.NamedSharding(mesh, jax.P("data")))
    w = jax.device_put(normal(8, 8), jax.NamedSharding(mesh, jax.P()))

    def dense(x, w):
        return jnp.tanh(x @ w)

    def compiled(fn):
        both = jax.jit(lambda *xs: (fn(*xs), jax.grad(total(fn), (0, 1))(*xs)))
        return both.lower(x, w).compile()

    with jax.set_mesh(mesh):
        mine, plain = compiled(chunked(dense, size)), compiled(dense)
    assert_close(mine(x, w), plain(x, w), 1e-4, 1e-5)
    assert mine(x, w)[0].sharding.is_equivalent_to(x.sharding, 2)
    assert not re.search("all-gather|all-to-all|collective-permute", mine.as_text())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: chunked(jnp.sin, 0), "size must be a whole number"),
        (lambda: chunked(jnp.sin, 2.5), "size must be a whole number"),
        (lambda: chunked(jnp.sum, 2)(jnp.ones(4)), "Return a value for each row"),
        (lambda: chunked(jnp.sin, 2, axis=1)(jnp.ones(4)), r"x has the shape \(4,\)"),
        (lambda: chunked(sum, 2)((jnp.ones(4), jnp.ones(3))), "one length along axis 0"),
    ],
)
def test_bad_input_says_what_to_do(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_frozen_narrow_weight_has_nothing_saved_for_it():
    layer = chunked(lambda x, frozen, gain: jnp.tanh(x @ frozen) * gain, 2)

    def loss(gains, stack, x):
        return jax.lax.scan(lambda x, w: (layer(x, *w), None), x, (stack, gains))[0].sum()

    given = (jnp.ones(shape, jnp.bfloat16) for shape in ((3, 8), (3, 8, 8), (6, 8)))
    text = str(jax.make_jaxpr(jax.grad(loss))(*given))
    assert "bf16[3,8,8]" in text
    assert "f32[3,8,8]" not in text
