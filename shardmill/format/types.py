"""The Arrow types that a dataset stores, and predicates on them."""

import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto

import pyarrow as pa

from shardmill.errors import BadShardError
from shardmill.format.nested import iter_leaf_types

JSON = pa.json_()

# Arrow has no types for these numbers. Its canonical opaque type needs no registration in a reader's process.
BFLOAT16_TYPE = pa.opaque(pa.binary(2), "bfloat16", "shardmill")
COMPLEX64_TYPE = pa.opaque(pa.binary(8), "complex64", "shardmill")
COMPLEX128_TYPE = pa.opaque(pa.binary(16), "complex128", "shardmill")
EXTENSION_NUMBERS = (BFLOAT16_TYPE, COMPLEX64_TYPE, COMPLEX128_TYPE)

FieldPath = tuple[str, ...]
"""A column's name, followed by the names of the struct fields that lead to a value. Lists add no name."""

MAX_EXACT_INTEGER = 2**53
"""float64 represents every integer up to this magnitude."""

MAX_FIELDS = 1024
"""An object with more keys than this is stored as JSON, not as a struct."""

MAX_COLUMNS = 10_000

_UTC_PATTERN = re.compile(r"(?i)((Etc/)?(UTC|UCT|GMT0?|Greenwich|Universal|Zulu)|Z)?([-+]00?(:?00)?)?")
_UTC_OFFSET_PATTERN = re.compile(r"([-+](?:[01]\d|2[0-3]))(?::?([0-5]\d))?")


class Nesting(Enum):
    """The containers that enclose a value, which decide how its type may be widened.

    An object inside a list must be read back exactly as it was written. Elsewhere, an object may gain null
    fields, and an integer among floats may become a float.
    """

    TOP_LEVEL = auto()
    IN_LIST = auto()
    IN_LIST_OBJECT = auto()
    NO_JSON = auto()
    """In a list that also contains bytes or timestamps, which JSON cannot represent."""

    def enter_list(self) -> Nesting:
        """Descend into a list that has this nesting.

        Returns:
            The nesting of its items.
        """
        return Nesting.IN_LIST if self is Nesting.TOP_LEVEL else self

    def enter_object(self) -> Nesting:
        """Descend into an object that has this nesting.

        Returns:
            The nesting of its fields.
        """
        return Nesting.IN_LIST_OBJECT if self is Nesting.IN_LIST else self


def validate_column_count(column_count: int, advice: str) -> None:
    """Check a shard's number of columns.

    Args:
        column_count: The number of columns.
        advice: A sentence that says how to reduce it.

    Raises:
        BadShardError: If `column_count` exceeds `MAX_COLUMNS`.
    """
    if column_count > MAX_COLUMNS:
        raise BadShardError(f"it has more than {MAX_COLUMNS:,} columns. {advice}")


def is_list(data_type: pa.DataType) -> bool:
    """Test for the canonical list types.

    Args:
        data_type: Any Arrow type.

    Returns:
        Whether it is a list or a fixed-size list.
    """
    return bool(pa.types.is_list(data_type) or pa.types.is_fixed_size_list(data_type))


def is_number(data_type: pa.DataType) -> bool:
    """Test for the item types of a tensor.

    Args:
        data_type: Any Arrow type.

    Returns:
        Whether it is an integer, floating-point, complex or boolean type.
    """
    return (
        pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_boolean(data_type)
        or is_extension_number(data_type)
    )


def is_extension_number(data_type: pa.DataType) -> bool:
    """Test for the number types that Arrow lacks.

    Args:
        data_type: Any Arrow type.

    Returns:
        Whether it is bfloat16 or complex.
    """
    return isinstance(data_type, pa.OpaqueType) and data_type in EXTENSION_NUMBERS


def has_extension_numbers(data_type: pa.DataType) -> bool:
    """Search a type for the number types that Arrow lacks.

    Args:
        data_type: Any Arrow type.

    Returns:
        Whether it has bfloat16 or complex numbers at any depth.
    """
    return any(map(is_extension_number, iter_leaf_types(data_type)))


def is_float(data_type: pa.DataType) -> bool:
    """Test for real floating-point types.

    Args:
        data_type: Any Arrow type.

    Returns:
        Whether it is one of Arrow's floating-point types, or bfloat16.
    """
    return bool(pa.types.is_floating(data_type) or data_type == BFLOAT16_TYPE)


