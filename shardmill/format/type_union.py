"""Compute the one type that represents values that were written with several types.

The union never changes a value. If no Arrow type represents all values exactly, it is `JSON`: each value is
stored as JSON text and is read back as written. A JSON field may be inside structs, but not inside a list:
there the entire list becomes JSON, unless it also contains a type that JSON lacks.
"""

from collections.abc import Collection, Sequence

import pyarrow as pa

from shardmill.errors import SchemaError
from shardmill.format.types import (
    COMPLEX64_TYPE,
    COMPLEX128_TYPE,
    JSON,
    MAX_FIELDS,
    FieldPath,
    Nesting,
    canonicalize_time_zone,
    contains_json,
    format_type,
    is_complex,
    is_float,
    is_json_compatible,
    is_list,
    is_number,
)

_TIME_UNITS = ("s", "ms", "us", "ns")
_MAX_DECIMAL128_PRECISION = 38
_MAX_DECIMAL256_PRECISION = 76


def unify_types(
    data_types: Sequence[pa.DataType],
    path: FieldPath,
    wide_paths: Collection[FieldPath] = (),
    nesting: Nesting = Nesting.TOP_LEVEL,
) -> pa.DataType:
    """Compute the union of the types of one field.

    Args:
        data_types: The field's type in each set of rows.
        path: The field's path.
        wide_paths: The fields that contain an integer too large for float64, or a timestamp outside the range
            of nanoseconds.
        nesting: The containers that enclose the field.

    Returns:
        A type that represents every value exactly.

    Raises:
        SchemaError: If there is no such type.
    """
    distinct_types = list(
        dict.fromkeys(data_type for data_type in data_types if not pa.types.is_null(data_type))
    )
    if len(distinct_types) <= 1:
        return distinct_types[0] if distinct_types else pa.null()
    union_type = _unify_without_json(distinct_types, path, wide_paths, nesting)
    if union_type is not None:
        return union_type
    if all(map(is_json_compatible, distinct_types)):
        return JSON
    first_name, second_name = map(format_type, distinct_types[:2])
    raise SchemaError(
        f'"{".".join(path)}" is {first_name} in some rows and {second_name} in others, '
        "and no type holds both exactly. Declare a type for the column, or convert it in a transform."
    )


def group_fields(parents: Sequence[pa.Schema | pa.StructType]) -> dict[str, list[pa.DataType]]:
    """Group fields by name.

    Args:
        parents: Schemas or struct types.

    Returns:
        The types that each name has, with the names in order of first appearance.
    """
    types_by_name: dict[str, list[pa.DataType]] = {}
    for parent in parents:
        for field in parent:
            types_by_name.setdefault(field.name, []).append(field.type)
    return types_by_name


def _unify_without_json(
    data_types: list[pa.DataType], path: FieldPath, wide_paths: Collection[FieldPath], nesting: Nesting
) -> pa.DataType | None:
    """Return the union if it is not `JSON` itself, or else None."""
    if all(map(pa.types.is_struct, data_types)):
        return _unify_structs(data_types, path, wide_paths, nesting.enter_object())
    if all(map(is_list, data_types)):
        return _unify_lists(data_types, path, wide_paths, nesting)
    if all(map(pa.types.is_map, data_types)):
        key_type = unify_types([data_type.key_type for data_type in data_types], path, [path])
        item_type = unify_types([data_type.item_type for data_type in data_types], path, [path])
        return None if contains_json(key_type) else pa.map_(key_type, item_type)
    if all(map(is_number, data_types)) and pa.bool_() not in data_types:
        return _unify_numbers(data_types, path in wide_paths, nesting)
    if all(map(pa.types.is_timestamp, data_types)):
        return _unify_timestamps(data_types, path in wide_paths)
    if all(map(pa.types.is_decimal, data_types)):
        return _unify_decimals(data_types)
    if all(
        pa.types.is_binary(data_type) or pa.types.is_fixed_size_binary(data_type) for data_type in data_types
    ):
        return pa.binary()
    return None


