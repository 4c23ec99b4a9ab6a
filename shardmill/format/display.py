"""Format values as short, escaped text, for messages, terminals and HTML reports."""

import json
import re
from itertools import islice
from typing import Any

import pyarrow as pa

from shardmill.format.values import to_values
from shardmill.sizes import format_size

_MAX_LIST_ITEMS = 6
_KEY_WIDTH = 30

# Control characters, line and paragraph separators, direction overrides, and lone surrogates.
_UNSAFE_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: object) -> str:
    """Make untrusted text safe to print on a terminal.

    Args:
        text: Any object, which is converted with `str`.

    Returns:
        A single line, with backslash escapes for the characters that could control a terminal.
    """
    return _UNSAFE_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def format_value(value: Any, width: int = 80) -> str:
    """Format a Python value on one line.

    Args:
        value: A value from `to_values`.
        width: The approximate maximum length.

    Returns:
        Escaped text. If it is truncated, it states the value's full length.
    """
    if isinstance(value, str):
        suffix = f"… ({len(value):,} characters)" if len(value) > width else ""
        return escape_control_characters(json.dumps(value[:width], ensure_ascii=False)) + suffix
    if isinstance(value, bytes):
        return repr(value) if len(value) <= 16 else f"{value[:8]!r}… ({format_size(len(value))})"
    if isinstance(value, list | tuple | dict):
        return _format_collection(value, width)
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return escape_control_characters(value)


def format_cell(array: pa.Array, row_index: int, width: int = 80) -> str:
    """Format one value of a column, like `format_value`.

    Args:
        array: The column.
        row_index: The index of the value.
        width: The approximate maximum length.

    Returns:
        Escaped text.
    """
    if array.type in (pa.float16(), pa.float32()) and array[row_index].is_valid:
        return str(array.slice(row_index, 1).to_numpy()[0])  # The shortest digits for that precision.
    return format_value(get_python_value(array, row_index), width)


def get_python_value(array: pa.Array, row_index: int) -> Any:
    """Convert one value of a column, like `to_values`.

    Args:
        array: The column.
        row_index: The index of the value.

    Returns:
        The Python value.
    """
    return to_values(array.slice(row_index, 1))[0]


def _format_collection(collection: list[Any] | tuple[Any, ...] | dict[str, Any], width: int) -> str:
    is_dict = isinstance(collection, dict)
    item_texts: list[str] = []
    remaining_width = width
    for item in islice(collection, None if is_dict else _MAX_LIST_ITEMS):
        if remaining_width <= 0:
            break
        item_width = min(remaining_width, width * 2 // 3)
        if isinstance(collection, dict):
            text = f"{format_value(item, _KEY_WIDTH)}: {format_value(collection[item], item_width)}"
        elif isinstance(item, float | complex):
            text = f"{item:.6g}"
        else:
            text = format_value(item, item_width)
        item_texts.append(text)
        remaining_width -= len(text) + len(", ")
    if len(item_texts) < len(collection):
        noun = "keys" if is_dict else "items"
        item_texts.append(f"… {len(collection):,} {noun}")
    content = ", ".join(item_texts)
    return f"{{{content}}}" if is_dict else f"[{content}]"
