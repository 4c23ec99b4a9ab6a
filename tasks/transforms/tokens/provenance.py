"""Which characters of a rendered chat come from which message.

The chat is rendered again with a marker at each end of every message's text. The positions count only if
that rendering, without its markers, equals the plain one.
"""

import re
import uuid
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from shardmill.tasks.transforms.tokens.content import CALL_KEYS, REASONING_KEYS, is_part_list
from shardmill.tasks.transforms.tokens.template import (
    GENERATION_END,
    GENERATION_START,
    InvalidChatError,
    Message,
    Template,
)

# Markers are letters and digits, which `tojson` and `trim` leave unchanged.
_MARKER_PREFIX = f"x{uuid.uuid4().hex[:16]}"
_MARKER = re.compile(rf"{_MARKER_PREFIX}(\d+)([se])")
_GENERATION_MARKERS = {GENERATION_START: f"{_MARKER_PREFIX}0s", GENERATION_END: f"{_MARKER_PREFIX}0e"}


class TextSpan(NamedTuple):
    """A range of the rendered chat that holds text of one message.

    Attributes:
        start: The offset of its first character.
        stop: The offset after its last character.
        message_index: The message's index in the chat.
        is_target: Whether the model is to generate it.
    """

    start: int
    stop: int
    message_index: int
    is_target: bool


class Provenance(NamedTuple):
    """A rendered chat, with the origin of its parts.

    Attributes:
        text: The rendering.
        text_spans: The ranges that hold the messages' texts, in order of position.
        generation_spans: The ranges of its `{% generation %}` blocks, in order of position.
    """

    text: str
    text_spans: list[TextSpan]
    generation_spans: list[tuple[int, int]]


class _Source(NamedTuple):
    text: str
    message_index: int
    is_target: bool
    is_optional: bool


def trace_chat(
    template: Template, messages: list[Message], context: Mapping[str, Any], prompt_length: int
) -> Provenance:
    """Render a chat, and locate the text of each message in the result.

    Args:
        template: The chat template.
        messages: The chat.
        context: The template's other variables.
        prompt_length: The number of leading messages that are no target, whatever their role.

    Returns:
        The rendering, with the origin of its parts.

    Raises:
        InvalidChatError: If the template raises, or omits text other than an earlier answer's reasoning.
    """
    marker = _MessageMarker(template, messages, prompt_length)
    # The two types of markers get a rendering each, so that those in messages cannot move a block.
    text, generation_spans = _remove_markers(template.render(messages, {**context, **_GENERATION_MARKERS}))
    traced_text, source_spans = _remove_markers(template.render(marker.mark_messages(), context))
    if traced_text != text:
        raise InvalidChatError(
            "has text that cannot be located in the rendered chat",
            "the chat template rewrites a message, or treats an empty one differently. "
            "Correct the message, or set template to a .jinja file that copies its text.",
        )
    unseen = dict(enumerate(marker.sources))
    text_spans = []
    for source_index, start, stop in source_spans:
        source = marker.sources[source_index]
        # A target counts once: some templates repeat a function's name in the header of its result.
        if unseen.pop(source_index, None) or not source.is_target:
            text_spans.append(TextSpan(start, stop, source.message_index, source.is_target))
    for source in unseen.values():
        if not source.is_optional:
            raise InvalidChatError(
                "has text that the chat template omits",
                f"{source.text[:60]!r}, in message {source.message_index} "
                f"({messages[source.message_index]['role']}). Set template to a .jinja file that renders it, "
                "or remove it in a transform.",
            )
    return Provenance(text, text_spans, [(start, stop) for _, start, stop in generation_spans])


def _remove_markers(marked_text: str) -> tuple[str, list[tuple[int, int, int]]]:
    """Return the text, and the index, start and stop of each pair of markers in it."""
    parts = _MARKER.split(marked_text)
    if len(parts) == 1:
        return marked_text, []
    starts: dict[str, int] = {}
    spans = []
    for position, index, side in zip(
        accumulate(map(len, parts[::3])), parts[1::3], parts[2::3], strict=False
    ):
        if side == "s":
            starts[index] = position
        elif index in starts:
            spans.append((int(index), starts.pop(index), position))
    return "".join(parts[::3]), spans


