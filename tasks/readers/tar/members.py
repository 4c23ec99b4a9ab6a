"""Parse the members of a tar stream: ustar headers, with pax and GNU long names.

Unlike `tarfile`, this continues after an end marker, and raises if an archive is truncated or corrupt.
"""

import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from shardmill.errors import BadShardError
from shardmill.format.content_sniffing import create_wrong_format_error
from shardmill.sizes import MiB
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.stream import ByteStream

TAR_BLOCK_SIZE = 512

FILE, HARD_LINK, SYMBOLIC_LINK = b"012"
_REGULAR_FILE_TYPES = b"0\x007"
_TYPES_WITHOUT_CONTENT = b"123456"
_EXTENDED_HEADER_TYPES = b"xXLK"
_LONG_NAME, _LONG_LINK, _SPARSE, _MULTI_VOLUME = b"LKSM"

_NAME_FIELD = slice(0, 100)
_SIZE_FIELD = slice(124, 136)
_CHECKSUM_FIELD = slice(148, 156)
_TYPE_FLAG_OFFSET = 156
_LINK_NAME_FIELD = slice(157, 257)
_MAGIC_FIELD = slice(257, 263)
_PREFIX_FIELD = slice(345, 500)

_END_MARKER = bytes(TAR_BLOCK_SIZE)
_MAX_EXTENDED_HEADER_BYTES = 16 * MiB
_ADLER_MODULUS = 65521
_RELEVANT_PAX_KEYS = re.compile(rb"path=| size=| GNU\.sparse")
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")


class Member(NamedTuple):
    """A file or link in an archive.

    Attributes:
        name: Its path in the archive.
        type_flag: `FILE`, `HARD_LINK` or `SYMBOLIC_LINK`.
        content: The file's bytes, or the path of the link's target.
        archive_index: Increases after each end marker, to distinguish concatenated archives.
    """

    name: bytes
    type_flag: int
    content: bytes | memoryview
    archive_index: int


def read_members(stream: ByteStream) -> Iterator[Member]:
    """Parse one or more concatenated archives.

    Args:
        stream: The decompressed bytes.

    Yields:
        Files and links, in order. Directories, devices and volume labels are skipped.

    Raises:
        BadShardError: If the stream is not a tar archive, is truncated or corrupt, or has a member that is
            sparse or too large.
    """
    archive_index = 0
    is_first_header = True
    is_after_end_marker = False
    name = b""
    overrides: dict[bytes, bytes] = {}
    while True:
        header = stream.read(TAR_BLOCK_SIZE)
        if header == _END_MARKER and not overrides:
            if not is_after_end_marker:
                archive_index += 1
            is_first_header = False
            is_after_end_marker = True
            continue
        if len(header) < TAR_BLOCK_SIZE and is_after_end_marker and not header.strip(b"\0"):
            return
        size = _parse_verified_size(header)
        if size is None:
            raise _create_header_error(header, is_first_header, name)
        is_first_header = is_after_end_marker = False

        type_flag = header[_TYPE_FLAG_OFFSET]
        if type_flag in _EXTENDED_HEADER_TYPES:
            content = _read_content(stream, size, name, _MAX_EXTENDED_HEADER_BYTES)
            overrides |= _parse_extended_header(type_flag, content)
            continue
        name = overrides.get(b"path") or _parse_name(header)
        if overrides or type_flag in (_SPARSE, _MULTI_VOLUME):
            size = _resolve_size(overrides, type_flag, name, size)
        if type_flag in _REGULAR_FILE_TYPES and not name.endswith(b"/"):
            yield Member(
                name, FILE, _read_content(stream, size, name, limits.MAX_SAMPLE_BYTES), archive_index
            )
        elif type_flag in (HARD_LINK, SYMBOLIC_LINK):
            target = overrides.get(b"linkpath") or header[_LINK_NAME_FIELD].partition(b"\0")[0]
            yield Member(name, type_flag, target, archive_index)
        elif type_flag not in _TYPES_WITHOUT_CONTENT:
            stream.skip(size + -size % TAR_BLOCK_SIZE)
        overrides.clear()


def format_member_name(name: bytes) -> str:
    """Return a name truncated, escaped and quoted, for an error message.

    Args:
        name: A member's path, in any encoding.
    """
    return repr(name[:200].decode(errors="backslashreplace"))


