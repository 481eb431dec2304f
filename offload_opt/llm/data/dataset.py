"""The files' examples: which are held out, and the order in which a run takes the others."""

import array
import bisect
import dataclasses
import functools
import itertools
import pathlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from offload_opt.llm.console import InputError
from offload_opt.llm.data.encoding import Encoded, Encoder, Reading, Source
from offload_opt.llm.data.examples import LONGEST_WHOLE_TEXT, SHORTEST_ROW, Examples
from offload_opt.llm.settings import USUAL_SEQ_LEN

_PADDING = ~0
_OPEN_ROWS = 256
_LEAST_PLAIN_ROWS = 32
_HELD_OUT_SHARE, _MOST_HELD_OUT_TOKENS, _MOST_HELD_OUT_RECORDS = 0.05, 65_536, 256


class Batch(NamedTuple):
    """Both are shaped (rows, seq_len + 1)."""

    tokens: np.ndarray
    segments: np.ndarray
    """Numbers the examples of each row from 1. Padding is 0."""

    @property
    def unpadded(self) -> int:
        """The tokens that the model reads, without the padding."""
        return int(np.count_nonzero(self.segments[:, :-1]))


class Rows:
    """Some of the examples, one or several to a row."""

    def __init__(
        self, examples: Examples, chosen: np.ndarray, seq_len: int, pack: bool, together: int = 1
    ) -> None:
        """Each run of `together` examples in the files stays in one row, and in its order."""
        self._examples, self._width = examples, seq_len + 1
        groups = chosen[chosen % together == 0, None] + np.arange(together)
        sizes = examples.sizes[groups].sum(1)
        if pack:
            order, ends = _packed(sizes, self._width)
        else:
            order, ends = np.arange(len(groups)), np.arange(1, len(groups) + 1)
        self._members, self._ends = groups[order].ravel(), together * np.concatenate([[0], ends])
        self.padding = 1 - sizes.sum() / (len(self) * self._width)
        self._order = functools.lru_cache(2)(self._shuffled)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def shuffled(self, seed: int, places: range, count: int) -> Batch:
        """These places of an endless order, in which each pass takes every row once."""
        passes = (divmod(place, len(self)) for place in places)
        return self._batch([self._order(seed, number)[at] for number, at in passes], count)

    def in_batches(self, size: int, most_rows: int | None = None) -> Iterator[Batch]:
        numbers = range(len(self))[:most_rows]
        for start in range(0, len(numbers), size):
            yield self._batch(numbers[start : start + size], size)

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


