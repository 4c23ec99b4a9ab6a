"""The interface of a batching policy.

A policy counts elements from stored lengths, so that an epoch is planned without reading its data, and builds
them when their blocks are loaded. Later stages see only elements, so equal steps, mixtures and resuming work
for every policy. There are three objects, with decreasing lifetimes:

- `BatchingPolicy` is a frozen value: the user's options, and the operations that need no dataset.
- `FragmentIndex` belongs to one scan, and has the element count and size of each fragment.
- `FragmentLoader` belongs to one source epoch, and loads fragments.

To add a policy, write one module. Subclass `BinningPolicy` if an element is a set of complete rows. Otherwise
subclass `BatchingPolicy`, and reuse `BlockIndex` and `BlockLoader` if a fragment is a block.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.format.columns import Columns
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.lane_assignment import LaneAssignment, ShuffleOrder
from shardmill.loaders.sources.block_source import BlockSource
from shardmill.loaders.sources.selection_reader import SelectionReader


class ElementBlock(NamedTuple):
    """A record batch in memory, and the order of the elements in it. A pool has one for each block."""

    batch: pa.RecordBatch
    row_order: Indices
    """The rows of `batch` that are selected, in iteration order."""
    first_row: int
    """The dataset index of the stored block's first row, for messages and seeds."""
    mapped_buffers: Sequence[pa.Buffer] = ()
    """The buffers that it depends on and that may be memory-mapped."""
    keepalive: object = None
    """Owns the memory that addresses in `batch` point into."""
    stored_rows: Indices | None = None
    """If `batch` is a result of `copy_rows`, the index of each of its rows in the stored block."""

    def get_stored_rows(self, rows: Indices) -> Indices:
        """Return the index in the stored block of each of `rows`.

        Args:
            rows: Indices into `batch`.
        """
        return rows if self.stored_rows is None else self.stored_rows[rows]

    def copy_rows(self, elements: slice = slice(None)) -> ElementBlock:
        """Return some rows in iteration order, as a block that does not refer to the buffers of `batch`.

        Args:
            elements: A slice of `row_order`. By default, all of it.
        """
        rows = self.row_order[elements]
        return self._replace(
            batch=self.batch.take(rows),
            row_order=np.arange(len(rows)),
            mapped_buffers=(),
            stored_rows=self.get_stored_rows(rows),
        )


class BinMembers(NamedTuple):
    """The rows of a pool's bins, concatenated in iteration order."""

    block_offsets: Indices
    """For each row, the index of its block within the pool."""
    row_indices: Indices
    """For each row, its index in that block's `row_order`."""
    bin_offsets: Indices
    """Prefix sums of the bins' row counts."""


class LoadedFragments(NamedTuple):
    """The result of one `LoadTask`."""

    blocks: Iterable[ElementBlock]
    """One for each fragment or, if `bin_members` is set, the blocks of a single fragment."""
    bin_members: BinMembers | None = None


class LoadTask(NamedTuple):
    """Fragments that are loaded together, and the blocking function that loads them."""

    fragments: list[int]
    load: Callable[[], LoadedFragments]


@dataclass(frozen=True)
class LoadContext:
    """The inputs of a `FragmentLoader`."""

    assignment: LaneAssignment
    source: BlockSource
    stored_columns: Columns
    read_blocks: Callable[[Sequence[int], ShuffleOrder | None], list[ElementBlock]]
    """Reads the selected rows of blocks: in the order of an epoch, or in stored order for None."""
    read_pool: Executor
    copy_pool: Executor
    """Copies slices from their blocks."""
    max_read_nbytes: int
    """The target size of one `read_blocks` call."""


class FragmentLoader(ABC):
    """Loads the fragments of one source epoch."""

    @abstractmethod
    def create_tasks(self, fragments: list[int], can_reorder: bool) -> Iterator[LoadTask]:
        """Partition `fragments` into tasks. The caller submits each to `read_pool` as it is yielded.

        Args:
            fragments: Ascending indices into the lane assignment.
            can_reorder: Whether all fragments stay buffered together, so that a task may combine any of them.

        Yields:
            Tasks that together load each fragment once.
        """


class FragmentIndex(ABC):
    """The fragments of one scan, by id. Counts are computed on first use, and are then pickled with it."""

    items_per_element: int = 1
    """The number of items, as counted by `item_counts`, that form one element."""

    @property
    @abstractmethod
    def item_counts(self) -> Counts:
        """The number of rows, tokens or bins in each fragment."""

    @property
    @abstractmethod
    def fragment_nbytes(self) -> Counts:
        """The size of each fragment in memory."""

    @cached_property
    def element_count(self) -> int:
        """The number of elements in one source epoch."""
        return int(self.item_counts.sum()) // self.items_per_element

    @property
    def remainder(self) -> int:
        """The number of items that a source epoch drops, because they form no complete element."""
        if self.items_per_element == 1:
            return 0
        return int(self.item_counts.sum()) % self.items_per_element

    def assign_lanes(self, order: ShuffleOrder) -> LaneAssignment:
        """Return the fragments of one source epoch, permuted and partitioned into lanes.

        Args:
            order: The shuffle parameters of the source epoch.
        """
        return LaneAssignment(self.item_counts, self.fragment_nbytes, order, self.items_per_element)

    @abstractmethod
    def create_loader(self, context: LoadContext) -> FragmentLoader:
        """Return the loader for one source epoch.

        Args:
            context: The source epoch's lane assignment, and the means to read blocks.
        """