def _parse_verified_size(header: bytes) -> int | None:
    """Return the size field, or None if `header` is incomplete, malformed or fails its checksum."""
    if len(header) < TAR_BLOCK_SIZE:
        return None
    checksum_field = header[_CHECKSUM_FIELD]
    try:
        stored_checksum = _parse_number(checksum_field)
        size = _parse_number(header[_SIZE_FIELD])
    except ValueError:
        return None
    # The checksum is the sum of all bytes, with its field counted as spaces. The low half of Adler-32 is the
    # sum of all bytes plus one.
    unsigned_sum = (zlib.adler32(header) & 0xFFFF) - 1 - sum(checksum_field) + 8 * ord(" ")
    if (unsigned_sum - stored_checksum) % _ADLER_MODULUS:
        signed_sum = unsigned_sum - 256 * sum(byte > 127 for byte in header)  # Some old writers use this.
        if (signed_sum - stored_checksum) % _ADLER_MODULUS:
            return None
    return size if size >= 0 else None


def _parse_number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's base-256 encoding, for sizes of 8 GiB or more.
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _parse_name(header: bytes) -> bytes:
    name = header[_NAME_FIELD].partition(b"\0")[0]
    if header[_PREFIX_FIELD.start] and header[_MAGIC_FIELD] == b"ustar\0":
        return header[_PREFIX_FIELD].partition(b"\0")[0] + b"/" + name
    return name


def _read_content(stream: ByteStream, size: int, name: bytes, max_bytes: int) -> bytes | memoryview:
    if size > max_bytes:
        subject = f"the member {format_member_name(name)}"
        raise limits.create_size_error(subject, max_bytes, "Split it, or store its URL instead.")
    content = stream.read_view(size, -size % TAR_BLOCK_SIZE)
    if len(content) < size:
        raise _create_truncation_error(f"inside {format_member_name(name)}")
    return content


def _parse_extended_header(type_flag: int, content: bytes | memoryview) -> dict[bytes, bytes]:
    """Return the fields that a pax or GNU header overrides for the next member, under their pax keys."""
    if type_flag in (_LONG_NAME, _LONG_LINK):
        key = b"path" if type_flag == _LONG_NAME else b"linkpath"
        return {key: bytes(content).partition(b"\0")[0]}
    if not _RELEVANT_PAX_KEYS.search(content):  # Most pax headers contain only timestamps.
        return {}
    overrides = {}
    start = 0
    while start < len(content) and content[start]:
        record = _PAX_RECORD.match(content, start)
        end = start + int(record[1]) if record else 0
        if not record or not record.end() < end <= len(content):
            raise BadShardError("it has a corrupt pax header. Download or write it again.")
        key = b"sparse" if record[2].startswith(b"GNU.sparse") else record[2]
        if key in (b"path", b"linkpath", b"size", b"sparse"):
            overrides[key] = bytes(content[record.end() : end - 1])
        start = end
    return overrides


def _resolve_size(overrides: dict[bytes, bytes], type_flag: int, name: bytes, header_size: int) -> int:
    """Return the member's size, which `overrides` may replace. Raises if its content is not contiguous."""
    if b"sparse" in overrides or type_flag in (_SPARSE, _MULTI_VOLUME):
        raise BadShardError(
            f"the member {format_member_name(name)} is not stored contiguously. Create the archive without "
            "--sparse or --multi-volume."
        )
    digits = overrides.get(b"size", b"%d" % header_size)
    if not digits.isdigit() or len(digits) > 20:
        raise BadShardError(
            f"the pax header of {format_member_name(name)} is corrupt. Download or write it again."
        )
    return int(digits)


def _create_header_error(header: bytes, is_first_header: bool, previous_name: bytes) -> BadShardError:
    if is_first_header and not header[_MAGIC_FIELD].startswith(b"ustar"):
        return create_wrong_format_error("a tar archive, or is truncated", header)
    location = f"after {format_member_name(previous_name)}" if previous_name else "at its start"
    if len(header) < TAR_BLOCK_SIZE:
        return _create_truncation_error(f"{location}, with no end marker")
    return BadShardError(f"the header {location} has a bad checksum. Download or write it again.")


def _create_truncation_error(location: str) -> BadShardError:
    return BadShardError(f"it is truncated: it stops {location}. Download or write it again.")
