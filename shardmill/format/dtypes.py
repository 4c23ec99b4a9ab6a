"""Convert numbers between Arrow, NumPy and torch, without importing torch.

A dtype that NumPy lacks, such as bfloat16, is a structured dtype with one field, which has the torch dtype's
name and holds the raw bits.
"""

import sys
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from shardmill.format.types import BFLOAT16_TYPE, COMPLEX64_TYPE, COMPLEX128_TYPE, format_type

BFLOAT16 = np.dtype([("bfloat16", np.int16)])

_EXTENSION_TYPES: dict[np.dtype[Any], pa.DataType] = {
    BFLOAT16: BFLOAT16_TYPE,
    np.dtype(np.complex64): COMPLEX64_TYPE,
    np.dtype(np.complex128): COMPLEX128_TYPE,
}
_QUIET_NAN_BIT = 0x40


def get_dtype(number_type: pa.DataType) -> np.dtype[Any]:
    """Map an Arrow type to NumPy.

    Args:
        number_type: A type for which `is_number` is true.

    Returns:
        Its dtype.
    """
    name = format_type(number_type)
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def get_arrow_type(dtype: np.dtype[Any]) -> pa.DataType:
    """Invert `get_dtype`.

    Args:
        dtype: A NumPy dtype in native byte order.

    Returns:
        Its Arrow type.
    """
    return _EXTENSION_TYPES[dtype] if dtype in _EXTENSION_TYPES else pa.from_numpy_dtype(dtype)


def get_dtype_name(dtype: object) -> str:
    """Name a dtype in the same way for both libraries.

    Args:
        dtype: A NumPy or torch dtype.

    Returns:
        A name such as "float32".
    """
    return str(dtype).removeprefix("torch.")


def is_tensor(value: object) -> bool:
    """Recognize a tensor without importing torch.

    Args:
        value: Any object.

    Returns:
        Whether it is a torch tensor.
    """
    return hasattr(value, "__torch_function__")


def is_array(value: object) -> bool:
    """Recognize a value that has a dtype.

    Args:
        value: Any object.

    Returns:
        Whether it is a NumPy array, a NumPy scalar or a torch tensor.
    """
    return isinstance(value, np.ndarray | np.generic) or is_tensor(value)


def to_array(value: Any) -> NDArray[Any]:
    """Convert a value to NumPy.

    Args:
        value: A tensor or any array-like value.

    Returns:
        An array with the same bits.
    """
    if not is_tensor(value):
        array = np.asarray(value)
        # JAX and TensorFlow use the bfloat16 that the ml_dtypes package adds to NumPy.
        return array.view(BFLOAT16) if array.dtype.type.__name__ == "bfloat16" else array
    dtype_name = get_dtype_name(value.dtype)
    if hasattr(np, dtype_name):
        return np.asarray(value.numpy(force=True))
    integer_dtype = getattr(sys.modules["torch"], f"int{8 * value.itemsize}")
    bits = value.view(integer_dtype).numpy(force=True)
    return np.asarray(bits.view([(dtype_name, bits.dtype)]))


def is_storable(dtype: np.dtype[Any]) -> bool:
    """Test whether a dataset can store a dtype.

    Args:
        dtype: A NumPy dtype in any byte order.

    Returns:
        Whether `to_arrow_array` has a number type for it.
    """
    return dtype.newbyteorder("=") in _EXTENSION_TYPES or (dtype.kind in "biuf" and dtype.itemsize <= 8)


def to_arrow_array(items: NDArray[Any], null_mask: NDArray[np.bool_] | None = None) -> pa.Array:
    """Convert numbers from NumPy to Arrow.

    Args:
        items: A one-dimensional array.
        null_mask: True for each item that is null.

    Returns:
        An array with the same bits.
    """
    items = np.ascontiguousarray(items, items.dtype.newbyteorder("="))
    extension_type = _EXTENSION_TYPES.get(items.dtype)
    if extension_type is None:
        return pa.array(items, mask=null_mask)
    validity = None if null_mask is None else pa.array(~null_mask).buffers()[1]
    return pa.Array.from_buffers(extension_type, len(items), [validity, pa.py_buffer(items.view(np.uint8))])


def view_numbers(numbers: pa.Array) -> NDArray[Any]:
    """View Arrow numbers in NumPy without a copy.

    Args:
        numbers: An array of any number type except boolean.

    Returns:
        A view in which nulls have arbitrary values.
    """
    dtype = get_dtype(numbers.type)
    if not len(numbers):
        return np.empty(0, dtype)
    return np.frombuffer(numbers.buffers()[1], dtype, len(numbers), numbers.offset * dtype.itemsize)


def promote_bfloat16(array: NDArray[Any]) -> NDArray[Any]:
    """Convert bfloat16 to a dtype on which NumPy can compute.

    Args:
        array: An array of any dtype.

    Returns:
        bfloat16 as float32, which is exact, and any other dtype unchanged.
    """
    if array.dtype != BFLOAT16:
        return array
    return np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def cast_values(values: ArrayLike, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Cast numbers. bfloat16 rounds to the nearest value, with ties to even.

    Args:
        values: The numbers.
        dtype: The target dtype, which may be `BFLOAT16`.

    Returns:
        An array of `dtype`.
    """
    if dtype != BFLOAT16:
        return np.asarray(values, dtype)
    floats = _round_to_odd_float32(np.asarray(values))
    bits = floats.view(np.uint32)
    with np.errstate(over="ignore"):
        rounded = np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)
    is_nan = np.isnan(floats)
    rounded[is_nan] = bits[is_nan] >> 16 | _QUIET_NAN_BIT
    return rounded.view(BFLOAT16)


def _round_to_odd_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Round toward zero, and set the last bit if that is inexact. A second rounding is then correct."""
    if values.dtype == np.float32:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        exact = values.astype(np.float64)
        nearest = exact.astype(np.float32)
        truncated_bits = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(exact))
        return np.asarray(truncated_bits | (nearest != exact), np.uint32).view(np.float32)
