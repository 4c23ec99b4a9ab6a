"""One dataset as a loader reads it: a version, a set of columns, a selection and a batching policy."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from shardmill.discover.formats import FormatName
from shardmill.errors import DatasetError, UsageError
from shardmill.loaders.batching.policy import BatchingPolicy, ElementBlock
from shardmill.loaders.plan.arrays import Indices
from shardmill.loaders.plan.lane_assignment import ShuffleOrder
from shardmill.loaders.plan.selection import Selection
from shardmill.loaders.sources.block_source import Block, BlockSource
from shardmill.loaders.sources.count_options import CountOptions
from shardmill.loaders.sources.factory import open_source
from shardmill.loaders.sources.fields import expose_fields
from shardmill.loaders.sources.read_context import CacheOptions, ReadContext
from shardmill.loaders.sources.selection_reader import SelectionCounts, SelectionReader
from shardmill.offsets import compute_prefix_sums
from shardmill.storage.file import StorageOptions


@dataclass(frozen=True)
class ScanOptions:
    """What the user requested to read."""

    paths: Sequence[str]
    file_format: FormatName | None
    version: int | str | None
    storage_options: StorageOptions | None
    columns: Sequence[str] | None
    selection: Selection
    policy: BatchingPolicy
    referenced_columns: Sequence[str] = ()
    """Names from later stages. A dotted one is loaded as a column if its top-level column is."""
    count_options: CountOptions = field(default_factory=CountOptions)

    def open_source(self, version: int | str | None) -> BlockSource:
        """Return the source at `paths`.

        Args:
            version: A number, a tag or `"latest"`, in place of the `version` field. None is the newest.
        """
        return open_source(self.paths, version, self.storage_options, self.file_format)

    def __repr__(self) -> str:
        return f"ScanOptions({self.selection})"  # The paths and storage options may contain credentials.


class DatasetScan:
    """`ScanOptions` resolved against one version of a dataset.

    Counts are computed on first use. A pickled scan includes those that have been computed.

    Args:
        options: What to read.
        cache_options: The cache that stores the counts.
        shuffle: Whether epochs are shuffled. It determines which blocks form a pool.
        source: An open version. By default, `options.version` is opened.

    Raises:
        UsageError: If the columns, the selection or the policy are invalid for the dataset's schema.
    """

    def __init__(
        self,
        options: ScanOptions,
        cache_options: CacheOptions,
        shuffle: bool,
        source: BlockSource | None = None,
    ) -> None:
        self.options = options
        self.cache_options = cache_options
        self.shuffle = shuffle
        self.source = expose_fields(
            source or options.open_source(options.version), self._iter_named_columns()
        )
        self._derived_scans: dict[object, DatasetScan] = {}
        self._validate_options()
        policy = options.policy
        self.column_names = self._resolve_columns()
        self.selection_reader = SelectionReader(
            self.source, options.selection, policy.token_column, cache_options, options.count_options
        )
        self.index = policy.build_index(self.selection_reader, shuffle)
        required_names = [*self.selection_reader.predicate_schema.names, *policy.required_columns]
        self._required_schema = self._select_schema(required_names)
        self._read_schema = self._select_schema([*self.column_names, *required_names])
        self.columns = self.source.select_columns(self.column_names)

    @property
    def policy(self) -> BatchingPolicy:
        return self.options.policy

    @property
    def read_column_names(self) -> list[str]:
        """The columns that `read_blocks` reads: those that are loaded, and those that select or bin rows."""
        return list(self._read_schema.names)

    @property
    def element_count(self) -> int:
        """The number of elements in one source epoch."""
        return self.index.element_count

    @property
    def selection_counts(self) -> SelectionCounts:
        return self.selection_reader.counts

    @cached_property
    def selected_row_starts(self) -> Indices:
        """Prefix sums of the blocks' selected row counts."""
        return compute_prefix_sums(self.selection_counts.row_counts)

    def with_version(self, version: int | str) -> DatasetScan:
        """Return a scan of another version, with the same options.

        Args:
            version: The `version` of a source: a number, or the digest of a listing of Parquet files.

        Raises:
            DatasetError: If the source is Parquet files, and `version` identifies different files.
        """
        if version == self.source.version:
            return self
        if isinstance(version, str) or isinstance(self.source.version, str):
            raise DatasetError(
                f"The Parquet files in {self.source.url} are not those that the saved state or another rank "
                f"read: expected version {version}, got {self.source.version}."
            )
        if version not in self._derived_scans:
            source = self.options.open_source(version)
            self._derived_scans[version] = DatasetScan(self.options, self.cache_options, self.shuffle, source)
        return self._derived_scans[version]

    def with_budget(self, budget: BatchingPolicy) -> DatasetScan:
        """Return a scan of the same rows, in which each element is a batch within `budget`.

        Args:
            budget: The loader's `budget` option.

        Raises:
            UsageError: If this scan packs sequences.
        """
        if not self.policy.elements_are_rows:
            raise UsageError("Packed sequences have a fixed length, so set batch_size in place of budget.")
        if budget not in self._derived_scans:
            options = replace(self.options, policy=budget)
            self._derived_scans[budget] = DatasetScan(options, self.cache_options, self.shuffle, self.source)
        return self._derived_scans[budget]

    def with_tracing(self) -> DatasetScan:
        """Return a scan of the same elements that reads only the columns needed to identify their rows."""
        scan = copy.copy(self)
        scan._read_schema = self._required_schema
        scan._derived_scans = {}
        tracing_policy = self.policy.get_tracing_policy()
        if tracing_policy != self.policy:
            scan.options = replace(self.options, policy=tracing_policy)
            scan.index = tracing_policy.build_index(self.selection_reader, self.shuffle)
        return scan

    def read_blocks(
        self, context: ReadContext, block_indices: Sequence[int], order: ShuffleOrder | None = None
    ) -> list[ElementBlock]:
        """Read blocks, and order each one's selected rows by `order`, or else as stored.

        Args:
            context: Provides the thread pools, the cache and the counters.
            block_indices: The blocks' indices in the dataset.
            order: The shuffle parameters of the source epoch, if any.

        Returns:
            One block for each of `block_indices`, in that order.
        """
        blocks = self.source.read_blocks(block_indices, self._read_schema, context)
        return self.select_rows(block_indices, blocks, order)

    def select_rows(
        self, block_indices: Sequence[int], blocks: Sequence[Block], order: ShuffleOrder | None
    ) -> list[ElementBlock]:
        """Return the result of `read_blocks` for blocks that have been read.

        Args:
            block_indices: The blocks' indices in the dataset.
            blocks: Each of them, with at least the columns of `read_column_names`.
            order: The shuffle parameters of the source epoch, if any.
        """
        element_blocks = []
        for block_index, (batch, mapped_buffers) in zip(block_indices, blocks, strict=True):
            row_count = int(self.selection_counts.row_counts[block_index])
            row_order = order.permute(row_count, "rows", block_index) if order else np.arange(row_count)
            if row_count != batch.num_rows:
                row_order = self.selection_reader.select_rows(block_index, batch)[row_order]
            first_row = self.source.get_first_row(block_index)
            element_blocks.append(ElementBlock(batch, row_order, first_row, mapped_buffers))
        return element_blocks

    def describe_element(self, tracked_index: int) -> str:
        """Identify an element and its source, for an error message.

        Args:
            tracked_index: The element's value in `TRACKED_INDEX_COLUMN`.

        Returns:
            The text of `BatchingPolicy.describe_element`.
        """
        return self.policy.describe_element(self.source, tracked_index)

    def _iter_named_columns(self) -> Iterator[str]:
        options = self.options
        yield from (*(options.columns or ()), *options.referenced_columns, *options.policy.named_columns)
        if options.selection.split:
            yield options.selection.split.column

    def _resolve_columns(self) -> list[str]:
        """Return the columns to load. A field is among them only if an option asks for its values."""
        options, source = self.options, self.source
        names = options.policy.resolve_columns(options.columns, source.columns, source.url)
        if not options.policy.outputs_rows:
            return names
        if options.columns is None:
            names = [name for name in names if source.get_stored_name(name) == name]
        fields = [name for name in options.referenced_columns if source.get_stored_name(name) in names]
        return list(dict.fromkeys([*names, *fields]))

    def _validate_options(self) -> None:
        requested, stored = self.options.columns, self.source.columns
        if isinstance(requested, str) or (requested is not None and not requested):
            raise UsageError(f"columns is {requested!r}. Give a list of names.")
        stored.validate_names(requested or [], self.source.url)
        split = self.options.selection.split
        if split:
            stored.validate_names([split.column], self.source.url)
            split.validate_key_type(stored.schema.field(split.column).type)

    def _select_schema(self, names: Iterable[str]) -> pa.Schema:
        return self.source.columns.select(list(dict.fromkeys(names))).schema
