"""Qwen2, Qwen2.5, and Qwen3 with or without experts."""

from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.reading import ATTENTION, SLIDING, Family, Settings


def _window(settings: Settings) -> int | None:
    """Layers from `max_window_layers` on have one, if it is switched on."""
    is_on = settings.get("use_sliding_window") and settings.get("sliding_window") is not None
    if isinstance(kinds := settings.get("layer_types"), list):
        sliding = {kind == SLIDING for kind in kinds}
    else:
        first, layers = settings.real("max_window_layers", 28), settings.count("num_hidden_layers")
        sliding = {bool(is_on) and at >= first for at in (0, layers - 1)}
    if len(sliding) > 1:
        settings.missing.append("use_sliding_window in some layers only")
    return settings.count("sliding_window") if is_on and sliding == {True} else None


def _qwen2(settings: Settings) -> Decoder:
    return settings.llama(biases=("q", "k", "v"), window=_window(settings))


def _qwen3(settings: Settings) -> Decoder:
    biases = settings.biases(attention_bias=ATTENTION)
    return settings.llama(biases=biases, head_norms=True, window=_window(settings))


def _qwen3_moe(settings: Settings) -> Decoder:
    settings.only(use_sliding_window=False)
    return settings.llama(
        biases=settings.biases(attention_bias=ATTENTION),
        head_norms=True,
        experts=settings.experts(normalizes=bool(settings.get("norm_topk_prob"))),
        feed_forwards=settings.dense_or_experts(),
    )


_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
FAMILIES = {
    "qwen2": Family(_qwen2, _DEFAULTS),
    "qwen3": Family(_qwen3, _DEFAULTS | {"head_dim": 128}),
    "qwen3_moe": Family(_qwen3_moe, _DEFAULTS | {"num_key_value_heads": 4}),
}
