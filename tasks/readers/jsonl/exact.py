"""The exact path, which parses JSON texts into Python values and accepts any input.

A text that the strict decoder rejects is parsed again separately, so it does not slow down the other rows.
"""

from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import pyarrow as pa

from shardmill.errors import BadShardError
from shardmill.format.json_text import (
    MAX_NESTING,
    NESTING_ERROR_ARGS,
    STRICT_DECODE_ERRORS,
    decode_strictly,
    is_too_deep,
)
from shardmill.format.types import MAX_FIELDS
from shardmill.garbage_collector import pause_garbage_collector
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.decode import InvalidValueError, decode_json
from shardmill.tasks.readers.inference import VARYING_KEYS_ADVICE, ColumnBuilder, collect_column_names
from shardmill.tasks.readers.rows import ReadOptions, Rows, make_columnless_batch

_PLACEHOLDER: dict[str, Any] = {}
"""The value of a text that is blank or invalid."""

_ZERO_RUN = bytes(32)
"""Fewer zero bytes invalidate one row. This many may replace an unknown number of rows."""

_JSON_TYPE_NAMES = {list: "an array", str: "a string", bool: "a boolean", int: "a number", float: "a number"}


def parse_texts(
    texts: list[bytes], first_position: int, previous_schema: pa.Schema, options: ReadOptions
) -> Iterator[Rows]:
    """Parse JSON objects into rows.

    Args:
        texts: Consecutive lines or array items. Blank ones are skipped, and invalid ones are rejected.
        first_position: The position of `texts[0]` in the shard.
        previous_schema: The schema that each batch only widens.
        options: The reader's options.

    Yields:
        Batches within the limits `BATCH_ROWS` and `BATCH_CELLS`.

    Raises:
        BadShardError: If a text contains a run of zero bytes, or there are too many distinct keys.
    """
    with pause_garbage_collector():
        rows = _try_parse_batch(texts, first_position, previous_schema, options)
    if rows is not None:
        if rows.read_count:
            yield rows
        return
    middle = len(texts) // 2
    for half, position in ((texts[:middle], first_position), (texts[middle:], first_position + middle)):
        for rows in parse_texts(half, position, previous_schema, options):
            previous_schema = rows.batch.schema
            yield rows


def _try_parse_batch(
    texts: list[bytes], first_position: int, previous_schema: pa.Schema, options: ReadOptions
) -> Rows | None:
    """Return None if `texts` has too many rows or cells for one batch."""
    if len(texts) > limits.BATCH_ROWS:
        return None
    values, errors, blank_indices = _decode_texts(texts)
    if any(_ZERO_RUN in texts[index] for index in errors):
        raise BadShardError(
            "it has a run of zero bytes instead of rows, which indicates an incomplete download. Download or "
            "write it again."
        )
    positions: Sequence[int] = range(first_position, first_position + len(texts))
    if errors or blank_indices:
        is_row = bytearray(b"\1") * len(texts)
        for index in (*errors, *blank_indices):
            is_row[index] = 0
        values = list(compress(values, is_row))
        positions = list(compress(positions, is_row))

    names = [] if options.as_values else collect_column_names(values)
    if options.required_columns and len({*previous_schema.names, *names}) > MAX_FIELDS:
        names = [name for name in names if name in options.required_columns]
        values = [{name: row[name] for name in names if name in row} for row in values]
        previous_schema = pa.schema(
            field for field in previous_schema if field.name in options.required_columns
        )
    column_count = len({*previous_schema.names, *names})
    if column_count * len(values) > limits.BATCH_CELLS:
        limits.validate_field_count(values, column_count, VARYING_KEYS_ADVICE)
        return None

    def get_raw_record(position: int) -> bytes:
        return texts[position - first_position].removesuffix(b"\r")

    rejects = []
    for index in sorted(errors):
        position = first_position + index
        rejects.append(errors[index].to_reject(position, get_raw_record(position)))
    read_count = len(texts) - len(blank_indices)
    if options.as_values:
        return Rows(
            make_columnless_batch(len(values)), positions, get_raw_record, read_count, rejects, values
        )
    builder = ColumnBuilder(is_parsed_json=True, json_names=options.json_names)
    batch = builder.build_batch(values, previous_schema, names)
    return Rows(batch, positions, get_raw_record, read_count, rejects)


def _decode_texts(texts: list[bytes]) -> tuple[list[Any], dict[int, InvalidValueError], list[int]]:
    """Return one value for each text, the errors by index, and the indices of the blank texts."""
    values: list[Any] = []
    errors: dict[int, InvalidValueError] = {}
    blank_indices: list[int] = []
    remaining_texts = iter(texts)
    while len(values) < len(texts):
        try:
            values.extend(map(decode_strictly, remaining_texts))  # Keeps the values before an exception.
        except STRICT_DECODE_ERRORS:
            index = len(values)
            values.append(_PLACEHOLDER)
            if not texts[index].removeprefix(BOM_UTF8).strip():
                blank_indices.append(index)
                continue
            try:
                values[index] = decode_json(texts[index])
            except InvalidValueError as error:
                errors[index] = InvalidValueError(error.reason, error.detail)  # Drops the traceback.
    if set(map(type, values)) != {dict}:
        for index, value in enumerate(values):
            if type(value) is not dict:
                errors[index] = _create_non_object_error(value)
    if max(map(len, texts), default=0) > 2 * MAX_NESTING and is_too_deep(values):
        for index, value in enumerate(values):
            if is_too_deep([value]):
                errors[index] = InvalidValueError(*NESTING_ERROR_ARGS)
    return values, errors, blank_indices


def _create_non_object_error(value: Any) -> InvalidValueError:
    if type(value) is list:
        advice = "If the file is one array, give it a name that ends in .json."
    else:
        advice = 'Wrap it, as in {"value": ...}.'
    type_name = _JSON_TYPE_NAMES.get(type(value), "null")
    detail = f"it is {type_name}, but each row must be an object. {advice}"
    return InvalidValueError("not a JSON object", detail)
