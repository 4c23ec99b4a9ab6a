"""Declared rules, against a reference model that checks one Python value at a time."""

import datetime
import itertools
import math
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardmill.errors import UsageError
from shardmill.format.types import format_type
from shardmill.format.values import build_json_array
from shardmill.tasks.config.type_names import parse_type
from shardmill.tasks.conversion.batch_processor import BatchProcessor
from shardmill.tasks.validation.column_names import validate_column_names
from tests.support.effort import get_repeat_count
from tests.tasks.row_processing import (
    get_kept_rows,
    get_rejected_positions,
    make_batch,
    make_rows,
    make_settings,
    process_rows,
)

pytestmark = pytest.mark.integration

BOUNDARY_INTEGERS = [
    0,
    1,
    -1,
    127,
    128,
    255,
    256,
    2**24 + 1,
    2**53 + 1,
    2**63 - 1,
    2**63,
    -(2**63),
    2**64,
    10**30,
]
integers = st.sampled_from(BOUNDARY_INTEGERS) | st.integers(-5, 5)
floats = st.sampled_from([0.0, 0.5, 0.1, 3.0, -2.0, 300.0, 1e30, 1e300, 2.0**63, math.inf, math.nan])
texts = st.sampled_from(["", "a", "ab", "a\n", "3", "é", "abc"])
scalars = st.one_of(integers, floats, texts, st.booleans())
json_values = st.recursive(
    scalars | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner, max_size=2),
    max_leaves=5,
)
pairs = st.lists(integers | floats, min_size=1, max_size=3)
# Homogeneous columns take the typed code path, and mixed ones the JSON path.
VALUE_STRATEGIES = [
    integers,
    floats,
    texts,
    pairs,
    st.lists(pairs, max_size=2),
    st.lists(texts, max_size=2),
    json_values,
]
columns = st.sampled_from(
    [*VALUE_STRATEGIES, st.fixed_dictionaries({"a": integers, "b": texts | st.none()})]
).flatmap(lambda values: st.lists(values | st.none(), min_size=1, max_size=6))
NUMBER_TYPES = ["int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"]
OTHER_TYPES = ["string", "bool", "json", "list<float32>", "list<int64, 2>", "list<list<float64, 2>>"]
INVALID = object()


def cast_with_model(value, data_type):
    """Return `value` as `data_type` stores it, or INVALID."""
    if value is None or data_type == pa.json_():
        return value
    if pa.types.is_struct(data_type):
        if type(value) is not dict or any(
            value[key] is not None for key in value if key not in data_type.names
        ):
            return INVALID
        fields = {field.name: cast_with_model(value.get(field.name), field.type) for field in data_type}
        return INVALID if INVALID in fields.values() else fields
    if hasattr(data_type, "value_type"):
        if type(value) is not list or len(value) != getattr(data_type, "list_size", len(value)):
            return INVALID
        items = [cast_with_model(item, data_type.value_type) for item in value]
        return INVALID if INVALID in items else items
    if data_type in (pa.string(), pa.bool_()):
        return value if type(value) is (str if data_type == pa.string() else bool) else INVALID
    if type(value) not in (int, float):
        return INVALID
    if pa.types.is_integer(data_type):
        limits = np.iinfo(format_type(data_type))
        return int(value) if limits.min <= value <= limits.max and value == int(value) else INVALID
    with np.errstate(over="ignore"):
        rounded = float(np.dtype(format_type(data_type)).type(float(value)))
    if type(value) is int:
        return rounded if rounded == value else INVALID
    return rounded if math.isinf(rounded) == math.isinf(value) else INVALID


def get_leaves(value):
    if type(value) is list:
        return [leaf for item in value for leaf in get_leaves(item)]
    return [] if value is None else [value]


def has_shape(value, shape):
    if not shape or type(value) is not list:
        return not shape and value is not None and type(value) is not list
    return shape[0] in (None, len(value)) and all(has_shape(item, shape[1:]) for item in value)


def is_number(value):
    return type(value) in (int, float)


