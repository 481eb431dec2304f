"""Writes a tuned model as its source was, with the same keys and tokenizer, or its adapter."""

import collections
import copy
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
from offload_opt.llm.hub import destination, loading, pretrained, stored
from offload_opt.llm.hub.pretrained import GENERATION, Pretrained
from offload_opt.llm.models import lora
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.tensors import HEAD
from offload_opt.llm.peft.writing import Adapter

SHARD_BYTES = 5 * 10**9
_Tensors = Iterator[tuple[str, np.ndarray]]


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


def write(source: Pretrained, tuned: Tuned, folder: pathlib.Path) -> None:
    """An earlier export stays whole until this one is.

    Raises OSError if the disk is full, or if another model has come into the folder meanwhile.
    Every process must call it, and process 0 writes.
    """
    with stored.opened(source) as weights, processes.failing_together():
        adapter = tuned.adapters and Adapter(weights, tuned.model, tuned.params, tuned.adapters)
        tensors = adapter.tensors() if adapter else _tensors(weights, tuned)
        try:
            if is_leader():
                _write_files(source, tuned, adapter, tensors, folder)
        finally:
            if processes.are_several():  # Each tensor takes them all, also after a failed write.
                for _ in tensors:
                    pass


def _write_files(
    source: Pretrained,
    tuned: Tuned,
    adapter: Adapter | None,
    tensors: _Tensors,
    folder: pathlib.Path,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        draft = pathlib.Path(name)
        _write_generation_config(source, tuned, draft)
        _write_tokenizer(source, tuned.template, draft)
        if adapter:
            _write_json(draft / pretrained.ADAPTER, adapter.config())
            contiguous = {key: np.ascontiguousarray(values) for key, values in tensors}
            _save(contiguous, draft / pretrained.ADAPTER_WEIGHTS, destination.signature(draft))
        else:
            _write_config(source, tuned, draft)
            _write_weights(tensors, draft)
        destination.replace(folder, draft, source)


def _write_json(path: pathlib.Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _write_config(source: Pretrained, tuned: Tuned, folder: pathlib.Path) -> None:
    config = copy.deepcopy(source.config)
    for section in pretrained.sections(config):
        # MXFP4 was unpacked, and a folder's copy of Transformers' code is not exported.
        for key in ("quantization_config", "auto_map"):
            section.pop(key, None)
        # Transformers 4 has the second name for it.
        for key in [key for key in ("dtype", "torch_dtype") if key in section] or ["dtype"]:
            section[key] = str(tuned.params["embed"].dtype)
        if tuned.model.tied != source.model.tied:
            section["tie_word_embeddings"] = tuned.model.tied
    _write_json(folder / pretrained.CONFIG, config)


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
        (folder / pretrained.TEMPLATE).write_text(template, "utf-8")
        path = folder / pretrained.TOKENIZER_CONFIG
        kept = pretrained.read_json(path) if path.exists() else {}
        _write_json(path, kept | {"chat_template": template})


def _tensors(weights: stored.Stored, tuned: Tuned) -> _Tensors:
    """Each of the source's, with its new values. One that is no parameter is copied."""
    parts = collections.defaultdict(list)
    for tensor in tuned.model.tensors():
        entry = weights.located[tensor.name]
        parts[entry.name].append((tensor, entry.part))
    stale_head = weights.located.get(HEAD) if tuned.model.tied else None
    for name, entry in weights.entries.items():
        if name in parts:
            values = np.empty(entry.shape, tuned.params["embed"].dtype)
            for tensor, index in parts[name]:
                values[index] = tensor.turned(loading.fetched(tuned.params, tensor))
            yield name, _as_exact_as_it_was(values, entry)
        elif entry is not stale_head:
            yield name, entry.read()


def _as_exact_as_it_was(values: np.ndarray, entry: stored.Entry) -> np.ndarray:
    """The source's own tensor, if all that changed it was the rounding when it was loaded."""
    if values.dtype == np.float32 or entry.dtype == "BF16":
        return values
    original = entry.read()
    return original if np.array_equal(original.astype(values.dtype), values) else values


def _save(tensors: dict[str, np.ndarray], path: pathlib.Path, metadata: dict[str, str]) -> None:
    try:
        save_file(tensors, path, metadata=metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    shutil.copymode(path.with_name(GENERATION), path)  # Safetensors lets only the owner read it.


def _write_weights(tensors: _Tensors, folder: pathlib.Path) -> None:
    """RAM holds one shard at a time.

    `huggingface_hub` can divide tensors among shards only if it knows their sizes beforehand. Here
    a tensor's type depends on whether it changed, so the shards get their names at the end.
    """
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
        (folder / "0").rename(folder / stored.WHOLE)
        return
    files: dict[str, Json] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    _write_json(folder / stored.INDEX, {"metadata": {"total_size": total}, "weight_map": files})
