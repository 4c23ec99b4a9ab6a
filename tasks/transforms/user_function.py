"""Call the user's transform, and convert its result to rows, or its exception to a violation."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import SchemaError, UsageError
from shardmill.format.dtypes import is_array, is_storable, to_arrow_array
from shardmill.format.parquet.canonical_types import canonicalize_batch
from shardmill.format.types import JSON
from shardmill.format.values import build_nested_lists
from shardmill.tasks.readers.inference import build_batch, collect_column_names
from shardmill.tasks.readers.user_errors import describe_error
from shardmill.tasks.readers.user_values import convert_to_numpy, copy_row
from shardmill.tasks.transforms.input_types import Indices, InputTypes, Row
from shardmill.tasks.validation.fields import with_column
from shardmill.tasks.validation.violations import RejectedRowError


def call_on_row(function: Callable[[Row], Any], row: Row) -> list[Row]:
    """Call a transform that has `per: row`.

    Args:
        function: Returns a dict, None, or an iterable of those.
        row: Its argument.

    Returns:
        Copies of the output rows.

    Raises:
        RejectedRowError: If `function` raises, or returns another type.
    """
    with _reject_on_user_error():
        result = function(row)
        if type(result) is dict or isinstance(result, Mapping):
            return [copy_row(result)]
        if not isinstance(result, Iterable) or isinstance(result, str | bytes):
            result = [result]
        # Each is copied before the next is requested, since a generator may yield the same dict each time.
        outputs = [copy_row(output) if isinstance(output, Mapping) else output for output in result]
    for output in outputs:
        if output is not None and not isinstance(output, dict):
            raise RejectedRowError(
                "the transform gave no row",
                f"The transform returned a {type(output).__name__}. Return a dict, several dicts, or None.",
            )
    return [output for output in outputs if output is not None]


class OutputBatchBuilder:
    """Builds record batches from the rows that a row transform returns for one shard.

    Args:
        json_names: The dotted names of the outputs that must be stored as JSON.

    Attributes:
        object_types: The struct and JSON columns of the last batch. Objects whose keys vary must become JSON,
            even if they vary only between batches.
    """

    def __init__(self, json_names: Collection[str]) -> None:
        self.json_names = json_names
        self.object_types: dict[str, pa.DataType] = {}

    def build_batch(self, rows: list[Row], input_types: InputTypes, origins: Indices) -> pa.RecordBatch:
        """Infer the types of output rows.

        Args:
            rows: The output rows.
            input_types: The types of the input rows, which the values that were passed through keep.
            origins: For each output row, the index of its input row.

        Returns:
            The rows as one batch.

        Raises:
            RejectedRowError: If a value cannot be stored.
        """
        names = collect_column_names(rows)
        unchanged_columns = input_types.find_unchanged_columns(rows, names, origins)
        if unchanged_columns:
            rows = [row | dict.fromkeys(unchanged_columns) for row in rows]
        with _reject_on_unstorable_value():
            batch = build_batch(rows, pa.schema(self.object_types), self.json_names)
        self.object_types = {
            field.name: field.type
            for field in batch.schema
            if pa.types.is_struct(field.type) or field.type == JSON
        }
        batch = input_types.restore_types(batch.select(names), rows, origins)
        for name, array in unchanged_columns.items():
            batch = with_column(batch, name, array)
        return batch


def call_on_batch(function: Callable[[pa.RecordBatch], Any], batch: pa.RecordBatch) -> pa.RecordBatch:
    """Call a transform that has `per: batch`.

    Args:
        function: Returns a record batch, a table, a dict of columns, or None.
        batch: Its argument.

    Returns:
        The output rows, in canonical types.

    Raises:
        RejectedRowError: If `function` raises, or returns a value that cannot be stored.
        UsageError: If it returns another type, a scalar for a column, or two columns with one name.
    """
    with _reject_on_user_error():
        result = function(batch)
    if result is None:
        return batch.slice(0, 0)
    if isinstance(result, Mapping):
        with _reject_on_unstorable_value():
            result = {name: _convert_column(str(name), column) for name, column in result.items()}
    with _reject_on_user_error():
        is_tabular = isinstance(result, Mapping) or hasattr(result, "__arrow_c_stream__")
        if is_tabular and not isinstance(result, pa.RecordBatch):
            result = _to_record_batch(pa.table(result))
    if not isinstance(result, pa.RecordBatch):
        raise UsageError(
            f"The transform returned a {type(result).__name__}. With per: batch it must return "
            "a pyarrow RecordBatch or Table, a dict of columns, or None."
        )
    names = result.schema.names
    if len(set(names)) < len(names):
        raise UsageError(f'The transform returned two columns named "{max(names, key=names.count)}".')
    return canonicalize_batch(result)


def is_aligned(input_batch: pa.RecordBatch, output_batch: pa.RecordBatch) -> bool:
    """Determine whether output row `i` of a batch transform came from input row `i`.

    Args:
        input_batch: The transform's argument.
        output_batch: Its result.

    Returns:
        Whether the row counts are equal, and a column has passed through in the same buffers.
    """
    if input_batch.num_rows != output_batch.num_rows:
        return False
    return not _get_buffer_addresses(input_batch).isdisjoint(_get_buffer_addresses(output_batch))


def _get_buffer_addresses(batch: pa.RecordBatch) -> set[tuple[int, ...]]:
    return {
        (array.offset, *(buffer.address for buffer in array.buffers() if buffer))
        for array in batch.columns
        if array.null_count < len(array)
    }


def _convert_column(name: str, column: Any) -> Any:
    """Convert what `pa.table` cannot: arrays whose first axis is the rows, and lists of arrays."""
    if isinstance(column, list | tuple):
        return _convert_list(name, column)
    if not is_array(column):
        return column
    array = convert_to_numpy(column, (name,))
    if not array.ndim:
        raise UsageError(
            f'The transform returned a scalar for "{name}". Return an array with an item for each row.'
        )
    if not is_storable(array.dtype):
        is_text_or_time = array.ndim == 1 and array.dtype.kind not in "Ofc"
        return array.copy() if is_text_or_time else _convert_list(name, list(array))
    null_mask = np.ma.getmaskarray(array).ravel() if np.ma.isMaskedArray(array) else None
    # The function may reuse a writable buffer. A view of its input is read-only, and `is_aligned` needs it.
    data = np.array(array, order="C") if array.flags.writeable else np.asarray(array)
    items = to_arrow_array(data.ravel(), null_mask)
    return build_nested_lists(items, np.tile(np.array(array.shape[1:], np.int64), (len(array), 1)))


def _convert_list(name: str, values: Sequence[Any]) -> pa.Array:
    with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        return pa.array(values)
    return build_batch([{name: value} for value in values])[name]


def _to_record_batch(table: pa.Table) -> pa.RecordBatch:
    arrays = [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns
    ]
    return pa.RecordBatch.from_arrays(arrays, names=table.column_names)


@contextmanager
def _reject_on_unstorable_value() -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise RejectedRowError("the transform gave a value that cannot be stored", str(error)) from None


@contextmanager
def _reject_on_user_error() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise RejectedRowError(
            f"the transform raised {type(error).__name__}", f"The transform raised {describe_error(error)}"
        ) from None
