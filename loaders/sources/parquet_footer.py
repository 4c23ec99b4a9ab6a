"""Derive from a Parquet footer the metadata that ingestion would have recorded."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import SchemaError
from shardmill.format.columns import Columns, ElementSpec
from shardmill.format.nested import get_storage_type, iter_leaf_types
from shardmill.format.type_union import group_fields, unify_types
from shardmill.format.types import FieldPath, is_list, is_number, iter_leaves
from shardmill.loaders.sources.parquet_file import RowGroupReader

_VALUE_BYTES = {"BOOLEAN": 0, "INT64": 8, "DOUBLE": 8, "INT96": 8}


def estimate_nbytes(reader: RowGroupReader, row_group: int) -> int:
    """Estimate a row group's size in memory. The footer understates it for dictionary-encoded numbers.

    Args:
        reader: Holds the file's footer.
        row_group: The row group's index in the file.

    Returns:
        The bytes of all its columns.
    """
    return sum(
        max(leaf.total_uncompressed_size, leaf.num_values * _VALUE_BYTES.get(leaf.physical_type, 4))
        for _, leaf in reader.iter_leaves(row_group)
    )


def has_no_nulls(leaf: pq.ColumnChunkMetaData) -> bool:
    """Return whether the footer proves that a leaf column has no null.

    Args:
        leaf: Its metadata in one row group.
    """
    return leaf.statistics is not None and leaf.statistics.has_null_count and not leaf.statistics.null_count


def merge_file_columns(readers: Sequence[RowGroupReader]) -> Columns:
    """Return the union of the files' columns, as ingestion would compute it.

    A column's values are read only if the union's type depends on their magnitude.

    Args:
        readers: One for each file.
    """
    file_columns = list(map(_infer_columns, readers))
    for name, data_types in group_fields([columns.schema for columns in file_columns]).items():
        paths = {path for data_type in data_types for path, _ in iter_leaves(data_type, (name,))}
        if _try_union(data_types, name, paths) == _try_union(data_types, name, ()):
            continue
        for index, reader in enumerate(readers):
            schema = pa.schema(field for field in reader.parquet.schema if field.name == name)
            wide_paths = file_columns[index].wide_paths
            for row_group, row_count in enumerate(reader.parquet.row_counts):
                if row_count:
                    wide_paths |= Columns.from_batch(reader.read_row_group(row_group, schema)).wide_paths
            file_columns[index] = replace(file_columns[index], wide_paths=wide_paths)
    return Columns.merge(file_columns)


def has_list_dimension(element_spec: ElementSpec) -> bool:
    """Return whether a column, or any of its fields, is a tensor of at least one dimension.

    Args:
        element_spec: The column's spec.
    """
    if isinstance(element_spec, dict):
        return any(map(has_list_dimension, element_spec.values()))
    return bool(element_spec)


def resolve_element_spec(estimated: ElementSpec, observed: ElementSpec) -> ElementSpec:
    """Return the `observed` shape for each field that both specs consider a tensor, and None for others.

    Args:
        estimated: The spec that was derived from the footers.
        observed: The spec of some rows that were read.
    """
    if isinstance(estimated, dict) and isinstance(observed, dict):
        return {name: resolve_element_spec(spec, observed[name]) for name, spec in estimated.items()}
    if isinstance(estimated, list) and isinstance(observed, list):
        return observed
    return None


def _infer_columns(reader: RowGroupReader) -> Columns:
    """Infer a file's columns from its footer. A list's element spec is an estimate: `[mean length]`."""
    schema = reader.parquet.schema
    row_group_columns: list[Columns] = []
    for row_group, row_count in enumerate(reader.parquet.row_counts):
        if not row_count:
            continue
        specs: dict[str, ElementSpec] = dict.fromkeys(schema.names)
        for name, pairs in groupby(reader.iter_leaves(row_group), key=lambda pair: pair[0]):
            written_type = reader.parquet.written_schema.field(name).type
            specs[name] = _estimate_element_spec(
                schema.field(name).type, written_type, (leaf for _, leaf in pairs), row_count
            )
        row_group_columns.append(Columns(schema, specs))
    if not row_group_columns:
        return Columns(schema, dict.fromkeys(schema.names))
    return Columns.merge(row_group_columns)


def _try_union(
    data_types: list[pa.DataType], name: str, wide_paths: Collection[FieldPath]
) -> pa.DataType | None:
    with suppress(SchemaError):
        return unify_types(data_types, (name,), wide_paths)
    return None


def _estimate_element_spec(
    data_type: pa.DataType,
    written_type: pa.DataType,
    leaf_metadata: Iterator[pq.ColumnChunkMetaData],
    row_count: int,
) -> ElementSpec:
    """`written_type` has more leaves than `data_type` where that is JSON or a variable-shape tensor."""
    if pa.types.is_struct(data_type):
        specs = {
            field.name: _estimate_element_spec(field.type, written_field.type, leaf_metadata, row_count)
            for field, written_field in zip(data_type, get_storage_type(written_type), strict=True)
        }
        # A null struct is null in every field, so one field without nulls proves that no struct is null.
        return specs if any(spec is not None for spec in specs.values()) else None
    field_leaves = list(islice(leaf_metadata, len(list(iter_leaf_types(written_type)))))
    if not all(map(has_no_nulls, field_leaves)) or not all(
        is_number(leaf) for _, leaf in iter_leaves(data_type)
    ):
        return None
    if not is_list(data_type):
        return []
    mean_length, remainder = divmod(field_leaves[0].num_values, row_count)
    return None if remainder else [mean_length]
