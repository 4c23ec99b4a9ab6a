"""Inspect a media file without decoding it: detect its media type, and whether it is truncated."""

import re
from typing import Any, Literal, cast

import pyarrow as pa

from shardmill.format.types import is_list
from shardmill.media.truncation import get_stated_size

MediaType = Literal["image", "audio", "video"]
Measurements = dict[str, int | float]
"""A file's properties by name, such as `width` or `duration`."""

_SIGNATURES = re.compile(
    rb"(?P<image>\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8|BM|II[*+]\0|MM\0[*+]|....ftyp(?:....){,8}?avi[fs])"
    rb"|(?P<audio>(?:RIF[FX]|RF64|BW64)....WAVE|riff\x2e\x91|FORM....AIF[FC]|\.snd|caff|NIST_1A"
    rb"|fLaC|OggS|ID3|\0*\xff[\xe0-\xff])"
    rb"|(?P<video>....(?:ftyp|moov|mdat|free|wide|skip)|\x1a\x45\xdf\xa3|RIFF....AVI )",
    re.DOTALL,
)
"""The formats that the decoders read. A video container may contain only audio."""
_ID3_HEADER_SIZE = 10
_ID3_HAS_FOOTER = 0x10
"""A flag. The footer is as long as the header, and the stated size includes neither."""


def get_file_bytes(value: Any) -> Any:
    """Return the bytes of a file in a column.

    Args:
        value: Bytes, or Hugging Face's `{"bytes": ..., "path": ...}`.
    """
    return value.get("bytes") if isinstance(value, dict) else value


def is_file_type(data_type: pa.DataType) -> bool:
    """Return whether a column can contain files, or lists of files.

    Args:
        data_type: The column's type.
    """
    if is_list(data_type):
        return is_file_type(data_type.value_type)
    if pa.types.is_struct(data_type):
        return "bytes" in data_type.names
    return data_type in (pa.binary(), pa.null())


def detect_media_type(data: bytes) -> MediaType | None:
    """Return the media type that a file's signature indicates, or None if it is unknown.

    Args:
        data: The file's bytes.
    """
    match = _SIGNATURES.match(data)
    return cast(MediaType, match.lastgroup) if match else None


def validate_not_truncated(data: bytes) -> None:
    """Compare a file's size with the size that its container states, since decoders accept a truncated one.

    Args:
        data: The file's bytes.

    Raises:
        ValueError: If `data` is shorter than stated, or has zeros instead of a Matroska element.
    """
    data = data[skip_id3_tags(data, 0) :]
    stated_size = get_stated_size(data)
    if stated_size > len(data):
        raise ValueError(
            f"it is truncated: it has {len(data):,} bytes, but its header states {stated_size:,}"
        )


def skip_id3_tags(data: bytes, offset: int) -> int:
    """Return the offset after any consecutive ID3v2 tags.

    Args:
        data: The file's bytes.
        offset: Where the first tag would start.
    """
    while data.startswith(b"ID3", offset):
        flags = int.from_bytes(data[offset + 5 : offset + 6])
        size_bytes = data[offset + 6 : offset + _ID3_HEADER_SIZE]
        offset += _ID3_HEADER_SIZE + sum(byte << 7 * index for index, byte in enumerate(size_bytes[::-1]))
        if flags & _ID3_HAS_FOOTER:
            offset += _ID3_HEADER_SIZE
    return offset
