"""The savings hold however the model is written, or the step says why they do not."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import offload_opt
from offload_opt._tools.planner.targets import Target
from tests.support import assert_close, import_nnx, make_mesh, plain_apply, races, runtime
from tests.support.compiling import with_limits
from tests.support.forms import FORMS, Form, scan
from tests.support.scanned import Model
from tests.support.transformer import Transformer
from tests.support.xla_pass import needs_pass

TINY = Transformer(4, 16, 32, 2, 1, 32, positions=0, gated=True, tied=False)
BATCHES = np.random.default_rng(0).integers(0, TINY.vocab, (3, 2, 4))


@pytest.mark.parametrize(("devices", "weights"), [(1, "device"), (2, "host")])
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.sampled(9)
def test_the_numbers_are_plain_optaxs(name, devices, weights):
    form, mesh = FORMS[name], make_mesh(data=devices)
    start = form.stored(runtime.random_weights(TINY.parameters()))
    # Sharded matmuls round their bfloat16 sums otherwise, so plain optax then gets the same shards.
    plain = runtime.placed(start, devices if form.casts else 1, jnp.float32)
    want = form.train(TINY, form.optimizer, plain, BATCHES)
    params = runtime.placed(start, mesh.size, jnp.float32)
    params = offload_opt.to_host(params, min_size=0) if weights == "host" else params
    with (
        with_limits(smallest_group=64, largest_whole_leaf=1024, smallest_piece=1024),
        warnings.catch_warnings(action="error", category=UserWarning),
    ):
        got = form.train(TINY, form.offloaded(masters=False, min_size=0), params, BATCHES)
    assert_close(got, want, *((0.05, 5e-3) if form.casts else (2e-3, 2e-5)))


DEEP = Transformer(24, 512, 2048, 4, 1, 512, positions=0, gated=True, tied=False)


def compile_form(name, form_name, offloads):
    """The device's peak in layers of the weights, and any races."""
    form, target = FORMS[form_name], Target(name)
    shapes = jax.eval_shape(form.stored, DEEP.parameters(form.dtype))
    params, tokens = jax.tree.map(target.abstract, (shapes, BATCHES[0].astype(np.int32)))
    tx = form.offloaded() if offloads else optax.sgd(0.1)
    step = offload_opt.jit(form.step(DEEP, tx), donate_argnums=(0, 1))
    with with_limits(smallest_group=2**18, largest_whole_leaf=2**24, smallest_piece=2**20):
        traced = step.trace(params, offload_opt.abstract_state(tx, params), tokens)
        built = target.compiler.compile(traced, target.devices, target.options())
    memory = built.get_compiled_memory_stats()
    layer = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes["layers"])) / DEEP.layers
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return peak / layer, races.Check(built.serialize()).races


@needs_pass
@pytest.mark.slow
@pytest.mark.compiler("cuda")
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.sampled(8)
def test_no_stack_is_held_twice_and_sgd_needs_more(compiler, name):
    peak, found = compiler(compile_form, "H100", name, True)
    assert found == set()
    # A turn holds six layers' worth: see `HOST_TURN`. In pairs, a turn is two layers.
    assert peak <= DEEP.layers + 2 * 6
    assert peak <= compiler(compile_form, "H100", name, False)[0]


def indexed(layer, x, stack):
    def body(x, number):
        return layer(x, jax.tree.map(lambda w: w[number], stack)), None

    return jax.lax.scan(body, x, jnp.arange(TINY.layers))[0]


def stacked_here(layer, x, layers):
    return scan(layer, x, jax.tree.map(lambda *ws: jnp.stack(ws), *layers))


def apart(stack):
    return [jax.tree.map(lambda w, n=n: w[n], stack) for n in range(TINY.layers)]


