"""Format 1 stored a tensor as one flat list, so tensors that are appended to its columns are flattened."""

import pyarrow as pa

from shardmill.format.types import is_list, is_number
from shardmill.format.values import insert_nulls
from shardmill.tasks.validation.masks import to_mask


def flatten_tensors(array: pa.Array, column_type: pa.DataType) -> pa.Array:
    """Merge the axes of nested fixed-size lists.

    Args:
        array: The values to append.
        column_type: The type of the existing column.

    Returns:
        One flat list for each tensor if `column_type` is a flat list of numbers, and otherwise `array`.
    """
    if not (is_list(column_type) and is_number(column_type.value_type)):
        return array
    while pa.types.is_fixed_size_list(array.type) and pa.types.is_fixed_size_list(array.type.value_type):
        list_size = array.type.list_size * array.type.value_type.list_size
        flat_lists = pa.FixedSizeListArray.from_arrays(array.flatten().flatten(), list_size)
        array = insert_nulls(flat_lists, to_mask(array.is_valid()))
    return array
