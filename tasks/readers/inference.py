"""Infer Arrow types for Python values, and build columns that represent them exactly.

A column has a native type if all its values fit one, and is JSON otherwise. Objects become a struct only if
they all have the same keys. A null in a struct is therefore always explicit in the input, and a chunk can
later be read as JSON without gaining a key. An integer among floats becomes a float, except in an object
inside a list: those contain chats and tool calls, whose exact serialization is trained on.

Values are processed one column at a time, in loops that run in C.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import SchemaError
from shardmill.format.dtypes import is_array
from shardmill.format.types import JSON, MAX_FIELDS, FieldPath, Nesting, contains_json, iter_leaves
from shardmill.format.values import build_json_array
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.leaf_arrays import (
    build_array_from_numpy,
    build_complex_array,
    build_number_array,
    build_temporal_or_decimal_array,
    restore_nulls,
)
from shardmill.tasks.readers.rows import make_columnless_batch
from shardmill.tasks.readers.user_values import (
    BUILTIN_CLASSES,
    TEMPORAL_AND_DECIMAL_CLASSES,
    convert_to_builtin,
    convert_to_json_value,
    convert_to_numpy,
    is_json_serializable,
)

MAX_TYPED_DEPTH = 32
"""More deeply nested values are stored as JSON, since Arrow files allow 64 levels."""

VARYING_KEYS_ADVICE = "Use a row transform to nest the keys that vary between rows inside one object."

_NULL = pa.null()
_SCALAR_TYPES = {str: pa.string(), bool: pa.bool_(), bytes: pa.binary()}


def build_batch(
    rows: Sequence[dict[str, Any]],
    previous_schema: pa.Schema | None = None,
    json_names: Collection[str] = (),
) -> pa.RecordBatch:
    """Build a record batch from rows of arbitrary Python values.

    Args:
        rows: The values of each row by column name. An absent key becomes null.
        previous_schema: The schema of the same shard's previous batch, which the result only widens.
        json_names: The columns and dotted fields to store as JSON, whatever their values are.

    Returns:
        A batch with one row for each of `rows`.

    Raises:
        SchemaError: If a column name is not a string, or no type represents a column exactly.
        BadShardError: If there are too many distinct column names.
    """
    for name in collect_column_names(rows):
        if not isinstance(name, str):
            raise SchemaError(f"A column is named {name!r}. Names must be strings.")
    return ColumnBuilder(is_parsed_json=False, json_names=json_names).build_batch(rows, previous_schema)


def collect_column_names(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Return the distinct keys of some rows, in order of first appearance.

    Args:
        rows: The values of each row by column name.
    """
    if rows and len(set().union(*rows)) == len(rows[0]):
        return list(rows[0])
    return list(dict.fromkeys(chain.from_iterable(rows)))


def compute_offsets(values: Sequence[Any]) -> pa.Array:
    """Return Arrow offsets: the int32 prefix sums of some lengths, starting with 0.

    Args:
        values: Lists or byte strings.
    """
    lengths = np.fromiter(chain([0], map(len, values)), np.int64, len(values) + 1)
    return pa.array(lengths.cumsum(), pa.int32())


