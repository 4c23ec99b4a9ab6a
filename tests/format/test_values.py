"""Conversion to Python values, and casts to wider types."""

import datetime
import math

import numpy as np
import pyarrow as pa
import pytest

from shardmill.format.types import JSON
from shardmill.format.values import build_json_array, conform_array, conform_batch, to_rows, to_values


def test_json_array_round_trips_values():
    values = [None, "null", "a\nb", 1.0, -0.0, 10**30, math.nan, {"a": [math.inf, None]}, {}, True]
    array = build_json_array(values)
    array.validate(full=True)
    assert repr(to_values(array)) == repr(values)
    assert array.null_count == 1
    assert to_values(build_json_array([])) == []


@pytest.mark.parametrize(
    ("array", "data_type"),
    [
        (pa.array([1, None, 3], pa.int8()), pa.float64()),
        (pa.array([0.1, None, math.inf], pa.float32()), JSON),
        (pa.array([[1], None, [], [2, 3]]), pa.list_(pa.float64())),
        (pa.array([[1], None, [2]], pa.list_(pa.int8(), 1)), pa.list_(pa.int64())),
        (pa.array([[], [None], None]), pa.list_(pa.struct({"a": pa.string()}))),
        (pa.array([{"a": 1}, None, {"a": None}, {"a": 2}]), pa.struct({"a": JSON})),
        (pa.array([{"a": 1}, None, {"a": None}]), JSON),
        (pa.array([[], [("a", 1)]], pa.map_(pa.string(), pa.int8())), pa.map_(pa.string(), pa.int64())),
        (pa.nulls(2), pa.struct({"a": JSON})),
    ],
    ids=lambda value: str(getattr(value, "type", value)),
)
def test_conform_array_preserves_the_values_of_a_slice(array, data_type):
    result = conform_array(array.slice(1), data_type)
    result.validate(full=True)
    assert (result.type, to_values(result)) == (data_type, array.to_pylist()[1:])


def test_conform_batch_matches_columns_by_name_and_fills_nulls():
    batch = pa.record_batch({"b": [{"x": 1}], "a": [2], "unused": [3]})
    schema = pa.schema({"a": pa.int64(), "b": pa.struct({"y": JSON, "x": pa.int64()}), "c": JSON})
    assert to_rows(conform_batch(batch, schema)) == [{"a": 2, "b": {"y": None, "x": 1}, "c": None}]
    assert to_rows(conform_batch(batch, pa.schema([]))) == [{}]


def test_times_outside_datetime_range_become_numpy_scalars():
    distant_time = np.datetime64("52951-07-27T10:00:00")
    times = pa.array(np.array([distant_time, "2020-01-02"], "M8[s]"))
    nested = pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 2], times)], ["times"])
    assert to_values(nested) == [{"times": [distant_time, datetime.datetime(2020, 1, 2)]}]
    (nanosecond_time,) = to_values(pa.array([1], pa.timestamp("ns")))
    assert pa.array([nanosecond_time], pa.timestamp("ns")).cast(pa.int64()).to_pylist() == [1]
