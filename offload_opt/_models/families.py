"""Turns the settings of a Hugging Face `config.json` into a decoder, without Transformers."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal

from offload_opt._models import presets
from offload_opt._models.config import LIMITS, Norm
from offload_opt._models.decoder import Decoder
from offload_opt._models.rotation import KINDS, Rotation

Settings = Mapping[str, object]

_ATTENTION, _MLP = ("q", "k", "v", "out"), ("gate", "up", "down")
_ONLY = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
    "auto_map": None,
}
"""Settings for which the decoder has just this value."""
_ONLY_IN_ROPE = {"partial_rotary_factor": 1, "truncate": True}
_BOUNDS = LIMITS | {"window": 2**31 - 1}


@dataclasses.dataclass(frozen=True)
class Family:
    """How an architecture differs from Llama, and its defaults in Transformers."""

    is_exact: bool = False
    """Whether the decoder gives its logits. If not, it has only its parameters and matmuls."""
    tied: bool = False
    gated: bool = True
    norm: Norm = "rms"
    head_norms: bool = False
    output_norms: bool = False
    head_width: int | None = None
    biases: tuple[str, ...] = ()
    """The matrices that have one whatever the config says."""
    bias_switches: tuple[str, ...] = ("attention_bias", "mlp_bias")
    """The settings that give others one."""
    window: Literal["never", "always", "by layer"] = "never"
    """Where `sliding_window` applies."""


FAMILIES = {
    "llama": Family(is_exact=True),
    "mistral": Family(is_exact=True, bias_switches=(), window="always"),
    "qwen2": Family(is_exact=True, biases=("q", "k", "v"), bias_switches=(), window="by layer"),
    "qwen3": Family(
        is_exact=True,
        head_norms=True,
        head_width=128,
        bias_switches=("attention_bias",),
        window="by layer",
    ),
    "phi3": Family(),
    "granite": Family(),
    "smollm3": Family(tied=True),
    "olmo": Family(norm="bare"),
    "gemma": Family(tied=True, head_width=256),
    "gemma2": Family(tied=True, output_norms=True, head_width=256),
    "gemma3_text": Family(tied=True, output_norms=True, head_norms=True, head_width=256),
    "gpt_neox": Family(gated=False, norm="layer", biases=(*_ATTENTION, "up", "down")),
}
EXACT = tuple(name for name, family in FAMILIES.items() if family.is_exact)


def decoder(settings: Settings) -> Decoder:
    """With the model's parameters and matmuls. `not_implemented` says where its numbers differ."""
    if any(settings.get(key) for key in ("num_local_experts", "num_experts", "n_routed_experts")):
        raise ValueError(
            "mixtures of experts have no preset shape. Plan your own loss with --step."
        )
    if (kind := _kind(settings)) not in (known := ("gpt2", *FAMILIES)):
        raise ValueError(
            f"the parameters of model_type {kind!r:.40} cannot be counted. The known ones are "
            f"{', '.join(known)}. Plan your own loss with --step."
        )
    width = _count(settings, "width", "n_embd", "hidden_size")
    heads = _count(settings, "heads", "n_head", "num_attention_heads")
    layers = _count(settings, "layers", "n_layer", "num_hidden_layers")
    vocab = _count(settings, "vocab", "vocab_size")
    hidden = _count(settings, "hidden", "n_inner", "intermediate_size", default=4 * width)
    if kind == "gpt2":
        return dataclasses.replace(
            presets.gpt2(layers, width, heads, vocab, hidden),
            positions=_count(settings, "positions", "n_positions", default=1024),
            tied=bool(settings.get("tie_word_embeddings", True)),
        )
    family = FAMILIES[kind]
    kv_heads = _count(settings, "kv_heads", "num_key_value_heads", default=heads)
    has_head_width = settings.get("head_dim") is not None
    has_window = _sliding_layers(settings, family) == {True}
    return Decoder(
        *(layers, width, hidden, heads, kv_heads, vocab),
        head_width=_count(settings, "width", "head_dim") if has_head_width else family.head_width,
        tied=bool(settings.get("tie_word_embeddings", family.tied)),
        gated=family.gated,
        biases=_biases(settings, family),
        norm=family.norm,
        epsilon=_real("rms_norm_eps", settings.get("rms_norm_eps", 1e-6)),
        head_norms=family.head_norms,
        output_norms=family.output_norms,
        window=_count(settings, "window", "sliding_window", default=4096) if has_window else None,
        rotation=_rotation(settings),
    )


