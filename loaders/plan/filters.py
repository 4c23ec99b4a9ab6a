"""Analyse and evaluate a user's pyarrow filter expression."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.acero as acero
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.errors import UsageError, format_suggestion
from shardmill.format.extension_numbers import standardize_batch, standardize_schema
from shardmill.format.types import map_leaves
from shardmill.format.values import conform_batch


def serialize_filter(expression: pc.Expression) -> bytes:
    """Serialize the complete expression. `str()` abbreviates long ones, so distinct filters can collide.

    Args:
        expression: The `filter` option.

    Returns:
        The pickled expression.

    Raises:
        UsageError: If pyarrow cannot serialize it.
    """
    try:
        return pickle.dumps(expression)
    except pa.ArrowException as error:
        raise UsageError(
            f"filter is {expression}, which cannot be serialized: {error}. Reference its columns by name."
        ) from None


def evaluate_filter(expression: pc.Expression, table: pa.Table) -> NDArray[np.bool_]:
    """Return the mask of matching rows. A null result is false, as in SQL.

    Args:
        expression: The `filter` option.
        table: Has every column that `expression` references.

    Raises:
        UsageError: If `expression` is not boolean.
    """
    schema = _promote_schema(table.schema)
    batches = [conform_batch(standardize_batch(batch), schema) for batch in table.to_batches()]
    source_options = acero.TableSourceNodeOptions(pa.Table.from_batches(batches, schema))
    source = acero.Declaration("table_source", source_options)
    projection = acero.Declaration("project", acero.ProjectNodeOptions([expression]), [source])
    mask = projection.to_table(use_threads=False).column(0)
    if mask.type != pa.bool_():
        raise UsageError(f"filter is {expression}, which returns {mask.type} and not true or false.")
    return np.asarray(mask.fill_null(False))


def find_referenced_columns(expression: pc.Expression, schema: pa.Schema) -> list[str]:
    """Return the columns without which `expression` fails. pyarrow has no function that lists them.

    Args:
        expression: The `filter` option.
        schema: All columns of the dataset.

    Raises:
        UsageError: If `expression` is not a boolean expression that is valid for `schema`.
    """
    if not isinstance(expression, pc.Expression):
        raise UsageError(
            f'filter is {expression!r}. Give a pyarrow expression, such as pc.field("score") > 0.3.'
        )
    error_message = _get_evaluation_error(expression, schema)
    if error_message:
        raise UsageError(f"filter is {expression}, but {_format_cause(error_message, schema)}")
    serialized = serialize_filter(expression)
    candidates = pa.schema(field for field in schema if field.name.encode() in serialized)
    return [
        name
        for index, name in enumerate(candidates.names)
        if _get_evaluation_error(expression, candidates.remove(index))
    ]


def _promote_schema(schema: pa.Schema) -> pa.Schema:
    """Replace the number types for which Arrow has no kernels."""
    fields = standardize_schema(schema)
    return pa.schema(field.with_type(map_leaves(field.type, _promote_float16)) for field in fields)


def _promote_float16(data_type: pa.DataType) -> pa.DataType:
    return pa.float32() if data_type == pa.float16() else data_type


def _get_evaluation_error(expression: pc.Expression, schema: pa.Schema) -> str | None:
    try:
        evaluate_filter(expression, pa.Table.from_batches([], schema))
    except pa.ArrowException as error:
        return str(error)
    return None


def _format_cause(error_message: str, schema: pa.Schema) -> str:
    first_line = error_message.split("\n")[0]
    if not first_line.startswith("No match for FieldRef"):
        return first_line
    column = first_line.partition("Name(")[2].partition(")")[0]
    if column not in schema.names:
        return f'there is no column "{column}". {format_suggestion(column, schema.names)}'
    field_reference = first_line.removeprefix("No match for ").partition(" in ")[0]
    return f"there is no field {field_reference}."
