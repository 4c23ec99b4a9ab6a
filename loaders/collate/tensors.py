"""Turn columns in batch layout into tensors, and slice batches or rows from them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from shardmill.format.dtypes import BFLOAT16
from shardmill.format.values import to_values
from shardmill.loaders.collate.columns import DecodedValues, NarrowIntegers, RaggedLists, RowVectors
from shardmill.loaders.decode.decoder import convert_arrays
from shardmill.loaders.dtypes import to_tensor

Batch = dict[str, Any]


def convert_column(column: Any, convert: Callable[[NDArray[Any]], torch.Tensor] = to_tensor) -> Any:
    """Apply `convert` to each array that becomes a tensor.

    Args:
        column: A column in batch layout, or a dict of those.
        convert: Turns one array into a tensor.

    Returns:
        The same structure, with tensors. Ragged and decoded columns become lists.
    """
    match column:
        case np.ndarray():
            return convert(column)
        case dict():
            return {name: convert_column(field, convert) for name, field in column.items()}
        case DecodedValues(values):
            return convert_arrays(values, convert)
        case RaggedLists(items, lengths, is_valid):
            tensors = zip(convert(items).split(lengths), is_valid, strict=True)
            return [tensor if is_present else None for tensor, is_present in tensors]
        case _:
            return column


def slice_column(column: Any, start: int, stop: int) -> Any:
    """Return a range of rows, with Arrow values as Python objects and narrow integers as int64.

    Args:
        column: A result of `convert_column`.
        start: The first row.
        stop: One past the last row.
    """
    if isinstance(column, dict):
        return {name: slice_column(field, start, stop) for name, field in column.items()}
    if isinstance(column, NarrowIntegers):
        return torch.from_numpy(column.widen_rows(start, stop))
    if isinstance(column, pa.Array):
        return to_values(column.slice(start, stop - start))
    if isinstance(column, RowVectors):  # A row that is kept must not keep its superbatch alive.
        vectors = map(np.ndarray.copy, column.array[start:stop])
        return list(map(to_tensor, vectors) if column.array.dtype == BFLOAT16 else vectors)
    return column[start:stop]


def take_rows(column: Any, row_indices: list[int]) -> Any:
    """Return a copy of some rows.

    Args:
        column: A result of `slice_column`, or a list of rows.
        row_indices: In output order. They may repeat.
    """
    if isinstance(column, dict):
        return {name: take_rows(field, row_indices) for name, field in column.items()}
    if isinstance(column, torch.Tensor):
        return column[row_indices]
    return [column[row_index] for row_index in row_indices]


def iter_row_items(batch: Batch) -> Iterator[Iterator[tuple[str, Any]]]:
    """Yield the names and values of each row.

    Args:
        batch: Columns of equal length, by name.
    """
    names = list(batch)
    return (zip(names, values, strict=True) for values in zip(*batch.values(), strict=True))
