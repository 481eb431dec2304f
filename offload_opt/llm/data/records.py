"""Reads a record in any of the common formats. A bad one raises ValueError.

A conversation keeps its nested JSON as text, so that it can be a cache's key.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from offload_opt.llm.data import controls, nulls
from offload_opt.llm.data.fields import Fields, dumped, encodable, parsed
from offload_opt.llm.data.files import Json, without_nulls
from offload_opt.llm.data.messages import Message, read_messages
from offload_opt.llm.data.notes import Notes
from offload_opt.llm.data.tables import folded

TURNS = ("messages", "conversations", "conversation")
CHAT_FIELDS = (*TURNS, "prompt", "completion", "instruction", "question")
"""Any of these makes a record more than a text."""
_OPTIONS = ("enable_thinking", "reasoning_effort", "documents")
"""Variables of chat templates, which a record may give outside its `chat_template_kwargs`."""
_BESIDE_A_PAIR = ("system", "system_prompt", "history", "tools", "functions")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{(?=.*["']role["']\s*:).*["']content["']\s*:""", re.S)


class Conversation(NamedTuple):
    messages: tuple[Message, ...]
    tools: str = ""
    """A JSON array, if there are any."""
    options: str = ""
    """A JSON object of variables for the chat template, if there are any."""

    @property
    def has_something_to_learn(self) -> bool:
        return any(message.is_learned for message in self.messages)


class Pair(NamedTuple):
    """A prompt and its completion. With a chat template, they are a question and its answer."""

    prompt: str
    completion: str
    separator: str = ""
    """What parts them if there is no template."""
    is_bare: bool = False
    """Whether it goes without the template even if there is one."""


class Document(NamedTuple):
    text: str


Record = Conversation | Pair | Document


def renamed(value: Json, columns: Mapping[str, str], field: str | None) -> Json:
    """With our names for its fields. `columns` has the file's name for some of those."""
    if not isinstance(value, dict):
        return value
    if columns:
        spelled = {folded(key): key for key in value}
        theirs = {ours: spelled[folded(x)] for ours, x in columns.items() if folded(x) in spelled}
        others = {key: x for key, x in value.items() if key not in theirs.values()}
        value = others | {ours: value[key] for ours, key in theirs.items()}
    # Files of questions and answers capitalize as they please. Other formats keep their case.
    if value.keys() & {*CHAT_FIELDS, field or "text"} <= {"question"}:
        return {key if key == field else key.lower(): x for key, x in value.items()}
    return value


def with_only_the_last_answer(record: Record) -> Record:
    if not (isinstance(record, Conversation) and record.has_something_to_learn):
        return record
    last = max(at for at, message in enumerate(record.messages) if message.is_learned)
    messages = (x._replace(is_learned=at == last) for at, x in enumerate(record.messages))
    return record._replace(messages=tuple(messages))


def read(value: Json, field: str | None, notes: Notes) -> Record:
    """`field` names the text of a document, and then outranks an Alpaca record's fields.

    A record that is marked as not to be learned becomes a conversation with no messages.
    """
    fields = Fields(value, "the record", notes)
    nulls.remove_added(fields.left, CHAT_FIELDS, notes)
    record = _in_its_format(fields, field)
    is_document = isinstance(record, Document)
    is_off = controls.is_learned(fields, is_answer=not is_document) is False
    if is_off or (isinstance(record, Conversation) and not record.has_something_to_learn):
        notes.add("A record that is marked as not to be learned is left out")
        return Conversation(())
    controls.refuse_media(fields, record.text if is_document else None)
    if is_document:
        if not record.text.strip():
            notes.add("An empty text is left out")
    else:
        _check_answers(fields, as_turns(record) if isinstance(record, Pair) else record.messages)
    fields.note_the_rest()
    return record


def _check_answers(fields: Fields, messages: Sequence[Message]) -> None:
    """No field that is still unread may hold the answer, or what the answer rests on."""
    last = messages[-1]
    controls.check_preference(fields, last.content if last.role == "assistant" else None)
    for key in ("history", "instruction", "input", "context"):
        value = fields.left.get(key)
        if not value or (key == "history" and value == "[]"):
            continue
        if not is_shown(value, messages):
            raise ValueError(
                f"its field {key!r} would not be shown before the answer. Put it into the prompt, "
                "or rename it if the answer does not rest on it."
            )
    if any(x.is_learned and not (x.content.strip() or x.calls or x.reasoning) for x in messages):
        fields.notes.add("An empty answer is learned")


def is_shown(value: Json, messages: Sequence[Message]) -> bool:
    """Files often repeat a record's texts in the fields of a second format."""
    if isinstance(value, list):
        return all(is_shown(x, messages) for x in value)
    if isinstance(value, dict):
        return is_shown(value.get("content"), messages)
    return not isinstance(value, str) or any(value.strip() in x.content for x in messages)


