"""Normalize the values that users' code returns: tensors, NumPy values and subclasses of built-in types."""

import datetime
import decimal
from collections.abc import Mapping
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import SchemaError
from shardmill.format.dtypes import is_array, is_storable, is_tensor, promote_bfloat16, to_array
from shardmill.format.types import FieldPath

TEMPORAL_AND_DECIMAL_CLASSES = frozenset(
    {datetime.datetime, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal}
)
BUILTIN_CLASSES = TEMPORAL_AND_DECIMAL_CLASSES | {str, bytes, bool, int, float, complex, list, dict}
"""The classes that type inference accepts without conversion. Their subclasses are not included."""

_BUILTIN_CLASSES_OR_NONE = BUILTIN_CLASSES | {NoneType}
_JSON_SCALAR_CLASSES = {str, bool, float, int, NoneType}


def copy_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a user's row, since a function may reuse its dict or its output buffers for the next row.

    Args:
        row: The values by column name.

    Returns:
        A new dict, in which top-level arrays and tensors are copies without an autograd graph.
    """
    if _BUILTIN_CLASSES_OR_NONE.issuperset(map(type, row.values())):
        return dict(row)
    return {name: _copy_array(value) for name, value in row.items()}


def _copy_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.detach().clone() if is_tensor(value) else value


def convert_to_numpy(value: Any, path: FieldPath) -> NDArray[Any]:
    """Convert an array or a tensor to a NumPy array.

    Args:
        value: The array or tensor.
        path: The field that contains it, for error messages.

    Returns:
        An array with the same values. A masked array keeps its mask.

    Raises:
        SchemaError: If `value` is a tensor whose dtype or layout cannot be stored.
    """
    if not is_tensor(value):
        return value if np.ma.isMaskedArray(value) else to_array(value)
    description = f'"{".".join(path)}" holds a tensor of {value.dtype}, which cannot be stored'
    advice = "Convert it to a dense tensor of booleans, integers, complex64, or floats of 16 bits or more."
    if value.is_quantized:
        raise SchemaError(f"{description}. {advice}")
    try:
        array = to_array(value)
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise SchemaError(f"{description}: {cause}. {advice}") from None
    if not is_storable(array.dtype):
        raise SchemaError(f"{description}. {advice}")
    return array


def convert_to_builtin(value: Any, path: FieldPath) -> Any:
    """Convert the top level of a value to one of `BUILTIN_CLASSES`.

    Args:
        value: Any value.
        path: The field that contains it, for error messages.

    Returns:
        The converted value, or None for None. The items of a list or dict are not converted.

    Raises:
        SchemaError: If no built-in class represents `value`.
    """
    if value is None or type(value) in BUILTIN_CLASSES:
        return value
    if is_array(value):
        array = promote_bfloat16(convert_to_numpy(value, path))
        if is_storable(array.dtype) or array.dtype.kind in "OSU":
            return array.tolist()
    match value:
        case str():
            return str.__str__(value)  # For an enum member, this is its value and not its name.
        case int():
            return int(value)
        case float():
            return float(value)
        case bytes() | bytearray() | memoryview():
            return bytes(value)
        case list() | tuple():
            return list(value)
        case dict():
            return dict(value)
    raise SchemaError(
        f'"{".".join(path)}" holds a {type(value).__name__}, which cannot be stored. '
        "Convert it to numbers, text, bytes, lists, dicts, a NumPy array or a tensor."
    )


def convert_to_json_value(value: Any, path: FieldPath) -> Any:
    """Convert a value recursively to the classes that JSON represents.

    Args:
        value: Any value.
        path: The field that contains it, for error messages.

    Returns:
        None, a scalar, a list, or a dict with string keys.

    Raises:
        SchemaError: If a part of `value` has no JSON representation, such as bytes.
    """
    value = convert_to_builtin(value, path)
    if type(value) in _JSON_SCALAR_CLASSES:
        return value
    if type(value) is list:
        return [convert_to_json_value(item, path) for item in value]
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {
            convert_to_builtin(key, path): convert_to_json_value(item, path) for key, item in value.items()
        }
    description = "a dict whose keys are not all strings" if type(value) is dict else type(value).__name__
    raise SchemaError(
        f'"{".".join(path)}" holds {description}, and no type holds that exactly with its other values. '
        "Give the column values of one type."
    )


def is_json_serializable(value: Any) -> bool:
    """Return whether `convert_to_json_value` accepts a value.

    Args:
        value: Any value.
    """
    try:
        convert_to_json_value(value, ())
    except SchemaError:
        return False
    return True
