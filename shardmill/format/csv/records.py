"""Split a CSV file into records, each with its line number.

pyarrow's parser reports no line numbers, and it merges rows after an unbalanced quote. So record boundaries
are established here, by the grammar of RFC 4180, and pyarrow parses only well-formed records.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import BadShardError
from shardmill.format.content_sniffing import SNIFF_BYTES, diagnose_content
from shardmill.sizes import MiB

Offsets = NDArray[np.int64]

BLOCK_BYTES = 2 * MiB
MAX_RECORD_BYTES = 256 * MiB

QUOTING_ADVICE = (
    "Double each quote inside a quoted field. If quotes are plain text, set csv: {quoting: false}."
)

_QUOTED_CONTENT = rb'[^"]*+(?:""[^"]*+)*+'
_TERMINATOR = re.compile(rb"\n|\r(?=[^\n])")
_LINE_END = rb"(?:\r\n?|\n|\Z)"


@dataclass(frozen=True)
class Dialect:
    """The syntax of the records of one file.

    Attributes:
        delimiter: The character between fields.
        quoting: Whether double quotes enclose fields.
        is_padded: Whether the spaces after a delimiter are part of it, as in `a, b`.
    """

    delimiter: str
    quoting: bool
    is_padded: bool = False

    @property
    def delimiter_pattern(self) -> bytes:
        """A regular expression for the delimiter and its padding."""
        return re.escape(self.delimiter.encode()) + (b" *+" if self.is_padded else b"")

    @property
    def field_pattern(self) -> bytes:
        """A regular expression for one well-formed field."""
        unquoted = rb"[^%s\r\n]*+" % re.escape(self.delimiter.encode())
        return rb'(?:"%s"|(?!")%s)' % (_QUOTED_CONTENT, unquoted) if self.quoting else unquoted


@dataclass(frozen=True)
class RecordBlock:
    """Consecutive complete records.

    Attributes:
        text: The records' bytes.
        offsets: The start of each record in `text`, followed by the end of the last.
        line_numbers: The first line of each record.
        misquoted_indices: The single-line records in which text follows a closing quote.
    """

    text: bytes
    offsets: Offsets
    line_numbers: list[int]
    misquoted_indices: frozenset[int]

    @cached_property
    def records(self) -> list[bytes]:
        """The bytes of each record, including its line terminator."""
        return [self.text[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def may_have_record_of(self, characters: bytes) -> bool:
        """Test cheaply for a record that consists only of some characters.

        Args:
            characters: The set of bytes.

        Returns:
            False if each record has another byte among its first two.
        """
        data = np.frombuffer(self.text, np.uint8)
        starts = self.offsets[:-1]
        first_bytes = data[[starts, np.minimum(starts + 1, self.offsets[1:] - 1)]]
        return bool(_is_any_of(first_bytes, characters).all(axis=0).any())


def iterate_line_blocks(buffers: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Transcode a file to UTF-8, and split it between lines.

    Args:
        buffers: The decompressed content.
        encoding: The name of its text codec.

    Yields:
        Blocks of about `BLOCK_BYTES`. Each but the last ends with a line terminator.

    Raises:
        BadShardError: If the content is not text in `encoding`, or a line exceeds `MAX_RECORD_BYTES`.
    """
    if codecs.lookup(encoding).name != "utf-8":
        buffers = _transcode_to_utf_8(buffers, encoding)
    pending = bytearray()
    for buffer in buffers:
        for start in range(0, len(buffer), BLOCK_BYTES):
            scanned_bytes = len(pending) - 1 if len(pending) > 2 * BLOCK_BYTES else 0
            pending += buffer[start : start + BLOCK_BYTES]
            # Boundaries depend on the content alone, so that a repair reproduces the same batches.
            while line_end := _TERMINATOR.search(pending, max(BLOCK_BYTES, scanned_bytes)):
                yield _validate_block(bytes(pending[: line_end.end()]))
                del pending[: line_end.end()]
                scanned_bytes = 0
            if len(pending) > MAX_RECORD_BYTES:
                raise BadShardError(f"a line is larger than the limit of {MAX_RECORD_BYTES // MiB:,} MiB.")
    if pending:
        yield _validate_block(bytes(pending))


def validate_text_start(block: bytes) -> None:
    """Check that a file is not recognizably something other than CSV in UTF-8.

    Args:
        block: The file's first block.

    Raises:
        BadShardError: If it has the signature of another encoding or format.
    """
    if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in block[:4]:
        raise BadShardError("it is UTF-16, not UTF-8. Save it as UTF-8, or set csv: {encoding: utf-16}.")
    if block.startswith(b"\xd0\xcf\x11\xe0") or b"[Content_Types].xml" in block[:SNIFF_BYTES]:
        raise BadShardError("it is an Excel workbook, not CSV. Save it as CSV UTF-8.")
    cause = diagnose_content(block[:SNIFF_BYTES]) if block else None
    if cause:
        raise BadShardError(cause)


