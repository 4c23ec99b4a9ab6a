"""Parse a CSV file with pyarrow: one pass to classify its columns, and one to convert them."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from shardmill.errors import BadShardError
from shardmill.format.csv.cells import (
    NUMBER_CLASSES,
    CellClass,
    classify_cells,
    convert_cells,
    has_only_common_literals,
)
from shardmill.format.csv.header import ENCODING_ADVICE, HEADER_ADVICE, INDEX_COLUMN, parse_header
from shardmill.format.csv.options import CsvOptions
from shardmill.format.csv.records import (
    QUOTING_ADVICE,
    RecordBlock,
    iterate_line_blocks,
    remove_padding,
    split_records,
    validate_text_start,
)
from shardmill.format.types import format_type
from shardmill.phrases import format_count

ColumnClasses = dict[str, CellClass]

_DECIMAL_AMBIGUITY = (
    'so the decimal separator is ambiguous. Set csv: {decimal: ","} or {decimal: "."}. Numbers with '
    "thousands separators stay text."
)
_AMBIGUITIES = {
    CellClass.COMMA_NUMBER: _DECIMAL_AMBIGUITY,
    CellClass.AMBIGUOUS_FLOAT: _DECIMAL_AMBIGUITY,
    CellClass.FORMATTED_NUMBER: (
        "but other rows have plain numbers. Save the column without number formats and formula errors, or "
        "list it in csv.text_columns."
    ),
}


class InvalidRecord(NamedTuple):
    """A record that is rejected.

    Attributes:
        line_number: Its first line.
        reason: A short category, by which reports group rejects.
        detail: The cause and the fix.
    """

    line_number: int
    reason: str
    detail: str


@dataclass(frozen=True)
class CsvBatch:
    """The result of parsing one block of records.

    Attributes:
        batch: The valid records.
        line_numbers: The first line of each row of `batch`.
        invalid_records: The rejected records.
        block: The unparsed records.
        record_count: The number of records in `block` that are not blank.
    """

    batch: pa.RecordBatch
    line_numbers: list[int]
    invalid_records: list[InvalidRecord]
    block: RecordBlock
    record_count: int


class CsvTable:
    """A single pass over a CSV file. Every method raises `BadShardError` if the entire file is invalid.

    Args:
        buffers: The decompressed content.
        options: The `csv` setting.
        default_delimiter: The delimiter that the file's name implies.

    Raises:
        BadShardError: If the file is not CSV, or its header is missing or invalid.
    """

    def __init__(self, buffers: Iterable[bytes], options: CsvOptions, default_delimiter: str = ",") -> None:
        blocks = iterate_line_blocks(buffers, options.encoding)
        first_block = next(blocks, b"")
        validate_text_start(first_block)
        self._options = options
        self._header = header = parse_header(first_block, options, default_delimiter)
        if not header.names and next(blocks, None):
            raise BadShardError(
                f"it has no header in its first {len(first_block):,} bytes. Check csv.skip_lines."
            )
        data_blocks = chain([first_block[header.data_offset :]], blocks)
        self._record_blocks = split_records(data_blocks, header.dialect, header.data_line_number)
        self.column_names = list(filter(None, header.names))

    def classify_columns(self) -> ColumnClasses:
        """Classify the cells of all well-formed records.

        Returns:
            The union of each column's cell classes.

        Raises:
            BadShardError: If a column's number format is ambiguous.
        """
        text_columns = self._options.text_columns
        column_classes = {
            name: CellClass.TEXT if name in text_columns else CellClass.EMPTY for name in self.column_names
        }
        examples: dict[tuple[str, CellClass], str] = {}
        for strings in self._read_strings():
            for name, cells in zip(self.column_names, strings.batch.columns, strict=True):
                if CellClass.TEXT in column_classes[name]:
                    continue
                if has_only_common_literals(cells, column_classes[name], self._options.decimal):
                    continue
                cell_classes = classify_cells(cells, self._options.decimal)
                block_classes = CellClass(int(np.bitwise_or.reduce(cell_classes)))
                for new_class in block_classes & ~column_classes[name]:
                    index = int(np.argmax(cell_classes == new_class))
                    examples[name, new_class] = (
                        f"{cells[index].as_py()!r:.40} in line {strings.line_numbers[index]:,}"
                    )
                column_classes[name] |= block_classes
        for name, classes in column_classes.items():
            ambiguous_class = self._find_ambiguous_class(classes)
            if ambiguous_class:
                raise BadShardError(
                    f'"{name}" is {examples[name, ambiguous_class]}, {_AMBIGUITIES[ambiguous_class]}'
                )
        if column_classes.get(INDEX_COLUMN) == CellClass.EMPTY:
            del column_classes[INDEX_COLUMN]
        return column_classes

    def read_batches(self, schema: pa.Schema) -> Iterator[CsvBatch]:
        """Convert the records. One with a cell that is not valid for its type is rejected.

        Args:
            schema: The columns' parse types.

        Yields:
            A batch under `schema` for each block of records.

        Raises:
            BadShardError: If the header lacks a column of `schema`.
        """
        if not set(schema.names) <= set(self.column_names):
            raise BadShardError("its header changed while it was being read. Run again once it is complete.")
        for strings in self._read_strings():
            arrays = []
            details: dict[int, str] = {}
            for field in schema:
                cells = strings.batch[field.name]
                array, is_invalid = convert_cells(cells, field.type, self._options.decimal)
                arrays.append(array)
                for index in np.flatnonzero(is_invalid).tolist():
                    details.setdefault(index, _describe_invalid_cell(field, cells[index].as_py()))
            batch = pa.RecordBatch.from_arrays(arrays, schema=schema)
            line_numbers = strings.line_numbers
            invalid_records = strings.invalid_records
            if details:
                invalid_records += [
                    InvalidRecord(line_numbers[index], "wrong type", detail)
                    for index, detail in details.items()
                ]
                valid_indices = [index for index in range(len(line_numbers)) if index not in details]
                batch = batch.take(pa.array(valid_indices, pa.int64()))
                line_numbers = [line_numbers[index] for index in valid_indices]
            yield CsvBatch(batch, line_numbers, sorted(invalid_records), strings.block, strings.record_count)

    def _find_ambiguous_class(self, classes: CellClass) -> CellClass:
        if CellClass.TEXT in classes:
            return CellClass.EMPTY
        if CellClass.FORMATTED_NUMBER in classes and classes & NUMBER_CLASSES:
            return CellClass.FORMATTED_NUMBER
        if self._options.decimal:
            return CellClass.EMPTY
        if CellClass.COMMA_NUMBER in classes:
            return CellClass.COMMA_NUMBER
        # Spreadsheets write semicolons in the locales where a dot separates thousands.
        if self._header.dialect.delimiter == ";" and CellClass.FLOAT not in classes:
            return classes & CellClass.AMBIGUOUS_FLOAT
        return CellClass.EMPTY

    def _read_strings(self) -> Iterator[CsvBatch]:
        for block in self._record_blocks:
            indices, invalid_records = self._select_records(block)
            record_count = len(indices) + len(invalid_records)
            text = block.text
            if len(indices) < len(block.line_numbers):
                text = b"".join(block.records[index] for index in indices)
            table, field_counts = self._parse_records(text)
            for position, field_count in field_counts.items():
                invalid_records.append(self._reject_field_count(block, indices[position], field_count))
            if field_counts:
                indices = [index for position, index in enumerate(indices) if position not in field_counts]
            line_numbers = block.line_numbers
            if len(indices) < len(line_numbers):
                line_numbers = [line_numbers[index] for index in indices]
            assert table.num_rows == len(line_numbers), "pyarrow found other record boundaries"
            batch = self._drop_unnamed_columns(table, line_numbers)
            yield CsvBatch(batch, line_numbers, invalid_records, block, record_count)

    def _select_records(self, block: RecordBlock) -> tuple[Sequence[int], list[InvalidRecord]]:
        """Return the indices of the records to parse, and the invalid ones. Blank records are in neither."""
        header = self._header
        delimiter = header.dialect.delimiter.encode()
        blank_fields = {b"", b'""'} if header.dialect.quoting else {b""}
        blank_bytes = delimiter + b' "\r\n'
        header_texts = {header.text, BOM_UTF8 + header.text} if len(header.names) > 1 and header.text else ()
        text = block.text
        is_utf_8 = _is_utf_8(text)
        may_be_invalid = not is_utf_8 or block.misquoted_indices or (header_texts and header.text in text)
        if not may_be_invalid and not block.may_have_record_of(blank_bytes):
            return range(len(block.line_numbers)), []
        indices, invalid_records = [], []
        for index, record in enumerate(block.records):
            may_be_blank = not record.lstrip(blank_bytes)
            if may_be_blank and blank_fields.issuperset(map(bytes.strip, record.split(delimiter))):
                continue
            if index in block.misquoted_indices:
                cause = "invalid quoting", f"text follows a closing quote. {QUOTING_ADVICE}"
            elif not is_utf_8 and not _is_utf_8(record):
                cause = "not UTF-8", f"it is not UTF-8. {ENCODING_ADVICE}"
            elif record.rstrip(b"\r\n") in header_texts:
                cause = "repeated header", "it repeats the header, as in concatenated files. Delete the line."
            else:
                indices.append(index)
                continue
            invalid_records.append(InvalidRecord(block.line_numbers[index], *cause))
        return indices, invalid_records

    def _parse_records(self, records: bytes) -> tuple[pa.Table, dict[int, int]]:
        """Return the records as string columns, and by index the field count of those that were left out."""
        dialect = self._header.dialect
        names = list(map(str, range(len(self._header.names))))
        field_counts = {}

        def skip_invalid_row(row: Any) -> str:
            field_counts[row.number - 2] = row.actual_columns
            return "skip"

        # The skipped first line keeps pyarrow from removing a U+FEFF that begins the first record.
        text = b"-\n" + records
        text = remove_padding(text, dialect) if dialect.is_padded else text
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, skip_rows=1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char='"' if dialect.quoting else False,
                newlines_in_values=True,
                invalid_row_handler=skip_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return table, field_counts

    def _reject_field_count(self, block: RecordBlock, index: int, field_count: int) -> InvalidRecord:
        line_number = block.line_numbers[index]
        names = self._header.names
        if field_count < len(names) and not block.records[index].endswith((b"\n", b"\r")):
            raise BadShardError(
                f"it is truncated: it stops in the middle of line {line_number:,}. "
                "Download or write it again."
            )
        detail = (
            f"it has {format_count(field_count, 'field')}, but the header {names!r:.100} has {len(names):,}. "
            f"Quote each value that contains {self._header.dialect.delimiter!r}, and keep the empty fields."
        )
        return InvalidRecord(line_number, "wrong field count", detail)

    def _drop_unnamed_columns(self, table: pa.Table, line_numbers: list[int]) -> pa.RecordBatch:
        """Return the named columns. Spreadsheets append unnamed ones, which must be empty."""
        arrays = {}
        for column_index, (name, column) in enumerate(zip(self._header.names, table.columns, strict=True)):
            if name:
                arrays[name] = column.combine_chunks()
            elif column.null_count < len(column):
                line_number = line_numbers[int(np.argmax(column.is_valid()))]
                raise BadShardError(
                    f"column {column_index + 1} has a value in line {line_number:,}, but no name in the "
                    f"header {self._header.names!r:.100}. Name the column. {HEADER_ADVICE}"
                )
        return pa.RecordBatch.from_pydict(arrays)


def _describe_invalid_cell(field: pa.Field, cell: str) -> str:
    return (
        f'"{field.name}" is {cell!r:.80}, but the column is {format_type(field.type)}. Correct the value, or '
        "list the column in csv.text_columns and run with --rebuild."
    )


def _is_utf_8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
