"""Appended rows must be compatible with the existing columns."""

import numpy as np
import pyarrow as pa
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import SchemaError
from shardmill.format.columns import Columns
from shardmill.tasks.validation.schema_changes import find_schema_changes, validate_schema_changes
from tests.support.effort import get_repeat_count
from tests.tasks.row_processing import get_kept_rows, get_rejected_positions, make_batch, process_rows

pytestmark = pytest.mark.integration

FIXED_SIZE_LISTS = pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2))


def make_data(values):
    if isinstance(values, list):
        return [{"id": 0, "x": value} for value in values]
    return {"id": [0], "x": values}


def find_changes(existing, batches):
    old_columns = Columns.from_batch(make_batch(existing))
    return find_schema_changes(old_columns, Columns.merge([old_columns, *map(Columns.from_batch, batches)]))


@pytest.mark.parametrize(
    ("existing_values", "valid_value", "invalid_value", "allowance"),
    [
        ([1], 2, None, "nulls"),
        ([1], 2, "n/a", "type"),
        ([1], 2, 1.5, "type"),
        ([1], 2, 2**63, "type"),
        ([1], 2, True, "type"),
        ([0.5], 2, 2**53 + 1, "type"),
        (["a"], None, 3, "type"),
        (pa.array([1], pa.int8()), 127, 128, "type"),
        (pa.array([1], pa.float32()), 0.5, 0.1, "type"),
        ([[1.0, 2.0]], [3, 4], [1.0], "ragged"),
        ([[1.0, 2.0]], [3, 4], [1.0, None], "nulls"),
        ([[[1], [2]]], [[3], [4]], [[1], [2, 3]], "ragged"),
        (FIXED_SIZE_LISTS, [3, 4], [1.0], "ragged"),
        ([{"a": 1, "s": "x"}], {"a": 2, "s": None}, {"s": "y"}, "nulls"),
        ([{"a": 1}], {"a": 2}, {"a": "x"}, "type"),
        ([{"a": 1}], {"a": 2}, None, "nulls"),
    ],
)
def test_incompatible_row_is_rejected_with_a_working_allow_hint(
    existing_values, valid_value, invalid_value, allowance
):
    result = process_rows(make_data([valid_value, invalid_value]), make_data(existing_values))
    assert (get_kept_rows(result), get_rejected_positions(result)) == (make_data([valid_value]), [2])
    assert not find_changes(make_data(existing_values), result.batches)

    hint = yaml.safe_load(result.rejects[0].detail.partition("config file: ")[2])
    assert hint == {"allow": {"x": [allowance]}}
    allowed_result = process_rows(make_data([valid_value, invalid_value]), make_data(existing_values), **hint)
    assert not allowed_result.rejects
    changes = find_changes(make_data(existing_values), allowed_result.batches)
    validate_schema_changes(changes, hint["allow"])
    with pytest.raises(SchemaError, match=rf"allow: \{{x: \[.*{allowance}"):
        validate_schema_changes(changes, {})


def test_missing_column_is_rejected_only_if_it_has_an_element_spec():
    existing = [{"label": 1, "text": "a"}]
    assert get_rejected_positions(process_rows([{"text": "b"}], existing)) == [1]
    assert not process_rows([{"label": 2}], existing).rejects


def test_new_columns_new_fields_and_first_values_are_accepted_and_reported():
    existing = [{"empty": None, "tags": [], "meta": {"a": 1}}]
    result = process_rows(
        [{"empty": 3, "tags": [3, "PER"], "meta": {"a": 2, "b": "x"}, "new": 0.5}], existing
    )
    changes = find_changes(existing, result.batches)
    assert [change.change_type for change in changes] == ["first values", "first values", "new fields", "new"]
    assert str(changes[-1]) == '"new" is new, as float64.'
    validate_schema_changes(changes, {})


def test_unbounded_keys_do_not_convert_a_struct_to_json():
    wide = {"a": 2} | {f"key{index}": 1 for index in range(2000)}
    assert get_rejected_positions(process_rows(make_data([{"a": 2}, wide]), make_data([{"a": 1}]))) == [2]


@pytest.mark.parametrize(
    ("existing_value", "new_value"), [({"a": [0], "b": "a"}, {"a": [], "b": 0}), ([0], [0.5, 0.5])]
)
def test_allowed_type_change_does_not_hide_another_length(existing_value, new_value):
    rows, existing_rows = make_data([new_value]), make_data([existing_value])
    assert get_rejected_positions(process_rows(rows, existing_rows, allow={"x": ["type"]})) == [1]
    assert not process_rows(rows, existing_rows, allow={"x": ["type", "ragged"]}).rejects


def test_allow_hint_keeps_current_entries_and_quotes_names():
    (reject,) = process_rows([{"no": None}], [{"no": 1}], allow={"no": ["type"], "a: b": ["ragged"]}).rejects
    assert yaml.safe_load(reject.detail.partition("config file: ")[2]) == {
        "allow": {"no": ["type", "nulls"], "a: b": ["ragged"]}
    }


def test_rows_of_the_existing_type_are_not_copied():
    batch = make_batch({"x": pa.FixedSizeListArray.from_arrays(np.zeros(8, np.float32), 2)})
    assert (
        process_rows(batch, {"x": FIXED_SIZE_LISTS}).batches[0]["x"].buffers()[2].address
        == batch["x"].buffers()[2].address
    )


numbers = st.sampled_from([0, 1, 2.0, 0.5, 2**53 + 1, 2**63])
scalars = st.one_of(numbers, st.just("a"), st.booleans(), st.none())
VALUE_STRATEGIES = [
    st.integers(0, 3),
    numbers,
    scalars,
    st.lists(st.integers(0, 3), min_size=2, max_size=2),
    st.lists(scalars, max_size=2),
    st.fixed_dictionaries({"a": st.integers(0, 3)}),
    st.fixed_dictionaries({"a": st.lists(numbers, max_size=1), "b": scalars}),
    st.dictionaries(st.sampled_from("abcde"), scalars, max_size=4),
    st.lists(st.dictionaries(st.sampled_from("ab"), scalars, min_size=1), max_size=2),
]
values = st.sampled_from([*VALUE_STRATEGIES, st.one_of(VALUE_STRATEGIES)]).flatmap(
    lambda strategy: st.lists(strategy, min_size=1, max_size=4)
)


def drop_null_fields(value):
    if isinstance(value, dict):
        return {key: drop_null_fields(item) for key, item in value.items() if item is not None}
    return [drop_null_fields(item) for item in value] if isinstance(value, list) else value


@settings(max_examples=get_repeat_count(600, 3000))
@given(values, values, st.sets(st.sampled_from(["nulls", "ragged", "type"]), max_size=2))
def test_accepted_rows_are_unchanged_and_pass_schema_validation(existing_values, new_values, allowances):
    allow = {"x": sorted(allowances)}
    result = process_rows(make_data(existing_values + new_values), make_data(existing_values), allow=allow)
    assert all(position > len(existing_values) for position in get_rejected_positions(result))
    expected = [
        row
        for position, row in enumerate(make_data(existing_values + new_values), 1)
        if position not in get_rejected_positions(result)
    ]
    assert drop_null_fields(get_kept_rows(result)) == drop_null_fields(expected)
    validate_schema_changes(find_changes(make_data(existing_values), result.batches), allow)
