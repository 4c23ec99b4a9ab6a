"""Compare a recording's size with what its container states. Decoders play a truncated one without error."""

import re
from typing import Literal

_MATROSKA = re.compile(rb"\x1a\x45\xdf\xa3.{,100}?\x18\x53\x80\x67", re.DOTALL)
_SPHERE_FIELD = re.compile(rb"\n(sample_count|channel_count|sample_n_bytes) -\w+ (\d+)")
_SPHERE_HEADER_SIZE = 1024
_CHUNKED_FORMATS: dict[bytes, tuple[Literal["little", "big"], bytes]] = {
    b"RIFF": ("little", b"data"),
    b"RIFX": ("big", b"data"),
    b"FORM": ("big", b"SSND"),
}
"""The byte order, and the chunk that holds the samples."""
_MP4_BOXES = (b"ftyp", b"free", b"skip", b"wide", b"uuid", b"moov", b"moof", b"sidx", b"mdat")
_MIN_UNKNOWN_SIZE = 0x7F000000
"""Programs that write to a pipe cannot seek back, and state 0 or a size from here up."""
_HEADER_SLACK = 64
"""Some writers count the headers twice."""


def get_stated_size(data: bytes) -> int:
    """Read a file's size from its container headers.

    Args:
        data: The file's bytes.

    Returns:
        The stated size in bytes. 0 if there is none, or if a PCM file is not significantly shorter than it.

    Raises:
        ValueError: Zeros replace a part of a Matroska file.
    """
    segment = _MATROSKA.match(data)
    if segment:
        return _get_matroska_size(data, segment.end())
    if data[4:8] in _MP4_BOXES:
        return _get_mp4_size(data)
    size = _get_pcm_size(data)
    return size if len(data) + _HEADER_SLACK < size < _MIN_UNKNOWN_SIZE else 0


def _get_pcm_size(data: bytes) -> int:
    match data[:4]:
        case signature if signature in _CHUNKED_FORMATS:
            return _get_chunked_size(data, *_CHUNKED_FORMATS[signature])
        case b"RF64" | b"BW64":
            return 8 + int.from_bytes(data[20:28], "little")
        case b"riff":  # Wave64
            return int.from_bytes(data[16:24], "little")
        case b".snd":
            return int.from_bytes(data[4:8]) + int.from_bytes(data[8:12])
        case b"caff":
            return _get_caf_size(data)
        case b"NIST":
            return _get_sphere_size(data[:_SPHERE_HEADER_SIZE])
    return 0


def _get_chunked_size(data: bytes, byte_order: Literal["little", "big"], samples_id: bytes) -> int:
    """Return the outer size, or the end of the samples if that is later."""
    end = 12
    chunk_id = b""
    while chunk_id != samples_id and end + 8 <= len(data):
        chunk_id = data[end : end + 4]
        chunk_size = int.from_bytes(data[end + 4 : end + 8], byte_order)
        end += 8 + chunk_size + chunk_size % 2
    return max(8 + int.from_bytes(data[4:8], byte_order), end if chunk_id == samples_id else 0)


def _get_caf_size(data: bytes) -> int:
    end = 8
    while end + 12 <= len(data):
        end += 12 + int.from_bytes(data[end + 4 : end + 12])
    return end


def _get_sphere_size(header: bytes) -> int:
    fields = {name: int(value) for name, value in _SPHERE_FIELD.findall(header)}
    if b",embedded-" in header:  # Compressed.
        return 0
    sample_count = fields.get(b"sample_count", 0) * fields.get(b"channel_count", 1)
    return len(header) + sample_count * fields.get(b"sample_n_bytes", 1)


def _get_matroska_size(data: bytes, size_offset: int) -> int:
    """Return the end of the segment. FFmpeg skips zeros between its elements, so those are checked here."""
    offset, segment_size = _read_ebml_integer(data, size_offset)
    if segment_size is None:
        return 0
    end = offset + segment_size
    while offset < end <= len(data):
        if not data[offset]:
            raise ValueError(f"it is corrupt: byte {offset:,} should start a Matroska element, and is zero")
        offset, _ = _read_ebml_integer(data, offset)  # The element's ID.
        offset, element_size = _read_ebml_integer(data, offset)
        if element_size is None:
            break
        offset += element_size
    return end


def _read_ebml_integer(data: bytes, offset: int) -> tuple[int, int | None]:
    """Return its end and value, or None for "unknown", which is all ones. Leading zeros give its length."""
    byte_count = 9 - int.from_bytes(data[offset : offset + 1]).bit_length()
    mask = (1 << 7 * byte_count) - 1
    value = int.from_bytes(data[offset : offset + byte_count]) & mask
    return offset + byte_count, None if value == mask else value


def _get_mp4_size(data: bytes) -> int:
    end = 0
    while data[end + 4 : end + 8] in _MP4_BOXES:
        size = int.from_bytes(data[end : end + 4])
        if size == 1:
            size = int.from_bytes(data[end + 8 : end + 16])
        if size < 8:
            break
        end += size
    return end
