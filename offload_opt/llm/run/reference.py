"""The scores that a run's first weights gave each answer, kept so that no second model is held."""

import hashlib
import pathlib
from collections.abc import Iterator

import numpy as np

from offload_opt.llm import dpo
from offload_opt.llm.console import is_leader
from offload_opt.llm.data.dataset import Batch

NAME = "reference-scores.bin"
_ENTRY = np.dtype([("key", "<u8"), ("score", "<f4")])


class Reference:
    """A score is found by a hash of its tokens, so it outlasts any change in the rows.

    The file only grows, so a kill loses at most the batch that was being scored.
    """

    def __init__(self, out: pathlib.Path, start: str) -> None:
        """`start` identifies the weights. Scores that others left in `out` are not found."""
        self._path, self._salt = out / NAME, hashlib.blake2b(start.encode()).digest()
        stored = self._path.read_bytes() if self._path.exists() else b""
        self._entries = len(stored) // _ENTRY.itemsize
        entries = np.frombuffer(stored, _ENTRY, self._entries)
        self._scores: dict[int, float] = {int(key): float(score) for key, score in entries}

    def has(self, batch: Batch) -> bool:
        return all(key in self._scores for _, key in self._keys(batch))

    def of(self, batch: Batch) -> np.ndarray:
        """As `dpo.scores` would give them."""
        found = np.zeros(dpo.scores_shape(batch.tokens.shape), np.float32)
        for place, key in self._keys(batch):
            found[place] = self._scores[key]
        return found

    def add(self, batch: Batch, scores: np.ndarray) -> None:
        """A score that is known stays as it is."""
        new = {key: float(scores[at]) for at, key in self._keys(batch) if key not in self._scores}
        if is_leader():
            with self._path.open("ab") as file:
                file.truncate(self._entries * _ENTRY.itemsize)  # A kill may have cut one short.
                file.write(np.array(list(new.items()), _ENTRY).tobytes())
        self._scores |= new
        self._entries += len(new)

    def _keys(self, batch: Batch) -> Iterator[tuple[tuple[int, int, int], int]]:
        for row, (tokens, segments) in enumerate(zip(batch.tokens, batch.segments, strict=True)):
            for number in range(segments.max()):
                answer = tokens[segments == number + 1].tobytes()
                digest = hashlib.blake2b(answer, digest_size=8, key=self._salt).digest()
                yield (row, *divmod(number, 2)), int.from_bytes(digest)
