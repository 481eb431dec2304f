"""Reads a Hugging Face model's configuration and its tokenizer."""

import dataclasses
import json
import os
import pathlib
from typing import TYPE_CHECKING, Self

from offload_opt.llm.console import InputError, one_line
from offload_opt.llm.data import files
from offload_opt.llm.data.files import Json
from offload_opt.llm.hub import repository
from offload_opt.llm.hub.repository import CONFIG
from offload_opt.llm.models import families
from offload_opt.llm.models.decoder import Decoder

if TYPE_CHECKING:
    from transformers import TokenizersBackend

GENERATION = "generation_config.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
TEMPLATE, PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
TOKENIZER_FILES = (
    *(TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", TEMPLATE, PROCESSOR_TEMPLATE),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_LONGEST_TEMPLATE = 2**20
_PROBE = "One two, three."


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


def sections(config: dict[str, Json]) -> list[dict[str, Json]]:
    """A config, and within that of a model with vision, the language model's."""
    text = config.get("text_config")
    return [config, text] if isinstance(text, dict) else [config]


def refuse_an_adapter(name: str, files: repository.Folder) -> None:
    """Transformers applies an adapter that lies beside the weights, so they are not the model."""
    if files.find(ADAPTER):
        raise InputError(
            f"{name} holds a PEFT adapter ({ADAPTER}). To go on training that, give its folder as "
            "--from-adapter. As --model, give one without an adapter's files."
        )


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model whose `config.json` is read and understood. No weights are downloaded yet."""

    name: str
    config: dict[str, Json]
    model: Decoder
    files: repository.Folder

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> Self:
        """All files of a model on the Hub come from one commit: `revision`, or else the latest."""
        files = repository.locate(name, revision)
        if not (path := files.find(CONFIG)):
            refuse_an_adapter(name, files)
            raise InputError(f"{name} has no {CONFIG}. Give a model's folder or its Hub id.")
        config = read_json(path)
        try:
            return cls(name, config, families.exact_decoder(config), files)
        except ValueError as error:
            raise InputError(f"{name} cannot be fine-tuned: {error}") from None

    @property
    def revision(self) -> str | None:
        """Its commit on the Hub. A folder has none."""
        return self.files.revision

    def generation_config(self) -> dict[str, Json]:
        """With the config's special tokens where it names none itself."""
        path = self.files.find(GENERATION)
        generation = read_json(path) if path else {}
        for section in sections(self.config):
            for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
                if generation.get(key) is None and section.get(key) is not None:
                    generation[key] = section[key]
        return generation

    def ends(self) -> list[int]:
        """The tokens at which it stops generating."""
        given = self.generation_config().get("eos_token_id")
        return [x for x in (given if isinstance(given, list) else [given]) if isinstance(x, int)]

    def tokenizer_files(self) -> dict[str, pathlib.Path]:
        """By their names in the model's folder. They are downloaded if need be."""
        # The template for tools changes what is learned, so it is asked for even if none is listed.
        templates = self.files.names_in(NAMED_TEMPLATES) | {f"{NAMED_TEMPLATES}/tool_use.jinja"}
        found = {}
        for name in (*TOKENIZER_FILES, *sorted(templates)):
            if path := self.files.find(name, needed=name in (TOKENIZER, TOKENIZER_CONFIG)):
                found[name] = path
        return found

    def tokenizer(self, template: str | None = None) -> "TokenizersBackend":
        """With `template` in place of its own."""
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # We need no PyTorch.
        from transformers import AutoConfig, AutoTokenizer  # Slow, and a plan does without.

        found = self.tokenizer_files()
        if TOKENIZER not in found:
            raise InputError(f"{self.name} has no {TOKENIZER}. Save one with Transformers.")
        try:
            config = AutoConfig.for_model(**self.config)  # pyright: ignore[reportArgumentType]
            # Given a Hub id, Transformers would do without any file that it fails to fetch. And
            # with mistral-common installed, it would prefer a tekken.json, which gives no offsets.
            read = AutoTokenizer.from_pretrained(
                self.files.path, config=config, trust_remote_code=False, mistral_format=False
            )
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
        if not read.chat_template and PROCESSOR_TEMPLATE in found:
            # Some models with vision keep it only there, for their processor.
            read.chat_template = str(
                read_json(found[PROCESSOR_TEMPLATE]).get("chat_template") or ""
            )
        own = read.chat_template
        if not (own.get("default") if isinstance(own, dict) else own):
            # These raise if it may have a template that an offline cache lacks.
            self.files.find(TEMPLATE, needed=True)
            self.files.find(PROCESSOR_TEMPLATE, needed="text_config" in self.config)
        return read  # pyright: ignore[reportReturnType]
