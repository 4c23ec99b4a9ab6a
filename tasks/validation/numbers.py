"""Exact casts and comparisons between numeric types, with a result for each row.

Arrow's casts fail for an entire column, and NumPy's overflow silently.
"""

import math
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.format.dtypes import cast_values, get_dtype, promote_bfloat16, to_arrow_array, view_numbers
from shardmill.format.types import BFLOAT16_TYPE, is_complex, is_number
from shardmill.tasks.validation.masks import CastResult, Mask, make_mask, to_mask


def is_numeric(data_type: pa.DataType) -> bool:
    """Classify a type.

    Args:
        data_type: Any type.

    Returns:
        Whether it is an integer, float or complex type. Unlike `is_number`, this excludes bool.
    """
    return is_number(data_type) and not pa.types.is_boolean(data_type)


def cast_numbers(array: pa.Array, data_type: pa.DataType, allow_rounding: bool) -> CastResult:
    """Cast between numeric types. A real number may become complex, but a complex one never becomes real.

    Args:
        array: Numbers.
        data_type: The target type.
        allow_rounding: Whether a float may be rounded to the nearest value of a narrower float type.

    Returns:
        The cast values, and the mask of those that `data_type` cannot represent.
    """
    values = _to_numpy(array)
    dtype = get_dtype(data_type)
    if is_complex(data_type):
        parts = np.stack([values.real, values.imag], axis=1)
        cast_parts, are_parts_exact = _cast_real_numbers(parts, np.finfo(dtype).dtype, allow_rounding)
        result = cast_parts.view(dtype).ravel()
        is_exact = are_parts_exact.all(axis=1)
    elif is_complex(array.type):
        return pa.nulls(len(array), data_type), to_mask(array.is_valid())
    else:
        result, is_exact = _cast_real_numbers(values, dtype, allow_rounding)
    null_mask = to_mask(array.is_null()) if array.null_count else None
    return to_arrow_array(result, null_mask), ~is_exact


def _cast_real_numbers(
    values: NDArray[Any], dtype: np.dtype[Any], allow_rounding: bool
) -> tuple[NDArray[Any], Any]:
    """Return `values` as `dtype`, and the mask of those that it represents."""
    with np.errstate(all="ignore"):
        result = cast_values(values, dtype)
        promoted = promote_bfloat16(result)
        if values.dtype.kind != "f" or promoted.dtype.kind != "f":
            is_exact = promoted.astype(values.dtype) == values
            is_exact &= _is_in_range(values, promoted.dtype) & _is_in_range(promoted, values.dtype)
        elif allow_rounding:
            is_exact = np.isinf(promoted) == np.isinf(values)
        else:
            is_exact = (promoted == values) | np.isnan(values)
    return result, is_exact


def cast_python_numbers(values: list[Any], data_type: pa.DataType, allow_rounding: bool) -> CastResult:
    """Cast Python numbers as `cast_numbers` does.

    Args:
        values: Floats, integers of any size, and None.
        data_type: The target type.
        allow_rounding: Whether a float may be rounded to the nearest value of a narrower float type.

    Returns:
        The cast values, and the mask of those that `data_type` cannot represent.
    """
    if pa.types.is_integer(data_type):
        limits = np.iinfo(get_dtype(data_type))
        minimum, maximum = limits.min, limits.max
        exact_values: list[Any] = [
            int(value) if value is not None and minimum <= value <= maximum and value == int(value) else None
            for value in values
        ]
        array = pa.array(exact_values, data_type)
        is_invalid = make_mask(len(values))
    else:
        exact_values = [_to_exact_float(value) if isinstance(value, int) else value for value in values]
        floats = pa.array(exact_values, pa.float64())
        array, is_invalid = cast_numbers(floats, data_type, allow_rounding)
        if allow_rounding:  # That applies only to floats.
            is_integer = np.array([isinstance(value, int) for value in values], np.bool_)
            is_invalid |= is_integer & cast_numbers(floats, data_type, allow_rounding=False)[1]
    is_lost = [exact is None and value is not None for exact, value in zip(exact_values, values, strict=True)]
    return array, is_invalid | np.array(is_lost, np.bool_)


def mask_out_of_range(array: pa.Array, minimum: float | None, maximum: float | None) -> Mask:
    """Compare numbers with inclusive bounds, which are rounded to the precision of the array's type.

    Args:
        array: Numbers or decimals. A null counts as 0.
        minimum: The lower bound, if any.
        maximum: The upper bound, if any.

    Returns:
        The mask of the values that are outside the bounds, NaN or complex.
    """
    lower: Any = -math.inf if minimum is None else minimum
    upper: Any = math.inf if maximum is None else maximum
    if pa.types.is_decimal(array.type):
        lower, upper = Decimal(str(lower)), Decimal(str(upper))
        return np.array([not lower <= (value or 0) <= upper for value in array.to_pylist()], np.bool_)
    if is_complex(array.type):
        return make_mask(len(array), True)
    if array.type == BFLOAT16_TYPE:
        lower, upper = promote_bfloat16(cast_values([lower, upper], get_dtype(array.type))).tolist()
    if pa.types.is_integer(array.type):
        lower = -(2**64) if minimum is None else math.ceil(minimum)
        upper = 2**64 if maximum is None else math.floor(maximum)
    values = _to_numpy(array)
    with np.errstate(over="ignore"):
        return np.asarray(~((values >= lower) & (values <= upper)))


def mask_non_finite(array: pa.Array) -> Mask:
    """Find NaNs and infinities.

    Args:
        array: Numbers or decimals.

    Returns:
        The mask of the values that are not finite.
    """
    if pa.types.is_integer(array.type) or pa.types.is_decimal(array.type):
        return make_mask(len(array))
    return ~np.isfinite(_to_numpy(array))


def mask_disallowed_numbers(array: pa.Array, allowed_values: list[float]) -> Mask:
    """Compare numbers with a list of values, which are rounded to the precision of the array's type.

    Args:
        array: Numbers or decimals. The result for a null is undefined.
        allowed_values: The valid numbers.

    Returns:
        The mask of the values that equal none of `allowed_values`.
    """
    if pa.types.is_decimal(array.type):
        allowed_decimals = {Decimal(str(value)) for value in allowed_values}
        return np.array([value not in allowed_decimals for value in array.to_pylist()], np.bool_)
    allowed_array, is_invalid = cast_python_numbers(allowed_values, array.type, allow_rounding=True)
    return ~np.isin(_to_numpy(array), _to_numpy(allowed_array)[~is_invalid])


def _to_numpy(array: pa.Array) -> NDArray[Any]:
    """Return the values with 0 for each null, and bfloat16 as float32."""
    values = promote_bfloat16(view_numbers(array))
    return np.where(to_mask(array.is_null()), 0, values) if array.null_count else values


def _is_in_range(values: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    """Return where a cast to `dtype` is defined. Outside an integer type's range it may wrap or saturate."""
    if dtype.kind == "f":
        return True
    limits = np.iinfo(dtype)
    widened = values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values
    return (widened >= limits.min) & (widened < limits.max + 1)


def _to_exact_float(value: int) -> float | None:
    return float(value) if value.bit_length() < 1024 and float(value) == value else None
