"""Read a Parquet file's rows: exact, validated, and in the canonical types of a dataset."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardmill.errors import BadShardError
from shardmill.format.nested import has_json_leaf, iter_leaf_types
from shardmill.format.parquet.canonical_types import canonicalize_batch, canonicalize_schema
from shardmill.format.parquet.footer import convert_arrow_errors, read_footer
from shardmill.format.parquet.pages import hide_empty_pages
from shardmill.format.partitions import Partitions, add_partition_columns
from shardmill.sizes import KiB, MiB
from shardmill.storage.seekable import SeekableFile

BATCH_BYTES = 4 * MiB

_FIRST_BATCH_ROWS = 128
_MAX_BATCH_ROWS = 2**16
_MAX_BATCH_GROWTH = 16
_INT96_SCAN_ROWS = 4096
_ROW_COUNT_MISMATCH = "its pages and its footer have different row counts. Write it again."


class ParquetFile:
    """The footer of a Parquet file. It keeps no data, so each read takes a `source`.

    The constructor and every method raise `BadShardError` if the file is invalid.

    Args:
        source: The file's bytes.
        partitions: The partition values in the file's path.

    Attributes:
        metadata: The footer.
        written_schema: The schema as the file's writer declared it.
        stored_schema: The same columns, in canonical types.
        leaf_column_names: For each physical Parquet column, the top-level column that contains it.
        row_counts: The number of rows in each row group. The footer's total is incorrect in some files.
    """

    def __init__(self, source: SeekableFile, partitions: Partitions) -> None:
        self.metadata, self.written_schema = read_footer(source)
        self.stored_schema = canonicalize_schema(self.written_schema)
        self.leaf_column_names = [
            field.name for field in self.written_schema for _ in iter_leaf_types(field.type)
        ]
        self.partitions = partitions
        self.row_counts = [
            self.metadata.row_group(index).num_rows for index in range(self.metadata.num_row_groups)
        ]
        self._int96_unit = "us"

    @property
    def schema(self) -> pa.Schema:
        """The stored columns, followed by the partition columns."""
        partition_names = [name for name in self.partitions if name not in self.stored_schema.names]
        return pa.schema([*self.stored_schema, *((name, pa.string()) for name in partition_names)])

    def read_batches(
        self,
        source: SeekableFile,
        row_groups: Sequence[int],
        column_names: Sequence[str] | None = None,
        convert: Callable[[pa.RecordBatch], pa.RecordBatch] | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """Stream row groups.

        The batch length adapts to the size of the decoded rows. The footer has only encoded sizes, which a
        dictionary can make a million times smaller.

        Args:
            source: The file's bytes.
            row_groups: The indices of the row groups.
            column_names: The stored columns to read. Defaults to all.
            convert: Is applied to each batch under `written_schema`, before its types are canonicalized.

        Yields:
            Batches of about `BATCH_BYTES`, with the partition columns.

        Raises:
            BadShardError: If a page is corrupt, or the row count differs from the footer's.
        """
        max_batch_rows = self._estimate_max_batch_rows(row_groups)
        first_batch_rows = min(max_batch_rows, _FIRST_BATCH_ROWS)
        remaining_row_count = sum(self.row_counts[row_group] for row_group in row_groups)
        schema = None
        with convert_arrow_errors():
            file = self._open(self._hide_empty_pages(source, row_groups, column_names), self._int96_unit)
            for batch in file.iter_batches(first_batch_rows, row_groups, column_names, use_threads=False):
                batch.validate(full=True)  # Parquet requires UTF-8, but not every writer validates it.
                if convert:
                    batch = convert(batch)
                schema = schema or canonicalize_schema(batch.schema)
                batch = canonicalize_batch(batch, schema)
                fitting_rows = BATCH_BYTES * batch.num_rows // max(1, batch.get_total_buffer_size())
                next_batch_rows = min(max_batch_rows, fitting_rows, _MAX_BATCH_GROWTH * batch.num_rows)
                file.reader.set_batch_size(max(1, next_batch_rows))
                remaining_row_count -= batch.num_rows
                yield add_partition_columns(batch, self.partitions)
        if remaining_row_count:
            raise BadShardError(_ROW_COUNT_MISMATCH)

    def read_row_group(
        self, source: SeekableFile, row_group: int, column_names: Sequence[str]
    ) -> pa.RecordBatch:
        """Read a complete row group.

        Args:
            source: The file's bytes.
            row_group: The index of the row group.
            column_names: The stored columns to read.

        Returns:
            Its rows, with the partition columns. If the decoded values would far exceed the size in the
            footer, string and binary columns are dictionary-encoded.
        """
        metadata = self.metadata.row_group(row_group)
        value_count = sum(metadata.column(index).num_values for index in range(metadata.num_columns))
        remaining_nbytes = 2 * (metadata.total_byte_size + 8 * value_count) + BATCH_BYTES
        batches = []
        for batch in self.read_batches(source, [row_group], column_names):
            batches.append(batch)
            remaining_nbytes -= batch.get_total_buffer_size()
            if remaining_nbytes < 0:
                break
        else:
            return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        batches.clear()
        return self._read_with_dictionaries(source, row_group, column_names)

    def choose_time_unit(self, source: SeekableFile, row_groups: Sequence[int]) -> None:
        """Read int96 columns as microseconds, which reach the year 9999, unless they have nanoseconds.

        Args:
            source: The file's bytes.
            row_groups: The indices of the row groups to examine.

        Raises:
            BadShardError: If neither unit represents all values.
        """
        if b"org.apache.spark.version" in (self.metadata.metadata or {}):  # Spark writes no nanoseconds.
            return
        column_names_by_path = {
            column.path: column_name
            for column, column_name in zip(self.metadata.schema, self.leaf_column_names, strict=False)
            if column.physical_type == "INT96"
        }
        if not column_names_by_path:
            return
        has_nanoseconds = exceeds_nanosecond_range = False
        with convert_arrow_errors():
            for path, column_name in column_names_by_path.items():
                patched_source = self._hide_empty_pages(source, row_groups, [column_name])
                for microseconds, nanoseconds in zip(
                    self._iter_int96_values(patched_source, row_groups, path, "us"),
                    self._iter_int96_values(patched_source, row_groups, path, "ns"),
                    strict=True,
                ):
                    # Past about 70,000 years Spark's arithmetic overflows, and the last digits are arbitrary.
                    is_meaningful = abs(microseconds) < 2**61
                    has_nanoseconds |= bool(((microseconds * 1000 != nanoseconds) & is_meaningful).any())
                    exceeds_nanosecond_range |= bool((abs(microseconds) > 2**63 // 1000).any())
        if has_nanoseconds and exceeds_nanosecond_range:
            raise BadShardError(
                "its int96 times have both nanoseconds and years outside 1677 to 2262, and no type holds "
                "both. Write them as microseconds."
            )
        self._int96_unit = "ns" if has_nanoseconds else "us"
        self.stored_schema = canonicalize_schema(self._open(source, self._int96_unit).schema_arrow)

    def _estimate_max_batch_rows(self, row_groups: Sequence[int]) -> int:
        max_row_bytes = 1
        for row_group in row_groups:
            row_bytes = self.metadata.row_group(row_group).total_byte_size // (
                self.row_counts[row_group] or 1
            )
            max_row_bytes = max(max_row_bytes, row_bytes)
        return max(1, min(_MAX_BATCH_ROWS, BATCH_BYTES // max_row_bytes))

    def _read_with_dictionaries(
        self, source: SeekableFile, row_group: int, column_names: Sequence[str]
    ) -> pa.RecordBatch:
        dictionary_paths = [
            column.path
            for column, name in zip(self.metadata.schema, self.leaf_column_names, strict=False)
            # As a dictionary, JSON would lose its extension type.
            if column.physical_type == "BYTE_ARRAY" and not has_json_leaf(self.stored_schema.field(name).type)
        ]
        with convert_arrow_errors():
            patched_source = self._hide_empty_pages(source, [row_group], column_names)
            file = self._open(patched_source, self._int96_unit, dictionary_paths)
            table = file.read_row_group(row_group, column_names, use_threads=False)
            table.validate(full=True)
            batch = pa.record_batch([column.combine_chunks() for column in table.columns], table.schema)
        if batch.num_rows != self.row_counts[row_group]:
            raise BadShardError(_ROW_COUNT_MISMATCH)
        schema = canonicalize_schema(batch.schema, keep_dictionaries=True)
        return add_partition_columns(canonicalize_batch(batch, schema), self.partitions)

    def _iter_int96_values(
        self, source: SeekableFile, row_groups: Sequence[int], path: str, unit: str
    ) -> Iterator[NDArray[np.int64]]:
        """Yield the non-null values of the physical column at `path`, as integers in `unit`."""
        for batch in self._open(source, unit).iter_batches(
            _INT96_SCAN_ROWS, row_groups, [path], use_threads=False
        ):
            yield _get_last_leaf(batch[0]).view(pa.int64()).drop_null().to_numpy()

    def _hide_empty_pages(
        self, source: SeekableFile, row_groups: Sequence[int], column_names: Sequence[str] | None
    ) -> SeekableFile:
        requested_names = set(column_names or self.leaf_column_names)
        leaf_indices = [index for index, name in enumerate(self.leaf_column_names) if name in requested_names]
        group_metadata = map(self.metadata.row_group, row_groups)
        column_chunks = (metadata.column(index) for metadata in group_metadata for index in leaf_indices)
        return hide_empty_pages(source, column_chunks)

    def _open(
        self, source: SeekableFile, int96_unit: str, dictionary_paths: list[str] | None = None
    ) -> pq.ParquetFile:
        """Return a reader that verifies page checksums, and streams the pages that are not in memory."""
        return pq.ParquetFile(
            source,
            metadata=self.metadata,
            buffer_size=0 if source.buffered_ranges else 256 * KiB,
            pre_buffer=False,
            read_dictionary=dictionary_paths,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )


def _get_last_leaf(array: pa.Array) -> pa.Array:
    while array.type.num_fields:
        array = array.field(array.type.num_fields - 1) if isinstance(array, pa.StructArray) else array.values
    return array
