"""A model in a folder or in one commit on the Hub: its files, its config and its tokenizer."""

import contextlib
import dataclasses
import functools
import json
import os
import pathlib
from typing import TYPE_CHECKING, Self

import huggingface_hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)

from offload_opt.llm.console import InputError, one_line
from offload_opt.llm.data import files
from offload_opt.llm.data.files import Json
from offload_opt.llm.models import families
from offload_opt.llm.models.decoder import Decoder

if TYPE_CHECKING:
    from transformers import TokenizersBackend

CONFIG, GENERATION = "config.json", "generation_config.json"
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


@dataclasses.dataclass(frozen=True)
class Folder:
    path: pathlib.Path
    revision: str | None = None

    def find(self, file: str, *, needed: bool = False) -> pathlib.Path | None:
        """None if the model has no such file. `needed` says that a run cannot do without it."""
        path = self.path / file
        if path.is_symlink() and not path.exists():
            raise InputError(f"{path} is a link to a file that is gone. Download the model again.")
        return path if path.is_file() else None

    def names_in(self, folder: str) -> set[str]:
        return {f"{folder}/{path.name}" for path in (self.path / folder).glob("*")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Snapshot(Folder):
    """The folder in which the Hub's cache keeps a commit. Files are downloaded as they are found.

    A file is absent only if the Hub has said so, now or earlier. Not being able to ask is an error.
    """

    name: str

    def find(self, file: str, *, needed: bool = False) -> pathlib.Path | None:
        if (self.path / file).is_file():
            return self.path / file
        if self._is_known_to_lack(file):
            return None
        try:
            return pathlib.Path(
                huggingface_hub.hf_hub_download(self.name, file, revision=self.revision)
            )
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            # In offline mode the user vouches for a cache that has no list of the model's files.
            if huggingface_hub.is_offline_mode() and self._listing is None and not needed:
                return None
            raise InputError(
                f"The Hub did not give {file} of {self.name}: {_reason(error)}\nThat file is not "
                f"in the cache. Run this again when the Hub can be reached.{self._way_round()}"
            ) from None

    def names_in(self, folder: str) -> set[str]:
        listed = {name for name in self._listing or () if name.startswith(f"{folder}/")}
        return listed | super().names_in(folder)

    def _way_round(self) -> str:
        if self._listing is not None:
            return ""
        if huggingface_hub.is_offline_mode():
            return f" If the model has no such file, give --model {self.path}"
        return " If the cache holds the whole model, set HF_HUB_OFFLINE=1."

    def _is_known_to_lack(self, file: str) -> bool:
        if self._listing is not None:
            return file not in self._listing
        # Neither a path nor None is the cache's note of an earlier 404.
        noted = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return not isinstance(noted, str | None)

    @functools.cached_property
    def _listing(self) -> set[str] | None:
        """The commit's files. None if neither the Hub nor the cache can list them."""
        # This leaves the list in the cache. If it fails, `find` asks for each file by itself.
        with contextlib.suppress(Exception), huggingface_hub.utils.disable_progress_bars():
            huggingface_hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=CONFIG
            )
        try:
            files = huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision)
        except CachedRepoTreeNotFoundError:
            return None
        return {file.path for file in files}


def _locate(name: str, revision: str | None = None) -> Folder:
    """A folder, or a Hub id at the commit `revision`. By default, that is its latest."""
    if pathlib.Path(name).is_dir():
        return Folder(pathlib.Path(name))
    try:
        config = pathlib.Path(huggingface_hub.hf_hub_download(name, CONFIG, revision=revision))
    except Exception as error:
        advice = "Check the name. For a gated model, run `hf auth login`."
        if isinstance(error, LocalEntryNotFoundError):
            advice = "It is not in the cache. Check the name, and that the Hub can be reached."
        commit = f" of commit {revision}" if revision else ""
        raise InputError(
            f"{name} is not a folder, and the Hub did not give its {CONFIG}{commit}: "
            f"{_reason(error)}\n{advice}"
        ) from None
    return Snapshot(config.parent, revision=config.parent.name, name=name)


def _reason(error: Exception) -> str:
    """The Hub's client reports every failure to connect in the same words, with this behind it."""
    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
    return one_line(cause if isinstance(cause, Exception) else error)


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


def refuse_an_adapter(name: str, files: Folder) -> None:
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
    files: Folder

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> Self:
        """All files of a model on the Hub come from one commit: `revision`, or else the latest."""
        files = _locate(name, revision)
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
