"""Decode one text or JSON value exactly, or report why its row is rejected."""

from codecs import BOM_UTF8
from typing import Any

from shardmill.format.json_text import InvalidJsonError, parse_json
from shardmill.table.rejects import Reject


class InvalidValueError(Exception):
    """A value is invalid, so its row is rejected.

    Attributes:
        reason: A short category, by which reports count rejected rows.
        detail: The specific cause, and the fix.
    """

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def to_reject(self, position: int, raw_record: bytes) -> Reject:
        """Return the quarantine entry for the rejected row.

        Args:
            position: The row's position in its shard.
            raw_record: Its source bytes.
        """
        return Reject(position, self.reason, self.detail, raw_record)


def decode_text(data: bytes | memoryview) -> str:
    """Decode UTF-8.

    Args:
        data: The encoded text.

    Returns:
        The text, including any byte order mark.

    Raises:
        InvalidValueError: If `data` is not valid UTF-8.
    """
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError as error:
        detail = (
            f"byte {error.start + 1:,} is 0x{data[error.start]:02X}, which is not UTF-8. Save it as UTF-8."
        )
        raise InvalidValueError("not UTF-8", detail) from None


def decode_json(data: bytes | memoryview) -> Any:
    """Parse one JSON text.

    Args:
        data: UTF-8, with an optional byte order mark.

    Returns:
        The Python value.

    Raises:
        InvalidValueError: If `data` is not valid UTF-8, or `parse_json` rejects it.
    """
    try:
        return parse_json(decode_text(bytes(data).removeprefix(BOM_UTF8)))
    except InvalidJsonError as error:
        raise InvalidValueError(*error.args) from None
