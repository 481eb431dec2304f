"""The folder that an export goes to, and what in it an export may replace.

An export signs its weights files, and the signature lists the other files that it wrote. Only those
are ever deleted. Files that are no part of a model, such as a README, are left alone.
"""

import hashlib
import json
import pathlib
from collections.abc import Iterator

from safetensors import SafetensorError, safe_open

from offload_opt.llm.hub import loading
from offload_opt.llm.hub.pretrained import (
    ADAPTER,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION,
    NAMED_TEMPLATES,
    TOKENIZER_FILES,
    Pretrained,
)
from offload_opt.llm.hub.stored import INDEX
from offload_opt.llm.models.decoder import Decoder

_AUTHOR = "offload_opt"
_USUAL_FILES = (CONFIG, GENERATION, *TOKENIZER_FILES)
_BESIDE_THE_WEIGHTS = (ADAPTER, *_USUAL_FILES, f"{NAMED_TEMPLATES}/*")
_NEVER_EXPORTED = ("tekken.json", "pytorch_model*.bin", "adapter_model.bin")
"""Transformers would read these in place of an export's files, or the other way round."""


def signature(draft: pathlib.Path) -> dict[str, str]:
    """The metadata for an export's weights, once its other files are in `draft`."""
    files = {name: _digest(draft / name) for name in _matching(draft, *_BESIDE_THE_WEIGHTS)}
    return {"format": "pt", "exported_by": _AUTHOR, "exported_files": json.dumps(files)}


def earlier_export(folder: pathlib.Path, source: Pretrained, *, of_adapter: bool) -> list[str]:
    """Its files, with the weights last. Raises FileExistsError for a model's file of any other.

    A model and an adapter never replace each other.
    """
    weights = _matching(folder, "*.safetensors")
    written = {INDEX} if weights else set()
    for name in weights:
        if (listed := _written_with(folder / name, source)) is None:
            raise FileExistsError(f"{folder} holds another model: no export wrote its {name}.")
        written |= listed
    others = _matching(folder, *_BESIDE_THE_WEIGHTS, INDEX, *_NEVER_EXPORTED)
    for name in others:
        if name not in written and weights:
            raise FileExistsError(f"{folder / name} was added or changed after the export there.")
        if name not in written:
            raise FileExistsError(f"{folder} holds another model: no export wrote its {name}.")
    if weights and (ADAPTER_WEIGHTS in weights) != of_adapter:
        raise FileExistsError(f"{folder} holds {'a whole model' if of_adapter else 'an adapter'}.")
    return others + weights


def replace(folder: pathlib.Path, draft: pathlib.Path, source: Pretrained) -> None:
    """Moves the export in `draft` into `folder`, in place of an earlier one.

    The config goes first and comes last, so a mix of the two never loads. The signed weights go
    last and come first, so the next export recognizes whatever an interruption leaves.
    """
    of_adapter = (draft / ADAPTER).exists()
    for name in earlier_export(folder, source, of_adapter=of_adapter):
        (folder / name).unlink()
    for name in reversed(earlier_export(draft, source, of_adapter=of_adapter)):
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
    for name in _matching(weights.parent, *TOKENIZER_FILES):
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
