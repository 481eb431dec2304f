"""Phi-3 and Phi-4. They are Llamas that join matrices with the same input, as adapters see them."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp

from offload_opt.llm.models import parts
from offload_opt.llm.models.aliases import Shapes, Weights
from offload_opt.llm.models.config import Config
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.layer import FeedForward
from offload_opt.llm.models.mixers import Attention, Places, Projected
from offload_opt.llm.models.reading import Family, Settings
from offload_opt.llm.models.rotation import Rotation

_ORIGINAL = "original_max_position_embeddings"


@dataclasses.dataclass(frozen=True)
class JoinedAttention(Attention):
    long_rotation: Rotation | None = None
    """With LongRoPE, that of every token in a row that is longer than the original context."""

    def for_rows_of(self, length: int) -> Self:
        if self.long_rotation and length > self.rotation.original_max_position_embeddings:
            return dataclasses.replace(self, rotation=self.long_rotation)
        return self

    def shapes(self, config: Config) -> Shapes:
        outputs = (config.heads + 2 * config.kv_heads) * config.head
        return {"qkv": (config.width, outputs), "out": (config.heads * config.head, config.width)}

    def names(self) -> dict[str, str]:
        return parts.dense_tensors(qkv="self_attn.qkv_proj", out="self_attn.o_proj")

    def project(self, config: Config, x: jax.Array, places: Places, weights: Weights) -> Projected:
        heads = parts.dense(x, weights, "qkv").reshape(*x.shape[:2], -1, config.head)
        q, k, v = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=2)
        return *self.placed(config, q, k, places, weights), v


@dataclasses.dataclass(frozen=True)
class JoinedMLP(FeedForward):
    def shapes(self, config: Config) -> Shapes:
        return {"gate_up": (config.width, 2 * config.hidden), "down": (config.hidden, config.width)}

    def names(self) -> dict[str, str]:
        return parts.dense_tensors(gate_up="mlp.gate_up_proj", down="mlp.down_proj")

    def apply(
        self, config: Config, x: jax.Array, places: Places, weights: Weights
    ) -> tuple[jax.Array, None]:
        both = parts.dense(parts.norm(config, x, weights, "mlp_"), weights, "gate_up")
        gate, up = jnp.split(both, 2, axis=-1)
        return x + parts.dense(parts.activate(config, gate) * up, weights, "down"), None


def _rotations(settings: Settings) -> tuple[Rotation, Rotation | None]:
    """For short rows, and with LongRoPE for long ones."""
    rope = settings.rope()
    given = Settings({**settings.values, **rope})
    share = given.real("partial_rotary_factor", 1)
    rope.pop("partial_rotary_factor", None)
    if rope.get("rope_type", rope.get("type")) not in ("longrope", "su", "yarn"):  # Older names.
        return dataclasses.replace(settings.rotation(rope), share=share), None

    original = settings.count(_ORIGINAL)
    stretch = max(given.real("factor", settings.count("max_position_embeddings") / original), 1)
    usual_gain = math.sqrt(1 + math.log(stretch, max(original, 2)))
    gain = given.real("attention_factor", usual_gain)
    dealt_with = {"type", "rope_type", "factor", "short_factor", "long_factor", _ORIGINAL}
    plain = settings.rotation({key: x for key, x in rope.items() if key not in dealt_with})
    stretched = Rotation(plain.rope_theta, "longrope", 1, original, attention_factor=gain)
    short, long = (
        dataclasses.replace(stretched, share=share, slowdowns=given.positive_reals(key))
        for key in ("short_factor", "long_factor")
    )
    if len(short.slowdowns) != len(long.slowdowns):
        raise ValueError("short_factor and long_factor must have the same length.")
    return short, long


def _read(settings: Settings) -> Decoder:
    settings.only(resid_pdrop=0, embd_pdrop=0)
    settings.require(attention_bias=False, mlp_bias=False, lm_head_bias=False)
    own_code = settings.section("auto_map").get("AutoModelForCausalLM")
    if str(own_code).endswith("modeling_phi3.Phi3ForCausalLM"):
        settings.forget("auto_map")  # Published folders have a copy of Transformers' own code.
    window = settings.count_or_zero("sliding_window") or None
    short, long = _rotations(settings)
    return settings.llama(
        rotation=short,
        window=window,
        mixers=(JoinedAttention(short, window, long_rotation=long),),
        feed_forwards=(JoinedMLP(),),
    )


_DEFAULTS = {"max_position_embeddings": 4096, _ORIGINAL: 4096, "rms_norm_eps": 1e-5}
FAMILIES = {"phi3": Family(_read, _DEFAULTS)}
