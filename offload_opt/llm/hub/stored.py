"""The tensors in a model's safetensors files, under the names that a `Decoder` gives them."""

import concurrent.futures
import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from offload_opt.llm.console import InputError
from offload_opt.llm.hub.pretrained import Pretrained, read_json, refuse_an_adapter
from offload_opt.llm.models.aliases import Shape
from offload_opt.llm.models.tensors import EMBEDDING, HEAD

INDEX, WHOLE = "model.safetensors.index.json", "model.safetensors"
Part = tuple[int | slice, ...]
_READABLE = re.compile(r"BF16|F(16|32|64)|[IU]\d+|BOOL")
_HASHING_THREADS = 4
_BESIDE_THE_TEXT = re.compile(
    r"(model\.(language_model\.)?)?(mtp|visual|multi_modal_projector|vision_embedder"
    r"|(vision|audio)_tower|embed_(vision|audio))\."
)
"""Vision, audio, and the layers that predict several tokens at once. An export copies them."""
_BYTES_A_BLOCK = 16
"""In MXFP4."""


class Entry(NamedTuple):
    """A tensor in the files, or a part of one. Its values stay there until they are read."""

    name: str
    dtype: str
    whole_shape: Shape
    read_part: Callable[[Part], np.ndarray]
    part: Part = ()

    @property
    def shape(self) -> Shape:
        return np.broadcast_to(0, self.whole_shape)[self.part].shape

    def read(self) -> np.ndarray:
        return self.read_part(self.part)


class Stored:
    """`opened` makes one.

    Attributes:
      entries: by their names in the files. The two halves of an MXFP4 tensor count as one.
      located: those of the language model, by the names of `Decoder.tensors`. One of these may be
        a part of an entry, as an expert's matrix is of all its layer's.
    """

    def __init__(self, source: Pretrained, in_files: dict[str, Entry]) -> None:
        self.source, self._in_files = source, in_files
        for entry in in_files.values():
            if not _READABLE.fullmatch(entry.dtype):
                raise InputError(
                    f"{source.name} is quantized: {entry.name} is {entry.dtype}. Give the model "
                    "that it was made from, in F32, F16 or BF16."
                )
        self.entries = _with_mxfp4_unpacked(in_files, source)
        self.located = _located(self.entries, source)

    def has_own_head(self) -> bool:
        """Whether it stores a head that is not a copy of the embedding."""
        if HEAD not in self.located:
            return False
        return not np.array_equal(self.located[HEAD].read(), self.located[EMBEDDING].read())

    def identity(self) -> str:
        """Differs if any weight does. A commit on the Hub says that without reading them."""
        revision = self.source.revision
        return f"commit:{revision}" if revision else f"sha256:{self._digest}"

    def has_identity(self, recorded: str) -> bool:
        """Whether these are the weights of a run that noted `recorded`."""
        return recorded == self.identity() or recorded == f"first-rows:{self._first_rows_digest()}"

    @functools.cached_property
    def _digest(self) -> str:
        """Of every byte of every tensor, however they are divided among files."""

        def of_tensor(name: str) -> bytes:
            values = self._in_files[name].read()
            found = hashlib.sha256(f"{name} {values.dtype} {values.shape}".encode())
            found.update(values.reshape(-1).view(np.uint8))
            return found.digest()

        with concurrent.futures.ThreadPoolExecutor(_HASHING_THREADS) as pool:
            return hashlib.sha256(b"".join(pool.map(of_tensor, sorted(self._in_files)))).hexdigest()

    def _first_rows_digest(self) -> str:
        """Of each matrix's first row, which is all that older run folders note."""
        found = hashlib.sha256()
        for _, entry in sorted(self._in_files.items()):
            if len(entry.shape) == 2 and all(entry.shape):
                found.update(entry.read_part((0,)).tobytes())
        return found.hexdigest()


@contextlib.contextmanager
def opened(source: Pretrained) -> Iterator[Stored]:
    """Downloads the files if need be."""
    refuse_an_adapter(source.name, source.files)
    listed = _index(source)
    with contextlib.ExitStack() as stack:
        in_files = {}
        for name in sorted(set(listed.values())) or [WHOLE]:
            if not (path := source.files.find(name, needed=True)):
                advice = f"Its {INDEX} lists it" if listed else "Save its weights with Transformers"
                raise InputError(f"{source.name} has no {name}. {advice}.")
            try:
                file = stack.enter_context(safe_open(path, "numpy"))
            except SafetensorError as error:
                raise InputError(f"{path} is damaged ({error}). Download it again.") from None
            for entry in entries_in(file):
                if entry.name not in in_files or listed.get(entry.name) == name:
                    in_files[entry.name] = entry
        yield Stored(source, in_files)