def not_implemented(settings: Settings) -> Iterator[str]:
    """Each setting under which the model's logits are not those of `decoder(settings)`."""
    if (kind := _kind(settings)) not in EXACT:
        yield f"model_type={kind!r:.40}"
        return
    for key, only in _ONLY.items():
        if settings.get(key) not in (None, only):
            yield f"{key}={settings[key]!r:.80}"
    yield from _not_implemented_in_rope(_rope(settings))
    if len(_sliding_layers(settings, FAMILIES[kind])) > 1:
        yield "use_sliding_window in some layers only"


def _kind(settings: Settings) -> str:
    return str(settings.get("model_type") or ("gpt2" if "n_embd" in settings else "llama"))


def _count(settings: Settings, meaning: str, *keys: str, default: int | None = None) -> int:
    """The first of `keys` that is set."""
    key = next((key for key in keys if settings.get(key) is not None), None)
    if key is None and default is None:
        raise ValueError(f"it has no {' or '.join(keys)}.")
    value = default if key is None else settings[key]
    if type(value) is not int or not 1 <= value <= _BOUNDS[meaning]:
        raise ValueError(
            f"{key or meaning} must be a whole number from 1 to {_BOUNDS[meaning]:,}, not "
            f"{value!r:.40}."
        )
    return value


def _real(key: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 1e30:
        raise ValueError(f"{key} must be a number, 0 or more, not {value!r:.40}.")
    return value


def _biases(settings: Settings, family: Family) -> tuple[str, ...]:
    names = list(family.biases)
    for switch, matrices in (("attention_bias", _ATTENTION), ("mlp_bias", _MLP)):
        if switch in family.bias_switches and settings.get(switch):
            names += matrices
    return tuple(dict.fromkeys(names))


def _sliding_layers(settings: Settings, family: Family) -> set[bool]:
    """Whether layers have a window. It holds both answers if they differ."""
    has_size = settings.get("sliding_window", 4096) is not None
    if family.window != "by layer":
        return {family.window == "always" and has_size}
    is_on = has_size and bool(settings.get("use_sliding_window"))
    if isinstance(kinds := settings.get("layer_types"), list):
        listed = {kind == "sliding_attention" for kind in kinds}
        return listed if is_on or len(listed) > 1 else {False}
    if not is_on:
        return {False}
    first = _real("max_window_layers", settings.get("max_window_layers", 28))
    return {at >= first for at in range(_count(settings, "layers", "num_hidden_layers"))}


def _rope(settings: Settings) -> dict[str, object]:
    """As Transformers 5 keeps them. Version 4 had `rope_theta` beside a `rope_scaling`."""
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise ValueError(f"its RoPE settings must be a JSON object, not {given!r:.40}.")
    rope = {"rope_theta": settings.get("rope_theta"), "rope_type": given.get("type")} | given
    if rope["rope_type"] in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", settings.get("max_position_embeddings"))
    return {key: value for key, value in rope.items() if value is not None and key != "type"}


def _not_implemented_in_rope(rope: Settings) -> Iterator[str]:
    fields = {field.name for field in dataclasses.fields(Rotation)}
    for key, value in rope.items():
        is_known = value in KINDS if key == "rope_type" else key in fields
        if not is_known and value != _ONLY_IN_ROPE.get(key):
            yield f"RoPE with {key}={value!r:.80}"


def _rotation(settings: Settings) -> Rotation:
    """Any kind that is not implemented costs what the plain one does, which stands in for it."""
    rope = _rope(settings)
    if any(_not_implemented_in_rope(rope)):
        return Rotation()
    rotation = Rotation(rope_type=str(rope.pop("rope_type", "default")))
    numbers = {key: _real(key, value) for key, value in rope.items() if key not in _ONLY_IN_ROPE}
    return dataclasses.replace(rotation, **numbers)
