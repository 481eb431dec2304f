"""Gemma 3, whose layers attend to a window, except every sixth."""

import dataclasses
import math

from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.mixers import Attention
from offload_opt.llm.models.reading import ATTENTION, FULL, SLIDING, Family, Settings


def _read(settings: Settings) -> Decoder:
    settings.only(hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention=False)
    settings.only(attn_logit_softcapping=None, final_logit_softcapping=None)
    by_kind = Settings(settings.section("rope_parameters"))
    far = settings.rotation(by_kind.section(FULL) | settings.section("rope_scaling"))
    near = settings.rotation(by_kind.section(SLIDING), theta="rope_local_base_freq")
    window, scale = settings.count("sliding_window"), settings.real("query_pre_attn_scalar")
    scale = 1 / math.sqrt(scale or 1)
    kinds = {SLIDING: Attention(near, window, scale), FULL: Attention(far, None, scale)}
    model = settings.llama(
        rotation=far,
        window=window,
        mixers=settings.mixers(kinds, last_of="sliding_window_pattern"),
        biases=settings.biases(attention_bias=ATTENTION),
        activation="gelu",
        norm="offset",
        head_norms=True,
        output_norms=True,
    )
    return dataclasses.replace(model, embedding_scale=math.sqrt(model.width))


# The published configs with vision leave most of these out.
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
FAMILIES = dict.fromkeys(("gemma3", "gemma3_text"), Family(_read, _DEFAULTS))
