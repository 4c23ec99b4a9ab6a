"""Parquet files as a dataset, without ingestion. Each row group is a block."""

import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, override

import numpy as np
import pyarrow as pa
import xxhash

from shardmill.discover.parallel_shards import (
    KEY_COLUMNS,
    SIGNATURE_ROW_COUNT,
    ShardSignature,
    ShardSummary,
    compute_signature,
    find_parallel_candidates,
    validate_no_parallel_shards,
)
from shardmill.discover.shard import Shard
from shardmill.format.columns import Columns, infer_element_spec
from shardmill.format.values import iter_conformed_slices, to_rows
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.hashing import derive_seed
from shardmill.loaders.plan.pruning import ColumnBounds
from shardmill.loaders.sources.block_source import Block, BlockSource
from shardmill.loaders.sources.parquet_file import RowGroupReader, get_change_token
from shardmill.loaders.sources.parquet_footer import (
    estimate_nbytes,
    has_list_dimension,
    has_no_nulls,
    merge_file_columns,
    resolve_element_spec,
)
from shardmill.loaders.sources.read_context import ReadContext
from shardmill.offsets import compute_prefix_sums, find_interval
from shardmill.storage.backends.base import MAX_CONNECTIONS
from shardmill.storage.cache_entries import CacheKey
from shardmill.storage.file import File
from shardmill.storage.urls import is_local


