"""Measures this machine's link, and the speed of host code on it."""

import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from offload_opt import _backends, _compat
from offload_opt._flat import PyTree
from offload_opt._jit import jitted
from offload_opt._optimizer.on_host import on_host
from offload_opt._optimizer.transform import offload
from offload_opt._tools.explain import step_traffic

_LEAVES, _REPEATS = 8, 5


def _best_seconds(step: Callable[[PyTree], PyTree], carry: PyTree) -> float:
    """The fastest of several calls of `carry = step(carry)`, after one to warm up."""

    def run() -> None:
        nonlocal carry
        carry = jax.block_until_ready(step(carry))

    run()
    return min(timeit.repeat(run, repeat=_REPEATS, number=1))


def _ones(elements: int, kind: str) -> jax.Array:
    sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0], memory_kind=kind)
    return jax.device_put(np.ones(elements, np.float32), sharding, may_alias=False)


def _rate_both_ways(step: Callable[[jax.Array], jax.Array], elements: int) -> float:
    """GB/s of a step that reads a host array of float32 once, and writes it once."""
    return 2 * 4 * elements / _best_seconds(step, _ones(elements, _compat.HOST_KIND)) / 1e9


def link_rate(elements: int) -> float:
    """GB/s, as the mean of one trip to the device and one back."""
    fetch = jax.jit(lambda x: jax.device_put(x, _compat.DEVICE))
    store = jax.jit(lambda x: jax.device_put(x, _compat.HOST))
    return _rate_both_ways(lambda x: store(fetch(x)), elements)


def memory_rate(elements: int) -> float:
    """GB/s of host code that only scales an array in place: the most that any can reach."""
    scale = jitted.jit(on_host(lambda _, s: (None, 0.999 * s)), donate_argnums=1)
    return _rate_both_ways(lambda s: scale(None, s)[1], elements)


def host_rate(elements: int, link: float) -> float:
    """GB/s of Adam in host code, without the time that a real link adds."""
    tx = offload(optax.scale_by_adam(), min_size=0)
    grads = [_ones(elements // _LEAVES, _compat.DEVICE_KIND) for _ in range(_LEAVES)]
    moved = step_traffic(tx, grads, jax.default_backend())
    update = jitted.jit(tx.update, donate_argnums=(0, 1))
    seconds = _best_seconds(lambda x: update(*x), (jax.tree.map(jnp.copy, grads), tx.init(grads)))
    if _backends.likely().has_link:
        seconds = max(seconds - moved.link / (link * 1e9), seconds / 10)
    return moved.host_memory / seconds / 1e9
