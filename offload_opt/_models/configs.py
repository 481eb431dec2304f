"""Finds a model to plan for: a preset, or a Hugging Face `config.json`, here or on the Hub."""

import dataclasses
import json
import pathlib
import re
from typing import Any

from offload_opt._models.models import LIMITS, PRESETS, Transformer, gpt2

_CONFIG_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class _Family:
    """How an architecture's parameters differ from Llama's, and its defaults in Transformers."""

    tied: bool = False
    gated: bool = True
    norms: int = 2
    """Vectors of the model's width in a layer's norms."""
    head_norms: bool = False
    biases: str = ""
    """The projections that have one whatever the config says."""
    head_width: int | None = None


_FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "phi3", "granite"), _Family()),
    "smollm3": _Family(tied=True),
    "olmo": _Family(norms=0),
    "qwen2": _Family(biases="qkv"),
    "qwen3": _Family(head_norms=True, head_width=128),
    "gemma": _Family(tied=True, head_width=256),
    "gemma2": _Family(tied=True, norms=4, head_width=256),
    "gemma3_text": _Family(tied=True, norms=4, head_norms=True, head_width=256),
    "gpt_neox": _Family(gated=False, norms=4, biases="qkvom"),
}


def find(name: str) -> Transformer:
    """A preset, a `config.json`, a folder that holds one, or an id on the Hub."""
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    path = pathlib.Path(name).expanduser()
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.json)", name) and not path.exists():
        path = _download(name)
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise ValueError(
            f"Unknown model {name!r}. Give a Hugging Face id, the path of a config.json, or one "
            f"of {', '.join(PRESETS)}."
        )
    if path.stat().st_size > _CONFIG_BYTES:
        raise ValueError(f"{path} is larger than 1 MiB, so it is not a model's config.json.")
    try:
        return _from_config(json.loads(path.read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _download(name: str) -> pathlib.Path:
    try:
        import huggingface_hub
    except ImportError:
        raise ModuleNotFoundError(
            f"{name} is not a path here. To read it from the Hub: pip install huggingface_hub."
        ) from None
    try:
        return pathlib.Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:
        raise ValueError(
            f"{name} is not a path here, and the Hub did not give its config.json "
            f"({type(error).__name__}). Check the id, and for a gated model run `hf auth login`."
        ) from None


def _from_config(config: Any) -> Transformer:
    if not isinstance(config, dict):
        raise ValueError("it must hold one JSON object.")
    if any(config.get(key) for key in ("num_local_experts", "num_experts", "n_routed_experts")):
        raise ValueError(
            "mixtures of experts have no preset shape. Plan your own loss with --step."
        )
    kind = str(config.get("model_type") or ("gpt2" if "n_embd" in config else "llama"))
    if kind not in (known := ("gpt2", *_FAMILIES)):
        raise ValueError(
            f"the parameters of model_type {kind!r:.40} cannot be counted. The known ones are "
            f"{', '.join(known)}. Plan your own loss with --step."
        )

    def number(meaning: str, *keys: str, default: int | None = None) -> int:
        key = next((key for key in keys if config.get(key) is not None), None)
        if key is None and default is None:
            raise ValueError(f"it has no {' or '.join(keys)}.")
        value = default if key is None else config[key]
        if type(value) is not int or not 1 <= value <= LIMITS[meaning]:
            raise ValueError(
                f"{key or meaning} must be a whole number from 1 to {LIMITS[meaning]:,}, not "
                f"{value!r:.40}."
            )
        return value

    width = number("width", "n_embd", "hidden_size")
    heads = number("heads", "n_head", "num_attention_heads")
    layers, vocab = number("layers", "n_layer", "num_hidden_layers"), number("vocab", "vocab_size")
    hidden = number("hidden", "n_inner", "intermediate_size", default=4 * width)
    if kind == "gpt2":
        return dataclasses.replace(
            gpt2(layers, width, heads, vocab, hidden),
            positions=number("positions", "n_positions", default=1024),
            tied=bool(config.get("tie_word_embeddings", True)),
        )
    family, kv_heads = _FAMILIES[kind], number("kv_heads", "num_key_value_heads", default=heads)
    given = number("width", "head_dim") if config.get("head_dim") is not None else family.head_width
    head = given or width // heads
    sizes = {"q": head * heads, "k": head * kv_heads, "v": head * kv_heads, "o": width}
    sizes["m"] = (1 + family.gated) * hidden + width
    biases = family.biases + "qkvo" * bool(config.get("attention_bias"))
    biases += "m" * bool(config.get("mlp_bias"))
    vectors = sum(sizes[name] for name in set(biases)) + 2 * head * family.head_norms
    return Transformer(
        *(layers, width, hidden, heads, kv_heads, vocab),
        positions=0,
        gated=family.gated,
        tied=bool(config.get("tie_word_embeddings", family.tied)),
        head_width=given,
        vectors=vectors + max(family.norms - 2, 0) * width,
    )
