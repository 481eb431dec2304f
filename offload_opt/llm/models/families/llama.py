"""Llama, which SmolLM2 also is, and Mistral."""

from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.mixers import Attention
from offload_opt.llm.models.reading import ATTENTION, FULL, MLP, SLIDING, Family, Settings


def _llama(settings: Settings) -> Decoder:
    return settings.llama(biases=settings.biases(attention_bias=ATTENTION, mlp_bias=MLP))


def _mistral(settings: Settings) -> Decoder:
    window = settings.count_or_zero("sliding_window") or None
    if settings.get("layer_types") is None:
        return settings.llama(window=window)
    rotation = settings.rotation()
    kinds = {SLIDING: Attention(rotation, window), FULL: Attention(rotation)}
    return settings.llama(window=window, mixers=settings.mixers(kinds))


_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 2**17}
FAMILIES = {"llama": Family(_llama), "mistral": Family(_mistral, _MISTRAL)}
