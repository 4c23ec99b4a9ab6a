"""Apply the rules of the `columns` setting. Each is a function from a column to the mask of its invalid rows.

A null violates only `required`. A value that a rule does not apply to, such as a string under `min`, violates
that rule.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import format_suggestion
from shardmill.format.display import format_value
from shardmill.format.nested import get_items
from shardmill.format.types import JSON, is_list
from shardmill.format.values import build_json_array, to_values
from shardmill.offsets import compute_prefix_sums
from shardmill.tasks.config.column_rule import ColumnRule
from shardmill.tasks.config.type_names import parse_type
from shardmill.tasks.validation.casts import cast_lossless, infer_array
from shardmill.tasks.validation.fields import get_field, iter_field_names, resolve_field_path, with_field
from shardmill.tasks.validation.masks import Mask, get_list_lengths, make_mask, mask_parent_lists, to_mask
from shardmill.tasks.validation.numbers import (
    is_numeric,
    mask_disallowed_numbers,
    mask_non_finite,
    mask_out_of_range,
)
from shardmill.tasks.validation.violations import Violations

_MaskFunction = Callable[[pa.Array], Mask]

_MAX_DECIMAL_DIGITS = 76
_MAX_DECIMAL = 10**_MAX_DECIMAL_DIGITS - 1


class _Constraint(NamedTuple):
    reason: str
    expectation: str
    mask_invalid: _MaskFunction


class ColumnRuleCheck:
    """Applies the rules of one column.

    Args:
        name: The column's dotted name.
        rule: Its entry in the `columns` setting.
    """

    def __init__(self, name: str, rule: ColumnRule) -> None:
        self._name = name
        self._rule = rule
        self._data_type = parse_type(rule.type) if rule.type else None
        self._constraints = list(_iter_constraints(rule))

    def __call__(self, batch: pa.RecordBatch, violations: Violations) -> pa.RecordBatch:
        """Check the column.

        Args:
            batch: The rows.
            violations: Receives the invalid rows.

        Returns:
            The same rows, with the column cast to its declared type.
        """
        name = self._name
        original = get_field(batch, name)
        if self._rule.required and original.null_count:
            self._report_nulls(batch, original, violations)
        array = original
        if self._data_type is not None:
            array, is_invalid = cast_lossless(original, self._data_type, allow_rounding=True)
            expectation = f"but the column is declared as {self._rule.type}."
            violations.add_values(is_invalid, name, original, f"is no {self._rule.type}", expectation)
            batch = with_field(batch, name, array)
        for reason, expectation, mask_invalid in self._constraints:
            violations.add_values(mask_invalid(array), name, original, reason, f"but {expectation}.")
        return batch

    def _report_nulls(self, batch: pa.RecordBatch, array: pa.Array, violations: Violations) -> None:
        detail = f'"{self._name}" is missing or null, but it is required.'
        if resolve_field_path(self._name, batch.schema.names) is None:
            detail += f" {format_suggestion(self._name, iter_field_names(batch.schema))}"
        violations.add_rows(to_mask(array.is_null()), f'"{self._name}" is missing', lambda _: detail)


def _iter_constraints(rule: ColumnRule) -> Iterator[_Constraint]:
    if rule.finite:
        yield _Constraint("is not finite", "it must hold finite numbers", _apply_to_numbers(mask_non_finite))
    if rule.min is not None or rule.max is not None:
        yield _Constraint(
            "is out of range",
            f"its numbers must be {_format_range(rule.min, rule.max)}",
            _apply_to_numbers(partial(mask_out_of_range, minimum=rule.min, maximum=rule.max)),
        )
    if rule.values is not None:
        yield _Constraint(
            "is not an allowed value",
            f"it must be one of {format_value(rule.values)}",
            _apply_to_items(partial(_mask_disallowed, allowed_values=rule.values)),
        )
    if rule.pattern is not None:
        yield _Constraint(
            "does not match the pattern",
            f"it must match {rule.pattern}",
            _apply_to_items(partial(_mask_unmatched, pattern=rule.pattern)),
        )
    for minimum, maximum in ((rule.length, rule.length), (rule.min_length, rule.max_length)):
        if minimum is not None or maximum is not None:
            yield _Constraint(
                "has the wrong length",
                f"its length must be {_format_range(minimum, maximum)}",
                _apply_to_values(partial(_mask_wrong_length, minimum=minimum, maximum=maximum)),
            )
    if rule.shape is not None:
        yield _Constraint(
            "has the wrong shape",
            f"its shape must be {format_value(rule.shape)}",
            _build_shape_function(rule.shape),
        )


def _format_range(minimum: float | None, maximum: float | None) -> str:
    if minimum is None:
        return f"at most {maximum}"
    if maximum is None:
        return f"at least {minimum}"
    return str(minimum) if minimum == maximum else f"from {minimum} to {maximum}"


def _apply_to_values(mask_invalid: _MaskFunction) -> _MaskFunction:
    """Wrap `mask_invalid` so that it skips nulls, and gets a JSON column's values one type at a time."""

    def mask_values(array: pa.Array) -> Mask:
        is_invalid = make_mask(len(array))
        if array.type == JSON:
            for row_indices, typed_array in _group_by_type(to_values(array)):
                is_invalid[row_indices] = mask_invalid(typed_array)
        elif array.null_count < len(array):
            is_invalid = mask_invalid(array)
            if array.null_count:
                is_invalid = is_invalid & to_mask(array.is_valid())
        return is_invalid

    return mask_values


