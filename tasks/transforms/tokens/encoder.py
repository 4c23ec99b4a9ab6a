"""Encode texts on the fastest engine that gives the ids of `tokenizers`.

`tokenizers` 1.x is fast, and is used alone. transformers requires 0.x, which is 30 times slower. With 0.x,
gigatoken encodes the texts that it can.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.tasks.transforms.tokens.byte_level import ByteLevelEngine, is_supported
from shardmill.tasks.transforms.tokens.character_probe import CharacterProbe
from shardmill.tasks.transforms.tokens.characters import NonAsciiIndex
from shardmill.tasks.transforms.tokens.definition import (
    Definition,
    generate_aliases,
    get_control_tokens,
    get_model_vocabulary,
    parse_definition,
    rename_tokens,
)
from shardmill.tasks.transforms.tokens.reference import ReferenceEngine, TokenIds

_SAMPLE_LENGTH = 2048
_SAMPLE_INTERVAL = 1 << 21
"""In characters. `tokenizers` 0.x then takes a fiftieth of the time."""
_MIN_COUNTED_SAMPLE_LENGTH = 64

_SEGMENT = re.compile(r"(?s).{1024,}?(?<=[a-z])(?= [a-z])|.+")
"""Every supported pattern splits before a space between two letters, so the ids of such segments add up."""


class EngineMismatchError(ShardmillError):
    """The two engines gave different ids, so none of the second engine's may be published."""


class SecondEngine(NamedTuple):
    """gigatoken, and what is needed to reproduce the reference's output with it.

    Attributes:
        byte_level: The engine.
        probe: Finds the characters that it must not encode.
        prefix_ids: The ids that the post-processor puts before a text.
        suffix_ids: The ids that it puts after a text.
        can_split_text: Whether no added token can span two matches of `_SEGMENT`.
    """

    byte_level: ByteLevelEngine
    probe: CharacterProbe
    prefix_ids: TokenIds
    suffix_ids: TokenIds
    can_split_text: bool

    def try_encode(self, texts: list[str]) -> list[TokenIds | None]:
        """Encode texts, without the prefix and the suffix.

        Args:
            texts: At least one text.

        Returns:
            The ids of each text, or None where they could differ from the reference's.
        """
        non_ascii = NonAsciiIndex(texts)
        rows = self.byte_level.encode(texts, non_ascii)
        for index in non_ascii.find_texts_with(self.probe.find_mismatches(non_ascii.characters)):
            rows[index] = None
        return rows


class Engines:
    """The engines of one tokenizer. A process loads them once, and its threads share them.

    Args:
        name: The tokenizer's name, for error messages.
        definition: Its definition.
        aliases: The string that replaces each control token.
        is_chat: Whether the texts come from a chat template, which writes every special token itself.

    Attributes:
        reference: `tokenizers`.
        second: gigatoken, if it is needed and supports the tokenizer.
        max_token_id: The largest id that the engines can return.
    """

    def __init__(self, name: str, definition: Definition, aliases: Mapping[str, str], is_chat: bool) -> None:
        self.name = name
        self.aliases = aliases
        definition = rename_tokens(definition, aliases)
        if is_chat:
            definition["post_processor"] = None
        self.reference = ReferenceEngine(name, definition)
        added_ids = self._get_added_ids(definition)
        [self._empty_text_ids] = self.reference.encode([""])
        all_ids = [*get_model_vocabulary(definition).values(), *added_ids.values()]
        self.max_token_id = max([*all_ids, *self._empty_text_ids.tolist()], default=0)
        self.second: SecondEngine | None = None
        if not self.reference.is_fast and is_supported(definition):
            if not is_chat:  # Only a template writes an alias.
                for alias in aliases.values():
                    added_ids.pop(alias, None)
            self.second = self._load_second_engine(definition, added_ids)

    def get_token_id(self, token: str) -> int | None:
        """Look up a token.

        Args:
            token: Its string in the original definition.

        Returns:
            Its id, or None if the vocabulary lacks it.
        """
        return self.reference.get_token_id(self.aliases.get(token, token))

    def _get_added_ids(self, definition: Definition) -> dict[str, int]:
        """The library assigns the ids of added tokens itself, whatever the file says."""
        added_ids = {}
        for token in definition["added_tokens"]:
            token_id = self.reference.get_token_id(token["content"])
            if token_id is not None:
                added_ids[token["content"]] = token_id
        return added_ids

    def _load_second_engine(self, definition: Definition, added_ids: dict[str, int]) -> SecondEngine | None:
        affixes = self._find_affixes()
        if affixes is None:
            return None
        can_split_text = not any(map(_can_span_segments, definition["added_tokens"]))
        with suppress(ImportError, RuntimeError):  # It has no wheel here, or rejects the vocabulary.
            byte_level = ByteLevelEngine(definition, added_ids, self.max_token_id + 1)
            return SecondEngine(byte_level, CharacterProbe(definition), *affixes, can_split_text)
        return None

    def _find_affixes(self) -> tuple[TokenIds, TokenIds] | None:
        """Return the ids that the post-processor puts before and after a text, or None if it does more."""
        [text_ids] = self.reference.encode(["a b"], add_special_tokens=False)
        [processed_ids] = self.reference.encode(["a b"])
        if not len(text_ids):
            return None
        for prefix_length in range(len(self._empty_text_ids) + 1):
            prefix_ids = self._empty_text_ids[:prefix_length]
            suffix_ids = self._empty_text_ids[prefix_length:]
            if processed_ids.tolist() == [*prefix_ids, *text_ids, *suffix_ids]:
                return prefix_ids, suffix_ids
        return None


