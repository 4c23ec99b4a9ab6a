"""Statistics for each column of a block, with which filters skip the block and packing counts its tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.format.extension_numbers import standardize_array
from shardmill.format.types import FieldPath, is_complex, is_float, is_list, is_number

STATISTIC_TYPE = pa.struct(
    {
        "block": pa.int32(),  # The block's index within the chunk.
        "column": pa.string(),
        "field": pa.list_(pa.string()),  # The path inside a struct column. Empty for the column itself.
        "nulls": pa.int64(),
        "low": pa.string(),  # As text, which casts back to the exact value. Null if any value is NaN.
        "high": pa.string(),
        "shortest": pa.int64(),  # Items of a list, or bytes of a string or binary value.
        "longest": pa.int64(),
        "length": pa.int64(),  # The sum of the lengths: for a column of tokens, the token count.
    }
)

_MAX_BOUNDED_STRING_BYTES = 64


def compute_statistics(block: pa.RecordBatch, block_index: int) -> Iterator[dict[str, Any]]:
    """Compute a block's statistics.

    Args:
        block: The rows.
        block_index: The block's index within its chunk.

    Yields:
        A value of `STATISTIC_TYPE` for each column, and for each field of a struct column.
    """
    for name, array in zip(block.schema.names, block.columns, strict=True):
        for path, values in _iter_fields(array, ()):
            statistic = {"block": block_index, "column": name, "field": path, "nulls": values.null_count}
            if values.null_count < len(values):
                statistic |= _summarize_values(values)
            yield statistic


def flatten_statistics(
    lists: pa.ChunkedArray, chunk_starts: NDArray[np.int64]
) -> Iterator[tuple[NDArray[np.int64], pa.StructArray]]:
    """Assign the statistics of consecutive chunks to their blocks.

    Args:
        lists: The statistics of each chunk, with at least the field `block`.
        chunk_starts: The index of each chunk's first block.

    Yields:
        The index of each statistic's block and the statistics, for some chunks at a time.
    """
    first_chunk_index = 0
    for array in lists.chunks:
        first_blocks = chunk_starts[first_chunk_index : first_chunk_index + len(array)]
        statistics = array.flatten()
        yield first_blocks.repeat(array.value_lengths()) + statistics.field("block").to_numpy(), statistics
        first_chunk_index += len(array)


def extract_item_counts(
    lists: pa.ChunkedArray, chunk_starts: NDArray[np.int64], column_names: Sequence[str]
) -> NDArray[np.int64]:
    """Collect the total length of some list columns in each block of consecutive chunks.

    Args:
        lists: The statistics of each chunk, with at least the fields `block`, `column` and `length`.
        chunk_starts: Prefix sums of the chunks' block counts, from 0.
        column_names: The list columns.

    Returns:
        A row for each column, with a count for each block. It is 0 if the block lacks the column.
    """
    item_counts = np.zeros((len(column_names), chunk_starts[-1]), np.int64)
    requested_names = pa.array(column_names, pa.string())
    for block_indices, statistics in flatten_statistics(lists, chunk_starts):
        column_indices = pc.index_in(statistics.field("column"), requested_names).fill_null(-1).to_numpy()
        rows = np.flatnonzero(column_indices >= 0)
        lengths = statistics.field("length").fill_null(0).to_numpy()
        item_counts[column_indices[rows], block_indices[rows]] = lengths[rows]
    return item_counts


def _iter_fields(array: pa.Array, path: FieldPath) -> Iterator[tuple[FieldPath, pa.Array]]:
    yield path, array
    if pa.types.is_struct(array.type):
        for name, child in zip(array.type.names, array.flatten(), strict=True):
            yield from _iter_fields(child, (*path, name))


def _summarize_values(array: pa.Array) -> dict[str, Any]:
    data_type = array.type
    if is_list(data_type):
        return _summarize_lengths(pc.list_value_length(array))
    if pa.types.is_binary(data_type):
        return _summarize_lengths(pc.binary_length(array))
    if pa.types.is_string(data_type):
        summary = _summarize_lengths(pc.binary_length(array))
        if summary["longest"] <= _MAX_BOUNDED_STRING_BYTES:
            summary |= _compute_bounds(array)
        return summary
    if is_complex(data_type):
        return {}
    if is_float(data_type):
        floats = standardize_array(array).cast(pa.float64())
        return {} if pc.any(pc.is_nan(floats)).as_py() else _compute_bounds(floats)
    if is_number(data_type) or pa.types.is_decimal(data_type) or pa.types.is_date(data_type):
        return _compute_bounds(array)
    if pa.types.is_timestamp(data_type):
        # In UTC, which needs no time zone database.
        return _compute_bounds(array.cast(pa.timestamp(data_type.unit)))
    return {}


def _summarize_lengths(lengths: pa.Array) -> dict[str, Any]:
    min_length, max_length = pc.min_max(lengths).as_py().values()
    return {"shortest": min_length, "longest": max_length, "length": pc.sum(lengths).as_py()}


def _compute_bounds(array: pa.Array) -> dict[str, Any]:
    bounds = pc.min_max(array)
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        low, high = map(repr, bounds.as_py().values())
    else:
        low, high = (bound.cast(pa.string()).as_py() for bound in bounds.values())
    return {"low": low, "high": high}
