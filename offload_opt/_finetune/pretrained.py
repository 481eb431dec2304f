"""Finds a Hugging Face model's files, and reads its configuration and its tokenizer."""

import dataclasses
import json
import os
import pathlib
from typing import TYPE_CHECKING, Self

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from offload_opt._finetune.console import InputError, one_line
from offload_opt._finetune.data import files
from offload_opt._finetune.data.files import Json
from offload_opt._models import families
from offload_opt._models.decoder import Decoder

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_LONGEST_TEMPLATE = 2**20
_PROBE = "One two, three."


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
            f"{name} is not a folder, and the Hub did not give its {file}: {one_line(error)}\n"
            "Check the name. For a gated model, run `hf auth login`."
        ) from None


def read_json(path: pathlib.Path) -> dict[str, Json]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def read_template(path: pathlib.Path) -> str:
    with files.open_text(path) as file:
        text = file.read(_LONGEST_TEMPLATE + 1)
    if len(text) > _LONGEST_TEMPLATE or "{" not in text or text.lstrip().startswith('{"'):
        raise InputError(f"{path} must hold a Jinja chat template alone, of at most 1 MiB.")
    return text


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model whose `config.json` is read and understood. No weights are downloaded yet."""

    name: str
    config: dict[str, Json]
    model: Decoder

    @classmethod
    def open(cls, name: str) -> Self:
        if not (path := find(name, "config.json")):
            raise InputError(f"{name} has no config.json. Give a model's folder or its Hub id.")
        config = read_json(path)
        try:
            return cls(name, config, families.exact_decoder(config))
        except ValueError as error:
            raise InputError(f"{name} cannot be fine-tuned: {error}") from None

    def find(self, file: str) -> pathlib.Path | None:
        return find(self.name, file)

    def tokenizer(self, template: str | None = None) -> "TokenizersBackend":
        """With `template` in place of its own."""
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # We need no PyTorch.
        from transformers import AutoConfig, AutoTokenizer  # Slow, and a plan does without.

        if not self.find("tokenizer.json"):
            raise InputError(f"{self.name} has no tokenizer.json. Save one with Transformers.")
        try:
            config = AutoConfig.for_model(**self.config)  # pyright: ignore[reportArgumentType]
            read = AutoTokenizer.from_pretrained(self.name, config=config, trust_remote_code=False)
        except Exception as error:
            raise InputError(
                f"Cannot read the tokenizer of {self.name}: {one_line(error)}\nIts files must be "
                "UTF-8, with no byte order mark."
            ) from None
        again = str(read.decode(read.encode(_PROBE, add_special_tokens=False, verbose=False)))
        if len(again.split()) < len(_PROBE.split()) or "Ġ" in again:
            raise InputError(
                f"Transformers misreads the tokenizer of {self.name}: {_PROBE!r} comes back as "
                f"{again!r}. Upgrade Transformers."
            )
        read.chat_template = template or read.chat_template
        if not read.chat_template and (path := self.find("chat_template.json")):
            # Some models with vision keep it only there, for their processor.
            read.chat_template = str(read_json(path).get("chat_template") or "")
        return read  # pyright: ignore[reportReturnType]
