"""Present nested fields as columns with dotted names, such as `json.width`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import override

import pyarrow as pa

from shardmill.format.columns import Columns, ElementSpec
from shardmill.format.nested import get_items
from shardmill.format.types import FieldPath, is_list
from shardmill.format.values import build_lists_like
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.pruning import ColumnBounds
from shardmill.loaders.sources.block_source import Block, BlockSource
from shardmill.loaders.sources.read_context import ReadContext


def expose_fields(source: BlockSource, names: Iterable[str]) -> BlockSource:
    """Return `source`, with a column for each of `names` that is the dotted name of a field.

    Args:
        source: If it already exposes fields, `names` replaces those.
        names: Stored columns and unknown names among them are ignored.
    """
    if isinstance(source, FieldSource):
        source = source.stored_source
    dotted_names = {
        name for name in names if isinstance(name, str) and name not in source.columns.element_specs
    }
    if not dotted_names:
        return source
    paths = {
        ".".join(path): path
        for field in source.columns.schema
        for path in _iter_paths(field.type, (field.name,))
        if ".".join(path) in dotted_names
    }
    return FieldSource(source, paths) if paths else source


class FieldSource(BlockSource):
    """Reads a field's top-level column, and extracts the field from each block without a copy.

    Args:
        stored_source: Provides the top-level columns.
        field_paths: The path of each field, by its dotted name.
    """

    def __init__(self, stored_source: BlockSource, field_paths: dict[str, FieldPath]) -> None:
        self.stored_source, self._field_paths = stored_source, field_paths
        self.url, self.is_remote = stored_source.url, stored_source.is_remote
        self.identity, self.version, self.commit = (
            stored_source.identity,
            stored_source.version,
            stored_source.commit,
        )
        self.last_deletion, self.row_count = stored_source.last_deletion, stored_source.row_count
        self.settings, self.classes = stored_source.settings, stored_source.classes
        self.dataset_version = stored_source.dataset_version
        self.columns = self._add_field_columns(stored_source.columns)

    @property
    @override
    def block_row_counts(self) -> Counts:
        return self.stored_source.block_row_counts

    @property
    @override
    def block_nbytes(self) -> Counts:
        return self.stored_source.block_nbytes

    @override
    def get_read_thread_count(self, core_count: int) -> int:
        return self.stored_source.get_read_thread_count(core_count)

    @override
    def get_stored_name(self, name: str) -> str:
        return self._field_paths.get(name, (name,))[0]

    @override
    def select_columns(self, names: Sequence[str]) -> Columns:
        stored_columns = self.stored_source.select_columns(self._get_stored_names(names))
        return self._add_field_columns(stored_columns).select(names)

    @override
    def read_blocks(
        self, block_indices: Sequence[int], schema: pa.Schema, context: ReadContext
    ) -> list[Block]:
        blocks = self.stored_source.read_blocks(block_indices, self._get_stored_schema(schema.names), context)
        return [block._replace(batch=self._append_fields(block.batch, schema.names)) for block in blocks]

    @override
    def group_blocks(self, block_indices: Indices) -> list[Indices]:
        return self.stored_source.group_blocks(block_indices)

    @override
    def scan_blocks(
        self, block_indices: Indices, schema: pa.Schema, list_column: str | None, context: ReadContext
    ) -> list[pa.RecordBatch]:
        names = schema.names
        if list_column in self._field_paths:  # Outlines store the lengths of top-level lists only.
            names, list_column = list(dict.fromkeys([*names, list_column])), None
        batches = self.stored_source.scan_blocks(
            block_indices, self._get_stored_schema(names), list_column, context
        )
        return [self._append_fields(batch, names) for batch in batches]

    @override
    def iter_column_bounds(self, names: Collection[str]) -> Iterator[list[ColumnBounds]]:
        return self.stored_source.iter_column_bounds(
            [name for name in names if name not in self._field_paths]
        )

    @override
    def get_item_counts(self, list_column: str) -> Counts | None:
        return None if list_column in self._field_paths else self.stored_source.get_item_counts(list_column)

    @override
    def get_row_origin(self, row_index: int) -> tuple[str, int]:
        return self.stored_source.get_row_origin(row_index)

    @override
    def list_file_ids(self) -> Collection[str]:
        return self.stored_source.list_file_ids()

    def _get_stored_names(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(map(self.get_stored_name, names)))

    def _get_stored_schema(self, names: Iterable[str]) -> pa.Schema:
        return self.stored_source.columns.select(self._get_stored_names(names)).schema

    def _add_field_columns(self, stored: Columns) -> Columns:
        schema, element_specs, wide_paths = stored.schema, dict(stored.element_specs), set(stored.wide_paths)
        for name, path in self._field_paths.items():
            if path[0] in stored.element_specs:
                empty_field = _extract_field(pa.nulls(0, stored.schema.field(path[0]).type), path[1:])
                schema = schema.append(pa.field(name, empty_field.type))
                element_specs[name] = _get_element_spec(stored.element_specs, path)
                wide_paths |= {
                    (name, *wide[len(path) :]) for wide in stored.wide_paths if wide[: len(path)] == path
                }
        return Columns(schema, element_specs, frozenset(wide_paths))

    def _append_fields(self, batch: pa.RecordBatch, names: Iterable[str]) -> pa.RecordBatch:
        for name in filter(self._field_paths.__contains__, names):
            column_name, *path = self._field_paths[name]
            if column_name in batch.schema.names:
                batch = batch.append_column(name, _extract_field(batch[column_name], path))
        return batch


def _iter_paths(data_type: pa.DataType, path: FieldPath) -> Iterator[FieldPath]:
    while is_list(data_type):
        data_type = data_type.value_type
    for field in data_type if pa.types.is_struct(data_type) else ():
        yield (*path, field.name)
        yield from _iter_paths(field.type, (*path, field.name))


def _extract_field(array: pa.Array, path: Sequence[str]) -> pa.Array:
    """A list of objects gives a list of their fields. A field that the block lacks is null."""
    if not path:
        return array
    if is_list(array.type):
        return build_lists_like(array, _extract_field(get_items(array), path))
    if not pa.types.is_struct(array.type) or path[0] not in array.type.names:
        return pa.nulls(len(array))
    return _extract_field(array.flatten()[array.type.get_field_index(path[0])], path[1:])


def _get_element_spec(element_spec: ElementSpec, path: FieldPath) -> ElementSpec:
    for name in path:
        element_spec = element_spec.get(name) if isinstance(element_spec, dict) else None
    return element_spec
