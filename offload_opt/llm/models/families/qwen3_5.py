"""Qwen3.5, dense or with experts. Three layers in four have linear attention."""

import dataclasses

import jax
import jax.numpy as jnp

from offload_opt.llm.models import delta_rule, parts
from offload_opt.llm.models.aliases import Shapes, Weights
from offload_opt.llm.models.config import LIMITS, Config
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.execution import Execution
from offload_opt.llm.models.mixers import Attention, Memory, Mixer, Places, Projected
from offload_opt.llm.models.reading import Family, Settings

# The two large matrices take the names of attention's, and so their room in the stack.
_QKV, _GATE = "q", "k"


@dataclasses.dataclass(frozen=True)
class GatedAttention(Attention):
    """Each head's query comes with a gate on its result."""

    def shapes(self, config: Config) -> Shapes:
        return super().shapes(config) | {"q": (config.width, 2 * config.heads * config.head)}

    def project(self, config: Config, x: jax.Array, places: Places, weights: Weights) -> Projected:
        both = parts.dense(x, weights, "q").reshape(*x.shape[:2], config.heads, -1)
        q, gate = jnp.split(both, 2, axis=-1)
        k, v = (
            parts.dense(x, weights, name).reshape(*x.shape[:2], -1, config.head) for name in "kv"
        )
        return *self.placed(config, q, k, places, weights), v, gate.reshape(*x.shape[:2], -1)

    def gate(
        self, config: Config, mixed: jax.Array, projected: Projected, weights: Weights
    ) -> jax.Array:
        return mixed * jax.nn.sigmoid(projected[-1])


@dataclasses.dataclass(frozen=True)
class LinearAttention(Mixer):
    key_heads: int
    key_width: int
    value_heads: int
    value_width: int
    taps: int
    """Of the convolution over the tokens that comes first."""

    def shapes(self, config: Config) -> Shapes:
        keys, values = self.key_heads * self.key_width, self.value_heads * self.value_width
        return {
            _QKV: (config.width, 2 * keys + values),
            _GATE: (config.width, values),
            "out": (values, config.width),
            "strength": (config.width, self.value_heads),
            "pace": (config.width, self.value_heads),
            "pace_shift": (self.value_heads,),
            "log_rate": (self.value_heads,),
            "taps": (self.taps, 1, 2 * keys + values),
            "result_gain": (self.value_width,),
        }

    def names(self) -> dict[str, str]:
        modules = {_QKV: "in_proj_qkv", _GATE: "in_proj_z", "out": "out_proj", "taps": "conv1d"}
        modules |= {"strength": "in_proj_b", "pace": "in_proj_a", "result_gain": "norm"}
        names = {name: f"linear_attn.{module}.weight" for name, module in modules.items()}
        return names | {"pace_shift": "linear_attn.dt_bias", "log_rate": "linear_attn.A_log"}

    def project(self, config: Config, x: jax.Array, places: Places, weights: Weights) -> Projected:
        pace = parts.dense(x, weights, "pace").astype(jnp.float32) + weights["pace_shift"]
        log_decays = -jnp.exp(weights["log_rate"].astype(jnp.float32)) * jax.nn.softplus(pace)
        strengths = jax.nn.sigmoid(parts.dense(x, weights, "strength"))
        return parts.dense(x, weights, _QKV), log_decays, strengths, parts.dense(x, weights, _GATE)

    def mix(
        self,
        config: Config,
        execution: Execution,
        projected: Projected,
        places: Places,
        weights: Weights,
    ) -> jax.Array:
        return delta_rule.attend(self._inputs(projected, places, weights), places.positions)[0]

    def remember(
        self, config: Config, projected: Projected, places: Places, weights: Weights, room: int
    ) -> tuple[jax.Array, ...]:
        """The convolution's last inputs, and the state."""
        recent = jnp.pad(projected[0], ((0, 0), (self.taps, 0), (0, 0)))[:, -self.taps :]
        inputs = self._inputs(projected, places, weights)
        return recent, delta_rule.attend(inputs, places.positions)[1]

    def step(
        self, config: Config, projected: Projected, places: Places, weights: Weights, memory: Memory
    ) -> tuple[jax.Array, Memory]:
        recent, state = memory.read()
        recent = jnp.concatenate([recent[:, 1:], projected[0]], axis=1)
        inputs = self._inputs((recent, *projected[1:]), places, weights)
        result, state = delta_rule.step(inputs, state)
        return result, memory.written((recent, state))

    def _inputs(self, projected: Projected, places: Places, weights: Weights) -> delta_rule.Inputs:
        """The first of `projected` may begin with earlier tokens, for the convolution alone."""
        joined, log_decays, strengths, gate = projected
        keys, by_token = self.key_heads * self.key_width, gate.shape[:2]
        joined = _convolve(joined, weights["taps"][:, 0], places.positions)
        q, k, v = jnp.split(jax.nn.silu(joined[:, -by_token[1] :]), [keys, 2 * keys], axis=-1)
        q, k = (x.reshape(*by_token, self.key_heads, -1) for x in (q, k))
        v = v.reshape(*by_token, self.value_heads, -1)
        return delta_rule.Inputs(q, k, v, log_decays, strengths)

    def gate(
        self, config: Config, mixed: jax.Array, projected: Projected, weights: Weights
    ) -> jax.Array:
        gate = projected[-1]
        normed = parts.norm(dataclasses.replace(config, norm="rms"), mixed, weights, "result_")
        return normed.reshape(gate.shape) * jax.nn.silu(gate)


