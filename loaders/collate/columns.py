"""Columns in batch layout. They hold no tensor, so a subprocess can build them without torch.

A column is a NumPy array that becomes a tensor, an Arrow array that becomes a list, a dict of columns, a list
of finished values, or one of the classes here.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.errors import UsageError
from shardmill.format.columns import ElementSpec, infer_element_spec
from shardmill.format.dtypes import view_numbers
from shardmill.format.types import is_list, iter_leaves
from shardmill.format.values import cast_to_int64
from shardmill.loaders.shuffle_buffer.tensors import create_shape_error, flatten_tensor_column

WIDENED_TYPES = (pa.uint16(), pa.uint32())
"""These become int64, since they hold tokens and PyTorch has few kernels for them."""


class RowVectors(NamedTuple):
    """Vectors that rows get as NumPy arrays, or as tensors if NumPy lacks their dtype."""

    array: NDArray[Any]


class NarrowIntegers(NamedTuple):
    """Integers that become an int64 tensor, one step at a time.

    A step's tensor fits in the CPU cache, whereas a widened superbatch is written to RAM and read back.
    """

    array: NDArray[np.integer[Any]]

    @classmethod
    def from_arrow(cls, name: str, array: pa.Array, shape: list[int]) -> NarrowIntegers:
        """Return a tensor column's integers as `[rows, *shape]`, in their stored dtype.

        Args:
            name: The column, for error messages.
            array: Lists of integers.
            shape: The shape of every row.

        Raises:
            DatasetError: If a row has another shape, or a null.
        """
        return cls(flatten_tensor_column(name, array, shape).to_numpy().reshape(len(array), *shape))

    def widen_rows(self, start: int = 0, stop: int | None = None) -> NDArray[np.int64]:
        """Return an int64 copy of some rows.

        Args:
            start: The first row.
            stop: One past the last row. By default, the end.
        """
        return self.array[start:stop].astype(np.int64)


class DecodedValues(NamedTuple):
    """A decoder's result for each row, whose arrays become tensors."""

    values: list[Any]


class RaggedLists(NamedTuple):
    """Lists of numbers that become a tensor for each row."""

    items: NDArray[Any]
    lengths: list[int]
    is_valid: list[bool]

    @classmethod
    def from_arrow(cls, name: str, lists: pa.Array) -> RaggedLists:
        """Return the items, lengths and validity of a list column.

        Args:
            name: The column, for error messages.
            lists: One list for each row. A null has no items.

        Raises:
            UsageError: If the items have nulls, or differ in shape.
        """
        lengths = pc.list_value_length(lists).fill_null(0).to_pylist()
        return cls(get_list_items(name, lists), lengths, lists.is_valid().to_pylist())


def lay_out_column(name: str, array: pa.Array, element_spec: ElementSpec) -> Any:
    """Return `array` in batch layout.

    Args:
        name: The column, for error messages.
        array: The gathered column, whose memory the result may share.
        element_spec: A shape, a dict of specs for a struct, or None to keep the Arrow array.

    Raises:
        DatasetError: If `array` does not match `element_spec`.
    """
    if element_spec is None:
        return array
    if isinstance(element_spec, dict):
        if array.null_count:
            raise create_shape_error(name, "a null")
        return {
            field: lay_out_column(f"{name}.{field}", array.field(field), field_spec)
            for field, field_spec in element_spec.items()
        }
    return to_numpy(flatten_tensor_column(name, array, element_spec)).reshape(len(array), *element_spec)


def get_list_items(name: str, lists: pa.Array) -> NDArray[Any]:
    """Return the items of all `lists`. An item may itself be a vector, as in a list of embeddings.

    Args:
        name: The column, for error messages.
        lists: One list for each row. A null has no items.

    Raises:
        UsageError: If the items have nulls, or differ in shape.
    """
    items = lists.flatten()
    while not len(items) and is_list(items.type):
        items = items.flatten()
    element_spec = infer_element_spec(items)
    if element_spec is None:
        raise UsageError(f'The lists in "{name}" make no tensor: their items have nulls, or differ in shape.')
    array: NDArray[Any] = lay_out_column(name, items, element_spec)
    return array


def to_numpy(numbers: pa.Array) -> NDArray[Any]:
    """Return `numbers`, sharing their memory where possible. The Arrow array must have no other user.

    Args:
        numbers: A flat array. Those of `WIDENED_TYPES` become int64.
    """
    if numbers.type in WIDENED_TYPES:
        numbers = cast_to_int64(numbers)
    if numbers.type in (pa.bool_(), pa.null()):
        return np.asarray(numbers.to_numpy(zero_copy_only=False, writable=True))
    return view_numbers(numbers)


def estimate_row_nbytes(fields: pa.Schema | pa.StructType, element_specs: Mapping[str, ElementSpec]) -> int:
    """Return the size of a row in batch layout, without its text and ragged lists.

    Args:
        fields: The columns, or the fields of a struct.
        element_specs: By field name.
    """
    nbytes = 0
    for field in fields:
        element_spec = element_specs.get(field.name)
        if isinstance(element_spec, list):
            [(_, item_type)] = iter_leaves(field.type)
            item_nbytes = 8 if item_type in WIDENED_TYPES else max(1, item_type.bit_width // 8)
            nbytes += math.prod(element_spec) * item_nbytes
        elif pa.types.is_struct(field.type):
            nbytes += estimate_row_nbytes(field.type, element_spec or {})
        else:
            nbytes += 8
    return nbytes
