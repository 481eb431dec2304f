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

_LEAVES = 8


def best_seconds(step: Callable[[PyTree], PyTree], carry: PyTree, repeats: int = 5) -> float:
    """The fastest of several calls of `carry = step(carry)`, after one to warm up."""

    def run() -> None:
        nonlocal carry
        carry = jax.block_until_ready(step(carry))

    run()
    return min(timeit.repeat(run, repeat=repeats, number=1))


def _ones(elements: int, kind: str) -> jax.Array:
    sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0], memory_kind=kind)
    return jax.device_put(np.ones(elements, np.float32), sharding, may_alias=False)


def link_rate(elements: int) -> float:
    """GB/s, as the mean of one trip to the device and one back."""
    fetch = jax.jit(lambda x: jax.device_put(x, _compat.DEVICE))
    store = jax.jit(lambda x: jax.device_put(x, _compat.HOST))
    return (
        8
        * elements
        / best_seconds(lambda x: store(fetch(x)), _ones(elements, _compat.HOST_KIND))
        / 1e9
    )


def memory_rate(elements: int) -> float:
    """GB/s of host code that only scales an array in place: the most that any can reach."""
    scale = jitted.jit(on_host(lambda _, s: (None, 0.999 * s)), donate_argnums=1)
    return (
        8
        * elements
        / best_seconds(lambda s: scale(None, s)[1], _ones(elements, _compat.HOST_KIND))
        / 1e9
    )


def adam_seconds(elements: int, repeats: int = 5) -> tuple[float, int, int]:
    """Offloaded Adam's time on that many parameters, its bytes in host code and on the link."""
    tx = offload(optax.scale_by_adam(), min_size=0)
    grads = [_ones(elements // _LEAVES, _compat.DEVICE_KIND) for _ in range(_LEAVES)]
    moved = step_traffic(tx, grads, jax.default_backend())
    update = jitted.jit(tx.update, donate_argnums=(0, 1))
    carry = (jax.tree.map(jnp.copy, grads), tx.init(grads))
    return best_seconds(lambda c: update(*c), carry, repeats), moved.host_memory, moved.link


def host_rate(elements: int, link: float) -> float:
    """GB/s of Adam in host code, without the time that a real link adds."""
    seconds, host_bytes, link_bytes = adam_seconds(elements)
    if _backends.likely().has_link:
        seconds = max(seconds - link_bytes / (link * 1e9), seconds / 10)
    return host_bytes / seconds / 1e9
