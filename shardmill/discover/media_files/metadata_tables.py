"""Read the rows of `metadata.jsonl`, `metadata.csv` and `metadata.parquet`."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import BadShardError, ShardmillError
from shardmill.format.csv.options import CsvOptions
from shardmill.format.csv.schemas import ColumnTypes, resolve_schemas
from shardmill.format.csv.table import CsvTable
from shardmill.format.parquet.file import ParquetFile
from shardmill.format.types import is_list, is_number
from shardmill.format.values import to_rows
from shardmill.storage.download import read_range, stream_file
from shardmill.storage.file import File
from shardmill.storage.seekable import SeekableFile

METADATA_TABLE_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


class MetadataTables:
    """Reads metadata tables. The CSV files among `files` share their column types.

    Args:
        files: The tables.
        csv_options: The `csv` setting.
        established_types: The types that CSV columns must keep. If None, every CSV column is text.

    Raises:
        ShardmillError: From any method, if a table or one of its rows cannot be parsed.

    Attributes:
        csv_schema: The union of the CSV tables' column types.
    """

    def __init__(
        self, files: Sequence[File], csv_options: CsvOptions, established_types: ColumnTypes | None
    ) -> None:
        self._csv_options = csv_options
        column_classes = {}
        for file in files:
            if file.url.endswith(".csv"):
                with _convert_errors(file):
                    column_classes[file.url] = CsvTable(stream_file(file), csv_options).classify_columns()
        if established_types is None:
            established_types = {name: pa.string() for classes in column_classes.values() for name in classes}
        schemas = resolve_schemas(list(column_classes.values()), established_types)
        self._schemas = dict(zip(column_classes, schemas, strict=True))
        self.csv_schema = pa.schema({field.name: field.type for schema in schemas for field in schema})

    def read_rows(self, file: File) -> Iterator[tuple[str, Any]]:
        """Yield each row of a table with its location, such as "line 3".

        Args:
            file: One of `files`.
        """
        with _convert_errors(file):
            if file.url.endswith(".csv"):
                yield from self._read_csv(file)
            elif file.url.endswith(".parquet"):
                yield from _read_parquet(file)
            else:
                yield from _read_jsonl(file)

    def _read_csv(self, file: File) -> Iterator[tuple[str, Any]]:
        for parsed in CsvTable(stream_file(file), self._csv_options).read_batches(self._schemas[file.url]):
            if parsed.invalid_records:
                line_number, _, detail = parsed.invalid_records[0]
                raise create_table_error(file, f"line {line_number:,}", detail)
            for line_number, row in zip(parsed.line_numbers, to_rows(parsed.batch), strict=True):
                yield f"line {line_number:,}", row


def is_path_column(name: str) -> bool:
    """Return whether a column contains paths.

    Args:
        name: A path column is `file_name`, `file_names`, or ends in one of them after an underscore.
    """
    return f"_{name}".endswith(("_file_name", "_file_names"))


def is_metadata_table(file: File) -> bool:
    """Return whether a table describes media. Parquet without a path column is an ordinary shard.

    Args:
        file: A file whose name is in `METADATA_TABLE_NAMES`.
    """
    if not file.url.endswith(".parquet"):
        return True
    with suppress(BadShardError):
        return any(map(_has_path_column, ParquetFile(_open_seekable(file), {}).schema))
    return True


def create_table_error(file: File, location: str, cause: str) -> ShardmillError:
    """Return the error for an invalid table.

    Args:
        file: The table.
        location: Such as "line 3", or empty.
        cause: What is invalid.
    """
    prefix = f"{file.url}, {location}" if location else file.url
    return ShardmillError(f"{prefix}: {cause.rstrip('.')}. To ignore this table, pass it to --exclude.")


def _has_path_column(field: pa.Field) -> bool:
    children = (field.type.field(index) for index in range(field.type.num_fields))
    return is_path_column(field.name) or any(map(_has_path_column, children))


@contextmanager
def _convert_errors(file: File) -> Iterator[None]:
    try:
        yield
    except BadShardError as error:
        raise create_table_error(file, "", str(error)) from None


def _open_seekable(file: File) -> SeekableFile:
    return SeekableFile(file.size or 0, partial(read_range, file))


def _read_parquet(file: File) -> Iterator[tuple[str, Any]]:
    source = _open_seekable(file)
    parquet_file = ParquetFile(source, {})
    row_groups = range(len(parquet_file.row_counts))
    parquet_file.choose_time_unit(source, row_groups)
    rows = (row for batch in parquet_file.read_batches(source, row_groups) for row in _to_typed_rows(batch))
    for row_number, row in enumerate(rows, 1):
        yield f"row {row_number:,}", row


def _to_typed_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Return the rows, with narrow numbers and lists of them as NumPy values, which keep their dtype."""
    rows = to_rows(batch)
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        has_lists = is_list(column.type)
        item_type = column.type.value_type if has_lists else column.type
        if not is_number(item_type) or item_type in (pa.int64(), pa.float64(), pa.bool_()):
            continue
        if has_lists and column.flatten().null_count:
            continue
        for row in rows:
            if row[name] is not None:
                row[name] = np.asarray(row[name], item_type.to_pandas_dtype())[()]
    return rows


def _read_jsonl(file: File) -> Iterator[tuple[str, Any]]:
    line_number = 0
    try:
        text = io.StringIO(b"".join(stream_file(file)).decode("utf-8-sig"), newline="")
        for line_number, line in enumerate(text, 1):
            if line.strip():
                yield f"line {line_number:,}", json.loads(line)
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise create_table_error(file, f"line {line_number:,}", "it is not UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise create_table_error(file, f"line {line_number:,}", str(error).partition(":")[0]) from None
