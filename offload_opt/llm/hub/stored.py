"""The tensors in a model's safetensors files, under the names that a `Decoder` gives them."""

import concurrent.futures
import contextlib
import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from offload_opt.llm.console import InputError
from offload_opt.llm.hub import mxfp4, pretrained
from offload_opt.llm.hub.pretrained import Pretrained
from offload_opt.llm.models.aliases import Shape
from offload_opt.llm.models.tensors import EMBEDDING, HEAD, Tensor

INDEX, WHOLE = "model.safetensors.index.json", "model.safetensors"
_READABLE = re.compile(r"BF16|F(16|32|64)|[IU]\d+|BOOL")
_HASHING_THREADS = 4
_BESIDE_THE_TEXT = re.compile(
    r"(model\.(language_model\.)?)?(mtp|visual|multi_modal_projector|vision_embedder"
    r"|(vision|audio)_tower|embed_(vision|audio))\."
)
"""Vision, audio, and the layers that predict several tokens at once. An export copies them."""
_TEXT_PREFIXES = {"model.language_model.": "model.", "language_model.": ""}


class Location(NamedTuple):
    """A part of a stored tensor."""

    name: str
    part: tuple[int | slice, ...] = ()


class Stored:
    def __init__(self, source: Pretrained, files: dict[str, safe_open]) -> None:
        self.model, self._revision, self._files = source.name, source.revision, files
        self._packed: dict[str, Shape] = {}
        for name in files:
            if not _READABLE.fullmatch(dtype := self.dtype(Location(name))):
                raise InputError(
                    f"{self.model} is quantized: {name} is {dtype}. Give the model that it was "
                    "made from, in F32, F16 or BF16."
                )
        self._packed |= dict(self._in_mxfp4())
        self.locations = self._located(source.model.tensors())
        if EMBEDDING not in self.locations and HEAD in self.locations:
            # Of two tensors that share their memory, safetensors keeps either one.
            self.locations[EMBEDDING] = self.locations.pop(HEAD)

    def __iter__(self) -> Iterator[str]:
        """The names in the files. The two halves of an MXFP4 tensor count as one, in BF16."""
        halves = {name + end for name in self._packed for end in mxfp4.HALVES}
        yield from (name for name in self._files if name not in halves)
        yield from self._packed

    def dtype(self, location: Location) -> str:
        if location.name in self._packed:
            return "BF16"
        return self._files[location.name].get_slice(location.name).get_dtype()

    def shape(self, location: Location) -> Shape:
        name = location.name
        whole = self._packed.get(name) or self._files[name].get_slice(name).get_shape()
        return np.broadcast_to(0, whole)[location.part].shape

    def read(self, location: Location) -> np.ndarray:
        name, part = location
        if name in self._packed:
            return mxfp4.read(lambda end, index: self.read(Location(name + end, index)), part)
        if not part:
            return self._files[name].get_tensor(name)
        # Safetensors takes a slice without its step.
        spans = tuple(slice(x.start, x.stop) if isinstance(x, slice) else x for x in part)
        steps = tuple(slice(None, None, x.step) for x in part if isinstance(x, slice))
        return self._files[name].get_slice(name)[spans][steps]

    def has_own_head(self) -> bool:
        """Whether it stores a head that is not a copy of the embedding."""
        if HEAD not in self.locations:
            return False
        head, embedding = (self.read(self.locations[name]) for name in (HEAD, EMBEDDING))
        return not np.array_equal(head, embedding)

    def identity(self) -> str:
        """Differs if any weight does. A commit on the Hub says that without reading them."""
        return f"commit:{self._revision}" if self._revision else f"sha256:{self._digest}"

    def has_identity(self, recorded: str) -> bool:
        """Whether these are the weights of a run that noted `recorded`."""
        return recorded == self.identity() or recorded == f"first-rows:{self._first_rows_digest()}"

    @functools.cached_property
    def _digest(self) -> str:
        """Of every byte of every tensor, however they are divided among files."""

        def of_tensor(name: str) -> bytes:
            values = self.read(Location(name))
            found = hashlib.sha256(f"{name} {values.dtype} {values.shape}".encode())
            found.update(values.reshape(-1).view(np.uint8))
            return found.digest()

        with concurrent.futures.ThreadPoolExecutor(_HASHING_THREADS) as pool:
            return hashlib.sha256(b"".join(pool.map(of_tensor, sorted(self._files)))).hexdigest()

    def _first_rows_digest(self) -> str:
        """Of each matrix's first row."""
        found = hashlib.sha256()
        for name in sorted(self._files):
            if len(shape := self.shape(Location(name))) == 2 and all(shape):
                found.update(self.read(Location(name, (0,))).tobytes())
        return found.hexdigest()

    def _in_mxfp4(self) -> Iterator[tuple[str, Shape]]:
        for name in dict.fromkeys(x.removesuffix(mxfp4.HALVES[0]) for x in self._files):
            halves = [Location(name + end) for end in mxfp4.HALVES]
            if not all(half.name in self._files for half in halves):
                continue
            shape = mxfp4.unpacked_shape(*map(self.shape, halves))
            if not shape or any(self.dtype(half) != "U8" for half in halves):
                raise InputError(
                    f"{halves[0].name} of {self.model} and its scales are not in MXFP4. Give the "
                    "model as it was published, or in BF16."
                )
            yield name, shape

    def _located(self, tensors: Iterable[Tensor]) -> dict[str, Location]:
        """Of all that belongs to the language model, whether or not it is among `tensors`."""
        found = {}
        for name in self:
            if not _BESIDE_THE_TEXT.match(name):
                prefix = next((x for x in _TEXT_PREFIXES if name.startswith(x)), "")
                found[_TEXT_PREFIXES.get(prefix, "") + name.removeprefix(prefix)] = Location(name)
        divided = set()
        for tensor in tensors:
            if not (within := tensor.within) or not (whole := found.get(within.name)):
                continue
            if (shape := self.shape(whole)) != within.shape:
                raise InputError(
                    f"{whole.name} of {self.model} is {list(shape)}. Its config.json implies "
                    f"{list(within.shape)}."
                )
            found[tensor.name] = Location(whole.name, within.part)
            divided.add(within.name)
        return {name: location for name, location in found.items() if name not in divided}


