"""Restore the stored types of the values that a row transform passes on.

A row transform gets plain Python values, which do not tell float16 from float64, or a map from a list. An
output column or field takes the type of the input whose very objects it holds, or else of the input with the
same name, provided that this type holds its values exactly.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.format.dtypes import is_array
from shardmill.format.types import JSON, FieldPath, is_complex, is_float, is_list, iter_leaves
from shardmill.format.values import to_values
from shardmill.tasks.validation.casts import cast_lossless
from shardmill.tasks.validation.schema_changes import relax_list_sizes

Row = dict[str, Any]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class _InputField:
    array: pa.Array
    objects: list[Any]
    """The Python object that the transform got for each row."""


class InputTypes:
    """The columns and nested fields of some input rows.

    Create it before the transform runs, since that may change the rows in place.

    Args:
        batch: The input rows. It has no columns if the source has no types, as with JSON.
        rows: The same rows, as the transform will get them.
        json_names: The dotted names of the outputs that must stay JSON.
    """

    def __init__(self, batch: pa.RecordBatch, rows: Sequence[Row], json_names: Collection[str]) -> None:
        self._fields = dict(_iter_fields(batch.schema.names, batch.columns, rows, ()))
        self._json_names = json_names

    def find_unchanged_columns(
        self, rows: Sequence[Row], names: Sequence[str], origins: Indices
    ) -> dict[str, pa.Array]:
        """Return the unchanged output columns that inference could not convert back: maps and timestamps.

        Args:
            rows: The output rows.
            names: Their column names.
            origins: For each output row, the index of its input row.

        Returns:
            Those columns by name, taken from the input batch.
        """
        candidates = {path: field for path, field in self._fields.items() if _has_map_or_timestamp(field)}
        if not candidates:
            return {}
        columns = {}
        for name in names:
            values = _get_field_values(rows, name)
            field = _find_input(candidates, (name,), values, origins)
            if field is None or name in self._json_names:
                continue
            original = field.array.take(origins)
            with suppress(RuntimeError, TypeError, ValueError):  # Arrays and tensors compare by element.
                if values == to_values(original):
                    columns[name] = original
        return columns

    def restore_types(self, batch: pa.RecordBatch, rows: Sequence[Row], origins: Indices) -> pa.RecordBatch:
        """Cast each output to the type of its input, where that is exact.

        Args:
            batch: The output rows, in their inferred types.
            rows: The same rows, as Python values.
            origins: For each output row, the index of its input row.

        Returns:
            The same values, in the restored types.
        """
        if not self._fields or not batch.num_columns:
            return batch
        arrays = [
            self._restore_type(batch[name], (name,), _get_field_values(rows, name), origins)
            for name in batch.schema.names
        ]
        return pa.RecordBatch.from_arrays(arrays, names=batch.schema.names)

    def _restore_type(
        self, array: pa.Array, path: FieldPath, values: list[Any], origins: Indices
    ) -> pa.Array:
        if ".".join(path) in self._json_names:
            return array
        if pa.types.is_struct(array.type):
            return self._restore_field_types(array, path, values, origins)
        field = _find_input(self._fields, path, values, origins)
        if field is None or _contains_array(values):
            return array
        return _cast_if_exact(array, field.array.type)

    def _restore_field_types(
        self, structs: pa.Array, path: FieldPath, values: list[Any], origins: Indices
    ) -> pa.Array:
        names = structs.type.names
        children = [
            self._restore_type(child, (*path, name), _get_field_values(values, name), origins)
            for name, child in zip(names, structs.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(children, names, mask=structs.is_null())


def _iter_fields(
    names: list[str], arrays: list[pa.Array], parents: Sequence[Row | None], path: FieldPath
) -> Iterator[tuple[FieldPath, _InputField]]:
    for name, array in zip(names, arrays, strict=True):
        objects = _get_field_values(parents, name)
        yield (*path, name), _InputField(array, objects)
        if pa.types.is_struct(array.type):
            yield from _iter_fields(array.type.names, array.flatten(), objects, (*path, name))


def _get_field_values(parents: Sequence[Row | None], name: str) -> list[Any]:
    return [None if parent is None else parent.get(name) for parent in parents]


def _has_map_or_timestamp(field: _InputField) -> bool:
    return any(
        pa.types.is_map(leaf) or pa.types.is_timestamp(leaf) for _, leaf in iter_leaves(field.array.type)
    )


def _find_input(
    fields: dict[FieldPath, _InputField], path: FieldPath, values: list[Any], origins: Indices
) -> _InputField | None:
    """Return the input whose objects are the non-null `values`, or else the one at `path`."""
    field_at_path = fields.get(path)
    if all(value is None for value in values):
        return field_at_path
    # Python shares small integers, so several inputs may match. The one at `path` is tried first.
    for field in filter(None, (field_at_path, *fields.values())):
        pairs = zip(values, origins, strict=True)
        if all(value is None or value is field.objects[origin] for value, origin in pairs):
            return field
    return field_at_path


def _contains_array(values: list[Any]) -> bool:
    """Return whether the first value in nested lists has a dtype of its own, which the output keeps."""
    for value in values:
        if not isinstance(value, list | tuple):
            if value is not None:
                return is_array(value)
        elif value:
            return _contains_array(list(value))
    return False


def _cast_if_exact(array: pa.Array, input_type: pa.DataType) -> pa.Array:
    """Integers stay integers, and floats stay floats. Fixed-size lists may have changed their length."""
    if array.type == input_type or _classify_leaves(array.type) != _classify_leaves(input_type):
        return array
    candidate_types = [input_type, relax_list_sizes(input_type)] if is_list(input_type) else [input_type]
    for data_type in candidate_types:
        result, is_invalid = cast_lossless(array, data_type)
        if not is_invalid.any():
            return result
    return array


def _classify_leaves(data_type: pa.DataType) -> list[object]:
    return [(path, is_float(leaf), is_complex(leaf), leaf == JSON) for path, leaf in iter_leaves(data_type)]
