"""Arrow arrays for the leaves of type inference: numbers, times, decimals and NumPy arrays."""

import datetime
from itertools import repeat
from operator import is_not
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import SchemaError
from shardmill.format.dtypes import is_storable, to_arrow_array
from shardmill.format.types import MAX_EXACT_INTEGER, FieldPath, Nesting
from shardmill.format.values import build_nested_lists, insert_nulls


def build_number_array(
    values: list[Any], value_classes: set[type], previous_type: pa.DataType, nesting: Nesting
) -> pa.Array | None:
    """Build an int64, uint64 or float64 array.

    Args:
        values: Integers, floats and None.
        value_classes: Which of `int` and `float` occur in `values`.
        previous_type: The field's type in the previous batch, or the null type.
        nesting: Where the field is. In an object inside a list, integers and floats do not mix.

    Returns:
        The array, or None if no type that widens `previous_type` represents every value exactly.
    """
    if pa.types.is_floating(previous_type):
        value_classes = value_classes | {float}
    elif pa.types.is_integer(previous_type):
        value_classes = value_classes | {int}
    elif not pa.types.is_null(previous_type):
        return None
    if nesting is Nesting.IN_LIST_OBJECT and len(value_classes) > 1:
        return None

    if float in value_classes:
        candidate_types = [pa.float64()]  # Arrow raises for an integer that it would round.
    elif pa.types.is_null(previous_type):
        candidate_types = [pa.int64(), pa.uint64()]
    elif previous_type == pa.uint64():
        candidate_types = [pa.uint64()]
    else:
        candidate_types = [pa.int64()]
    for data_type in candidate_types:
        try:
            return pa.array(values, data_type)
        except OverflowError, pa.ArrowInvalid:
            continue
    return None


def build_complex_array(values: list[Any]) -> pa.Array | None:
    """Build a complex128 array.

    Args:
        values: Complex numbers, integers, floats and None.

    Returns:
        The array, or None if an integer would be rounded.
    """
    if any(type(value) is int and abs(value) > MAX_EXACT_INTEGER for value in values):
        return None
    non_null_values = np.array([value for value in values if value is not None], np.complex128)
    return restore_nulls(to_arrow_array(non_null_values), values)


def build_temporal_or_decimal_array(values: list[Any], path: FieldPath) -> pa.Array:
    """Build an array of the type that Arrow infers.

    Args:
        values: None, and values of one of `TEMPORAL_AND_DECIMAL_CLASSES`.
        path: The field, for error messages.

    Returns:
        The array.

    Raises:
        SchemaError: If a time zone would be lost.
        pyarrow.ArrowInvalid: If a decimal is infinite.
    """
    time_zones = {getattr(value, "tzinfo", None) for value in values if value is not None}
    is_time_of_day = any(isinstance(value, datetime.time) for value in values)
    if time_zones != {None} and (None in time_zones or is_time_of_day):
        raise SchemaError(f'"{".".join(path)}" would lose a time zone. Use datetimes that all have a tzinfo.')
    try:
        return pa.array(values)
    except TypeError as error:
        raise pa.ArrowInvalid(str(error)) from None


def build_array_from_numpy(arrays: list[NDArray[Any]]) -> pa.Array | None:
    """Build nested lists that keep the dtype of NumPy arrays.

    Args:
        arrays: One array for each row. There is at least one.

    Returns:
        The array, or None if the dtypes or ranks differ, the dtype has no Arrow type, or an array is masked.
    """
    first = arrays[0]
    is_uniform = all(array.dtype == first.dtype and array.ndim == first.ndim for array in arrays)
    has_arrow_type = is_storable(first.dtype) or first.dtype.kind in "Mm"
    if not is_uniform or not has_arrow_type or any(map(np.ma.isMaskedArray, arrays)):
        return None
    flat_values = to_arrow_array(np.concatenate(arrays, axis=None))
    return build_nested_lists(flat_values, np.array([array.shape for array in arrays], np.int64))


def restore_nulls(non_null_array: pa.Array, values: list[Any]) -> pa.Array:
    """Insert a null wherever `values` has None.

    Args:
        non_null_array: The array that was built from the other items of `values`.
        values: The original values.

    Returns:
        An array with the length of `values`.
    """
    is_valid = np.fromiter(map(is_not, values, repeat(None)), bool, len(values))
    return insert_nulls(non_null_array, is_valid)
