"""Writes a tuned model as its source was, with the same keys and tokenizer, or its adapter."""

import collections
import dataclasses
import json
import pathlib
import shutil
import tempfile
from collections.abc import Collection, Iterator

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from offload_opt.llm import processes
from offload_opt.llm.console import InputError, is_leader
from offload_opt.llm.data.files import Json
from offload_opt.llm.hub import destination, loading, pretrained
from offload_opt.llm.hub.pretrained import (
    ADAPTER,
    GENERATION,
    TEMPLATE,
    TOKENIZER_CONFIG,
    Pretrained,
)
from offload_opt.llm.hub.repository import CONFIG
from offload_opt.llm.hub.stored import INDEX, WHOLE, Location, Stored
from offload_opt.llm.models import lora
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.tensors import HEAD
from offload_opt.llm.peft.modules import WEIGHTS as ADAPTER_WEIGHTS
from offload_opt.llm.peft.writing import Adapter

SHARD_BYTES = 5 * 10**9


@dataclasses.dataclass(frozen=True)
class Tuned:
    model: Decoder
    params: PyTree
    """With any adapters merged in, unless it is they that are exported."""
    stop_tokens: Collection[int] = ()
    """Those that it learned to end with."""
    template: str | None = None
    """The chat template that it learned, if that is not its source's."""
    adapters: lora.Options | None = None
    """With these, the adapters in `params` are written in place of the model."""


def prepare(source: Pretrained, folder: pathlib.Path, *, of_adapter: bool = False) -> None:
    """Refuses, before training, a folder in which an export would damage or hide a model."""
    advice = f"Choose a new folder for {'--export-adapter' if of_adapter else '--export'}."
    folder.mkdir(parents=True, exist_ok=True)
    if folder.resolve() == source.files.path.resolve():
        raise InputError(f"{folder} holds the model to be tuned. {advice}")
    try:
        destination.earlier_export(folder, source, of_adapter=of_adapter)
    except FileExistsError as error:
        raise InputError(f"{error} {advice}") from None
    # Whatever cannot be fetched or read should fail now, and not after the training.
    source.generation_config()
    source.tokenizer_files()


def write(source: Pretrained, stored: Stored, tuned: Tuned, folder: pathlib.Path) -> None:
    """An earlier export stays whole until this one is.

    Raises OSError if the disk is full, or if another model has come into the folder meanwhile.
    Every process must call it, and process 0 writes.
    """
    adapter = tuned.adapters and Adapter(source, stored, tuned.model, tuned.params, tuned.adapters)
    tensors = adapter.tensors() if adapter else _tensors(stored, tuned)
    with processes.failing_together():
        try:
            if is_leader():
                _write_whole(source, tuned, adapter, tensors, folder)
        finally:
            if processes.are_several():  # Each tensor takes them all, also after a failed write.
                for _ in tensors:
                    pass


def _write_whole(
    source: Pretrained,
    tuned: Tuned,
    adapter: Adapter | None,
    tensors: Iterator[tuple[str, np.ndarray]],
    folder: pathlib.Path,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        draft = pathlib.Path(name)
        _write_generation_config(source, tuned, draft)
        _write_tokenizer(source, tuned.template, draft)
        if adapter:
            _write_json(draft / ADAPTER, adapter.config())
            contiguous = {key: np.ascontiguousarray(values) for key, values in tensors}
            _save(contiguous, draft / ADAPTER_WEIGHTS, destination.signature(draft))
        else:
            _write_config(source, tuned, draft)
            _write_weights(tensors, draft)
        destination.replace(folder, draft, source)


def _write_json(path: pathlib.Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _write_config(source: Pretrained, tuned: Tuned, folder: pathlib.Path) -> None:
    config: dict[str, Json] = json.loads(json.dumps(source.config))
    for section in pretrained.sections(config):
        # MXFP4 was unpacked, and a folder's copy of Transformers' code is not exported.
        for key in ("quantization_config", "auto_map"):
            section.pop(key, None)
        # Transformers 4 has the second name for it.
        for key in [key for key in ("dtype", "torch_dtype") if key in section] or ["dtype"]:
            section[key] = str(tuned.params["embed"].dtype)
        if tuned.model.tied != source.model.tied:
            section["tie_word_embeddings"] = tuned.model.tied
    _write_json(folder / CONFIG, config)


def _write_generation_config(source: Pretrained, tuned: Tuned, folder: pathlib.Path) -> None:
    generation, ends = source.generation_config(), source.ends()
    if new := [token for token in sorted(tuned.stop_tokens) if token not in ends]:
        generation["eos_token_id"] = [*new, *ends]
    generation.pop("_from_model_config", None)  # Or Transformers may make it afresh from that.
    _write_json(folder / GENERATION, generation)


def _write_tokenizer(source: Pretrained, template: str | None, folder: pathlib.Path) -> None:
    """Copies of the files, since Transformers 4 cannot read all that version 5 saves."""
    for name, path in source.tokenizer_files().items():
        # Any of the source's templates could be picked in place of the one that was learned.
        if template is None or "chat_template" not in name:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    if template is not None:
        (folder / TEMPLATE).write_text(template, "utf-8")
        path = folder / TOKENIZER_CONFIG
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
                values[index] = tensor.turned(loading.fetched(tensor.leaf(tuned.params), tensor))
            yield name, _as_exact_as_it_was(values, stored, Location(name))
        elif Location(name) != stale_head:
            yield name, stored.read(Location(name))


def _as_exact_as_it_was(values: np.ndarray, stored: Stored, location: Location) -> np.ndarray:
    """The source's own tensor, if all that changed it was the rounding when it was loaded."""
    if values.dtype == np.float32 or stored.dtype(location) == "BF16":
        return values
    original = stored.read(location)
    return original if np.array_equal(original.astype(values.dtype), values) else values


def _save(tensors: dict[str, np.ndarray], path: pathlib.Path, metadata: dict[str, str]) -> None:
    try:
        save_file(tensors, path, metadata=metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    shutil.copymode(path.with_name(GENERATION), path)  # Safetensors lets only the owner read it.


def _write_weights(tensors: Iterator[tuple[str, np.ndarray]], folder: pathlib.Path) -> None:
    """RAM holds one shard at a time."""
    shards: list[list[str]] = []
    held, total = dict[str, np.ndarray](), 0
    metadata = destination.signature(folder)

    def flush() -> None:
        _save(held, folder / str(len(shards)), metadata)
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
