"""Decompose nested Arrow arrays, and rebuild them around converted children.

Arrow's own cast of a nested array is unusable: it gives a struct's null-typed field the wrong length, and it
has no kernels for several layouts.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.offsets import compute_prefix_sums


def get_storage_type(data_type: pa.DataType) -> pa.DataType:
    """Unwrap an extension type, repeatedly if necessary.

    Args:
        data_type: Any Arrow type.

    Returns:
        Its storage type, or `data_type` itself if it is not an extension type.
    """
    while isinstance(data_type, pa.BaseExtensionType):
        data_type = data_type.storage_type
    return data_type


def iter_leaf_types(data_type: pa.DataType) -> Iterator[pa.DataType]:
    """Traverse a type, including the children of extension types and maps.

    Args:
        data_type: Any Arrow type.

    Yields:
        The types without children, in the order of Parquet's columns.
    """
    storage_type = get_storage_type(data_type)
    if not storage_type.num_fields:
        yield data_type
    for index in range(storage_type.num_fields):
        yield from iter_leaf_types(storage_type.field(index).type)


def has_json_leaf(data_type: pa.DataType) -> bool:
    """Search a type for Arrow's JSON extension type.

    Args:
        data_type: Any Arrow type.

    Returns:
        Whether one of `iter_leaf_types` is JSON.
    """
    return any(isinstance(leaf, pa.JsonType) for leaf in iter_leaf_types(data_type))


def get_items(lists: pa.Array) -> pa.Array:
    """Flatten one level of lists.

    Args:
        lists: Lists of any layout, or maps.

    Returns:
        The items of the non-null lists. A map's items are structs of key and value.
    """
    lists = _view_as_lists(lists)
    if not pc.sum(pc.list_value_length(lists)).as_py():
        return lists.values[:0]  # `flatten` cannot create an empty array that contains an extension type.
    return lists.flatten()


def get_item_offsets(lists: pa.Array) -> NDArray[np.int64]:
    """Locate each list in the result of `get_items`.

    Args:
        lists: Lists of any layout, or maps.

    Returns:
        The index at which each list starts, followed by the item count.
    """
    lengths = pc.list_value_length(_view_as_lists(lists))
    return compute_prefix_sums(np.asarray(lengths.fill_null(0) if lengths.null_count else lengths))


def replace_items(lists: pa.Array, items: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Rebuild lists around new items.

    Args:
        lists: Lists of any layout, or maps.
        items: One value for each of `get_items(lists)`.
        data_type: The result's type: a list, fixed-size list or map of `items.type`.

    Returns:
        An array with the lengths and nulls of `lists`.
    """
    if pa.types.is_fixed_size_list(data_type):
        valid_lists = pa.Array.from_buffers(
            data_type, len(lists) - lists.null_count, [None], children=[items]
        )
        if not lists.null_count:
            return valid_lists
        is_valid = np.asarray(lists.is_valid())
        return valid_lists.take(pa.array(is_valid.cumsum() - 1, mask=~is_valid))
    offsets = pa.array(get_item_offsets(lists), pa.int32())
    validity = lists.is_valid().buffers()[1] if lists.null_count else None
    return pa.Array.from_buffers(data_type, len(lists), [validity, offsets.buffers()[1]], children=[items])


def replace_fields(structs: pa.Array, children: Sequence[pa.Array], data_type: pa.StructType) -> pa.Array:
    """Rebuild structs around new fields.

    Args:
        structs: The array whose length and nulls are kept.
        children: One array for each field of `data_type`.
        data_type: The result's type.

    Returns:
        Structs with the nulls of `structs`, and `children` as their fields.
    """
    validity = structs.is_valid().buffers()[1] if structs.null_count else None
    return pa.Array.from_buffers(data_type, len(structs), [validity], children=children)


def _view_as_lists(array: pa.Array) -> pa.Array:
    """Arrow's list kernels do not accept maps."""
    if not isinstance(array, pa.MapArray):
        return array
    list_type = pa.list_(array.type.field(0))
    return pa.Array.from_buffers(
        list_type, len(array), array.buffers()[:2], offset=array.offset, children=[array.values]
    )
