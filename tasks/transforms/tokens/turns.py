"""The ranges of a rendered chat that get labels: what the model generates, through its stop token.

A template's `{% generation %}` blocks give them. Without blocks, each runs from the generation prompt before
an answer's text to the stop token after it. Only text that the template itself wrote is searched for those.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

from shardmill.tasks.transforms.tokens.content import ContentConverter
from shardmill.tasks.transforms.tokens.delimiters import derive_delimiters
from shardmill.tasks.transforms.tokens.probe_chats import render_probe
from shardmill.tasks.transforms.tokens.provenance import Provenance, TextSpan, trace_chat
from shardmill.tasks.transforms.tokens.template import InvalidChatError, Message, Template


class Turn(NamedTuple):
    """A range of characters that gets labels.

    Attributes:
        start: The offset of its first character.
        closing: The offset of its stop token. It equals `stop` if a later range has the turn's stop token.
        stop: The offset after its last character.
    """

    start: int
    closing: int
    stop: int


class TurnLocator:
    """Renders chats with one template, and locates the assistant's turns in them.

    Args:
        template: The chat template.
        context: Its variables other than `messages` and `tools`.
        added_tokens: Matches the tokenizer's added tokens. Only those can stop a turn.
        has_end_token: Whether a token is appended to each row, which can then stop a marked last turn.
    """

    def __init__(
        self,
        template: Template,
        context: Mapping[str, Any],
        added_tokens: re.Pattern[str],
        has_end_token: bool,
    ) -> None:
        self._template = template
        self._context = context
        self._added_tokens = added_tokens
        self._has_end_token = has_end_token
        self.converter = ContentConverter(template, context)
        self._delimiters = derive_delimiters(
            self._render_probe, added_tokens, template.markup, context.get("eos_token", "")
        )

    def locate_turns(
        self, messages: list[Message], tools: list[Any] | None, prompt_length: int
    ) -> tuple[str, list[Turn]]:
        """Render a chat, and locate the ranges that get labels.

        Args:
            messages: The chat, as `converter` returns its messages.
            tools: Its tools, if it has any.
            prompt_length: The number of leading messages that get no labels.

        Returns:
            The text, and the assistant's turns in it.

        Raises:
            InvalidChatError: If the chat has no such turn, loses text, or cannot be labelled exactly.
        """
        provenance = trace_chat(self._template, messages, {**self._context, "tools": tools}, prompt_length)
        if not any(span.is_target for span in provenance.text_spans):
            raise InvalidChatError(
                "has no assistant turn", 'only a message with the role "assistant" gets labels.'
            )
        if self._template.has_generation:
            return provenance.text, self._read_generation_blocks(provenance, prompt_length)
        if self._delimiters.final_stop_tokens and messages[-1]["role"] == "assistant":
            stop_token = self._delimiters.final_stop_tokens[bool(messages[-1].get("tool_calls"))]
            provenance = provenance._replace(text=provenance.text + stop_token)
        return provenance.text, list(self._iter_delimited_turns(provenance))

    def _render_probe(self, messages: list[Message], **variables: Any) -> str:
        context = {**self._context, **variables}
        return render_probe(self._template, list(map(self.converter.convert_message, messages)), context)

    def _iter_delimited_turns(self, provenance: Provenance) -> Iterator[Turn]:
        text = provenance.text
        position = 0
        previous_index = -1
        for span, next_start in _iter_merged_spans(provenance):
            if span.is_target:
                start = self._find_turn_start(text, position, span, previous_index)
                closing = self._delimiters.closings.search(text, span.stop, next_start)
                if closing is None:
                    _raise_turn_error("has a turn with no stop token", span)
                yield Turn(start, closing.start(), closing.end())
                position = closing.end()
            else:
                position = span.stop
            previous_index = span.message_index

    def _find_turn_start(self, text: str, position: int, span: TextSpan, previous_index: int) -> int:
        """Return the end of the prompt between `span` and the text of message `previous_index`."""
        headers = list(self._delimiters.headers.finditer(text, position, span.start))
        # After a message with no text, nothing tells which header follows that message.
        if not headers or (len(headers) > 1 and previous_index != span.message_index - 1):
            _raise_turn_error("has a turn that follows no generation prompt", span)
        while len(headers) > 1 and headers[0].end() == headers[1].start():
            del headers[0]  # The token that ends a tool's result is a cue too.
        return self._skip_prompt(text, headers[0].start(), span)

    def _skip_prompt(self, text: str, position: int, span: TextSpan) -> int:
        """Return the end of the generation prompt that the template wrote at `position`, or `position`."""
        prompt = self._delimiters.prompts.match(text, position, span.stop)
        return prompt.end() if prompt and position < span.start else position

    def _read_generation_blocks(self, provenance: Provenance, prompt_length: int) -> list[Turn]:
        text = provenance.text
        prompt_stop = max(
            (span.stop for span in provenance.text_spans if span.message_index < prompt_length), default=0
        )
        blocks = _merge_adjacent([block for block in provenance.generation_spans if block[0] >= prompt_stop])
        turns = [Turn(start, stop, stop) for start, stop in blocks]
        for span, next_start in _iter_merged_spans(provenance):
            first = bisect_right(turns, span.start, key=attrgetter("stop"))
            last = bisect_left(turns, next_start, key=attrgetter("start")) - 1
            if span.is_target:
                if last < first or turns[first].start > span.stop:
                    _raise_turn_error("has a turn that is not marked as generated", span)
                # Some templates include the generation prompt in the block, though no model writes it.
                start = self._skip_prompt(text, turns[first].start, span)
                turns[first] = turns[first]._replace(start=min(start, turns[first].closing))
                turns[last] = turns[last]._replace(closing=self._find_closing(text, span, turns[last].stop))
            elif first <= last and turns[first].start < span.stop:
                _raise_turn_error(
                    "has a message that is marked as generated but is not the assistant's", span
                )
        return turns

    def _find_closing(self, text: str, span: TextSpan, block_stop: int) -> int:
        """Return the start of the stop token that ends the block after `span`."""
        tokens = list(self._added_tokens.finditer(text, span.stop, block_stop))
        if tokens and not text[tokens[-1].end() : block_stop].strip():
            return tokens[-1].start()
        if not (self._has_end_token and block_stop == len(text)):
            _raise_turn_error("has a turn with no stop token", span)
        return block_stop


def _iter_merged_spans(provenance: Provenance) -> Iterator[tuple[TextSpan, int]]:
    """Yield each run of one message's spans as one span, with the start of the next or the text's length."""
    spans: list[TextSpan] = []
    for span in provenance.text_spans:
        if spans and (spans[-1].message_index, spans[-1].is_target) == (span.message_index, span.is_target):
            spans[-1] = spans[-1]._replace(stop=span.stop)
        else:
            spans.append(span)
    return zip(spans, [*(span.start for span in spans[1:]), len(provenance.text)], strict=True)


def _merge_adjacent(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in ranges:
        if merged and merged[-1][1] == start:
            merged[-1] = merged[-1][0], stop
        elif start < stop:
            merged.append((start, stop))
    return merged


def _raise_turn_error(reason: str, span: TextSpan) -> NoReturn:
    raise InvalidChatError(
        reason,
        f"see message {span.message_index}. Set template to a .jinja file that has {{% generation %}} and "
        "{% endgeneration %} around each of the assistant's turns, including its stop token.",
    )
