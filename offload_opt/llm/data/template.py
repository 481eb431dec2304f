"""Hands a conversation to a model's chat template, in the form that the template takes."""

import dataclasses
import functools
import hashlib
import inspect
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from offload_opt.llm.console import one_line
from offload_opt.llm.data.files import Json
from offload_opt.llm.data.messages import REASONING_FIELDS, Call, Message
from offload_opt.llm.data.records import Conversation

if TYPE_CHECKING:
    from transformers import TokenizersBackend

THINK, END_THINK = "<think>", "</think>"
_STAND_IN = "ANSWER7"


class Refusal(ValueError):
    """The template raised an error."""


class Spelling(NamedTuple):
    """Templates disagree on how a tool call is given."""

    arguments_as_text: bool = False
    short_ids: bool = False
    """Mistral's takes only ids of nine letters and digits."""


SPELLINGS = (Spelling(), Spelling(arguments_as_text=True), Spelling(short_ids=True))


@dataclasses.dataclass(frozen=True)
class Template:
    """A tokenizer's, with all that it is given besides a conversation's messages."""

    tokenizer: "TokenizersBackend"
    tools: str = ""
    options: str = ""
    spelling: Spelling = SPELLINGS[0]

    @functools.cached_property
    def source(self) -> str:
        given = self.tokenizer.chat_template
        return "".join(given.values()) if isinstance(given, dict) else given or ""

    def for_record(self, conversation: Conversation, spelling: Spelling) -> Self:
        """With its tools, and with its variables, as a server passes on `chat_template_kwargs`."""
        _, tools, options = conversation
        if options:
            own = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys()
            if taken := json.loads(options).keys() & (own - {"documents"}):
                raise ValueError(f"'chat_template_kwargs' cannot set {min(taken)!r}. Remove it.")
        return dataclasses.replace(self, tools=tools, options=options, spelling=spelling)

    def render(self, messages: Sequence[Message], *, opens: bool = False) -> str:
        """With `opens`, it goes on to open an answer, as it does for a model that is to write."""
        if not self.source:
            raise ValueError(
                "the model has no chat template. Use its Instruct version, or --chat-template."
            )
        given = _with_short_ids(messages) if self.spelling.short_ids else messages
        try:
            text = self.tokenizer.apply_chat_template(
                [_as_json(message, self.spelling) for message in given],  # pyright: ignore[reportArgumentType]
                tools=json.loads(self.tools) if self.tools else None,
                tokenize=False,
                add_generation_prompt=opens,
                **json.loads(self.options or "{}"),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise Refusal(f"the chat template refuses it: {one_line(error)}") from None
        return str(text)

    def header(self, messages: Sequence[Message]) -> str:
        """All that it writes before the text of an answer to these."""
        answered = self.render([*messages, Message("assistant", _STAND_IN)])
        return answered.partition(_STAND_IN)[0]

    def closing(self) -> str:
        """The token that ends an answer, if there is one. The model must learn it, to stop."""
        turns = [Message("user", "a"), Message("assistant", _STAND_IN)]
        tail = self.render(turns).partition(_STAND_IN)[2]
        found = (token for token in self.tokenizer.get_added_vocab() if token in tail)
        return min(filter(str.strip, found), key=tail.index, default="")


def _as_json(message: Message, spelling: Spelling) -> dict[str, Json]:
    fields: dict[str, Json] = {key: json.loads(value) for key, value in message.others}
    fields |= {"role": message.role, "content": message.content}
    if message.reasoning:
        fields |= dict.fromkeys(REASONING_FIELDS, message.reasoning)
    if message.calls:
        fields["tool_calls"] = [_call_as_json(call, spelling) for call in message.calls]
    return fields


def _call_as_json(call: Call, spelling: Spelling) -> dict[str, Json]:
    arguments = call.arguments if spelling.arguments_as_text else json.loads(call.arguments)
    function: Json = {"name": call.name, "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})


def _with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """A result that names no call answers the oldest call that has none yet."""

    def shortened(name: str) -> str:
        return hashlib.sha256(name.encode()).hexdigest()[:9]

    renamed, waiting = list[Message](), list[str]()
    for at, message in enumerate(messages):
        names = [call.id or f"{at}.{number}" for number, call in enumerate(message.calls)]
        pairs = zip(message.calls, names, strict=True)
        calls = tuple(call._replace(id=shortened(name)) for call, name in pairs)
        others = dict(message.others)
        waiting += names
        if message.role == "tool" and waiting:
            oldest = waiting.pop(0)
            name = str(json.loads(others["tool_call_id"])) if "tool_call_id" in others else oldest
            others["tool_call_id"] = json.dumps(shortened(name))
        renamed.append(message._replace(calls=calls, others=tuple(others.items())))
    return renamed
