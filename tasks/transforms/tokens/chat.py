"""Convert chats to ids and labels, through the tokenizer's chat template."""

import re
from datetime import date, datetime, time
from functools import cached_property, lru_cache
from itertools import accumulate, batched, chain, pairwise
from typing import Any, NamedTuple

from shardmill.errors import UsageError
from shardmill.tasks.transforms.tokens.definition import get_control_tokens, parse_definition
from shardmill.tasks.transforms.tokens.encoder import Encoder, load_engines
from shardmill.tasks.transforms.tokens.escaping import SpecialTokenEscaper, join_alternatives
from shardmill.tasks.transforms.tokens.labels import encode_with_labels
from shardmill.tasks.transforms.tokens.probe_chats import ANSWER, QUESTION, iter_probe_variants
from shardmill.tasks.transforms.tokens.reference import TokenIds
from shardmill.tasks.transforms.tokens.template import (
    DATE_FUNCTION,
    InvalidChatError,
    Message,
    compile_template,
)
from shardmill.tasks.transforms.tokens.template_files import Templates
from shardmill.tasks.transforms.tokens.turns import Turn, TurnLocator


class RenderedChat(NamedTuple):
    """A chat that is ready to be encoded.

    Attributes:
        text: The template's output.
        turns: The ranges of `text` that get labels.
        encoder: The encoder that matches the control tokens as they are written in `text`.
    """

    text: str
    turns: list[Turn]
    encoder: Encoder


class ChatOptions(NamedTuple):
    """The settings that a rendering depends on, besides the tokenizer's files.

    Attributes:
        current_date: The date that the template prints as today's.
        has_end_token: Whether a token is appended to each row.
    """

    current_date: date
    has_end_token: bool


class ChatRenderer:
    """Renders the chats of one shard.

    Args:
        name: The tokenizer's name, for error messages.
        data: The content of its tokenizer.json.
        templates: Its chat templates.
        options: The other inputs of a rendering.
        protected_tokens: The added tokens that no message may produce, besides the special ones. With None, a
            message can produce any token.
        use_second_engine: Whether gigatoken may be used.

    Attributes:
        encoder: The encoder for chats whose messages contain no control token.

    Raises:
        UsageError: If the tokenizer is invalid, or a template cannot label chats.
    """

    def __init__(
        self,
        name: str,
        data: bytes,
        templates: Templates,
        options: ChatOptions,
        protected_tokens: frozenset[str] | None,
        use_second_engine: bool,
    ) -> None:
        self._name = name
        self._data = data
        self._use_second_engine = use_second_engine
        self._plain_locator, self._tools_locator = build_locators(name, data, templates, options)
        self._protected_tokens: frozenset[str] | None = None
        self._escaper: SpecialTokenEscaper | None = None
        if protected_tokens is not None:
            self._protected_tokens = protected_tokens.union(templates.tokens.values())
            self._escaper = _build_escaper(name, data, self._protected_tokens)
        engines = load_engines(name, data, protected_tokens=None, is_chat=True)
        self.encoder = Encoder(engines, use_second_engine)

    @cached_property
    def _aliased_encoder(self) -> Encoder:
        """The encoder for the few chats whose messages contain a control token."""
        engines = load_engines(self._name, self._data, protected_tokens=self._protected_tokens, is_chat=True)
        return Encoder(engines, self._use_second_engine)

    def render(self, messages: list[Message], tools: list[Any] | None, prompt_length: int) -> RenderedChat:
        """Render a chat, and locate the assistant's turns.

        Args:
            messages: The chat.
            tools: Its tools, if it has any.
            prompt_length: The number of leading messages that get no labels.

        Returns:
            The input of `encode_chats`.

        Raises:
            InvalidChatError: If the chat cannot be rendered completely, or labelled exactly.
        """
        locator = self._plain_locator if tools is None else self._tools_locator
        raw_inputs: list[Any] = [list(map(locator.converter.convert_message, messages)), tools]
        inputs = self._escaper.escape_special_tokens(raw_inputs) if self._escaper else raw_inputs
        text, turns = locator.locate_turns(inputs[0], inputs[1], prompt_length)
        if self._escaper is None or inputs == raw_inputs:
            return RenderedChat(text, turns, self.encoder)
        # Restoring the escaped characters and renaming the template's tokens both move the turns.
        encoder = self._aliased_encoder
        segments = [
            self._escaper.resolve_special_tokens(text[start:stop], encoder.engines.aliases)
            for start, stop in pairwise([0, *chain.from_iterable(turns), len(text)])
        ]
        offsets = accumulate(map(len, segments[:-1]))
        moved_turns = list(map(Turn._make, batched(offsets, 3, strict=True)))
        return RenderedChat("".join(segments), moved_turns, encoder)


def build_locators(name: str, data: bytes, templates: Templates, options: ChatOptions) -> list[TurnLocator]:
    """Compile a tokenizer's templates, and try each on a minimal chat.

    Args:
        name: The tokenizer's name, for error messages.
        data: The content of its tokenizer.json.
        templates: Its chat templates.
        options: The other inputs of a rendering.

    Returns:
        The locator for chats without tools, and the one for chats with tools.

    Raises:
        UsageError: If a template cannot label even one question and its answer.
    """
    named_tokens = tuple(templates.tokens.items())
    sources = templates.plain, templates.for_tools
    return [_build_locator(name, data, source, named_tokens, options) for source in sources]


@lru_cache(8)
def _build_locator(
    name: str, data: bytes, source: str, named_tokens: tuple[tuple[str, str], ...], options: ChatOptions
) -> TurnLocator:
    tokens = [token["content"] for token in parse_definition(name, data)["added_tokens"]]
    added_tokens = re.compile(join_alternatives([token for token in tokens if token.strip()]))
    midnight = datetime.combine(options.current_date, time())
    context = {**dict(named_tokens), DATE_FUNCTION: lambda pattern: midnight.strftime(pattern)}
    locator = TurnLocator(compile_template(name, source), context, added_tokens, options.has_end_token)
    errors = []
    for messages, tools in iter_probe_variants([QUESTION, ANSWER]):
        try:
            locator.locate_turns(list(map(locator.converter.convert_message, messages)), tools, 0)
        except InvalidChatError as error:
            errors.append(error)
        else:
            return locator
    reason, detail = errors[0].args
    raise UsageError(
        f"The chat template of {name} cannot label chats. A test chat of one question and its answer "
        f"{reason}: {detail}"
    )


@lru_cache(4)
def _build_escaper(name: str, data: bytes, protected_tokens: frozenset[str]) -> SpecialTokenEscaper:
    return SpecialTokenEscaper(get_control_tokens(parse_definition(name, data), protected_tokens))


def encode_chats(chats: list[RenderedChat]) -> list[tuple[TokenIds, TokenIds]]:
    """Encode and label chats, with one batch for each encoder.

    Args:
        chats: Results of `ChatRenderer.render`.

    Returns:
        The ids and the labels of each chat.

    Raises:
        EngineMismatchError: If the engines disagree on a sample.
    """
    rows: dict[int, tuple[TokenIds, TokenIds]] = {}
    for encoder in {chat.encoder for chat in chats}:
        indices = [index for index, chat in enumerate(chats) if chat.encoder is encoder]
        texts = [chats[index].text for index in indices]
        turns = [chats[index].turns for index in indices]
        rows.update(zip(indices, encode_with_labels(encoder.encode, texts, turns), strict=True))
    return [rows[index] for index in range(len(chats))]
