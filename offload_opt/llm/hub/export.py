"""Writes a tuned model as its source was, with the same keys and tokenizer, or its adapter.

An export signs its weights files, and the signature lists the other files that it wrote. Only those
are ever deleted. Files that are no part of a model, such as a README, are left alone.
"""

import collections
import copy
import dataclasses
import hashlib
import json
import pathlib
import shutil
import tempfile
from collections.abc import Collection, Iterator

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from offload_opt.llm import processes
from offload_opt.llm.console import InputError, is_leader
from offload_opt.llm.data.files import Json
from offload_opt.llm.hub import loading, pretrained, stored
from offload_opt.llm.hub.pretrained import ADAPTER, CONFIG, GENERATION, Pretrained
from offload_opt.llm.models import lora
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.tensors import HEAD
from offload_opt.llm.peft.writing import Adapter

SHARD_BYTES = 5 * 10**9
_Tensors = Iterator[tuple[str, np.ndarray]]
_AUTHOR = "offload_opt"
_USUAL_FILES = (CONFIG, GENERATION, *pretrained.TOKENIZER_FILES)
_BESIDE_THE_WEIGHTS = (ADAPTER, *_USUAL_FILES, f"{pretrained.NAMED_TEMPLATES}/*")
_NEVER_EXPORTED = ("tekken.json", "pytorch_model*.bin", "adapter_model.bin")
"""Transformers would read these in place of an export's files, or the other way round."""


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
        _earlier_export(folder, source, of_adapter=of_adapter)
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
            _write_json(draft / ADAPTER, adapter.config())
            contiguous = {key: np.ascontiguousarray(values) for key, values in tensors}
            _save(contiguous, draft / pretrained.ADAPTER_WEIGHTS, _signature(draft))
        else:
            _write_config(source, tuned, draft)
            _write_weights(tensors, draft)
        _replace(folder, draft, source)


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
    metadata = _signature(folder)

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


def _signature(draft: pathlib.Path) -> dict[str, str]:
    """The metadata for an export's weights, once its other files are in `draft`."""
    files = {name: _digest(draft / name) for name in _matching(draft, *_BESIDE_THE_WEIGHTS)}
    return {"format": "pt", "exported_by": _AUTHOR, "exported_files": json.dumps(files)}


def _earlier_export(folder: pathlib.Path, source: Pretrained, *, of_adapter: bool) -> list[str]:
    """Its files, with the weights last. Raises FileExistsError for a model's file of any other.

    A model and an adapter never replace each other.
    """
    weights = _matching(folder, "*.safetensors")
    written = {stored.INDEX} if weights else set()
    for name in weights:
        if (listed := _written_with(folder / name, source)) is None:
            raise FileExistsError(f"{folder} holds another model: no export wrote its {name}.")
        written |= listed
    others = _matching(folder, *_BESIDE_THE_WEIGHTS, stored.INDEX, *_NEVER_EXPORTED)
    for name in others:
        if name not in written and weights:
            raise FileExistsError(f"{folder / name} was added or changed after the export there.")
        if name not in written:
            raise FileExistsError(f"{folder} holds another model: no export wrote its {name}.")
    if weights and (pretrained.ADAPTER_WEIGHTS in weights) != of_adapter:
        raise FileExistsError(f"{folder} holds {'a whole model' if of_adapter else 'an adapter'}.")
    return others + weights


def _replace(folder: pathlib.Path, draft: pathlib.Path, source: Pretrained) -> None:
    """Moves the export in `draft` into `folder`, in place of an earlier one.

    The config goes first and comes last, so a mix of the two never loads. The signed weights go
    last and come first, so the next export recognizes whatever an interruption leaves.
    """
    of_adapter = (draft / ADAPTER).exists()
    for name in _earlier_export(folder, source, of_adapter=of_adapter):
        (folder / name).unlink()
    for name in reversed(_earlier_export(draft, source, of_adapter=of_adapter)):
        (folder / name).parent.mkdir(exist_ok=True)
        (draft / name).replace(folder / name)


def _matching(folder: pathlib.Path, *patterns: str) -> list[str]:
    names = []
    for pattern in patterns:
        names += sorted(path.relative_to(folder).as_posix() for path in folder.glob(pattern))
    return names


def _digest(path: pathlib.Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _written_with(weights: pathlib.Path, source: Pretrained) -> set[str] | None:
    """The files that are still as the export of `weights` wrote them. None if no export did."""
    try:
        with safe_open(weights, "numpy") as file:
            metadata, tensors = file.metadata() or {}, set(file.keys())
    except (OSError, SafetensorError):
        return None
    if metadata.get("exported_by") != _AUTHOR:
        return set(_USUAL_FILES) if _is_a_leafs_file(weights.name, tensors, source.model) else None
    if "exported_files" not in metadata:
        return {CONFIG, GENERATION, *_unlisted_copies(weights, source)}
    files = json.loads(metadata["exported_files"])
    return {name for name, digest in files.items() if _digest(weights.parent / name) == digest}


def _unlisted_copies(weights: pathlib.Path, source: Pretrained) -> Iterator[str]:
    """The tokenizer files of an export whose release signed its weights with no list.

    It wrote them before the weights. Copying a folder may lose that order, so a newer file also
    counts if the source has the same one.
    """
    originals = source.tokenizer_files()
    for name in _matching(weights.parent, *pretrained.TOKENIZER_FILES):
        path = weights.parent / name
        is_a_copy = name in originals and _digest(path) == _digest(originals[name])
        if is_a_copy or path.lstat().st_mtime_ns <= weights.stat().st_mtime_ns:
            yield name


def _is_a_leafs_file(name: str, tensors: set[str], model: Decoder) -> bool:
    """The first release signed nothing, but it alone put each leaf of a model in a file."""
    leaves = sorted(loading.tensors_by_leaf(model).items())
    for number, (_, own) in enumerate(leaves, 1):
        if name == f"model-{number:05}-of-{len(leaves):05}.safetensors":
            return tensors == {tensor.name for tensor in own}
    return False
