"""Recognize the roots and settings that format 1 wrote.

`format_1_validation` checks such a root against the rest of its dataset.
"""

from collections.abc import Mapping
from typing import Any

_ROOT_KEYS = (
    "format",
    "dataset",
    "version",
    "commit",
    "created",
    "operation",
    "summary",
    "columns",
    "segments",
    "settings",
    "tags",
    "expired",
    "cutoff",
)


def is_format_1_root(fields: Mapping[str, Any]) -> bool:
    """Recognize a root of format 1. One that has a checksum is a corrupt root of a later format.

    Args:
        fields: The root's decoded JSON.

    Returns:
        Whether it has format 1, and no checksum.
    """
    return fields.get("format") == 1 and "checksum" not in fields


def get_implied_root_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Check the keys of a root of format 1, which always has all of them.

    Args:
        fields: The root's decoded JSON.

    Returns:
        The fields of `Root` whose values format 1 implies.

    Raises:
        ValueError: If a key is missing.
    """
    for key in _ROOT_KEYS:
        if key not in fields:
            raise ValueError(f'it has no "{key}"')
    return {"flat_tensors": True}


def is_format_1_tokenization(settings: Mapping[str, Any]) -> bool:
    """Recognize format 1's tokenization, which always parsed the text of a special token as that token.

    The root's `format` does not decide this: a tag or a garbage collection raises it, and keeps the settings.

    Args:
        settings: The root's `settings`.

    Returns:
        Whether format 1 recorded them, and they tokenize a column.
    """
    return "tokenize" in settings and "vocabulary" not in settings
