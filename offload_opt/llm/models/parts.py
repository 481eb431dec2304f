"""The small parts of a layer. Each finds its weights by name in a flat dictionary."""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from offload_opt.llm.models import sharding
from offload_opt.llm.models.aliases import Shape, Shapes, Weights
from offload_opt.llm.models.config import Config

DOWN, UP = "_lora_down", "_lora_up"
"""What the two factors of an adapter add to the name of their matrix."""
SCALE, DROPOUT, NUMBER = "lora_scale", "lora_dropout", "layer_number"
"""Scalars that a layer with adapters may have among its weights."""
SEEDS = "dropout_seeds"
"""Among a model's parameters, one for each row. Among a layer's weights, one for each token."""


def dense_shapes(config: Config, **matrices: Shape) -> Shapes:
    biases = {f"{name}_bias": matrices[name][1:] for name in config.biases if name in matrices}
    return matrices | biases


def dense_tensors(**modules: str) -> dict[str, str]:
    """The names in a checkpoint of these matrices, and of their biases."""
    biases = {f"{name}_bias": f"{module}.bias" for name, module in modules.items()}
    return {name: f"{module}.weight" for name, module in modules.items()} | biases


def dense(x: jax.Array, weights: Weights, name: str) -> jax.Array:
    product = x @ weights[name]
    if name + DOWN in weights:
        down, up = factors(weights, name, x.dtype)
        kept = _dropped_out(x, weights, name) if DROPOUT in weights else x
        product += sharding.by_row(kept @ down) @ up
    if (bias := weights.get(f"{name}_bias")) is not None:
        product += bias
    return checkpoint_name(sharding.by_row(product), name)  # For `Execution.saved`.


def factors(weights: Weights, name: str, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Of the adapter of this matrix, with its scale."""
    down, up = weights[name + DOWN], weights[name + UP]
    if SCALE in weights:
        up *= weights[SCALE]
    return down.astype(dtype), up.astype(dtype)


def _key(seed: jax.Array) -> jax.Array:
    """Unlike JAX's other generators, this one gives the same numbers however the rows are cut."""
    return jax.random.key(seed, impl="threefry2x32")


def token_seeds(row_seeds: jax.Array, length: int) -> jax.Array:
    return jax.vmap(lambda seed: jax.random.bits(_key(seed), (length,), jnp.uint32))(row_seeds)


def _dropped_out(x: jax.Array, weights: Weights, name: str) -> jax.Array:
    share, matrix = 1 - weights[DROPOUT], weights[NUMBER] + np.uint32(zlib.crc32(name.encode()))

    def is_kept(seed: jax.Array) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(_key(seed), matrix), share, x.shape[-1:])

    return jnp.where(jax.vmap(jax.vmap(is_kept))(weights[SEEDS]), x / share, 0).astype(x.dtype)


def norm_shapes(config: Config, prefix: str, width: int) -> Shapes:
    names = {"layer": ("gain", "shift"), "bare": ()}.get(config.norm, ("gain",))
    return {prefix + name: (width,) for name in names}


def norm(config: Config, x: jax.Array, weights: Weights, prefix: str) -> jax.Array:
    wide = x.astype(jnp.float32)
    if config.norm in ("layer", "bare"):
        wide -= wide.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + config.epsilon)
    if config.norm == "offset":
        return (wide * scale * (1 + weights[f"{prefix}gain"].astype(jnp.float32))).astype(x.dtype)
    normed = (wide * scale).astype(x.dtype)
    if config.norm != "bare":
        normed *= weights[f"{prefix}gain"]
    return normed + weights[f"{prefix}shift"] if config.norm == "layer" else normed


def output_norm(config: Config, x: jax.Array, weights: Weights, prefix: str) -> jax.Array:
    return norm(config, x, weights, prefix) if config.output_norms else x


def activate(config: Config, x: jax.Array) -> jax.Array:
    if config.activation == "silu":
        return jax.nn.silu(x)
    # GELU's tanh form, as a sigmoid. XLA would hand the usual spelling to cuBLAS, in a way that the
    # emulated GPU cannot check.
    wide = x.astype(jnp.float32)
    steepened = math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)
    return (wide * jax.nn.sigmoid(steepened)).astype(x.dtype)


def mlp(config: Config, x: jax.Array, weights: Weights) -> jax.Array:
    if config.gated:
        hidden = activate(config, dense(x, weights, "gate")) * dense(x, weights, "up")
    else:
        hidden = jax.nn.gelu(dense(x, weights, "up"))
    return dense(hidden, weights, "down")
