"""Turns a conversation into texts, with the spans of them that are learned."""

import functools
import itertools
import json
import re
from typing import TYPE_CHECKING, NamedTuple

from offload_opt.llm.data import layout, outline
from offload_opt.llm.data.layout import Layout, Span
from offload_opt.llm.data.messages import Message
from offload_opt.llm.data.notes import Notes
from offload_opt.llm.data.records import Conversation
from offload_opt.llm.data.template import SPELLINGS, THINK, Refusal, Template

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_OUTLINES_KEPT = 512
_NEEDED = ("tools", "functions", "function_calls")
"""Some templates take these from a message, and an answer may rest on them."""
_FIRST_TAG = re.compile(r"<[^>]*>|\[[^\]]*\]|\S+")
_COMMON_TAG = (
    r"<\|(?:im_start|im_end|start_header_id|end_header_id|system|user|assistant|start)\|>"
    r"|<start_of_turn>|<\|turn>|\[/?INST\]|\[SYSTEM_PROMPT\]|<\uff5c(?:User|Assistant)\uff5c>"
)
_COMMON_TURN = re.compile(rf"\s*(?:<[^>]*>\s*)?(?:{_COMMON_TAG}).*?(?:{_COMMON_TAG})", re.DOTALL)


class Passage(NamedTuple):
    text: str
    spans: list[Span]
    needs_start: bool = False
    needs_end: bool = False
    """Whether to add the tokenizer's own tokens for each, unless the text has them."""


class Chat:
    def __init__(self, tokenizer: "TokenizersBackend", notes: Notes) -> None:
        self.template, self._notes = Template(tokenizer), notes
        self._start, self._end = str(tokenizer.bos_token or ""), str(tokenizer.eos_token or "")
        self._tags = outline.tags_in(self.template.source)
        self._layout = functools.lru_cache(_OUTLINES_KEPT)(self._first_layout_that_works)

    @functools.cached_property
    def closing(self) -> str:
        return self.template.closing()

    @functools.cached_property
    def _markup(self) -> "_Markup":
        return _Markup(self.template, self._start, self.closing)

    def passages(self, conversation: Conversation) -> list[Passage]:
        """Raises ValueError if the template would lose or change a part of it."""
        if not conversation.has_something_to_learn:
            return []
        if passage := self._as_rendered(conversation):
            return [passage]
        self._check_options(conversation.options)
        messages = [self._without_own_ends(message) for message in conversation.messages]
        conversation = conversation._replace(messages=tuple(map(self._without_unread, messages)))
        marker = outline.Marker(self._tags)
        found: Layout = self._layout(marker.outline(conversation))
        real = self.template.for_record(conversation, found.spelling).render(conversation.messages)
        if outline.filled(found.whole, marker.texts) != real:
            self._check_texts(found, marker.texts, real)
        for note in found.notes:
            self._notes.add(note)
        return [self._passage(pieces, marker.texts) for pieces in found.passages]

    def _as_rendered(self, conversation: Conversation) -> Passage | None:
        """None unless its question is in a chat template already."""
        prompt = next((x.content for x in conversation.messages if x.role == "user"), "")
        if not self._markup.has_turns(prompt):
            return None
        answer = conversation.messages[-1]
        is_pair = len(conversation.messages) == 2 and not conversation.tools
        is_plain = answer.is_learned and not (answer.calls or answer.reasoning)
        if not (is_pair and is_plain and (parts := self._markup.split(prompt, answer.content))):
            raise ValueError(
                "its prompt is in a chat template already, and is not a whole prompt of this "
                "model's template with one answer. Give the record as 'messages' of plain texts."
            )
        self._notes.add("A prompt that is in the chat template already is taken as it is")
        read, learned = parts[0], self._without_ends(parts[1]) + self.closing
        span = len(read), len(read) + len(learned)
        return Passage(read + learned, [span], self._markup.has_start, needs_end=not self.closing)

    def _check_options(self, options: str) -> None:
        for key in json.loads(options or "{}"):
            if key in self.template.source:
                continue
            if key == "documents":
                raise layout.loss_of("the field 'documents'")
            self._notes.add(f"The chat template has no variable {key!r:.40}")

    def _check_texts(self, found: Layout, texts: list[str], real: str) -> None:
        """The template has treated the record otherwise than its outline. It may lose nothing."""
        for mark in outline.marks(found.whole):
            if outline.filled(found.whole[mark.start : mark.end], texts) not in real:
                raise ValueError(
                    f"the chat template changes its text {texts[mark.number]!r:.60}. Change the "
                    "record, or pass a --chat-template that keeps it."
                )
        self._notes.add("The chat template adds to a record for what it says; that is not learned")

    def _passage(self, pieces: list[str], texts: list[str]) -> Passage:
        pieces = [outline.filled(piece, texts) for piece in pieces]
        if not self.closing:  # Without an end token after it, the last answer would never stop.
            pieces.pop()
        edges = list(itertools.accumulate(map(len, pieces)))
        spans = list(zip(edges[::2], edges[1::2], strict=False))
        return Passage("".join(pieces), spans, needs_end=not self.closing)

    def _first_layout_that_works(self, marked: outline.Outline) -> Layout:
        has_calls = any(message.calls for message in marked.conversation.messages)
        errors = []
        for spelling in SPELLINGS if has_calls else SPELLINGS[:1]:
            template = self.template.for_record(marked.conversation, spelling)
            try:
                return layout.lay_out(template, self.closing, marked)
            except ValueError as error:
                errors.append(error)
        # A spelling that the template took says more than one that it did not.
        raise min(errors, key=lambda error: isinstance(error, Refusal))

    def _without_own_ends(self, message: Message) -> Message:
        """The template adds the start and the end, which would then stand twice."""
        content = self._without_ends(message.content.removeprefix(self._start))
        if content == message.content:
            return message
        self._notes.add("A message's own start or end token gives way to the chat template's")
        return message._replace(content=content)

    def _without_ends(self, text: str) -> str:
        for end in filter(None, (self._end, self.closing)):
            if text.rstrip().endswith(end):
                text = text.rstrip().removesuffix(end)
        return text

    def _without_unread(self, message: Message) -> Message:
        if not message.others:
            return message
        kept = []
        for key, value in message.others:
            is_needed = key in _NEEDED and json.loads(value)
            if is_needed and not re.search(rf"""[.'"]{key}\b""", self.template.source):
                raise layout.loss_of(f"the field {key!r} of a message")
            if key in self.template.source:
                kept.append((key, value))
            else:
                self._notes.add(f"The field {key!r:.40} of a message is not used")
        return message._replace(others=tuple(kept))


