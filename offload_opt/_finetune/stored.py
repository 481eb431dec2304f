"""The tensors in a model's safetensors files, under the names that a `Decoder` gives them."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from offload_opt._compat import Shape
from offload_opt._finetune import pretrained
from offload_opt._finetune.console import InputError
from offload_opt._finetune.pretrained import Pretrained
from offload_opt._models.tensors import EMBEDDING, HEAD

INDEX, WHOLE = "model.safetensors.index.json", "model.safetensors"
_BESIDE_THE_TEXT = re.compile(
    r"(model\.(language_model\.)?)?(vision_tower|multi_modal_projector|visual|mtp)\."
)
"""Vision, and the layers that predict several tokens at once. An export copies them."""
_TEXT_PREFIXES = {"model.language_model.": "model.", "language_model.": ""}
_FUSED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj")
"""One tensor for all of a layer's experts, with the gate's rows before the others."""


class Location(NamedTuple):
    """A part of a stored tensor."""

    name: str
    part: tuple[int | slice, ...] = ()


class Stored:
    def __init__(self, model: str, files: dict[str, safe_open]) -> None:
        self.model, self._files = model, files
        self.locations = dict(self._located())
        if EMBEDDING not in self.locations and HEAD in self.locations:
            # Of two tensors that share their memory, safetensors keeps either one.
            self.locations[EMBEDDING] = self.locations.pop(HEAD)

    def __iter__(self) -> Iterator[str]:
        """The names in the files."""
        return iter(self._files)

    def dtype(self, location: Location) -> str:
        return self._files[location.name].get_slice(location.name).get_dtype()

    def shape(self, location: Location) -> Shape:
        whole = self._files[location.name].get_slice(location.name).get_shape()
        return np.broadcast_to(0, whole)[location.part].shape

    def read(self, location: Location) -> np.ndarray:
        file = self._files[location.name]
        if location.part:
            return file.get_slice(location.name)[location.part]
        return file.get_tensor(location.name)

    def has_own_head(self) -> bool:
        """Whether it stores a head that is not a copy of the embedding."""
        if HEAD not in self.locations:
            return False
        head, embedding = (self.read(self.locations[name]) for name in (HEAD, EMBEDDING))
        return not np.array_equal(head, embedding)

    def fingerprint(self) -> str:
        """Of each tensor's first row, which any training changes."""
        found = hashlib.sha256()
        for name in sorted(self._files):
            if len(shape := self.shape(Location(name))) == 2 and all(shape):
                found.update(self.read(Location(name, (0,))).tobytes())
        return found.hexdigest()

    def _located(self) -> Iterator[tuple[str, Location]]:
        for name in self._files:
            if _BESIDE_THE_TEXT.match(name):
                continue
            prefix = next((x for x in _TEXT_PREFIXES if name.startswith(x)), "")
            ours = _TEXT_PREFIXES.get(prefix, "") + name.removeprefix(prefix)
            shape = self.shape(Location(name))
            if not (fused := _FUSED.fullmatch(ours)) or len(shape) != 3:
                yield ours, Location(name)
                continue
            matrices = fused[2].split("_")
            rows = shape[1] // len(matrices)
            for expert, (at, matrix) in itertools.product(range(shape[0]), enumerate(matrices)):
                index = expert, slice(at * rows, (at + 1) * rows)
                yield f"{fused[1]}.{expert}.{matrix}_proj.weight", Location(name, index)


@contextlib.contextmanager
def opened(source: Pretrained) -> Iterator[Stored]:
    """Downloads the files if need be."""
    with contextlib.ExitStack() as stack:
        files = {}
        for name in _file_names(source):
            if not (path := source.find(name)):
                raise InputError(f"{source.name} lacks {name}, which {INDEX} lists.")
            try:
                file = stack.enter_context(safe_open(path, "numpy"))
            except SafetensorError as error:
                raise InputError(f"{path} is damaged ({error}). Download it again.") from None
            files |= dict.fromkeys(file.keys(), file)
        yield Stored(source.name, files)


def _file_names(source: Pretrained) -> list[str]:
    if source.find(WHOLE):
        return [WHOLE]
    if not (index := source.find(INDEX)):
        raise InputError(f"{source.name} has no {WHOLE}. Save its weights with Transformers.")
    listed = pretrained.read_json(index).get("weight_map")
    return sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