def split_records(blocks: Iterable[bytes], dialect: Dialect, line_number: int) -> Iterator[RecordBlock]:
    """Find the boundaries of records.

    Args:
        blocks: Consecutive blocks of complete lines.
        dialect: The syntax of the records.
        line_number: The number of the first line.

    Yields:
        The records that each block completes.

    Raises:
        BadShardError: If unbalanced quotes make the boundaries of later records ambiguous.
    """
    record_pattern, open_record_pattern = _compile_patterns(dialect)
    pending = b""
    required_bytes = 0
    for block in _append_sentinel(blocks):
        pending += block or b""
        if block is not None and len(pending) < required_bytes:
            continue
        line_ends = _find_line_ends(pending)
        record_ends = _find_record_ends(pending, line_ends, dialect)
        misquoted_indices = frozenset[int]()
        if record_ends is None:
            record_ends, misquoted_indices = _match_records(pending, record_pattern)
        offsets = np.append(0, record_ends)
        line_numbers = (line_number + line_ends.searchsorted(offsets, side="right")).tolist()
        line_number = line_numbers.pop()
        text, pending = pending[: offsets[-1]], pending[offsets[-1] :]
        if text:
            yield RecordBlock(text, offsets, line_numbers, misquoted_indices)
        can_continue = block is not None and len(pending) <= MAX_RECORD_BYTES
        if pending and not (can_continue and open_record_pattern.fullmatch(pending)):
            raise BadShardError(
                f"line {line_number:,} opens a quoted field that no quote closes before a delimiter or a "
                f"line end. Check that the file is not truncated. {QUOTING_ADVICE}"
            )
        required_bytes = 2 * len(pending)  # Keeps the cost of rescanning a long record linear.


def remove_padding(text: bytes, dialect: Dialect) -> bytes:
    """Remove the spaces after each delimiter, except inside quoted fields.

    Args:
        text: Well-formed records.
        dialect: Their padded dialect.

    Returns:
        The records without padding.
    """
    pattern = rb"(%s)(?:(?=(.))%s|([\r\n]++)|\Z)" % (dialect.field_pattern, dialect.delimiter_pattern)
    return re.sub(pattern, rb"\1\2\3", text)


def _find_line_ends(text: bytes) -> Offsets:
    """Return the offset that follows each line, which ends with LF, CRLF, CR or the end of `text`."""
    data = np.frombuffer(text, np.uint8)
    is_last_byte = data == ord("\n")
    if b"\r" in text:
        is_last_byte[:-1] |= (data[:-1] == ord("\r")) & ~is_last_byte[1:]
    is_last_byte[-1:] = True
    return np.flatnonzero(is_last_byte) + 1


def _find_record_ends(text: bytes, line_ends: Offsets, dialect: Dialect) -> Offsets | None:
    """Return the ends of the complete records, or None unless every quote opens or closes a field.

    A doubled quote counts as closing its field and opening it again. So a line ends a record if an even
    number of quotes precedes it.
    """
    if not dialect.quoting or b'"' not in text:
        return line_ends
    data = np.frombuffer(text, np.uint8)
    quotes = np.flatnonzero(data == ord('"'))
    # Clipping makes a quote at either end of the text its own neighbour.
    neighbours = data.take(np.concatenate([quotes[::2] - 1, quotes[1::2] + 1]), mode="clip")
    if not _is_any_of(neighbours, b'"\r\n' + dialect.delimiter.encode()).all():
        return None
    record_ends: Offsets = line_ends[quotes.searchsorted(line_ends) % 2 == 0]
    return record_ends


def _match_records(text: bytes, pattern: re.Pattern[bytes]) -> tuple[Offsets, frozenset[int]]:
    """Return the ends of the complete records, and the indices of the misquoted ones."""
    matches = [match for match in pattern.finditer(text) if match.lastgroup != "remainder"]
    misquoted_indices = (index for index, match in enumerate(matches) if match.lastgroup == "misquoted")
    return np.array([match.end() for match in matches], np.int64), frozenset(misquoted_indices)


def _is_any_of(data: NDArray[np.uint8], characters: bytes) -> NDArray[np.bool_]:
    return np.isin(data, list(characters), kind="table")


def _compile_patterns(dialect: Dialect) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Return patterns for a valid record, misquoted line or remainder, and for an unclosed record."""
    field = dialect.field_pattern
    delimiter = dialect.delimiter_pattern
    lenient_field = rb'(?:"(?:[^"\r\n]++|"")*+"|(?!"))[^%s\r\n]*+' % re.escape(dialect.delimiter.encode())
    valid, misquoted = (
        rb"%s(?:%s%s)*+%s" % (pattern, delimiter, pattern, _LINE_END) for pattern in (field, lenient_field)
    )
    return (
        re.compile(rb"(?!\Z)(?:%s|(?P<misquoted>%s)|(?P<remainder>.+))" % (valid, misquoted), re.DOTALL),
        re.compile(rb'(?:%s%s)*+"%s' % (field, delimiter, _QUOTED_CONTENT)),
    )


def _append_sentinel(blocks: Iterable[bytes]) -> Iterator[bytes | None]:
    yield from blocks
    yield None


def _transcode_to_utf_8(buffers: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    try:
        yield from map(str.encode, codecs.iterdecode(buffers, encoding))
    except UnicodeError as error:
        raise BadShardError(f"it is not valid {encoding} ({error}). Correct csv.encoding.") from None


def _validate_block(block: bytes) -> bytes:
    if b"\0" in block and bytes(32) in block:  # The search for one byte is much faster.
        raise BadShardError("it has a run of zero bytes, as in an incomplete download. Download it again.")
    return block
