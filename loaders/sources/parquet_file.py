"""Read the row groups of one Parquet file in place, with few requests."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.discover.shard import Shard
from shardmill.errors import BadShardError, DatasetError, SchemaError, StorageError
from shardmill.format.parquet.file import ParquetFile
from shardmill.format.parquet.pages import get_chunk_range
from shardmill.format.partitions import add_partition_columns
from shardmill.sizes import KiB
from shardmill.storage.download import get_file_size, read_range
from shardmill.storage.file import File
from shardmill.storage.listing import find_file
from shardmill.storage.seekable import FetchRange, SeekableFile
from shardmill.storage.urls import is_local

_MAX_COALESCED_GAP = 8 * KiB
"""Two requested byte ranges are fetched in one request if the gap between them is at most this size."""


class RowGroupReader:
    """Holds the footer of the Parquet file `shard`, and reads its row groups.

    Args:
        shard: The listed file, and its partition values.

    Raises:
        BadShardError: If the file is not valid Parquet.
        DatasetError: If the file changed or was deleted after it was listed.
    """

    def __init__(self, shard: Shard) -> None:
        self.file = shard.file
        self.fetch: FetchRange = partial(read_range, shard.file)
        with self._translate_errors():
            self.size = get_file_size(shard.file)
            source = SeekableFile(self.size, self.fetch)
            self.parquet = ParquetFile(source, shard.partitions)
            self.parquet.choose_time_unit(source, range(len(self.parquet.row_counts)))

    def iter_leaves(self, row_group: int) -> Iterator[tuple[str, pq.ColumnChunkMetaData]]:
        """Yield the top-level column name and the metadata of each of a row group's leaf columns.

        Args:
            row_group: The row group's index in the file.
        """
        metadata = self.parquet.metadata.row_group(row_group)
        return zip(
            self.parquet.leaf_column_names, map(metadata.column, range(metadata.num_columns)), strict=False
        )

    def read_row_group(
        self, row_group: int, schema: pa.Schema, fetch: FetchRange | None = None
    ) -> pa.RecordBatch:
        """Read the columns of `schema` that the file has.

        Args:
            row_group: The row group's index in the file.
            schema: The columns to read.
            fetch: Reads a byte range, as through a cache. By default, directly from the file.

        Returns:
            The row group's rows, with any requested partition columns.
        """
        parquet = self.parquet
        fetch = fetch or self.fetch
        names = [name for name in schema.names if name in parquet.stored_schema.names]
        with self._translate_errors():
            if not names:
                placeholder = pa.record_batch({"": pa.nulls(parquet.row_counts[row_group])})
                partitions = {
                    name: parquet.partitions[name] for name in schema.names if name in parquet.partitions
                }
                return add_partition_columns(placeholder, partitions).select(list(partitions))
            prefetched = {
                start: fetch(start, stop) for start, stop in self._get_byte_ranges(row_group, names)
            }
            batch = parquet.read_row_group(SeekableFile(self.size, fetch, prefetched), row_group, names)
        self._validate_unchanged()
        return batch.select([name for name in schema.names if name in batch.schema.names])

    def _get_byte_ranges(self, row_group: int, names: Collection[str]) -> list[tuple[int, int]]:
        leaf_ranges = []
        for name, leaf in self.iter_leaves(row_group):
            if name in names:
                start, stop = get_chunk_range(leaf)
                leaf_ranges.append((start, min(stop, self.size)))
        coalesced: list[tuple[int, int]] = []
        for start, stop in sorted(leaf_ranges):
            if coalesced and start <= coalesced[-1][1] + _MAX_COALESCED_GAP:
                start, _ = coalesced.pop()
            coalesced.append((start, stop))
        return [(start, stop) for start, stop in coalesced if start < stop]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Add the file's URL to format errors. If the file has changed, report that instead."""
        try:
            yield
        except (BadShardError, SchemaError, StorageError) as error:
            self._validate_unchanged()
            if isinstance(error, StorageError):
                raise error from None
            raise BadShardError(f"{self.file.url}: {error}") from None

    def _validate_unchanged(self) -> None:
        current = find_file(self.file.access_url, self.file.options)
        if current is None:
            event = "was deleted"
        elif current.size != self.file.size or get_change_token(current) != get_change_token(self.file):
            event = "changed"
        else:
            return
        raise DatasetError(
            f"{self.file.url} {event} while this job was reading it. "
            "Restart the job, or use `shardmill ingest` to create immutable versions."
        )


def get_change_token(file: File) -> str:
    """Return a file's change token without a local ctime, since a backup or `chmod` must not fail a job.

    Args:
        file: An entry of a listing.
    """
    if is_local(file.url):
        return file.change_token.rpartition("-")[0]
    return file.change_token
