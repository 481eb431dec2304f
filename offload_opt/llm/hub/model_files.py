"""What a training loop of the user's own needs of a Hugging Face model, from loading to export."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from offload_opt import Trainer
from offload_opt.llm.console import InputError, say
from offload_opt.llm.data import files
from offload_opt.llm.data.dataset import Rows
from offload_opt.llm.data.encoding import Encoder, Source
from offload_opt.llm.data.examples import Examples
from offload_opt.llm.data.fields import Fields
from offload_opt.llm.data.messages import read_messages
from offload_opt.llm.hub import export, loading, stored
from offload_opt.llm.hub.pretrained import Pretrained
from offload_opt.llm.models.aliases import PyTree

Path = str | os.PathLike[str]


class Prompt(NamedTuple):
    tokens: list[int]
    record: dict[str, Any]
    """All the fields that the file has for it."""


class ModelFiles:
    """`open_model` makes one. Whatever the caller can fix raises `InputError`.

    Attributes:
      model: its `Decoder`.
    """

    def __init__(self, name: str) -> None:
        self._source = source = Pretrained.open(name)
        with stored.opened(source) as weights:
            is_tied = source.model.tied and not weights.has_own_head()
            self.model = dataclasses.replace(source.model, tied=is_tied)
            loading.check(weights, self.model)

    def weights(self, like: PyTree) -> PyTree:
        """With the types and in the places of `like`, such as a `Trainer`'s abstract `params`.

        Those that belong on the host go there without touching the device.
        """
        with stored.opened(self._source) as weights:
            return loading.load(weights, self.model, like)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """Transformers' own."""
        return self._source.tokenizer()

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer)

    @property
    def stop_tokens(self) -> list[int]:
        """Those at which an answer ends."""
        ends = self._encoder.ends.union(self._source.ends())
        return sorted(token for token in ends if token < self.model.vocab)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._encoder.decode(tokens)

    def prompts(self, path: Path) -> list[Prompt]:
        """The field `prompt` of each record, which is a text or a list of messages.

        It goes through the chat template. If the model has none, it goes on from the text.
        """
        found = []
        for where, record in files.records(pathlib.Path(path), ("prompt",)):
            try:
                found.append(self._prompt(record))
            except ValueError as error:
                raise InputError(f"{where}: {error}") from None
        if not found:
            raise InputError(f"{path} has no records.")
        return found

    def _prompt(self, record: files.Json) -> Prompt:
        fields = Fields(record, "the record", self._encoder.notes)
        is_chat = isinstance(fields.left.get("prompt"), list)
        given = list(read_messages(fields, "prompt")) if is_chat else fields.text("prompt")
        if not given:
            raise ValueError("its 'prompt' is empty.")
        tokens = self._encoder.prompt(given)
        if len(tokens) >= self.model.context:
            raise ValueError(
                f"its prompt has {len(tokens):,} tokens, which leaves no room for an answer in "
                f"the model's {self.model.context:,}. Shorten it."
            )
        if max(tokens) >= self.model.vocab:
            raise ValueError("its prompt has a token that the model does not know. Remove it.")
        assert isinstance(record, dict)
        return Prompt(tokens, record)

    def rows(self, path: Path, seq_len: int) -> np.ndarray:
        """Any file that `finetune` learns, as `next_token_loss` takes it, without packing.

        It prints what it left out. The result is shaped (rows, seq_len + 1).
        """
        if not 0 < seq_len <= self.model.context:
            raise InputError(f"A row must have from 1 to {self.model.context:,} tokens.")
        self._encoder.forget_notes()
        examples = Examples.read(self._encoder, [Source(pathlib.Path(path), seq_len)])
        for note in self._encoder.notes:
            say(note)
        if not examples:
            raise InputError(f"{path} has nothing to learn in rows of {seq_len:,} tokens.")
        if examples.largest_token >= self.model.vocab:
            raise InputError(f"{path} has a token that the model does not know. Remove it.")
        rows = Rows(examples, np.arange(len(examples)), seq_len, pack=False)
        return next(rows.in_batches(len(rows))).tokens

    def export(self, trainer: Trainer, folder: Path) -> None:
        """Writes the trainer's `params` for Transformers, as `finetune --export` does.

        It uses up bfloat16 weights, which it rounds anew from their masters. No step may follow.
        """
        folder, params = pathlib.Path(folder), trainer.params
        export.prepare(self._source, folder)
        has_masters = any(hasattr(trainer.state, name) for name in ("master", "corrections"))
        if has_masters and params["embed"].dtype == jnp.bfloat16:
            params = loading.from_masters(self.model, params, trainer.state)
        export.write(self._source, export.Tuned(self.model, params), folder)