class ParquetSource(BlockSource):
    """Reads row groups from Parquet files. The constructor reads every footer.

    Args:
        url: Identifies the files in messages and saved states.
        shards: The Parquet files, in order.
    """

    def __init__(self, url: str, shards: Sequence[Shard]) -> None:
        files = [shard.file for shard in shards]
        self.url = url
        self.is_remote = not all(is_local(file.url) for file in files)
        self.identity = _compute_digest(url)
        self._file_ids = [
            _compute_digest(file.url, file.size, file.change_token or uuid.uuid4()) for file in files
        ]
        self.commit = _compute_digest(self._file_ids)
        # Saved states store the version, so its derivation must not change.
        listing = [
            (_get_relative_path(url, file), file.size, get_change_token(file) or "0.0") for file in files
        ]
        self.version = f"files_{_compute_digest(url, listing)[:12]}"
        with ThreadPoolExecutor(MAX_CONNECTIONS if self.is_remote else 1) as pool:
            self._readers = list(pool.map(RowGroupReader, shards))
        counts_by_file = [reader.parquet.row_counts for reader in self._readers]
        self._file_starts = compute_prefix_sums([len(counts) for counts in counts_by_file])
        self._block_row_counts = np.array([count for counts in counts_by_file for count in counts], np.int64)
        block_indices = range(len(self._block_row_counts))
        self._block_nbytes = np.array(
            [estimate_nbytes(*self._locate_block(index)) for index in block_indices], np.int64
        )
        self._block_starts = compute_prefix_sums(self._block_row_counts)
        self.row_count = int(self._block_starts[-1])
        non_empty_readers = [reader for reader in self._readers if any(reader.parquet.row_counts)]
        validate_no_parallel_shards([], _iter_shard_signatures(non_empty_readers))
        self.columns = merge_file_columns(non_empty_readers or self._readers[:1])
        self._resolved_columns: set[str] = set()

    @property
    @override
    def block_row_counts(self) -> Counts:
        return self._block_row_counts

    @property
    @override
    def block_nbytes(self) -> Counts:
        return self._block_nbytes

    @override
    def select_columns(self, names: Sequence[str]) -> Columns:
        """A footer has only the mean length of a list column, so verify it against the first row group."""
        specs = self.columns.element_specs
        unresolved = [
            name for name in names if name not in self._resolved_columns and has_list_dimension(specs[name])
        ]
        if unresolved and self.row_count:
            reader, row_group = self._locate_block(int(np.flatnonzero(self._block_row_counts)[0]))
            schema = self.columns.select(unresolved).schema
            sample = next(iter_conformed_slices(reader.read_row_group(row_group, schema), schema))
            specs.update(
                {
                    name: resolve_element_spec(specs[name], infer_element_spec(sample[name]))
                    for name in unresolved
                }
            )
            self._resolved_columns.update(unresolved)
        return self.columns.select(names)

    @override
    def read_blocks(
        self, block_indices: Sequence[int], schema: pa.Schema, context: ReadContext
    ) -> list[Block]:
        return [Block(self._read_block(block_index, schema, context)) for block_index in block_indices]

    @override
    def group_blocks(self, block_indices: Indices) -> list[Indices]:
        return list(block_indices[:, None])

    @override
    def scan_blocks(
        self, block_indices: Indices, schema: pa.Schema, list_column: str | None, context: ReadContext
    ) -> list[pa.RecordBatch]:
        names = set(schema.names)
        if list_column:
            names.add(list_column)
        return [self._read_block(int(block_indices[0]), self.columns.select(list(names)).schema, context)]

    @override
    def iter_column_bounds(self, names: Collection[str]) -> Iterator[list[ColumnBounds]]:
        # A footer's bounds for floats exclude NaN, so they guarantee nothing.
        data_types = {name: self.columns.schema.field(name).type for name in names}
        bounded_names = {
            name
            for name, data_type in data_types.items()
            if pa.types.is_signed_integer(data_type) or data_type == pa.string()
        }
        records: dict[str, list[tuple[int, Any, Any]]] = defaultdict(list)
        for block_index in range(len(self._block_row_counts)):
            reader, row_group = self._locate_block(block_index)
            bounds = {
                name: (value, value)
                for name, value in reader.parquet.partitions.items()
                if value is not None and name not in reader.parquet.stored_schema.names
            }
            for name, leaf in reader.iter_leaves(row_group):
                if name in bounded_names and has_no_nulls(leaf) and leaf.statistics.has_min_max:
                    bounds[name] = (leaf.statistics.min, leaf.statistics.max)
            for name in bounded_names.intersection(bounds):
                records[name].append((block_index, *bounds[name]))
        group = []
        for name, column_records in records.items():
            block_indices, *values = zip(*column_records, strict=True)
            min_values, max_values = (pa.array(bound_values, data_types[name]) for bound_values in values)
            group.append(ColumnBounds((name,), np.array(block_indices), min_values, max_values))
        yield group

    @override
    def get_row_origin(self, row_index: int) -> tuple[str, int]:
        block_index = find_interval(self._block_starts, row_index)
        reader, row_group = self._locate_block(block_index)
        return reader.file.url, row_index - int(self._block_starts[block_index - row_group])

    @override
    def list_file_ids(self) -> Collection[str]:
        return {self.commit, *self._file_ids}

    def _read_block(self, block_index: int, schema: pa.Schema, context: ReadContext) -> pa.RecordBatch:
        reader, row_group = self._locate_block(block_index)
        file_id = self._file_ids[find_interval(self._file_starts, block_index)]
        fetched: dict[CacheKey, pa.Buffer] = {}

        def fetch_range(start: int, stop: int) -> pa.Buffer:
            key = CacheKey(self.identity, file_id, derive_seed(start, stop))
            buffer = context.cache.get_verified(key) if self.is_remote else None
            context.counters.add("fetched" if buffer is None else "cached", stop - start)
            if buffer is None:
                buffer = fetched[key] = reader.fetch(start, stop)
            return buffer

        batch = reader.read_row_group(row_group, schema, fetch_range)
        if self.is_remote:  # Cache only now, after the read has verified that the file is unchanged.
            for key, buffer in fetched.items():
                context.cache.put_with_checksum(key, buffer)
        return batch

    def _locate_block(self, block_index: int) -> tuple[RowGroupReader, int]:
        """Return the reader of a block's file, and the block's row group index in that file."""
        file_index = find_interval(self._file_starts, block_index)
        return self._readers[file_index], block_index - int(self._file_starts[file_index])


def _compute_digest(*components: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(components).encode())


def _get_relative_path(url: str, file: File) -> str:
    if file.url == url:
        return file.url.rpartition("/")[2]
    return file.url.removeprefix(f"{url}/")


def _iter_shard_signatures(readers: Sequence[RowGroupReader]) -> Iterator[ShardSummary]:
    """Yield signatures only for the files that could be parallel shards, since each requires a read."""
    summaries = [
        (
            reader.file.url,
            sum(reader.parquet.row_counts),
            ShardSignature("", tuple(reader.parquet.schema.names)),
        )
        for reader in readers
    ]
    candidate_urls = find_parallel_candidates(summaries, summaries)
    for reader, (url, row_count, (_, names)) in zip(readers, summaries, strict=True):
        if url not in candidate_urls:
            continue
        key_fields = [field for field in reader.parquet.schema if field.name in KEY_COLUMNS]
        if key_fields:
            row_group = int(np.flatnonzero(reader.parquet.row_counts)[0])
            first_rows = reader.read_row_group(row_group, pa.schema(key_fields))[:SIGNATURE_ROW_COUNT]
            yield (
                url,
                row_count,
                compute_signature(*(dict.fromkeys(names) | row for row in to_rows(first_rows))),
            )
