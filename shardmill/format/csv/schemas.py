"""Give a CSV column one type in all files of a dataset."""

from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from shardmill.format.csv.cells import CellClass, infer_type
from shardmill.format.csv.table import ColumnClasses
from shardmill.format.types import JSON, is_complex, is_float

ColumnTypes = Mapping[str, pa.DataType]


def resolve_schemas(tables: Sequence[ColumnClasses], established_types: ColumnTypes) -> list[pa.Schema]:
    """Choose the types of new files. A column keeps its established type, or else fits all its cells.

    Args:
        tables: The result of `classify_columns` for each file.
        established_types: The types that are stored or declared.

    Returns:
        A schema for each file.
    """
    merged_classes: ColumnClasses = {}
    for column_classes in tables:
        for name, classes in column_classes.items():
            merged_classes[name] = merged_classes.get(name, CellClass.EMPTY) | classes
    types = {
        name: _merge_types(established_types.get(name, pa.null()), infer_type(classes))
        for name, classes in merged_classes.items()
    }
    return [pa.schema({name: types[name] for name in column_classes}) for column_classes in tables]


def merge_schemas(encoded_schemas: Iterable[bytes]) -> dict[str, pa.DataType]:
    """Collect the types that earlier conversions have established.

    Args:
        encoded_schemas: The `csv_schema` of each recorded source, which is empty for other formats.

    Returns:
        The type of each column.
    """
    types: dict[str, pa.DataType] = {}
    for encoded_schema in dict.fromkeys(filter(None, encoded_schemas)):
        for field in decode_schema(encoded_schema):
            types[field.name] = _merge_types(types.get(field.name, pa.null()), field.type)
    return types


def get_parse_type(column_type: pa.DataType) -> pa.DataType:
    """Choose how to parse the cells of a column whose type is already decided.

    Args:
        column_type: The stored or declared type.

    Returns:
        The type to parse cells as. Validation then casts it to `column_type`.
    """
    if pa.types.is_integer(column_type) and column_type != pa.uint64():
        return pa.int64()
    if is_float(column_type) or is_complex(column_type):
        return pa.float64()
    return JSON if pa.types.is_nested(column_type) else column_type


def encode_schema(schema: pa.Schema) -> bytes:
    """Serialize a schema.

    Args:
        schema: The types that a file was parsed with.

    Returns:
        An Arrow IPC message.
    """
    return bytes(schema.serialize())


def decode_schema(encoded_schema: bytes) -> pa.Schema:
    """Invert `encode_schema`.

    Args:
        encoded_schema: An Arrow IPC message.

    Returns:
        The schema.
    """
    return pa.ipc.read_schema(pa.py_buffer(encoded_schema))


def _merge_types(established_type: pa.DataType, new_type: pa.DataType) -> pa.DataType:
    """int64 widens to float64: the append check then accepts 3.0, and applies `allow` to 3.5."""
    if established_type == pa.null() or (established_type, new_type) == (pa.int64(), pa.float64()):
        return new_type
    return established_type
