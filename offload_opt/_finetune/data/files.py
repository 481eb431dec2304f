"""Reads text, JSON Lines, JSON arrays and Parquet, a little at a time."""

import contextlib
import hashlib
import io
import json
import pathlib
from collections.abc import Collection, Iterator
from typing import TextIO, TypeAlias

import ijson
import pyarrow
import pyarrow.parquet

from offload_opt._finetune.console import InputError, one_line

Json: TypeAlias = "dict[str, Json] | list[Json] | str | int | float | bool | None"
Placed = tuple[str, Json]
"""A record, after its place for messages."""

LONGEST_RECORD = 2**24
"""In characters."""
_CHUNK = 2**16
_JSON = (".jsonl", ".ndjson", ".json")
_COMPRESSED = (".gz", ".bz2", ".zst")


def digest(path: pathlib.Path) -> str:
    _require_file(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _require_file(path: pathlib.Path) -> None:
    if not path.is_file():
        problem = "it is not a regular file" if path.exists() else "there is no such file"
        raise InputError(f"Cannot read {path}: {problem}.")


def _suffix(path: pathlib.Path) -> str:
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()


@contextlib.contextmanager
def open_text(path: pathlib.Path) -> Iterator[TextIO]:
    _require_file(path)
    try:
        with io.BufferedReader(pyarrow.input_stream(path)) as raw:  # pyright: ignore[reportArgumentType]
            yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {one_line(error)}") from None
    except UnicodeError:
        raise _not_text(path) from None


def _not_text(path: pathlib.Path) -> InputError:
    return InputError(
        f"{path} is not UTF-8, or UTF-16 with a byte order mark. Save it as UTF-8. The name of a "
        "gzip file must end in .gz, and that of a Parquet file in .parquet."
    )


def has_records(path: pathlib.Path, fields: Collection[str]) -> bool:
    """By its name, or else because it opens with a JSON object that has one of these fields."""
    if _suffix(path) in (*_JSON, ".parquet"):
        return True
    with open_text(path) as file:
        start = file.read(_CHUNK).lstrip()
    if not start.startswith(("{", "[")):
        return False
    # Only the first object's keys are needed, so it may be longer than what was read.
    with contextlib.suppress(ijson.JSONError, UnicodeError):
        for prefix, event, value in ijson.parse(start.encode(), buf_size=256):
            if prefix in ("", "item") and event == "map_key" and value in fields:
                return True
    return False


def records(path: pathlib.Path) -> Iterator[Placed]:
    if _suffix(path) == ".parquet":
        yield from _parquet(path)
        return
    with open_text(path) as file:
        is_array = file.read(_CHUNK).lstrip().startswith("[")
    with open_text(path) as file:
        yield from (_array if is_array else _lines_of_json)(file, path)


def _too_long(where: str) -> InputError:
    return InputError(f"{where} has over {LONGEST_RECORD:,} characters. Split it.")


def _lines_of_json(file: TextIO, path: pathlib.Path) -> Iterator[Placed]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_RECORD + 1), ""), 1):
        where = f"{path}, line {number}"
        if len(line) > LONGEST_RECORD:
            raise _too_long(where)
        if line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{where} is not JSON ({error}). Put one object on each line, or all in one array."
            ) from None
        yield where, record


class _Metered:
    """Gives the parser bytes, and stops it before one record can fill the RAM."""

    def __init__(self, file: TextIO, path: pathlib.Path) -> None:
        self._file, self._path = file, path
        self._finished = self._characters = 0

    @property
    def where(self) -> str:
        return f"{self._path}, record {self._finished + 1}"

    def read(self, size: int) -> bytes:
        if self._characters > LONGEST_RECORD:
            raise _too_long(self.where)
        self._characters += size
        return self._file.read(size).encode()

    def next_record(self) -> None:
        self._finished, self._characters = self._finished + 1, 0


def _array(file: TextIO, path: pathlib.Path) -> Iterator[Placed]:
    source = _Metered(file, path)
    try:
        for record in ijson.items(source, "item", use_float=True):
            yield source.where, record
            source.next_record()
    except ijson.JSONError as error:
        raise InputError(
            f"{path} opens a JSON array that is not valid: {one_line(error)}"
        ) from None


def _parquet(path: pathlib.Path) -> Iterator[Placed]:
    _require_file(path)
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", _without_nulls(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {one_line(error)}") from None


def _without_nulls(value: Json) -> Json:
    """A table gives each object every key that any row has, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def lines(path: pathlib.Path) -> Iterator[str]:
    """Of plain text. Blank lines at either end are dropped, and a run of them counts as one."""
    gap, has_started, is_mid_line = "", False, False
    with open_text(path) as file:
        while line := file.readline(_CHUNK):
            if "\0" in line:
                raise _not_text(path)
            if line.isspace() and not is_mid_line:
                gap = "\n" * has_started
                continue
            yield gap + line
            gap, has_started, is_mid_line = "", True, not line.endswith("\n")
    if is_mid_line:
        yield "\n"


def chunks(pieces: Iterator[str]) -> Iterator[str]:
    """Joins short pieces of text into a size that suits a tokenizer."""
    held, size = list[str](), 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= _CHUNK:
            yield "".join(held)
            held, size = [], 0
    yield "".join(held)
