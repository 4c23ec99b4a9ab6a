"""Each column's null count, range and lengths, aggregated from the statistics of its blocks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.format.columns import ElementSpec
from shardmill.format.types import FieldPath, format_type, is_float, is_list, is_number
from shardmill.format.version import Version
from shardmill.sizes import format_size

_PATH_SEPARATOR = "\x1f"
"""Joins a field's path into a grouping key. A dot would be ambiguous, since names may contain one."""

_AGGREGATES: dict[str, Any] = {"low": min, "high": max, "shortest": min, "longest": max, "length": sum}


@dataclass(frozen=True)
class FieldProfile:
    """The statistics of a column or a struct field. The field names are keys of `shardmill info --json`.

    An optional statistic is None unless it is known for all rows.

    Attributes:
        name: The dotted path.
        type: The type's name.
        form: The element spec, which is its shape in a batch.
        nulls: The null count.
        low: The minimum value. Text for a decimal, a time or an infinity.
        high: The maximum value, in the same representation.
        has_nan: Whether any value is NaN.
        shortest: The minimum length: in items for a list, and in bytes for text or binary.
        longest: The maximum length.
        length: The sum of all rows' lengths.
    """

    name: str
    type: str
    form: ElementSpec
    nulls: int
    low: float | str | None = None
    high: float | str | None = None
    has_nan: bool = False
    shortest: int | None = None
    longest: int | None = None
    length: int | None = None

    def format_range(self) -> str:
        """Format the range of the values or, for lists, text and binary, that of their lengths.

        Returns:
            A table cell, which is empty if the range is unknown.
        """
        if self.has_nan:
            return "holds NaN"
        if self.low is not None:
            return _join_bounds(format_number(self.low), format_number(self.high))
        if self.shortest is None or self.longest is None or self.length is None:
            return ""
        if self.type.startswith("list"):
            lengths = _join_bounds(format_number(self.shortest), format_number(self.longest))
            return f"length {lengths}, {self.length:,} in all"
        sizes = _join_bounds(format_size(self.shortest), format_size(self.longest))
        return f"{sizes}, {format_size(self.length)} in all"


class _Field(NamedTuple):
    path: FieldPath
    data_type: pa.DataType
    element_spec: ElementSpec


def format_number(value: object) -> str:
    """Format a value for a table or an axis.

    Args:
        value: A number, or any other value, which is converted with `str`.

    Returns:
        An integer or a large float with thousands separators, or another float to four significant digits.
    """
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    if type(value) is int:  # Excludes `bool`.
        return f"{value:,}"
    return str(value)


def compute_profiles(version: Version) -> list[FieldProfile]:
    """Aggregate a version's block statistics, without reading any chunk.

    Args:
        version: The open version.

    Returns:
        A profile for each column, followed by those of its struct fields.

    Raises:
        StorageError: If a manifest cannot be read.
    """
    fields = list(_iter_fields(version.columns.schema, version.columns.element_specs, ()))
    data_types = {_PATH_SEPARATOR.join(field.path): field.data_type for field in fields}
    partial_totals: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for statistics in _iter_statistics(version):
        for key, field_statistics in _group_by_field(statistics):
            if key in data_types:  # A struct's fields are absent if its type has been widened to JSON.
                partial_totals[key].append(_aggregate_blocks(field_statistics, data_types[key]))
    return [
        _build_profile(field, version.root.row_count, partial_totals[_PATH_SEPARATOR.join(field.path)])
        for field in fields
    ]


def _iter_fields(fields: Any, element_specs: ElementSpec, parent_path: FieldPath) -> Iterator[_Field]:
    """Yield the fields of a schema or a struct type, depth first."""
    for field in fields:
        path = (*parent_path, field.name)
        element_spec = element_specs.get(field.name) if isinstance(element_specs, dict) else None
        yield _Field(path, field.type, element_spec)
        if pa.types.is_struct(field.type):
            yield from _iter_fields(field.type, element_spec, path)


def _iter_statistics(version: Version) -> Iterator[pa.Table]:
    """Yield block statistics with an added `value_count` column, omitting those where it is zero."""
    for block_indices, statistics in version.iter_statistics():
        value_counts = version.index.block_row_counts[block_indices] - statistics.field("nulls").to_numpy()
        table = pa.Table.from_struct_array(statistics).append_column("value_count", pa.array(value_counts))
        yield table.filter(value_counts > 0)


def _group_by_field(statistics: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    """Yield each field's joined path, and its rows of `statistics`."""
    if not statistics.num_rows:
        return
    nested_keys = pc.binary_join_element_wise(
        statistics["column"], pc.binary_join(statistics["field"], _PATH_SEPARATOR), _PATH_SEPARATOR
    )
    is_top_level = pc.equal(pc.list_value_length(statistics["field"]), 0)
    keys = pc.if_else(is_top_level, statistics["column"], nested_keys).combine_chunks().dictionary_encode()
    key_indices = keys.indices.to_numpy()
    sorted_statistics = statistics.drop_columns(["column", "field"]).take(key_indices.argsort(kind="stable"))
    start = 0
    for key, row_count in zip(keys.dictionary.to_pylist(), np.bincount(key_indices).tolist(), strict=True):
        yield key, sorted_statistics.slice(start, row_count)
        start += row_count


def _aggregate_blocks(statistics: pa.Table, data_type: pa.DataType) -> dict[str, Any]:
    """Aggregate one field's statistics. The result omits those that are unknown for any block."""
    totals = {"value_count": pc.sum(statistics["value_count"]).as_py()}
    if is_list(data_type) or data_type in (pa.string(), pa.binary()):
        if not statistics["length"].null_count:
            totals["shortest"] = pc.min(statistics["shortest"]).as_py()
            totals["longest"] = pc.max(statistics["longest"]).as_py()
            totals["length"] = pc.sum(statistics["length"]).as_py()
    elif statistics["low"].null_count:
        totals["has_nan"] = is_float(data_type)
    elif is_number(data_type) or pa.types.is_decimal(data_type):
        exact_type = pa.float64() if is_float(data_type) else data_type
        totals["low"] = pc.min(statistics["low"].cast(exact_type)).as_py()
        totals["high"] = pc.max(statistics["high"].cast(exact_type)).as_py()
    elif pa.types.is_temporal(data_type):  # ISO dates sort as text.
        totals["low"] = pc.min(statistics["low"]).as_py()
        totals["high"] = pc.max(statistics["high"]).as_py()
    return totals


def _build_profile(field: _Field, row_count: int, partial_totals: list[dict[str, Any]]) -> FieldProfile:
    known_statistics = {}
    for name, aggregate in _AGGREGATES.items():
        if partial_totals and all(name in totals for totals in partial_totals):
            known_statistics[name] = _to_json_value(aggregate(totals[name] for totals in partial_totals))
    return FieldProfile(
        name=".".join(field.path),
        type=format_type(field.data_type),
        form=field.element_spec,
        nulls=row_count - sum(totals["value_count"] for totals in partial_totals),
        has_nan=any(totals.get("has_nan") for totals in partial_totals),
        **known_statistics,
    )


def _to_json_value(value: Any) -> Any:
    """Convert anything but a finite number to text, since JSON has no infinity and no decimals."""
    return value if isinstance(value, int | float) and math.isfinite(value) else str(value)


def _join_bounds(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"