def entries_in(file: safe_open) -> Iterator[Entry]:
    def read(name: str, part: Part) -> np.ndarray:
        if not part:
            return file.get_tensor(name)
        # Safetensors takes a slice without its step.
        spans = tuple(slice(x.start, x.stop) if isinstance(x, slice) else x for x in part)
        steps = tuple(slice(None, None, x.step) for x in part if isinstance(x, slice))
        return file.get_slice(name)[spans][steps]

    for name in file.keys():  # noqa: SIM118
        header = file.get_slice(name)
        shape = tuple(header.get_shape())
        yield Entry(name, header.get_dtype(), shape, functools.partial(read, name))


def _index(source: Pretrained) -> dict[str, str]:
    """The file of each tensor. It is empty if one file holds them all."""
    if other := source.config.get("transformers_weights"):
        raise InputError(
            f"The config.json of {source.name} says that its weights are in {other}. Rename that "
            f"to {WHOLE} or {INDEX}, and remove the key transformers_weights."
        )
    path = source.files.find(INDEX)
    found = read_json(path).get("weight_map") if path else None
    listed = {name: str(file) for name, file in found.items()} if isinstance(found, dict) else {}
    # As in Transformers, one whole file outranks the shards of an earlier save.
    is_outdated = WHOLE not in listed.values() and source.files.find(WHOLE)
    return {} if is_outdated else listed


def without_vision(name: str) -> str:
    """As a model without vision names it. Transformers has nested the two parts in both orders."""
    return re.sub(r"^(model\.)?language_model\.", r"\1", name)


def _located(entries: dict[str, Entry], source: Pretrained) -> dict[str, Entry]:
    """It keeps those that the decoder lacks, so that `loading.check` can refuse them."""
    found = {
        without_vision(name): x for name, x in entries.items() if not _BESIDE_THE_TEXT.match(name)
    }
    if EMBEDDING not in found and HEAD in found:
        # Of two tensors that share their memory, safetensors keeps either one.
        found[EMBEDDING] = found.pop(HEAD)
    divided = set()
    for tensor in source.model.tensors():
        if not (within := tensor.within) or not (whole := found.get(within.name)):
            continue
        if whole.shape != within.shape:
            raise InputError(
                f"{whole.name} of {source.name} is {list(whole.shape)}. Its config.json implies "
                f"{list(within.shape)}."
            )
        found[tensor.name] = whole._replace(part=within.part)
        divided.add(within.name)
    return {name: entry for name, entry in found.items() if name not in divided}


def _with_mxfp4_unpacked(in_files: dict[str, Entry], source: Pretrained) -> dict[str, Entry]:
    """gpt-oss publishes its experts in MXFP4. Bfloat16 holds those values exactly.

    A tensor shaped (experts, inputs, outputs) is stored in two halves. Its blocks, shaped (experts,
    outputs, inputs / 32, 16), have two 4-bit floats in each byte. Its scales have a power of two
    for each block.
    """
    entries = dict(in_files)
    for name in [x.removesuffix("_blocks") for x in in_files if x.endswith("_blocks")]:
        if f"{name}_scales" not in entries:
            continue
        blocks, scales = entries.pop(f"{name}_blocks"), entries.pop(f"{name}_scales")
        shapes_agree = len(scales.shape) == 3 and blocks.shape == (*scales.shape, _BYTES_A_BLOCK)
        if not (shapes_agree and blocks.dtype == scales.dtype == "U8"):
            raise InputError(
                f"{blocks.name} of {source.name} and its scales are not in MXFP4. Give the model "
                "as it was published, or in BF16."
            )
        experts, outputs, groups = scales.shape
        shape = experts, 2 * _BYTES_A_BLOCK * groups, outputs
        entries[name] = Entry(name, "BF16", shape, functools.partial(_read_mxfp4, blocks, scales))
    return entries


def _read_mxfp4(blocks: Entry, scales: Entry, part: Part) -> np.ndarray:
    """Only the part's experts and outputs are read and unpacked."""
    experts, inputs, outputs = *part, *[slice(None)] * (3 - len(part))
    exponents = scales.read_part((experts, outputs))[..., None].astype(np.uint16)
    pairs = _mxfp4_pairs().take(exponents << 8 | blocks.read_part((experts, outputs)))
    values = pairs.view(jnp.bfloat16).reshape(*pairs.shape[:-2], -1)
    return values.swapaxes(-1, -2)[..., inputs, :]


@functools.cache
def _mxfp4_pairs() -> np.ndarray:
    """For each scale and each byte, its two values in one number. The lower bits come first."""
    each_byte = np.arange(256, dtype=np.uint8)
    values = np.stack([each_byte & 15, each_byte >> 4], axis=-1).view(jnp.float4_e2m1fn)
    scales = each_byte.view(jnp.float8_e8m0fnu).astype(np.float32)
    with np.errstate(over="ignore"):
        products = scales[:, None, None] * values.astype(np.float32)
    return products.astype(jnp.bfloat16).view(np.uint32).reshape(-1)
