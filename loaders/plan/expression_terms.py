"""Decompose a pyarrow expression, for which pyarrow has no public function.

Arrow serializes an expression as an IPC file. The schema's metadata lists the terms in prefix order, and each
literal or options object is the only value of a column.
"""

import struct
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.format.types import FieldPath

_IPC_PREFIX_BYTES = 8
# The indices of fields in Arrow's Message.fbs and Schema.fbs.
_MESSAGE_HEADER = 2
_SCHEMA_METADATA = 2
_KEY, _VALUE = range(2)


class FieldReference(NamedTuple):
    """A column, or a field of a struct column."""

    path: FieldPath


class Call(NamedTuple):
    """A compute function, whose arguments are the results of the preceding terms."""

    function_name: str
    argument_count: int
    options: pa.StructScalar | None


type Term = FieldReference | Call | pa.Scalar


def list_terms(expression: pc.Expression) -> list[Term] | None:
    """Return the terms of `expression` in postfix order, or None if its serialization is not recognized.

    Args:
        expression: A serializable expression.
    """
    _, (serialized,) = expression.__reduce__()
    values = pa.ipc.open_file(serialized).get_batch(0)
    entries = iter(_read_metadata(values.schema))
    terms: list[Term] = []
    argument_counts = [0]
    options = None
    for key, value in entries:
        match key:
            case "call":
                argument_counts.append(0)
                continue
            case "options":
                options = values.column(int(value))[0]
                continue
            case "end":
                terms.append(Call(value, argument_counts.pop(), options))
                options = None
            case "literal":
                terms.append(values.column(int(value))[0])
            case "field_ref":
                terms.append(FieldReference((value,)))
            case "nested_field_ref":
                terms.append(FieldReference(tuple(next(entries)[1] for _ in range(int(value)))))
            case _:
                return None
        argument_counts[-1] += 1
    return terms if argument_counts == [1] else None


def _read_metadata(schema: pa.Schema) -> list[tuple[str, str]]:
    """Read the entries from the schema's flatbuffer, since `Schema.metadata` drops repeated keys."""
    data: bytes = schema.serialize().to_pybytes()[_IPC_PREFIX_BYTES:]

    def read_integer(offset: int, format_code: str = "<I") -> int:
        return int(struct.unpack_from(format_code, data, offset)[0])

    def follow_offset(offset: int) -> int:
        return offset + read_integer(offset)

    def locate_field(table: int, field_index: int) -> int:
        vtable = table - read_integer(table, "<i")
        return follow_offset(table + read_integer(vtable + 4 + 2 * field_index, "<H"))

    def read_string(offset: int) -> str:
        return data[offset + 4 : offset + 4 + read_integer(offset)].decode()

    vector = locate_field(locate_field(follow_offset(0), _MESSAGE_HEADER), _SCHEMA_METADATA)
    entries = [follow_offset(vector + 4 + 4 * index) for index in range(read_integer(vector))]
    return [
        (read_string(locate_field(entry, _KEY)), read_string(locate_field(entry, _VALUE)))
        for entry in entries
    ]
