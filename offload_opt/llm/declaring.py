"""Settings that are declared once, as a dataclass's fields, for flags, keywords and a file.

A field's annotation says how to read its value. tyro does the same, but cannot repeat a flag that
takes several files, make a flag's value optional, or tell which flags were given. A resumed run
needs the last, since it keeps every setting that no flag changes.
"""

import argparse
import contextlib
import dataclasses
import difflib
import math
import numbers
import os
import pathlib
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any, Literal

from offload_opt.llm.console import InputError

_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text, in quotes if need be",
    pathlib.Path: "a path",
}


@dataclasses.dataclass(frozen=True)
class Declared:
    """What a setting's name, type and default do not say."""

    help: str
    least: float = 1
    most: float = 2**31
    """Both bound a number."""
    choices: tuple[str, ...] = ()
    is_folder: bool = False
    """Whether it is a folder to write to."""
    is_a_list_of_words: bool = False
    """Whether one flag takes several values, as it does for files."""
    metavar: str | None = None
    alone: str | None = None
    """What its flag means with no value."""
    group: str | None = None
    """Its heading in `--help`."""

    def read(self, kind: Any, value: object) -> Any:
        """`value` as a `kind`, from text if need be. Raises ValueError with what it must be."""
        if typing.get_origin(kind) is tuple:
            values = value if isinstance(value, list | tuple) else [value]
            return tuple(self.read(typing.get_args(kind)[0], x) for x in values)
        choices, plain = _alternatives(kind)
        choices = self.choices or choices
        for choice in choices:
            if str(choice) == str(value):
                return choice
        found = None if self.choices else _as_a(plain, value)
        if found is None:
            wanted = list(map(str, choices))
            if plain and not self.choices:
                wanted.append(_NOUNS[plain])
            raise ValueError(f"must be {' or '.join(wanted)}, not {value!r:.40}")
        if plain in (int, float):
            self._require_in_bounds(found)
        if self.is_folder and "://" in str(value):
            raise ValueError(
                f"{value} is a URL, and this must be a folder. Mount the bucket, as with gcsfuse, "
                "or write to a local folder and copy it"
            )
        return found

    def _require_in_bounds(self, number: float) -> None:
        if not self.least <= number < math.inf:
            raise ValueError(f"must be {self.least} or more")
        if number > self.most:
            raise ValueError(f"must be {self.most:,} or less")

    def parser(self, kind: Any) -> typing.Callable[[str], Any]:
        """`read`, as a `type` for argparse."""

        def parse(text: str) -> Any:
            try:
                return self.read(kind, text)
            except ValueError as error:
                raise argparse.ArgumentTypeError(str(error)) from None

        return parse


def setting(default: Any, help: str, **more: Any) -> Any:
    """A dataclass's field. `more` is for `Declared`."""
    return dataclasses.field(default=default, metadata={Declared: Declared(help, **more)})


def declared(record: type) -> dict[str, dataclasses.Field]:
    return {x.name: x for x in dataclasses.fields(record) if Declared in x.metadata}


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(record: type, given: Mapping[Any, object], source: str = "") -> dict[str, Any]:
    """The values that are not None, by their fields' names. `source` begins any error's message."""
    fields, found = declared(record), {}
    for key, value in given.items():
        if (name := str(key).replace("-", "_")) not in fields:
            nearest = _nearest(name, fields)
            raise InputError(f"{source}{key!r:.40} is not a setting. The nearest is {nearest}.")
        if value is None:
            continue
        try:
            found[name] = fields[name].metadata[Declared].read(fields[name].type, value)
        except ValueError as error:
            raise InputError(f"{source}{name}: {error}.") from None
    return found


def _nearest(name: str, known: Collection[str]) -> str:
    """Initials count first, as `lr` for `learning_rate`."""
    by_initials = [x for x in known if "".join(word[0] for word in x.split("_")) == name]
    return (by_initials or difflib.get_close_matches(name, known, n=1, cutoff=0))[0]


def add_flags(parser: argparse.ArgumentParser, record: type) -> None:
    """A flag for each setting. One that is not given is left None."""
    groups: dict[str | None, Any] = {None: parser}
    for name, field in declared(record).items():
        about: Declared = field.metadata[Declared]
        if about.group not in groups:
            groups[about.group] = parser.add_argument_group(about.group)
        groups[about.group].add_argument(as_flag(name), help=about.help, **_flag(field.type, about))


def _flag(kind: Any, about: Declared) -> dict[str, Any]:
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    options: dict[str, Any] = {"metavar": about.metavar}
    if typing.get_origin(kind) is tuple:
        kind = typing.get_args(kind)[0]
        # A shell's wildcard gives several files at once. Free text takes a flag for each value.
        takes_several = kind is pathlib.Path or about.is_a_list_of_words
        options |= {"nargs": "+", "action": "extend"} if takes_several else {"action": "append"}
    if about.alone:
        options |= {"nargs": "?", "const": about.alone}
    choices, plain = _alternatives(kind)
    listed = about.choices or (None if plain else choices)
    return options | {"type": about.parser(kind), "choices": listed}


def _alternatives(kind: Any) -> tuple[tuple[Any, ...], type | None]:
    """The literal values that an annotation allows, and its other type."""
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    choices, plain = (), None
    for member in typing.get_args(kind) if is_union else [kind]:
        if typing.get_origin(member) is Literal:
            choices = typing.get_args(member)
        elif member is not types.NoneType:
            plain = member
    return choices, plain


def _as_a(kind: type | None, value: Any) -> Any:
    """None if it is no such thing. YAML reads 1e-4 as text, so text may hold a number anywhere."""
    if kind is bool or isinstance(value, bool):
        return value if type(value) is kind else None
    if kind in (str, pathlib.Path) and isinstance(value, str | os.PathLike):
        return os.fspath(value) if kind is str else pathlib.Path(os.path.expanduser(value))
    number = numbers.Integral if kind is int else numbers.Real
    if kind in (int, float) and isinstance(value, str | number):
        with contextlib.suppress(OverflowError, ValueError):
            return kind(value)  # pyright: ignore[reportArgumentType]
    return None
