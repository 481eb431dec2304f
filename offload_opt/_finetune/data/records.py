"""Reads a record in any of the common formats. A bad one raises ValueError.

A conversation keeps its nested JSON as text, so that it can be a cache's key.
"""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from offload_opt._finetune.data.files import Json
from offload_opt._finetune.data.notes import Notes

_TURNS = ("messages", "conversations", "conversation")
CHAT_FIELDS = (*_TURNS, "prompt", "completion", "instruction")
"""Any of these makes a record more than a text."""
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""
    id: str = ""


class Message(NamedTuple):
    role: str
    content: str
    is_learned: bool = False
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    others: tuple[tuple[str, str], ...] = ()
    """Fields that mean nothing to us and may to a template, each with its value in JSON."""


class Conversation(NamedTuple):
    messages: tuple[Message, ...]
    tools: str = ""
    """A JSON array, if there are any."""


class Pair(NamedTuple):
    """A prompt and its completion. With a chat template, they are a question and its answer."""

    prompt: str
    completion: str
    separator: str = ""
    """What parts them if there is no template."""


class Document(NamedTuple):
    text: str


Record = Conversation | Pair | Document


class _Fields:
    """A JSON object that forgets each field as it is taken, so that the unread ones remain."""

    def __init__(self, value: Json, name: str, notes: Notes) -> None:
        if not isinstance(value, dict):
            raise ValueError(f"{name} is {value!r:.40}. It must be a JSON object.")
        self.left = {key: x for key, x in value.items() if x is not None}
        self.name, self.notes = name, notes

    def first_of(self, *keys: str) -> str:
        """The first key that is filled in, or else that is there, or else the first."""
        present = [key for key in keys if key in self.left]
        return next(filter(self.left.get, present), [*present, *keys][0])

    def take(self, key: str) -> Json:
        return self.left.pop(key, None)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.left.pop(key, default)
        if not isinstance(value, str):
            found = "is missing" if value is None else f"is {value!r:.40}"
            raise ValueError(f"the field {key!r} of {self.name} {found}. It must be a string.")
        return _encodable(value, self.notes)

    def items(self, key: str) -> list[Json]:
        """A list, which tables often store as a string of JSON."""
        value = _parsed(self.take(key) or [], f"the field {key!r} of {self.name}")
        if not isinstance(value, list):
            raise ValueError(f"the field {key!r} of {self.name} must be a list.")
        return value

    def note_the_rest(self, owner: str = "") -> None:
        for key, value in self.left.items():
            if value not in ("", [], {}):
                self.notes.add(f"The field {key!r:.40}{owner} is not used")


def _encodable(text: str, notes: Notes) -> str:
    mended = text if text.isascii() else text.encode(errors="replace").decode()
    if mended != text:
        notes.add("Half of a surrogate pair becomes '?'")
    return mended


def _parsed(value: Json, name: str) -> Json:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is a string that is not JSON ({error}).") from None


def _dumped(value: Json, notes: Notes) -> str:
    try:
        return _encodable(json.dumps(value, ensure_ascii=False), notes)
    except TypeError as error:  # Parquet also has bytes and dates.
        raise ValueError(f"{error}. Store it as text.") from None


def read(value: Json, field: str | None, notes: Notes) -> Record:
    """`field` names the text of a document, and then outranks an Alpaca record's fields."""
    fields = _Fields(value, "the record", notes)
    record = _in_its_format(fields, field)
    fields.note_the_rest()
    return record


def _in_its_format(fields: _Fields, field: str | None) -> Record:
    keys, text = fields.left, field or "text"
    turns = fields.first_of(*_TURNS)
    is_list = isinstance(keys.get(turns), list) or turns == "messages"
    if keys.get(turns) and (is_list or (text not in keys and turns != field)):
        return _conversation(fields, _messages(fields, turns))
    if isinstance(keys.get("prompt"), list):
        prompt = _messages(fields, "prompt", learns=False)
        if isinstance(keys.get("completion"), str):
            return _conversation(fields, [*prompt, _answer(fields.text("completion"))])
        return _conversation(fields, [*prompt, *_messages(fields, "completion")])
    if "completion" in keys or ("prompt" in keys and text not in keys):
        answer = fields.first_of("completion", "response")
        return _exchange(fields, Pair(fields.text("prompt"), fields.text(answer)))
    answer = fields.first_of("output", "response")
    if "instruction" in keys and field not in keys and (answer in keys or text not in keys):
        parts = fields.text("instruction"), fields.text(fields.first_of("input", "context"), "")
        pair = Pair("\n\n".join(filter(None, parts)), fields.text(answer), "\n\n")
        return _exchange(fields, pair)
    if text in keys:
        return Document(fields.text(text))
    raise ValueError(
        "it needs the field 'messages' or 'conversations', 'prompt' and 'completion', "
        f"'instruction' and 'output', or {text!r}. --field names another text field."
    )


def _answer(text: str) -> Message:
    return Message("assistant", text, is_learned=True)


def as_turns(pair: Pair) -> tuple[Message, Message]:
    return Message("user", pair.prompt), _answer(pair.completion)


