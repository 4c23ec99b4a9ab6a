"""What a Delta table's log says about one data file, in the form that the reader receives."""

import json
from typing import Any, NamedTuple

import pyarrow as pa

# The keys of a field's metadata under column mapping.
PHYSICAL_NAME = b"delta.columnMapping.physicalName"
FIELD_ID = b"delta.columnMapping.id"

_EXTENSION_NAME = "ARROW:extension:name"


class LiveRows(NamedTuple):
    """The `table_entry` of a data file.

    Attributes:
        schema: The table's columns. Under column mapping, each field's metadata has its physical name and id.
        mapping_mode: `none`, `name` or `id`.
        partition: One row with the partition columns, which the file lacks.
        deletion_bitmap: A bit for each row, set if it is deleted. Empty if the file has no deletion vector.
        file_digest: Identifies the file, `partition` and `deletion_bitmap`, independently of the schema.
    """

    schema: pa.Schema
    mapping_mode: str
    partition: pa.RecordBatch
    deletion_bitmap: bytes
    file_digest: str


def load_schema(table: Any) -> pa.Schema:
    """Convert a table's schema to Arrow.

    Args:
        table: A `deltalake.DeltaTable`.

    Returns:
        The schema. JSON is its only extension type.
    """
    delta_schema = table.schema()
    schema_json = json.loads(delta_schema.to_json(), object_hook=_remove_extension_name)
    return pa.schema(type(delta_schema).from_json(json.dumps(schema_json)).to_arrow())


def describe_field(field: pa.Field) -> object:
    """Describe a field for `compute_digest`.

    Args:
        field: A field of the table's schema.

    Returns:
        Its name, id and type at every depth, as plain values.
    """
    children = [describe_field(field.type.field(index)) for index in range(field.type.num_fields)]
    return [field.name, (field.metadata or {}).get(FIELD_ID), children or str(field.type)]


def _remove_extension_name(attributes: dict[str, Any]) -> dict[str, Any]:
    """A table keeps a tensor's or a UUID's extension name, but not the storage type that it requires."""
    if attributes.get(_EXTENSION_NAME) != "arrow.json":
        attributes.pop(_EXTENSION_NAME, None)
    return attributes
