"""Finds the answers in what a chat template makes of an outline, and checks that nothing is lost.

There is one rule for every template. An answer is learned from a text in which all its own parts
show, after the very prompt that the model would be served before writing it. Templates move the
system prompt, drop earlier reasoning and open only the newest answer with a block for thinking, so
the whole conversation may not be such a text. That answer then gets a text of its own: the model's
prompt, followed by the answer.
"""

import contextlib
import itertools
import json
import os
import re
from typing import NamedTuple

from offload_opt.llm.data.outline import Outline, Part, marks
from offload_opt.llm.data.template import END_THINK, THINK, Spelling, Template

Span = tuple[int, int]
_EMPTY_THINKING = re.compile(rf"\A\s*({THINK})?\s*{END_THINK}\s*")
_START_OF_THINKING = re.compile(rf"\A\s*{THINK}\s*")
_HALF_A_TAG = re.compile(r"(<[^<>\s]*|\[[^][\s]*)\Z")


class Layout(NamedTuple):
    """Its texts still hold the outline's marks."""

    whole: str
    """What the template makes of the whole conversation."""
    passages: list[list[str]]
    """Each is a text in pieces, of which every second one is learned."""
    notes: list[str]
    spelling: Spelling


def lay_out(template: Template, closing: str, outline: Outline) -> Layout:
    """`closing` is the token that ends an answer."""
    messages = outline.conversation.messages
    whole = template.render(messages)
    left = [
        _Answer(template, closing, outline, at) for at, x in enumerate(messages) if x.is_learned
    ]
    # The whole conversation takes all the answers that it can. Then the latest of those that are
    # left gets a text of its own, which may serve for earlier ones too.
    found: list[tuple[list[Span], str]] = []
    text = whole
    while True:
        spans = {answer: span for answer in left if (span := answer.span_in(text))}
        if spans:
            found.append((list(spans.values()), text))
        if not (left := [answer for answer in left if answer not in spans]):
            break
        text = left[-1].own_text()
    passages = [_cut(text, spans) for spans, text in reversed(found)]
    notes = _left_out(outline, "".join(text for _, text in found))
    if len(passages) > 1:
        notes.append("The chat template shows answers in different ways, so they take several rows")
    if template.spelling.short_ids:
        notes.append("The ids of tool calls become ones that the chat template accepts")
    return Layout(whole, passages, notes, template.spelling)


def _cut(text: str, spans: list[Span]) -> list[str]:
    edges = [0, *itertools.accumulate(itertools.chain(*spans), max), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges)]


def _numbers(text: str) -> set[int]:
    return {mark.number for mark in marks(text)}


def _left_out(outline: Outline, shown: str) -> list[str]:
    """A note on each part that no text shows. If an answer rests on it, that is an error."""
    notes, numbers = list[str](), _numbers(shown)
    last = max(at for at, x in enumerate(outline.conversation.messages) if x.is_learned)
    for number, part in enumerate(outline.parts):
        if number in numbers:
            continue
        if part.message < last and part.is_context:
            raise loss_of(part)
        notes.append(f"The chat template leaves out a message's {part.kind}")
    if not all(name in shown for name in _parameters_of(outline.conversation.tools)):
        notes.append("The chat template leaves out a tool's parameters")
    return notes


def _parameters_of(tools: str) -> list[str]:
    names: list[str] = []

    def visit(schema: dict[str, object]) -> dict[str, object]:
        properties = schema.get("properties")
        names.extend(filter(str.isidentifier, properties) if isinstance(properties, dict) else ())
        return schema

    json.loads(tools or "[]", object_hook=visit)
    return names


def loss_of(part: Part | str) -> ValueError:
    return ValueError(
        f"the chat template leaves out {part}. Change the record, or pass a --chat-template that "
        "shows it."
    )


def _shared(one: str, other: str) -> int:
    """The length of their common start. Two tags that only begin alike are no part of it."""
    common = os.path.commonprefix([one, other])  # noqa: RUF071, as these are not paths
    return len(common if common in (one, other) else _HALF_A_TAG.sub("", common))


def _end_of_marks(text: str) -> int:
    return max((mark.end for mark in marks(text)), default=0)


def _before_thinking(prompt: str) -> str:
    """A prompt may open the reasoning for the model, or close it. That tag is the answer's."""
    tail = _end_of_marks(prompt)
    return prompt[:tail] + prompt[tail:].partition(THINK)[0]


def _is_left_thinking(prompt: str) -> bool:
    _, tag, rest = prompt[_end_of_marks(prompt) :].partition(THINK)
    return bool(tag) and END_THINK not in rest


