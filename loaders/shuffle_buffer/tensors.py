"""Validate and flatten list columns that are read as tensors."""

from collections.abc import Sequence

import pyarrow as pa

from shardmill.errors import DatasetError
from shardmill.format.values import view_offsets


def flatten_tensor_column(name: str, array: pa.Array, shape: Sequence[int]) -> pa.Array:
    """Return the leaf values of a list column in which every row has `shape`.

    Args:
        name: The column, for error messages.
        array: Lists that are nested once for each dimension.
        shape: The length of each dimension, outermost first.

    Raises:
        DatasetError: If a row has another shape, or contains a null.
    """
    for length in shape:
        if isinstance(array, pa.FixedSizeListArray):
            first_item = array.offset * length
            is_regular = array.type.list_size == length
        else:
            offsets = view_offsets(array)
            first_item = int(offsets[0])
            is_regular = bool((offsets[1:] - offsets[:-1] == length).all())
        if array.null_count or not is_regular:
            raise create_shape_error(name, f"a list whose length is not {length}")
        array = array.values.slice(first_item, len(array) * length)
    if array.null_count:
        raise create_shape_error(name, "a null")
    return array


def create_shape_error(name: str, violation: str) -> DatasetError:
    """Return the error for a tensor column whose values do not match its element spec.

    Args:
        name: The column, for error messages.
        violation: What the column has, such as `"a null"`.
    """
    # Ingestion derives element specs from every row. For Parquet read in place, they are only estimates.
    return DatasetError(
        f'"{name}" was inferred to be a tensor column, but has {violation}. Use pad=, or `shardmill ingest`.'
    )
