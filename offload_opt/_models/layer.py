"""One layer of a decoder, in three stages, of which only the middle one mixes tokens."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from offload_opt._models import attention, parts
from offload_opt._models.config import Config
from offload_opt._models.parts import Shapes, Weights
from offload_opt._models.tensors import Tensor


class Places(NamedTuple):
    """Where each token stands. Every array is (rows, tokens), and is cut as the activations are."""

    positions: jax.Array
    """Counted from the start of the token's record."""
    reach: jax.Array | None = None
    """How many tokens back each may look, if a row holds several records."""

    @classmethod
    def of(cls, tokens: jax.Array, segments: jax.Array | None) -> "Places":
        """A record is a run of equal `segments`."""
        places = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        if segments is None:
            return cls(places)
        is_first = segments != jnp.roll(segments, 1, axis=1)
        positions = places - jax.lax.cummax(jnp.where(is_first, places, 0), axis=1)
        return cls(positions, positions)


_NAMES = {
    **{name: f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"{name}_gain": f"self_attn.{name}_norm" for name in "qk"},
    "attention_gain": "input_layernorm",
    "mlp_gain": "post_attention_layernorm",
}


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

    def names(self) -> dict[str, str]:
        """For each weight, its module in a layer of Transformers."""
        return _NAMES

    def tensors(self) -> Iterator[Tensor]:
        for name, shape in self.shapes().items():
            kind = "bias" if name.endswith("_bias") else "weight"
            module = self.names()[name.removesuffix("_bias")]
            yield Tensor(f"{module}.{kind}", (name,), shape)

    def dense_names(self) -> list[str]:
        """The matrices that go through `parts.dense`."""
        return [name for name, shape in self.shapes().items() if len(shape) == 2]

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
        mixed = attention.attend(self.config, *projected, reach=places.reach)
        return mixed.reshape(*mixed.shape[:2], -1)

    def after(self, x: jax.Array, mixed: jax.Array, weights: Weights) -> jax.Array:
        x += self._output(parts.dense(mixed, weights, "out"), weights, "attention_output_")
        fed = self.feed_forward(parts.norm(self.config, x, weights, "mlp_"), weights)
        return x + self._output(fed, weights, "mlp_output_")

    def feed_forward(self, x: jax.Array, weights: Weights) -> jax.Array:
        return parts.mlp(self.config, x, weights)

    def _output(self, x: jax.Array, weights: Weights, prefix: str) -> jax.Array:
        return parts.norm(self.config, x, weights, prefix) if self.config.output_norms else x
