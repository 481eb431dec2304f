"""Causal attention, by cuDNN or in plain JAX. Neither needs memory for all pairs of tokens."""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from offload_opt.llm.models import blocked_attention, sharding
from offload_opt.llm.models.attention_kernels import Cudnn, Plain, StandIn
from offload_opt.llm.models.config import Config
from offload_opt.llm.models.execution import Execution

_KERNELS = {"plain": Plain, "cudnn": Cudnn, "stand-in": StandIn}
_WIDEST_HEAD = 256
_TOLERANCE = 0.02
"""Of a head's norm. Rounding to bfloat16 gives about a quarter of it."""


def attend(
    execution: Execution,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    window: int | None,
    reach: jax.Array | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Each is shaped (rows, tokens, heads, width). Several queries may share a key's head.

    `reach` is how many tokens back each query may look. `sinks` has a logit for each query head,
    which takes its share of the softmax and adds nothing to the result.
    """
    length = q.shape[1]
    window = window if window and window < length else None
    kind = _KERNELS[execution.attention] if q.shape[-1] <= _WIDEST_HEAD else Plain
    kernel = kind(execution.attention_block or kind.block)

    def in_blocks(rows: tuple, sinks: jax.Array | None) -> jax.Array:
        q, k, v, reach = rows
        return blocked_attention.attend(kernel, q, k, v, window, reach, sinks)

    if kind is not Plain:  # XLA cannot divide a fused kernel among the devices.
        return sharding.on_each_device(in_blocks, (q, k, v, reach), sinks)
    if length > kernel.block or sinks is not None:
        return in_blocks((q, k, v, reach), sinks)
    mask = None
    if reach is not None:
        distances = jnp.arange(length)[:, None] - jnp.arange(length)
        mask = distances <= reach[:, None, :, None]
    sizes = (window - 1, 0) if window else None
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, local_window_size=sizes)


def capability_of(device: Any) -> tuple[int, int]:
    """An NVIDIA card's compute capability, major and minor. Any other device has (0, 0)."""
    found = re.match(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    return (int(found[1]), int(found[2])) if found else (0, 0)


def can_be_fused(config: Config, dtype: DTypeLike, capability: int) -> bool:
    """Whether cuDNN has a kernel for it, on a card of this major compute capability."""
    widest = _WIDEST_HEAD if capability >= 9 else 128 if capability == 8 else 0
    return jnp.dtype(dtype) == jnp.bfloat16 and config.head <= widest and config.head % 8 == 0


def fused_kernel_agrees(config: Config, length: int, dtype: DTypeLike) -> bool:
    """Whether this machine has cuDNN's kernel, and it gives plain attention's numbers."""
    major, _ = capability_of(jax.local_devices()[0])
    if not can_be_fused(config, dtype, major):
        return False
    length = min(length, 2 * max(Cudnn.wide) * Cudnn.block)  # That has every kind of pair.
    try:
        with jax.set_mesh(None):
            return _largest_error(config, length) < _TOLERANCE
    except (AttributeError, ImportError, RuntimeError, TypeError, ValueError):
        return False


def _largest_error(config: Config, length: int) -> float:
    """In the results or the gradients, on rows of one record and on packed rows."""

    @functools.partial(jax.jit, static_argnums=0)
    def outcome(execution: Execution, reach: jax.Array | None) -> tuple[jax.Array, ...]:
        keys = min(config.kv_heads, 2)  # More would show nothing new, and long rows need the room.
        queries = keys * config.heads // config.kv_heads
        heads = queries, keys, keys, queries
        *given, gradient = (
            jax.random.normal(jax.random.key(seed), (2, length, count, config.head), jnp.bfloat16)
            for seed, count in enumerate(heads)
        )
        fn = functools.partial(attend, execution, window=None, reach=reach)
        result, backward = jax.vjp(fn, *given)
        return result, *backward(gradient)

    @jax.jit
    def error(found: jax.Array, wanted: jax.Array) -> jax.Array:
        norm = functools.partial(jnp.linalg.vector_norm, axis=(1, 3))
        wanted = wanted.astype(jnp.float32)
        return (norm(found - wanted) / norm(wanted).clip(1e-6)).max()

    places = np.arange(length, dtype=np.int32)
    packed = np.stack([places % (length // 7 + 1), places % (length * 15 // 16 + 1)])
    errors = []
    for reach in (packed, None):
        fused, plain = (outcome(Execution(attention=name), reach) for name in ("cudnn", "plain"))
        errors += map(error, fused, plain)
    return float(np.max(errors))  # NumPy keeps a NaN.
