"""Choose the shard groups that a compaction merges, by their size after the merge. This performs no I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from shardmill.format.manifest import parse_columns
from shardmill.table.chunk_entries import read_chunk_table
from shardmill.table.segments import ShardGroup, get_group_chunks
from shardmill.tasks.rewrite.growth import RowShape, compute_null_nbytes


@dataclass
class Merge:
    """Adjacent shard groups whose rows are written together, with the dataset's types.

    Attributes:
        groups: The groups, in row order.
        chunk_count: The number of their chunks.
        row_count: The number of their rows.
        null_nbytes: For each column that some chunk has, the size of a null.
        excess_nbytes: By how much the rows exceed as many rows of nulls. It does not depend on which columns
            the other chunks add, so it is additive.
    """

    groups: list[ShardGroup] = field(default_factory=list)
    chunk_count: int = 0
    row_count: int = 0
    null_nbytes: dict[str, float] = field(default_factory=dict)
    excess_nbytes: float = 0

    def estimate_nbytes(self, other: Merge | None = None) -> float:
        """Estimate the size of the merged rows in memory.

        Args:
            other: Further rows to include.

        Returns:
            The size in bytes.
        """
        other = other or Merge()
        null_row_nbytes = sum((self.null_nbytes | other.null_nbytes).values())
        return (self.row_count + other.row_count) * null_row_nbytes + self.excess_nbytes + other.excess_nbytes

    def extend(self, other: Merge) -> None:
        """Append rows.

        Args:
            other: The groups that directly follow these.
        """
        self.groups += other.groups
        self.chunk_count += other.chunk_count
        self.row_count += other.row_count
        self.null_nbytes |= other.null_nbytes
        self.excess_nbytes += other.excess_nbytes


def plan_merges(groups: Iterable[ShardGroup], schema: pa.Schema, small_group_nbytes: int) -> list[Merge]:
    """Find the sequences of small groups that have several chunks, and fit into one.

    Args:
        groups: Adjacent shard groups.
        schema: The dataset's schema.
        small_group_nbytes: A quarter of a chunk. A group of at least this size is not merged.

    Returns:
        The merges, in row order.
    """
    measurer = _GroupMeasurer(schema)
    merges = _iter_merges(map(measurer.measure_group, groups), small_group_nbytes)
    return [merge for merge in merges if merge.chunk_count > 1]


def _iter_merges(parts: Iterable[Merge], small_group_nbytes: int) -> Iterator[Merge]:
    merge = Merge()
    for part in parts:
        is_small = part.estimate_nbytes() < small_group_nbytes
        is_full = merge.estimate_nbytes() >= 3 * small_group_nbytes
        if is_full or not is_small or merge.estimate_nbytes(part) >= 4 * small_group_nbytes:
            yield merge
            merge = Merge()
        if is_small:
            merge.extend(part)
    yield merge


@dataclass(frozen=True)
class _ChunkTypes:
    stored_schema: pa.Schema
    schema: pa.Schema
    null_nbytes: dict[str, float]


class _GroupMeasurer:
    """Measures groups under the dataset's schema. It parses each distinct chunk schema once."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self._types_by_columns: dict[str, _ChunkTypes] = {}

    def measure_group(self, group: ShardGroup) -> Merge:
        chunks = get_group_chunks(group)
        merge = Merge([group], len(chunks))
        for chunk in chunks:
            types = self._get_chunk_types(chunk.columns)
            nbytes: float = chunk.nbytes
            if types.stored_schema != types.schema:
                statistics = read_chunk_table([chunk])["statistics"][0].as_py() or []
                shape = RowShape.from_statistics(
                    types.stored_schema, chunk.row_count, chunk.nbytes, statistics
                )
                nbytes = shape.estimate_nbytes(types.schema)
            merge.row_count += chunk.row_count
            merge.null_nbytes |= types.null_nbytes
            merge.excess_nbytes += nbytes - chunk.row_count * sum(types.null_nbytes.values())
        return merge

    def _get_chunk_types(self, stored_columns: str) -> _ChunkTypes:
        if stored_columns not in self._types_by_columns:
            stored_schema = parse_columns(stored_columns).schema
            names = set(stored_schema.names)
            schema = pa.schema([field for field in self._schema if field.name in names])
            null_nbytes = {field.name: compute_null_nbytes(field.type) for field in schema}
            self._types_by_columns[stored_columns] = _ChunkTypes(stored_schema, schema, null_nbytes)
        return self._types_by_columns[stored_columns]