def _convolve(x: jax.Array, taps: jax.Array, positions: jax.Array) -> jax.Array:
    """Each channel over the last few tokens of its record. The last tap is the token's own."""
    total = jnp.zeros_like(x, jnp.float32)
    for back in range(len(taps)):
        earlier = jnp.pad(x, ((0, 0), (back, 0), (0, 0)))[:, : x.shape[1]]
        seen = jnp.where(positions[..., None] >= back, earlier, 0)
        total += seen.astype(jnp.float32) * taps[-1 - back]
    return total.astype(x.dtype)


def _linear_attention(settings: Settings) -> LinearAttention:
    mixer = LinearAttention(
        settings.count("linear_num_key_heads", most=LIMITS["heads"]),
        settings.count("linear_key_head_dim", most=LIMITS["width"]),
        settings.count("linear_num_value_heads", most=LIMITS["heads"]),
        settings.count("linear_value_head_dim", most=LIMITS["width"]),
        settings.count("linear_conv_kernel_dim", most=64),
    )
    if mixer.value_heads % mixer.key_heads:
        raise ValueError("linear_num_key_heads must divide linear_num_value_heads.")
    return mixer


def _dense(settings: Settings, **changes: object) -> Decoder:
    settings.require(attention_bias=False, attn_output_gate=True, mlp_only_layers=[])
    settings.only(output_gate_type="swish")
    rope = settings.rope()
    share = Settings({**settings.values, **rope}).real("partial_rotary_factor")
    # The sections of M-RoPE matter only to images, whose tokens have three different positions.
    for key in ("partial_rotary_factor", "mrope_section", "mrope_interleaved"):
        rope.pop(key, None)
    rotation = dataclasses.replace(settings.rotation(rope), share=share)
    linear, full = _linear_attention(settings), GatedAttention(rotation)
    kinds = {"linear_attention": linear, "full_attention": full}
    mixers = settings.mixers(kinds, last_of="full_attention_interval")
    return settings.llama(
        rotation=rotation, mixers=mixers, norm="offset", head_norms=True, **changes
    )


def _with_experts(settings: Settings) -> Decoder:
    settings.only(norm_topk_prob=True)
    hidden = settings.count("shared_expert_intermediate_size", most=LIMITS["hidden"])
    return _dense(settings, hidden=hidden, experts=settings.experts(has_shared=True))


_DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
}
FAMILIES = dict.fromkeys(("qwen3_5", "qwen3_5_text"), Family(_dense, _DEFAULTS))
FAMILIES |= dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), Family(_with_experts, _DEFAULTS))
