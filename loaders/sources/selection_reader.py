"""Apply a selection to a source: provide the count of each block's selected rows, and their indices.

An epoch's order depends only on each block's count. The counts are prepared, or else come from one scan of
the predicate's columns. The selected row indices are recomputed whenever a block is read.
"""

from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.format.values import iter_conformed_slices
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.selection import Selection
from shardmill.loaders.sources.block_counts import BlockCounter, compute_selection_digest
from shardmill.loaders.sources.block_scanner import BlockScanner
from shardmill.loaders.sources.block_source import BlockSource
from shardmill.loaders.sources.count_options import CountOptions
from shardmill.loaders.sources.count_runner import CountRunner
from shardmill.loaders.sources.count_store import CountStore
from shardmill.loaders.sources.read_context import CacheOptions
from shardmill.table.count_files import decode_ids


@dataclass(frozen=True)
class SelectionCounts:
    """What a selection leaves of each block, from which an epoch's order is planned."""

    row_counts: Counts
    """The number of selected rows in each block."""
    token_counts: Counts
    """The number of tokens in each block's selected rows, if a token column was requested."""
    digest: str
    """Equal for two selections of the same rows, even if their expressions differ."""


class SelectionReader:
    """Evaluates a selection on a source. Once `counts` is computed, a pickled copy includes it.

    Args:
        source: The dataset version.
        selection: The filter, split and subset.
        token_column: A list column whose items are also counted.
        cache_options: The cache that stores the counts.
        count_options: The location of prepared counts, and the runner of scans.

    Raises:
        UsageError: If the filter is invalid for the source's schema.
    """

    def __init__(
        self,
        source: BlockSource,
        selection: Selection,
        token_column: str | None,
        cache_options: CacheOptions,
        count_options: CountOptions,
    ) -> None:
        self.source = source
        self.selection = selection
        self.count_options = count_options
        self.scanner = BlockScanner(source, selection, cache_options)
        self.predicate_schema = self.scanner.predicate_schema
        self._token_column = token_column

    @cached_property
    def counts(self) -> SelectionCounts:
        """The counts of each block: from metadata if possible, or else cached, prepared or scanned."""
        if self._metadata_counts is not None:
            return self._metadata_counts
        result = self._open_store().load_result(
            self.scanner, lambda: self._create_counter(self.count_options.runner).compute_result()
        )
        [digest] = decode_ids(result["digest"])
        return SelectionCounts(result["rows"], result["tokens"], digest)

    def prepare(self, runner: CountRunner) -> None:
        """Store the counts, unless they are stored already or need no scan.

        Args:
            runner: Runs the scan.

        Raises:
            UsageError: If the counts have no writable location.
        """
        if self._metadata_counts is None:
            self._create_counter(runner).prepare()

    def select_rows(self, block_index: int, batch: pa.RecordBatch) -> Indices:
        """Return the ascending indices of the selected rows in a block that has been read.

        Args:
            block_index: The block's index in the dataset.
            batch: All rows of the block, with the predicate's columns.

        Raises:
            UsageError: If their number differs from `counts`.
        """
        expected_count = int(self.counts.row_counts[block_index])
        slices = iter_conformed_slices(batch, self.predicate_schema)
        rows = self.selection.select_rows(block_index, slices, expected_count)
        if len(rows) != expected_count:
            raise UsageError(
                f"{self.selection} is not deterministic: it selected {expected_count:,} rows of block "
                f"{block_index:,} when they were counted, and {len(rows):,} when they were read."
            )
        return rows

    @cached_property
    def _metadata_counts(self) -> SelectionCounts | None:
        """The counts, if they need no scan."""
        source, selection = self.source, self.selection
        if selection.has_predicate:
            return None
        digest = compute_selection_digest(selection)
        if not self._token_column:
            row_counts = selection.allocate_quotas(source.block_row_counts)
            return SelectionCounts(row_counts, source.block_row_counts[:0], digest)
        token_counts = source.get_item_counts(self._token_column) if selection.selects_all_rows else None
        if token_counts is None:
            return None
        return SelectionCounts(source.block_row_counts, token_counts, digest)

    def _open_store(self) -> CountStore:
        return CountStore(self.source, self.count_options.store, self.scanner.compute_key(self._token_column))

    def _create_counter(self, runner: CountRunner) -> BlockCounter:
        return BlockCounter(self.scanner, self._token_column, self._open_store(), runner)
