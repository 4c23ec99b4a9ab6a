"""Detect the characters at which the two engines split words differently.

Each has the tables of its own Unicode version, so a letter for one can be a symbol for the other, and
sampling would seldom detect that. So each character is tested when it first occurs, with a vocabulary that
merges it with any neighbour that it is not split from.
"""

import unicodedata

from shardmill.tasks.transforms.tokens.byte_level import ALPHABET, ByteLevelEngine
from shardmill.tasks.transforms.tokens.characters import NonAsciiIndex
from shardmill.tasks.transforms.tokens.definition import Definition
from shardmill.tasks.transforms.tokens.reference import ReferenceEngine

_PROBE_TEXT = "xa{0}x A{0}x 1{0}x..{0}x  {0}xx'{0}x x{0}A x{0}1 x{0}."
_UTF8_LEAD_BYTES = range(0xC2, 0xF5)
_UTF8_CONTINUATION_BYTES = range(0x80, 0xC0)


class CharacterProbe:
    """Compares the two engines on single characters, and caches the results.

    Args:
        definition: The tokenizer whose pre-tokenizer is tested.
    """

    def __init__(self, definition: Definition) -> None:
        merges = [
            *((ALPHABET[left], ALPHABET[lead]) for left in b"aA1. '" for lead in _UTF8_LEAD_BYTES),
            *((ALPHABET[last], ALPHABET[right]) for last in _UTF8_CONTINUATION_BYTES for right in b"xA1."),
        ]
        vocabulary = {token: token_id for token_id, token in enumerate([*ALPHABET, *map("".join, merges)])}
        probe_definition: Definition = definition | {
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
            "added_tokens": [],
            "normalizer": None,
            "post_processor": None,
        }
        self._reference = ReferenceEngine("The probe", probe_definition)
        self._byte_level = ByteLevelEngine(probe_definition, {}, len(vocabulary))
        self._tested: set[str] = set()
        self._mismatches: set[str] = set()

    def find_mismatches(self, characters: set[str]) -> set[str]:
        """Test the characters that are new.

        Args:
            characters: Non-ASCII characters.

        Returns:
            Those of them on which the engines disagree.
        """
        untested = characters - self._tested
        candidates = [character for character in untested if not _is_stable_letter(character)]
        if candidates:
            texts = list(map(_PROBE_TEXT.format, candidates))
            actual_rows = self._byte_level.encode(texts, NonAsciiIndex(texts))
            expected_rows = self._reference.encode(texts)
            for character, actual, expected in zip(candidates, actual_rows, expected_rows, strict=True):
                if actual is None or actual.tolist() != expected.tolist():
                    self._mismatches.add(character)
        self._tested |= untested
        return characters & self._mismatches


def _is_stable_letter(character: str) -> bool:
    """All Unicode versions agree on these. Skipping them saves testing thousands of CJK characters."""
    return unicodedata.ucd_3_2_0.category(character) == unicodedata.category(character) == "Lo"
