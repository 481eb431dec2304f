"""Turns a file into examples: runs of tokens that each fit a row."""

import bisect
import concurrent.futures
import contextlib
import dataclasses
import itertools
import operator
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tokenizers

from offload_opt.llm.console import InputError
from offload_opt.llm.data import files, preferences, records, tokenizing
from offload_opt.llm.data.chat import Chat, Passage
from offload_opt.llm.data.notes import Notes
from offload_opt.llm.data.preferences import Preference
from offload_opt.llm.data.records import Conversation, Document, Message, Pair
from offload_opt.llm.data.tokenizing import Tokenized

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_CHARACTERS_A_TOKEN = 64
"""A conversation with more than this for each token of a row is too long."""
_MOST_MEASURED, _USUAL_CHARACTERS_A_TOKEN = 2**20, 4
"""Such a one is tokenized only to say what length it needs. Beyond that, an estimate will do."""
_BATCH_CHARACTERS = 2**17


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a file's records are understood."""

    field: str | None = None
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For some of the fields that we know, the file's own name."""
    last_answer_only: bool = False
    as_preferences: bool = False


@dataclasses.dataclass(frozen=True)
class Source:
    path: pathlib.Path
    seq_len: int
    reading: Reading = Reading()

    @property
    def fields(self) -> tuple[str, ...]:
        """Those by which a record is known."""
        named = *self.reading.columns.values(), self.reading.field or "text"
        return *records.CHAT_FIELDS, "chosen", *named

    @property
    def has_records(self) -> bool:
        return files.has_records(self.path, self.fields)

    def begins_with_a_preference(self) -> bool:
        """With one that can be learned in no other way."""
        if not self.has_records:
            return False
        with contextlib.closing(files.records(self.path, self.fields)) as found:
            _, first = next(found, ("", None))
        first = records.renamed(first, self.reading.columns, self.reading.field)
        return preferences.is_only_a_preference(first, self.reading.field)


class Encoded(NamedTuple):
    """One record, or one row's worth of plain text."""

    examples: list[np.ndarray]
    """Each one's first token is not learned. A record that is too long has none."""
    text: str = ""
    """The start of a record that is too long."""
    length: int = 0
    """The shortest `seq_len` that takes it whole."""
    tokens: int = 0
    """How many it has, even if it is left out for its length."""
    may_split: bool = False
    """Whether they are pieces of one text, to which each one's first token adds nothing."""
    is_preference: bool = False
    """Whether they are a chosen and a rejected answer, which must share a row."""


class _Pending(NamedTuple):
    where: str
    passages: list[Passage]
    may_split: bool
    is_read: bool
    """Whether it is worth tokenizing."""
    is_preference: bool


