"""Evaluate a selection on some blocks, and read only the columns that it needs."""

from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa

from shardmill.format.block import compute_digest
from shardmill.format.types import is_list
from shardmill.format.values import iter_conformed_slices
from shardmill.format.version import Version
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.filters import serialize_filter
from shardmill.loaders.plan.selection import Selection
from shardmill.loaders.sources.block_source import BlockSource
from shardmill.loaders.sources.chunks import ChunkSource
from shardmill.loaders.sources.fields import expose_fields
from shardmill.loaders.sources.read_context import CacheOptions, ReadContext
from shardmill.loaders.sources.row_lengths import Lengths, get_row_lengths
from shardmill.processes.cgroups import count_usable_cores

_COUNTS_FORMAT = 1
"""It must change with the content of the count files, and with the rules that select rows or form bins."""
_MAX_CONCURRENT_SCANS = 16
_MAX_CONCURRENT_WORKER_SCANS = 4
"""Each scan may hold a chunk in memory, and a machine has a worker for each core."""


class BlockScanner:
    """Reads the selected rows' indices and lengths. It is picklable.

    Args:
        source: The dataset version.
        selection: The filter, split and subset.
        cache_options: The cache that reads go through.
        max_concurrent_scans: The limit on the groups of blocks that are in memory together.

    Raises:
        UsageError: If the filter is invalid for the source's schema.
    """

    def __init__(
        self,
        source: BlockSource,
        selection: Selection,
        cache_options: CacheOptions,
        max_concurrent_scans: int = _MAX_CONCURRENT_SCANS,
    ) -> None:
        self.source = source
        self.selection = selection
        self._cache_options = cache_options
        self._max_concurrent_scans = max_concurrent_scans
        predicate_columns = selection.find_predicate_columns(source.columns.schema)
        self.predicate_schema = source.columns.select(predicate_columns).schema

    def open_context(self) -> ReadContext:
        """Return a context for scanning the source, which the caller must close."""
        thread_count = self.source.get_read_thread_count(count_usable_cores())
        return ReadContext(self._cache_options, [self.source], thread_count)

    def create_worker_copy(self) -> BlockScanner:
        """Return a scanner for another process or machine. It has no cache, and has read no manifest."""
        source, version = self.source, self.source.dataset_version
        if version is not None:
            stored_source = ChunkSource(Version(version.store, version.root))
            source = expose_fields(stored_source, source.columns.schema.names)
        cache_options = replace(self._cache_options, max_bytes=0)
        return BlockScanner(source, self.selection, cache_options, _MAX_CONCURRENT_WORKER_SCANS)

    def compute_key(self, length_column: str | None, *parameters: object) -> str:
        """Return a digest of everything that determines a scan's results, apart from the blocks.

        That includes the version's column types, since an append may widen one, and so change a comparison.

        Args:
            length_column: The column whose lengths are read, if any.
            *parameters: Any further inputs. msgspec must be able to encode them.
        """
        source, selection = self.source, self.selection
        serialized_filter = None if selection.filter is None else serialize_filter(selection.filter)
        names = list(dict.fromkeys(filter(None, [*self.predicate_schema.names, length_column])))
        return compute_digest(
            [
                _COUNTS_FORMAT,
                source.identity,
                serialized_filter,
                repr((selection.split, selection.subset)),
                length_column,
                bytes(source.columns.select(names).schema.serialize()),
                list(map(source.get_stored_name, names)),
                parameters,
            ]
        )

    def read_lengths(self, block_indices: Indices, column: str, quotas: Counts) -> list[Lengths]:
        """Return the lengths in `column` of each block's selected rows.

        Args:
            block_indices: Ascending indices of blocks in the dataset.
            column: A list column, or a numeric one whose values are the lengths.
            quotas: The number of selected rows in each of those blocks.
        """
        columns = self.source.columns
        is_numeric = not is_list(columns.schema.field(column).type)

        def get_lengths(batch: pa.RecordBatch, rows: Indices) -> Lengths:
            return get_row_lengths(batch, column, is_numeric)[rows]

        if is_numeric:
            schema = columns.select(list(dict.fromkeys([*self.predicate_schema.names, column]))).schema
            return self.map_blocks(get_lengths, block_indices, schema, None, quotas)
        return self.map_blocks(get_lengths, block_indices, self.predicate_schema, column, quotas)

    def map_blocks[T](
        self,
        function: Callable[[pa.RecordBatch, Indices], T],
        block_indices: Indices,
        schema: pa.Schema,
        list_column: str | None,
        quotas: Counts | None,
    ) -> list[T]:
        """Return the result of `function` for each block.

        Args:
            function: Receives a block, and the indices of its selected rows.
            block_indices: Ascending indices of at least one block in the dataset.
            schema: The columns to read, which include the predicate's.
            list_column: A list column whose lengths are read too.
            quotas: Each of those blocks' part of the subset, or None for all matching rows.
        """
        results: dict[int, T] = {}

        def scan_groups(groups: list[Indices]) -> None:
            for group in groups:
                batches = self.source.scan_blocks(group, schema, list_column, context)
                for block_index, batch in zip(group.tolist(), batches, strict=True):
                    quota = None if quotas is None else int(quotas[block_indices.searchsorted(block_index)])
                    slices = iter_conformed_slices(batch, schema)
                    rows = self.selection.select_rows(block_index, slices, quota)
                    results[block_index] = function(batch, rows)
                del batches  # Free this group's buffers before the next group is read.
                if context.cancelled.is_set():
                    return

        groups, thread_count = self.source.group_blocks(block_indices), self._max_concurrent_scans
        groups_by_thread = [groups[index::thread_count] for index in range(min(thread_count, len(groups)))]
        with self.open_context() as context:
            list(context.read_pool.map(scan_groups, groups_by_thread))
        return [results[block_index] for block_index in block_indices.tolist()]