def _apply_to_items(mask_invalid: _MaskFunction) -> _MaskFunction:
    """Wrap `mask_invalid` as `_apply_to_values` does. A list is invalid if any of its items is."""

    @_apply_to_values
    def mask_items(array: pa.Array) -> Mask:
        if is_list(array.type):
            return mask_parent_lists(array, mask_items(get_items(array)))
        return mask_invalid(array)

    return mask_items


def _apply_to_numbers(mask_invalid: _MaskFunction) -> _MaskFunction:
    """Wrap `mask_invalid` as `_apply_to_items` does. Any item that is not a number is invalid."""

    @_apply_to_items
    def mask_numbers(array: pa.Array) -> Mask:
        return mask_invalid(array) if _has_numbers(array) else make_mask(len(array), True)

    return mask_numbers


def _group_by_type(values: list[Any]) -> Iterator[tuple[list[int], pa.Array]]:
    """Yield the row indices of the non-null JSON values of each type, and those values as an array."""
    groups: dict[object, list[int]] = defaultdict(list)
    for row_index, value in enumerate(values):
        if type(value) is int and value.bit_length() > 63:
            groups["big integer"].append(row_index)
        elif value is not None:
            groups[type(value)].append(row_index)
    for group_type, row_indices in groups.items():
        yield row_indices, _build_group_array(group_type, [values[index] for index in row_indices])


def _build_group_array(group_type: object, values: list[Any]) -> pa.Array:
    if group_type == "big integer":
        clamped = [max(-_MAX_DECIMAL, min(_MAX_DECIMAL, value)) for value in values]
        return pa.array(clamped, pa.decimal256(_MAX_DECIMAL_DIGITS))
    array = infer_array(values)
    if array.type == JSON and group_type is list:
        offsets = compute_prefix_sums(list(map(len, values))).astype(np.int32)
        items = build_json_array([item for value in values for item in value])
        return pa.ListArray.from_arrays(offsets, items)
    return array


def _has_numbers(array: pa.Array) -> bool:
    return is_numeric(array.type) or pa.types.is_decimal(array.type)


def _mask_disallowed(array: pa.Array, allowed_values: list[Any]) -> Mask:
    if _has_numbers(array):
        numbers = [value for value in allowed_values if type(value) in (int, float)]
        return mask_disallowed_numbers(array, numbers)
    python_type = {pa.string(): str, pa.bool_(): bool}.get(array.type)
    if python_type is None:
        return make_mask(len(array), True)
    value_set = pa.array([value for value in allowed_values if type(value) is python_type], array.type)
    return ~to_mask(pc.is_in(array, value_set))


def _mask_unmatched(array: pa.Array, pattern: str) -> Mask:
    if array.type != pa.string():
        return make_mask(len(array), True)
    return ~to_mask(pc.match_substring_regex(array, rf"\A(?:{pattern})\z"))


def _mask_wrong_length(array: pa.Array, minimum: int | None, maximum: int | None) -> Mask:
    if is_list(array.type):
        lengths = pc.list_value_length(array)
    elif array.type == pa.string():
        lengths = pc.utf8_length(array)
    elif array.type == pa.binary() or pa.types.is_fixed_size_binary(array.type):
        lengths = pc.binary_length(array)
    else:
        return make_mask(len(array), True)
    return mask_out_of_range(lengths, minimum, maximum)


def _build_shape_function(shape: Sequence[int | None]) -> _MaskFunction:
    @_apply_to_values
    def mask_wrong_shape(array: pa.Array) -> Mask:
        if not shape or not is_list(array.type):
            return make_mask(len(array), bool(shape) or is_list(array.type))
        items = get_items(array)
        is_item_invalid = _build_shape_function(shape[1:])(items) | to_mask(items.is_null())
        is_invalid = mask_parent_lists(array, is_item_invalid)
        if shape[0] is not None:
            is_invalid |= get_list_lengths(array) != shape[0]
        return is_invalid

    return mask_wrong_shape