@dataclass(frozen=True)
class ColumnBuilder:
    """Builds Arrow arrays recursively. Each `_try_build` method returns None if the field must be JSON.

    Attributes:
        is_parsed_json: Whether the values came from a JSON parser, so that JSON can always represent them.
        json_names: The columns and dotted fields to store as JSON, whatever their values are.
        nesting: The context of the field that is being built.
    """

    is_parsed_json: bool
    json_names: Collection[str] = ()
    nesting: Nesting = Nesting.TOP_LEVEL

    def build_batch(
        self,
        rows: Sequence[dict[str, Any]],
        previous_schema: pa.Schema | None,
        column_names: list[str] | None = None,
    ) -> pa.RecordBatch:
        """Build a record batch.

        Args:
            rows: The values of each row by column name.
            previous_schema: The schema that the result only widens.
            column_names: The keys of `rows`, if the caller has collected them.

        Returns:
            A batch with the columns of `previous_schema`, followed by the new ones.

        Raises:
            SchemaError: If no type represents a column exactly.
            BadShardError: If there are too many distinct column names.
        """
        previous_types = {field.name: field.type for field in previous_schema or ()}
        for name in column_names or collect_column_names(rows):
            previous_types.setdefault(name, _NULL)
        if not previous_types:
            return make_columnless_batch(len(rows))
        limits.validate_field_count(rows, len(previous_types), VARYING_KEYS_ADVICE)
        columns = []
        for name, previous_type in previous_types.items():
            values = list(map(dict.get, rows, repeat(name)))
            columns.append(self.build_column(values, previous_type, name))
        return pa.RecordBatch.from_arrays(columns, names=list(previous_types))

    def build_column(self, values: list[Any], previous_type: pa.DataType, name: str) -> pa.Array:
        """Build one column.

        Args:
            values: One value for each row.
            previous_type: The type that the result only widens, or the null type for a new column.
            name: The column's name.

        Returns:
            An array of a native type, or else of JSON.

        Raises:
            SchemaError: If no type represents `values` exactly.
        """
        try:
            return self._build_field(values, previous_type, (name,), 0)
        except (UnicodeEncodeError, RecursionError, OverflowError, pa.ArrowException) as error:
            raise SchemaError(f'"{name}" cannot be stored: {error}. Convert the value.') from None

    def _build_field(
        self, values: list[Any], previous_type: pa.DataType, path: FieldPath, depth: int
    ) -> pa.Array:
        array = self._try_build_native(values, previous_type, path, depth)
        if array is not None:
            return array
        if self.is_parsed_json:
            return build_json_array(values)
        try:
            return build_json_array([convert_to_json_value(value, path) for value in values])
        except SchemaError:
            # Bytes and times have no JSON representation. Retry without `previous_type`, so that a conflict
            # with other batches is left to the schema union.
            array = replace(self, nesting=Nesting.NO_JSON)._try_build_native(values, _NULL, path, depth)
            if array is None:
                raise
            return array

    def _try_build_native(
        self, values: list[Any], previous_type: pa.DataType, path: FieldPath, depth: int
    ) -> pa.Array | None:
        if previous_type == JSON or (self.json_names and ".".join(path) in self.json_names):
            return None
        value_classes = set(map(type, values))
        has_nulls = NoneType in value_classes
        value_classes.discard(NoneType)
        if not value_classes:
            return pa.nulls(len(values), previous_type)
        if not value_classes <= BUILTIN_CLASSES:
            return self._try_build_converted(values, previous_type, path, depth)
        if value_classes <= {int, float}:
            return build_number_array(values, value_classes, previous_type, self.nesting)
        if value_classes <= {int, float, complex}:
            return build_complex_array(values)
        if len(value_classes) > 1:
            return None

        (value_class,) = value_classes
        if value_class in _SCALAR_TYPES:
            data_type = _SCALAR_TYPES[value_class]
            return pa.array(values, data_type) if previous_type in (_NULL, data_type) else None
        if value_class in TEMPORAL_AND_DECIMAL_CLASSES:
            return build_temporal_or_decimal_array(values, path)
        if depth == MAX_TYPED_DEPTH:
            return None

        non_null_values = [value for value in values if value is not None] if has_nulls else values
        try_build = self._try_build_list if value_class is list else self._try_build_struct
        array = try_build(non_null_values, previous_type, path, depth + 1)
        if array is None or not has_nulls:
            return array
        return restore_nulls(array, values)

    def _try_build_list(
        self, lists: list[Any], previous_type: pa.DataType, path: FieldPath, depth: int
    ) -> pa.Array | None:
        if previous_type == _NULL:
            previous_item_type = _NULL
        elif pa.types.is_list(previous_type):
            previous_item_type = previous_type.value_type
        else:
            return None
        item_builder = replace(self, nesting=self.nesting.enter_list())
        items = list(chain.from_iterable(lists))
        item_array = item_builder._try_build_native(items, previous_item_type, path, depth)
        if item_array is None or contains_json(item_array.type):
            return None
        return pa.ListArray.from_arrays(compute_offsets(lists), item_array)

    def _try_build_struct(
        self, objects: list[Any], previous_type: pa.DataType, path: FieldPath, depth: int
    ) -> pa.Array | None:
        if previous_type == _NULL:
            previous_types = dict.fromkeys(objects[0], _NULL)
        elif pa.types.is_struct(previous_type):
            previous_types = {field.name: field.type for field in previous_type}
        else:
            return None
        fields = _transpose_uniform_objects(objects, list(previous_types))
        if fields is None and not self.is_parsed_json and not is_json_serializable(objects):
            fields = {name: [item.get(name) for item in objects] for name in collect_column_names(objects)}
        if not fields or len(fields) > MAX_FIELDS or not all(isinstance(name, str) for name in fields):
            return None
        field_builder = replace(self, nesting=self.nesting.enter_object())
        children = [
            field_builder._build_field(values, previous_types.get(name, _NULL), (*path, name), depth)
            for name, values in fields.items()
        ]
        struct_array = pa.StructArray.from_arrays(children, names=list(fields))
        leaf_count = sum(1 for _ in iter_leaves(struct_array.type))
        return struct_array if leaf_count <= MAX_FIELDS else None

    def _try_build_converted(
        self, values: list[Any], previous_type: pa.DataType, path: FieldPath, depth: int
    ) -> pa.Array | None:
        """Keep the dtype of arrays and tensors if they all share it. Otherwise convert to built-in types."""
        non_null_values = [value for value in values if value is not None]
        if all(map(is_array, non_null_values)):
            array = build_array_from_numpy([convert_to_numpy(value, path) for value in non_null_values])
            if array is not None:
                return restore_nulls(array, values) if len(non_null_values) < len(values) else array
        builtin_values = [convert_to_builtin(value, path) for value in values]
        return self._try_build_native(builtin_values, previous_type, path, depth)


def _transpose_uniform_objects(objects: list[dict[str, Any]], keys: list[str]) -> dict[str, list[Any]] | None:
    """Return the values for each key, or None unless every object has exactly `keys`."""
    if set(map(len, objects)) != {len(keys)}:
        return None
    try:
        return {key: list(map(itemgetter(key), objects)) for key in keys}
    except KeyError:
        return None
