"""The result of each stage of `Pipeline`, which is the input of the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from shardmill.discover.discovery import Discovery
from shardmill.format.columns import Columns
from shardmill.format.fetch import read_chunk
from shardmill.format.values import conform_batch
from shardmill.storage.store import Store
from shardmill.table.chunk_entries import ChunkEntry
from shardmill.table.segments import list_chunks
from shardmill.tasks.commit.metadata import VersionMetadata
from shardmill.tasks.commit.outcome import ConversionOutcome
from shardmill.tasks.conversion.base_version import BaseVersion
from shardmill.tasks.conversion.checkpoints import ConversionResult
from shardmill.tasks.dedup.deduplicator import DeduplicationResult
from shardmill.tasks.planning.compare import Plan
from shardmill.tasks.report import Report

# Only the reports appear in a repr: the other fields are large, and sources may contain credentials.


@dataclass(frozen=True, eq=False)
class PlannedRun:
    """The result of the plan stage.

    Attributes:
        base: The version that was newest when planning started.
        discovery: The listing of the sources.
        plan: The difference between that listing and `base`.
        report: The report so far.
    """

    base: BaseVersion = field(repr=False)
    discovery: Discovery = field(repr=False)
    plan: Plan = field(repr=False)
    report: Report


@dataclass(frozen=True, eq=False)
class ConvertedRun:
    """The result of the convert stage.

    Attributes:
        planned: The stage's input.
        outcome: The converted and the rejected shards.
        new_results: The results that the stage computed, as opposed to those from checkpoints.
        report: The report so far.
    """

    planned: PlannedRun = field(repr=False)
    outcome: ConversionOutcome = field(repr=False)
    new_results: tuple[ConversionResult, ...] = field(repr=False)
    report: Report


@dataclass(frozen=True, eq=False)
class DeduplicatedRun:
    """The result of the deduplicate stage.

    Attributes:
        converted: The stage's input.
        base: The version that rows were compared with. It can be newer than the plan's.
        result: The changes to `base`, without duplicate and deleted rows.
        report: The report so far.
    """

    converted: ConvertedRun = field(repr=False)
    base: BaseVersion = field(repr=False)
    result: DeduplicationResult = field(repr=False)
    report: Report


@dataclass(frozen=True, eq=False)
class ValidatedRun:
    """The result of the validate stage: an uncommitted version, which a custom check can inspect.

    Attributes:
        deduplicated: The stage's input.
        metadata: The metadata of the next version, or None if there is nothing to commit.
        store: The dataset's store.
        report: The report so far. It has the row counts and the schema changes of the next version.
    """

    deduplicated: DeduplicatedRun = field(repr=False)
    metadata: VersionMetadata | None = field(repr=False)
    store: Store = field(repr=False)
    report: Report

    @property
    def schema(self) -> pa.Schema:
        """The schema of the next version. A concurrent append can still widen it before the commit."""
        return self._get_columns().schema

    def read_new_rows(self, columns: Sequence[str] | None = None) -> pa.RecordBatchReader:
        """Stream the rows that the commit will add, in dataset order, with one chunk in memory.

        A shard that is replaced, or reconverted to restore its dropped duplicates, is read completely.

        Args:
            columns: The names of the columns to read. Defaults to all.

        Returns:
            A new reader, whose batches have the types of `schema`.

        Raises:
            UsageError: If `columns` names an unknown column.
        """
        return self.list_new_rows().read(self.store, columns)

    def list_new_rows(self) -> NewRows:
        """Locate the rows that the commit will add, so that another process can read them.

        Returns:
            Their chunks.
        """
        result = self.deduplicated.result
        shards = [result.changes.new_shards[shard_key] for shard_key in result.converted_keys]
        return NewRows(self._get_columns(), list_chunks(shards))

    def _get_columns(self) -> Columns:
        if self.metadata is not None:
            return self.metadata.columns
        root = self.deduplicated.base.root
        return Columns.from_stored(root.columns) if root else Columns.merge([])


@dataclass(frozen=True, eq=False, repr=False)
class NewRows:
    """The rows that a commit will add. It is picklable, and contains no credentials.

    Attributes:
        columns: The columns of the next version.
        chunks: The chunks, in dataset order.
    """

    columns: Columns
    chunks: list[ChunkEntry]

    def read(self, store: Store, columns: Sequence[str] | None = None) -> pa.RecordBatchReader:
        """Stream the rows, with one chunk in memory.

        Args:
            store: The dataset's store.
            columns: The names of the columns to read. Defaults to all.

        Returns:
            A new reader, whose batches have the types of the next version.

        Raises:
            UsageError: If `columns` names an unknown column.
        """
        schema = self.columns.schema
        if columns is not None and schema.names:  # A dataset without rows has no columns to choose from.
            self.columns.validate_names(columns, store.url)
            schema = self.columns.select(columns).schema
        batches = (
            conform_batch(batch, schema)
            for chunk in self.chunks
            for batch in read_chunk(store, chunk.read_row(), schema.names)
        )
        return pa.RecordBatchReader.from_batches(schema, batches)
