"""A file's examples on disk, and the order in which a run takes them."""

import array
import dataclasses
import functools
import pathlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from offload_opt._finetune.console import InputError
from offload_opt._finetune.data import packing, showing
from offload_opt._finetune.data.encoding import Encoder, Source

_PADDING = ~0


class Batch(NamedTuple):
    """Both are shaped (rows, seq_len + 1)."""

    tokens: np.ndarray
    segments: np.ndarray
    """Numbers the examples of each row from 1. Padding is 0."""


@dataclasses.dataclass(frozen=True)
class _Examples:
    tokens: np.ndarray
    ends: np.ndarray
    """Of each example in `tokens`, after a 0."""
    records: int
    learned: int
    """Tokens."""
    largest_token: int
    first: str
    """The first record that is trained on, as `--show-data` prints it."""

    @classmethod
    def read(cls, encoder: Encoder, source: Source, scratch: pathlib.Path) -> "_Examples":
        ends, first = array.array("q", [0]), ""
        records = learned = largest = 0
        with tempfile.TemporaryFile(dir=scratch) as file:
            for record in encoder.read(source):
                records += 1
                if record.examples and not first:
                    first = showing.as_json(encoder, record)
                for example in record.examples:
                    file.write(example.tobytes())
                    ends.append(ends[-1] + len(example))
                    learned += np.count_nonzero(example >= 0)
                    largest = max(largest, np.maximum(example, ~example).max())
            if not learned:
                why = " ".join(encoder.notes) or "Give a file with text in it."
                raise InputError(f"{source.path} is empty, or has nothing to learn. {why}")
            file.flush()
            tokens = np.memmap(file, np.int32, "r")
        return cls(tokens, np.asarray(ends), records, int(learned), int(largest), first)

    def __len__(self) -> int:
        return len(self.ends) - 1


class Rows:
    """Some of a file's examples, one or several to a row."""

    def __init__(self, examples: _Examples, chosen: np.ndarray, seq_len: int, pack: bool) -> None:
        self._examples, self._width = examples, seq_len + 1
        lengths = np.diff(examples.ends)[chosen]
        if pack:
            order, ends = packing.pack(lengths, self._width)
        else:
            order, ends = np.arange(len(chosen)), np.arange(1, len(chosen) + 1)
        self._members, self._ends = chosen[order], np.concatenate([[0], ends])
        self.padding = 1 - lengths.sum() / (len(self) * self._width)
        self._order = functools.lru_cache(2)(self._shuffled)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def shuffled(self, seed: int, places: range, count: int) -> Batch:
        """These places of an endless order, in which each pass takes every row once."""
        passes = (divmod(place, len(self)) for place in places)
        return self._batch([self._order(seed, number)[at] for number, at in passes], count)

    def in_batches(self, size: int, most: int | None = None) -> Iterator[Batch]:
        for start in range(0, len(self), size)[:most]:
            yield self._batch(range(len(self))[start : start + size], size)

    def _shuffled(self, seed: int, number: int) -> np.ndarray:
        return np.random.default_rng([seed, number]).permutation(len(self))

    def _batch(self, numbers: Sequence[int], count: int) -> Batch:
        """Padded to `count` rows."""
        tokens = np.full((count, self._width), _PADDING, np.int32)
        segments, ends = np.zeros_like(tokens), self._examples.ends
        for row, number in enumerate(numbers):
            members, start = self._members[self._ends[number] : self._ends[number + 1]], 0
            for segment, member in enumerate(members, 1):
                example = self._examples.tokens[ends[member] : ends[member + 1]]
                place = row, slice(start, start + len(example))
                tokens[place], segments[place] = example, segment
                start += len(example)
        return Batch(tokens, segments)


@dataclasses.dataclass(frozen=True)
class Dataset:
    training: Rows
    held_out: Rows
    report: str
    largest_token: int


def prepare(
    encoder: Encoder,
    source: Source,
    scratch: pathlib.Path,
    *,
    pack: bool = False,
    eval_path: pathlib.Path | None = None,
) -> Dataset:
    """Without `eval_path`, a tenth is held out: random records, or the end of a plain text."""
    examples = others = _Examples.read(encoder, source, scratch)
    count, has_records = len(examples), source.has_records
    shuffled = np.random.default_rng(0).permutation(count)
    order = shuffled if has_records else np.arange(count)[::-1]
    if eval_path:
        others = _Examples.read(encoder, dataclasses.replace(source, path=eval_path), scratch)
        held_out, training = np.arange(len(others)), order
    else:
        held_out, training = np.split(order, [max(count // 10, 1)])
    if not len(training):
        raise InputError(
            f"{source.path} is too short: it fills one row, and another is needed to hold out. Add "
            f"to it, lower --seq-len, or pass --eval-text. {' '.join(encoder.notes)}".strip()
        )
    rows = Rows(examples, training, source.seq_len, pack)
    checked = Rows(others, held_out, source.seq_len, pack)
    size = f"has {examples.records:,} records"
    if not has_records:
        size = "is read as plain text, in which a run of blank lines counts as one"
    learned = (1 - rows.padding) * examples.learned / len(examples.tokens)
    advice = " --pack would fill it." if rows.padding > 0.5 and not pack else ""
    report = [
        f"{source.path} {size}. {len(rows):,} rows are for training, and {len(checked):,} are "
        "held out.",
        *encoder.notes,
        f"Of all tokens, {learned:.0%} are learned and {rows.padding:.0%} are padding.{advice}",
        f"An example: {examples.first}",
    ]
    largest = max(examples.largest_token, others.largest_token)
    return Dataset(rows, checked, "\n".join(report), largest)