@contextlib.contextmanager
def opened(source: Pretrained) -> Iterator[Stored]:
    """Downloads the files if need be."""
    pretrained.refuse_an_adapter(source.name, source.files)
    listed = _index(source)
    with contextlib.ExitStack() as stack:
        files = {}
        for name in sorted(set(listed.values())) or [WHOLE]:
            if not (path := source.files.find(name, needed=True)):
                advice = f"Its {INDEX} lists it" if listed else "Save its weights with Transformers"
                raise InputError(f"{source.name} has no {name}. {advice}.")
            try:
                file = stack.enter_context(safe_open(path, "numpy"))
            except SafetensorError as error:
                raise InputError(f"{path} is damaged ({error}). Download it again.") from None
            for tensor in file.keys():  # noqa: SIM118
                if tensor not in files or listed.get(tensor) == name:
                    files[tensor] = file
        yield Stored(source, files)


def _index(source: Pretrained) -> dict[str, str]:
    """The file of each tensor. It is empty if one file holds them all."""
    if other := source.config.get("transformers_weights"):
        raise InputError(
            f"The config.json of {source.name} says that its weights are in {other}. Rename that "
            f"to {WHOLE} or {INDEX}, and remove the key transformers_weights."
        )
    path = source.files.find(INDEX)
    found = pretrained.read_json(path).get("weight_map") if path else None
    listed = {name: str(file) for name, file in found.items()} if isinstance(found, dict) else {}
    # As in Transformers, one whole file outranks the shards of an earlier save.
    is_outdated = WHOLE not in listed.values() and source.files.find(WHOLE)
    return {} if is_outdated else listed
