"""Writes a tuned model as its source was: the same tensors, the same keys, the same tokenizer."""

import collections
import dataclasses
import json
import pathlib
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from offload_opt._compat import DEVICE_KIND
from offload_opt._finetune import pretrained
from offload_opt._finetune.console import InputError
from offload_opt._finetune.data.files import Json
from offload_opt._finetune.pretrained import Pretrained
from offload_opt._finetune.stored import INDEX, WHOLE, Location, Stored
from offload_opt._flat import PyTree
from offload_opt._models import lora
from offload_opt._models.decoder import Decoder
from offload_opt._models.tensors import HEAD, Tensor

SHARD_BYTES = 5 * 10**9
_METADATA = {"format": "pt", "exported_by": "offload_opt"}
_TEMPLATE = "chat_template.jinja"
_COPIED = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", _TEMPLATE, "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)


@dataclasses.dataclass(frozen=True)
class Tuned:
    model: Decoder
    params: PyTree
    adapters: PyTree = None
    stop_tokens: Collection[int] = ()
    """Those that it learned to end with."""
    template: str | None = None
    """The chat template that it learned, if that is not its source's."""


def prepare(source: Pretrained, folder: pathlib.Path) -> None:
    """Refuses, before training, a folder in which an export would damage or hide a model."""
    folder.mkdir(parents=True, exist_ok=True)
    leaves = len(jax.tree.leaves(source.model.parameters()))
    is_source = folder.resolve() == pathlib.Path(source.name).resolve()
    weights = list(folder.glob("*.safetensors"))
    has_a_model = weights or any((folder / name).exists() for name in ("config.json", *_COPIED))
    is_ours = weights and all(_is_an_export(path, leaves) for path in weights)
    if is_source or (has_a_model and not is_ours):
        raise InputError(f"{folder} holds another model. Choose a new folder for --export.")
    _generation_config(source)


def _generation_config(source: Pretrained) -> dict[str, Json]:
    path = source.find("generation_config.json")
    return pretrained.read_json(path) if path else {}


def _is_an_export(path: pathlib.Path, leaves: int) -> bool:
    # The first release wrote a file for each leaf, and did not sign them.
    if re.fullmatch(rf"model-\d{{5}}-of-{leaves:05}\.safetensors", path.name):
        return True
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() == _METADATA
    except SafetensorError:
        return False


def write(source: Pretrained, stored: Stored, tuned: Tuned, folder: pathlib.Path) -> None:
    """An earlier export stays whole until this one is. Raises OSError if the disk is full."""
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        draft = pathlib.Path(name)
        _write_configs(source, tuned, draft)
        _write_tokenizer(source, tuned.template, draft)
        _write_weights(_tensors(stored, tuned), draft)
        for outdated in (*(folder / x for x in (INDEX, *_COPIED)), *folder.glob("*.safetensors")):
            outdated.unlink(missing_ok=True)
        for path in draft.iterdir():
            path.replace(folder / path.name)


def _write_json(path: pathlib.Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _write_configs(source: Pretrained, tuned: Tuned, folder: pathlib.Path) -> None:
    config: dict[str, Json] = json.loads(json.dumps(source.config))
    text = config.get("text_config")
    sections = [config, text] if isinstance(text, dict) else [config]
    for section in sections:
        # Transformers 4 has the second name for it.
        for key in [key for key in ("dtype", "torch_dtype") if key in section] or ["dtype"]:
            section[key] = str(tuned.params["embed"].dtype)
        if tuned.model.tied != source.model.tied:
            section["tie_word_embeddings"] = tuned.model.tied
    _write_json(folder / "config.json", config)

    generation = _generation_config(source)
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        given = [section[key] for section in sections if section.get(key) is not None]
        if given and generation.get(key) is None:
            generation[key] = given[0]
    old = generation.get("eos_token_id")
    ends: list[Json] = old if isinstance(old, list) else [] if old is None else [old]
    if new := [token for token in sorted(tuned.stop_tokens) if token not in ends]:
        generation["eos_token_id"] = [*new, *ends]
    generation.pop("_from_model_config", None)  # Or Transformers may make it afresh from that.
    _write_json(folder / "generation_config.json", generation)


def _write_tokenizer(source: Pretrained, template: str | None, folder: pathlib.Path) -> None:
    """Copies of the files, since Transformers 4 cannot read all that version 5 saves."""
    for name in _COPIED:
        if path := source.find(name):
            shutil.copyfile(path, folder / name)
    if template is not None:
        (folder / _TEMPLATE).write_text(template, "utf-8")
        (folder / "chat_template.json").unlink(missing_ok=True)
        path = folder / "tokenizer_config.json"
        kept = pretrained.read_json(path) if path.exists() else {}
        _write_json(path, kept | {"chat_template": template})


def _tensors(stored: Stored, tuned: Tuned) -> Iterator[tuple[str, np.ndarray]]:
    """Each of the source's, with its new values. One that is no parameter is copied."""
    parts = collections.defaultdict(list)
    for tensor in tuned.model.tensors():
        location = stored.locations[tensor.name]
        parts[location.name].append((tensor, location.part))
    stale_head = stored.locations.get(HEAD) if tuned.model.tied else None
    for name in stored:
        if name in parts:
            values = np.empty(stored.shape(Location(name)), tuned.params["embed"].dtype)
            for tensor, index in parts[name]:
                values[index] = tensor.turned(_weight(tensor, tuned))
            yield name, values
        elif Location(name) != stale_head:
            yield name, stored.read(Location(name))


def _weight(tensor: Tensor, tuned: Tuned) -> np.ndarray:
    leaf: jax.Array = tensor.leaf(tuned.params)
    if leaf.sharding.memory_kind == DEVICE_KIND:
        part = np.asarray(leaf[tensor.index])  # NumPy would keep a copy of the whole leaf.
    else:
        shards = {x.index[-1].start or 0: x.data for x in leaf.addressable_shards}
        views = [np.asarray(shards[start])[tensor.index] for start in sorted(shards)]
        part = np.concatenate(views, axis=-1)
    weight = part[tuple(map(slice, tensor.shape))]
    return lora.merged(tensor, weight, tuned.adapters) if tuned.adapters else weight


def _write_weights(tensors: Iterator[tuple[str, np.ndarray]], folder: pathlib.Path) -> None:
    """RAM holds one shard at a time."""
    shards: list[list[str]] = []
    held, total = dict[str, np.ndarray](), 0

    def flush() -> None:
        path = folder / str(len(shards))
        try:
            save_file(held, path, metadata=_METADATA)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        shutil.copymode(folder / "config.json", path)  # Safetensors lets only the owner read it.
        shards.append(list(held))
        held.clear()

    for name, values in tensors:
        if held and sum(x.nbytes for x in held.values()) + values.nbytes > SHARD_BYTES:
            flush()
        held[name], total = values, total + values.nbytes
    flush()
    if len(shards) == 1:
        (folder / "0").rename(folder / WHOLE)
        return
    files: dict[str, Json] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})
