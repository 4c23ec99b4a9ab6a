"""Check that images, audio and video decode, and store their measurements."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import MissingExtraError, UsageError
from shardmill.format.display import escape_control_characters, format_cell
from shardmill.format.values import to_values
from shardmill.media.files import Measurements, MediaType, get_file_bytes
from shardmill.media.measure import get_measure_function
from shardmill.tasks.config.column_rule import ColumnRule
from shardmill.tasks.executors.executor import get_worker_core_count
from shardmill.tasks.validation.fields import get_field
from shardmill.tasks.validation.violations import RejectedRowError, Violation, Violations
from shardmill.threads import map_concurrently


class MediaCheck:
    """Applies the `image`, `audio`, `video` and `store` rules.

    Several columns may store a measurement under one name. Each row then gets its first non-null value.

    Args:
        rules: The `columns` setting.
    """

    def __init__(self, rules: Mapping[str, ColumnRule]) -> None:
        self._rules = {
            name: (rule, rule.media_type, get_measure_function(rule.media_type))
            for name, rule in rules.items()
            if rule.media_type
        }

    def __call__(self, batch: pa.RecordBatch, violations: Violations) -> pa.RecordBatch:
        """Decode every file.

        Args:
            batch: The rows.
            violations: Receives the rows whose files do not decode.

        Returns:
            The same rows, with a column for each stored measurement.

        Raises:
            UsageError: If such a column already exists.
        """
        new_columns: dict[str, list[pa.Array]] = {}
        for name, (rule, media_type, measure) in self._rules.items():
            measure_files = partial(_measure_files, measure)
            results = map_media_column(measure_files, media_type, name, get_field(batch, name), violations)
            for measurement, column in rule.store.items():
                if column in batch.schema.names:
                    raise UsageError(
                        f'Storing the {measurement} of "{name}" would replace the column "{column}". Give it '
                        f"another name: store: {{{measurement}: NAME}}"
                    )
                arrays = new_columns.setdefault(column, [])
                values = select_key(results, measurement)
                if any(value is not None for value in values):
                    arrays.append(pa.array(values))
        for column, arrays in new_columns.items():
            batch = batch.append_column(column, pc.coalesce(*arrays) if arrays else pa.nulls(batch.num_rows))
        return batch


def map_media_column(
    function: Callable[[Any], Any], media_type: MediaType, name: str, array: pa.Array, violations: Violations
) -> list[Any]:
    """Apply a decoding function to each row. Decoders release the GIL, so threads use the worker's cores.

    Args:
        function: Takes one row's value. An exception rejects the row as undecodable, unless it is a
            `RejectedRowError` with another reason.
        media_type: What the files should be, for messages.
        name: The column's name, for messages.
        array: Its values.
        violations: Receives the rows for which `function` raises. Rows that it already holds are skipped.

    Returns:
        The result for each row, or None for an invalid row.

    Raises:
        MissingExtraError: If the decoder is not installed.
    """
    values = to_values(array)

    def process_row(row_index: int) -> Any:
        if row_index in violations.by_row:
            return None
        try:
            return function(values[row_index])
        except MemoryError, MissingExtraError:
            raise
        except RejectedRowError as error:
            violations.by_row[row_index] = error.violation
        except Exception as error:  # The decoders' errors share no base class.
            cause = escape_control_characters(str(error)).rstrip(".")
            detail = f'"{name}" is {format_cell(array, row_index)}, and does not decode: {cause}.'
            violations.by_row[row_index] = Violation(f'"{name}" is no {media_type}', detail)
        return None

    return list(map_concurrently(process_row, range(len(values)), get_worker_core_count()))


def select_key(results: Any, key: str) -> Any:
    """Select one key of every dict in nested lists.

    Args:
        results: A dict, None, or a list of such values at any depth.
        key: The key.

    Returns:
        The same nesting, with each dict replaced by its value.
    """
    if isinstance(results, list):
        return [select_key(item, key) for item in results]
    return None if results is None else results[key]


def _measure_files(measure: Callable[[bytes], Measurements], value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return [_measure_files(measure, item) for item in value]
    data = get_file_bytes(value)
    if not isinstance(data, bytes):
        raise ValueError("it is not the bytes of a file")
    return measure(data)
