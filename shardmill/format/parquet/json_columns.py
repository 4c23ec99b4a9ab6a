"""Convert Arrow's JSON extension type to a dataset's `json`.

A dataset's JSON text is valid, and a JSON null is an Arrow null. JSON inside a list makes the whole list
JSON, unless the list also holds a type that JSON lacks, such as bytes.
"""

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import BadShardError
from shardmill.format.json_text import InvalidJsonError, parse_json
from shardmill.format.nested import get_items, has_json_leaf, replace_fields, replace_items
from shardmill.format.types import JSON, is_json_compatible, is_list
from shardmill.format.values import build_json_array, to_values


def fold_json_lists(data_type: pa.DataType) -> pa.DataType:
    """Replace each JSON-compatible list that contains JSON with `JSON`.

    Args:
        data_type: A type with canonical layouts.

    Returns:
        The type that `normalize_json` produces for it.
    """
    if data_type == JSON or not has_json_leaf(data_type):
        return data_type
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(fold_json_lists(field.type)) for field in data_type])
    if not is_list(data_type):
        return pa.map_(fold_json_lists(data_type.key_type), fold_json_lists(data_type.item_type))
    if is_json_compatible(data_type):
        return JSON
    return pa.list_(fold_json_lists(data_type.value_type), getattr(data_type, "list_size", -1))


def normalize_json(array: pa.Array, column_name: str) -> pa.Array:
    """Validate JSON text, convert JSON nulls to Arrow nulls, and fold lists.

    Args:
        array: A column with canonical layouts.
        column_name: Its name, for the error message.

    Returns:
        The same values, under `fold_json_lists(array.type)`.

    Raises:
        BadShardError: If a JSON text is invalid.
    """
    if array.type == JSON:
        return _validate_texts(array, column_name)
    if not has_json_leaf(array.type):
        return array
    data_type = fold_json_lists(array.type)
    if pa.types.is_struct(data_type):
        # `flatten` masks the fields of null structs, where writers leave empty strings.
        children = [normalize_json(child, column_name) for child in array.flatten()]
        return replace_fields(array, children, data_type)
    items = normalize_json(get_items(array), column_name)
    if data_type == JSON:
        return build_json_array(to_values(replace_items(array, items, pa.list_(items.type))))
    return replace_items(array, items, data_type)


def _validate_texts(array: pa.Array, column_name: str) -> pa.Array:
    try:
        is_null = [text is None or parse_json(text) is None for text in array.storage.to_pylist()]
    except InvalidJsonError as error:
        raise BadShardError(
            f'its column "{column_name}" has the type json, but a value is invalid: {error.args[1]}'
        ) from None
    if sum(is_null) == array.null_count:
        return array
    return pa.ExtensionArray.from_storage(JSON, pc.if_else(is_null, None, array.storage))
