"""Arrays, tensors and complex numbers keep their dtype through transforms, declared types and appends."""

import math
from datetime import datetime
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
import torch

from shardmill.errors import SchemaError, UsageError
from shardmill.format.dtypes import BFLOAT16, cast_values, promote_bfloat16, to_array
from shardmill.format.type_union import unify_types
from shardmill.format.types import format_type
from shardmill.format.values import conform_array, to_values
from shardmill.tasks.config.type_names import parse_type
from shardmill.tasks.dedup.keys import encode_key
from tests.tasks.row_processing import get_kept_rows, get_rejected_positions, make_batch, process_rows

FLOAT16_LISTS = pa.FixedSizeListArray.from_arrays(pa.array(np.arange(6, dtype=np.float16) / 2), 3)


def to_bfloat16(values):
    return torch.tensor(values, dtype=torch.bfloat16)


def get_type_names(result):
    [batch] = result.batches
    return {field.name: format_type(field.type) for field in batch.schema}


def transform_batch(function, row_count=2):
    return process_rows({"id": range(row_count)}, transform={"function": function, "per": "batch"})


@pytest.mark.parametrize(
    ("function", "expected_type"),
    [
        (lambda row: {"y": row["x"]}, "list<float16, 3>"),
        (lambda row: {"y": row.pop("x")}, "list<float16, 3>"),
        (lambda row: {"y": row["x"] if row["label"] == 1 else None}, "list<float16, 3>"),
        (lambda row: [{"y": row["x"]}] * 2, "list<float16, 3>"),
        (lambda row: {"y": {"z": row["x"], "n": 7}}, "struct<z: list<float16, 3>, n: int64>"),
        (lambda row: {"y": row["meta"].pop("score")}, "float32"),
        (lambda row: {"y": row["meta"]}, "struct<score: float32>"),
        (lambda row: {"y": row["label"]}, "int8"),
        (lambda row: {"y": row["time"]}, "timestamp[ms]"),
        (lambda row: {"y": row["pairs"]}, "map<string, int8>"),
        (lambda row: {"y": row["label"] + 1}, "int64"),
        (lambda row: {"y": [item * 2 for item in row["x"]]}, "list<float64>"),
        (lambda row: {"y": row["x"].append(0.1) or row["x"]}, "list<float64>"),
        (lambda row: {"x": row["x"][:2]}, "list<float16>"),
        (lambda row: {"x": to_bfloat16(row["x"])}, "list<bfloat16>"),
        (lambda row: {"x": np.array(row["x"])}, "list<float64>"),
        (lambda row: {"x": [np.float32(item) for item in row["x"]]}, "list<float32>"),
    ],
)
def test_passed_through_value_keeps_its_type(function, expected_type):
    columns = {
        "x": FLOAT16_LISTS,
        "label": pa.array([1, 2], pa.int8()),
        "meta": pa.array([{"score": 0.1}, {"score": 0.2}], pa.struct({"score": pa.float32()})),
        "time": pa.array([datetime(2020, 1, 1), datetime(2021, 1, 1)], pa.timestamp("ms")),
        "pairs": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    assert list(get_type_names(process_rows(columns, transform=function)).values()) == [expected_type]


def test_swapped_columns_swap_types():
    columns = {"a": pa.array([0.5], pa.float32()), "b": pa.array([0.25], pa.float64())}
    result = process_rows(columns, transform=lambda row: {"a": row["b"], "b": row["a"]})
    assert get_type_names(result) == {"a": "float64", "b": "float32"}


@pytest.mark.parametrize(
    ("column", "expected_type"),
    [
        (np.arange(12, dtype=np.float32).reshape(2, 6), "list<float32>"),
        (np.arange(12, dtype=">i2").reshape(3, 2, 2).T, "list<list<int16>>"),
        (np.ma.masked_equal([[1, 2], [3, 1]], 1), "list<int64>"),
        (np.array([["a", "b"], ["c", "d"]]), "list<string>"),
        (np.zeros((2, 0), bool), "list<bool>"),
        (np.array([1j, 2], np.complex64), "complex64"),
        ([1j, None], "complex128"),
        (np.array([1j, None]), "complex128"),
        ([np.eye(2, dtype=np.float16), None], "list<list<float16>>"),
        (torch.tensor([1j, 2]).conj(), "complex64"),
        (torch.ones(3, 2, dtype=torch.bfloat16, requires_grad=True).T, "list<bfloat16>"),
    ],
)
def test_first_axis_of_a_batch_output_indexes_rows(column, expected_type):
    result = transform_batch(lambda batch: {"x": column})
    assert get_type_names(result) == {"x": expected_type}
    values = column if isinstance(column, list) else column.tolist()
    expected = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
    assert [row["x"] for row in get_kept_rows(result)] == expected


@pytest.mark.parametrize("buffer", [np.zeros(1), torch.zeros(1)])
def test_row_transform_may_reuse_its_output_buffer(buffer):
    def fill_buffer(row):
        buffer[:] = row["id"]
        return {"x": buffer}

    assert get_kept_rows(process_rows({"id": [1, 2]}, transform=fill_buffer)) == [{"x": [1]}, {"x": [2]}]


def test_scalar_batch_output_raises_usage_error():
    with pytest.raises(UsageError, match='a scalar for "x"'):
        transform_batch(lambda batch: {"x": torch.tensor(1)})


@pytest.mark.parametrize(
    "create_value",
    [
        lambda: torch.zeros(1, 2).to(torch.float8_e4m3fn),
        lambda: torch.zeros(1, 2).to_sparse(),
        lambda: torch.zeros(1, 2, device="meta"),
        lambda: np.zeros((1, 2), np.clongdouble),
    ],
)
@pytest.mark.parametrize("per", ["row", "batch"])
def test_unstorable_array_rejects_its_row(create_value, per):
    result = process_rows({"id": [1]}, transform={"function": lambda _: {"x": create_value()}, "per": per})
    [reject] = result.rejects
    assert '"x" holds a' in reject.detail
    assert "cannot be stored" in reject.detail


@pytest.mark.parametrize(
    ("values", "expected_type", "expected_values"),
    [
        ([1, 0.5, 2j, None], "complex128", [1, 0.5, 2j, None]),
        ([to_bfloat16([1.5]), None, to_bfloat16([])], "list<bfloat16>", [[1.5], None, []]),
        ([to_bfloat16([1.5]), torch.tensor([0.25])], "list<float64>", [[1.5], [0.25]]),
        ([[{"z": np.complex64(1j)}]], "list<struct<z: complex64>>", [[{"z": 1j}]]),
        ([to_bfloat16(1.5), "text"], "json", [1.5, "text"]),
    ],
)
def test_inference_preserves_mixed_values(values, expected_type, expected_values):
    array = make_batch([{"x": value} for value in values])["x"]
    assert (format_type(array.type), to_values(array)) == (expected_type, expected_values)


@pytest.mark.parametrize("other", ["text", 2**53 + 1])
def test_inference_rejects_complex_numbers_mixed_with_incompatible_values(other):
    with pytest.raises(SchemaError, match='"x" holds complex'):
        make_batch([{"x": 1j}, {"x": other}])


@pytest.mark.parametrize(
    ("first", "second", "expected_type"),
    [
        ("bfloat16", "float16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("bfloat16", "int8", "float64"),
        ("complex64", "bfloat16", "complex64"),
        ("complex64", "float64", "complex128"),
        ("complex64", "int32", "complex128"),
        ("complex64", "complex128", "complex128"),
    ],
)
def test_unified_type_represents_both_types(first, second, expected_type):
    data_type = unify_types([parse_type(first), parse_type(second)], ("x",))
    assert format_type(data_type) == expected_type
    for name in (first, second):
        [batch] = process_rows([{"x": 3}, {"x": None}], columns={"x": name}).batches
        assert to_values(conform_array(batch["x"], data_type)) == [3, None]


def test_bfloat16_rounds_once_to_the_nearest_value():
    all_values = promote_bfloat16(np.arange(0x7F80, dtype=np.uint16).view(BFLOAT16)).astype(np.float64)
    lower, upper = all_values[:-1], all_values[1:]
    midpoints = (lower + upper) / 2
    assert Fraction(midpoints[-1]) * 2 == Fraction(lower[-1]) + Fraction(upper[-1])
    even = np.where(np.arange(len(lower)) % 2, upper, lower)
    cases = ((np.nextafter(midpoints, 0), lower), (midpoints, even), (np.nextafter(midpoints, np.inf), upper))
    for values, expected in cases:
        for sign in (1, -1):
            assert np.array_equal(promote_bfloat16(cast_values(sign * values, BFLOAT16)), sign * expected)
    nans = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], np.uint32).view(np.float32)
    assert np.isnan(promote_bfloat16(cast_values(nans, BFLOAT16))).all()


