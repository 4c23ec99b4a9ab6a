"""One version of a dataset, opened for reading. Block and chunk indices run through the entire version.

It holds arrays, never an object for each block, and reads each manifest only when it is needed.
"""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import CorruptionError
from shardmill.format.block import Codec, Extent
from shardmill.format.chunk import CHUNK_BYTES, get_chunk_path, get_length_column_name, get_outline_path
from shardmill.format.columns import Columns
from shardmill.format.fetch import fetch_extents
from shardmill.format.manifest import (
    CHUNK_TABLE_SCHEMA,
    PAGE_BLOCKS,
    parse_columns,
    read_manifest,
    read_manifests,
)
from shardmill.format.planned_ranges import PlannedRanges
from shardmill.format.root import Root
from shardmill.format.root_lookup import find_newest_root, find_root, validate_not_expired
from shardmill.format.statistics import extract_item_counts, flatten_statistics
from shardmill.format.values import conform_batch
from shardmill.offsets import compute_prefix_sums, find_interval
from shardmill.processes.shared_arrays import allocate_shared_array
from shardmill.storage.file import StorageOptions
from shardmill.storage.store import Store
from shardmill.storage.urls import redact_url

_CACHED_PAGE_COUNT = 256
_CACHED_SOURCE_TABLE_COUNT = 16
_CACHED_CHUNK_COUNT = 4096
_PAGE_LOCK_COUNT = 61
_SEGMENT_LOCK_COUNT = 4
_MAX_SINGLE_PAGE_FRACTION = 0.2
"""Once a plan has needed this part of a segment's pages, it reads them all in one request."""
_MAX_PLAN_COUNT = 64
_MAX_PLANNED_BLOCKS = 1 << 20
"""Each takes 57 bytes."""
_INDEXED_CHUNK_COLUMNS = ["id", "codec", "columns", "outline_schema", "blocks"]
_ITEM_COUNT_STATISTICS = [f"statistics.list.element.{name}" for name in ("block", "column", "length")]

type _Counts = NDArray[np.integer[Any]]

_page_locks: list[threading.Lock] = []
"""Striped locks, so that a page is read once even if many threads request it concurrently."""
_segment_locks: list[threading.Lock] = []
"""Likewise for complete `blocks` manifests. They also limit how many of those are in memory together."""


def _reset_locks() -> None:
    _page_locks[:] = [threading.Lock() for _ in range(_PAGE_LOCK_COUNT)]
    _segment_locks[:] = [threading.Lock() for _ in range(_SEGMENT_LOCK_COUNT)]


_reset_locks()
os.register_at_fork(after_in_child=_reset_locks)


class VersionIndex:
    """The division of a version's rows into blocks, and of its blocks into chunks and segments.

    Args:
        store: The dataset's store.
        root: The version's root.

    Attributes:
        segment_starts: The index of each segment's first block, followed by the block count.
        chunk_starts: The index of each chunk's first block, followed by the block count.
        block_row_counts: The number of rows in each block, as int16 unless a block has more.
        block_nbytes: The size of each block in memory.
        chunks: The columns of the concatenated `chunks` manifests that reading requires.
        only_page: The page of `blocks`, if the version has exactly one.
    """

    def __init__(self, store: Store, root: Root) -> None:
        self.segment_starts = compute_prefix_sums([segment.block_count for segment in root.segments])
        block_count = self.segment_starts[-1]
        self.block_row_counts: _Counts = allocate_shared_array(block_count, np.int16)
        self.block_nbytes: _Counts = allocate_shared_array(block_count, np.uint32)
        requests = [
            (segment, manifest_type) for segment in root.segments for manifest_type in ("counts", "chunks")
        ]
        if len(root.segments) == 1 and 0 < block_count <= PAGE_BLOCKS:
            # Any read needs this page, and requesting it now saves a round trip before the first batch.
            requests.append((root.segments[0], "blocks-0"))
        manifests = read_manifests(store, requests, {"chunks": _INDEXED_CHUNK_COLUMNS})
        chunk_tables = []
        for start, stop in pairwise(self.segment_starts):
            counts = next(manifests)
            row_counts = counts["rows"].to_numpy()
            self.block_row_counts = _widen_to_fit(self.block_row_counts, row_counts)
            self.block_row_counts[start:stop] = row_counts
            self.block_nbytes[start:stop] = counts["weight"]
            chunk_tables.append(next(manifests))
        self.only_page = next(manifests, None)
        self.chunks = (
            pa.concat_tables(chunk_tables)
            if chunk_tables
            else CHUNK_TABLE_SCHEMA.empty_table().select(_INDEXED_CHUNK_COLUMNS)
        )
        self.chunk_starts = compute_prefix_sums(self.chunks["blocks"].to_numpy() if chunk_tables else [])