def _packed(lengths: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """The examples' numbers, row by row, and where in those each row ends.

    Each example in turn goes whole into the fullest open row that has room for it.
    """
    open_rows: list[tuple[int, int]] = []  # The room left in each, and its number.
    rows, count = array.array("q"), 0
    for length in map(int, lengths):
        at = bisect.bisect_left(open_rows, (length, 0))
        if at < len(open_rows):
            left, row = open_rows.pop(at)
        else:
            left, row, count = room, count, count + 1
        rows.append(row)
        bisect.insort(open_rows, (left - length, row))
        del open_rows[:-_OPEN_ROWS]
    return np.argsort(rows, kind="stable"), np.cumsum(np.bincount(rows, minlength=count))


@dataclasses.dataclass(frozen=True)
class Request:
    """Which files to read, and how to make rows of them."""

    paths: Sequence[pathlib.Path]
    context: int
    """The model's."""
    seq_len: int | None = None
    """None is chosen from the data."""
    reading: Reading = dataclasses.field(default_factory=Reading)
    pack: bool = True
    drop_long: bool = False
    eval_paths: Sequence[pathlib.Path] = ()
    """With these, nothing of `paths` is held out."""
    holds_a_tenth: bool = False
    """A run that began so must keep its rows."""

    def sources(self, seq_len: int) -> list[Source]:
        return [Source(path, seq_len, self.reading) for path in self.paths]

    @property
    def has_records(self) -> bool:
        """Whether any of the files to learn is more than plain text."""
        return any(source.has_records for source in self.sources(USUAL_SEQ_LEN))


@dataclasses.dataclass(frozen=True)
class Dataset:
    training: Rows
    held_out: Rows
    seq_len: int
    report: str
    largest_token: int


def prepare(encoder: Encoder, request: Request, scratch: pathlib.Path | None = None) -> Dataset:
    """The tokens wait in an unnamed file in `scratch`, or else in the temporary folder."""
    seq_len, examples, others = _read(encoder, request, scratch)
    if not request.drop_long:
        examples.lengths.require_little_loss(seq_len, request.context)
    examples.require_something(encoder)
    if others is None:
        others = examples
        training, held_out, kept_apart = _divided(examples, request)
    else:
        others.require_something(encoder)
        training, held_out = _order(examples, request), np.arange(len(others))
        kept_apart = "all of --eval-text"
    if not len(training):
        raise InputError(
            f"{request.paths[0]} is too short: something must be held out, and nothing would be "
            f"left to learn. Add to it, or pass --eval-text. {' '.join(encoder.notes)}".strip()
        )
    layout = seq_len, request.pack, 2 if request.reading.as_preferences else 1
    rows = Rows(examples, training, *layout)
    checked = Rows(others, held_out, *layout)
    learned = (1 - rows.padding) * examples.learned / len(examples.tokens)
    advice = " --pack would fill it." if rows.padding > 0.5 and not request.pack else ""
    report = [
        *examples.descriptions,
        f"With --seq-len {seq_len}, {len(rows):,} rows are for training, and {len(checked):,} are "
        f"held out: {kept_apart}.",
        *encoder.notes,
        f"Of all tokens, {learned:.0%} are learned and {rows.padding:.0%} are padding.{advice}",
        f"An example: {examples.first}",
    ]
    largest = max(examples.largest_token, others.largest_token)
    return Dataset(rows, checked, seq_len, "\n".join(report), largest)


def first_records(encoder: Encoder, request: Request, count: int) -> list[Encoded]:
    """Of each file, as a run would learn them. It reads no further unless it must."""

    def in_rows_of(seq_len: int) -> list[Encoded]:
        encoder.forget_notes()
        found = []
        for source in request.sources(seq_len):
            if not (records := list(encoder.read(source, count))):
                raise InputError(f"{source.path} is empty. Give a file with text in it.")
            found += records
        return found

    found = in_rows_of(_upper_bound(encoder, request))
    # A chosen length keeps any other record whole, so only these need all the files read.
    if not request.seq_len and any(x.may_split and x.length > LONGEST_WHOLE_TEXT for x in found):
        return in_rows_of(_read(encoder, request, None)[0])
    return found


def _upper_bound(encoder: Encoder, request: Request) -> int:
    """The given length, or else the longest that may be chosen."""
    if request.seq_len or request.has_records:
        return request.seq_len or request.context
    # Plain text takes the usual length, or less where that would make only a handful of rows.
    rows = itertools.chain.from_iterable(map(encoder.read, request.sources(USUAL_SEQ_LEN)))
    count = sum(1 for _ in itertools.islice(rows, _LEAST_PLAIN_ROWS))
    encoder.forget_notes()
    return min(max(USUAL_SEQ_LEN * count // _LEAST_PLAIN_ROWS, SHORTEST_ROW), request.context)


def _read(
    encoder: Encoder, request: Request, scratch: pathlib.Path | None
) -> tuple[int, Examples, Examples | None]:
    """The length of a row, and the examples of the files to learn and of any to evaluate."""
    most = _upper_bound(encoder, request)
    examples, others = Examples.read(encoder, request.sources(most), scratch), None
    if request.eval_paths:
        sources = [Source(path, most, request.reading) for path in request.eval_paths]
        others = Examples.read(encoder, sources, scratch)
    if request.seq_len:
        return most, examples, others
    found = [examples] if others is None else [examples, others]
    seq_len = max(x.lengths.fitting(most) for x in found)
    if request.pack:
        seq_len = max(seq_len, examples.lengths.packable(most))
    if all(x.sizes.max(initial=0) <= seq_len + 1 for x in found):
        return seq_len, examples, others
    encoder.forget_notes()  # Some texts must be split anew. Most files are read only once.
    return _read(encoder, dataclasses.replace(request, seq_len=seq_len), scratch)


def _order(examples: Examples, request: Request) -> np.ndarray:
    """In which examples are held out and packed. A resumed run must find the same."""
    if request.has_records or len(request.paths) > 1:
        return np.random.default_rng(0).permutation(len(examples))
    return np.arange(len(examples))[::-1]  # Of one plain text, the end is held out.


def _divided(examples: Examples, request: Request) -> tuple[np.ndarray, np.ndarray, str]:
    """The examples to train on, those to hold out, and what the report says of the latter."""
    order = _order(examples, request)
    if request.holds_a_tenth:
        count = max(len(order) // 10, 1)
        return order[count:], order[:count], "a tenth of the data, as when this run began"
    records = _records_to_hold_out(examples, order)
    is_held_out = np.isin(examples.record_of[order], records)
    share = examples.sizes[order[is_held_out]].sum() / len(examples.tokens)
    said = f"{share:.1%} of the tokens, all evaluated. --eval-text would spare them"
    if request.has_records:
        said = f"{len(records):,} record{'s' * (len(records) != 1)}, {said}"
    return order[~is_held_out], order[is_held_out], said


def _records_to_hold_out(examples: Examples, order: np.ndarray) -> list[int]:
    """The first in `order` that fit a budget, which keeps evaluation short and the loss small."""
    sizes = np.bincount(examples.record_of, examples.sizes)
    left = min(_HELD_OUT_SHARE * len(examples.tokens), _MOST_HELD_OUT_TOKENS)
    chosen: list[int] = []
    for record in map(int, examples.record_of[order]):
        if sizes[record] <= left and record not in chosen:
            chosen.append(record)
            left -= sizes[record]
        if len(chosen) == _MOST_HELD_OUT_RECORDS:
            break
    return chosen or [int(sizes.argmin())]
