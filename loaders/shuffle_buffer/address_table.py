"""The address table: a row of entries for each buffered block, from which any elements can be gathered.

Registering a block copies no large value. It records the addresses of the block's buffers, and the order of
its elements. Each value is copied once, into its batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.errors import CorruptionError
from shardmill.format.columns import Columns
from shardmill.loaders.addressing.memory import (
    Keepalive,
    find_truncated_mapping,
    get_address,
    load_integers,
    remap_indices,
)
from shardmill.loaders.batching.policy import BatchingPolicy, BinMembers, ElementBlock, LoadedFragments
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.hashing import hash_integers
from shardmill.loaders.shuffle_buffer.columns import GatherIndices, StructAccessor
from shardmill.offsets import compute_prefix_sums

# The tracking columns identify an element in error messages, and seed its random transforms.
DATASET_INDEX_COLUMN = "__shardmill_part__"
TRACKED_INDEX_COLUMN = "__shardmill_number__"
"""A row's index in its dataset, or a split sequence's index in its source epoch."""
SEED_COLUMN = "__shardmill_seed__"

# The entries of a block. The row order is 0 if the block was copied into iteration order.
_ROW_ORDER, _ORIGINAL_ROWS, _FIRST_ROW, _DATASET_INDEX, _SEED, _FIRST_COLUMN_ENTRY = range(6)

_NO_BINS = np.empty(0, np.int64)
_REORDER_THRESHOLD = 1 << 14
"""A small block with more values is copied into iteration order, or each value would cost a cache miss."""


class RegisteredFragments(NamedTuple):
    """The rows of the address table for fragments that were loaded together."""

    entries: Indices
    """One row for each block."""
    mapped_end_addresses: Indices
    """The address of the last byte of each memory-mapped buffer."""
    keepalive: Keepalive
    bin_members: BinMembers | None


class TableLayout:
    """The columns of the address table.

    Args:
        policy: Defines the buffered columns, and converts them to the output.
        stored_columns: The stored columns, with the element specs in which to gather them.
        is_tracked: Whether gathered batches include the tracking columns.
    """

    def __init__(self, policy: BatchingPolicy, stored_columns: Columns, is_tracked: bool) -> None:
        self.policy = policy
        self.stored_columns = stored_columns
        self.is_tracked = is_tracked
        buffered_columns = policy.get_buffered_columns(stored_columns)
        self.accessor = StructAccessor(buffered_columns.schema, buffered_columns.element_specs)

    def register_buffers(self, loaded: LoadedFragments, dataset_index: int, seed: int) -> RegisteredFragments:
        """Return the table rows for `loaded`.

        Args:
            loaded: The result of one load task.
            dataset_index: The dataset's index in its mixture.
            seed: The seed of its source epoch.
        """
        entries: list[int] = []
        column_entries: list[int] = []
        end_addresses: list[int] = []
        keepalive = Keepalive()
        previous_batch = None
        signed_seed = int(np.uint64(seed).view(np.int64))
        for block in loaded.blocks:
            if _should_reorder(block):
                block = block.copy_rows()
            batch, mapped_buffers = block.batch, block.mapped_buffers
            original_rows = row_order = block.get_stored_rows(block.row_order).astype(np.int32)
            if block.stored_rows is not None:
                row_order = row_order[:0]
                if not self.is_tracked:
                    original_rows = row_order
            if batch is not previous_batch:
                column_entries = self.accessor.register_fields(batch.schema.names, batch.columns, keepalive)
                previous_batch = batch
            keepalive += (batch, original_rows, mapped_buffers, block.keepalive)
            end_addresses += map(get_end_address, mapped_buffers)
            rows_address = get_address(original_rows)
            order_address = rows_address if len(row_order) else 0
            entries += (order_address, rows_address, block.first_row, dataset_index, signed_seed)
            entries += column_entries
        return RegisteredFragments(
            np.array(entries).reshape(-1, _FIRST_COLUMN_ENTRY + len(column_entries)),
            np.array(end_addresses, np.int64),
            keepalive,
            loaded.bin_members,
        )


def _should_reorder(block: ElementBlock) -> bool:
    value_count = len(block.row_order) * block.batch.num_columns
    if block.keepalive is not None or block.stored_rows is not None or value_count <= _REORDER_THRESHOLD:
        return False
    return bool(block.batch.get_total_buffer_size() >> 7 < _REORDER_THRESHOLD)


@dataclass(frozen=True)
class GatherPlan:
    """Elements in output order, not yet gathered. Element `i` is `element_indices[i]` of slot `slots[i]`."""

    layout: TableLayout
    entries: Indices
    """The address table, with a row for each entry and a column for each slot."""
    mapped_end_addresses: Indices
    fragments: Sequence[RegisteredFragments]
    """Keeps alive the memory that `entries` points into."""
    slots: Indices
    element_indices: Indices
    bin_offsets: Indices = field(default_factory=lambda: _NO_BINS)
    """After `expand_bins`, `slots` and `element_indices` refer to rows, and these delimit the bins."""

    @classmethod
    def from_fragments(
        cls,
        layout: TableLayout,
        fragments: Sequence[RegisteredFragments],
        slots: Indices,
        element_indices: Indices,
    ) -> GatherPlan:
        """Return a plan whose address table is the concatenation of those of `fragments`.

        Args:
            layout: The one that registered the fragments.
            fragments: In slot order.
            slots: For each element, the index of its block or, if it is a bin, of its pool.
            element_indices: For each element, its index in that block or pool.
        """
        entries = np.concatenate([group.entries for group in fragments]).T
        end_addresses = np.concatenate([group.mapped_end_addresses for group in fragments])
        return cls(layout, entries, end_addresses, fragments, slots, element_indices)

    @property
    def has_bins(self) -> bool:
        """Whether `expand_bins` must be applied before gathering."""
        return self.layout.policy.has_bins

    def expand_bins(self, row_slices: Sequence[slice]) -> GatherPlan:
        """Return a plan in which bin `i` is replaced with `row_slices[i]` of its rows.

        Args:
            row_slices: One for each bin.
        """
        first_slots = compute_prefix_sums([len(pool.entries) for pool in self.fragments])
        slots, row_indices = [], []
        bins = zip(self.slots.tolist(), self.element_indices.tolist(), row_slices, strict=True)
        for pool_slot, bin_index, row_slice in bins:
            members = self.fragments[pool_slot].bin_members
            assert members is not None
            bin_rows = slice(members.bin_offsets[bin_index], members.bin_offsets[bin_index + 1])
            slots.append(first_slots[pool_slot] + members.block_offsets[bin_rows][row_slice])
            row_indices.append(members.row_indices[bin_rows][row_slice])
        return replace(
            self,
            slots=np.concatenate(slots),
            element_indices=np.concatenate(row_indices),
            bin_offsets=compute_prefix_sums(list(map(len, slots))),
        )

    def get_output_offsets(self, element_offsets: list[int]) -> list[int]:
        """Convert element offsets to row offsets in `gather(element_offsets[0], element_offsets[-1])`.

        Args:
            element_offsets: Ascending indices of this plan's elements.

        Returns:
            One offset for each, of which the first is 0.
        """
        offsets = element_offsets
        if len(self.bin_offsets) and self.layout.policy.outputs_rows:
            offsets = self.bin_offsets[element_offsets].tolist()
        return [offset - offsets[0] for offset in offsets]

    def set_seed(self, seed: int) -> None:
        """Replace the source epoch's seed, from which the elements' seeds are derived.

        Args:
            seed: An unsigned 64-bit integer, for all slots.
        """
        self.entries[_SEED].view(np.uint64)[:] = seed

    def gather(self, start: int, stop: int, allow_views: bool = True) -> pa.RecordBatch:
        """Return the output of the elements from `start` to `stop`.

        With `allow_views`, long strings and bytes are zero-copy views into their blocks.

        Args:
            start: The first element.
            stop: One past the last element.
            allow_views: False copies every value, so that the result does not depend on the blocks.

        Raises:
            CorruptionError: If a memory-mapped file was truncated.
        """
        try:
            return self._gather(start, stop, allow_views)
        finally:
            self.validate_mappings()

    def _gather(self, start: int, stop: int, allow_views: bool) -> pa.RecordBatch:
        layout, entries = self.layout, self.entries
        bin_offsets = self.bin_offsets[start : stop + 1]
        if len(bin_offsets):
            start, stop = bin_offsets[0], bin_offsets[-1]
            bin_offsets = bin_offsets - start
        slots, element_indices = self.slots[start:stop], self.element_indices[start:stop]
        rows = remap_indices(entries[_ROW_ORDER], slots, element_indices)
        indices = GatherIndices(slots, rows, owner=self.fragments if allow_views else None)
        arrays = layout.accessor.gather_fields(entries[_FIRST_COLUMN_ENTRY:], indices)
        arrays = layout.policy.build_output(arrays, layout.stored_columns, bin_offsets)
        if layout.is_tracked:
            if len(bin_offsets) and not layout.policy.outputs_rows:  # A bin is tracked by its first row.
                slots, element_indices = slots[bin_offsets[:-1]], element_indices[bin_offsets[:-1]]
            arrays |= self.gather_tracking_columns(slots, element_indices)
        return pa.record_batch(arrays)

    def gather_tracking_columns(self, slots: Indices, element_indices: Indices) -> dict[str, Counts]:
        """Return the dataset index, tracked index and seed of some elements, by column name.

        Args:
            slots: For each element, the index of its block in the address table.
            element_indices: For each element, its index in that block's iteration order.
        """
        entries = self.entries
        block_rows = load_integers(entries[_ORIGINAL_ROWS], slots, element_indices, 4)
        tracked_indices = entries[_FIRST_ROW].take(slots) + block_rows
        return {
            DATASET_INDEX_COLUMN: entries[_DATASET_INDEX].take(slots),
            TRACKED_INDEX_COLUMN: tracked_indices,
            SEED_COLUMN: hash_integers(tracked_indices, entries[_SEED].take(slots).view(np.uint64)),
        }

    def validate_mappings(self) -> None:
        """Check the memory-mapped files, after reading from them.

        Raises:
            CorruptionError: If one was truncated, so that reads may have returned zeros.
        """
        validate_not_truncated(self.mapped_end_addresses)


def get_end_address(buffer: pa.Buffer) -> int:
    """Return the address of a buffer's last byte.

    Args:
        buffer: A buffer that is not empty.
    """
    return get_address(buffer) + len(buffer) - 1


def validate_not_truncated(end_addresses: Indices) -> None:
    """Check the files behind buffers that may be memory-mapped.

    Args:
        end_addresses: The result of `get_end_address` for each buffer.

    Raises:
        CorruptionError: If a file was truncated, so that reading its buffer returns zeros.
    """
    path = find_truncated_mapping(end_addresses)
    if path:
        raise CorruptionError(
            f"{path} was cut short while it was being read. Never overwrite a dataset's files in place. "
            "Check the dataset with `shardmill verify`."
        )
