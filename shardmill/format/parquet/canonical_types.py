"""Convert Arrow data to one canonical type for each logical type.

Arrow has several layouts for the same values: dictionaries, 64-bit offsets, views and extension types. With
canonical types, files from different writers have the same schema.
"""

from functools import partial

import numpy as np
import pyarrow as pa

from shardmill.errors import BadShardError
from shardmill.format.nested import get_items, get_storage_type, has_json_leaf, replace_fields, replace_items
from shardmill.format.parquet.json_columns import fold_json_lists, normalize_json
from shardmill.format.parquet.tensors import get_tensor_layout
from shardmill.format.types import JSON, canonicalize_time_zone, is_extension_number

_CANONICAL_LEAF_TYPES = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
    pa.binary(0): pa.binary(),
}


def canonicalize_schema(schema: pa.Schema, keep_dictionaries: bool = False) -> pa.Schema:
    """Convert a file's schema to a dataset's.

    Args:
        schema: The schema as written.
        keep_dictionaries: Whether dictionary-encoded strings and binary values stay encoded.

    Returns:
        A schema with canonical types, nullable fields, list items named "item", and no metadata.

    Raises:
        BadShardError: If a column has a union type, an unknown time zone or invalid tensor metadata.
    """
    return pa.schema([(field.name, _get_column_type(field, keep_dictionaries)) for field in schema])


def canonicalize_batch(batch: pa.RecordBatch, schema: pa.Schema | None = None) -> pa.RecordBatch:
    """Convert rows to canonical types.

    Args:
        batch: The rows as written.
        schema: The result of `canonicalize_schema(batch.schema)`, if the caller has computed it.

    Returns:
        The same values under `schema`.

    Raises:
        BadShardError: If a type is unsupported, or a JSON or tensor value is invalid.
    """
    if not batch.num_columns:
        return batch.replace_schema_metadata()
    schema = schema or canonicalize_schema(batch.schema)
    arrays = list(map(_convert_column, batch.columns, batch.schema, schema.types, strict=True))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _get_column_type(field: pa.Field, keep_dictionaries: bool) -> pa.DataType:
    data_type = _get_canonical_type(field, keep_dictionaries)
    if has_json_leaf(data_type):
        return fold_json_lists(_get_canonical_type(field, keep_dictionaries=False))
    return data_type


def _convert_column(array: pa.Array, field: pa.Field, data_type: pa.DataType) -> pa.Array:
    if has_json_leaf(data_type):
        unfolded_type = _get_canonical_type(field, keep_dictionaries=False)
        return normalize_json(_convert_array(array, field, unfolded_type), field.name)
    return _convert_array(array, field, data_type)


def _get_canonical_type(field: pa.Field, keep_dictionaries: bool) -> pa.DataType:
    if isinstance(field.type, pa.JsonType):
        return JSON
    if is_extension_number(field.type):
        return field.type
    if isinstance(field.type, pa.Bool8Type):
        return pa.bool_()
    tensor_layout = get_tensor_layout(field)
    if tensor_layout:
        return tensor_layout.data_type
    data_type = get_storage_type(field.type)
    get_child_type = partial(_get_canonical_type, keep_dictionaries=keep_dictionaries)
    if pa.types.is_dictionary(data_type) or pa.types.is_run_end_encoded(data_type):
        value_type = get_child_type(pa.field(field.name, data_type.value_type))
        if keep_dictionaries and value_type in (pa.string(), pa.binary()):
            return pa.dictionary(pa.int32(), value_type)
        return value_type
    if pa.types.is_struct(data_type):
        return pa.struct([(child.name, get_child_type(child)) for child in data_type])
    if pa.types.is_map(data_type):
        key_type = get_child_type(data_type.key_field)
        if key_type == JSON:  # A key stays a string, since a JSON null cannot be a key.
            key_type = pa.string()
        return pa.map_(key_type, get_child_type(data_type.item_field))
    if hasattr(data_type, "value_field"):
        return pa.list_(get_child_type(data_type.value_field), getattr(data_type, "list_size", 0) or -1)
    return _get_canonical_leaf_type(data_type, field.name)


def _get_canonical_leaf_type(data_type: pa.DataType, column_name: str) -> pa.DataType:
    if pa.types.is_decimal32(data_type) or pa.types.is_decimal64(data_type):
        return pa.decimal128(data_type.precision, data_type.scale)
    if pa.types.is_union(data_type):
        raise BadShardError(
            f'its column "{column_name}" has a union type, which a dataset cannot store. '
            "Write it as a struct, or as JSON."
        )
    if pa.types.is_timestamp(data_type) and data_type.tz:
        data_type = pa.timestamp(data_type.unit, canonicalize_time_zone(data_type.tz))
        try:
            pa.scalar(0, data_type).as_py()
        except KeyError, OSError, ValueError:
            raise BadShardError(
                f'its column "{column_name}" has the unknown time zone "{data_type.tz}". '
                "Write it with a name such as Europe/Oslo or an offset such as +01:00. "
                "If the name is right, install tzdata."
            ) from None
    return _CANONICAL_LEAF_TYPES.get(data_type, data_type)


def _convert_array(array: pa.Array, field: pa.Field, data_type: pa.DataType) -> pa.Array:
    """Convert the values of `field` to `data_type`, which is its canonical type."""
    if array.type.equals(data_type, check_metadata=True):  # This also compares the names of list items.
        return array
    while isinstance(array, pa.ExtensionArray):
        array = array.storage
    tensor_layout = get_tensor_layout(field)
    if tensor_layout:
        return tensor_layout.to_nested_lists(array)
    if isinstance(array, pa.DictionaryArray) and not pa.types.is_dictionary(data_type):
        values = _convert_array(array.dictionary, pa.field(field.name, array.type.value_type), data_type)
        return values.take(array.indices)
    if isinstance(array, pa.RunEndEncodedArray):
        return _decode_run_ends(array, field.name, data_type)
    if array.offset and array.type in (pa.large_string(), pa.large_binary()):
        array = pa.concat_arrays([array])  # The copy's offsets start at 0, so that they fit in 32 bits.
    if data_type == JSON:
        return pa.ExtensionArray.from_storage(JSON, array.cast(pa.string()))
    if pa.types.is_struct(data_type):
        children = [
            _convert_array(array.field(index), array.type[index], child.type)
            for index, child in enumerate(data_type)
        ]
        return replace_fields(array, children, data_type)
    if pa.types.is_fixed_size_list(data_type) and pa.types.is_run_end_encoded(array.type.value_type):
        # Skipping null lists concatenates runs, which pyarrow cannot do for all types. So decode them first.
        list_size = data_type.list_size
        encoded_items = array.values.slice(array.offset * list_size, len(array) * list_size)
        items = _convert_array(encoded_items, array.type.value_field, data_type.value_type)
        return pa.FixedSizeListArray.from_arrays(items, type=data_type, mask=array.is_null())
    if data_type.num_fields:
        items = _convert_array(get_items(array), array.type.field(0), data_type.field(0).type)
        return replace_items(array, items, data_type)
    return array.cast(data_type)


def _decode_run_ends(array: pa.RunEndEncodedArray, column_name: str, data_type: pa.DataType) -> pa.Array:
    first_run_index = array.find_physical_offset()
    run_slice = slice(first_run_index, first_run_index + array.find_physical_length())
    values = _convert_array(array.values[run_slice], pa.field(column_name, array.type.value_type), data_type)
    logical_indices = np.arange(array.offset, array.offset + len(array))
    return values.take(np.searchsorted(array.run_ends[run_slice], logical_indices, side="right"))
