"""The union of Arrow types."""

from itertools import permutations

import pyarrow as pa
import pytest

from shardmill.errors import SchemaError
from shardmill.format.type_union import unify_types
from shardmill.format.types import JSON, format_type

INT = pa.int64()
TEXT = pa.string()


def make_struct(names, data_type=INT):
    return pa.struct(dict.fromkeys(names, data_type))


@pytest.mark.parametrize(
    ("data_types", "expected"),
    [
        ([pa.null(), TEXT], "string"),
        ([pa.int8(), pa.uint8()], "int16"),
        ([pa.uint8(), pa.uint32()], "uint32"),
        ([pa.float16(), pa.float32()], "float32"),
        ([pa.int32(), pa.float32()], "float64"),
        ([INT, pa.bool_()], "json"),
        ([INT, pa.float64(), TEXT], "json"),
        ([pa.list_(pa.null()), pa.list_(INT, 3)], "list<int64>"),
        ([pa.list_(INT), pa.list_(TEXT)], "json"),
        ([make_struct("a"), make_struct("a", TEXT)], "struct<a: json>"),
        ([pa.list_(make_struct("a")), pa.list_(make_struct("a", TEXT))], "json"),
        ([make_struct("ab"), make_struct("abc")], "struct<a: int64, b: int64, c: int64>"),
        ([make_struct("abc"), make_struct("abd")], "json"),
        ([make_struct("a"), make_struct("abc")], "json"),
        ([pa.timestamp("s"), pa.timestamp("ns")], "timestamp[ns]"),
        ([pa.decimal128(38, 0), pa.decimal128(5, 2)], "decimal256(40, 2)"),
        ([pa.binary(4), pa.binary()], "binary"),
        ([pa.map_(TEXT, pa.int8()), pa.map_(TEXT, INT)], "map<string, int64>"),
    ],
)
def test_union_is_independent_of_operand_order(data_types, expected):
    assert {format_type(unify_types(order, ("x",))) for order in permutations(data_types)} == {expected}


def test_json_incompatible_structs_are_merged_by_field_name():
    assert unify_types([make_struct("a", pa.binary()), make_struct("b")], ("x",)) == pa.struct(
        {"a": pa.binary(), "b": INT}
    )


@pytest.mark.parametrize("other_type", [pa.float64(), pa.uint64()])
def test_wide_integers_are_not_cast(other_type):
    assert unify_types([INT, other_type], ("x",), wide_paths=[("y",)]) != JSON
    assert unify_types([INT, other_type], ("x",), wide_paths=[("x",)]) == JSON


@pytest.mark.parametrize(
    "data_types",
    [
        [pa.binary(), TEXT],
        [pa.timestamp("us"), pa.timestamp("us", "UTC")],
        [pa.timestamp("us"), pa.timestamp("ns")],
        [pa.decimal128(5, 2), pa.float64()],
    ],
)
def test_incompatible_types_raise_an_error_that_names_the_field(data_types):
    with pytest.raises(SchemaError, match=r'"x\.a" is .* in some rows and .* in others'):
        unify_types(
            [make_struct("a", data_type) for data_type in data_types], ("x",), wide_paths=[("x", "a")]
        )
