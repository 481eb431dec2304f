"""One layer of a decoder, in three stages, of which only the middle one mixes tokens."""

import dataclasses
from typing import NamedTuple

import jax

from offload_opt._models import attention, parts
from offload_opt._models.config import Config
from offload_opt._models.parts import Shapes, Weights


class Places(NamedTuple):
    """Where each token stands. Every array is (rows, tokens), and is cut as the activations are."""

    positions: jax.Array


@dataclasses.dataclass(frozen=True)
class Layer:
    """Attention and an MLP. Another kind of layer replaces some stages, and their shapes.

    `stack` may give `before` and `after` any run of tokens, and gives `mix` whole rows.
    """

    config: Config

    def shapes(self) -> Shapes:
        config = self.config
        width, q, kv = config.width, config.head * config.heads, config.head * config.kv_heads
        shapes = parts.dense_shapes(
            config, q=(width, q), k=(width, kv), v=(width, kv), out=(q, width)
        )
        shapes |= parts.mlp_shapes(config)
        norms = {"attention_": width, "mlp_": width}
        if config.head_norms:
            norms |= {"q_": config.head, "k_": config.head}
        if config.output_norms:
            norms |= {"attention_output_": width, "mlp_output_": width}
        for prefix, size in norms.items():
            shapes |= parts.norm_shapes(config, prefix, size)
        return shapes

    def before(self, x: jax.Array, places: Places, weights: Weights) -> tuple[jax.Array, ...]:
        """Queries, keys and values."""
        config = self.config
        normed = parts.norm(config, x, weights, "attention_")
        by_head = *x.shape[:2], -1, config.head
        q, k, v = (parts.dense(normed, weights, name).reshape(by_head) for name in "qkv")
        if config.head_norms:
            q, k = parts.norm(config, q, weights, "q_"), parts.norm(config, k, weights, "k_")
        if not config.positions:
            q, k = (config.rotation.apply(heads, places.positions) for heads in (q, k))
        return q, k, v

    def mix(self, projected: tuple[jax.Array, ...], places: Places, weights: Weights) -> jax.Array:
        mixed = attention.attend(self.config, *projected)
        return mixed.reshape(*mixed.shape[:2], -1)

    def after(self, x: jax.Array, mixed: jax.Array, weights: Weights) -> jax.Array:
        x += self._output(parts.dense(mixed, weights, "out"), weights, "attention_output_")
        fed = self.feed_forward(parts.norm(self.config, x, weights, "mlp_"), weights)
        return x + self._output(fed, weights, "mlp_output_")

    def feed_forward(self, x: jax.Array, weights: Weights) -> jax.Array:
        return parts.mlp(self.config, x, weights)

    def _output(self, x: jax.Array, weights: Weights, prefix: str) -> jax.Array:
        return parts.norm(self.config, x, weights, prefix) if self.config.output_norms else x
