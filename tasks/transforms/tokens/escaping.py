"""Distinguish the control tokens that a template writes from the same strings in a message's text.

Those in messages are escaped before rendering. Every control token in the rendered text is then the
template's, however it was assembled, and only those are replaced by the aliases that the tokenizer matches.
"""

import re
import uuid
from collections.abc import Collection, Mapping
from typing import Any

_ESCAPE_PREFIX = f"x{uuid.uuid4().hex}"
"""Only letters and digits, which `tojson` and `trim` leave unchanged."""
_ESCAPE_SEQUENCE = re.compile(f"{_ESCAPE_PREFIX}([0-9a-f]{{6}})", re.IGNORECASE)
_MATCH_NOTHING = "(?!)"


class SpecialTokenEscaper:
    """Escapes control tokens in a template's inputs, and resolves them in its output.

    Args:
        tokens: The control tokens.
    """

    def __init__(self, tokens: Collection[str]) -> None:
        self._token_pattern = re.compile(join_alternatives(tokens))
        # A text that ends in a token's prefix could be completed by the text that follows it.
        prefixes = {token[:length] for token in tokens for length in range(1, len(token))}
        alternatives = []
        for first in sorted({token[0] for token in tokens}):
            token_tails = _join_tails(first, tokens)
            prefix_tails = _join_tails(first, prefixes)
            alternatives.append(rf"{re.escape(first)}(?={token_tails}|{prefix_tails}\s*\Z)")
        self._first_character_pattern = re.compile("|".join(alternatives) or _MATCH_NOTHING)

    def escape_special_tokens(self, value: Any) -> Any:
        """Escape the first character of each control token.

        Args:
            value: A JSON value.

        Returns:
            A copy in which all strings, including keys, are escaped.
        """
        escape = self.escape_special_tokens
        if isinstance(value, str):
            return self._first_character_pattern.sub(_format_escape_sequence, value)
        if isinstance(value, dict):
            return {escape(key): escape(item) for key, item in value.items()}
        return list(map(escape, value)) if isinstance(value, list) else value

    def resolve_special_tokens(self, text: str, aliases: Mapping[str, str]) -> str:
        """Replace the template's control tokens by their aliases, and restore the escaped characters.

        Args:
            text: A rendering of escaped inputs.
            aliases: The alias of each control token.

        Returns:
            The text to encode.
        """
        aliased_text = self._token_pattern.sub(lambda match: aliases[match[0]], text)
        return _ESCAPE_SEQUENCE.sub(lambda match: chr(int(match[1], 16)), aliased_text)


def join_alternatives(texts: Collection[str]) -> str:
    """Build a regular expression from literal strings.

    Args:
        texts: The strings.

    Returns:
        A pattern that matches the longest of them at a position, or nothing if there are none.
    """
    if not texts:
        return _MATCH_NOTHING
    return f"(?:{'|'.join(map(re.escape, sorted(texts, key=len, reverse=True)))})"


def _join_tails(first_character: str, texts: Collection[str]) -> str:
    return join_alternatives([text[1:] for text in texts if text[0] == first_character])


def _format_escape_sequence(match: re.Match[str]) -> str:
    return f"{_ESCAPE_PREFIX}{ord(match[0]):06x}"