def _after(prompt: str, text: str) -> int | None:
    """Where `text` stops following the end of `prompt`. They may differ before its last mark."""
    found = list(marks(prompt))
    if not found:
        return _shared(prompt, text)
    twin = next((mark for mark in marks(text) if mark.number == found[-1].number), None)
    return twin and twin.end + _shared(prompt[found[-1].end :], text[twin.end :])


class _Answer:
    """The message at one place of an outline."""

    def __init__(self, template: Template, closing: str, outline: Outline, at: int) -> None:
        messages = outline.conversation.messages
        earlier, self._message = messages[:at], messages[at]
        self._parts, self._closing = outline.parts, closing
        self._as_last = template.render([*earlier, self._message])
        """The conversation, if it ended with this answer."""
        opened = template.render(earlier, opens=True) if earlier else ""
        self._prompt = self._header = _before_thinking(opened)
        """What is learned begins after the header."""
        self._plain_header = self._prompt
        """All that the template writes before a last answer that is only text."""
        with contextlib.suppress(ValueError):
            self._plain_header = template.header(earlier)
        if not earlier or opened == template.render(earlier):  # It has no generation prompt.
            self._header = _before_thinking(self._plain_header)

        # The numbers of its own marks, of those that it must show, and of those that it rests on.
        self._own = {number for number, part in enumerate(self._parts) if part.message == at}
        self._written = {number for number in self._own if self._parts[number].is_learned}
        self._read = _numbers(self._prompt) | (_numbers(self._as_last) - self._own)
        self._thinks = any(self._parts[number].kind == "reasoning" for number in self._own)
        self._served = opened
        """What a text must begin with, for the answer to be learned from it."""
        if not self._read <= _numbers(opened):  # It shows a part only once it is answered.
            self._served = ""
        elif self._thinks and not _is_left_thinking(opened):
            # This prompt may shut out reasoning. The answer is for a server that lets it think.
            tail = _end_of_marks(opened)
            twin = _after(opened[:tail], self._as_last) or 0
            followed = _shared(self._prompt[tail:], self._as_last[twin:])
            self._served = self._prompt[: tail + followed]

    def span_in(self, text: str) -> Span | None:
        """None unless the answer can be learned from this text."""
        span = self._find(text) if text.startswith(self._served) else None
        return span if span and not self._missing(text, span) else None

    def own_text(self) -> str:
        """One from which it can be. Raises ValueError if the template has none."""
        if self.span_in(self._as_last):
            return self._as_last
        text = self._served + self._continuation()
        is_plain = not (self._message.calls or self._message.reasoning)
        if not self.span_in(text) and is_plain and END_THINK in self._message.content:
            # Some templates strip reasoning from every answer, although the model writes it.
            opening = self._served if _is_left_thinking(self._served) else self._header
            text = opening + self._fitted(self._message.content + self._closing)
        if self.span_in(text):
            return text
        missing = self._missing(text, self._find(text) or (0, 0))
        raise loss_of(self._parts[min(missing)] if missing else "an answer")

    def _continuation(self) -> str:
        """What the model is to write after the prompt that it is served."""
        start = _after(self._served, self._as_last) or 0
        if self._as_last.endswith(self._served[_end_of_marks(self._served) :], 0, start):
            return self._as_last[start:]
        # The template opens an answer that is to be written otherwise than one that is given.
        header = self._prompt if self._thinks else self._plain_header
        return self._fitted(self._as_last[_after(header, self._as_last) or 0 :])

    def _fitted(self, answer: str) -> str:
        """Goes on from the prompt's own tags for thinking, so that each stands once."""
        answer = _EMPTY_THINKING.sub("", answer)
        if not _is_left_thinking(self._served):
            return answer
        if self._thinks:
            return _START_OF_THINKING.sub("", answer)
        return (f"\n{END_THINK}\n\n" if self._served.endswith("\n") else END_THINK) + answer

    def _missing(self, text: str, span: Span) -> set[int]:
        start, end = span
        return (self._read - _numbers(text[:start])) | (self._written - _numbers(text[start:end]))

    def _find(self, text: str) -> Span | None:
        if (start := _after(self._header, text)) is None:
            return None
        later = [mark for mark in marks(text) if mark.start >= start]
        written = max((mark.end for mark in later if mark.number in self._own), default=start)
        limit = min((mark.start for mark in later if mark.start >= written), default=len(text))
        closed = text.find(self._closing, written, limit) if self._closing else -1
        if closed >= 0:
            return start, closed + len(self._closing)
        # It ends in some other way, which shows when it is the last message.
        tail = _end_of_marks(self._as_last) if self._own else _after(self._header, self._as_last)
        if self._closing and self._closing in self._as_last[tail:]:
            return None  # The template ends earlier answers otherwise than the model is to.
        return start, written + _shared(self._as_last[tail:].rstrip(), text[written:limit])
