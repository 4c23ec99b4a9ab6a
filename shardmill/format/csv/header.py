"""Find the delimiter and the column names at the start of a CSV file."""

import csv
import re
from codecs import BOM_UTF8
from collections import Counter
from dataclasses import dataclass

from shardmill.errors import BadShardError
from shardmill.format.csv.options import CsvOptions
from shardmill.format.csv.records import QUOTING_ADVICE, Dialect
from shardmill.format.types import validate_column_count

INDEX_COLUMN = "__index_level_0__"
"""An unnamed first column, as pandas and R write their index. pandas gives it this name in Parquet."""

HEADER_ADVICE = (
    "If a title precedes the header, set csv: {skip_lines: N}. If there is no header, set csv.column_names."
)
ENCODING_ADVICE = "Save the file as UTF-8, or set its encoding, as in csv: {encoding: cp1252}."

_DELIMITERS = ",;\t|"
_DELIMITER_HINT = re.compile(rb'"?sep=([^"\r\n\x80-\xff])"?[,;]*(?:\r\n?|\n)')
_BLANK_LINES = re.compile(rb'(?:(?:[ ,;\t]|"")*+(?:\r\n?|\n|\Z))*')
_QUOTED_FIELD = re.compile(rb'(?<![^,;\t|\r\n ])"[^"]*+(?:""[^"]*+)*+"')
_SAMPLE_LINE_COUNT = 100


@dataclass(frozen=True)
class Header:
    """The parsed start of a CSV file.

    Attributes:
        dialect: The syntax of its records.
        names: One for each field, with "" for an unnamed column. Empty if the file has no records.
        text: The header record without its terminator. Empty if `column_names` is set.
        data_offset: The offset of the first data record.
        data_line_number: The line number of that record.
    """

    dialect: Dialect
    names: list[str]
    text: bytes
    data_offset: int
    data_line_number: int


def parse_header(block: bytes, options: CsvOptions, default_delimiter: str) -> Header:
    """Parse the header of a file.

    Args:
        block: The file's first block from `iterate_line_blocks`.
        options: The `csv` setting.
        default_delimiter: The delimiter that the file's name implies.

    Returns:
        The header.

    Raises:
        BadShardError: If the delimiter is ambiguous, or the header is malformed or repeats a name.
    """
    offset = len(BOM_UTF8) if block.startswith(BOM_UTF8) else 0
    offset += sum(map(len, block[offset:].splitlines(keepends=True)[: options.skip_lines]))
    delimiter = options.delimiter
    hint = _DELIMITER_HINT.match(block, offset)
    if hint:
        delimiter = delimiter or hint[1].decode()
        offset = hint.end()
    blank_lines = _BLANK_LINES.match(block, offset)
    assert blank_lines
    offset = blank_lines.end()
    line_number = 1 + len(block[:offset].splitlines())
    delimiter = delimiter or _find_delimiter(block[offset:], options, default_delimiter, line_number)
    dialect = Dialect(delimiter, options.quoting)
    if options.column_names or offset == len(block):
        return Header(dialect, _validate_names(list(options.column_names)), b"", offset, line_number)

    padded_dialect = Dialect(delimiter, options.quoting, is_padded=delimiter != "\t")
    field = padded_dialect.field_pattern
    pattern = rb"(%s(?:%s%s)*+)(?:\r\n?|\n|\Z)" % (field, padded_dialect.delimiter_pattern, field)
    record = re.compile(pattern).match(block, offset)
    if record is None:
        raise BadShardError(f"its header in line {line_number:,} has an unbalanced quote. {QUOTING_ADVICE}")
    names = _parse_names(record[1], dialect, line_number)
    if len(names) > 1 and not _has_unpadded_delimiter(record[1], delimiter):
        dialect = padded_dialect
    names[0] = names[0] or INDEX_COLUMN
    line_number += len(record[0].splitlines())
    return Header(dialect, _validate_names(names), record[1], record.end(), line_number)


def _has_unpadded_delimiter(record: bytes, delimiter: str) -> bool:
    return re.search(re.escape(delimiter.encode()) + b"(?! )", _QUOTED_FIELD.sub(b"", record)) is not None


def _find_delimiter(text: bytes, options: CsvOptions, default_delimiter: str, line_number: int) -> str:
    """Return the only delimiter that the first line has outside quotes. Never choose among several."""
    unquoted_text = _QUOTED_FIELD.sub(b"_", text) if options.quoting and b'"' in text else text
    lines = [line.decode(errors="replace") for line in unquoted_text.splitlines()[:_SAMPLE_LINE_COUNT]]
    first_line = lines[0] if lines else ""
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter in first_line]
    if default_delimiter == "\t" and "\t" in candidates:
        return "\t"
    if len(candidates) > 1:
        raise BadShardError(
            f"line {line_number:,} contains {' and '.join(map(repr, candidates))}, so its delimiter is "
            'ambiguous. Set it, as in csv: {delimiter: ";"}.'
        )
    if candidates:
        return candidates[0]
    data_lines = [line for line in lines[1:] if line]
    for delimiter in _DELIMITERS:
        if 2 * sum(delimiter in line for line in data_lines) > len(data_lines):
            raise BadShardError(
                f"its header in line {line_number:,} is {first_line[:80]!r}, but most lines after it contain "
                f"{delimiter!r}. {HEADER_ADVICE} If the file has a single column, set csv.delimiter."
            )
    return default_delimiter


def _parse_names(record: bytes, dialect: Dialect, line_number: int) -> list[str]:
    try:
        reader = csv.reader(
            [record.decode()],
            delimiter=dialect.delimiter,
            quotechar='"' if dialect.quoting else None,
            skipinitialspace=True,
        )
        return [name.strip() for name in next(reader)]
    except UnicodeDecodeError:
        raise BadShardError(f"its header in line {line_number:,} is not UTF-8. {ENCODING_ADVICE}") from None
    except csv.Error as error:
        raise BadShardError(
            f"its header in line {line_number:,} is invalid: {error}. {HEADER_ADVICE}"
        ) from None


def _validate_names(names: list[str]) -> list[str]:
    validate_column_count(len(names), "Store a vector as one JSON array, and declare its type.")
    for name, name_count in Counter(filter(None, names)).items():
        if name_count > 1:
            raise BadShardError(
                f"its header has {name_count} columns named {name!r}. Rename them. {HEADER_ADVICE}"
            )
    return names
