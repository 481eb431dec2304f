"""The tokens of some files, kept on disk, and the tally from which a row's length is chosen."""

import array
import collections
import dataclasses
import math
import pathlib
import tempfile
from collections.abc import Sequence
from typing import Self

import numpy as np

from offload_opt.llm import sizes
from offload_opt.llm.console import InputError
from offload_opt.llm.data import showing
from offload_opt.llm.data.encoding import Encoded, Encoder, Source

LONGEST_WHOLE_TEXT = 8192
"""A text loses nothing by being split, so a longer one does not make every row longer."""
SHORTEST_ROW = 64
_ROOMY_ROW = 1024
_MOST_LOST = 0.01
_DESCRIBED_FILES = 10


class Lengths:
    """A tally of the records that have been read."""

    def __init__(self) -> None:
        self.tokens = 0
        self._longest_text = 0
        self._indivisible = collections.Counter[int]()
        """For each length that a conversation needs, the tokens of all such conversations."""

    def add(self, record: Encoded) -> None:
        self.tokens += record.tokens
        if record.may_split:
            self._longest_text = max(self._longest_text, record.length)
        else:
            self._indivisible[record.length] += record.tokens

    def fitting(self, most: int) -> int:
        """A length, up to `most`, that is long enough for each record that can be kept."""
        kept = [length for length in self._indivisible if length <= most]
        text = min(self._longest_text, LONGEST_WHOLE_TEXT)
        return min(_rounded_up(max([text, *kept])), most)

    def packable(self, most: int) -> int:
        """Short records fill longer rows better, if the file is large enough for steps of those."""
        return min(sizes.step_tokens(self.tokens, SHORTEST_ROW), _ROOMY_ROW, most)

    def require_little_loss(self, seq_len: int, context: int) -> None:
        if (lost := self._lost_at(seq_len)) <= _MOST_LOST:
            return
        if self._lost_at(context) <= _MOST_LOST:
            limit = f"--seq-len {seq_len}"
            remedy = f"Use --seq-len {self.fitting(context)}"
        else:
            limit = f"rows of {seq_len} tokens"
            remedy = (
                f"They need {_rounded_up(max(self._indivisible))} tokens, and this model's context "
                f"is {context}. Split them, choose a model with a longer context"
            )
        raise InputError(
            f"{lost:.1%} of the tokens are in records too long for {limit}, and would be left out. "
            f"{remedy}, or add --drop-long to train without them."
        )

    def _lost_at(self, seq_len: int) -> float:
        lost = sum(tokens for length, tokens in self._indivisible.items() if length > seq_len)
        return lost / max(self.tokens, 1)


def _rounded_up(length: int) -> int:
    multiple = SHORTEST_ROW if length <= _ROOMY_ROW else 512
    return multiple * math.ceil(max(length, 1) / multiple)


@dataclasses.dataclass(frozen=True)
class Examples:
    tokens: np.ndarray
    ends: np.ndarray
    """Of each example in `tokens`, after a 0."""
    record_of: np.ndarray
    """For each example. Those of one conversation share a number, and a text's pieces do not."""
    learned_in: dict[pathlib.Path, int]
    """Tokens."""
    largest_token: int
    lengths: Lengths
    descriptions: list[str]
    """A sentence for each file."""
    first: str
    """The first record that is trained on, as `--show-data` prints it. Of a long text, a row."""

    @classmethod
    def read(
        cls, encoder: Encoder, sources: Sequence[Source], scratch: pathlib.Path | None = None
    ) -> Self:
        ends, begins_record = array.array("q", [0]), array.array("b")
        learned_in = dict.fromkeys((source.path for source in sources), 0)
        lengths, descriptions, first, largest = Lengths(), [], "", 0
        with tempfile.TemporaryFile(dir=scratch) as file:
            for source in sources:
                records = 0
                for record in encoder.read(source):
                    records += 1
                    lengths.add(record)
                    if record.examples and not first:
                        shown = record.examples[:1] if record.may_split else record.examples
                        first = showing.as_json(encoder, record._replace(examples=shown))
                    for number, example in enumerate(record.examples):
                        file.write(example.tobytes())
                        ends.append(ends[-1] + len(example))
                        begins_record.append(number == 0 or record.may_split)
                        learned_in[source.path] += int(np.count_nonzero(example >= 0))
                        largest = max(largest, int(np.maximum(example, ~example).max()))
                descriptions.append(_described(source, records))
            if (more := len(sources) - _DESCRIBED_FILES) > 1:
                descriptions[_DESCRIBED_FILES:] = [f"{more:,} more files are read."]
            file.flush()
            tokens = np.memmap(file, np.int32, "r") if ends[-1] else np.zeros(0, np.int32)
        record_of = np.cumsum(begins_record, dtype=np.int64) - 1
        return cls(
            tokens, np.asarray(ends), record_of, learned_in, largest, lengths, descriptions, first
        )

    def __len__(self) -> int:
        return len(self.ends) - 1

    @property
    def sizes(self) -> np.ndarray:
        """The tokens in each example."""
        return np.diff(self.ends)

    @property
    def learned(self) -> int:
        return sum(self.learned_in.values())

    def require_something(self, encoder: Encoder) -> None:
        """Of each file, since one that adds nothing is most likely a mistake."""
        for path, learned in self.learned_in.items():
            if not learned:
                why = " ".join(encoder.notes) or "Give a file with text in it."
                raise InputError(f"{path} is empty, or has nothing to learn. {why}")


def _described(source: Source, records: int) -> str:
    if source.has_records:
        return f"{source.path} has {records:,} records."
    return f"{source.path} is read as plain text, in which a run of blank lines counts as one."
