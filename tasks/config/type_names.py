"""Parse the name of a data type. This is the inverse of `format.types.format_type`."""

import re

import pyarrow as pa

from shardmill.errors import UsageError, format_suggestion
from shardmill.format.types import EXTENSION_NUMBERS, JSON, canonicalize_time_zone, contains_json, format_type

_ARROW_ALIASES = (
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "bool", "string", "binary"),
)
_SCALAR_TYPES = {
    **{name: pa.type_for_alias(name) for name in _ARROW_ALIASES},
    **{format_type(data_type): data_type for data_type in EXTENSION_NUMBERS},
    "date32[day]": pa.date32(),
    "json": JSON,
}
_PARAMETRIC_EXAMPLES = ("list<float32>", "list<float32, 768>", "timestamp[us]")


def parse_type(name: str) -> pa.DataType:
    """Parse a type name.

    Args:
        name: A name such as "float32" or "list<float32, 768>".

    Returns:
        The Arrow type.

    Raises:
        UsageError: If `name` is not the name of a type that can be stored.
    """
    name = name.strip()
    if name in _SCALAR_TYPES:
        return _SCALAR_TYPES[name]
    if match := re.fullmatch(r"list<(.+?)(?:,\s*([1-9]\d{0,8}))?\s*>", name):
        item_type = parse_type(match[1])
        if contains_json(item_type):
            raise UsageError("a list cannot hold json. Declare the whole column as json")
        return pa.list_(item_type, int(match[2] or -1))
    if match := re.fullmatch(r"struct<(.+)>", name):
        fields = [field.partition(":") for field in _split_fields(match[1])]
        return pa.struct({field_name.strip(): parse_type(type_name) for field_name, _, type_name in fields})
    if match := re.fullmatch(r"timestamp\[([mun]?s)(?:,\s*tz=(.+))?\]", name):
        return pa.timestamp(match[1], match[2] and canonicalize_time_zone(match[2]))
    if match := re.fullmatch(r"decimal(128|256)\((\d+),\s*(\d+)\)", name):
        create_decimal_type = pa.decimal128 if match[1] == "128" else pa.decimal256
        return create_decimal_type(int(match[2]), int(match[3]))
    suggestion = format_suggestion(name, [*_SCALAR_TYPES, *_PARAMETRIC_EXAMPLES])
    raise UsageError(f'there is no type "{name}". {suggestion}')


def _split_fields(text: str) -> list[str]:
    """Split `text` at the commas that no bracket encloses."""
    fields = [""]
    depth = 0
    for character in text:
        if character in "<[(":
            depth += 1
        elif character in ">])":
            depth -= 1
        if character == "," and not depth:
            fields.append("")
        else:
            fields[-1] += character
    return fields
