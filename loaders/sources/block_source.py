"""The interface between the loader and a dataset version: an indexed sequence of blocks of rows."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.format.columns import Columns
from shardmill.format.version import Version
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.pruning import ColumnBounds
from shardmill.loaders.sources.read_context import ReadContext
from shardmill.offsets import compute_prefix_sums
from shardmill.storage.backends.base import MAX_CONNECTIONS

_ROW_START_STRIDE = 256


class Block(NamedTuple):
    """One block, as `BlockSource.read_blocks` returns it."""

    batch: pa.RecordBatch
    """The requested columns that the block has, in its stored types. Strings may be dictionary-encoded."""
    mapped_buffers: Sequence[pa.Buffer] = ()
    """The buffers that back `batch`, if they may be memory-mapped."""


class BlockSource(ABC):
    """One version of a dataset. Implementations must be picklable."""

    url: str
    is_remote: bool
    identity: str
    """32 hex digits, equal for all versions of the dataset."""
    version: int | str
    commit: str
    """32 hex digits, unique to this version of this dataset."""
    last_deletion: int = 0
    """Earlier versions may hold rows that were deleted."""
    columns: Columns
    row_count: int
    settings: Mapping[str, Any] = {}
    """The settings of the ingestion that created the dataset."""
    classes: Sequence[str] = ()
    dataset_version: Version | None = None
    """The version of an ingested dataset. None for Parquet files."""

    @property
    @abstractmethod
    def block_row_counts(self) -> Counts:
        """The number of rows in each block."""

    @property
    @abstractmethod
    def block_nbytes(self) -> Counts:
        """The size of each block in memory."""

    @cached_property
    def nbytes(self) -> int:
        """The size of all blocks in memory."""
        return int(self.block_nbytes.sum())

    @cached_property
    def _sparse_row_starts(self) -> Indices:
        """The first row of every `_ROW_START_STRIDE`th block. All would take 8 bytes for each block."""
        row_counts = self.block_row_counts
        complete_length = len(row_counts) - len(row_counts) % _ROW_START_STRIDE
        groups = row_counts[:complete_length].reshape(-1, _ROW_START_STRIDE)
        return compute_prefix_sums(groups.sum(axis=1, dtype=np.int64))

    def get_first_row(self, block_index: int) -> int:
        """Return the index in the dataset of a block's first row.

        Args:
            block_index: The block's index in the dataset.
        """
        group_index = block_index // _ROW_START_STRIDE
        preceding_counts = self.block_row_counts[group_index * _ROW_START_STRIDE : block_index]
        return int(self._sparse_row_starts[group_index] + preceding_counts.sum())

    def get_read_thread_count(self, core_count: int) -> int:
        """Return the size of the read pool. Remote reads are I/O-bound, and local ones are CPU-bound.

        Args:
            core_count: The cores that this consumer may keep busy.
        """
        if self.is_remote:
            # At 30 ms for each block, 64 connections give 2 GB/s, which takes about eight cores.
            return MAX_CONNECTIONS if core_count <= 8 else 2 * MAX_CONNECTIONS
        return min(max(2, core_count), 16)

    def get_stored_name(self, name: str) -> str:
        """Return the stored column that holds column `name`.

        Args:
            name: A column, or the dotted name of a field.
        """
        return name

    def select_columns(self, names: Sequence[str]) -> Columns:
        """Return the types and element specs of these columns.

        Args:
            names: Columns of this source, in output order.
        """
        return self.columns.select(names)

    @abstractmethod
    def read_blocks(
        self, block_indices: Sequence[int], schema: pa.Schema, context: ReadContext
    ) -> list[Block]:
        """Read and verify the columns of `schema` in each block.

        Args:
            block_indices: The blocks' indices in the dataset.
            schema: The columns to read.
            context: Provides the thread pools, the cache and the counters.

        Returns:
            One block for each of `block_indices`, in that order.
        """

    @abstractmethod
    def group_blocks(self, block_indices: Indices) -> list[Indices]:
        """Split ascending `block_indices` into groups that `scan_blocks` can read in one call.

        Args:
            block_indices: The blocks' indices in the dataset.

        Returns:
            Groups whose concatenation is `block_indices`.
        """

    @abstractmethod
    def scan_blocks(
        self, block_indices: Indices, schema: pa.Schema, list_column: str | None, context: ReadContext
    ) -> list[pa.RecordBatch]:
        """Read the columns that counting needs from one group of blocks.

        Args:
            block_indices: One of the groups from `group_blocks`.
            schema: The columns to read.
            list_column: A list column whose lengths are needed too. Only those are read, if they are stored.
            context: Provides the thread pools, the cache and the counters.

        Returns:
            One batch for each block, from which `get_row_lengths` can take the lengths.
        """

    @abstractmethod
    def iter_column_bounds(self, names: Collection[str]) -> Iterator[list[ColumnBounds]]:
        """Yield the bounds that the stored statistics guarantee, for one range of blocks at a time.

        Args:
            names: Top-level columns. The bounds may be of their fields.
        """

    def get_item_counts(self, list_column: str) -> Counts | None:
        """Return the number of list items in each block, or None if that requires reading the blocks.

        Args:
            list_column: The name of a column of lists.
        """
        return None

    @abstractmethod
    def get_row_origin(self, row_index: int) -> tuple[str, int]:
        """Return the URL of a row's source, and the row's zero-based index in that source.

        Args:
            row_index: The row's index in the dataset, before any selection.
        """

    @abstractmethod
    def list_file_ids(self) -> Collection[str]:
        """Return the file ids under which this version is cached. Implements `CachedVersion`."""
