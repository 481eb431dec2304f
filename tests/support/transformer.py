"""A plain decoder, as a user might write it, for tests of the compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from offload_opt._compat import Shape
from offload_opt._flat import PyTree

LIMITS = {
    "layers": 1024,
    "width": 2**16,
    "hidden": 2**18,
    "heads": 1024,
    "kv_heads": 1024,
    "vocab": 2**21,
    "positions": 2**21,
}


@dataclasses.dataclass(frozen=True)
class Transformer:
    """A decoder with the shapes and the matmuls of GPT-2, or if `gated`, of Llama."""

    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocab: int
    positions: int
    """Rows of learned position embeddings; 0 for rotary ones, which have no parameters."""
    gated: bool
    tied: bool
    head_width: int | None = None
    """By default the heads divide `width` between them."""
    vectors: int = 0
    """Elements of a layer's biases, and of its norms beyond two gains."""

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            value, least = getattr(self, name), int(name != "positions")
            if type(value) is not int or not least <= value <= limit:
                raise ValueError(
                    f"{name} must be a whole number from {least} to {limit:,}, not {value!r:.40}."
                )
        if (self.head_width is None and self.width % self.heads) or self.heads % self.kv_heads:
            raise ValueError("heads must divide width, and kv_heads must divide heads.")
        if self.size > 2 * 10**12:
            raise ValueError(
                f"That is {self.size:.1e} parameters. The most that can be planned is 2e12."
            )

    @property
    def size(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self.parameters()))

    def parameters(self, dtype: DTypeLike = jnp.float32, stacked: bool = True) -> PyTree:
        width, head = self.width, self.head_width or self.width // self.heads
        q, kv = head * self.heads, head * self.kv_heads
        layer = {"q": (width, q), "k": (width, kv), "v": (width, kv), "out": (q, width)}
        layer |= {"up": (width, self.hidden), "down": (self.hidden, width), "norms": (2, width)}
        layer |= {"gate": (width, self.hidden)} if self.gated else {}
        layer |= {"vectors": (self.vectors,)} if self.vectors else {}
        outer = {"embed": (self.vocab, width), "norm": (width,)}
        outer |= {"positions": (self.positions, width)} if self.positions else {}
        outer |= {} if self.tied else {"head": (self.vocab, width)}

        def arrays(shapes: Mapping[str, Shape], *lead: int) -> PyTree:
            return {k: jax.ShapeDtypeStruct((*lead, *s), dtype) for k, s in shapes.items()}

        layers = (
            arrays(layer, self.layers) if stacked else [arrays(layer) for _ in range(self.layers)]
        )
        return arrays(outer) | {"layers": layers}

    def loss(self, params: PyTree, tokens: jax.Array, remat: bool = True) -> jax.Array:
        x = params["embed"][tokens]
        if self.positions:
            x += params["positions"][jnp.arange(tokens.shape[1]) % self.positions]
        layer = jax.checkpoint(self._layer) if remat else self._layer
        if isinstance(params["layers"], list):
            for weights in params["layers"]:
                x = layer(x, weights)
        else:
            x, _ = jax.lax.scan(lambda x, weights: (layer(x, weights), None), x, params["layers"])
        logits = _norm(x, params["norm"]) @ params.get("head", params["embed"]).T
        following = jnp.roll(tokens, -1, axis=1)
        return optax.softmax_cross_entropy_with_integer_labels(
            logits.astype(jnp.float32), following
        ).mean()

    def _layer(self, x: jax.Array, w: dict[str, jax.Array]) -> jax.Array:
        y = _norm(x, w["norms"][0])
        head = w["q"].shape[-1] // self.heads
        q, k, v = ((y @ w[name]).reshape(*x.shape[:2], -1, head) for name in "qkv")
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += mixed.reshape(*x.shape[:2], -1) @ w["out"]
        y = _norm(x, w["norms"][1])
        hidden = (
            jax.nn.silu(y @ w["gate"]) * (y @ w["up"]) if self.gated else jax.nn.gelu(y @ w["up"])
        )
        x += hidden @ w["down"]
        return x + w["vectors"].mean() if self.vectors else x


def _norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5) * gain
