"""Collate rows into a batch: after a `transform`, or for a plain `DataLoader`.

A stored column keeps its element spec. Its dtype depends on the types of the values, never on their size.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from shardmill.errors import UsageError
from shardmill.format.columns import Columns, ElementSpec
from shardmill.format.dtypes import cast_values, get_dtype, promote_bfloat16
from shardmill.format.types import (
    BFLOAT16_TYPE,
    FieldPath,
    format_type,
    is_complex,
    is_float,
    is_number,
    iter_leaves,
)
from shardmill.loaders.collate.columns import WIDENED_TYPES
from shardmill.loaders.dtypes import to_tensor

_NARROW_TYPES = (pa.int8(), pa.uint8(), pa.int16(), pa.int32(), pa.float16(), BFLOAT16_TYPE)


class _StoredInt(int):
    """A value of a narrow column. Arithmetic returns a plain number, which shows that it has changed."""

    __slots__ = ()

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class _StoredFloat(float):
    __slots__ = ()

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


class Row(dict[str, Any]):
    """A row that PyTorch's `default_collate` collates as `StreamingDataLoader` would."""

    __slots__ = ()
    collator: ClassVar[RowCollator]

    def __reduce__(self) -> tuple[type[dict[str, Any]], tuple[dict[str, Any]]]:
        return dict, (dict(self),)


