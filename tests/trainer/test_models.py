"""`Trainer` takes NNX and Equinox models as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from offload_opt import Trainer
from tests.support import HOST, assert_close, import_nnx, kinds
from tests.support.runtime import CLIPPED

eqx, nnx = pytest.importorskip("equinox"), import_nnx()
BATCHES = np.random.default_rng(0).normal(size=(3, 8, 256)).astype("f4")
each_strategy = pytest.mark.parametrize("strategy", ["resident", "weights"])


def loss(model, x):
    return jnp.square(model(x)).mean()


class Scanned(nnx.Module):
    def __init__(self):
        make = nnx.vmap(lambda key: nnx.Linear(256, 256, rngs=nnx.Rngs(key)))
        self.layers = make(jax.random.split(jax.random.key(0), 3))

    def __call__(self, x):
        layer = nnx.remat(lambda x, linear: jnp.tanh(linear(x)))
        return nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(256, 256, rngs=rngs), nnx.BatchNorm(256, rngs=rngs)
        self.dropout, self.tied = nnx.Dropout(0.5, rngs=rngs), self.linear

    def __call__(self, x):
        return self.tied(self.dropout(self.norm(self.linear(x))))


def plain_nnx(model, batches=BATCHES):
    optimizer = nnx.Optimizer(model, CLIPPED, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        halves = [nnx.grad(loss)(model, half) for half in jnp.split(x, 2)]
        optimizer.update(model, jax.tree.map(lambda a, b: (a + b) / 2, *halves))

    for x in batches:
        step(model, optimizer, x)
    return model


def arrays(model):
    return nnx.as_pure(nnx.state(model))


@each_strategy
@pytest.mark.parametrize("kind", [Scanned, Stateful])
def test_an_nnx_model_is_trained_in_place(kind, strategy):
    model = kind()
    trainer = Trainer(loss, model, CLIPPED, BATCHES[0], accumulate=2, strategy=strategy)
    for x in BATCHES:
        trainer.step(x)
    assert trainer.params is model
    assert_close(arrays(model), arrays(plain_nnx(kind())), 1e-4, 1e-5)
    assert (HOST in kinds(arrays(model))) == (strategy == "weights")
    assert trainer.placement.summed == (1 if (kind, strategy) == (Scanned, "weights") else 2)


def test_an_nnx_model_is_never_stale_in_silence():
    model = Scanned()
    trainer = Trainer(loss, model, CLIPPED, BATCHES[0], strategy="host")
    trainer.step(BATCHES[0])
    with pytest.raises(TypeError, match="ShapeDtypeStruct"):
        model(BATCHES[0])
    assert float(loss(trainer.params, BATCHES[0])) < float(loss(Scanned(), BATCHES[0]))


def test_statistics_and_random_streams_are_resumed(tmp_path):
    first = Trainer(loss, Stateful(), CLIPPED, BATCHES[0], accumulate=2)
    first.step(BATCHES[0])
    first.save(tmp_path)
    second = Trainer(loss, nnx.eval_shape(Stateful), CLIPPED, BATCHES[0], accumulate=2)
    second.restore(tmp_path)
    for x in BATCHES[1:]:
        second.step(x)
    assert_close(arrays(second.params), arrays(plain_nnx(Stateful())), 1e-4, 1e-5)


@each_strategy
def test_an_equinox_model_keeps_its_functions_and_integers(strategy):
    def equinox_loss(model, x):
        return jnp.square(jax.vmap(model[0])(x)[:, model[1]]).mean()

    want = model = eqx.nn.MLP(256, 256, 256, 1, key=jax.random.key(0)), jnp.arange(3)
    trainer = Trainer(equinox_loss, model, CLIPPED, BATCHES[0], accumulate=2, strategy=strategy)
    state = CLIPPED.init(eqx.filter(model, eqx.is_inexact_array))
    for x in BATCHES:
        trainer.step(x)
        grads = eqx.filter_grad(equinox_loss)(want, x)
        updates, state = CLIPPED.update(grads, state, eqx.filter(want, eqx.is_inexact_array))
        want = eqx.apply_updates(want, updates)
    assert trainer.params[0].activation is model[0].activation
    got = eqx.filter(trainer.params, eqx.is_array), optax.tree.get(trainer.state, "mu")
    assert_close(got, (eqx.filter(want, eqx.is_array), optax.tree.get(state, "mu")), 1e-4, 1e-5)


def test_evaluation_follows_the_models_mode():
    model = Stateful()
    trainer = Trainer(loss, model, CLIPPED, BATCHES[0])
    trainer.step(BATCHES[0])
    model.eval()
    assert float(trainer.evaluate(BATCHES[1])) == pytest.approx(
        float(loss(model, BATCHES[1])), 1e-5
    )
    with pytest.raises(ValueError, match=r"model\.train\(\)"):
        trainer.step(BATCHES[1])
    model.train()
    trainer.step(BATCHES[1])
    assert trainer.steps == 2


def test_a_model_may_return_other_outputs_in_eval_mode():
    def with_aux(model, x):
        y = model(x)
        return y.mean(), {"rows": y[:, 0]} if model.layers[1].deterministic else {"mean": y.mean()}

    rngs, x = nnx.Rngs(0), BATCHES[0]
    model = nnx.Sequential(nnx.Linear(256, 256, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    trainer = Trainer(with_aux, model, CLIPPED, x, accumulate=2, has_aux=True)
    model.eval()
    assert_close(trainer.evaluate(x), with_aux(model, x), 1e-4, 1e-5)


def test_edited_weights_are_never_overwritten(tmp_path):
    model = Scanned()
    trainer = Trainer(loss, model, optax.sgd(0.0), BATCHES[0])
    model.layers.kernel[...] *= 0
    with pytest.raises(ValueError, match=r"edited.*load"):
        trainer.step(BATCHES[0])
    with pytest.raises(ValueError, match=r"edited.*load"):
        trainer.save(tmp_path)
    trainer.load(model)
    assert trainer.step(BATCHES[0]) == 0


@each_strategy
def test_a_run_goes_on_after_an_edit(strategy):
    model = Scanned()
    trainer = Trainer(loss, model, CLIPPED, BATCHES[0], strategy=strategy)
    trainer.step(BATCHES[0])
    trainer.params.layers.kernel.set_value(jnp.zeros((3, 256, 256)))
    trainer.load(model, state=trainer.state, steps=trainer.steps)
    assert float(trainer.step(BATCHES[0])) < 1e-2
    assert trainer.steps == int(optax.tree.get(trainer.state, "count")) == 2


def test_a_loss_that_closes_over_the_model_is_refused():
    model = nnx.Linear(256, 256, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="closes over"):
        Trainer(lambda _, x: loss(model, x), model, CLIPPED, BATCHES[0])


class ScannedWithState(nnx.Module):
    def __init__(self):
        self.layers = nnx.vmap(lambda _: Stateful())(jnp.arange(3))

    __call__ = Scanned.__call__


@each_strategy
@pytest.mark.parametrize("kind", [Stateful, ScannedWithState])
def test_a_frozen_model_may_hold_state_that_stays_as_it_is(kind, strategy):
    def distilling(model, teacher, x):
        return jnp.square(model(x) - teacher(x)).mean()

    teacher, x = kind(), BATCHES[0]
    with pytest.raises(ValueError, match=r"frozen model.*eval\(\)"):
        Trainer(distilling, Scanned(), CLIPPED, x, frozen=teacher, strategy=strategy)
    teacher.eval()
    want = float(distilling(Scanned(), teacher, x))
    trainer = Trainer(distilling, Scanned(), CLIPPED, x, frozen=teacher, strategy=strategy)
    assert float(trainer.step(x)) == pytest.approx(want, rel=1e-5)


def test_a_part_of_a_model_is_trained_with_its_dropout():
    def of_parts(trained, base, x):
        return loss(nnx.merge(graph, trained, base), x)

    rngs = nnx.Rngs(0)
    linear = nnx.LoRALinear(256, 256, lora_rank=4, rngs=rngs)
    model = nnx.Sequential(linear, nnx.Dropout(0.5, rngs=rngs))
    graph, trained, base = nnx.split(model, (nnx.LoRAParam, nnx.RngState), ...)
    trainer = Trainer(of_parts, trained, optax.sgd(0.0, momentum=0.9), BATCHES[0], frozen=base)
    losses = [float(trainer.step(BATCHES[0])) for _ in range(2)]
    assert losses == pytest.approx([float(loss(model, BATCHES[0])) for _ in range(2)], rel=1e-5)
    assert sorted(x.shape for x in jax.tree.leaves(trainer.state)) == [(4, 256), (256, 4)]
