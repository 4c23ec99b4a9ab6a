"""Extract each row's length from a block."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.format.chunk import get_length_column_name
from shardmill.format.extension_numbers import standardize_array
from shardmill.format.types import is_list
from shardmill.format.values import view_offsets

Lengths = NDArray[Any]
"""For each row, the length of its list, or its value in a numeric column."""


def get_row_lengths(batch: pa.RecordBatch, column: str, is_numeric: bool = False) -> Lengths:
    """Return the lengths in `column`. A null list has length 0, and a null number is NaN.

    `batch` may contain the column, only the column of its lengths, or neither.

    Args:
        batch: One block.
        column: A list column or a numeric one.
        is_numeric: Whether a missing or untyped column gives NaN, in place of 0.
    """
    names = batch.schema.names
    if get_length_column_name(column) in names:
        return np.asarray(batch[get_length_column_name(column)].fill_null(0))
    values = batch[column] if column in names else None
    if values is None or pa.types.is_null(values.type):
        return np.full(batch.num_rows, np.nan if is_numeric else 0)
    if isinstance(values, pa.ListArray) and not values.null_count:
        offsets = view_offsets(values)
        return offsets[1:] - offsets[:-1]
    if is_list(values.type):
        return np.asarray(pc.list_value_length(values).fill_null(0))
    return np.asarray(standardize_array(values).cast(pa.float64(), safe=False))