def _exchange(fields: _Fields, pair: Pair) -> Pair | Conversation:
    """Alpaca's records may have earlier exchanges, whose answers are learned too."""
    if not any(map(fields.left.get, ("system", "system_prompt", "history", "tools", "functions"))):
        if not pair.completion.strip():
            fields.notes.add("An empty answer is learned")
        return pair
    messages: list[Message] = []
    for earlier in fields.items("history"):
        match earlier:
            case [str(question), str(answer)]:
                messages += as_turns(
                    Pair(*(_encodable(x, fields.notes) for x in (question, answer)))
                )
            case _:
                raise ValueError("each item of 'history' must be a list of two strings.")
    return _conversation(fields, [*messages, *as_turns(pair)])


def _conversation(fields: _Fields, turns: Iterable[Message]) -> Conversation:
    messages = list(turns)
    if not any(message.is_learned for message in messages):
        raise ValueError(
            "no message has the 'role' assistant and a 'weight' other than 0, so there is nothing "
            "to learn."
        )
    if any(x.is_learned and not (x.content.strip() or x.calls or x.reasoning) for x in messages):
        fields.notes.add("An empty answer is learned")
    if system := fields.text(fields.first_of("system", "system_prompt"), ""):
        if messages[0].role != "system":
            messages.insert(0, Message("system", system))
        elif messages[0].content != system:
            raise ValueError("its 'system' field and its first message differ. Keep one of them.")
    older: list[Json] = [{"type": "function", "function": x} for x in fields.items("functions")]
    tools = fields.items("tools") + older
    return Conversation(tuple(messages), _dumped(tools, fields.notes) if tools else "")


def _messages(record: _Fields, key: str, *, learns: bool = True) -> Iterator[Message]:
    for number, value in enumerate(record.items(key), 1):
        yield _message(_Fields(value, f"message {number} in {key!r}", record.notes), learns)


def _message(fields: _Fields, learns: bool) -> Message:
    given = fields.text(fields.first_of("role", "from"))
    if (role := _ROLES.get(given.lower())) is None:
        raise ValueError(
            f"the 'role' of {fields.name} is {given!r:.40}. Use system, user, assistant or tool."
        )
    if (weight := fields.take("weight")) not in (None, 0, 1):
        raise ValueError(f"the 'weight' of {fields.name} is {weight!r:.40}. Use 0 or 1.")
    key, calls = fields.first_of("content", "value"), fields.items("tool_calls")
    if given == "function_call":  # ShareGPT has the call in place of the text.
        inside = _parsed(fields.take(key), f"the call in {fields.name}")
        calls = [*calls, *inside] if isinstance(inside, list) else [*calls, inside]
    if older := fields.take("function_call"):
        calls = [*calls, _parsed(older, f"the call in {fields.name}")]
    reasoning = fields.text(fields.first_of(*REASONING_FIELDS), "")
    given_content = fields.left.get(key)
    if role == "tool" and not (isinstance(given_content, str | None) or _is_text(given_content)):
        content = _dumped(fields.take(key), fields.notes)
    elif isinstance(given_content, list):
        content, thoughts = _joined(fields.items(key), fields)
        reasoning += thoughts
    else:
        content = fields.text(key, "" if calls or reasoning else None)
    return Message(
        role,
        content,
        learns and role == "assistant" and weight != 0,
        reasoning,
        tuple(_call(call, fields) for call in calls),
        tuple((name, _dumped(value, fields.notes)) for name, value in fields.left.items()),
    )


def _is_text(value: Json) -> bool:
    """Whether a tool's result is text in parts. Any other list is data."""
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(isinstance(x, dict) and x.get("type") == "text" for x in parts)


def _joined(parts: list[Json], message: _Fields) -> tuple[str, str]:
    """The text and the reasoning of content that is given as parts."""
    content = reasoning = ""
    for value in parts:
        typed: Json = {"type": "text", "text": value} if isinstance(value, str) else value
        part = _Fields(typed, f"a part of {message.name}", message.notes)
        kind = part.text("type")
        if kind in ("text", "input_text", "output_text"):
            content += part.text("text")
        elif kind in REASONING_FIELDS:
            reasoning += part.text(part.first_of("text", kind))
        else:
            raise ValueError(f"{part.name} has the type {kind!r:.40}. Only text can be learned.")
        part.note_the_rest(" of a part")
    return content, reasoning


def _call(value: Json, message: _Fields) -> Call:
    name, notes = f"a call in {message.name}", message.notes
    outer = _Fields(value, name, notes)
    outer.take("type")
    inner = _Fields(outer.take("function"), name, notes) if "function" in outer.left else outer
    key = inner.first_of("arguments", "parameters")
    arguments = _parsed(inner.take(key) or {}, f"the {key!r} of {name}")
    if not isinstance(arguments, dict):
        raise ValueError(f"the {key!r} of {name} must be a JSON object, or one in a string.")
    call = Call(inner.text("name"), _dumped(arguments, notes), str(outer.take("id") or ""))
    for fields in (outer, inner):
        fields.note_the_rest(" of a call")
    return call
