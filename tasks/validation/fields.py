"""Access columns by name. A dotted name, such as `json.width`, leads into an object or a list of objects."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardmill.format.nested import get_items
from shardmill.format.types import JSON, FieldPath, is_list
from shardmill.format.values import build_json_array, build_lists_like, conform_batch, insert_nulls, to_values
from shardmill.tasks.validation.masks import mask_parent_lists, to_mask


def resolve_field_path(name: str, columns: Sequence[str]) -> FieldPath | None:
    """Split a dotted name. The longest column name wins, since a tar field may have dots, as `seg.png` does.

    Args:
        name: A dotted name.
        columns: The names of the top-level columns.

    Returns:
        The column's name followed by the nested keys, or None if no column matches.
    """
    parts = name.split(".")
    for prefix_length in range(len(parts), 0, -1):
        column = ".".join(parts[:prefix_length])
        if column in columns:
            return column, *parts[prefix_length:]
    return None


def get_field(batch: pa.RecordBatch, name: str) -> pa.Array:
    """Select a column or a nested field.

    Args:
        batch: The rows.
        name: A dotted name.

    Returns:
        The value of each row, which is null where the row lacks the field.
    """
    path = resolve_field_path(name, batch.schema.names)
    if path is None:
        return pa.nulls(batch.num_rows)
    array = batch[path[0]]
    for key in path[1:]:
        array = get_child(array, key)
    return array


def get_field_type(schema: pa.Schema, name: str) -> pa.DataType:
    """Determine a field's type without any data.

    Args:
        schema: The schema of the rows.
        name: A dotted name.

    Returns:
        The type of the array that `get_field` returns for such rows.
    """
    return get_field(conform_batch(pa.record_batch([]), schema), name).type


def get_child(array: pa.Array, key: str) -> pa.Array:
    """Select one key of each object.

    Args:
        array: Structs, JSON values, or lists of either.
        key: The key.

    Returns:
        Each object's value. For a list of objects: the list of their values, or null if none has the key.
    """
    if array.type == JSON:
        return build_json_array([_get_json_child(value, key) for value in to_values(array)])
    if is_list(array.type):
        items = get_child(get_items(array), key)
        has_value = mask_parent_lists(array, to_mask(items.is_valid()))
        return insert_nulls(build_lists_like(array, items).filter(has_value), has_value)
    if pa.types.is_struct(array.type) and key in array.type.names:
        return array.flatten()[array.type.get_field_index(key)]
    return pa.nulls(len(array))


def _get_json_child(value: Any, key: str) -> Any:
    if isinstance(value, list):
        items = [_get_json_child(item, key) for item in value]
        return items if any(item is not None for item in items) else None
    return value.get(key) if isinstance(value, dict) else None


def with_column(batch: pa.RecordBatch, name: str, array: pa.Array) -> pa.RecordBatch:
    """Replace a top-level column, or append it if it is absent.

    Args:
        batch: The rows.
        name: The column's name.
        array: Its new values.

    Returns:
        The new batch.
    """
    index = batch.schema.get_field_index(name)
    return batch.append_column(name, array) if index < 0 else batch.set_column(index, name, array)


def with_field(batch: pa.RecordBatch, name: str, array: pa.Array) -> pa.RecordBatch:
    """Replace a column or a struct's field.

    Args:
        batch: The rows.
        name: A dotted name.
        array: The new values.

    Returns:
        The new batch. It is unchanged if the field is absent, inside JSON or inside a list.
    """
    path = resolve_field_path(name, batch.schema.names)
    if path is None:
        return batch
    return with_column(batch, path[0], _replace_child(batch[path[0]], path[1:], array))


def _replace_child(parent: pa.Array, path: FieldPath, array: pa.Array) -> pa.Array:
    if not path:
        return array
    if not pa.types.is_struct(parent.type) or path[0] not in parent.type.names:
        return parent
    children = dict(zip(parent.type.names, parent.flatten(), strict=True))
    children[path[0]] = _replace_child(children[path[0]], path[1:], array)
    return pa.StructArray.from_arrays(list(children.values()), list(children), mask=parent.is_null())


def iter_field_names(fields: pa.Schema | pa.StructType, prefix: str = "") -> Iterator[str]:
    """List columns and, recursively, the fields of structs.

    Args:
        fields: A schema, or a struct type.
        prefix: The text to put before each name.

    Yields:
        Dotted names.
    """
    for field in fields:
        yield prefix + field.name
        if pa.types.is_struct(field.type):
            yield from iter_field_names(field.type, f"{prefix}{field.name}.")