def is_complex(data_type: pa.DataType) -> bool:
    """Test for complex types.

    Args:
        data_type: Any Arrow type.

    Returns:
        Whether it is complex64 or complex128.
    """
    return is_extension_number(data_type) and data_type != BFLOAT16_TYPE


def contains_json(data_type: pa.DataType) -> bool:
    """Search the structs and lists of a type for `JSON`. Maps are not searched.

    Args:
        data_type: Any canonical type.

    Returns:
        Whether it is or contains `JSON`.
    """
    return any(leaf_type == JSON for _, leaf_type in iter_leaves(data_type))


def is_json_compatible(data_type: pa.DataType) -> bool:
    """Test whether a type can be widened to `JSON`.

    Args:
        data_type: Any canonical type.

    Returns:
        Whether JSON text can represent all its values.
    """
    return all(
        (is_number(leaf_type) and not is_complex(leaf_type)) or leaf_type in (JSON, pa.string(), pa.null())
        for _, leaf_type in iter_leaves(data_type)
    )


def map_leaves(data_type: pa.DataType, convert: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Replace the leaves of a nested type.

    Args:
        data_type: Any canonical type.
        convert: Returns the replacement for a type that is not a struct, list or map.

    Returns:
        A type with the same nesting.
    """
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(map_leaves(field.type, convert)) for field in data_type])
    if is_list(data_type):
        return pa.list_(map_leaves(data_type.value_type, convert), getattr(data_type, "list_size", -1))
    if pa.types.is_map(data_type):
        return pa.map_(map_leaves(data_type.key_type, convert), map_leaves(data_type.item_type, convert))
    return convert(data_type)


def iter_leaves(data_type: pa.DataType, path: FieldPath = ()) -> Iterator[tuple[FieldPath, pa.DataType]]:
    """Traverse the structs and lists of a type. A map is a leaf.

    Args:
        data_type: Any canonical type.
        path: The path of `data_type` itself.

    Yields:
        The path and type of each leaf.
    """
    if pa.types.is_struct(data_type):
        for field in data_type:
            yield from iter_leaves(field.type, (*path, field.name))
    elif is_list(data_type):
        yield from iter_leaves(data_type.value_type, path)
    else:
        yield path, data_type


def list_json_fields(fields: Iterable[pa.Field]) -> list[str]:
    """Find the fields of type `JSON`, at any depth.

    Args:
        fields: The columns to search.

    Returns:
        The dotted path of each.
    """
    paths = []
    for field in fields:
        paths += [path for path, leaf_type in iter_leaves(field.type, (field.name,)) if leaf_type == JSON]
    return [".".join(path) for path in paths]


def canonicalize_time_zone(time_zone: str) -> str:
    """Normalize the aliases of UTC and the spellings of an offset to those that pyarrow accepts.

    Args:
        time_zone: The time zone of a timestamp type.

    Returns:
        "UTC", an offset such as "+01:00", or any other `time_zone` unchanged.
    """
    if _UTC_PATTERN.fullmatch(time_zone):
        return "UTC"
    match = _UTC_OFFSET_PATTERN.fullmatch(time_zone)
    if not match:
        return time_zone
    hours, minutes = match.groups(default="00")
    return f"{hours}:{minutes}"


def format_type(data_type: pa.DataType) -> str:
    """Format a type in the syntax of the command line, the docs and declared rules.

    Args:
        data_type: Any canonical type.

    Returns:
        Text such as "list<float32, 768>".
    """
    if data_type == JSON:
        return "json"
    if is_extension_number(data_type):
        return str(data_type.type_name)
    if pa.types.is_floating(data_type):
        return f"float{data_type.bit_width}"
    if pa.types.is_fixed_size_list(data_type):
        return f"list<{format_type(data_type.value_type)}, {data_type.list_size}>"
    if pa.types.is_list(data_type):
        return f"list<{format_type(data_type.value_type)}>"
    if pa.types.is_struct(data_type):
        field_texts = [f"{field.name}: {format_type(field.type)}" for field in data_type]
        return f"struct<{', '.join(field_texts)}>"
    return str(data_type)
