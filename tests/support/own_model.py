"""A user's own scanned model, which knows nothing of offload_opt, and plain optax's run of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.support import runtime

LAYERS, WIDTH, VOCAB = 3, 256, 256
SHAPES = {"embed": (VOCAB, WIDTH), "layers": (LAYERS, WIDTH, WIDTH), "gain": (WIDTH,)}
START = runtime.random_weights({k: jax.ShapeDtypeStruct(x, "f4") for k, x in SHAPES.items()})
BATCHES = np.random.default_rng(0).integers(0, VOCAB, (3, 8, 5), np.int32)
READING_THE_LOSS = {
    "plateau": (
        optax.chain(runtime.CLIPPED, optax.contrib.reduce_on_plateau(patience=1, rtol=0.5)),
        ["value"],
    ),
    "polyak": (optax.polyak_sgd(max_learning_rate=1e3, scaling=0.01), ["value"]),
    "momo": (optax.contrib.momo(0.1), ["value"]),
    "sophia": (optax.contrib.sophia(1e-3, update_interval=2), ["obj_fn"]),
    "lbfgs": (optax.lbfgs(memory_size=2), ["value", "grad", "value_fn"]),
}
"""Optimizers, and the keywords that each needs."""


def loss(params, tokens):
    @jax.checkpoint
    def layer(x, w):
        return x + jnp.tanh(x @ w), None

    x, _ = jax.lax.scan(layer, params["embed"][tokens[:, :-1]], params["layers"])
    logits = ((x * params["gain"]) @ params["embed"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def plain_run(loss, params, optimizer, batches, extra=()):
    """The losses, the weights and the state, from whole batches on the CPU.

    `extra` names the keywords that the optimizer's update is given.
    """

    @jax.jit
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        again = functools.partial(loss, tokens=batch)
        offered = {"value": value, "grad": grads, "value_fn": again, "obj_fn": again}
        updates, state = optimizer.update(grads, state, params, **{x: offered[x] for x in extra})
        return optax.apply_updates(params, updates), state, value

    with jax.default_device(jax.devices("cpu")[0]):
        state, losses = optimizer.init(params), []
        for batch in batches:
            params, state, value = step(params, state, batch)
            losses.append(float(value))
    return losses, *jax.tree.map(np.array, (params, state))


@functools.cache
def expected():
    return plain_run(loss, START, runtime.CLIPPED, BATCHES)


def run(trainer, batches=BATCHES):
    losses = [float(trainer.step(batch)) for batch in batches]
    return losses, *jax.tree.map(np.array, (trainer.params, trainer.state))