@pytest.mark.parametrize(
    ("form", "options", "kind", "remedy"),
    [
        (Form(through=indexed), {"gradients": "host"}, "gradients", "lax.scan as its xs"),
        (Form(through=indexed), {}, "host weights", "lax.scan as its xs"),
        (Form(apart, stacked_here), {"gradients": "host"}, "gradients", "Stack the layers once"),
        (Form(apart, stacked_here), {}, "host weights", "Stack the layers once"),
    ],
)
def test_a_lost_saving_warns_once_with_the_line_and_the_remedy(form, options, kind, remedy):
    params = form.stored(runtime.random_weights(TINY.parameters()))
    params = jax.device_put(params) if options else offload_opt.to_host(params, min_size=0)
    tx = form.offloaded(masters=False, min_size=0, **options)
    arguments = params, tx.init(params), BATCHES[0]
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(2):
            offload_opt.jit(form.step(TINY, tx)).lower(*arguments)
    (warning,) = (x for x in caught if f"{kind} exist whole on the device" in str(x.message))
    source, first = inspect.getsourcelines(form.through)
    assert (warning.filename, remedy in str(warning.message)) == (__file__, True)
    assert first <= warning.lineno < first + len(source)
    text = str(offload_opt.explain(form.step(TINY, tx), *arguments))
    assert remedy in text
    assert "inside the backward pass" not in text


