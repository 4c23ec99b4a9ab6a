"""Check that appended rows match the types and element specs of the existing columns.

One bad shard then cannot turn a training job's tensor into a list, or its integers into JSON.
"""

from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from shardmill.errors import SchemaError
from shardmill.format.columns import Columns, ElementSpec
from shardmill.format.nested import get_items
from shardmill.format.type_union import unify_types
from shardmill.format.types import format_type, is_list, is_number, list_json_fields
from shardmill.tasks.config.row_settings import Allowance
from shardmill.tasks.validation.casts import cast_lossless
from shardmill.tasks.validation.fields import get_child, with_column
from shardmill.tasks.validation.format_1 import flatten_tensors
from shardmill.tasks.validation.masks import CastResult, Mask, get_list_lengths, mask_parent_lists, to_mask
from shardmill.tasks.validation.schema_changes import (
    AllowedChanges,
    format_allow_hint,
    is_compatible_change,
    relax_list_sizes,
)
from shardmill.tasks.validation.violations import Violations

_REASONS = {
    "type": "would change the column's type",
    "nulls": "would bring nulls into the column",
    "ragged": "would bring other lengths into the column",
}

_Mismatch = tuple[Allowance, Mask]
"""An allowance, and the rows that are valid only with it."""


class SchemaCompatibilityCheck:
    """Casts new rows to the types of a dataset's columns, and reports those that would change a column.

    Args:
        columns: The dataset's columns.
        allowed: The `allow` setting.
        flat_tensors: Whether the dataset stores tensors as format 1 did.
    """

    def __init__(self, columns: Columns, allowed: AllowedChanges, flat_tensors: bool) -> None:
        self._columns = columns
        self._allowed = allowed
        self._flat_tensors = flat_tensors

    def __call__(self, batch: pa.RecordBatch, violations: Violations) -> pa.RecordBatch:
        """Check every existing column.

        Args:
            batch: The new rows.
            violations: Receives the invalid rows.

        Returns:
            The same rows, in the dataset's types wherever no change is allowed.
        """
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        for field in self._columns.schema:
            if field.name in arrays:
                array = self._check_column(field, arrays[field.name], violations)
                if array is not arrays[field.name]:
                    batch = with_column(batch, field.name, array)
            elif self._columns.element_specs[field.name] is not None:
                self._check_column(field, pa.nulls(batch.num_rows), violations)
        return batch

    def _check_column(self, field: pa.Field, original: pa.Array, violations: Violations) -> pa.Array:
        element_spec = self._columns.element_specs[field.name]
        if self._flat_tensors:
            original = flatten_tensors(original, field.type)
        array, mismatches = self._cast_column(field, original, element_spec)
        for allowance, mask in mismatches:
            if mask.any() and not self._is_allowed(field.name, allowance):
                hint = format_allow_hint(field.name, [allowance], self._allowed)
                expectation = f"but {_format_expectation(allowance, field.type, element_spec)}. {hint}"
                violations.add_values(mask, field.name, original, _REASONS[allowance], expectation)
        return array

    def _cast_column(
        self, field: pa.Field, original: pa.Array, element_spec: ElementSpec
    ) -> tuple[pa.Array, list[_Mismatch]]:
        if original.type == field.type:
            return original, list(_iter_spec_mismatches(original, element_spec))
        # Two casts tell a wrong type from a wrong list length.
        relaxed, has_wrong_type = _cast_with_new_fields(original, relax_list_sizes(field.type), element_spec)
        array, has_wrong_length = _cast_with_new_fields(relaxed, field.type, element_spec)
        mismatches: list[_Mismatch] = [("type", has_wrong_type)]
        for allowance, mask in _iter_spec_mismatches(relaxed, element_spec):
            mismatches.append((allowance, mask & ~has_wrong_type))
        mismatches.append(("ragged", has_wrong_length & ~has_wrong_type))
        if self._is_allowed(field.name, "type") and has_wrong_type.any():
            for allowance, mask in _iter_retyped_spec_mismatches(original, element_spec):
                mismatches.append((allowance, mask & has_wrong_type))
            return original, mismatches
        if self._is_allowed(field.name, "ragged") and has_wrong_length.any():
            return relaxed, mismatches
        return array, mismatches

    def _is_allowed(self, name: str, allowance: Allowance) -> bool:
        return allowance in self._allowed.get(name, ())


def _cast_with_new_fields(array: pa.Array, data_type: pa.DataType, element_spec: ElementSpec) -> CastResult:
    """Accept new fields, unless there are so many that a dict in batches would become a list."""
    extended, is_invalid = cast_lossless(array, data_type, allow_new_fields=True)
    with suppress(SchemaError):
        unified_type = unify_types([data_type, extended.type], ())
        if is_compatible_change(data_type, unified_type, element_spec):
            # The cast added null fields to objects. As JSON, those would look as if the source had them.
            if _count_json_fields(unified_type) > _count_json_fields(extended.type):
                extended, _ = cast_lossless(array, unified_type)
            return extended, is_invalid
    return cast_lossless(array, data_type)


def _count_json_fields(data_type: pa.DataType) -> int:
    return len(list_json_fields([pa.field("", data_type)]))


def _iter_spec_mismatches(array: pa.Array, element_spec: ElementSpec) -> Iterator[_Mismatch]:
    if element_spec is None:
        return
    if array.null_count:
        yield "nulls", to_mask(array.is_null())
    if isinstance(element_spec, dict):
        for name, field_spec in element_spec.items():
            yield from _iter_spec_mismatches(get_child(array, name), field_spec)
    elif element_spec and is_list(array.type):
        yield "ragged", (get_list_lengths(array) != element_spec[0]) & to_mask(array.is_valid())
        for allowance, item_mask in _iter_spec_mismatches(get_items(array), element_spec[1:]):
            yield allowance, mask_parent_lists(array, item_mask)


def _iter_retyped_spec_mismatches(array: pa.Array, element_spec: ElementSpec) -> Iterator[_Mismatch]:
    """Check values of a new type, in those parts that batches can still hold as dicts and tensors."""
    if isinstance(element_spec, dict) and pa.types.is_struct(array.type):
        yield "nulls", to_mask(array.is_null())
        for name, field_spec in element_spec.items():
            yield from _iter_retyped_spec_mismatches(get_child(array, name), field_spec)
    elif element_spec is not None and _is_tensor_type(array.type, len(element_spec)):
        yield from _iter_spec_mismatches(array, element_spec)


def _is_tensor_type(data_type: pa.DataType, dimension_count: int) -> bool:
    """Return whether values are numbers or nulls inside `dimension_count` levels of lists."""
    if dimension_count and is_list(data_type):
        return _is_tensor_type(data_type.value_type, dimension_count - 1)
    return pa.types.is_null(data_type) or (dimension_count == 0 and is_number(data_type))


def _format_expectation(allowance: Allowance, data_type: pa.DataType, element_spec: ElementSpec) -> str:
    if allowance == "type":
        return f"the column is {format_type(data_type)}"
    if allowance == "nulls":
        return "the column has had no nulls, and batches rely on that"
    shape = f"the shape {element_spec}" if isinstance(element_spec, list) else "the same lengths"
    return f"every existing row has {shape}, and batches rely on that"
