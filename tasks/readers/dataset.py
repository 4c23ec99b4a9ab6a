"""Another shardmill dataset as a source. Each shard that this *upstream* dataset records is a shard here.

A shard's change token changes exactly when its rows do. So a deletion upstream causes a conversion, and a
compaction does not.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, override
from urllib.parse import quote

import msgspec
import pyarrow as pa

from shardmill.discover.shard import Shard, get_table_prefix, get_table_url
from shardmill.format.block import compute_digest
from shardmill.format.root import LineageEntry, Root
from shardmill.format.root_lookup import find_root
from shardmill.format.version import Version
from shardmill.offsets import compute_prefix_sums, find_interval
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.store import Store
from shardmill.table.records import ShardRecord
from shardmill.table.segments import StoredShard, read_shards
from shardmill.tasks.readers.base import TableReader
from shardmill.tasks.readers.rows import ReadOptions, Rows, wrap_batch
from shardmill.tasks.readers.shard_bytes import ShardBytes

_FORMAT_NAME = "dataset"
_BLOCKS_PER_READ = 16
_version_cache: dict[tuple[str, str], Version] = {}
"""The version that was opened last. A worker reads many shards of one version, whose index may be large."""


class _RowRange(NamedTuple):
    """The `table_entry` of a shard: its rows in one version of the upstream dataset."""

    version: int
    commit: str
    start: int
    stop: int


@dataclass(frozen=True)
class UpstreamDataset:
    """The newest version of an upstream dataset, as a `Table`.

    Attributes:
        access_url: Its location, which may contain credentials.
        store: Its files.
        root: The root of the version.
    """

    access_url: str
    store: Store
    root: Root

    @property
    def url(self) -> str:
        """Its location, without credentials."""
        return self.store.url

    @property
    def lineage(self) -> LineageEntry:
        """The entry that a derived dataset's root records for it."""
        return LineageEntry(self.url, self.root.dataset, self.root.version, self.root.lineage)

    def list_shards(self) -> Iterator[Shard]:
        """Yield a shard for each shard that the version records, in row order."""
        start = 0
        for segment in self.root.segments:
            for stored_shard in read_shards(self.store, segment):
                stop = start + stored_shard.record.row_count
                row_range = _RowRange(self.root.version, self.root.commit, start, stop)
                yield Shard(self._create_file(stored_shard), _FORMAT_NAME, table_entry=row_range)
                start = stop

    def _create_file(self, stored_shard: StoredShard) -> File:
        record = stored_shard.record
        url = get_table_prefix(self.url) + quote(record.url.replace("://", "/"), safe="/ >=,+")
        conversion_digests = msgspec.structs.astuple(stored_shard.conversion)
        change_token = compute_digest([record.content_hash, conversion_digests, record.revision])
        return File(url, self.access_url, record.size or 0, change_token, options=self.store.options)


def find_upstream_urls(records: Iterable[ShardRecord]) -> set[str]:
    """Find the upstream datasets from which a dataset has shards.

    Args:
        records: The dataset's records.

    Returns:
        Their URLs, without queries.
    """
    return {get_table_url(record.url) for record in records if record.format == _FORMAT_NAME}


class DatasetReader(TableReader):
    """Reads the rows of one upstream shard, as the loader would. Its change token is its content hash."""

    @override
    def open_table(self, access_url: str, options: StorageOptions | None) -> UpstreamDataset:
        store = Store(access_url, options)
        return UpstreamDataset(access_url, store, find_root(store))

    @override
    def get_listed_hash(self, shard: Shard) -> str:
        return shard.file.change_token

    @override
    def hash_shard(self, shard_bytes: ShardBytes) -> None:
        shard_bytes.hashes.append(self.get_listed_hash(shard_bytes.shard))

    @override
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        self.hash_shard(shard_bytes)
        row_range = shard_bytes.shard.table_entry
        assert isinstance(row_range, _RowRange)
        if row_range.start == row_range.stop:
            return
        version = _open_version(shard_bytes.shard.file, row_range)
        column_names = [name for name in version.columns.schema.names if name in options.required_columns]
        for block_start, block in _read_overlapping_blocks(version, row_range, column_names or None):
            batch = block[max(0, row_range.start - block_start) : row_range.stop - block_start]
            if len(batch) < len(block):  # A slice would be stored with some bytes of the next shard's rows.
                batch = pa.concat_batches([batch])
            yield wrap_batch(batch, 1 + max(0, block_start - row_range.start))


def _read_overlapping_blocks(
    version: Version, row_range: _RowRange, column_names: list[str] | None
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield each block that has rows of `row_range`, after the index of its first row."""
    block_starts = compute_prefix_sums(version.index.block_row_counts)
    first_block = find_interval(block_starts, row_range.start)
    stop_block = find_interval(block_starts, row_range.stop - 1) + 1
    for start_block in range(first_block, stop_block, _BLOCKS_PER_READ):
        block_indices = range(start_block, min(start_block + _BLOCKS_PER_READ, stop_block))
        blocks = version.read_blocks(block_indices, column_names)
        yield from zip(block_starts[block_indices].tolist(), blocks, strict=True)


def _open_version(file: File, row_range: _RowRange) -> Version:
    key = (file.access_url, row_range.commit)
    version = _version_cache.get(key)
    if version is None:
        version = Version.open(file.access_url, row_range.version, file.options)
        _version_cache.clear()
        _version_cache[key] = version
    return version