def test_a_loop_that_was_rewritten_still_warns_with_the_users_line():
    """Its gains are read in a second way, so the loop over micro-batches is built anew."""
    model = Model(layers=8, also_reads="whole", micro_batches=2)
    tx, params = offload_opt.offload(optax.adam(0.1), min_size=0), model.params()
    params = offload_opt.to_host(params, min_size=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        offload_opt.jit(model.step(tx)).lower(params, tx.init(params), np.arange(8))
    (warning,) = (x for x in caught if "host weights exist whole" in str(x.message))
    source, first = inspect.getsourcelines(Model.gradients)
    assert warning.filename == inspect.getfile(Model)
    assert first <= warning.lineno < first + len(source)
    assert "offload_opt.chunked" in str(warning.message)


def test_explain_counts_offloaded_activations_both_ways_and_not_as_state():
    tx = offload_opt.offload(optax.adam(0.1), min_size=0)

    def explained(model):
        return offload_opt.explain(
            model.step(tx), model.params(), tx.init(model.params()), np.arange(8)
        )

    model = Model(offloads=True)
    saved = model.layers * 8 * 2 * model.width * 4  # Each layer's hidden values, for eight tokens.
    assert explained(model).link_bytes - explained(Model()).link_bytes == 2 * saved
    assert "of state is streamed" not in str(explained(model))
    assert "weights and activations come from the host" in str(explained(model))


def test_linens_scan_over_a_second_axis():
    import_nnx()
    import flax.linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.tanh(nn.Dense(8)(x)), None

    options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": 3}
    model, x = nn.scan(nn.remat(Block), **options)(), jnp.linspace(-1, 1, 8)
    params, tx = (
        model.init(jax.random.key(0), x, None),
        offload_opt.offload(runtime.ADAM, min_size=0),
    )

    def step_of(apply):
        return lambda p, s: apply(jax.grad(lambda p: model.apply(p, x, None)[0].var())(p), s, p)

    step, plain = offload_opt.jit(step_of(tx.apply)), step_of(plain_apply(runtime.ADAM))
    assert_close(
        step(params, tx.init(params)), plain(params, runtime.ADAM.init(params)), 1e-3, 1e-5
    )
    text = step.lower(params, tx.init(params)).as_text()
    assert "tensor<8x3x8xf32>" in text
    assert "tensor<3x8x8xf32>" not in text  # No transposed copy of the weights or their gradient.


def dense(x, w):
    return jnp.tanh(x @ w.astype(x.dtype)), None


def through(stack, x):
    return jax.lax.scan(jax.checkpoint(dense), x, stack)[0]


def plain_loss(stack, x):
    return through(stack, x).sum()


def by_hand(stack, x):
    for number in range(len(stack)):
        x = dense(x, stack[number])[0]
    return x.sum()


def penalized(stack, x):
    return plain_loss(stack, x) + jnp.square(stack).sum()


def in_halves(stack, x):
    return plain_loss(stack[2:], 2 * through(stack[:2], x))


def not_rematerialized(stack, x):
    return jax.lax.scan(dense, x.astype(jnp.bfloat16), stack)[0].sum()


def also_whole(stack, x):
    return jax.lax.scan(lambda x, w: dense(x, w + stack[x.argmax() % 4]), x, stack)[0].sum()


def watched(stack, x):
    jax.debug.callback(lambda _: None, stack)
    return plain_loss(stack, x)


def warnings_of(step, stack, tx):
    arguments = stack, offload_opt.abstract_state(tx, stack), jnp.ones((2, 8))
    with warnings.catch_warnings(record=True, action="always") as caught:
        offload_opt.jit(step).lower(*arguments)
    return [str(x.message) for x in caught], str(offload_opt.explain(step, *arguments))


@pytest.mark.parametrize(
    ("loss", "kind", "remedy"),
    [
        (by_hand, "host weights", "to one lax.scan"),
        (by_hand, "gradients", "to one lax.scan"),
        (in_halves, "gradients", "to one lax.scan"),
        (penalized, "host weights", "inside the scan, on one layer"),
        (watched, "host weights", "inside the scan, on one layer"),
        (not_rematerialized, "host weights", "around the layer"),
        (jax.checkpoint(plain_loss), "host weights", "around the layer"),
        (jax.checkpoint(plain_loss), "gradients", "around the layer"),
        (also_whole, "host weights", "in no other way"),
    ],
)
def test_any_other_way_to_a_whole_stack_warns(loss, kind, remedy):
    tx = offload_opt.offload(runtime.CLIPPED, min_size=0, gradients="host")
    stack = offload_opt.to_host(jnp.ones((4, 8, 8)), min_size=0 if kind != "gradients" else 999)

    def step(stack, state, x):
        return tx.apply(jax.grad(loss)(offload_opt.to_device(stack), x), state, stack)

    said, explained = warnings_of(step, stack, tx)
    assert any(f"{kind} exist whole on the device" in x and remedy in x for x in said), said
    assert "one at a time" not in explained


def test_an_update_inside_a_cond_warns():
    tx = offload_opt.offload(runtime.ADAM, min_size=0, gradients="host")

    def step(stack, state, x):
        grads = jax.grad(plain_loss)(stack, x)
        is_finite = jnp.isfinite(grads).all()
        return jax.lax.cond(
            is_finite, lambda: tx.apply(grads, state, stack), lambda: (stack, state)
        )

    assert "use optax.apply_if_finite" in warnings_of(step, jnp.ones((4, 8, 8)), tx)[0][0]


def test_a_second_update_on_a_mesh_keeps_the_savings():
    tx = offload_opt.offload(runtime.ADAM, min_size=0, gradients="host")
    sharding = jax.NamedSharding(make_mesh(data=2), jax.P(None, "data"))
    stack = offload_opt.to_host(jax.device_put(jnp.ones((4, 8, 8)), sharding), min_size=0)

    def step(stack, state, x):
        for _ in range(2):
            grads = jax.grad(plain_loss)(offload_opt.to_device(stack), x)
            stack, state = tx.apply(grads, state, stack)
        return stack, state

    said, explained = warnings_of(step, stack, tx)
    assert said == []
    assert "one at a time" in explained


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_micro_batch_only_sends_its_gradient(dtype):
    summing, stack = offload_opt.sum_gradients(), jnp.ones((4, 128, 128), dtype)

    def earlier(total, stack, x):
        return summing.update(jax.grad(plain_loss)(stack, x), total, first=x[0, 0] > 0)[1]

    found = offload_opt.explain(earlier, summing.init(stack), stack, jnp.ones((2, 128), dtype))
    assert found.link_bytes == stack.nbytes
    assert "one at a time" in str(found)


def test_explain_knows_that_filter_jit_is_jaxs():
    eqx = pytest.importorskip("equinox")
    tx, stack = offload_opt.offload(runtime.ADAM, min_size=0), jnp.ones((4, 8, 8))
    step = eqx.filter_jit(lambda p, s, x: tx.apply(jax.grad(plain_loss)(p, x), s, p))
    text = str(offload_opt.explain(step, stack, tx.init(stack), jnp.ones((2, 8))))
    assert "Use offload_opt.jit" in text
    assert "one at a time" not in text