class Encoder:
    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._tokenizer = tokenizer
        self.forget_notes()
        self._backend: tokenizers.Tokenizer = tokenizer.backend_tokenizer
        # A tokenizer.json may have these saved in it.
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._added = set(added)
        self._special = {number for number, token in added.items() if token.special}
        probe = self._backend.encode("a")
        self._start: list[int] = probe.ids[: probe.special_tokens_mask.index(0)]
        self._end: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]  # pyright: ignore[reportAttributeAccessIssue]
        self.stop_tokens: set[int] = set()
        """Those that have ended an answer or a text so far."""
        self._start_text, self._end_text = str(tokenizer.bos_token), str(tokenizer.eos_token)
        self._unknown, self._unknown_text = tokenizer.unk_token_id, str(tokenizer.unk_token)

    def forget_notes(self) -> None:
        """Before files are read a second time, so that nothing counts twice."""
        self.notes = Notes()
        self._chat = Chat(self._tokenizer, self.notes)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=False)

    def prompt(self, given: str | Sequence[Message]) -> list[int]:
        """What the model reads before it answers, or with no template goes on from a text."""
        if isinstance(given, str) and not self.has_template:
            return self._backend.encode(given).ids
        messages = [Message("user", given)] if isinstance(given, str) else given
        opened = self._chat.template.render(messages, opens=True)
        return self._backend.encode(opened, add_special_tokens=False).ids

    @property
    def ends(self) -> set[int]:
        """The tokens at which a sample stops."""
        return self.stop_tokens.union(self._end)

    @property
    def has_template(self) -> bool:
        return bool(self._chat.template.source)

    def read(self, source: Source, limit: int | None = None) -> Iterator[Encoded]:
        """The first `limit` records, or all of them."""
        if not source.has_records:
            if source.reading.as_preferences:
                raise InputError(
                    f"{source.path} is plain text. In a run on preferences, every file needs "
                    "records with a 'chosen' and a 'rejected' answer."
                )
            yield from itertools.islice(self._plain_text(source), limit)
            return
        # The tokenizer works on one batch while Python prepares the next.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            earlier: Iterator[Encoded] = iter(())
            for batch in self._batches(source, limit):
                texts = [x.text for record in batch if record.is_read for x in record.passages]
                work = pool.submit(tokenizing.tokenized, self._backend, texts)
                yield from earlier
                earlier = self._encoded(batch, work, source.seq_len)
            yield from earlier

    def _batches(self, source: Source, limit: int | None) -> Iterator[list[_Pending]]:
        batch, characters = list[_Pending](), 0
        found = files.records(source.path, source.fields)
        for where, value in itertools.islice(found, limit):
            batch.append(self._pending(where, value, source))
            characters += 64 + sum(len(passage.text) for passage in batch[-1].passages)
            if characters >= _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        yield batch

    def _plain_text(self, source: Source) -> Iterator[Encoded]:
        if files.json_keys(source.path):
            what = "What look like records are learned as plain text, for want of known fields"
            self.notes.add(what, str(source.path))
        waiting, step = np.array(self._start, np.int32), source.seq_len
        for chunk in files.chunks(files.lines(source.path)):
            ids = self._backend.encode(chunk, add_special_tokens=False).ids
            self._note_unknown(ids, chunk, str(source.path))
            waiting = np.concatenate([waiting, np.array(ids, np.int32)])
            while len(waiting) > step:
                yield self._plain_row(waiting[: step + 1])
                waiting = waiting[step:]
        if len(waiting) > 1:
            yield self._plain_row(waiting)

    def _plain_row(self, tokens: np.ndarray) -> Encoded:
        length = len(tokens) - 1
        return Encoded([self._begun(tokens)], length=length, tokens=length, may_split=True)

    def _pending(self, where: str, value: files.Json, source: Source) -> _Pending:
        self.notes.where = where
        try:
            record = self._record(value, source.reading)
            passages = self._passages(record)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        except RecursionError:
            raise InputError(f"{where}: its JSON is nested too deeply.") from None
        longest = max((len(passage.text) for passage in passages), default=0)
        may_split = isinstance(record, Document)
        most = max(_CHARACTERS_A_TOKEN * (source.seq_len + 1), _MOST_MEASURED)
        is_read = may_split or longest <= most
        return _Pending(where, passages, may_split, is_read, isinstance(record, Preference))

    def _record(self, value: files.Json, reading: Reading) -> records.Record | Preference:
        value = records.renamed(value, reading.columns, reading.field)
        if reading.as_preferences:
            return preferences.read(value, self.notes)
        record = records.read(value, reading.field, self.notes)
        return records.with_only_the_last_answer(record) if reading.last_answer_only else record

    def _passages(self, record: records.Record | Preference) -> list[Passage]:
        match record:
            case Preference(chosen, rejected):
                if len(found := self._passages(chosen) + self._passages(rejected)) > 2:
                    raise ValueError(
                        "the chat template cannot show the messages of one of its answers "
                        "together. End that answer with its first message."
                    )
                return found
            case Document(text):
                return [self._bare("", text)] if text.strip() else []
            case Pair(prompt, completion, separator, is_bare) if is_bare or not self.has_template:
                return [self._bare(prompt + separator, completion)]
            case Pair():
                return self._chat.passages(Conversation(records.as_turns(record)))
            case Conversation():
                return self._chat.passages(record)

    def _bare(self, read: str, learned: str) -> Passage:
        if learned.rstrip().endswith(self._end_text):
            learned = learned.rstrip()
        if (read or learned).lstrip().startswith(self._start_text):
            read, learned = read.lstrip(), learned if read else learned.lstrip()
        span = len(read), len(read) + len(learned)
        return Passage(read + learned, [span], needs_start=True, needs_end=True)

    def _encoded(
        self, batch: list[_Pending], work: concurrent.futures.Future[list[Tokenized]], seq_len: int
    ) -> Iterator[Encoded]:
        found = iter(work.result())
        for record in batch:
            passages = record.passages if record.is_read else []
            tokens = [self._tokens(x, next(found), record.where) for x in passages]
            yield self._fitted(record, tokens, seq_len)

    def _fitted(self, record: _Pending, tokens: list[np.ndarray], seq_len: int) -> Encoded:
        if not record.passages:  # It is empty, or marked as not to be learned, and noted so.
            return Encoded([])
        if record.is_read:
            counts = list(map(len, tokens))
        else:
            counts = [len(x.text) // _USUAL_CHARACTERS_A_TOKEN for x in record.passages]
        found = Encoded([], length=max(counts) - 1, tokens=sum(counts), may_split=record.may_split)
        if record.is_preference:
            found = found._replace(length=found.tokens - 1, is_preference=True)
            tokens = _learned_from_one_place(tokens)
        if found.length <= seq_len:
            return found._replace(examples=list(map(_example, tokens)))
        if not record.may_split:
            self.notes.add(f"A record too long for --seq-len {seq_len} is left out", record.where)
            return found._replace(text=record.passages[0].text[: _CHARACTERS_A_TOKEN * seq_len])
        self.notes.add("A long text is split into several rows", record.where)
        starts = range(0, len(tokens[0]) - 1, seq_len)
        pieces = [self._begun(tokens[0][at : at + seq_len + 1]) for at in starts]
        return found._replace(examples=pieces)

    def _tokens(self, passage: Passage, tokenized: Tokenized, where: str) -> np.ndarray:
        """A token is learned if any of its characters is."""
        ids, offsets = tokenized.ids, tokenized.offsets
        self._note_unknown(ids, passage.text, where)
        has_start = not passage.needs_start or ids[: len(self._start)] == self._start
        before = [] if has_start else self._start
        has_end = ids[-1:] == self._end or not self._special.isdisjoint(ids[-1:])
        after = self._end if passage.needs_end and not has_end else []
        tokens = np.array(before + ids + after, np.int32)
        read = tokens[: len(before) + len(ids)]
        np.invert(read, out=read)
        for start, end in passage.spans:
            first = bisect.bisect_right(offsets, start, key=operator.itemgetter(1))
            last = bisect.bisect_left(offsets, end, key=operator.itemgetter(0))
            if first < last:
                tokens[len(before) + first : len(before) + last] = ids[first:last]
                if ids[last - 1] in self._added and not after:
                    self.stop_tokens.add(ids[last - 1])
        self.stop_tokens.update(after)
        return tokens

    def _begun(self, tokens: np.ndarray) -> np.ndarray:
        """A row from within a text. Some models cannot do without their start token."""
        return _example(np.concatenate([self._start[:1] or tokens[:1], tokens[1:]], dtype=np.int32))

    def _note_unknown(self, ids: list[int], text: str, where: str) -> None:
        if self._unknown in ids and self._unknown_text not in text:
            self.notes.add("Text that the tokenizer lacks becomes its unknown token", where)


def _example(tokens: np.ndarray) -> np.ndarray:
    """Nothing predicts the first token, not even the record before it in a packed row."""
    example = tokens.copy()
    example[0] = min(example[0], ~example[0])
    return example


def _learned_from_one_place(answers: list[np.ndarray]) -> list[np.ndarray]:
    """One answer's first token may take in the prompt's end. Then that counts in the other too."""
    starts = [int(np.argmax(tokens >= 0)) for tokens in answers]
    for tokens, start in zip(answers, starts, strict=True):
        tokens[min(starts) : start] = ~tokens[min(starts) : start]
    return answers
