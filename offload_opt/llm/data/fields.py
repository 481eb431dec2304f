"""Takes the fields of a record's JSON objects one at a time, and checks their types."""

import json
import math

from offload_opt.llm.data.files import Json
from offload_opt.llm.data.notes import Notes


class Fields:
    """A JSON object that forgets each field as it is taken, so that the unread ones remain."""

    def __init__(self, value: Json, name: str, notes: Notes) -> None:
        if not isinstance(value, dict):
            raise ValueError(f"{name} is {value!r:.40}. It must be a JSON object.")
        self.left: dict[str, Json] = {key: x for key, x in value.items() if not _is_null(x)}
        self.nulls = value.keys() - self.left.keys()
        self.name, self.notes = name, notes

    def first_of(self, *keys: str) -> str:
        """The first key that is filled in, or else that is there, or else the first."""
        present = [key for key in keys if key in self.left]
        filled = [key for key in present if self.left[key]]
        return (filled or present or keys)[0]

    def take(self, key: str) -> Json:
        return self.left.pop(key, None)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.left.pop(key, default)
        if not isinstance(value, str):
            found = "is missing" if value is None else f"is {value!r:.40}"
            raise ValueError(f"the field {key!r} of {self.name} {found}. It must be a string.")
        return encodable(value, self.notes)

    def items(self, key: str) -> list[Json]:
        """A list, which tables often store as a string of JSON."""
        value = parsed(self.take(key) or [], f"the field {key!r} of {self.name}")
        if not isinstance(value, list):
            raise ValueError(f"the field {key!r} of {self.name} must be a list.")
        return value

    def note_the_rest(self, owner: str = "") -> None:
        for key, value in self.left.items():
            if value not in ("", [], {}):
                self.notes.add(f"The field {key!r:.40}{owner} is not used")


def _is_null(value: Json) -> bool:
    """A record that came through pandas has NaN for what it lacks."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def encodable(text: str, notes: Notes) -> str:
    mended = text if text.isascii() else text.encode(errors="replace").decode()
    if mended != text:
        notes.add("Half of a surrogate pair becomes '?'")
    return mended


def parsed(value: Json, name: str) -> Json:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is a string that is not JSON ({error}).") from None


def dumped(value: Json, notes: Notes) -> str:
    try:
        return encodable(json.dumps(value, ensure_ascii=False), notes)
    except TypeError as error:  # Parquet also has bytes and dates.
        raise ValueError(f"{error}. Store it as text.") from None
