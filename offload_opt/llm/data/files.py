"""Reads text, JSON Lines, JSON arrays, Parquet, CSV and TSV, a little at a time."""

import contextlib
import csv
import hashlib
import io
import json
import pathlib
from collections.abc import Collection, Generator, Iterator
from typing import TextIO, TypeAlias

import ijson
import pyarrow
import pyarrow.parquet

from offload_opt.llm.console import InputError, one_line
from offload_opt.llm.data import tables

Json: TypeAlias = "dict[str, Json] | list[Json] | str | int | float | bool | None"
Placed = tuple[str, Json]
"""A record, after its place for messages."""

LONGEST_RECORD = 2**24
"""In characters."""
_CHUNK = 2**16
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_FIRST_LINES = 20
_STREAMING = ijson.get_backend("python")
"""The compiled backends reject integers beyond 64 bits, and half of a surrogate pair."""
RECORD_SUFFIXES = (*_JSON, *_TABLES, ".parquet")


def digest(path: pathlib.Path) -> str:
    _require_file(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _require_file(path: pathlib.Path) -> None:
    if not path.is_file():
        problem = "it is not a regular file" if path.exists() else "there is no such file"
        raise InputError(f"Cannot read {path}: {problem}.")


def suffix(path: pathlib.PurePath) -> str:
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path
    return inner.suffix.lower()


@contextlib.contextmanager
def open_text(path: pathlib.Path) -> Iterator[TextIO]:
    _require_file(path)
    try:
        stream = pyarrow.input_stream(path, _COMPRESSIONS.get(path.suffix.lower()))
        with io.BufferedReader(stream) as raw:  # pyright: ignore[reportArgumentType]
            yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {one_line(error)}") from None
    except UnicodeError:
        raise InputError(
            f"{path} is not UTF-8, or UTF-16 with a byte order mark. Save it as UTF-8. The name of "
            "a gzip file must end in .gz, and that of a Parquet file in .parquet."
        ) from None


def _without_nul(text: str, path: pathlib.Path) -> str:
    """Many binary files decode as UTF-8, and only that character gives them away."""
    if "\0" in text:
        raise InputError(
            f"{path} is not UTF-8 text: it has a NUL character. If the rest is text, remove that. "
            "The name of a Parquet file must end in .parquet."
        )
    return text


def _start(path: pathlib.Path, length: int = _CHUNK) -> str:
    with open_text(path) as file:
        return _without_nul(file.read(length), path)


def has_records(path: pathlib.Path, fields: Collection[str]) -> bool:
    """By its name, or else because it is JSON or a table that has one of these fields."""
    if suffix(path) in RECORD_SUFFIXES or _is_json(path, fields):
        return True
    # Excel saves "Unicode text", which is TSV, as .txt.
    header = tables.find_header(_start(path), fields)
    return header is not None and header.is_unmistakable


def _is_json(path: pathlib.Path, fields: Collection[str]) -> bool:
    if suffix(path) in _JSON:
        return True
    return not set(map(tables.folded, fields)).isdisjoint(map(tables.folded, json_keys(path)))


def json_keys(path: pathlib.Path) -> set[str]:
    """Those of the JSON that a file begins with, or that most of its first lines are.

    Records below a comment must not pass for prose, nor prose that quotes one for records.
    """
    start = _start(path)
    by_line = [_keys(line) for line in start.split("\n")[:_FIRST_LINES] if line.strip()]
    is_mostly_json = 2 * sum(map(bool, by_line)) > len(by_line)
    return _keys(start).union(*by_line) if is_mostly_json else _keys(start)


def _keys(text: str) -> set[str]:
    keys = set[str]()
    with contextlib.suppress(ijson.JSONError, ValueError):  # It may be cut short, or be prose.
        for event, value in _STREAMING.basic_parse(text.encode(errors="replace")):
            if event == "map_key":
                keys.add(value)
    return keys


def records(
    path: pathlib.Path, fields: Collection[str] = ("text",)
) -> Generator[Placed, None, None]:
    """A table's header is the line that names one of `fields`."""
    if suffix(path) == ".parquet":
        yield from _parquet(path)
        return
    start = _start(path)
    with open_text(path) as file:
        if not _is_json(path, fields):
            csv.field_size_limit(LONGEST_RECORD)
            yield from tables.rows(file, path, start, fields)
        elif start.lstrip().startswith("["):
            yield from _array(file, path)
        else:
            yield from _lines_of_json(file, path)


def _lines_of_json(file: TextIO, path: pathlib.Path) -> Iterator[Placed]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_RECORD + 1), ""), 1):
        where = f"{path}, line {number}"
        if len(line) > LONGEST_RECORD:
            raise InputError(f"{where} has over {LONGEST_RECORD:,} characters. Split it.")
        if line.isspace():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"))  # Joined files keep their marks.
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{where} is not JSON ({error}). Put one object on each line, or all in one array."
            ) from None
        yield where, record


def _array(file: TextIO, path: pathlib.Path) -> Iterator[Placed]:
    """One that is longer than a record may be is streamed. Only `json` reads Python's NaN."""
    number, is_short = 0, len(_start(path, LONGEST_RECORD + 1)) <= LONGEST_RECORD
    try:
        for number, record in enumerate(json.load(file) if is_short else _streamed(file), 1):
            yield f"{path}, record {number}", record
    except UnicodeError:
        raise  # It is a ValueError too, and `open_text` has the advice for it.
    except (ijson.JSONError, RecursionError, ValueError) as error:
        where = f"{path}, after record {number}," if number else path
        raise InputError(
            f"{where} is not one JSON array ({one_line(error)}). Mend it, or put one object on "
            f"each line. NaN is read only there, and in arrays of up to {LONGEST_RECORD:,} "
            "characters."
        ) from None


def _streamed(file: TextIO) -> Iterator[Json]:
    chunks = iter(lambda: file.read(_CHUNK).encode(errors="replace"), b"")
    # ijson lets go of what it has read only where a piece ends outside a string.
    pieces = (piece for chunk in chunks for piece in chunk.partition(b"}") if piece)
    return _STREAMING.items(ijson.from_iter(pieces), "item", use_float=True)


def _parquet(path: pathlib.Path) -> Iterator[Placed]:
    _require_file(path)
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(256) for row in _rows_of(batch))
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", without_nulls(row)
    except (pyarrow.ArrowException, OSError, OverflowError, ValueError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {one_line(error)}") from None


def _rows_of(batch: pyarrow.RecordBatch) -> list[Json]:
    """Times become text, since Python's own cannot hold them all."""
    columns = [x.cast("string") if pyarrow.types.is_temporal(x.type) else x for x in batch.columns]
    return pyarrow.record_batch(columns, names=batch.schema.names).to_pylist()


def without_nulls(value: Json) -> Json:
    """A table gives each object every key that any row has, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def lines(path: pathlib.Path) -> Iterator[str]:
    """Of plain text. Blank lines at either end are dropped, and a run of them counts as one."""
    gap, has_started, is_mid_line = "", False, False
    with open_text(path) as file:
        while line := _without_nul(file.readline(_CHUNK), path):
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
