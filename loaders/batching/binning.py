"""The base of policies whose elements are *bins* of complete rows, and whose fragments are *pools* of blocks.

One block has too few rows to fill sequences well, or to form a batch of similar lengths. A pool has enough
for many bins. When shuffling, a pool's blocks are strided across the dataset, so a bin mixes sorted data.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, override

import numpy as np

from shardmill.loaders.batching.policy import (
    BatchingPolicy,
    BinMembers,
    ElementBlock,
    FragmentIndex,
    FragmentLoader,
    LoadContext,
    LoadedFragments,
    LoadTask,
)
from shardmill.loaders.batching.pool_table import PoolTable
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.lane_assignment import ShuffleOrder
from shardmill.loaders.sources.count_store import create_count_error
from shardmill.loaders.sources.row_lengths import Lengths, get_row_lengths
from shardmill.loaders.sources.selection_reader import SelectionReader
from shardmill.offsets import compute_prefix_sums, group_by_size


class Bins(NamedTuple):
    """A grouping of rows into bins."""

    rows: Indices
    """The row indices of all bins, concatenated."""
    offsets: Indices
    """Prefix sums of the bins' row counts."""


class BinningPolicy(BatchingPolicy):
    """Each element is a bin of complete rows from one pool, which are grouped by their lengths."""

    has_bins = True

    @property
    @abstractmethod
    def length_column(self) -> str:
        """The list or numeric column that provides each row's length."""

    @property
    @abstractmethod
    def capacity(self) -> float:
        """The maximum size of a bin, in the unit of the lengths."""

    @property
    @abstractmethod
    @override
    def summary(self) -> str: ...

    @property
    def cache_key(self) -> str:
        """Identifies the policy and its parameters in the key of the pool table."""
        return repr(self)

    @property
    @override
    def required_columns(self) -> Sequence[str]:
        return [self.length_column]

    @abstractmethod
    def assign_bins(self, lengths: Lengths) -> Bins:
        """Group rows into bins. The bins' count and sizes must not depend on the order of `lengths`.

        Args:
            lengths: One for each row of a pool.

        Returns:
            The bins, whose rows are indices into `lengths`.
        """

    @abstractmethod
    def validate_oversized_rows(self, row_count: int, max_length: float, url: str) -> None:
        """Handle rows that exceed `capacity`. It is called only if there are any.

        Args:
            row_count: The number of such rows.
            max_length: The greatest of their lengths.
            url: The dataset, for the message.

        Raises:
            UsageError: Unless the policy allows such rows.
        """

    def validate_block(self, block: ElementBlock) -> None:
        """Check each block that is read.

        Args:
            block: A block, with the order of its selected rows.

        Raises:
            UsageError: If its rows cannot be binned.
        """
        return

    @override
    def build_index(self, reader: SelectionReader, shuffle: bool) -> FragmentIndex:
        return PoolIndex(self, PoolTable(self, reader, shuffle))


class PoolIndex(FragmentIndex):
    """The index of a `BinningPolicy`.

    Args:
        policy: Forms the bins.
        table: The scan's pools.
    """

    def __init__(self, policy: BinningPolicy, table: PoolTable) -> None:
        self._policy = policy
        self.table = table

    @property
    @override
    def item_counts(self) -> Counts:
        return self.table.bin_counts

    @property
    @override
    def fragment_nbytes(self) -> Counts:
        return self.table.pool_nbytes

    @override
    def create_loader(self, context: LoadContext) -> FragmentLoader:
        return _PoolLoader(self._policy, self.table, context)

    def read_bin_sizes(self, pool_id: int, order: ShuffleOrder) -> Indices:
        """Return the row count of each of a pool's bins, in iteration order.

        Args:
            pool_id: The pool's index in the dataset.
            order: The shuffle parameters of the source epoch.
        """
        sizes = self.table.read_bin_sizes(pool_id)
        return sizes[order.permute(len(sizes), "bundles", pool_id)]


class _PoolLoader(FragmentLoader):
    """Loads one pool in each task, and reads the pool's blocks concurrently."""

    def __init__(self, policy: BinningPolicy, table: PoolTable, context: LoadContext) -> None:
        self._policy = policy
        self._table = table
        self._context = context

    @override
    def create_tasks(self, fragments: list[int], can_reorder: bool) -> Iterator[LoadTask]:
        for fragment in fragments:
            pool_id = int(self._context.assignment.fragment_ids[fragment])
            # The task is queued after the reads that it waits for, so it cannot starve them of threads.
            reads = self._submit_reads(self._table.get_block_indices(pool_id).tolist())
            yield LoadTask([fragment], partial(self._load_pool, pool_id, reads))

    def _submit_reads(self, block_indices: list[int]) -> list[Future[list[ElementBlock]]]:
        context = self._context
        max_block_count = 1 if context.source.is_remote else None
        block_nbytes = context.source.block_nbytes[block_indices].tolist()
        return [
            context.read_pool.submit(context.read_blocks, block_indices[group.start : group.stop], None)
            for group in group_by_size(block_nbytes, context.max_read_nbytes, max_block_count)
        ]

    def _load_pool(self, pool_id: int, reads: list[Future[list[ElementBlock]]]) -> LoadedFragments:
        blocks = [block for future in reads for block in future.result()]
        for block in blocks:
            self._policy.validate_block(block)
        bins = self._shuffle_bins(pool_id, blocks)
        block_starts = compute_prefix_sums([len(block.row_order) for block in blocks])
        block_offsets = block_starts.searchsorted(bins.rows, side="right") - 1
        members = BinMembers(block_offsets, bins.rows - block_starts[block_offsets], bins.offsets)
        return LoadedFragments(blocks, members)

    def _shuffle_bins(self, pool_id: int, blocks: list[ElementBlock]) -> Bins:
        """Return the bins in iteration order. Row indices count the selected rows of all `blocks`."""
        order, column = self._context.assignment.order, self._policy.length_column
        lengths = np.concatenate([get_row_lengths(block.batch, column)[block.row_order] for block in blocks])
        row_permutation = order.permute(len(lengths), "pool", pool_id)
        bins = self._policy.assign_bins(lengths[row_permutation])
        bin_count, expected_count = len(bins.offsets) - 1, int(self._table.bin_counts[pool_id])
        if bin_count != expected_count:
            raise create_count_error(
                self._context.source, f"bins in pool {pool_id:,}", expected_count, bin_count
            )
        bin_permutation = order.permute(bin_count, "bundles", pool_id)
        sizes = np.diff(bins.offsets)[bin_permutation]
        offsets = compute_prefix_sums(sizes)
        shifts = (bins.offsets[bin_permutation] - offsets[:-1]).repeat(sizes)
        return Bins(row_permutation[bins.rows[shifts + np.arange(offsets[-1])]], offsets)
