"""Parse one JSON text exactly, or report why it is invalid."""

import gc
import json
import math
from typing import Any

import msgspec

MAX_NESTING = 200

decode_strictly = msgspec.json.Decoder().decode
"""Fast and exact, but it rejects NaN and Infinity, and its errors have little detail."""

STRICT_DECODE_ERRORS = (ValueError, RecursionError)
"""What `decode_strictly` raises."""

NESTING_ERROR_ARGS = ("nested too deeply", f"it is nested more than {MAX_NESTING} levels deep. Flatten it.")


class InvalidJsonError(Exception):
    """The arguments are a short reason, and a detail that says how to fix the text."""


def parse_json(text: str) -> Any:
    """Parse JSON exactly.

    Args:
        text: One JSON value. It may also contain NaN and Infinity, as Python writes them.

    Returns:
        The Python value.

    Raises:
        InvalidJsonError: If `text` is not one JSON value, or contains a value that cannot be stored exactly.
    """
    try:
        value = decode_strictly(text)
    except STRICT_DECODE_ERRORS:
        value = _parse_with_standard_library(text)
    if len(text) > 2 * MAX_NESTING and is_too_deep([value]):
        raise InvalidJsonError(*NESTING_ERROR_ARGS)
    return value


def is_too_deep(values: list[Any]) -> bool:
    """Check the nesting depth of parsed JSON.

    Args:
        values: Parsed JSON values.

    Returns:
        Whether any has an item inside more than `MAX_NESTING` lists and objects.
    """
    for _ in range(MAX_NESTING + 1):
        # The referents of a list or dict are its items, which this gathers without a Python loop.
        values = gc.get_referents(*values)
        if not values:
            return False
    return True


def _parse_with_standard_library(text: str) -> Any:
    try:
        value = json.loads(text, parse_float=_parse_finite_float)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        context = text[max(0, error.pos - 20) : error.pos + 20]
        cause = error.msg.removesuffix(" at")
        detail = f"{cause} at character {error.pos + 1:,}, near {context!r}. Fix the JSON."
        raise InvalidJsonError("invalid JSON", detail) from None
    except UnicodeEncodeError as error:
        detail = f"{error.object[error.start]!a} is half of a surrogate pair, and no character. Remove it."
        raise InvalidJsonError("lone surrogate", detail) from None
    except RecursionError:
        raise InvalidJsonError(*NESTING_ERROR_ARGS) from None
    except ValueError:
        detail = "a number is beyond float64, or has thousands of digits. Write it as a string."
        raise InvalidJsonError("number out of range", detail) from None
    return value


def _parse_finite_float(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise ValueError(text)
    return number
