"""A user's function may change, drop and multiply rows, and every source row is counted."""

import sys
import textwrap
import uuid
from pathlib import Path

import pyarrow as pa
import pytest

from shardmill.errors import UsageError
from shardmill.format.types import JSON
from shardmill.tasks.transforms.fingerprint import compute_fingerprint
from tests.tasks.row_processing import get_kept_rows, get_rejected_positions, make_settings, process_rows

NUMBERS = [{"n": number} for number in range(100)]


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes code as a module in the working directory, and returns the import path of its function `f`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    name = f"module_{uuid.uuid4().hex}"

    def write_module(code):
        header = "import numpy as np, pyarrow as pa, pyarrow.compute as pc\n"
        Path(f"{name}.py").write_text(header + textwrap.dedent(code))
        return f"{name}:f"

    return write_module


def make_batch_transform(function):
    return {"function": function, "per": "batch"}


def test_row_transform_can_change_drop_and_multiply_rows(write_module):
    function = write_module("""
        def f(row):
            for copy in range(row["n"]):
                row["copy"] = copy
                yield row
    """)
    result = process_rows(NUMBERS[:3], transform=function)
    assert get_kept_rows(result) == [{"n": 1, "copy": 0}, {"n": 2, "copy": 0}, {"n": 2, "copy": 1}]
    assert (result.read_count, result.dropped_count, result.added_count) == (3, 1, 1)


def test_exception_rejects_its_row_with_its_message(write_module):
    result = process_rows(
        NUMBERS[:3], transform=write_module("def f(row): return {'x': 2 // (row['n'] - 1)}")
    )
    assert get_kept_rows(result) == [{"x": -2}, {"x": 2}]
    (reject,) = result.rejects
    assert (reject.position, reject.reason) == (2, "the transform raised ZeroDivisionError")
    assert ".py:2: " in reject.detail
    assert "by zero" in reject.detail


@pytest.mark.parametrize(
    "expression", ["{'n': object()}", "'text'", "[1]", "{1: 2}", "{'n': '\\ud800'}", "exit(1)"]
)
def test_unstorable_result_rejects_only_its_row(write_module, expression):
    result = process_rows(
        NUMBERS,
        transform=write_module(
            f"from sys import exit\ndef f(row): return {expression} if row['n'] == 41 else row"
        ),
    )
    assert get_rejected_positions(result) == [42]
    assert get_kept_rows(result) == NUMBERS[:41] + NUMBERS[42:]


def test_source_row_is_rejected_if_any_output_row_violates_a_rule(write_module):
    function = write_module("def f(row): return [row, {'n': row['n'] + 1}]")
    result = process_rows(NUMBERS[:3], transform=function, columns={"n": {"max": 2}})
    assert [row["n"] for row in get_kept_rows(result)] == [0, 1, 1, 2]
    assert (get_rejected_positions(result), result.added_count) == ([3], 2)


def test_row_transform_preserves_narrow_types(write_module):
    input_batch = pa.record_batch(
        {"e": pa.array([[0.1, 2]], pa.list_(pa.float32(), 2)), "i": pa.array([1], pa.int8()), "n": [2]}
    )
    input_batch = input_batch.add_column(0, "m", pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())))
    input_batch = input_batch.add_column(0, "t", pa.array([1], pa.timestamp("ns", "UTC")))
    (batch,) = process_rows(
        input_batch, transform=write_module("def f(row): return row | {'n': row['n'] / 2}")
    ).batches
    assert batch.schema.types == [*input_batch.schema.types[:4], pa.float64()]


def test_batch_transform_exception_rejects_only_the_invalid_rows(write_module):
    function = write_module("def f(batch): return {'x': pc.divide(1, pc.bit_wise_and(batch['n'], 31))}")
    result = process_rows(NUMBERS, transform=make_batch_transform(function))
    assert get_rejected_positions(result) == [1, 33, 65, 97]
    assert "divide by zero" in result.rejects[0].detail


def test_violations_after_a_reordering_batch_transform_map_to_source_rows(write_module):
    function = write_module("def f(batch): return pa.table(batch).sort_by([('n', 'descending')])")
    result = process_rows(NUMBERS, transform=make_batch_transform(function), columns={"n": {"min": 2}})
    assert get_rejected_positions(result) == [1, 2]


def test_aligned_batch_transform_runs_once_despite_rejects(write_module):
    function = write_module("""
        calls = []
        def f(batch):
            calls.append(1)
            return batch.append_column("calls", pa.repeat(len(calls), len(batch)))
    """)
    result = process_rows(NUMBERS, transform=make_batch_transform(function), columns={"n": {"min": 2}})
    assert (get_rejected_positions(result), {row["calls"] for row in get_kept_rows(result)}) == (
        [1, 2],
        {1},
    )


@pytest.mark.parametrize(
    ("expression", "dropped_count", "added_count"),
    [
        ("batch.filter(pc.less(batch['n'], 10))", 90, 0),
        ("pa.Table.from_batches([batch] * 3)", 0, 200),
        ("None", 100, 0),
    ],
)
def test_batch_transform_can_drop_and_multiply_rows(write_module, expression, dropped_count, added_count):
    result = process_rows(
        NUMBERS, transform=make_batch_transform(write_module(f"def f(batch): return {expression}"))
    )
    assert (result.dropped_count, result.added_count) == (dropped_count, added_count)


def test_batch_output_is_canonicalised_and_keeps_json(write_module):
    function = write_module(
        "def f(b): return b.append_column('s', pa.array(['a'] * len(b)).dictionary_encode())"
    )
    (batch,) = process_rows([{"x": 1}, {"x": "1"}], transform=make_batch_transform(function)).batches
    assert batch.schema.types == [JSON, pa.string()]


def test_invalid_function_raises_usage_error(write_module):
    with pytest.raises(UsageError, match="returned a int"):
        process_rows(NUMBERS, transform=make_batch_transform(write_module("def f(batch): return 3")))
    with pytest.raises(UsageError, match='Did you mean "ff"'):
        process_rows(NUMBERS, transform=write_module("def ff(row): pass"))
    with pytest.raises(UsageError, match="SyntaxError"):
        process_rows(NUMBERS, transform=write_module("def f(row) pass"))
    with pytest.raises(UsageError, match="No module named 'nowhere'"):
        process_rows(NUMBERS, transform="nowhere:f")


def test_fingerprint_covers_code_and_imports_but_not_comments(write_module):
    def compute_code_fingerprint(code):
        return compute_fingerprint(make_settings(transform=write_module(code)))

    Path("user_limits.py").write_text("LIMIT = 1")
    code = "from user_limits import LIMIT\ndef f(row): return {'limit': LIMIT}\n"
    original = compute_code_fingerprint(code)
    assert compute_code_fingerprint(f"# A remark.\n{code}\nif __name__ == '__main__': print(1)") == original
    assert compute_code_fingerprint(code.replace("'limit'", "'maximum'")) != original
    assert compute_code_fingerprint(code) == original
    Path("user_limits.py").write_text("LIMIT = 2")
    assert compute_code_fingerprint(code) != original
    assert get_kept_rows(process_rows(NUMBERS[:1], transform=write_module(code))) == [{"limit": 2}]


def test_objects_whose_keys_vary_between_batches_become_json(write_module):
    function = write_module("def f(row): return {'m': {'a': 1, 'b': 1} if row['n'] else {'a': 1}}")
    result = process_rows({"n": [0] * 4096 + [1]}, transform=function)
    assert result.batches[-1].schema.types == [JSON]
