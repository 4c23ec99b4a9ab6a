"""A bounded sample of evenly spaced blocks, and histograms of its columns."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.format.display import format_value
from shardmill.format.extension_numbers import standardize_batch
from shardmill.format.types import JSON, is_list, is_number
from shardmill.format.values import to_values
from shardmill.format.version import Version
from shardmill.inspect.profile import format_number
from shardmill.sizes import MiB
from shardmill.threads import map_concurrently

SAMPLE_BLOCKS = 48
SAMPLE_BYTES = 96 * MiB

_MAX_BINS = 40
_MAX_CATEGORIES = 7
_MAX_CATEGORY_LENGTH = 100
_MAX_HISTOGRAM_VALUES = 200_000
_LOG_SCALE_RATIO = 30
"""A histogram has a log scale if its maximum exceeds this multiple of its median."""
_JSON_TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
}


@dataclass(frozen=True)
class Histogram:
    """The data of one chart.

    Attributes:
        name: The column or dotted field.
        quantity: What is counted, such as "length in characters".
        bars: The label and count of each bar.
        axis_labels: Labels for the start, middle and end of the axis. Empty if the bars are categories.
        note: A caption, such as the median.
    """

    name: str
    quantity: str
    bars: list[tuple[str, int]]
    axis_labels: tuple[str, ...] = ()
    note: str = ""


def sample_blocks(version: Version) -> list[pa.RecordBatch]:
    """Read evenly spaced blocks.

    Args:
        version: The open version.

    Returns:
        Up to `SAMPLE_BLOCKS` blocks, with at most `SAMPLE_BYTES` in total unless there is only one.

    Raises:
        StorageError: If a block cannot be read.
    """
    block_nbytes = version.index.block_nbytes
    block_indices = select_evenly_spaced(len(block_nbytes), SAMPLE_BLOCKS)
    while len(block_indices) > 1 and block_nbytes[block_indices].sum() > SAMPLE_BYTES:
        block_indices = select_evenly_spaced(len(block_nbytes), len(block_indices) - 1)
    return list(map_concurrently(lambda index: next(version.read_blocks([index])), block_indices))


def select_evenly_spaced(length: int, max_count: int) -> list[int]:
    """Select evenly spaced indices into a sequence.

    Args:
        length: The sequence's length.
        max_count: The maximum number of indices.

    Returns:
        Ascending indices, from the first to the last.
    """
    return list(map(round, np.linspace(0, length - 1, min(length, max_count)).tolist()))


def iter_histograms(blocks: list[pa.RecordBatch]) -> Iterator[Histogram]:
    """Compute histograms lazily.

    Args:
        blocks: The sample. All blocks have the same schema.

    Yields:
        A histogram for each column and struct field that has any values, and a type that can be charted.
    """
    if not blocks:
        return
    table = pa.Table.from_batches(map(standardize_batch, blocks))
    for name, column in zip(table.column_names, table.columns, strict=True):
        yield from _iter_column_histograms(name, column)


def _iter_column_histograms(name: str, column: pa.ChunkedArray) -> Iterator[Histogram]:
    if pa.types.is_struct(column.type):
        for field_name, child in zip(column.type.names, column.flatten(), strict=True):
            yield from _iter_column_histograms(f"{name}.{field_name}", child)
    elif column.null_count < len(column):
        histogram = _build_histogram(name, column)
        if histogram is not None:
            yield histogram


def _build_histogram(name: str, column: pa.ChunkedArray) -> Histogram | None:
    data_type = column.type
    if data_type == JSON:
        values = (value for array in column.chunks for value in to_values(array) if value is not None)
        type_counts = Counter(_JSON_TYPE_NAMES[type(value)] for value in values)
        return _build_category_histogram(name, "JSON type", type_counts)
    if is_list(data_type):
        return _build_list_histogram(name, column)
    if data_type in (pa.string(), pa.bool_()):
        value_counts = _count_categories(column)
        if value_counts:
            return _build_category_histogram(name, "value", value_counts)
    if data_type == pa.string():
        return _build_numeric_histogram(name, "length in characters", pc.utf8_length(column))
    if data_type == pa.binary():
        return _build_numeric_histogram(name, "size in bytes", pc.binary_length(column))
    if is_number(data_type) or pa.types.is_decimal(data_type):
        return _build_numeric_histogram(name, "value", column)
    return None


def _build_list_histogram(name: str, column: pa.ChunkedArray) -> Histogram:
    """Chart the items of fixed-length numeric lists, such as embeddings, and the lengths of other lists."""
    lengths = pc.list_value_length(column)
    min_length, max_length = pc.min_max(lengths).as_py().values()
    items = pc.list_flatten(column, recursive=True)
    if min_length == max_length and is_number(items.type) and items.null_count < len(items):
        return _build_numeric_histogram(name, "value of an item", items)
    return _build_numeric_histogram(name, "length in items", lengths)


def _count_categories(column: pa.ChunkedArray) -> Counter[str] | None:
    """Count each distinct value. Return None if they are too long or too many to be categories."""
    if column.type == pa.string() and pc.max(pc.binary_length(column)).as_py() > _MAX_CATEGORY_LENGTH:
        return None
    value_counts = pc.value_counts(column.drop_null())
    max_distinct_count = max(2, min(1000, len(column) // 10))
    if len(value_counts) > max_distinct_count:
        return None
    counts = Counter[str]()
    for entry in value_counts.to_pylist():
        counts[format_value(entry["values"], _MAX_CATEGORY_LENGTH)] = entry["counts"]
    return counts


def _build_category_histogram(name: str, quantity: str, counts: Counter[str]) -> Histogram:
    if len(counts) <= _MAX_CATEGORIES:
        return Histogram(name, quantity, counts.most_common())
    bars = counts.most_common(_MAX_CATEGORIES - 1)
    other_count = counts.total() - sum(count for _, count in bars)
    return Histogram(name, quantity, [*bars, (f"{len(counts) - len(bars):,} others", other_count)])


def _build_numeric_histogram(name: str, quantity: str, column: pa.ChunkedArray) -> Histogram:
    values, nonfinite_count = _sample_finite_values(column)
    distinct_values = np.unique(values).tolist()
    if len(distinct_values) <= _MAX_CATEGORIES:
        bars = [(format_number(value), int((values == value).sum())) for value in distinct_values]
        if nonfinite_count:
            bars.append(("not finite", nonfinite_count))
        return Histogram(name, quantity, bars)

    low = distinct_values[0]
    high = distinct_values[-1]
    median = np.partition(values, len(values) // 2)[len(values) // 2].item()
    is_log_scale = low >= 0 and high / _LOG_SCALE_RATIO > median >= 1
    bin_starts = _compute_bin_starts(low, high, is_log_scale)
    bin_indices = np.searchsorted(bin_starts[1:], values, side="right")
    counts = np.bincount(bin_indices, minlength=len(bin_starts)).tolist()
    labels = [format_number(start) for start in bin_starts.tolist()]

    notes = [f"median {format_number(median)}"]
    if is_log_scale:
        notes.append("log scale")
    if nonfinite_count:
        notes.append(f"{nonfinite_count:,} not finite")
    return Histogram(
        name,
        quantity,
        bars=[(f"from {label}", count) for label, count in zip(labels, counts, strict=True)],
        axis_labels=(labels[0], labels[len(labels) // 2], format_number(high)),
        note=", ".join(notes),
    )


def _sample_finite_values(column: pa.ChunkedArray) -> tuple[NDArray[Any], int]:
    """Sample the non-null values, and return the finite ones and the count of the others."""
    column = column.drop_null()
    if len(column) > _MAX_HISTOGRAM_VALUES:
        # At random, since a fixed stride could select the same item of every list.
        indices = np.random.default_rng(0).integers(len(column), size=_MAX_HISTOGRAM_VALUES)
        column = column.take(np.sort(indices))
    if not pa.types.is_integer(column.type):
        column = column.cast(pa.float64())
    values = column.to_numpy()
    finite_values = values[np.isfinite(values)]
    return finite_values, len(values) - len(finite_values)


def _compute_bin_starts(low: float, high: float, is_log_scale: bool) -> NDArray[Any]:
    """Linear bins of integers have an integer width, or a uniform distribution would have uneven bars."""
    is_integer = isinstance(low, int)
    if is_log_scale:
        starts = np.geomspace(low + 1.0, high + 1.0, _MAX_BINS, endpoint=False) - 1
        return np.unique(starts.round().astype(np.uint64)) if is_integer else starts
    if is_integer:
        bin_width = int(high - low) // _MAX_BINS + 1
        return np.array(range(int(low), int(high) + 1, bin_width), np.int64 if low < 0 else np.uint64)
    fractions = np.arange(_MAX_BINS) / _MAX_BINS
    return low * (1 - fractions) + high * fractions
