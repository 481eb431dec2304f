"""With `state_bits=8`, steps keep their size when a block holds large and small gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import offload_opt
from offload_opt._flat import Flat
from offload_opt._optimizer import moments
from offload_opt._optimizer.staging import Traced

# One row for each kind of gradient: the decades that a block spans, how often, and how steady.
DECADES, CHANCE, MEAN = np.float32([[4, 1, 0.5], [6, 1, 0], [9, 1, 0.5], [5, 0.02, 0], [4, 1, 3]]).T
SIZES = np.tile(10 ** -np.outer(DECADES, np.linspace(0, 1, 32, dtype=np.float32)), 4)
OPTIMIZERS = {
    "adam": optax.adam(1.0),
    "adamax": optax.adamax(1.0),
    "rmsprop": optax.rmsprop(1.0, decay=0.999, eps=1e-30, bias_correction=True),
    "short memory": optax.adam(1.0, b2=0.95),
    "long memory": optax.adam(1.0, b1=0.99, b2=0.9999),
    "nadam": optax.nadam(1.0),
    "adabelief": optax.adabelief(1.0),
    "amsgrad": optax.amsgrad(1.0),
    "in a branch": optax.apply_if_finite(optax.adam(1.0), 3),
}
SAMPLE = ("adam", "adamax", "rmsprop")


def compact(inner):
    return offload_opt.offload(inner, state_bits=8, min_size=0)


def gradients(count):
    random, shape = np.random.default_rng(0), (count, *SIZES.shape)
    is_seen = random.random(shape) < CHANCE[:, None]
    return np.float32(SIZES * is_seen * (random.normal(size=shape) + MEAN[:, None]))


def steps(tx, grads, state=None):
    def one(state, grad):
        update, state = tx.update(grad, state)
        return state, update

    state = tx.init(jnp.zeros(SIZES.shape)) if state is None else state
    return np.asarray(jax.jit(lambda s: jax.lax.scan(one, s, grads)[1])(state))


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[] if x in SAMPLE else [pytest.mark.exhaustive]) for x in OPTIMIZERS],
)
def test_no_step_is_huge_and_small_gradients_still_train(name):
    inner, grads = OPTIMIZERS[name], gradients(2000)
    got, want = steps(compact(inner), grads), steps(inner, grads)
    np.testing.assert_array_less(np.abs(got).max((0, 2)), 2.5 * np.abs(want).max((0, 2)))
    # How far the first row's weights go, by their place in the block.
    gone, expected = (x[:, 0].sum(0).reshape(-1, 32).mean(0) for x in (got, want))
    np.testing.assert_allclose(gone[:16], expected[:16], rtol=0.15)
    np.testing.assert_array_less(0.25, gone / expected)


@pytest.mark.parametrize(
    "inner",
    [optax.adam(1.0), optax.adam(1.0, b1=0.5, b2=0.95), OPTIMIZERS["rmsprop"]],
    ids=["adam", "little momentum", "rmsprop"],
)
def test_steady_gradients_far_below_their_blocks_largest_take_steps_of_the_usual_size(inner):
    """No gradient is negative, so the first moment has fine codes where the second's are coarse."""
    sizes = np.tile([1, *np.geomspace(3e-4, 5e-5, 31)], 4)
    noise = np.float32([0, 0.05, 0.1, 0.3, 0.5])[:, None]
    draws = np.random.default_rng(0).normal(size=(2000, *SIZES.shape))
    grads = np.float32(sizes * np.abs(1 + noise * draws))
    got, want = steps(compact(inner), grads), steps(inner, grads)
    np.testing.assert_array_less(np.abs(got).max((0, 2)), 2 * np.abs(want).max((0, 2)))
    np.testing.assert_array_less(0.6, got.sum((0, 2)) / want.sum((0, 2)))


def test_the_first_step_after_a_conversion_is_not_huge():
    inner, grads, params = optax.adamax(1.0, eps=1e-30), gradients(20), jnp.zeros(SIZES.shape)
    state = inner.init(params)
    for grad in grads[1:]:
        state = inner.update(grad, state)[1]
    got = steps(compact(inner), grads[:1], offload_opt.place(compact(inner), state, params))
    assert np.abs(got).max() < 3 * np.abs(steps(inner, grads[:1], state)).max()


@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        (optax.adam(1.0), {("mu", "nu"): 0.5}),
        (optax.adamax(1.0), {("mu", "nu"): 1}),
        (optax.adabelief(1.0), {("mu", "nu"): 0.5}),
        (optax.apply_if_finite(optax.adam(1.0), 3), {("mu", "nu"): 0.5}),
        (optax.rmsprop(1.0, momentum=0.9), {}),  # Its momentum is added after the division.
        (optax.chain(optax.trace(0.9), optax.lion(1.0)), {}),
    ],
)
def test_quotients_are_found_from_the_data(inner, expected):
    params = jnp.ones(8)
    step = Traced.of(inner.update, *map(Flat.of, (params, inner.init(params), params)))
    names = {value: path[-1].name for path, value in step.inputs[1].items()}
    found = moments.quotients(step.graph, names)
    assert {(names[a], names[b]): x.power for (a, b), x in found.items()} == expected


@pytest.mark.parametrize(
    "inner",
    [
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.MultiSteps(optax.rmsprop(0.1), 2),
        optax.chain(optax.apply_every(2), optax.adam(0.1)),
    ],
    ids=["adam", "rmsprop", "apply_every"],
)
def test_a_sum_of_gradients_is_not_cut_to_a_divisor_that_has_not_seen_it(inner):
    grads = np.random.default_rng(0).normal(size=(2, 64, 256)).astype("f")

    def second_update(tx):
        update, params = jax.jit(tx.update), jnp.zeros((64, 256))
        return update(grads[1], update(grads[0], tx.init(params), params)[1], params)[0]

    got = second_update(offload_opt.offload(inner, state_bits=8, min_size=0))
    # The first step of these follows the sign of the sum.
    assert (np.sign(got) == np.sign(second_update(inner))).mean() > 0.98
