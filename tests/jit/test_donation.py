"""`offload_opt.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import offload_opt
from tests.support import (
    HOST,
    assert_close,
    assert_on_host,
    count_compiles,
    gradients,
    kinds,
    plain_apply,
    random_tree,
)

pytestmark = pytest.mark.accelerator

INNER = optax.adam(0.01)
TX = offload_opt.offload(INNER, min_size=0)
SHAPES = {"w": (8, 8), "v": (8, 8)}
BATCH = np.ones((8, 8), np.float32)


def fresh():
    params = random_tree(shapes=SHAPES)
    return params, TX.init(params)


def step(params, state, batch, apply=TX.apply):
    grads = jax.tree.map(lambda g: g * batch, gradients(params))
    return *apply(grads, state, params), grads


def expected():
    params = random_tree(shapes=SHAPES)
    return step(params, INNER.init(params), BATCH, plain_apply(INNER))


def pointers(tree):
    return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(tree) if x.ndim]


@pytest.mark.parametrize("donated", [(), (0,), (1,), (0, 1), (0, 1, 2)])
@pytest.mark.parametrize("results", [(0, 1, 2), (1, 0, 2), (2, 1, 0)])
@pytest.mark.parametrize("arguments", [(0, 1, 2), (2, 1, 0)])
def test_any_order_and_any_subset(arguments, results, donated):
    def shuffled(*args):
        outputs = step(*(args[arguments.index(i)] for i in range(3)))
        return tuple(outputs[i] for i in results)

    inputs = (*fresh(), BATCH)
    before = pointers(inputs[1])
    jitted = offload_opt.jit(shuffled, donate_argnums=[arguments.index(i) for i in donated])
    outputs = jitted(*(inputs[i] for i in arguments))
    outputs = tuple(outputs[results.index(i)] for i in range(3))
    assert_close(outputs, expected())
    assert_on_host(outputs[1])
    assert HOST not in kinds((outputs[0], outputs[2]))
    assert (pointers(outputs[1]) == before) == (1 in donated)
    assert inputs[0]["w"].is_deleted() == (0 in donated)


def test_an_unused_donated_argument_does_not_shift_the_pairs():
    params, state = fresh()
    before = pointers(state)
    jitted = offload_opt.jit(lambda _, p, s: step(p, s, 1.0)[::-1], donate_argnums=(0, 2))
    assert pointers(jitted(fresh()[0], params, state)[1]) == before


def test_donated_state_with_no_result_to_take_it_stays_alive():
    params, state = fresh()
    new = offload_opt.jit(lambda s, p: step(p, s, 1.0)[0], donate_argnums=0)(state, params)
    assert_close(new, expected()[0])
    assert not state[0].mu["w"].is_deleted()


def test_donated_device_state_is_refused_and_kept():
    params = random_tree(shapes=SHAPES)
    state = INNER.init(params)
    jitted = offload_opt.jit(step, donate_argnames=("params", "state"))
    with pytest.raises(ValueError, match=r"state\[0\].mu\['v'\] is donated.*offload_opt.place"):
        jitted(params, state, BATCH)
    assert_close(jitted(params, offload_opt.place(TX, state, params), BATCH), expected())


def test_one_compile_for_state_from_init_a_step_or_place():
    traces = []

    @offload_opt.jit(donate_argnums=(0, 1))
    def counted(params, state, batch, number):
        traces.append(1)
        return *step(params, state, batch)[:2], number + 1

    params, state = fresh()
    placed = offload_opt.place(TX, jax.tree.map(np.array, state), params)
    params, state, number = counted(params, state, BATCH, 0)
    with count_compiles() as compiles:
        params, state, number = counted(params, state, BATCH, number)
        counted(params, placed, BATCH, number)
    assert (len(traces), compiles.count) == (1, 0)


def test_static_and_keyword_arguments():
    def scaled(factor, params, *, state, label):
        return {label: step(params, state, factor)}

    jitted = offload_opt.jit(
        scaled, static_argnums=0, static_argnames="label", donate_argnames="state"
    )
    params, state = fresh()
    assert_close(jitted(1.0, params, state=state, label="x"), {"x": expected()})
    assert state[0].mu["w"].is_deleted()


def test_ahead_of_time_stages_keep_the_users_order():
    params, state = fresh()
    jitted = offload_opt.jit(lambda s, p: step(p, s, 1.0), donate_argnums=(0, 1))
    abstract = offload_opt.abstract_state(TX, params)
    assert "func.func" in jitted.trace(abstract, params).lower().as_text()
    compiled = jitted.lower(abstract, params).compile()
    assert compiled.output_shardings[1][0].mu["w"].memory_kind == HOST
    assert compiled.input_shardings[0][0][0].mu["w"].memory_kind == HOST
    assert jax.tree.structure(jitted.eval_shape(state, params)) == jax.tree.structure(expected())
    assert_close(compiled(state, params), expected())


def test_shardings_are_passed_on():
    params, state = fresh()
    shardings = jax.tree.map(lambda x: x.sharding, (params, state))
    jitted = offload_opt.jit(
        step,
        in_shardings=(*shardings, None),
        out_shardings=(*shardings, None),
        donate_argnums=(0, 1),
    )
    assert_close(jitted(params, jax.tree.map(np.array, state), BATCH), expected())


def test_under_another_jit_it_is_a_plain_call():
    inner = offload_opt.jit(step, donate_argnums=(0, 1))
    assert_close(jax.jit(inner)(*fresh(), BATCH), expected())


def test_no_arguments_and_unknown_options():
    assert offload_opt.jit(lambda: jnp.ones(2))().sum() == 2
    with pytest.raises(TypeError, match="donate"):
        offload_opt.jit(step, donate=True)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_plain_jit_with_everything_donated_in_matching_order(order):
    def matching(*args):
        outputs = step(*(args[i] for i in order), BATCH)
        return tuple(outputs[i] for i in order)

    inputs = fresh()
    outputs = jax.jit(matching, donate_argnums=(0, 1))(*(inputs[i] for i in order))
    assert_close(tuple(outputs[i] for i in order), expected()[:2])


def test_a_runtime_that_refuses_a_viewed_buffer_gets_a_copy():
    params, state = fresh()
    compiled = offload_opt.jit(step, donate_argnums=1).lower(params, state, BATCH).compile()
    real, viewed = compiled._stage, set(pointers(state))

    def like_a_gpu(donated, kept):
        if viewed & set(pointers(donated)):
            raise jax.errors.JaxRuntimeError(
                "Donation requested for buffer with external reference"
            )
        return real(donated, kept)

    compiled._stage = like_a_gpu
    with pytest.warns(UserWarning, match="NumPy view"):
        assert_close(compiled(params, state, BATCH), expected())
