"""Estimate how many bytes rows gain under a wider schema, without converting them.

A null is as large as a value of its type: a missing vector of 1,024 floats takes 4 KiB in every row.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardmill.format.nested import get_items, get_storage_type
from shardmill.format.types import JSON

type _ArrayPath = tuple[str | None, ...]
"""The field names from a column to a nested array. None stands for the items of a list."""

_OFFSET_BYTES = 4
_JSON_SCALAR_BYTES = 16
_JSON_KEY_PUNCTUATION = '"":,'


@dataclass(frozen=True)
class RowShape:
    """The sizes that determine the growth of some rows.

    Attributes:
        schema: Their stored types.
        row_count: Their number.
        nbytes: Their size in memory under `schema`.
        item_counts: The total length of the lists at each path, where it is known.
    """

    schema: pa.Schema
    row_count: int
    nbytes: int
    item_counts: Mapping[_ArrayPath, int]

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch) -> RowShape:
        """Measure rows in memory.

        Args:
            batch: The rows.

        Returns:
            Their shape, with the item counts of all lists.
        """
        item_counts: dict[_ArrayPath, int] = {}
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            item_counts.update(_iter_item_counts(array, (name,)))
        return cls(batch.schema, batch.num_rows, batch.nbytes, item_counts)

    @classmethod
    def from_statistics(
        cls, schema: pa.Schema, row_count: int, nbytes: int, statistics: Iterable[Mapping[str, Any]]
    ) -> RowShape:
        """Describe a stored chunk.

        Args:
            schema: The chunk's stored types.
            row_count: Its number of rows.
            nbytes: Its size in memory.
            statistics: Its values of `STATISTIC_TYPE`.

        Returns:
            Its shape, which lacks the item counts of maps, and of lists inside lists.
        """
        item_counts: dict[_ArrayPath, int] = {}
        for statistic in statistics:
            if statistic["length"] is not None:
                path = (statistic["column"], *statistic["field"])
                item_counts[path] = item_counts.get(path, 0) + statistic["length"]
        return cls(schema, row_count, nbytes, item_counts)

    def estimate_nbytes(self, fields: Iterable[pa.Field]) -> float:
        """Estimate the size of the result of `conform_batch`.

        Args:
            fields: The target schema.

        Returns:
            The size in memory. It is only approximate for values that become JSON text.
        """
        return self.nbytes + self._estimate_fields_growth(self.schema, fields, self.row_count, ())

    def _estimate_fields_growth(
        self, stored_fields: Iterable[pa.Field], fields: Iterable[pa.Field], count: float, path: _ArrayPath
    ) -> float:
        stored_types = {field.name: field.type for field in stored_fields}
        return sum(
            self._estimate_growth(
                stored_types.get(field.name, pa.null()), field.type, count, (*path, field.name)
            )
            for field in fields
        )

    def _estimate_growth(
        self, stored_type: pa.DataType, data_type: pa.DataType, count: float, path: _ArrayPath
    ) -> float:
        """Return the bytes that `count` values gain when they are cast from `stored_type` to `data_type`."""
        if stored_type == data_type:
            return 0
        if data_type == JSON and stored_type != pa.null():
            return self._estimate_json_growth(stored_type, count, path)
        if pa.types.is_struct(stored_type) and pa.types.is_struct(data_type):
            return self._estimate_fields_growth(stored_type, data_type, count, path)
        is_fixed_size = pa.types.is_fixed_size_list(data_type)
        if _has_items(stored_type) and _has_items(data_type) and not is_fixed_size:
            item_count = self._estimate_item_count(stored_type, count, path)
            return self._estimate_growth(
                stored_type.field(0).type, data_type.field(0).type, item_count, (*path, None)
            )
        if pa.types.is_fixed_size_list(stored_type) and is_fixed_size:
            item_count = count * data_type.list_size
            return self._estimate_growth(
                stored_type.value_type, data_type.value_type, item_count, (*path, None)
            )
        return count * max(0, compute_null_nbytes(data_type) - compute_null_nbytes(stored_type))

    def _estimate_json_growth(self, stored_type: pa.DataType, count: float, path: _ArrayPath) -> float:
        if pa.types.is_struct(stored_type):
            return sum(
                count * len(field.name + _JSON_KEY_PUNCTUATION)
                + self._estimate_json_growth(field.type, count, (*path, field.name))
                for field in stored_type
            )
        if _has_items(stored_type):
            item_count = self._estimate_item_count(stored_type, count, path)
            return self._estimate_json_growth(stored_type.field(0).type, item_count, (*path, None))
        return count * _JSON_SCALAR_BYTES

    def _estimate_item_count(self, list_type: pa.DataType, list_count: float, path: _ArrayPath) -> float:
        if pa.types.is_fixed_size_list(list_type):
            return list_count * int(list_type.list_size)
        if path in self.item_counts:
            return self.item_counts[path]
        item_nbytes = compute_null_nbytes(list_type.field(0).type, validity_nbytes=0)
        # The items cannot be larger than all rows. Items of the null type have no size.
        return self.nbytes / item_nbytes if item_nbytes else list_count


def compute_null_nbytes(data_type: pa.DataType, validity_nbytes: float = 1 / 8) -> float:
    """Compute the size of a null.

    Args:
        data_type: Any canonical type.
        validity_nbytes: The size of a value in a validity bitmap. With 0, no value of the type is smaller.

    Returns:
        The bytes that each row takes in an array of nulls.
    """
    data_type = get_storage_type(data_type)
    if data_type == pa.null():
        return 0
    if pa.types.is_struct(data_type):
        nbytes = sum(compute_null_nbytes(field.type, validity_nbytes) for field in data_type)
    elif pa.types.is_fixed_size_list(data_type):
        nbytes = data_type.list_size * compute_null_nbytes(data_type.value_type, validity_nbytes)
    elif _has_items(data_type) or data_type in (pa.string(), pa.binary()):
        nbytes = _OFFSET_BYTES
    else:
        nbytes = data_type.bit_width / 8
    return validity_nbytes + nbytes


def _has_items(data_type: pa.DataType) -> bool:
    """Test for lists and maps."""
    return bool(data_type.num_fields) and not pa.types.is_struct(data_type)


def _iter_item_counts(array: pa.Array, path: _ArrayPath) -> Iterator[tuple[_ArrayPath, int]]:
    if pa.types.is_struct(array.type):
        for name, child in zip(array.type.names, array.flatten(), strict=True):
            yield from _iter_item_counts(child, (*path, name))
    elif _has_items(array.type):
        items = get_items(array)
        yield path, len(items)
        yield from _iter_item_counts(items, (*path, None))