def _unify_structs(
    data_types: list[pa.DataType], path: FieldPath, wide_paths: Collection[FieldPath], field_nesting: Nesting
) -> pa.DataType | None:
    types_by_name = group_fields(data_types)
    field_counts = [data_type.num_fields for data_type in data_types]
    if field_nesting is Nesting.IN_LIST_OBJECT and min(field_counts) < len(types_by_name):
        return None
    if all(map(is_json_compatible, data_types)) and _has_dynamic_keys(field_counts, len(types_by_name)):
        return None
    return pa.struct(
        {
            name: unify_types(field_types, (*path, name), wide_paths, field_nesting)
            for name, field_types in types_by_name.items()
        }
    )


def _has_dynamic_keys(key_counts: Sequence[int], distinct_key_count: int) -> bool:
    """Return whether objects' keys are data, as opposed to the fields of a record that has gained a few.

    Such a record has one variant with all keys, and none with fewer than half of them.
    """
    return (
        distinct_key_count > MAX_FIELDS
        or max(key_counts) < distinct_key_count
        or 2 * min(key_counts) < distinct_key_count
    )


def _unify_lists(
    data_types: list[pa.DataType], path: FieldPath, wide_paths: Collection[FieldPath], nesting: Nesting
) -> pa.DataType | None:
    item_nesting = nesting.enter_list() if all(map(is_json_compatible, data_types)) else Nesting.NO_JSON
    item_type = unify_types(
        [data_type.value_type for data_type in data_types], path, wide_paths, item_nesting
    )
    if contains_json(item_type) and item_nesting is not Nesting.NO_JSON:
        return None
    return pa.list_(item_type)


def _unify_numbers(data_types: list[pa.DataType], is_wide: bool, nesting: Nesting) -> pa.DataType | None:
    if any(map(is_complex, data_types)):
        component_types = {COMPLEX64_TYPE: pa.float32(), COMPLEX128_TYPE: pa.float64()}
        real_types = [component_types.get(data_type, data_type) for data_type in data_types]
        component_type = _unify_numbers(real_types, is_wide, nesting)
        if component_type is None:
            return None
        return COMPLEX64_TYPE if component_type == pa.float32() else COMPLEX128_TYPE
    if all(map(is_float, data_types)):
        # Neither of the two 16-bit types represents all values of the other.
        return pa.float64() if pa.float64() in data_types else pa.float32()
    if any(map(is_float, data_types)):
        return None if is_wide or nesting is Nesting.IN_LIST_OBJECT else pa.float64()
    if all(map(pa.types.is_unsigned_integer, data_types)):
        return max(data_types, key=lambda data_type: data_type.bit_width)
    bit_width = max(map(_get_signed_bit_width, data_types))
    if bit_width > 64 and is_wide:
        return None
    return pa.type_for_alias(f"int{min(bit_width, 64)}")


def _get_signed_bit_width(integer_type: pa.DataType) -> int:
    """Return the width of the narrowest signed type that has the range of `integer_type`."""
    bit_width: int = integer_type.bit_width
    return 2 * bit_width if pa.types.is_unsigned_integer(integer_type) else bit_width


def _unify_timestamps(data_types: list[pa.DataType], is_wide: bool) -> pa.DataType | None:
    unit = max((data_type.unit for data_type in data_types), key=_TIME_UNITS.index)
    time_zones = {data_type.tz for data_type in data_types}
    if len(time_zones) > 1:
        time_zones = {time_zone and canonicalize_time_zone(time_zone) for time_zone in time_zones}
    if len(time_zones) > 1 or (unit == "ns" and is_wide):
        return None
    return pa.timestamp(unit, time_zones.pop())


def _unify_decimals(data_types: list[pa.DataType]) -> pa.DataType | None:
    scale = max(data_type.scale for data_type in data_types)
    precision = scale + max(data_type.precision - data_type.scale for data_type in data_types)
    if precision <= _MAX_DECIMAL128_PRECISION:
        return pa.decimal128(precision, scale)
    if precision <= _MAX_DECIMAL256_PRECISION:
        return pa.decimal256(precision, scale)
    return None
