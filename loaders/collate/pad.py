"""Pad ragged lists or decoded values into one array, with a mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.errors import UsageError
from shardmill.format.dtypes import cast_values, to_array
from shardmill.format.nested import get_storage_type
from shardmill.format.types import format_type, is_list, is_number, iter_leaves, map_leaves
from shardmill.format.vocabulary import IGNORED_LABEL, is_label_column
from shardmill.loaders.collate.columns import get_list_items, to_numpy
from shardmill.loaders.decode.columns import ColumnDecoders

_MAX_INT64 = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Pad:
    """Pads a column to one tensor, and adds `COLUMN_mask`, which marks the real items.

    A null counts as an empty list. Lists of integers become int64.

    Args:
        column: A column of lists of numbers, or one that is decoded.
        length: The length to pad to. By default, that of the batch's longest row.
        value: The padding. By default 0, or -100 in `labels`.
        truncate: Cut a row that is longer than `length`, which is otherwise an error.
    """

    column: str
    length: int | None = None
    value: int | float | None = None
    truncate: bool = False

    def validate(self, schema: pa.Schema, decoders: ColumnDecoders) -> None:
        """Check that the column can be padded.

        Args:
            schema: The columns before decoding.
            decoders: The resolved `decode` option.

        Raises:
            UsageError: If the mask's name is taken, or the column is neither lists of numbers nor decoded
                values with a length.
        """
        if self._mask_name in schema.names:
            raise UsageError(
                f'Padding "{self.column}" adds "{self._mask_name}", which is a column too. Leave that out of '
                "columns=."
            )
        if decoders.is_decoded(self.column):
            if decoders.get_pad_axis(self.column) is None:
                raise UsageError(f'"{self.column}" has no length to pad. Give its decoder a size instead.')
            return
        data_type = schema.field(self.column).type
        if not is_list(data_type) or not all(
            is_number(leaf) and not path for path, leaf in iter_leaves(data_type)
        ):
            raise UsageError(
                f'"{self.column}" is {format_type(data_type)}, but padding needs lists of numbers, or a '
                "decoder."
            )

    def pad_lists(self, lists: pa.Array) -> dict[str, NDArray[Any]]:
        """Pad a column of lists of numbers.

        Args:
            lists: One list for each row. A null has no items.

        Returns:
            The padded column, as `[rows, length, ...]`, and its mask, as `[rows, length]`, by name.

        Raises:
            UsageError: If a row exceeds `length` without `truncate`, or the dtype cannot hold an item or
                `value`.
        """
        if self.truncate and self.length is not None:
            lists = _truncate_lists(lists, self.length)
        mask = self._build_mask(to_numpy(pc.list_value_length(lists).fill_null(0)))
        items = get_list_items(self.column, lists)
        dtype = np.dtype(np.int64) if pa.types.is_integer(lists.type.value_type) else items.dtype
        if items.dtype == np.uint64 and dtype == np.int64 and items.max(initial=0) > _MAX_INT64:
            raise UsageError(
                f'Pad(column="{self.column}") gives int64, which cannot hold the value {items.max()}. Read '
                "the column with DecodeArray() instead, which keeps uint64."
            )
        padded = self._allocate((*mask.shape, *items.shape[1:]), dtype)
        padded[mask] = items
        return {self.column: padded, self._mask_name: mask}

    def pad_decoded(self, values: Sequence[Any], axis: int) -> dict[str, NDArray[Any]]:
        """Like `pad_lists`, for arrays that differ only along `axis`, or lists of arrays of one shape.

        Args:
            values: The decoded value of each row. None counts as empty.
            axis: The axis of a value to pad.

        Returns:
            The padded column, with the rows as its first axis, and its mask, as `[rows, length]`, by name.

        Raises:
            UsageError: If the values differ in dtype or along another axis, or one exceeds `length` without
                `truncate`.
        """
        try:
            arrays = {
                row_index: np.moveaxis(_stack_value(value), axis, 0)
                for row_index, value in enumerate(values)
                if value is not None and len(value)
            }
            item_specs = {(array.shape[1:], array.dtype) for array in arrays.values()}
            [(item_shape, dtype)] = item_specs or [((), np.dtype(np.float32))]
        except TypeError, ValueError:
            raise UsageError(
                f'The decoded values of "{self.column}" differ in more than their length, so they make no '
                "tensor. Give the decoder a size, or mono=True."
            ) from None
        lengths = np.array([len(arrays.get(row_index, ())) for row_index in range(len(values))])
        if self.truncate and self.length:
            lengths = lengths.clip(max=self.length)
        mask = self._build_mask(lengths)
        shape = list(item_shape)
        shape.insert(axis % (len(item_shape) + 1), mask.shape[1])
        padded = self._allocate((len(values), *shape), dtype)
        for row_index, array in arrays.items():
            np.moveaxis(padded[row_index], axis, 0)[: len(array)] = array[: mask.shape[1]]
        return {self.column: padded, self._mask_name: mask}

    @property
    def _mask_name(self) -> str:
        return f"{self.column}_mask"

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        value = self.value
        if value is None:
            value = IGNORED_LABEL if is_label_column(self.column) else 0
        try:
            return np.full(shape, cast_values(value, dtype))
        except OverflowError:
            raise UsageError(
                f'Pad(column="{self.column}") has value={value}, which {dtype} cannot hold.'
            ) from None

    def _build_mask(self, lengths: NDArray[Any]) -> NDArray[np.bool_]:
        max_length = int(lengths.max())
        if self.length is not None and max_length > self.length:
            raise UsageError(
                f'"{self.column}" has a row of {max_length:,} items, but is padded to {self.length:,}. '
                "Raise length, or set truncate=True."
            )
        return np.arange(self.length or max_length, dtype=np.int32) < lengths.astype(np.int32)[:, None]


def _truncate_lists(lists: pa.Array, max_length: int) -> pa.Array:
    # `list_slice` has no kernel for extension types.
    storage = lists.cast(map_leaves(lists.type, get_storage_type))
    truncated = pc.list_slice(storage, 0, max_length, return_fixed_size_list=False)
    return truncated.cast(pa.list_(lists.type.value_type))


def _stack_value(value: Any) -> NDArray[Any]:
    return np.stack(list(map(to_array, value))) if isinstance(value, list) else to_array(value)
