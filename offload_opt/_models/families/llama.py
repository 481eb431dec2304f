"""Llama, which SmolLM2 also is, and Mistral."""

from offload_opt._models.decoder import Decoder
from offload_opt._models.reading import ATTENTION, MLP, Family, Settings


def _llama(settings: Settings) -> Decoder:
    return settings.llama(biases=settings.biases(attention_bias=ATTENTION, mlp_bias=MLP))


def _mistral(settings: Settings) -> Decoder:
    has_window = settings.get("sliding_window") is not None
    return settings.llama(window=settings.count("sliding_window") if has_window else None)


_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 2**17}
FAMILIES = {"llama": Family(_llama), "mistral": Family(_mistral, _MISTRAL)}
