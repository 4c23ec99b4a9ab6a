"""gigatoken, for the byte-level BPE tokenizers on which it is known to give the ids of `tokenizers`.

It receives only the part of a definition that it reproduces. Anything else that can occur in a text (a byte
that the vocabulary lacks, an added token with its own matching rules) gets an id past the vocabulary. Such an
id shows, at no cost, that `tokenizers` must encode the text.
"""

import re
import threading
import unicodedata
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np
lazy import gigatoken

from shardmill.tasks.transforms.tokens.characters import NonAsciiIndex
from shardmill.tasks.transforms.tokens.definition import Definition
from shardmill.tasks.transforms.tokens.reference import TokenIds

_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "llama3": rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen2": rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIXES}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIXES}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}
"""The verified split patterns, besides GPT-2's. gigatoken silently treats some others as GPT-2's."""

_DIGITS = {"type": "Digits", "individual_digits": True}
_NFC = {"type": "NFC"}
_UNSUPPORTED_MODEL_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip")

_PRINTABLE_BYTES = {*range(33, 127), *range(161, 173), *range(174, 256)}
_SUBSTITUTE_CODE_POINTS = iter(range(256, 512))
ALPHABET = [chr(byte if byte in _PRINTABLE_BYTES else next(_SUBSTITUTE_CODE_POINTS)) for byte in range(256)]
"""The character that represents each byte in a byte-level vocabulary."""

_RELOAD_INTERVAL_TOKENS = 1 << 25
"""gigatoken caches every word that it has seen, at about 100 bytes each, and only a reload clears that."""


def is_supported(definition: Definition) -> bool:
    """Check a tokenizer against the configurations that have been verified.

    Args:
        definition: The tokenizer.

    Returns:
        Whether `ByteLevelEngine` can run it.
    """
    model = definition["model"]
    if "merges" not in model or any(map(model.get, _UNSUPPORTED_MODEL_OPTIONS)):
        return False
    if definition.get("normalizer") not in (None, _NFC):
        return False
    added_text = " ".join(token["content"] for token in definition["added_tokens"])
    if not unicodedata.is_normalized("NFC", added_text):
        return False
    if any(map(_is_numeral, NonAsciiIndex([added_text]).characters)):
        return False
    steps = _get_pre_tokenizers(definition)
    if not steps or steps[-1].get("type") != "ByteLevel" or steps[-1].get("add_prefix_space", True):
        return False
    if steps[-1].get("use_regex", True):
        return steps[:-1] in ([], [_DIGITS])
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    return any(steps[:-1] == [split | {"pattern": {"Regex": pattern}}] for pattern in PATTERNS.values())


class ByteLevelEngine:
    """Encodes texts with gigatoken. Threads may share it.

    Args:
        definition: A tokenizer that `is_supported` accepts.
        added_ids: The id of each added token that a text can contain.
        id_limit: An upper bound, exclusive, on the tokenizer's ids.

    Raises:
        ImportError: If gigatoken is not installed.
        RuntimeError: If it rejects the vocabulary.
    """

    def __init__(self, definition: Definition, added_ids: dict[str, int], id_limit: int) -> None:
        self._id_limit = id_limit
        self._normalizes = definition.get("normalizer") == _NFC
        self._splits_digits = _DIGITS in _get_pre_tokenizers(definition)
        self._reduced_json = msgspec.json.encode(_reduce_definition(definition, added_ids, id_limit))
        self._lock = threading.Lock()
        self._load_backend()

    def encode(self, texts: list[str], non_ascii: NonAsciiIndex) -> list[TokenIds | None]:
        """Encode texts, without the tokens that a post-processor would add.

        Args:
            texts: At least one text.
            non_ascii: Their index.

        Returns:
            The ids of each text, or None where they could be wrong.
        """
        numerals = "".join(filter(_is_numeral, non_ascii.characters)) if self._splits_digits else ""
        with self._lock:
            if self._token_count > _RELOAD_INTERVAL_TOKENS:
                self._load_backend()
            rows: list[Any] = list(map(self._encode_text, texts))
            for index in non_ascii.find_texts_with(numerals):
                segments = re.split(f"([{numerals}])", texts[index])
                rows[index] = np.concatenate(list(map(self._encode_text, segments)))
            all_ids = np.concatenate(rows)
            self._token_count += len(all_ids)
        if all_ids.max(initial=0) >= self._id_limit:
            rows = [None if row.max(initial=0) >= self._id_limit else row for row in rows]
        if self._normalizes:
            for index in non_ascii.text_indices:
                if not unicodedata.is_normalized("NFC", texts[index]):
                    rows[index] = None
        return rows

    def _load_backend(self) -> None:
        self._encode_text = gigatoken.Tokenizer.from_json(self._reduced_json).backend.encode
        self._token_count = 0


def _reduce_definition(definition: Definition, added_ids: dict[str, int], id_limit: int) -> Definition:
    steps = _get_pre_tokenizers(definition)
    vocabulary = definition["model"]["vocab"]
    missing_bytes = [character for character in ALPHABET if character not in vocabulary]
    vocabulary = vocabulary | {character: id_limit + index for index, character in enumerate(missing_bytes)}
    added_tokens = [token for token in definition["added_tokens"] if token["content"] in added_ids]
    # An added token is split from its neighbours, which is exactly what `Digits` does to a digit.
    token_ids = {digit: vocabulary[digit] for digit in "0123456789"} if _DIGITS in steps else {}
    token_ids |= added_ids
    for token_id, token in enumerate(_find_irregular_tokens(added_tokens), id_limit + len(missing_bytes)):
        token_ids[token] = token_id
    flags = dict.fromkeys((*_MATCHING_FLAGS, "normalized", "special"), False)
    return {
        "added_tokens": [{"id": token_ids[token], "content": token, **flags} for token in token_ids],
        "pre_tokenizer": steps[-1] if _DIGITS in steps else definition["pre_tokenizer"],
        "model": definition["model"] | {"type": "BPE", "vocab": vocabulary},
    }


def _is_numeral(character: str) -> bool:
    return unicodedata.category(character).startswith("N")


def _get_pre_tokenizers(definition: Definition) -> list[dict[str, Any]]:
    pre_tokenizer = definition.get("pre_tokenizer")
    return pre_tokenizer.get("pretokenizers", [pre_tokenizer]) if pre_tokenizer else []


def _find_irregular_tokens(tokens: Collection[dict[str, Any]]) -> list[str]:
    """Return the added tokens that a leftmost-longest search does not match as `tokenizers` does.

    `tokenizers` matches normalised tokens only between the others, so one must not overlap another's start.
    """
    first_characters = {token["content"][:1] for token in tokens if not token.get("normalized", True)}
    irregular_tokens = []
    for token in tokens:
        may_overlap = token.get("normalized", True) and not first_characters.isdisjoint(token["content"])
        if may_overlap or any(map(token.get, _MATCHING_FLAGS)):
            irregular_tokens.append(token["content"])
    return irregular_tokens