MODELS = {
    "min": lambda value, minimum: all(is_number(item) and item >= minimum for item in get_leaves(value)),
    "max": lambda value, maximum: all(is_number(item) and item <= maximum for item in get_leaves(value)),
    "finite": lambda value, _: all(is_number(item) and math.isfinite(item) for item in get_leaves(value)),
    "values": lambda value, allowed: all(
        any(item == candidate and (type(item) is bool) == (type(candidate) is bool) for candidate in allowed)
        for item in get_leaves(value)
    ),
    "pattern": lambda value, regex: all(
        type(item) is str and re.fullmatch(regex, item) for item in get_leaves(value)
    ),
    "length": lambda value, length: type(value) in (str, list) and len(value) == length,
    "min_length": lambda value, length: type(value) in (str, list) and len(value) >= length,
    "max_length": lambda value, length: type(value) in (str, list) and len(value) <= length,
    "shape": has_shape,
}
RULES = [
    *({"min": minimum} for minimum in (0, 0.5, -2, 256)),
    *({"max": maximum} for maximum in (1, 0.1, 255)),
    *({"values": allowed} for allowed in ([0, 3, 2**63 - 1], ["a", "3"], [0.5, "ab"], [True])),
    *({"pattern": regex} for regex in ("a", "a|ab", ".")),
    *({"shape": shape} for shape in ([2], [None, 2], [1, None])),
    {"finite": True},
    {"length": 1},
    {"min_length": 1, "max_length": 2},
]


@settings(max_examples=get_repeat_count(100, 500))
@given(columns)
@example([2**24 + 1, 2**64])
def test_declared_type_stores_representable_values_and_rejects_others(values):
    batch = make_batch([{"x": value} for value in [None, *values]]).slice(1)
    values = [row["x"] for row in get_kept_rows(process_rows(batch))]
    for name in [*NUMBER_TYPES, *OTHER_TYPES, "struct<a: int8>", "struct<a: float64, b: string>"]:
        result = process_rows(batch, columns={"x": name})
        expected = [cast_with_model(value, parse_type(name)) for value in values]
        assert get_rejected_positions(result) == [
            position for position, value in enumerate(expected, 1) if value is INVALID
        ], name
        assert repr([row["x"] for row in get_kept_rows(result)]) == repr(
            [value for value in expected if value is not INVALID]
        )
        assert all(format_type(output.schema.types[0]) == name for output in result.batches)


@settings(max_examples=get_repeat_count(100, 500))
@given(columns)
def test_rules_match_the_row_by_row_model(values):
    batch = make_batch([{"x": value} for value in [None, *values]]).slice(1)
    for rule in RULES:
        validity = [
            value is None or all(MODELS[name](value, argument) for name, argument in rule.items())
            for value in values
        ]
        expected = [position for position, is_valid in enumerate(validity, 1) if not is_valid]
        assert get_rejected_positions(process_rows(batch, columns={"x": rule})) == expected, rule


def test_every_pair_of_number_types_casts_exactly():
    numbers = [*BOUNDARY_INTEGERS, 0.5, -129, 65504.0, 2.0**64, math.inf]
    for source, target in itertools.product(map(parse_type, NUMBER_TYPES), NUMBER_TYPES):
        values = [
            value for value in (cast_with_model(number, source) for number in numbers) if value is not INVALID
        ]
        result = process_rows({"x": pa.array(np.array(values, format_type(source)))}, columns={"x": target})
        expected = [cast_with_model(value, parse_type(target)) for value in values]
        assert [row["x"] for row in get_kept_rows(result)] == [
            value for value in expected if value is not INVALID
        ]


def test_batch_is_passed_through_without_settings():
    rows = make_rows([{"x": 1}])
    assert BatchProcessor(make_settings())(rows).batches[0] is rows.batch


def test_reject_names_the_column_the_value_and_the_rule():
    result = process_rows(
        [{"label": 1}, {"label": "n/a"}, {"label": 12}], columns={"label": {"type": "int8", "max": 9}}
    )
    assert [(reject.reason, reject.detail) for reject in result.rejects] == [
        ('"label" is no int8', '"label" is "n/a", but the column is declared as int8.'),
        ('"label" is out of range', '"label" is 12, but its numbers must be at most 9.'),
    ]


