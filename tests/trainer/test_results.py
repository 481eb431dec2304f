"""A step's results are those of one call of the loss on the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from offload_opt import Placement, Trainer
from tests.support import assert_close, make_mesh

# As many layers as a micro-batch has rows, so that sizes do not tell the two apart.
LAYERS = np.random.default_rng(0).normal(size=(4, 256, 256)).astype("f4") / 16
X = np.random.default_rng(1).normal(size=(16, 256)).astype("f4")
SGD = optax.sgd(0.1)


def loss(layers, x):
    def layer(x, w):
        x = jnp.tanh(x @ w)
        return x, (jnp.square(x).mean(), x[:, 0])

    x, (by_layer, by_layer_and_row) = jax.lax.scan(layer, x, layers)
    aux = {"rows": x.argmax(1), "flat": x[:, :3].ravel(), "layers": by_layer}
    return jnp.square(x).mean(), aux | {"both": by_layer_and_row, "mean": x.mean()}


@pytest.mark.parametrize("takes_whole_batch", [False, True])
@pytest.mark.parametrize("summed", [1, 2, 4])
def test_rows_are_joined_and_the_rest_is_averaged(summed, takes_whole_batch):
    options = {"accumulate": 4, "has_aux": True, "takes_whole_batch": takes_whole_batch}
    placement = Placement(state="host", summed=summed)
    trainer = Trainer(loss, LAYERS, SGD, X, strategy=placement, **options)
    for rows in (3, 6, 16):
        assert_close(trainer.evaluate(X[:rows]), loss(LAYERS, X[:rows]), 1e-4, 1e-5)
    assert_close(trainer.step(X), loss(LAYERS, X), 1e-4, 1e-5)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("summed", [1, 4])
def test_rows_keep_their_order_on_a_mesh(explicit, summed):
    mesh = make_mesh(explicit, data=2)
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    placement = Placement(state="host", summed=summed)
    trainer = Trainer(loss, LAYERS, SGD, x, accumulate=4, has_aux=True, strategy=placement)
    assert_close(trainer.step(x), loss(LAYERS, X), 1e-4, 1e-5)


@pytest.mark.parametrize("summed", [1, 4])
def test_rows_of_another_length_than_the_examples_keep_their_shape(summed):
    def of_tokens(layers, tokens):
        x = jnp.asarray(X)[tokens]
        return loss(layers, x.mean(1))[0], x[..., 0]

    tokens = np.random.default_rng(2).integers(0, len(X), (8, 6))
    options = {"accumulate": 4, "has_aux": True, "strategy": Placement(state="host", summed=summed)}
    trainer = Trainer(of_tokens, LAYERS, SGD, tokens[:, :3], **options)
    for batch in (tokens, tokens[:, :2]):
        for run in (trainer.evaluate, trainer.step):
            np.testing.assert_array_equal(run(batch)[1], X[batch, 0], strict=True)


@pytest.mark.parametrize(
    ("aux", "words"),
    [(lambda x: x @ x.T, "cannot be put together"), (lambda x: x.reshape(4, 256), "only 4 rows")],
)
def test_what_cannot_be_joined_is_refused_before_any_step(aux, words):
    def with_aux(layers, x):
        return loss(layers, x)[0], aux(x)

    with pytest.raises(ValueError, match=words):
        Trainer(with_aux, LAYERS, SGD, X, accumulate=4, has_aux=True)
    undivided = Trainer(with_aux, LAYERS, SGD, X[:4], has_aux=True)
    assert_close(undivided.step(X[:4])[1], aux(X[:4]), 1e-4, 1e-4)


def test_a_loss_of_other_arguments_is_told_what_it_gets():
    with pytest.raises(TypeError, match=r"given \(params, frozen, batch\[0\]\)"):
        Trainer(loss, LAYERS, SGD, X, frozen=LAYERS, has_aux=True)


@pytest.mark.parametrize("accumulate", [1, 8])
def test_one_row_may_be_squeezed_and_a_key_returned(accumulate):
    def with_key(layers, x, key):
        return loss(layers, x)[0], (x[:, :1].squeeze(), x[:, :2].squeeze(), key)

    key, options = jax.random.key(0), {"has_aux": True, "accumulate": accumulate}
    trainer = Trainer(with_key, LAYERS, SGD, X[:8], key, strategy="host", **options)
    assert_close(trainer.evaluate(X[:11], key)[1][:2], (X[:11, 0], X[:11, :2]), 0, 0)
    *rows, returned = trainer.step(X[:8], key)[1]
    assert_close(rows, [X[:8, 0], X[:8, :2]], 0, 0)
    assert (returned.shape, returned.dtype) == ((), key.dtype)


def test_a_loss_may_pass_through_a_ref():
    def through_a_ref(layers, x):
        total = jax.new_ref(jnp.zeros(()))
        total[...] += loss(layers, x)[0]
        return total[...]

    trainer = Trainer(through_a_ref, LAYERS, SGD, X)
    with pytest.warns(UserWarning, match="cannot move into its scans"):
        trainer.step(X)
    assert_close(trainer.params, LAYERS - 0.1 * jax.grad(through_a_ref)(LAYERS, X), 1e-4, 1e-6)