def _partition_white_space(text: str) -> tuple[str, str, str]:
    """Return the leading white space of `text`, what lies between, and the trailing white space."""
    start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
    return text[:start], text[start:stop], text[max(start, stop) :]


class _MessageMarker:
    """Puts markers inside a text's outer white space, and between its tags, so `trim` and `split` work."""

    def __init__(self, template: Template, messages: list[Message], prompt_length: int) -> None:
        self.sources: list[_Source] = []
        self._messages = messages
        self._prompt_length = prompt_length
        self._markup = template.markup
        self._message_index = 0
        self._is_target = self._is_earlier_answer = False

    def mark_messages(self) -> list[Message]:
        roles = [message["role"] for message in self._messages]
        last_answer_index = max((index for index, role in enumerate(roles) if role == "assistant"), default=0)
        marked_messages = []
        for index, message in enumerate(self._messages):
            self._message_index = index
            self._is_target = roles[index] == "assistant" and index >= self._prompt_length
            self._is_earlier_answer = roles[index] == "assistant" and index < last_answer_index
            marked_messages.append(self._mark_message(message))
        return marked_messages

    def _mark_message(self, message: Message) -> Message:
        source_count = len(self.sources)
        marked = dict(message)
        marked_reasoning: dict[str, str] = {}
        for key, value in message.items():
            if key == "content":
                marked[key] = self._mark_content(value)
            elif key in CALL_KEYS:
                marked[key] = self._mark_calls(value)
            elif key in REASONING_KEYS and isinstance(value, str) and message["role"] == "assistant":
                if value not in marked_reasoning:
                    marked_reasoning[value] = self._mark_text(value, is_reasoning=True)
                marked[key] = marked_reasoning[value]
        if self._is_target and all(source.is_optional for source in self.sources[source_count:]):
            marked["content"] = self._append_empty_source(marked.get("content") or "")
        if "tool_responses" in message:  # Gemma's format keeps the results in the message that calls.
            self._is_target = False
            marked["tool_responses"] = self._mark_values(message["tool_responses"])
        return marked

    def _append_empty_source(self, content: Any) -> Any:
        """An answer with no text still has a position, and a stop token to learn."""
        if isinstance(content, str):
            return content + self._add_source("", is_optional=False)
        return [*content, {"type": "text", "text": self._add_source("", is_optional=False)}]

    def _mark_content(self, content: Any) -> Any:
        if isinstance(content, str):
            return self._mark_text(content)
        if not is_part_list(content):
            return self._mark_values(content)
        return [
            part | {part["type"]: self._mark_text(part[part["type"]], part["type"] == "thinking")}
            for part in content
        ]

    def _mark_calls(self, calls: Any) -> Any:
        if isinstance(calls, list):
            return list(map(self._mark_calls, calls))
        if not isinstance(calls, dict):
            return self._mark_values(calls)
        if "function" in calls:
            return calls | {"function": self._mark_calls(calls["function"])}
        keys = (key for key in ("name", "arguments") if key in calls and calls[key] != "{}")
        return calls | {key: self._mark_values(calls[key]) for key in keys}

    def _mark_values(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._mark_values(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._mark_values, value))
        return self._mark_text(value) if isinstance(value, str) else value

    def _mark_text(self, text: str, is_reasoning: bool = False) -> str:
        parts = self._markup.split(text) if self._markup else [text]
        for index in range(0, len(parts), 2):
            leading, stripped, trailing = _partition_white_space(parts[index])
            if stripped:
                # In content, the template takes what precedes a tag such as `</think>` for reasoning.
                is_optional = self._is_earlier_answer and (is_reasoning or index + 1 < len(parts))
                parts[index] = leading + self._add_source(stripped, is_optional) + trailing
        return "".join(parts)

    def _add_source(self, text: str, is_optional: bool) -> str:
        prefix = f"{_MARKER_PREFIX}{len(self.sources)}"
        self.sources.append(_Source(text, self._message_index, self._is_target, is_optional))
        return f"{prefix}s{text}{prefix}e"
