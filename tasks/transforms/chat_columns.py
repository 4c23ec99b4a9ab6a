"""Read the columns of a chat as Python values, and report the rows whose values have the wrong structure."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.format.types import contains_json
from shardmill.format.values import to_values
from shardmill.tasks.validation.fields import get_field
from shardmill.tasks.validation.violations import Violations


@dataclass(frozen=True)
class ChatColumnReader:
    """Reads one of the inputs of a chat template.

    Attributes:
        convert: Expands a value's alternative forms.
        is_valid: Checks a converted value.
        reason: The reason for rejecting an invalid value.
        expectation: The end of the detail for an invalid value.
    """

    convert: Callable[[Any], Any]
    is_valid: Callable[[Any], bool]
    reason: str
    expectation: str

    def read_values(self, batch: pa.RecordBatch, name: str, violations: Violations) -> list[Any]:
        """Convert and check a column.

        Args:
            batch: The rows.
            name: The column's dotted name.
            violations: Receives the invalid rows.

        Returns:
            The converted value of each row, including the invalid ones.
        """
        array = get_field(batch, name)
        values = to_values(array)
        if not contains_json(array.type):
            values = _drop_null_fields(values)
        values = list(map(self.convert, values))
        is_valid = np.fromiter(map(self.is_valid, values), np.bool_)
        violations.add_values(~is_valid, name, array, self.reason, self.expectation)
        return values


def _drop_null_fields(value: Any) -> Any:
    """A struct gives each object the keys of all the others, which a template would render as nulls."""
    if isinstance(value, dict):
        return {key: _drop_null_fields(item) for key, item in value.items() if item is not None}
    return list(map(_drop_null_fields, value)) if isinstance(value, list) else value


def _parse_json_string(value: Any) -> Any:
    """Many datasets hold tools, or entire chats, as JSON strings."""
    if isinstance(value, str):
        with suppress(RecursionError, ValueError):
            return json.loads(value or "null")
    return value


def _wrap_in_user_message(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _is_object_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_chat(value: Any) -> bool:
    return _is_object_list(value) and bool(value) and all(isinstance(item.get("role"), str) for item in value)


def _is_tool_list(value: Any) -> bool:
    return value is None or _is_object_list(value)


_MESSAGE_LIST = 'a list of messages such as {"role": "user", "content": "Hello"}'

MESSAGES_READER = ChatColumnReader(
    _parse_json_string, _is_chat, "is no chat", f"but a chat is {_MESSAGE_LIST}."
)
PROMPT_READER = ChatColumnReader(
    _wrap_in_user_message, _is_chat, "is no prompt", f"but a prompt is a string, or {_MESSAGE_LIST}."
)
TOOLS_READER = ChatColumnReader(
    _parse_json_string,
    _is_tool_list,
    "is no list of tools",
    "but tools are a list of objects, each with a function's JSON schema.",
)