def _in_its_format(fields: Fields, field: str | None) -> Record:
    """Files often have the fields of several formats, so the order of these tests matters."""
    keys, text = fields.left, field or "text"
    turns = fields.first_of(*TURNS)
    # Beside a text, a `conversation` that is no list is only an id or a title.
    is_list = isinstance(keys.get(turns), list) or turns == "messages"
    if keys.get(turns) and (is_list or (text not in keys and turns != field)):
        return _conversation(fields, read_messages(fields, turns))
    if _is_messages_as_text(keys.get("prompt")) and _is_messages_as_text(keys.get("completion")):
        keys |= {key: fields.items(key) for key in ("prompt", "completion")}
    if "chosen" in keys and keys.keys().isdisjoint((text, "completion", "output", "response")):
        raise ValueError(
            "it is a pair of preferences, and this run is not on those. They need a 'rejected' "
            "answer and a run of their own. To learn only the better answer, add --column "
            "completion=chosen, or messages=chosen if that has the question too."
        )
    if isinstance(keys.get("prompt"), list):
        prompt = read_messages(fields, "prompt", learns=False)
        if isinstance(keys.get("completion"), str):
            return _conversation(fields, [*prompt, _answer(fields.text("completion"))])
        if not keys.get("completion"):
            raise ValueError("the field 'completion' of the record is missing.")
        return _conversation(fields, [*prompt, *read_messages(fields, "completion")])
    if "completion" in keys or ("prompt" in keys and text not in keys):
        answer = fields.first_of("completion", "response", "answer")
        return _exchange(fields, Pair(fields.text("prompt"), fields.text(answer)))
    # Alpaca's own file also has each record as a `text`, in a prompt that is not the model's.
    answer = fields.first_of("output", "response")
    if "instruction" in keys and field not in keys and (answer in keys or text not in keys):
        return _instruction(fields, "instruction", answer)
    if text in keys or text in fields.nulls:
        return Document(fields.text(text, ""))
    if "question" in keys:
        return _instruction(fields, "question", fields.first_of("answer", "response", "output"))
    raise ValueError(
        "it needs the field 'messages' or 'conversations', 'prompt' and 'completion', 'question' "
        f"and 'answer', 'instruction' and 'output', or {text!r}. It has {list(keys)!r:.100}. Name "
        "those as in --column prompt=NAME --column completion=NAME, or a text with --field."
    )


def _instruction(fields: Fields, question: str, answer: str) -> Pair | Conversation:
    parts = fields.text(question), fields.text(fields.first_of("input", "context"), "")
    return _exchange(fields, Pair("\n\n".join(filter(None, parts)), fields.text(answer), "\n\n"))


def _is_messages_as_text(value: Json) -> bool:
    return isinstance(value, str) and bool(_MESSAGES_AS_TEXT.match(value))


def _answer(text: str) -> Message:
    return Message("assistant", text, is_learned=True)


def as_turns(pair: Pair) -> tuple[Message, Message]:
    return Message("user", pair.prompt), _answer(pair.completion)


def _exchange(fields: Fields, pair: Pair) -> Pair | Conversation:
    """Alpaca's records may have earlier exchanges, whose answers are learned too."""
    if not any(map(fields.left.get, (*_BESIDE_A_PAIR, *_OPTIONS, "chat_template_kwargs"))):
        return pair
    messages: list[Message] = []
    for earlier in fields.items("history"):
        match earlier:
            case [str(question), str(answer)]:
                question, answer = (encodable(x, fields.notes) for x in (question, answer))
                messages += as_turns(Pair(question, answer))
            case _:
                raise ValueError("each item of 'history' must be a list of two strings.")
    return _conversation(fields, [*messages, *as_turns(pair)])


def _conversation(fields: Fields, turns: Iterable[Message]) -> Conversation:
    messages = list(turns)
    if not any(message.role == "assistant" for message in messages):
        controls.check_preference(fields, None)
        raise ValueError("no message has the 'role' assistant, so there is nothing to learn.")
    if system := fields.text(fields.first_of("system", "system_prompt"), ""):
        if messages[0].role != "system":
            messages.insert(0, Message("system", system))
        elif messages[0].content != system:
            raise ValueError("its 'system' field and its first message differ. Keep one of them.")
    older: list[Json] = [{"type": "function", "function": x} for x in fields.items("functions")]
    tools = fields.items("tools") + older
    return Conversation(
        tuple(messages), dumped(tools, fields.notes) if tools else "", _options(fields)
    )


def _options(fields: Fields) -> str:
    name = "the field 'chat_template_kwargs'"
    given = Fields(parsed(fields.take("chat_template_kwargs") or {}, name), name, fields.notes)
    options: dict[str, Json] = {}
    for key in _OPTIONS:
        if (value := fields.take(key)) not in (None, "", [], "[]"):
            options[key] = controls.decoded(value) if key == "enable_thinking" else value
    options |= given.left
    return dumped(without_nulls(options), fields.notes) if options else ""
