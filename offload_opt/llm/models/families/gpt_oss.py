"""gpt-oss. Every other layer attends to a window, and each has sinks and experts with biases."""

import dataclasses

from offload_opt.llm.models.aliases import Shapes
from offload_opt.llm.models.config import Clamped, Config
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.mixers import SINKS, Attention
from offload_opt.llm.models.reading import ATTENTION, FULL, SLIDING, Family, Settings


@dataclasses.dataclass(frozen=True)
class AttentionWithSinks(Attention):
    def shapes(self, config: Config) -> Shapes:
        return super().shapes(config) | {SINKS: (config.heads,)}

    def names(self) -> dict[str, str]:
        return super().names() | {SINKS: "self_attn.sinks"}


def _read(settings: Settings) -> Decoder:
    if settings.section("quantization_config").get("quant_method") == "mxfp4":
        settings.forget("quantization_config")  # The experts are unpacked as they are loaded.
    settings.only(partial_rotary_factor=1)
    rotation, window = settings.rotation(settings.rope() or _ROPE), settings.count("sliding_window")
    kinds = {SLIDING: AttentionWithSinks(rotation, window), FULL: AttentionWithSinks(rotation)}
    experts = settings.experts(
        biased=True,
        clamped=Clamped(settings.real("swiglu_limit"), settings.real("swiglu_alpha")),
        modules=("mlp.router", "mlp.experts"),
        interleaved=True,
    )
    return settings.llama(
        rotation=rotation,
        window=window,
        mixers=settings.mixers(kinds, last_of=2),
        biases=settings.biases(attention_bias=ATTENTION),
        experts=experts,
    )


_ROPE: dict[str, object] = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "max_position_embeddings": 131_072,
    "sliding_window": 128,
    "rope_theta": 150_000.0,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}
FAMILIES = {"gpt_oss": Family(_read, _DEFAULTS)}
