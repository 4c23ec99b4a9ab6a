"""Convert bfloat16 and complex numbers to standard Arrow types, on which Arrow and other libraries compute.

bfloat16 becomes float32, and a complex number becomes a struct of `real` and `imag`. Both are exact.
"""

import numpy as np
import pyarrow as pa

from shardmill.format.dtypes import get_dtype, view_numbers
from shardmill.format.nested import get_items, replace_fields, replace_items
from shardmill.format.types import BFLOAT16_TYPE, has_extension_numbers, is_complex, map_leaves
from shardmill.format.values import conform_array


def standardize_schema(schema: pa.Schema) -> pa.Schema:
    """Replace the extension numbers in a schema.

    Args:
        schema: A dataset's schema.

    Returns:
        The schema that `standardize_batch` produces.
    """
    if not any(map(has_extension_numbers, schema.types)):
        return schema
    return pa.schema([field.with_type(map_leaves(field.type, _get_standard_type)) for field in schema])


def standardize_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Apply `standardize_array` to every column.

    Args:
        batch: The rows.

    Returns:
        The same values, in standard types.
    """
    if not any(map(has_extension_numbers, batch.schema.types)):
        return batch
    return pa.RecordBatch.from_arrays(list(map(standardize_array, batch.columns)), names=batch.schema.names)


def standardize_array(array: pa.Array) -> pa.Array:
    """Replace the extension numbers in a column, at any depth.

    Args:
        array: The column.

    Returns:
        The same values, in standard types.
    """
    if not has_extension_numbers(array.type):
        return array
    standard_type = map_leaves(array.type, _get_standard_type)
    if pa.types.is_struct(array.type):
        children = [standardize_array(array.field(index)) for index in range(array.type.num_fields)]
        return replace_fields(array, children, standard_type)
    if array.type.num_fields:
        return replace_items(array, standardize_array(get_items(array)), standard_type)
    if is_complex(array.type):
        numbers = view_numbers(array)
        return replace_fields(array, [pa.array(numbers.real), pa.array(numbers.imag)], standard_type)
    return conform_array(array, standard_type)


def _get_standard_type(leaf_type: pa.DataType) -> pa.DataType:
    if is_complex(leaf_type):
        part_type = pa.from_numpy_dtype(np.finfo(get_dtype(leaf_type)).dtype)
        return pa.struct({"real": part_type, "imag": part_type})
    return pa.float32() if leaf_type == BFLOAT16_TYPE else leaf_type