class _Markup:
    """What one template writes around a question, by which a prompt is known to be in it already.

    TRL applies no template to a prompt that is a string, so its users' files hold such prompts.
    """

    def __init__(self, template: Template, start: str, closing: str) -> None:
        """`start` and `closing` are the tokens that begin a text and end an answer."""
        turns = [Message("user", "FIRST7"), Message("assistant", "SECOND7")]
        try:
            text = template.header([*turns, Message("user", "THIRD7")])
            opened, unopened = template.render(turns[:1], opens=True), template.render(turns[:1])
        except Refusal:  # It takes only some conversations, so nothing will pass for its own.
            text = opened = unopened = ""
        before, _, _ = text.partition("FIRST7")
        between, _, after = text.partition("SECOND7")[2].partition("THIRD7")
        if opened != unopened:
            after = opened.partition("FIRST7")[2]
        self._question = between.strip().removeprefix(closing).strip()
        self._answer = after.partition(THINK)[0]
        self.has_start = bool(start) and before.startswith(start)
        openings = (before, before.removeprefix(start), start, self._question)
        self._openings = tuple(tag[0] for x in openings if (tag := _FIRST_TAG.search(x)))

    def has_turns(self, text: str) -> bool:
        """Whether it opens with a turn of this template, or of a well-known one."""
        has_tag = any(map(self._question.__contains__, "<[")) and len(self._question) > 1
        is_ours = self._opens_a_question(text) and (has_tag or self._answer.strip() in text)
        return is_ours or bool(_COMMON_TURN.match(text))

    def _opens_a_question(self, text: str) -> bool:
        is_known = self._question and self._answer.strip()
        return (
            bool(is_known) and text.lstrip().startswith(self._openings) and self._question in text
        )

    def split(self, prompt: str, completion: str) -> tuple[str, str] | None:
        """What is read and what is learned, if together they end in one answer of this template."""
        if not self._opens_a_question(prompt):
            return None
        prompt, header = prompt.lstrip(), self._answer.strip()
        if prompt.endswith(header) and not completion[:1].isspace():  # Its end was trimmed.
            prompt += self._answer[len(self._answer.rstrip()) :]
        text = prompt + completion
        at = text.find(header, prompt.rindex(self._question))
        if at < 0 or (len(self._question) > 1 and self._question in completion):
            return None
        whole = self._answer.lstrip()
        start = max(len(prompt), at + len(whole if text.startswith(whole, at) else header))
        return text[:start], text[start:]
