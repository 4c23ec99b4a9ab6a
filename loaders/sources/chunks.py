"""The blocks of an ingested dataset."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.format.block import Extent
from shardmill.format.chunk import CHUNK_BYTES, get_length_column_name
from shardmill.format.types import JSON, is_complex, is_float
from shardmill.format.version import Version
from shardmill.loaders.plan.arrays import Counts, Indices, group_by_value
from shardmill.loaders.plan.pruning import ColumnBounds
from shardmill.loaders.sources.block_source import Block, BlockSource
from shardmill.loaders.sources.read_context import ReadContext
from shardmill.storage.cache_entries import CacheKey
from shardmill.storage.urls import is_local


class ChunkSource(BlockSource):
    """Reads blocks from the chunk files of `version`.

    Args:
        version: An open version of the dataset.
    """

    dataset_version: Version

    def __init__(self, version: Version) -> None:
        self.dataset_version = version
        self.url = version.store.url
        self.identity = version.root.dataset
        self.version = version.root.version
        self.commit = version.root.commit
        self.last_deletion = version.root.last_deletion
        self.columns = version.columns
        self.row_count = version.root.row_count
        self.settings = version.root.settings
        self.classes = version.root.classes
        self.is_remote = not is_local(self.url)

    @property
    @override
    def block_row_counts(self) -> Counts:
        return self.dataset_version.index.block_row_counts

    @property
    @override
    def block_nbytes(self) -> Counts:
        return self.dataset_version.index.block_nbytes

    @cached_property
    def _is_mapped(self) -> bool:
        codecs = self.dataset_version.index.chunks["codec"].unique().to_pylist()
        return not self.is_remote and set(codecs) <= {"none"}

    @override
    def get_read_thread_count(self, core_count: int) -> int:
        """Memory-mapping a block is mostly Python code, so more threads would only contend for the GIL."""
        if self._is_mapped:
            return min(max(1, core_count // 2), 4)
        return super().get_read_thread_count(core_count)

    @override
    def read_blocks(
        self, block_indices: Sequence[int], schema: pa.Schema, context: ReadContext
    ) -> list[Block]:
        names = set(schema.names)
        extents = [self.dataset_version.get_extent(block_index, names) for block_index in block_indices]
        buffers = self._fetch_extents(extents, context)

        def decode_block(extent: Extent, buffer: pa.Buffer) -> Block:
            batch = extent.decode(buffer, names)
            if self.is_remote or extent.codec != "none":
                return Block(batch)
            return Block(batch, [buffer])

        if self.is_remote and extents[0].codec != "none":
            # Allocations by the many read threads would fragment as many heaps, so a small pool decompresses.
            return list(context.decode_pool.map(decode_block, extents, buffers))
        return list(map(decode_block, extents, buffers, strict=True))

    @override
    def group_blocks(self, block_indices: Indices) -> list[Indices]:
        chunk_indices = self.dataset_version.index.chunk_starts.searchsorted(block_indices, side="right")
        return np.split(block_indices, np.flatnonzero(np.diff(chunk_indices)) + 1)

    @override
    def scan_blocks(
        self, block_indices: Indices, schema: pa.Schema, list_column: str | None, context: ReadContext
    ) -> list[pa.RecordBatch]:
        names = set(schema.names)
        list_columns = [list_column] if list_column else []
        extents = [
            self.dataset_version.get_extent(index, names, list_columns) for index in block_indices.tolist()
        ]
        if list_column:
            has_lengths = get_length_column_name(list_column) in extents[0].schema.names
            names.add(get_length_column_name(list_column) if has_lengths else list_column)
        buffers = self.dataset_version.fetch_extents(extents, max_gap=CHUNK_BYTES)
        return [extent.decode(buffer, names) for extent, buffer in zip(extents, buffers, strict=True)]

    @override
    def iter_column_bounds(self, names: Collection[str]) -> Iterator[list[ColumnBounds]]:
        requested_names = pa.array(list(names), pa.string())
        for block_indices, statistics in self.dataset_version.iter_statistics():
            is_requested = pc.is_in(statistics.field("column"), requested_names)
            has_bounds = pc.and_(statistics.field("low").is_valid(), pc.equal(statistics.field("nulls"), 0))
            rows = np.flatnonzero(np.asarray(pc.and_(is_requested, has_bounds)))
            if len(rows):
                yield list(_parse_bounds(block_indices[rows], statistics.take(rows), self.columns.schema))

    @override
    def get_item_counts(self, list_column: str) -> Counts:
        return self.dataset_version.read_item_counts(list_column)

    @override
    def get_row_origin(self, row_index: int) -> tuple[str, int]:
        return self.dataset_version.get_row_origin(row_index)

    @override
    def list_file_ids(self) -> Collection[str]:
        return {self.commit, *self.dataset_version.index.chunks["id"].to_pylist()}

    def _fetch_extents(self, extents: list[Extent], context: ReadContext) -> list[pa.Buffer]:
        if not self.is_remote:
            context.counters.add("fetched", sum(extent.size for extent in extents))
            return self.dataset_version.fetch_extents(extents)
        keys = [CacheKey(self.identity, extent.chunk_id, extent.checksum) for extent in extents]
        buffers = [context.cache.get(key, extent.matches) for key, extent in zip(keys, extents, strict=True)]
        for extent, buffer in zip(extents, buffers, strict=True):
            context.counters.add("fetched" if buffer is None else "cached", extent.size)
        miss_indices = [index for index, buffer in enumerate(buffers) if buffer is None]
        fetched = self.dataset_version.fetch_extents([extents[index] for index in miss_indices])
        for index, buffer in zip(miss_indices, fetched, strict=True):
            context.submit_cache_write(keys[index], buffer)
            buffers[index] = buffer
        return buffers


def _get_field_type(schema: pa.Schema, path: Sequence[str]) -> pa.DataType:
    data_type = schema.field(path[0]).type
    for name in path[1:]:
        if not pa.types.is_struct(data_type):
            break
        data_type = data_type.field(name).type
    return data_type


def _parse_bounds(
    block_indices: Indices, statistics: pa.StructArray, schema: pa.Schema
) -> Iterator[ColumnBounds]:
    """Yield the bounds of each field, from records that all have them."""
    nested_names = pc.binary_join(statistics.field("field"), "\0")
    path_keys = pc.binary_join_element_wise(statistics.field("column"), nested_names, "\0")
    for _, rows in group_by_value(path_keys.dictionary_encode().indices.to_numpy()):
        record = statistics[rows[0]].as_py()
        path = (record["column"], *record["field"])
        data_type = _get_field_type(schema, path)
        if data_type != JSON and not is_complex(data_type):
            min_values = _parse_values(statistics.field("low").take(rows), data_type)
            max_values = _parse_values(statistics.field("high").take(rows), data_type)
            yield ColumnBounds(path, block_indices[rows], min_values, max_values)


def _parse_values(texts: pa.Array, data_type: pa.DataType) -> pa.Array:
    if is_float(data_type):
        return texts.cast(pa.float64()).cast(data_type if data_type == pa.float64() else pa.float32())
    if pa.types.is_timestamp(data_type):
        return texts.cast(pa.timestamp(data_type.unit)).cast(data_type)
    return texts.cast(data_type)