def test_rejected_row_does_not_leave_its_column_as_json():
    processor = BatchProcessor(make_settings(columns={"x": {"min": 0}}))
    for values in ([1, "n/a"], [2]):
        assert processor(make_rows({"x": build_json_array(values)})).batches[0].schema.types == [pa.int64()]


def test_required_rejects_nulls_and_absent_columns():
    assert get_rejected_positions(
        process_rows([{"x": 1}, {"x": None}, {}], columns={"x": {"required": True}})
    ) == [2, 3]
    (reject,) = process_rows([{"label": 1}], columns={"lable": {"required": True}}).rejects
    assert 'Did you mean "label"?' in reject.detail


def test_bounds_are_rounded_to_the_declared_float_type():
    assert not process_rows(
        [{"x": 0.1}], columns={"x": {"type": "float32", "max": 0.1, "values": [0.1]}}
    ).rejects


def test_timestamps_and_decimals_are_cast_only_without_loss():
    times = [datetime.datetime(2020, 1, 1), datetime.datetime(2020, 1, 1, 0, 0, 0, 5), None]
    assert get_rejected_positions(process_rows({"t": times}, columns={"t": "timestamp[ms]"})) == [2]
    assert get_rejected_positions(process_rows({"t": times}, columns={"t": "timestamp[us, tz=UTC]"})) == [
        1,
        2,
    ]
    assert get_rejected_positions(
        process_rows({"t": [datetime.datetime(9999, 1, 1)]}, columns={"t": "timestamp[ns]"})
    ) == [1]
    prices = {"p": [Decimal("0.10"), Decimal("0.15"), Decimal("2.00")]}
    assert get_rejected_positions(
        process_rows(prices, columns={"p": {"type": "decimal128(5, 1)", "min": 0.1, "max": 1}})
    ) == [
        2,
        3,
    ]


@pytest.mark.parametrize("other", [{"width": 3}, {"width": 3, "more": 1}])
def test_dotted_name_selects_a_field_of_structs_and_json(other):
    rows = [{"json": {"width": 300}, "seg.png": b"1"}, {"json": other, "seg.png": b"1"}]
    result = process_rows(rows, columns={"json.width": {"min": 100}}, keep=["json.width", "seg.png"])
    assert get_kept_rows(result) == [{"json.width": 300, "seg.png": b"1"}]


@pytest.mark.parametrize("number", [3, 0.5], ids=["structs", "json"])
def test_dotted_name_selects_a_field_in_a_list_of_objects(number):
    lists = [[{"x": 1}, {"x": number}], [], None, [{"x": 2}, {"x": -1}]]
    rows = [{"boxes": boxes} for boxes in lists]
    result = process_rows(rows, columns={"boxes.x": {"type": "list<float32>", "min": 0}})
    assert (repr(get_kept_rows(result)), get_rejected_positions(result)) == (repr(rows[:3]), [4])
    assert [row["boxes.x"] for row in get_kept_rows(process_rows(rows, keep=["boxes.x"]))] == [
        [1, number],
        None,
        None,
        [2, -1],
    ]
    row_settings = make_settings(columns={"boxes.x": {"min": 0}, "boxes.y": {"min": 0}})
    processor = BatchProcessor(row_settings)
    processor(make_rows(rows))
    with pytest.raises(UsageError, match=r'names the column "boxes\.y"'):
        validate_column_names(row_settings, processor.seen_names)


def test_struct_field_is_stored_in_its_declared_type():
    result = process_rows([{"m": {"w": 3, "s": "a"}}, {"m": None}], columns={"m.w": "uint8"})
    assert format_type(result.batches[0].schema.types[0]) == "struct<w: uint8, s: string>"
    assert get_kept_rows(result) == [{"m": {"w": 3, "s": "a"}}, {"m": None}]
