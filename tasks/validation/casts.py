"""Cast values to another type without changing any of them, for declared types and for appends.

A number is valid in any numeric type that represents it exactly: 3.0 is a valid int8, and 300 is not. Strings
are never parsed, and no other value becomes a string.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.format.nested import get_items, replace_fields, replace_items
from shardmill.format.types import JSON, MAX_FIELDS, contains_json, is_json_compatible, is_list
from shardmill.format.values import build_json_array, conform_array, insert_nulls, to_values
from shardmill.offsets import compute_prefix_sums
from shardmill.tasks.readers.inference import build_batch, collect_column_names
from shardmill.tasks.validation.masks import (
    CastResult,
    Mask,
    get_list_lengths,
    make_mask,
    mask_parent_lists,
    to_mask,
)
from shardmill.tasks.validation.numbers import cast_numbers, cast_python_numbers, is_numeric

_CATEGORY_PREDICATES = (
    pa.types.is_date,
    pa.types.is_time,
    pa.types.is_duration,
    pa.types.is_decimal,
    pa.types.is_map,
)


def cast_lossless(
    array: pa.Array, data_type: pa.DataType, *, allow_rounding: bool = False, allow_new_fields: bool = False
) -> CastResult:
    """Cast each row that `data_type` can represent exactly.

    Args:
        array: The values.
        data_type: The target type.
        allow_rounding: Whether a float may be rounded to the nearest value of a narrower float type.
        allow_new_fields: Whether objects may have more fields than `data_type`, and its untyped parts may
            take any type. Objects inside lists are then left unchanged, whatever they hold.

    Returns:
        The cast values, and the mask of the rows that cannot be cast.
    """
    return _Caster(allow_rounding, allow_new_fields).cast_array(array, data_type)


def is_untyped(data_type: pa.DataType) -> bool:
    """Classify a type.

    Args:
        data_type: Any type.

    Returns:
        Whether it is the type of a column that has had only nulls or empty lists.
    """
    return is_untyped(data_type.value_type) if is_list(data_type) else bool(pa.types.is_null(data_type))


def is_object_list(data_type: pa.DataType) -> bool:
    """Classify a type.

    Args:
        data_type: Any type.

    Returns:
        Whether it is a list of structs at any depth, such as a chat, that could be stored as JSON.
    """
    if not is_list(data_type):
        return False
    if pa.types.is_struct(data_type.value_type):
        return is_json_compatible(data_type.value_type)
    return is_object_list(data_type.value_type)


def infer_array(values: list[Any]) -> pa.Array:
    """Infer a column's type as a reader does.

    Args:
        values: Python values.

    Returns:
        The values, in the inferred type.
    """
    return build_batch([{"value": value} for value in values])[0] if values else pa.nulls(0)


@dataclass(frozen=True)
class _Caster:
    allow_rounding: bool
    allow_new_fields: bool

    def cast_array(self, array: pa.Array, target_type: pa.DataType) -> CastResult:
        source_type = array.type
        row_count = len(array)
        if source_type == target_type or (self.allow_new_fields and is_untyped(target_type)):
            return array, make_mask(row_count)
        if array.null_count == row_count:
            return pa.nulls(row_count, target_type), make_mask(row_count)
        if source_type == JSON:
            return self._cast_json(to_values(array), target_type)
        if self.allow_new_fields and is_object_list(target_type) and is_object_list(source_type):
            return array, make_mask(row_count)
        if target_type == JSON and is_json_compatible(source_type):
            return conform_array(array, JSON), make_mask(row_count)
        if is_list(source_type) and is_list(target_type):
            items = self.cast_array(get_items(array), target_type.value_type)
            return _build_lists(get_list_lengths(array), to_mask(array.is_null()), items, target_type)
        are_maps = pa.types.is_map(source_type) and pa.types.is_map(target_type)
        if are_maps and source_type.key_type == target_type.key_type:
            return self._cast_maps(array, target_type)
        if pa.types.is_struct(source_type) and pa.types.is_struct(target_type):
            return self._cast_structs(array, target_type)
        if is_numeric(source_type) and is_numeric(target_type):
            return cast_numbers(array, target_type, self.allow_rounding)
        category = _get_category(source_type)
        if category is not None and category == _get_category(target_type):
            return _cast_with_arrow(array, target_type)
        return _reject_all(array, target_type)

    def _cast_maps(self, array: pa.Array, target_type: pa.MapType) -> CastResult:
        entries, is_entry_invalid = self.cast_array(get_items(array), target_type.field(0).type)
        entry_lists = replace_items(array, entries, pa.list_(entries.type))
        keys, items = entries.flatten()
        map_type = pa.map_(keys.type, items.type)
        entries = replace_fields(entries, [keys, items], map_type.field(0).type)
        return replace_items(array, entries, map_type), mask_parent_lists(entry_lists, is_entry_invalid)

    def _cast_structs(self, array: pa.Array, target_type: pa.StructType) -> CastResult:
        children = dict(zip(array.type.names, array.flatten(), strict=True))
        fields = {
            name: self.cast_array(children.get(name, pa.nulls(len(array))), field_type)
            for name, field_type in _get_field_types(target_type, array.type.names).items()
        }
        return self._build_structs(to_mask(array.is_null()), fields, target_type)

    def _cast_json(self, values: list[Any], target_type: pa.DataType) -> CastResult:
        """Cast the parsed values of a JSON column, each of which may have another type."""
        if target_type == JSON:
            return build_json_array(values), make_mask(len(values))
        if self.allow_new_fields and is_untyped(target_type):
            return infer_array(values), make_mask(len(values))
        if self.allow_new_fields and is_object_list(target_type):
            return _infer_object_lists(values, target_type)
        python_types = _get_python_types(target_type)
        candidates = [value if type(value) in python_types else None for value in values]
        null_mask = np.array([value is None for value in candidates], np.bool_)
        if is_list(target_type):
            array, is_invalid = self._cast_json_lists(candidates, null_mask, target_type)
        elif pa.types.is_struct(target_type):
            objects = [value or {} for value in candidates]
            array, is_invalid = self._cast_json_objects(objects, null_mask, target_type)
        elif is_numeric(target_type):
            array, is_invalid = cast_python_numbers(candidates, target_type, self.allow_rounding)
        else:
            array = pa.array(candidates, target_type)
            is_invalid = make_mask(len(values))
        has_other_type = null_mask & np.array([value is not None for value in values], np.bool_)
        return array, is_invalid | has_other_type

    def _cast_json_lists(self, lists: list[Any], null_mask: Mask, target_type: pa.DataType) -> CastResult:
        items = self._cast_json([item for value in lists for item in value or ()], target_type.value_type)
        lengths = np.array([len(value or ()) for value in lists], int)
        return _build_lists(lengths, null_mask, items, target_type)

    def _cast_json_objects(
        self, objects: list[dict[str, Any]], null_mask: Mask, target_type: pa.StructType
    ) -> CastResult:
        # Each field costs a pass over all rows, which is too slow for an unbounded set of keys.
        names = collect_column_names(objects)
        can_add_fields = self.allow_new_fields and len(names) <= MAX_FIELDS
        field_types = _get_field_types(target_type, names if can_add_fields else [])
        fields = {
            name: self._cast_json([row.get(name) for row in objects], field_type)
            for name, field_type in field_types.items()
        }
        array, is_invalid = self._build_structs(null_mask, fields, target_type)
        has_extra_key = [
            any(key not in field_types and row[key] is not None for key in row) for row in objects
        ]
        return array, is_invalid | np.array(has_extra_key, np.bool_)

    def _build_structs(
        self, null_mask: Mask, fields: dict[str, CastResult], target_type: pa.StructType
    ) -> CastResult:
        is_invalid = make_mask(len(null_mask))
        for _, is_field_invalid in fields.values():
            is_invalid |= is_field_invalid
        names = list(fields) if self.allow_new_fields else target_type.names
        if not names:
            return pa.array([None if is_null else {} for is_null in null_mask], target_type), is_invalid
        children = [fields[name][0] for name in names]
        return pa.StructArray.from_arrays(children, names, mask=pa.array(null_mask)), is_invalid


def _reject_all(array: pa.Array, target_type: pa.DataType) -> CastResult:
    return pa.nulls(len(array), target_type), to_mask(array.is_valid())


def _infer_object_lists(values: list[Any], target_type: pa.DataType) -> CastResult:
    is_invalid = [not _has_same_nesting(value, target_type) for value in values]
    valid_values = [None if invalid else value for value, invalid in zip(values, is_invalid, strict=True)]
    return infer_array(valid_values), np.array(is_invalid, np.bool_)


def _has_same_nesting(value: Any, data_type: pa.DataType) -> bool:
    """Return whether `value` has a list wherever `data_type` has one, and objects below them."""
    if value is None:
        return True
    if not is_list(data_type):
        return isinstance(value, dict)
    return isinstance(value, list) and all(_has_same_nesting(item, data_type.value_type) for item in value)


def _get_field_types(struct_type: pa.StructType, names: list[str]) -> dict[str, pa.DataType]:
    """Return the fields of `struct_type`, followed by those of `names` that it lacks, with the null type."""
    field_types = {field.name: field.type for field in struct_type}
    return field_types | {name: pa.null() for name in names if name not in field_types}


def _build_lists(
    lengths: Any, null_mask: Mask, cast_items: CastResult, target_type: pa.DataType
) -> CastResult:
    items, is_item_invalid = cast_items
    if contains_json(items.type) and is_json_compatible(items.type):  # The entire list would become JSON.
        items, is_item_invalid = _reject_all(items, target_type.value_type)
    offsets = compute_prefix_sums(lengths).astype(np.int32)
    lists = pa.ListArray.from_arrays(offsets, items, mask=pa.array(null_mask) if null_mask.any() else None)
    is_invalid = mask_parent_lists(lists, is_item_invalid)
    if not pa.types.is_fixed_size_list(target_type):
        return lists, is_invalid
    has_target_size = ~null_mask & (lengths == target_type.list_size)
    if has_target_size.all():
        return _build_fixed_size_lists(items, len(lists), target_type.list_size), is_invalid
    items = items.filter(np.repeat(has_target_size, lengths))
    lists = _build_fixed_size_lists(items, has_target_size.sum(), target_type.list_size)
    return insert_nulls(lists, has_target_size), is_invalid | ~(has_target_size | null_mask)


def _build_fixed_size_lists(items: pa.Array, row_count: int, list_size: int) -> pa.Array:
    return pa.Array.from_buffers(pa.list_(items.type, list_size), row_count, [None], children=[items])


def _cast_with_arrow(array: pa.Array, target_type: pa.DataType) -> CastResult:
    """Arrow's safe cast fails for an entire array, so bisect it to isolate the invalid rows."""
    try:
        result = array.cast(target_type)
        if result.cast(array.type).equals(array):
            return result, make_mask(len(array))
    except pa.ArrowNotImplementedError:
        return _reject_all(array, target_type)
    except pa.ArrowInvalid:
        pass
    if len(array) == 1:
        return _reject_all(array, target_type)
    middle = len(array) // 2
    left, is_left_invalid = _cast_with_arrow(array[:middle], target_type)
    right, is_right_invalid = _cast_with_arrow(array[middle:], target_type)
    return pa.concat_arrays([left, right]), np.concatenate([is_left_invalid, is_right_invalid])


def _get_category(data_type: pa.DataType) -> object:
    """Types of one category give a value the same meaning, and differ only in their range and precision."""
    if pa.types.is_timestamp(data_type):
        return "instant" if data_type.tz else "local time"
    if pa.types.is_binary(data_type) or pa.types.is_fixed_size_binary(data_type):
        return "bytes"
    return next((predicate for predicate in _CATEGORY_PREDICATES if predicate(data_type)), None)


def _get_python_types(data_type: pa.DataType) -> tuple[type, ...]:
    """Return the types of the parsed JSON values that may be cast to `data_type`."""
    if is_numeric(data_type):
        return int, float
    if is_list(data_type):
        return (list,)
    if pa.types.is_struct(data_type):
        return (dict,)
    return {pa.string(): (str,), pa.bool_(): (bool,)}.get(data_type, ())