def _collate_dataset_rows(rows: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    return rows[0].collator.collate(rows)


default_collate_fn_map[Row] = _collate_dataset_rows  # The extension point that `default_collate` documents.


class RowCollator:
    """Collates the rows of one pass.

    Args:
        columns: The stored columns that the rows start with.
        list_columns: The decoded columns that stay lists, unless a transform may have changed their shapes.
        has_transform: Whether rows pass through a transform, after `mark_stored_values`.
    """

    def __init__(self, columns: Columns, list_columns: frozenset[str], has_transform: bool) -> None:
        self._columns, self._list_columns, self._has_transform = columns, list_columns, has_transform
        self._dtypes: dict[FieldPath, np.dtype[Any]] = {}
        """For each narrow column, the dtype of the first batch, which later ones keep."""
        self._narrow_specs = (
            _find_narrow_specs(columns.schema, columns.element_specs) if has_transform else {}
        )
        self.row_type: type[Row] = type("Row", (Row,), {"__slots__": (), "collator": self})

    def __reduce__(self) -> tuple[type[RowCollator], tuple[Columns, frozenset[str], bool]]:
        return RowCollator, (self._columns, self._list_columns, self._has_transform)

    def mark_stored_values(self, row: dict[str, Any]) -> dict[str, Any]:
        """Mark the values of narrow columns in place, so that `collate` can detect changes.

        Args:
            row: A row before its transforms.

        Returns:
            `row` itself.
        """
        _mark_fields(row, self._narrow_specs)
        return row

    def collate(self, rows: Sequence[Any]) -> Any:
        """Combine rows into one batch.

        Args:
            rows: At least one row.

        Returns:
            A dict of columns or, if the rows are not mappings, the result of `default_collate`.

        Raises:
            UsageError: If the rows differ in their keys, or a column's values make no tensor.
        """
        if not isinstance(rows[0], Mapping):
            return default_collate(list(rows))
        return self._collate_fields(rows, self._columns.schema, self._columns.element_specs, ())

    def _collate_fields(
        self, rows: Sequence[Any], fields: Any, element_specs: Mapping[str, ElementSpec], path: FieldPath
    ) -> dict[str, Any]:
        for row in rows:
            if row.keys() != rows[0].keys():
                raise UsageError(f"transform gave {list(rows[0])} for one row, and {list(row)} for another.")
        data_types = {field.name: field.type for field in fields}
        batch = {}
        for name in rows[0]:
            values = [row[name] for row in rows]
            try:
                batch[name] = self._collate_column(
                    values, data_types.get(name), element_specs.get(name), (*path, name)
                )
            except UsageError:
                raise
            except (AttributeError, ArithmeticError, RuntimeError, TypeError, ValueError) as error:
                raise UsageError(
                    f'The values of "{name}" make no tensor: {error}. Give them one shape, or pass '
                    "collate_fn."
                ) from None
        return batch

    def _collate_column(
        self, values: list[Any], data_type: pa.DataType | None, element_spec: ElementSpec, path: FieldPath
    ) -> Any:
        if not self._has_transform and (
            path[0] in self._list_columns or any(value is None for value in values)
        ):
            return values
        first, is_new = values[0], data_type is None
        if isinstance(first, torch.Tensor | np.ndarray | np.number):
            return torch.stack([torch.as_tensor(value) for value in values])
        if isinstance(first, Mapping) and is_new:
            return self._collate_fields(values, (), {}, path)
        if isinstance(first, Mapping) and isinstance(element_spec, dict):
            return self._collate_fields(values, data_type, element_spec, path)
        # A number in a text or binary column comes from a transform, as a label's index does.
        may_be_null = not is_new and element_spec is None and data_type not in (pa.string(), pa.binary())
        if (isinstance(first, int | float | complex) and not may_be_null) or (
            isinstance(first, list) and element_spec
        ):
            item_type = next(iter_leaves(data_type))[1] if isinstance(element_spec, list) else None
            return to_tensor(self._collate_numbers(values, item_type, path))
        return values

    def _collate_numbers(self, values: list[Any], item_type: pa.DataType | None, path: FieldPath) -> Any:
        item_types = _collect_types(values)
        are_integers = all(issubclass(value_type, int) for value_type in item_types) and item_types != {bool}
        if item_type is None or not is_number(item_type) or item_types == {bool}:
            return np.array(values, np.int64 if are_integers else None)
        stored_dtype = np.dtype(np.int64) if item_type in WIDENED_TYPES else get_dtype(item_type)
        if not self._has_transform:
            return cast_values(values, stored_dtype)
        has_complex_values = complex in item_types
        if is_complex(item_type):
            wide_dtype = stored_dtype if has_complex_values else np.empty(0, stored_dtype).real.dtype
        elif has_complex_values:
            return np.array(values)
        elif is_float(item_type):
            wide_dtype = np.dtype(np.float64 if item_type == pa.float64() else np.float32)
        elif are_integers:
            wide_dtype = stored_dtype if stored_dtype == np.uint64 else np.dtype(np.int64)
        else:
            return np.array(values)
        with np.errstate(over="raise"):
            array = np.array(values, wide_dtype)
        if item_type not in _NARROW_TYPES:
            return array
        is_unchanged = item_types <= {_StoredInt, _StoredFloat}
        dtype = self._dtypes.setdefault(path, stored_dtype if is_unchanged else wide_dtype)
        with np.errstate(over="ignore"):
            converted = cast_values(array, dtype)
        promoted = promote_bfloat16(converted)
        if not np.array_equal(promoted, array, equal_nan=True):
            raise UsageError(
                f'transform left "{".".join(path)}" unchanged in the first batch, so its dtype is '
                f"{format_type(item_type)}, which cannot hold {array[promoted != array][0]}. Return "
                "int(value) or float(value) for "
                "every row."
            )
        return converted


def _collect_types(values: list[Any]) -> set[type]:
    """Return the types of the innermost items."""
    while values and isinstance(values[0], list):
        values = [item for items in values for item in items]
    return set(map(type, values))


def _find_narrow_specs(fields: Any, element_specs: Mapping[str, ElementSpec]) -> dict[str, Any]:
    """Return the tensor columns of a narrow type, as nested dicts whose leaves are None."""
    narrow_specs: dict[str, Any] = {}
    for field in fields:
        element_spec = element_specs.get(field.name)
        if isinstance(element_spec, dict):
            narrow_specs[field.name] = _find_narrow_specs(field.type, element_spec)
        elif element_spec is not None and next(iter_leaves(field.type))[1] in _NARROW_TYPES:
            narrow_specs[field.name] = None
    return narrow_specs


def _mark_fields(row: dict[str, Any], narrow_specs: dict[str, Any]) -> None:
    for name, field_specs in narrow_specs.items():
        if field_specs is None:
            row[name] = _mark_value(row[name])
        else:
            _mark_fields(row[name], field_specs)


def _mark_value(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_mark_value, value))
    if type(value) is int:
        return _StoredInt(value)
    return _StoredFloat(value) if type(value) is float else value
