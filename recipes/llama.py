"""A Llama-style decoder in plain JAX, with its layers stacked for `scan` and rematerialized."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocab: int


PRESETS = {
    "tiny": Config(2, 128, 384, 4, 2, 256),
    "small": Config(12, 768, 2048, 12, 4, 32768),
    "1b": Config(16, 2048, 8192, 32, 8, 32768),
    "3b": Config(28, 3072, 8192, 24, 8, 131072),
    "8b": Config(32, 4096, 14336, 32, 8, 131072),
}


def init(config: Config, key: jax.Array) -> dict[str, Any]:
    n, width, kv = config.layers, config.width, config.width // config.heads * config.kv_heads
    keys = iter(jax.random.split(key, 9))

    def matrix(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    layers = {"attention_gain": jnp.ones((n, width)), "mlp_gain": jnp.ones((n, width))}
    for name, columns in (
        ("q", width),
        ("k", kv),
        ("v", kv),
        ("out", width),
        ("gate", config.hidden),
        ("up", config.hidden),
    ):
        layers[name] = matrix(n, width, columns)
    layers["down"] = matrix(n, config.hidden, width)
    return {
        "embed": matrix(config.vocab, width),
        "layers": layers,
        "gain": jnp.ones(width),
        "head": matrix(width, config.vocab),
    }


def fsdp(mesh: Any, x: Any) -> NamedSharding:
    """Splits the last axis over all devices, if it divides."""
    spec = [None] * (x.ndim - 1) + ["data"] if x.shape[-1] % mesh.size == 0 else []
    return NamedSharding(mesh, PartitionSpec(*spec))


def _rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(
        x.dtype
    ) * gain


def _rotate(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def _by_batch(x: jax.Array) -> jax.Array:
    """Keeps activations split by sequence, so that weights are gathered a layer at a time."""
    return jax.lax.with_sharding_constraint(x, PartitionSpec("data"))


def loss(config: Config, params: dict[str, Any], tokens: jax.Array) -> jax.Array:
    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def layer(x: jax.Array, w: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        normed = _rms_norm(x, w["attention_gain"])
        heads = (*x.shape[:2], -1, config.width // config.heads)
        q, k, v = (_by_batch(normed @ w[name]).reshape(heads) for name in ("q", "k", "v"))
        mixed = jax.nn.dot_product_attention(_rotate(q), _rotate(k), v, is_causal=True)
        x = _by_batch(x + mixed.reshape(x.shape) @ w["out"])
        normed = _rms_norm(x, w["mlp_gain"])
        return _by_batch(
            x + _by_batch(jax.nn.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]
        ), None

    x, _ = jax.lax.scan(layer, _by_batch(params["embed"][tokens[:, :-1]]), params["layers"])
    logits = _by_batch(_rms_norm(x, params["gain"]) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