class _ChunkMetadata(NamedTuple):
    id: str
    codec: Codec
    schema: pa.Schema
    outline_schema: pa.Schema | None


class Version:
    """A reader of one version. It is thread-safe and picklable.

    A method that reads a file raises `CorruptionError` if the file is missing or corrupt, and `DatasetError`
    if that is because the version has expired.

    Args:
        store: The dataset's store.
        root: The version's root.

    Attributes:
        columns: The version's columns.
    """

    def __init__(self, store: Store, root: Root) -> None:
        self.store = store
        self.root = root
        self.columns = Columns.from_stored(root.columns)
        self._index: VersionIndex | None = None
        self._plans: weakref.WeakSet[PlannedRanges] = weakref.WeakSet()
        self._planned_page_counts: Counter[int] = Counter()
        """By segment index, the pages that plans have needed since its complete `blocks` was last read."""
        self._get_page = lru_cache(_CACHED_PAGE_COUNT)(self._read_page)
        self._get_sources = lru_cache(_CACHED_SOURCE_TABLE_COUNT)(self._read_sources)
        self._get_chunk_metadata = lru_cache(_CACHED_CHUNK_COUNT)(self._parse_chunk_metadata)

    @classmethod
    def open(
        cls,
        url: str | os.PathLike[str],
        version: int | str | None = None,
        storage_options: StorageOptions | None = None,
    ) -> Version:
        """Open a version of a dataset.

        Args:
            url: The dataset's path or URL.
            version: A version number or a tag. Defaults to the newest version.
            storage_options: Options for the storage backend, such as credentials.

        Returns:
            The version.

        Raises:
            ShardmillError: If `find_root` fails.
        """
        store = Store(url, storage_options)
        return cls(store, find_root(store, version))

    def __reduce__(self) -> tuple[type[Version], tuple[Store, Root], dict[str, VersionIndex | None]]:
        return Version, (self.store, self.root), {"_index": self._index}

    @property
    def index(self) -> VersionIndex:
        """The layout of blocks and chunks, which is read on first use."""
        if self._index is None:
            with self._detect_expiry():
                self._index = VersionIndex(self.store, self.root)
        return self._index

    @cached_property
    def exceeds_page_cache(self) -> bool:
        """Whether a page of the `blocks` manifest may be read repeatedly, without `plan_reads`."""
        page_count = sum(-(-segment.block_count // PAGE_BLOCKS) for segment in self.root.segments)
        return page_count > _CACHED_PAGE_COUNT

    def plan_reads(self, block_indices: NDArray[np.int64]) -> PlannedRanges | None:
        """Announce calls of `get_extent`, which then read each page once for all of these blocks.

        Args:
            block_indices: The blocks' indices in the version, in any order.

        Returns:
            The plan, which applies while the caller references it. None if other plans use the allowance.
        """
        plans = list(self._plans)
        if len(plans) >= _MAX_PLAN_COUNT or sum(map(len, plans)) + len(block_indices) > _MAX_PLANNED_BLOCKS:
            return None
        plan = PlannedRanges(block_indices)
        self._plans.add(plan)
        return plan

    def iter_statistics(self) -> Iterator[tuple[NDArray[np.int64], pa.StructArray]]:
        """Read the statistics of all blocks, at most one segment at a time.

        Yields:
            The index in the version of each statistic's block, and the values of `STATISTIC_TYPE`.
        """
        requests = [(segment, "statistics") for segment in self.root.segments]
        first_chunk_index = 0
        with self._detect_expiry():
            for table in read_manifests(self.store, requests):
                yield from flatten_statistics(
                    table["statistics"], self.index.chunk_starts[first_chunk_index:]
                )
                first_chunk_index += table.num_rows

    def read_item_counts(self, list_column: str) -> _Counts:
        """Read the total length of a list column in each block.

        Args:
            list_column: The name of a top-level column of lists.

        Returns:
            The count of each block, as int32 unless a block has more.
        """
        with suppress(CorruptionError):  # `lengths` is redundant.
            return self._read_item_counts(list_column, use_lengths=True)
        with self._detect_expiry():
            return self._read_item_counts(list_column, use_lengths=False)

    def get_chunk_blocks(self, chunk_index: int) -> range:
        """Find a chunk's blocks.

        Args:
            chunk_index: The chunk's index in the version.

        Returns:
            The indices of its blocks.
        """
        return range(*self.index.chunk_starts[chunk_index : chunk_index + 2])

    def get_extent(
        self, block_index: int, column_names: Collection[str], length_columns: Collection[str] = ()
    ) -> Extent:
        """Locate some columns of a block.

        Args:
            block_index: The block's index in the version.
            column_names: The columns whose values are required.
            length_columns: The list columns of which only the lengths are required.

        Returns:
            The block's extent in the outline if that has all required columns, and otherwise in the chunk.
        """
        chunk = self._get_chunk_metadata(find_interval(self.index.chunk_starts, block_index))
        offset, size, checksum, *outline_range = self._get_block_ranges(block_index).tolist()
        if chunk.outline_schema is not None:
            stored_names = set(chunk.schema.names)
            required_names = stored_names.intersection(column_names)
            required_names.update(map(get_length_column_name, stored_names.intersection(length_columns)))
            if required_names.issubset(chunk.outline_schema.names):
                offset, size, checksum = outline_range
                return Extent(
                    get_outline_path(chunk.id), offset, size, checksum, chunk.outline_schema, "none"
                )
        return Extent(get_chunk_path(chunk.id), offset, size, checksum, chunk.schema, chunk.codec)

    def fetch_extents(self, extents: Sequence[Extent], max_gap: int = 0) -> list[pa.Buffer]:
        """Read and verify blocks.

        Args:
            extents: Results of `get_extent`.
            max_gap: Consecutive extents of a file share a request if at most this many bytes separate them.

        Returns:
            The bytes of each extent.
        """
        with self._detect_expiry():
            return fetch_extents(self.store, extents, max_gap)

    def get_row_origin(self, row_index: int) -> tuple[str, int]:
        """Find the source of a row.

        Args:
            row_index: The row's index in the version.

        Returns:
            The source's redacted URL, and the row's index among the stored rows of that source.
        """
        segment_starts = compute_prefix_sums([segment.row_count for segment in self.root.segments])
        segment_index = find_interval(segment_starts, row_index)
        index_in_segment = row_index - int(segment_starts[segment_index])
        urls, source_starts = self._get_sources(segment_index)
        source_index = find_interval(source_starts, index_in_segment)
        return redact_url(urls[source_index].as_py()), index_in_segment - int(source_starts[source_index])

    def read_blocks(
        self, block_indices: Sequence[int], column_names: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Read and decode blocks.

        Args:
            block_indices: The blocks' indices in the version.
            column_names: The columns to read. Defaults to all.

        Yields:
            Each block, under the version's schema.
        """
        schema = self.columns.schema if column_names is None else self.columns.select(column_names).schema
        requested_names = set(schema.names)
        extents = [self.get_extent(block_index, requested_names) for block_index in block_indices]
        for extent, data in zip(extents, self.fetch_extents(extents, max_gap=CHUNK_BYTES), strict=True):
            yield conform_batch(extent.decode(data, requested_names), schema)

    def scan(self, column_names: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Read all rows, with one chunk in memory at a time.

        Args:
            column_names: The columns to read. Defaults to all.

        Yields:
            Every block in order, under the version's schema.
        """
        for chunk_index in range(self.index.chunks.num_rows):
            yield from self.read_blocks(self.get_chunk_blocks(chunk_index), column_names)

    @contextmanager
    def _detect_expiry(self) -> Iterator[None]:
        """Report a file that garbage collection has deleted as an expired version, not as corruption."""
        try:
            yield
        except CorruptionError:
            newest_root = find_newest_root(self.store)
            if newest_root is not None:
                validate_not_expired(newest_root, self.root.version, self.store.url)
            raise

    def _read_item_counts(self, list_column: str, use_lengths: bool) -> _Counts:
        index = self.index
        item_counts = allocate_shared_array(len(index.block_row_counts), np.int32)
        requests = [
            (segment, "lengths" if use_lengths and "lengths" in segment.optional_checksums else "statistics")
            for segment in self.root.segments
        ]
        columns_by_type = {"lengths": [list_column], "statistics": _ITEM_COUNT_STATISTICS}
        first_chunk_index = 0
        for (segment, manifest_type), table in zip(
            requests, read_manifests(self.store, requests, columns_by_type), strict=True
        ):
            chunk_starts = index.chunk_starts[first_chunk_index : first_chunk_index + segment.chunk_count + 1]
            first_chunk_index += segment.chunk_count
            if manifest_type == "statistics":
                [counts] = extract_item_counts(
                    table["statistics"], chunk_starts - chunk_starts[0], [list_column]
                )
            elif list_column in table.column_names:
                counts = table[list_column].to_numpy()
            else:
                continue
            item_counts = _widen_to_fit(item_counts, counts)
            item_counts[chunk_starts[0] : chunk_starts[-1]] = counts
        return item_counts

    def _get_block_ranges(self, block_index: int) -> NDArray[np.uint64]:
        """Return a block's row of its page."""
        segment_index = find_interval(self.index.segment_starts, block_index)
        index_in_segment = block_index - int(self.index.segment_starts[segment_index])
        page_index, index_in_page = divmod(index_in_segment, PAGE_BLOCKS)
        plans = list(self._plans) if self._plans else []
        if plans and self._should_read_all_pages(segment_index):
            self._retain_all_pages(segment_index, plans)
        with _page_locks[(segment_index + page_index) % _PAGE_LOCK_COUNT]:
            for plan in plans:
                ranges = plan.get_ranges(block_index)
                if ranges is not None:
                    return ranges
            if any(block_index in plan for plan in plans):  # The plans retain all that is needed of the page.
                self._planned_page_counts[segment_index] += 1
                page = self._read_page(segment_index, page_index)
            else:
                page = self._get_page(segment_index, page_index)
            for plan in plans:
                plan.retain_page(block_index - index_in_page, page)
        page_row: NDArray[np.uint64] = page[index_in_page]
        return page_row

    def _should_read_all_pages(self, segment_index: int) -> bool:
        """A first batch needs few of a segment's pages, but a shuffled epoch needs nearly all."""
        segment = self.root.segments[segment_index]
        max_page_count = max(1, _MAX_SINGLE_PAGE_FRACTION * segment.block_count / PAGE_BLOCKS)
        has_complete_manifest = "blocks" in segment.optional_checksums
        return has_complete_manifest and self._planned_page_counts[segment_index] >= max_page_count

    def _retain_all_pages(self, segment_index: int, plans: list[PlannedRanges]) -> None:
        with _segment_locks[segment_index % _SEGMENT_LOCK_COUNT]:
            if not self._should_read_all_pages(segment_index):
                return
            with suppress(CorruptionError):  # The pages have the same rows.
                ranges = _stack_ranges(read_manifest(self.store, self.root.segments[segment_index], "blocks"))
                for plan in plans:
                    plan.retain_page(int(self.index.segment_starts[segment_index]), ranges)
            self._planned_page_counts[segment_index] = 0

    def _read_sources(self, segment_index: int) -> tuple[pa.ChunkedArray, NDArray[np.int64]]:
        """Return the URL of each source of a segment, and the prefix sums of their row counts."""
        with self._detect_expiry():
            table = read_manifest(self.store, self.root.segments[segment_index], "sources", ["url", "rows"])
        return table["url"], compute_prefix_sums(table["rows"].to_numpy())

    def _parse_chunk_metadata(self, chunk_index: int) -> _ChunkMetadata:
        chunk_id, codec, encoded_columns, encoded_outline_schema = (
            self.index.chunks[name][chunk_index].as_py()
            for name in ("id", "codec", "columns", "outline_schema")
        )
        outline_schema = None
        if encoded_outline_schema:
            outline_schema = pa.ipc.read_schema(pa.py_buffer(encoded_outline_schema))
        return _ChunkMetadata(chunk_id, codec, _parse_chunk_schema(encoded_columns), outline_schema)

    def _read_page(self, segment_index: int, page_index: int) -> NDArray[np.uint64]:
        table = self.index.only_page
        if table is None:
            with self._detect_expiry():
                table = read_manifest(self.store, self.root.segments[segment_index], f"blocks-{page_index}")
        return _stack_ranges(table)


def _stack_ranges(table: pa.Table) -> NDArray[np.uint64]:
    """Return a row for each block: its offset, size and checksum in the chunk, and in the outline."""
    return np.column_stack([column.fill_null(0).to_numpy().view(np.uint64) for column in table.columns])


def _widen_to_fit(counts: _Counts, new_counts: _Counts) -> _Counts:
    """Return `counts`, or a copy of a wider type if one of `new_counts` requires that."""
    max_count = int(new_counts.max(initial=0))
    if max_count <= np.iinfo(counts.dtype).max:
        return counts
    wide_counts = allocate_shared_array(len(counts), np.min_scalar_type(-max_count - 1))
    wide_counts[:] = counts
    return wide_counts


@lru_cache(256)
def _parse_chunk_schema(encoded_columns: str) -> pa.Schema:
    return parse_columns(encoded_columns).schema
