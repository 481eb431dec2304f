"""What the tests share. Test modules import from here, and never from each other."""

import dataclasses
import importlib
import math
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import HealthCheck, Phase, settings
from jax.sharding import AxisType

import offload_opt
from offload_opt import _backends
from offload_opt._backends import tpu
from offload_opt._tools.planner import targets

ROOT = pathlib.Path(__file__).parents[2]
HOST = "pinned_host"


def random_tree(seed=0, dtype=jnp.float32, shapes=None):
    rng = np.random.default_rng(seed)
    shapes = shapes or {"w": (16, 8), "v": (8, 16), "b": (8,)}
    return {k: jnp.asarray(rng.normal(size=s), dtype) for k, s in shapes.items()}


def copy(tree):
    return jax.tree.map(jnp.copy, tree)


def as_numpy(x):
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(offload_opt.to_device(x))
    return np.asarray(x)


def assert_close(got, want, rtol=2e-5, atol=1e-6):
    """The same pytree, dtypes and shapes, and the same numbers to rounding."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        a, b = (as_numpy(x if hasattr(x, "dtype") else jnp.asarray(x)) for x in (a, b))
        name = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        wide = np.complex128 if a.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(a.astype(wide), b.astype(wide), rtol, atol, err_msg=name)


def assert_equal(got, want):
    assert_close(got, want, rtol=0, atol=0)


def kinds(tree):
    return [leaf.sharding.memory_kind for leaf in jax.tree.leaves(tree)]


def assert_on_host(state, min_size=0):
    for path, leaf in jax.tree.leaves_with_path(state):
        large = leaf.ndim > 0 and leaf.size >= max(min_size, 1)
        assert leaf.sharding.memory_kind == (HOST if large else "device"), jax.tree_util.keystr(
            path
        )


def plain_apply(tx):
    def apply(grads, state, params, **extra):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return apply


def gradients(params, step=0):
    return jax.tree.map(lambda p: jnp.sin(3 * p + step).astype(p.dtype), params)


def train(tx, params, steps=3, state=None):
    """A few jitted steps with `tx.apply`, or with `update` where there is none."""
    apply = getattr(tx, "apply", plain_apply(tx))
    step = jax.jit(lambda p, s, i: apply(gradients(p, i), s, p))
    state = tx.init(params) if state is None else state
    for i in range(steps):
        params, state = step(params, state, i)
    return params, state


def make_mesh(explicit=False, **axes):
    if math.prod(axes.values()) > jax.device_count():
        pytest.skip(f"needs a mesh of {axes}")
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(axes)
    return jax.make_mesh(tuple(axes.values()), tuple(axes), axis_types=types)


class count_compiles:
    """Counts the programs that XLA compiles inside a `with` block."""

    def __enter__(self):
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._listen)
        return self

    def _listen(self, event, duration, **_):
        self.count += event.endswith("backend_compile_duration")

    def __exit__(self, *_):
        jax.monitoring.unregister_event_duration_listener(self._listen)


def import_nnx():
    """Skips the caller where Flax is absent, or does not import on this JAX."""
    try:
        return importlib.import_module("flax.nnx")
    except Exception as error:
        if os.environ.get("REQUIRE_FLAX"):
            raise
        pytest.skip(f"Flax does not import: {error!r}", allow_module_level=True)


def require_compiler(platform):
    """REQUIRE_COMPILERS lists the platforms whose absence is a failure. 1 stands for both."""
    if not targets.has_compiler(platform):
        required = os.environ.get("REQUIRE_COMPILERS", "")
        stop = pytest.fail if required == "1" or platform in required else pytest.skip
        stop(f"the {platform} compiler is not installed")


def as_tpu(monkeypatch):
    """Has the CPU run the programs that a TPU gets."""
    monkeypatch.setitem(
        _backends.KNOWN, "cpu", dataclasses.replace(tpu.BACKEND, platform="cpu", has_link=False)
    )


def examples(count):
    count *= int(os.environ.get("EXAMPLES_FACTOR", "1"))
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
