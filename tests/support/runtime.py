"""Trains on an accelerator beside plain optax on the CPU, and compares them layer by layer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import offload_opt
from tests.support import plain_apply

ADAM = optax.adamw(0.1, eps=0.1)
"""With a usual `eps`, a gradient near zero would turn rounding into a whole step."""
CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), ADAM)


def random_weights(shapes, seed=0):
    """Float32 values that bfloat16 holds exactly. Gains are near one."""
    random = np.random.default_rng(seed)

    def one(path, x):
        is_gain = any(word in jax.tree_util.keystr(path) for word in ("norm", "gain", "scalar"))
        values = random.normal(float(is_gain), 0.05, x.shape)
        return values.astype(jnp.bfloat16).astype(np.float32)

    return jax.tree.map_with_path(one, shapes)


def reference(loss, inner, start, batches):
    """The weights after plain optax's steps, all in float32."""
    apply = plain_apply(inner)
    step = jax.jit(lambda params, state, x: apply(jax.grad(loss)(params, x), state, params))
    with jax.default_device(jax.devices("cpu")[0]):
        params, state = start, inner.init(start)
        for batch in batches:
            params, state = step(params, state, batch)
    return jax.tree.map(np.array, params)


def separated(params):
    """A model's stacked layers as a list."""
    count = len(params["layers"]["q"])
    layers = [jax.tree.map(lambda x, n=n: x[n], params["layers"]) for n in range(count)]
    return params | {"layers": layers}


def placed(start, devices, dtype=jnp.bfloat16):
    """On one device, or with the last axis of each leaf divided among several."""
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("data",))

    def put(x):
        sharding = jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 1), "data"))
        return jax.device_put(x.astype(dtype), sharding if devices > 1 else jax.devices()[0])

    return jax.tree.map(put, start)


def train(loss, tx, params, batches, **jit_options):
    """The float32 weights after donated steps: the masters, if there are any."""

    @offload_opt.jit(donate_argnums=(0, 1), **jit_options)
    def step(params, state, x):
        return tx.apply(jax.grad(loss)(offload_opt.to_device(params), x), state, params)

    state = tx.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return masters(params, state)


def masters(params, state):
    params = jax.tree.map(lambda x: np.array(x).astype(np.float32), params)
    if hasattr(state, "corrections"):
        corrections = jax.tree.map(np.array, state.corrections)
        return jax.tree.map(
            lambda p, c: (p.view(np.int32) + c).view(np.float32), params, corrections
        )
    if not hasattr(state, "master"):
        return params
    wide = jax.tree.map(np.array, state.master.weights)
    for got, master in zip(jax.tree.leaves(params), jax.tree.leaves(wide), strict=True):
        # An update is a float32 difference, which is inexact where a weight falls to nearly zero.
        rounded = master.astype(jnp.bfloat16).astype(np.float32)
        np.testing.assert_allclose(got, rounded, rtol=0, atol=2**-24 * 0.1)
    return wide


def assert_moved_alike(got, want, start, tolerance):
    """Each matrix, and so each layer of a stack, moved from `start` as it should have."""
    leaves = zip(jax.tree.leaves_with_path(got), *map(jax.tree.leaves, (want, start)), strict=True)
    for (path, mine), theirs, first in leaves:
        axes = (-2, -1)[-first.ndim :]
        error, moved = (np.sqrt(np.square(x - theirs).sum(axes)) for x in (mine, first))
        assert (error <= tolerance * moved).all(), (jax.tree_util.keystr(path), error / moved)
