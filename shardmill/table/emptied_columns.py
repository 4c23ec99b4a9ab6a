"""Remove the columns and nested fields whose last value a change removes.

Otherwise an empty column would keep its type, and later rows would be rejected for having another. A column
that still has a value keeps its type, even if a narrower one would hold the remaining values.
"""

from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.format.columns import Columns, ElementSpec, is_valid_element_spec
from shardmill.format.manifest import parse_columns
from shardmill.format.type_union import unify_types
from shardmill.format.types import FieldPath
from shardmill.offsets import compute_prefix_sums
from shardmill.table.chunk_entries import ChunkEntry, iter_chunk_tables
from shardmill.table.pending_version import PendingVersion
from shardmill.table.segments import get_group_chunks, list_chunks

_SEPARATOR = "\x1f"


def remove_emptied_columns(
    previous: Columns,
    joined: Columns,
    pending: PendingVersion,
    retained_names: Collection[str],
    key_names: Collection[str],
) -> Columns:
    """Return the columns of the new version.

    A path whose previous values are all gone takes the type of its new values. Without any, it is removed, or
    gets the null type if some chunk still has it.

    Args:
        previous: The columns of the version that `pending` changes.
        joined: Their union with the columns of the new chunks.
        pending: The version with its changes.
        retained_names: Dotted names that get the null type instead of being removed, since settings use them.
        key_names: Dotted names that keep their type, since rows were deleted by their values.
    """
    changes = pending.changes
    replaced_urls = {*changes.new_shards, *changes.removed_keys}.intersection(pending.base_records)
    if not replaced_urls:
        return joined
    new_chunks = list_chunks(changes.new_shards.values())
    joined_types = _get_types(joined.schema)
    new_paths = _find_populated_paths(new_chunks)
    emptied = {
        path
        for path, data_type in _get_types(previous.schema).items()
        if path in joined_types
        and (path not in new_paths or data_type != joined_types[path])
        and not _is_named(path, key_names)
    }
    if emptied:
        groups = pending.read_shard_groups(replaced_urls, from_base=True)
        emptied &= _find_populated_paths([chunk for group in groups for chunk in get_group_chunks(group)])
    if not emptied:
        return joined
    stored_paths = _find_stored_paths(new_chunks)
    for chunks in pending.iter_retained_chunks():
        emptied -= _find_populated_paths(chunks)
        if not emptied:
            break
        stored_paths |= _find_stored_paths(chunks)
    if not emptied or not stored_paths:  # A dataset without rows constrains no later type.
        return joined
    new_types = _collect_populated_types(new_chunks, emptied & new_paths)
    replacements: dict[FieldPath, pa.DataType | None] = {}
    for path in emptied:
        if path in stored_paths or _is_named(path, retained_names):
            replacements[path] = unify_types(new_types.get(path, []), path, joined.wide_paths)
        else:
            replacements[path] = None
    fields, element_specs = _replace_fields(joined.schema, joined.element_specs, (), replacements)
    return Columns(pa.schema(fields), element_specs, joined.wide_paths - (emptied - new_paths))


def _is_named(path: FieldPath, dotted_names: Collection[str]) -> bool:
    """Return whether one of `dotted_names` is `path`, or a field inside it."""
    prefix = ".".join(path) + "."
    return any(f"{name}.".startswith(prefix) for name in dotted_names)


def _get_types(fields: pa.Schema | pa.StructType, parent: FieldPath = ()) -> dict[FieldPath, pa.DataType]:
    """Return the type of each column and nested field. Like the statistics, it does not enter lists."""
    types = {}
    for field in fields:
        types[*parent, field.name] = field.type
        if pa.types.is_struct(field.type):
            types |= _get_types(field.type, (*parent, field.name))
    return types


def _find_stored_paths(chunks: Sequence[ChunkEntry]) -> set[FieldPath]:
    stored_columns = {chunk.columns for chunk in chunks}
    return {path for stored in stored_columns for path in _get_types(parse_columns(stored).schema)}


def _find_populated_paths(chunks: Sequence[ChunkEntry]) -> set[FieldPath]:
    """Return the paths at which the statistics of `chunks` show a value other than null."""
    return {path for table in iter_chunk_tables(chunks) for path in _scan_statistics(table)}


def _scan_statistics(chunks: pa.Table) -> set[FieldPath]:
    blocks = chunks["blocks"].combine_chunks()
    statistics = chunks["statistics"].combine_chunks()
    records = statistics.flatten()
    block_offsets = compute_prefix_sums(blocks.value_lengths().to_numpy())
    first_blocks = block_offsets[:-1].repeat(statistics.value_lengths())
    row_counts = blocks.flatten().field("rows").take(first_blocks + records.field("block").to_numpy())
    records = records.filter(pc.less(records.field("nulls"), row_counts))
    columns = records.field("column")
    fields = records.field("field")
    depths = fields.value_lengths().cast(pa.string())
    keys = pc.binary_join_element_wise(depths, columns, pc.binary_join(fields, _SEPARATOR), _SEPARATOR)
    distinct_records = records.take(pc.index_in(keys.unique(), keys)).to_pylist()
    return {(record["column"], *record["field"]) for record in distinct_records}


def _collect_populated_types(
    chunks: Sequence[ChunkEntry], paths: set[FieldPath]
) -> dict[FieldPath, list[pa.DataType]]:
    """Return the types of `paths` in those `chunks` that have a value there."""
    types: dict[FieldPath, list[pa.DataType]] = {path: [] for path in paths}
    if not paths:
        return types
    chunks_by_columns: dict[str, list[ChunkEntry]] = {}
    for chunk in chunks:
        chunks_by_columns.setdefault(chunk.columns, []).append(chunk)
    for stored, schema_chunks in chunks_by_columns.items():
        stored_types = _get_types(parse_columns(stored).schema)
        for path in paths & _find_populated_paths(schema_chunks):
            types[path].append(stored_types[path])
    return types


def _replace_fields(
    fields: pa.Schema | pa.StructType,
    element_specs: ElementSpec,
    parent: FieldPath,
    replacements: dict[FieldPath, pa.DataType | None],
) -> tuple[dict[str, pa.DataType], dict[str, ElementSpec]]:
    """Return the types and element specs of `fields`, without those whose replacement is None."""
    new_types, new_specs = {}, {}
    for field in fields:
        path = (*parent, field.name)
        data_type = replacements.get(path, field.type)
        element_spec = element_specs[field.name] if isinstance(element_specs, dict) else None
        if data_type is None:
            continue
        if path not in replacements and pa.types.is_struct(data_type):
            child_types, child_specs = _replace_fields(data_type, element_spec, path, replacements)
            data_type = pa.struct(child_types)
            element_spec = None if element_spec is None else child_specs
        new_types[field.name] = data_type
        new_specs[field.name] = element_spec if is_valid_element_spec(data_type, element_spec) else None
    return new_types, new_specs
