"""Finds a Hugging Face model's files, and reads its configuration and its tokenizer."""

import json
import os
import pathlib
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from offload_opt._models import families
from offload_opt._models.decoder import Decoder
from recipes.data import InputError

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # We need no PyTorch.
from transformers import AutoConfig, AutoTokenizer


def _line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def find(name: str, file: str) -> pathlib.Path | None:
    """A file of a folder or of a model on the Hub. None if it has no such file."""
    if pathlib.Path(name).is_dir():
        path = pathlib.Path(name, file)
        return path if path.is_file() else None
    try:
        return pathlib.Path(hf_hub_download(name, file))
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and file != "config.json":
            return None
        raise InputError(
            f"{name} is not a folder, and the Hub did not give its {file}: {_line(error)}\n"
            "Check the name. For a gated model, run `hf auth login`."
        ) from None


def read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def settings(name: str) -> Any:
    """Transformers' own reading of `config.json`, which fills in each family's defaults."""
    if not (path := find(name, "config.json")):
        raise InputError(f"{name} has no config.json. Give a model's folder or its id on the Hub.")
    given = read_json(path)
    classes = given.get("architectures") or ["ForCausalLM"]
    if given.get("model_type") not in families.EXACT or not str(classes[0]).endswith("ForCausalLM"):
        raise InputError(
            f"{name} has model_type {given.get('model_type')!r} and architectures {classes}. This "
            f"recipe loads causal language models of the types {', '.join(families.EXACT)}. For "
            "GPT-2, use recipes/finetune_gpt2.py."
        )
    _require_implemented(name, given)
    try:
        return AutoConfig.for_model(**given)
    except Exception as error:
        raise InputError(f"{path} is not a valid configuration: {_line(error)}") from None


def _require_implemented(name: str, given: families.Settings) -> None:
    try:
        missing = next(families.not_implemented(given), None)
    except ValueError as error:
        raise InputError(f"{name} has no valid configuration: {error}") from None
    if missing:
        raise InputError(f"{name} has {missing}, which is not implemented.")


def decoder(found: Any) -> Decoder:
    """From what `settings` gave."""
    _require_implemented("The model", filled_in := found.to_dict())
    try:
        return families.decoder(filled_in)
    except ValueError as error:
        raise InputError(f"The model's config.json cannot be used: {error}") from None


def tokenizer(name: str, found: Any) -> Any:
    if not find(name, "tokenizer.json"):
        raise InputError(f"{name} has no tokenizer.json. Save its tokenizer with Transformers.")
    try:
        read: Any = AutoTokenizer.from_pretrained(name, config=found, trust_remote_code=False)
    except Exception as error:
        raise InputError(
            f"Cannot read the tokenizer of {name}: {_line(error)}\nIts files must be UTF-8, with "
            "no byte order mark."
        ) from None
    if len(read) > found.vocab_size:
        raise InputError(f"{name}'s tokenizer has {len(read)} tokens, and its model fewer.")
    return read