@pytest.mark.parametrize(
    ("rule", "values", "expected_positions"),
    [
        ("bfloat16", [0.1, math.nan, math.inf, 3.4e38, None], [4]),
        ("bfloat16", [256, 257, 2**62], [2]),
        ("bfloat16", [0.1, "0.1", True], [2, 3]),
        ("complex64", [0.1j, 1e39j, 1], [2]),
        ("complex64", [2**24, 2**24 + 1], [2]),
        ("float64", [1 + 0j, None], [1]),
        ("int8", list(to_bfloat16([3, 3.5, 128])), [2, 3]),
        ("json", [1j], [1]),
        ({"type": "bfloat16", "max": 0.1}, [0.1, 0.11], [2]),
        ({"type": "bfloat16", "values": [0.1]}, [0.1, 0.11], [2]),
        ({"finite": True}, [to_bfloat16([1]), to_bfloat16([1, math.inf])], [2]),
        ({"finite": True}, [1j, complex(0, math.nan)], [2]),
        ({"min": 0}, [1j, None], [1]),
        ({"shape": [2]}, [to_bfloat16([1, 2]), to_bfloat16([1])], [2]),
        ("list<bfloat16, 2>", [[1, 2], [1], None], [2]),
    ],
)
def test_rules_apply_to_bfloat16_and_complex_numbers(rule, values, expected_positions):
    assert (
        get_rejected_positions(process_rows([{"x": value} for value in values], columns={"x": rule}))
        == expected_positions
    )


def test_rule_applies_to_complex_numbers_in_a_list_of_objects():
    rows = [{"x": [{"z": 1j}]}, {"x": []}, {"x": [{"z": complex(math.inf)}]}]
    assert get_rejected_positions(process_rows(rows, columns={"x.z": {"finite": True}})) == [3]


def test_append_to_bfloat16_accepts_only_exact_values():
    result = process_rows([{"x": [1.5]}, {"x": [0.1]}], existing=[{"x": to_bfloat16([1])}])
    assert (get_type_names(result), get_rejected_positions(result)) == ({"x": "list<bfloat16>"}, [2])


def test_equal_numbers_have_one_unique_key_in_every_type():
    assert encode_key([complex(2, -0.0), complex(-0.0, 1)]) == encode_key([2, 1j]) != encode_key([2, 2j])


def test_ml_dtypes_bfloat16_is_recognised_by_its_scalar_type():
    dtype = np.dtype((type("bfloat16", (np.void,), {}), 2))
    array = to_array(to_bfloat16([1.5, -2])).view(np.int16).view(dtype)
    column = make_batch([{"x": array}])["x"]
    assert (format_type(column.type), to_values(column)) == ("list<bfloat16>", [[1.5, -2]])
