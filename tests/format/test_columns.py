"""Element specs and wide paths, and their union over several sets of rows."""

import datetime

import msgspec
import pyarrow as pa
import pytest

from shardmill.errors import SchemaError
from shardmill.format.columns import Columns, StoredColumns
from shardmill.format.types import JSON


def merge_columns(*parts):
    return Columns.merge([Columns.from_batch(pa.record_batch({"x": values})) for values in parts])


@pytest.mark.parametrize(
    ("parts", "element_spec"),
    [
        ([[1], [0.5]], []),
        ([[1], [2, None]], None),
        ([[1], ["a"]], None),
        ([[[[1, 2]]], [[[3, 4]]]], [1, 2]),
        ([[[1, 2]], [[3]]], None),
        ([[[1, None]]], None),
        ([[[]]], None),
        ([[{"a": 1, "b": "x"}], [{"a": 2, "b": "y"}]], {"a": [], "b": None}),
        ([[{"a": 1}], [{"a": 2, "b": 3}]], {"a": [], "b": None}),
        ([[{"a": 1}], [{"b": 2}]], None),
        ([[{"a": 1}, None]], None),
    ],
)
def test_element_spec_is_a_tensor_only_if_all_values_have_one_shape(parts, element_spec):
    assert merge_columns(*parts).element_specs == {"x": element_spec}


def test_column_missing_from_some_rows_has_no_tensor_spec():
    merged = Columns.merge(
        [Columns.from_batch(pa.record_batch(part)) for part in ({"a": [1]}, {"b": [1], "a": [2]})]
    )
    assert (merged.schema.names, merged.element_specs) == (["a", "b"], {"a": [], "b": None})
    assert merged.select(["b"]).element_specs == {"b": None}


def test_wide_integer_path_survives_serialization():
    original = merge_columns([{"ids": [2**53 + 1]}])
    loaded = Columns.from_stored(
        msgspec.json.decode(msgspec.json.encode(original.to_stored()), type=StoredColumns)
    )
    assert loaded == original
    assert Columns.merge([loaded, merge_columns([{"ids": [0.5]}])]).schema.field("x").type == pa.struct(
        {"ids": JSON}
    )
    assert merge_columns([2**53], [0.5]).schema.field("x").type == pa.float64()


def test_timestamp_outside_nanosecond_range_is_not_cast_to_nanoseconds():
    nanoseconds = pa.array([1], pa.timestamp("ns"))
    assert (
        merge_columns([datetime.datetime(2020, 1, 1)], nanoseconds).schema.field("x").type == nanoseconds.type
    )
    with pytest.raises(SchemaError):
        merge_columns([datetime.datetime(9999, 1, 1)], nanoseconds)