class BatchingPolicy(ABC):
    """Defines what an element is. Subclasses are frozen dataclasses, so they are hashable and picklable.

    An element has three schemas: the *stored* columns of the dataset, the *buffered* columns in the shuffle
    buffer, and the *output* columns that the user receives.
    """

    elements_are_rows: ClassVar[bool] = False
    """Whether each element is one stored row. Random access and `Budget` require that."""
    outputs_rows: ClassVar[bool] = True
    """Whether the output consists of stored rows, as opposed to sequences that are packed from them."""
    has_bins: ClassVar[bool] = False
    """Whether each element is a bin: a set of complete rows, which consumers can split between them."""

    @property
    def user_option(self) -> object:
        """The value of `pack=` or `budget=` that selects this policy, for messages."""
        return None

    @property
    def summary(self) -> str | None:
        """All parameters that bins depend on. Saved states store this text, so it must not change."""
        return None

    @property
    def tokens_per_element(self) -> int | None:
        """The element length, if elements are cut from a stream of tokens. Saved as a state's `seq_len`."""
        return None

    @property
    def token_column(self) -> str | None:
        """The list column whose items `SelectionCounts.token_counts` must count."""
        return None

    @property
    def required_columns(self) -> Sequence[str]:
        """The columns that are needed to build elements, even if the user did not request them."""
        return ()

    @property
    def named_columns(self) -> Sequence[str]:
        """All columns that the policy's options name."""
        return self.required_columns

    def resolve_columns(self, requested: Sequence[str] | None, stored: Columns, url: str) -> list[str]:
        """Return the stored columns to load, for the user's `columns` option.

        Args:
            requested: The `columns` option. None selects all.
            stored: All columns of the dataset.
            url: The dataset, for messages.

        Raises:
            UsageError: If the policy cannot be applied to the dataset at `url`.
        """
        return list(dict.fromkeys(requested or stored.schema.names))

    def validate_padding(self, column: str, length: int | None) -> None:
        """Check that a `Pad` option is compatible with the policy.

        Args:
            column: The padded column.
            length: The padded length, or None for that of each batch's longest row.

        Raises:
            UsageError: If the two conflict.
        """
        return

    @abstractmethod
    def build_index(self, reader: SelectionReader, shuffle: bool) -> FragmentIndex:
        """Return the index of a scan. It must perform no I/O until a count is requested.

        Args:
            reader: Provides the source, and the counts of its selected rows.
            shuffle: Whether epochs are shuffled, which may determine the blocks of a fragment.
        """

    def get_buffered_columns(self, stored: Columns) -> Columns:
        """Return the columns of the blocks that the policy's loader produces.

        Args:
            stored: The stored columns that are loaded.
        """
        return stored

    def get_output_columns(self, stored: Columns) -> Columns:
        """Return the columns that `build_output` produces.

        Args:
            stored: The stored columns that are loaded.
        """
        return stored

    def get_narrow_types(self, stored: Columns) -> dict[str, pa.DataType]:
        """Return the item type of each int64 output column that `build_output` leaves to be widened.

        Args:
            stored: The stored columns that are loaded.
        """
        return {}

    def build_output(
        self, arrays: dict[str, pa.Array], stored: Columns, bin_offsets: Indices
    ) -> dict[str, pa.Array]:
        """Convert gathered buffered columns to output columns.

        Args:
            arrays: One value for each element or, if the policy has bins, for each of their rows.
            stored: The stored columns.
            bin_offsets: Prefix sums of the bins' row counts. Empty if the policy has no bins.

        Returns:
            The arrays of `get_output_columns`, by name.
        """
        return arrays

    def describe_element(self, source: BlockSource, tracked_index: int) -> str:
        """Identify an element for an error message. A bin is identified by its first row.

        Args:
            source: The dataset version that holds the element.
            tracked_index: The element's value in `TRACKED_INDEX_COLUMN`.

        Returns:
            The dataset's URL and the element's index, with its source row if it has one.
        """
        source_url, source_index = source.get_row_origin(tracked_index)
        return f"{source.url}, index {tracked_index:,} (row {source_index + 1:,} from {source_url})"

    def get_tracing_policy(self) -> BatchingPolicy:
        """Return the policy to trace with. It has the same elements, in the same order."""
        return self

    def get_tracing_columns(self) -> Columns:
        """Return the columns that `trace_rows` gathers."""
        return Columns(pa.schema([]), {})

    def trace_rows(
        self, tracked_indices: Counts, gather: Callable[[], pa.RecordBatch]
    ) -> tuple[Indices, Counts]:
        """Find the stored rows of some elements that were loaded with the tracing policy.

        Args:
            tracked_indices: The tracked index of each element or, if the policy has bins, of each row.
            gather: Returns the output of those elements.

        Returns:
            For each stored row, its offset in `tracked_indices` and its index in the dataset.
        """
        return np.arange(len(tracked_indices)), tracked_indices