def _can_span_segments(token: dict[str, Any]) -> bool:
    return bool(token.get("rstrip") or token.get("single_word") or re.search("[a-z] ", token["content"]))


@lru_cache(4)
def load_engines(
    name: str, data: bytes, *, protected_tokens: frozenset[str] | None, is_chat: bool = False
) -> Engines:
    """Load a tokenizer, or return it from this process's cache.

    Args:
        name: The tokenizer's name, for error messages.
        data: The content of its tokenizer.json.
        protected_tokens: The added tokens that no text may produce, besides the special ones. With None, a
            text can produce any token.
        is_chat: Whether the texts come from a chat template.

    Returns:
        The engines.

    Raises:
        UsageError: If `data` is invalid.
    """
    definition = parse_definition(name, data)
    control_tokens = [] if protected_tokens is None else get_control_tokens(definition, protected_tokens)
    return Engines(name, definition, generate_aliases(control_tokens), is_chat)


class Encoder:
    """Encodes the texts of one shard. It compares the engines at the start, and then at fixed intervals.

    Args:
        engines: The tokenizer.
        use_second_engine: Whether gigatoken may be used.
    """

    def __init__(self, engines: Engines, use_second_engine: bool) -> None:
        self.engines = engines
        self._second = engines.second if use_second_engine else None
        self._next_sample_offset = 0

    def encode(self, texts: list[str]) -> list[TokenIds]:
        """Encode the shard's next texts.

        Args:
            texts: The texts.

        Returns:
            The ids of each, with the post-processor's tokens.

        Raises:
            EngineMismatchError: If the engines disagree on a sample.
        """
        second = self._second
        if second is None or not texts:
            return self.engines.reference.encode(texts)
        self._compare_engines(second, self._take_samples(texts))
        rows = [
            self._encode_in_segments(second, text) if row is None else row
            for text, row in zip(texts, second.try_encode(texts), strict=True)
        ]
        if len(second.prefix_ids) or len(second.suffix_ids):
            return [np.concatenate([second.prefix_ids, row, second.suffix_ids]) for row in rows]
        return rows

    def _encode_in_segments(self, second: SecondEngine, text: str) -> TokenIds:
        """One unsupported character must not cost a long document the time and memory of `tokenizers` 0.x."""
        segments = _SEGMENT.findall(text) if second.can_split_text else [text]
        rows = []
        for segment, row in zip(segments, second.try_encode(segments), strict=True):
            if row is None:
                [row] = self.engines.reference.encode([segment], add_special_tokens=False)
            rows.append(row)
        return np.concatenate(rows)

    def _take_samples(self, texts: list[str]) -> list[str]:
        samples = []
        for text in texts:
            while self._next_sample_offset < len(text):
                sample = text[self._next_sample_offset : self._next_sample_offset + _SAMPLE_LENGTH]
                samples.append(sample)
                counted_length = max(len(sample), _MIN_COUNTED_SAMPLE_LENGTH)
                self._next_sample_offset += counted_length * (_SAMPLE_INTERVAL // _SAMPLE_LENGTH)
            self._next_sample_offset -= len(text)
        return samples

    def _compare_engines(self, second: SecondEngine, samples: list[str]) -> None:
        if not samples:
            return
        expected_rows = self.engines.reference.encode(samples, add_special_tokens=False)
        for sample, actual, expected in zip(samples, second.try_encode(samples), expected_rows, strict=True):
            if actual is not None and not np.array_equal(actual, expected):
                raise EngineMismatchError(
                    f"gigatoken and tokenizers give different ids with {self.engines.name} for the text that "
                    f"starts {sample[:60]!r}."
                )
