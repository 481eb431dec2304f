"""The savings hold however the model is written, or the step says why they do not."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import offload_opt
from offload_opt._models.models import Transformer
from offload_opt._tools.planner.targets import Target
from tests.support import assert_close, import_nnx, make_mesh, plain_apply, races, runtime
from tests.support.compiling import with_limits
from tests.support.forms import FORMS, Form, scan
from tests.support.scanned import Model
from tests.support.xla_pass import needs_pass

TINY = Transformer(4, 16, 32, 2, 1, 32, positions=0, gated=True, tied=False)
BATCHES = np.random.default_rng(0).integers(0, TINY.vocab, (3, 2, 4))


@pytest.mark.parametrize(("devices", "weights"), [(1, "device"), (2, "host")])
@pytest.mark.parametrize("name", FORMS)
def test_the_numbers_are_plain_optaxs(name, devices, weights):
    form, mesh = FORMS[name], make_mesh(data=devices)
    start = form.stored(runtime.random_weights(TINY.parameters()))
    want = form.train(TINY, form.optimizer, jax.tree.map(jnp.array, start), BATCHES)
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
        built = target.compiler.compile(traced, target.devices, target.backend.one_device_options)
    memory = built.get_compiled_memory_stats()
    layer = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes["layers"])) / DEEP.layers
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return peak / layer, races.Check(built.serialize()).races


@needs_pass
@pytest.mark.slow
@pytest.mark.compiler("cuda")
@pytest.mark.parametrize("name", FORMS)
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
