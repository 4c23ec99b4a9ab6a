"""The schema of a set of rows, and the element spec of each column: its shape in a batch.

Every chunk records its `Columns`, and a version records their union.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import UsageError, format_suggestion
from shardmill.format.nested import get_items
from shardmill.format.type_union import group_fields, unify_types
from shardmill.format.types import MAX_EXACT_INTEGER, FieldPath, has_extension_numbers, is_list, is_number

type ElementSpec = list[int] | dict[str, "ElementSpec"] | None
"""The shape of each row of a tensor, a dict of element specs, or None for a list of Python values."""

_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6}


class StoredColumns(msgspec.Struct, frozen=True, omit_defaults=True):
    """The JSON representation of `Columns`.

    Attributes:
        schema: An Arrow IPC message, which JSON holds in base64.
        element_specs: The element spec of each column, or None for those in `extension_element_specs`.
        wide_paths: The sorted `Columns.wide_paths`.
        extension_element_specs: The element specs of the columns with extension numbers. A release without
            those types validates `element_specs` before it reads `features`, and would report corruption.
    """

    schema: bytes
    element_specs: dict[str, Any] = msgspec.field(name="forms")
    wide_paths: list[FieldPath] = msgspec.field(name="wide")
    extension_element_specs: dict[str, Any] = msgspec.field(default_factory=dict, name="extension_forms")


@dataclass(frozen=True)
class Columns:
    """The columns of a set of rows.

    Attributes:
        schema: Their names and types.
        element_specs: The element spec of each column, by name.
        wide_paths: The fields with values that a widening cast would change. See `unify_types`.
    """

    schema: pa.Schema
    element_specs: dict[str, ElementSpec]
    wide_paths: frozenset[FieldPath] = frozenset()

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch) -> Columns:
        """Infer columns from values.

        Args:
            batch: The rows.

        Returns:
            Their columns.
        """
        element_specs = {}
        wide_paths: set[FieldPath] = set()
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            element_specs[name] = infer_element_spec(array)
            wide_paths.update(_iter_wide_paths(array, (name,)))
        return cls(batch.schema, element_specs, frozenset(wide_paths))

    @classmethod
    def merge(cls, parts: Sequence[Columns]) -> Columns:
        """Compute the union of several sets of columns.

        Args:
            parts: The columns of non-empty sets of rows.

        Returns:
            The columns of all those rows, in order of first appearance.

        Raises:
            SchemaError: If no type represents all values of a column.
        """
        wide_paths = frozenset[FieldPath]().union(*(part.wide_paths for part in parts))
        types_by_name = group_fields([part.schema for part in parts])
        schema = pa.schema(
            {name: unify_types(data_types, (name,), wide_paths) for name, data_types in types_by_name.items()}
        )
        return cls(schema, _merge_field_specs([part.element_specs for part in parts], schema), wide_paths)

    @classmethod
    def from_stored(cls, stored: StoredColumns) -> Columns:
        """Invert `to_stored`.

        Args:
            stored: The `columns` of a root or a chunk.

        Returns:
            The decoded columns.
        """
        schema = pa.ipc.read_schema(pa.py_buffer(stored.schema))
        element_specs = stored.element_specs | stored.extension_element_specs
        return cls(schema, element_specs, frozenset(stored.wide_paths))

    def to_stored(self) -> StoredColumns:
        """Encode the columns.

        Returns:
            The representation that roots and manifests store.
        """
        extension_names = [field.name for field in self.schema if has_extension_numbers(field.type)]
        return StoredColumns(
            schema=self.schema.serialize().to_pybytes(),
            element_specs=self.element_specs | dict.fromkeys(extension_names),
            wide_paths=sorted(self.wide_paths),
            extension_element_specs={name: self.element_specs[name] for name in extension_names},
        )

    def validate_element_specs(self) -> None:
        """Check that each column has an element spec that is valid for its type.

        Raises:
            ValueError: If an element spec is missing or invalid.
        """
        has_unique_names = len(self.element_specs) == len(self.schema)
        if not has_unique_names or not _has_valid_field_specs(self.schema, self.element_specs):
            raise ValueError('the "forms" of its columns do not match their types')

    def validate_names(self, column_names: Iterable[str], url: str) -> None:
        """Check that columns exist.

        Args:
            column_names: The requested columns.
            url: The dataset's URL, for the error message.

        Raises:
            UsageError: If a column does not exist.
        """
        for name in column_names:
            if name not in self.element_specs:
                suggestion = format_suggestion(str(name), self.element_specs)
                raise UsageError(f'{url} has no column "{name}". {suggestion}')

    def select(self, column_names: Sequence[str]) -> Columns:
        """Project the columns.

        Args:
            column_names: Names of existing columns.

        Returns:
            Those columns, in that order.
        """
        schema = pa.schema([self.schema.field(name) for name in column_names])
        return Columns(schema, {name: self.element_specs[name] for name in column_names}, self.wide_paths)


def match_column_names(pattern: str, column_names: Collection[str]) -> list[str]:
    """Find the columns that a setting refers to.

    Args:
        pattern: A column name, or glob patterns that are separated by semicolons: "*.jpg", "jpg;png".
        column_names: The existing columns.

    Returns:
        The column with exactly that name, or else the matches of each glob pattern in turn.
    """
    if pattern in column_names:
        return [pattern]
    matches = []
    for glob in str(pattern).split(";"):
        matches += [name for name in column_names if fnmatchcase(name, glob.strip())]
    return list(dict.fromkeys(matches))


def resolve_column_settings[T](settings: Mapping[str, T], column_names: Collection[str]) -> dict[str, T]:
    """Assign settings to columns. An exact name takes precedence, and then the first matching pattern.

    Args:
        settings: A setting for each column name or pattern.
        column_names: The existing columns.

    Returns:
        The setting of each column that has one.
    """
    pattern_settings = {}
    for pattern in reversed(list(settings)):
        pattern_settings.update(dict.fromkeys(match_column_names(pattern, column_names), settings[pattern]))
    return pattern_settings | {name: setting for name, setting in settings.items() if name in column_names}


def infer_element_spec(array: pa.Array) -> ElementSpec:
    """Infer a column's element spec. A null at any depth excludes a tensor.

    Args:
        array: The column's values.

    Returns:
        The most specific element spec that all values satisfy.
    """
    if array.null_count:
        return None
    if is_number(array.type):
        return []
    if pa.types.is_struct(array.type):
        return dict(zip(array.type.names, map(infer_element_spec, array.flatten()), strict=True))
    if is_list(array.type):
        min_length, max_length = pc.min_max(pc.list_value_length(array)).as_py().values()
        if min_length and min_length == max_length:
            item_spec = infer_element_spec(array.flatten())
            if isinstance(item_spec, list):
                return [min_length, *item_spec]
    return None


def is_valid_element_spec(data_type: pa.DataType, element_spec: Any) -> bool:
    """Check an element spec against a type.

    Args:
        data_type: The column's type.
        element_spec: Any decoded JSON value.

    Returns:
        Whether a column of `data_type` can have `element_spec`.
    """
    if isinstance(element_spec, dict):
        return pa.types.is_struct(data_type) and _has_valid_field_specs(data_type, element_spec)
    if isinstance(element_spec, list) and element_spec:
        length, *item_spec = element_spec
        is_valid_length = type(length) is int and length > 0
        return (
            is_valid_length and is_list(data_type) and is_valid_element_spec(data_type.value_type, item_spec)
        )
    return element_spec is None or (element_spec == [] and is_number(data_type))


def _has_valid_field_specs(fields: pa.Schema | pa.StructType, field_specs: dict[str, ElementSpec]) -> bool:
    if set(field_specs) != set(fields.names):
        return False
    return all(is_valid_element_spec(field.type, field_specs[field.name]) for field in fields)


def _merge_field_specs(
    parts: Sequence[dict[str, ElementSpec]], fields: pa.Schema | pa.StructType
) -> dict[str, ElementSpec]:
    return {
        field.name: _merge_specs([part.get(field.name) for part in parts], field.type) for field in fields
    }


def _merge_specs(element_specs: list[ElementSpec], data_type: pa.DataType) -> ElementSpec:
    struct_specs = [spec for spec in element_specs if isinstance(spec, dict)]
    if struct_specs:
        is_struct = len(struct_specs) == len(element_specs) and pa.types.is_struct(data_type)
        return _merge_field_specs(struct_specs, data_type) if is_struct else None
    is_uniform = all(spec == element_specs[0] for spec in element_specs)
    return element_specs[0] if is_uniform and (is_number(data_type) or is_list(data_type)) else None


def _iter_wide_paths(array: pa.Array, path: FieldPath) -> Iterator[FieldPath]:
    data_type = array.type
    if pa.types.is_struct(data_type):
        for name, child in zip(data_type.names, array.flatten(), strict=True):
            yield from _iter_wide_paths(child, (*path, name))
    elif is_list(data_type):
        yield from _iter_wide_paths(get_items(array), path)
    elif data_type in (pa.int64(), pa.uint64()) and _has_magnitude_above(array, MAX_EXACT_INTEGER):
        yield path
    elif pa.types.is_timestamp(data_type) and data_type.unit != "ns":
        nanosecond_limit = 2**63 * _UNITS_PER_SECOND[data_type.unit] // 10**9
        if _has_magnitude_above(array.view(pa.int64()), nanosecond_limit):
            yield path


def _has_magnitude_above(array: pa.Array, limit: int) -> bool:
    return any(abs(bound or 0) > limit for bound in pc.min_max(array).as_py().values())
