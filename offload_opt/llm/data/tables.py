"""Reads CSV and TSV as spreadsheets save them."""

import csv
import io
import itertools
import pathlib
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, TextIO

from offload_opt.llm.console import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"
"""For a table of one column, in whose cells a spreadsheet may leave a comma unquoted."""
_MOST_TITLE_LINES = 20


class Header(NamedTuple):
    line: int
    """Counted from 1."""
    delimiter: str
    cells: list[str]

    @property
    def is_unmistakable(self) -> bool:
        """Whether it shows a file to be a table, though the file's name does not."""
        are_names = all(re.fullmatch(r"\w*", cell) for cell in self.cells)
        return self.line == 1 and len(self.cells) > 1 and are_names

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as in a table that was typed."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def find_header(start: str, fields: Collection[str]) -> Header | None:
    """The first line that names one of these fields, below any title."""
    known = {folded(field) for field in fields}
    for number, line in enumerate(itertools.islice(io.StringIO(start), _MOST_TITLE_LINES), 1):
        for delimiter in (*filter(line.__contains__, _DELIMITERS), _NO_DELIMITER):
            cells = next(csv.reader([line], delimiter=delimiter), [])
            if not known.isdisjoint(map(folded, cells)):
                return Header(number, delimiter, cells)
    return None


def folded(name: str) -> str:
    """A column's name without its letter case and its spacing."""
    return "_".join(name.strip('\ufeff" \n').lower().split())


def rows(
    file: TextIO, path: pathlib.Path, start: str, fields: Collection[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row by its columns' names, after its place for messages. An empty cell is None."""
    if not start.strip():
        return
    if not (header := find_header(start, fields)):
        first = start.strip().splitlines()[0]
        raise InputError(
            f"{path} is a table with no known column: it begins {first!r:.80}. Name two, as in "
            "--column prompt=NAME --column completion=NAME, or give one of texts to --field."
        )
    names = _names(header, fields, path)
    for where, cells in _filled_rows(file, path, header):
        if list(map(folded, cells)) == list(map(folded, header.cells)):  # Files were joined.
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{where} has {len(cells)} cells, and the header has {len(names)}. Put quotes "
                f"around a cell that has {header.delimiter!r} in it."
            )
        pairs = zip(names, cells, strict=False)
        yield where, {name: cell if cell.strip() else None for name, cell in pairs}


def _names(header: Header, fields: Collection[str], path: pathlib.Path) -> list[str]:
    """As a JSON record would spell them."""
    spelled = {folded(field): field for field in fields}
    names: list[str] = []
    for number, cell in enumerate(header.cells, 1):
        name = spelled.get(folded(cell), folded(cell)) or f"column {number}"
        if name in names:
            raise InputError(f"{path} has two columns named {name!r:.40}. Rename one of them.")
        names.append(name)
    return names


def _filled_rows(
    file: TextIO, path: pathlib.Path, header: Header
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(
        file, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
    )
    line = 1
    try:
        for cells in reader:
            filled = sum(bool(cell.strip()) for cell in cells)
            if line > header.line and filled:
                yield f"{path}, line {line}", cells
            elif line < header.line and filled > 1:
                raise InputError(
                    f"{path}, line {line} is a row above the header, which is line {header.line}. "
                    "Put the columns' names first, and name them with --column or --field."
                )
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line} cannot be read as a row ({error}). A cell that begins with a "
            'quote must end with one, and each quote within it is written "".'
        ) from None
