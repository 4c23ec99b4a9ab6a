"""Type inference from Python and NumPy values."""

import datetime
import enum
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from shardmill.errors import SchemaError
from shardmill.format.types import format_type
from shardmill.format.values import to_rows
from shardmill.tasks.readers.inference import build_batch

NOON = datetime.datetime(2020, 1, 2, 12)
Colour = enum.StrEnum("Colour", ["red"])


def infer_column(values, previous_type=None):
    """Return the name of the inferred type, and the values read back from the column."""
    previous_schema = None if previous_type is None else pa.schema({"x": previous_type})
    batch = build_batch([{"x": value} for value in values], previous_schema)
    batch.validate(full=True)
    return format_type(batch.schema.field("x").type), [row["x"] for row in to_rows(batch)]


@pytest.mark.parametrize(
    ("values", "expected_type"),
    [
        ([b"\xff", None], "binary"),
        ([NOON, None], "timestamp[us]"),
        ([NOON.replace(tzinfo=datetime.UTC)], "timestamp[us, tz=UTC]"),
        ([NOON.date()], "date32[day]"),
        ([Decimal("1.5"), Decimal("10.25")], "decimal128(4, 2)"),
        ([{"bytes": b"a", "size": [1]}, None], "struct<bytes: binary, size: list<int64>>"),
        ([{"a": 1, "b": "x"}, None, {"a": "y", "b": "z"}], "struct<a: json, b: string>"),
        ([1, True, "x", float("inf")], "json"),
    ],
)
def test_builtin_values_round_trip(values, expected_type):
    assert infer_column(values) == (expected_type, values)


@pytest.mark.parametrize(
    ("values", "expected_type", "expected_values"),
    [
        ([np.float32(0.5), None], "float32", [0.5, None]),
        ([np.uint8(1), np.int64(-1), 3], "int64", [1, -1, 3]),
        ([np.arange(2, dtype=">i2"), None, np.arange(0, dtype=">i2")], "list<int16>", [[0, 1], None, []]),
        (
            [np.eye(2, dtype="f2")[::-1], np.ones((1, 3), "f2")],
            "list<list<float16>>",
            [[[0, 1], [1, 0]], [[1] * 3]],
        ),
        ([np.array(True)], "bool", [True]),
        ([[np.int32(1)], (np.int32(2),)], "list<int32>", [[1], [2]]),
        ([np.array(["a", "bc"])], "list<string>", [["a", "bc"]]),
        ([np.ma.array([1, 2], mask=[0, 1])], "list<int64>", [[1, None]]),
        ([np.datetime64(NOON, "s")], "timestamp[s]", [NOON]),
        ([np.int8(1), "x", (np.float32(2),)], "json", [1, "x", [2.0]]),
        ([Colour.red, np.str_("blue")], "string", ["red", "blue"]),
        ([bytearray(b"a"), b"b"], "binary", [b"a", b"b"]),
        ([Counter("aab"), Counter("c")], "json", [{"a": 2, "b": 1}, {"c": 1}]),
        (
            [{"a": b"x"}, {"b": 1}],
            "struct<a: binary, b: int64>",
            [{"a": b"x", "b": None}, {"a": None, "b": 1}],
        ),
    ],
)
def test_numpy_values_and_subclasses_keep_their_values(values, expected_type, expected_values):
    assert infer_column(values) == (expected_type, expected_values)


@pytest.mark.parametrize(
    "values",
    [
        [{1, 2}],
        [b"x", "x"],
        [{1: "x"}],
        [NOON, NOON.date()],
        [NOON, NOON.replace(tzinfo=datetime.UTC)],
        ["\ud800"],
        [np.clongdouble(1j)],
        [Decimal("Infinity")],
    ],
    ids=ascii,
)
def test_unrepresentable_values_raise_an_error_that_names_the_column(values):
    with pytest.raises(SchemaError, match='"x"'):
        infer_column(values)


@pytest.mark.parametrize(
    ("previous_type", "values", "expected_type"),
    [
        (pa.float64(), [1], "float64"),
        (pa.string(), [None], "string"),
        (pa.json_(), [1], "json"),
        (pa.struct({"a": pa.int64()}), [{"a": 1, "b": 2}], "json"),
        (pa.list_(pa.int64()), [[]], "list<int64>"),
        (pa.string(), [b"x"], "binary"),
    ],
)
def test_later_batch_widens_the_previous_type_where_possible(previous_type, values, expected_type):
    assert infer_column(values, previous_type) == (expected_type, values)


def test_keys_absent_from_the_first_row_are_kept():
    assert to_rows(build_batch([{}, {"a": 1}])) == [{"a": None}, {"a": 1}]
    assert build_batch([{}, {}]).num_rows == 2
    assert build_batch([]).num_rows == 0
