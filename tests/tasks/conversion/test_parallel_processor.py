"""Helper processes change nothing that a conversion stores or reports."""

import os
import random
import sys
import textwrap
from collections import Counter

import pyarrow as pa
import pytest

from shardmill.format.parquet import file as parquet_file
from shardmill.tasks.executors.helper_pool import HelperPool
from tests.support.shards import encode_jsonl, write_bytes, write_jsonl, write_parquet, write_tar
from tests.tasks.conversion.core_counts import CORE_COUNT, compare_core_counts, convert_shards, force_helpers

pytestmark = pytest.mark.integration

ROW_COUNT = 600


@pytest.fixture
def write_transform(tmp_path, monkeypatch):
    """Write a module whose `log_call` records the process and the row of a call in `calls.txt`."""

    def write_transform(source):
        header = f"""
            import os
            import numpy as np
            import pyarrow.compute as pc

            IS_HELPER = os.getpid() != {os.getpid()}

            def log_call(row_id):
                with open("calls.txt", "a") as file:
                    file.write(f"{{os.getpid()}} {{row_id}}\\n")
        """
        (tmp_path / "parallel_transform.py").write_text(textwrap.dedent(header) + textwrap.dedent(source))
        return "parallel_transform:transform"

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield write_transform
    sys.modules.pop("parallel_transform", None)


def generate_rows(seed=0):
    rng = random.Random(seed)
    return [
        {"id": index, "text": "x" * rng.randrange(60), "meta": {"score": rng.random()}}
        for index in range(ROW_COUNT)
    ]


def write_shard(directory, file_format):
    """Write `generate_rows()`, with records that the reader rejects or skips where the format has those."""
    rows = generate_rows()
    if file_format == "jsonl":
        lines = [*rows[:200], b"{broken", b"", *rows[200:400], *[b" " * 900] * 6, b"[]", *rows[400:]]
        write_bytes(directory / "raw/language=en/rows.jsonl", encode_jsonl(lines).removesuffix(b"\n"))
    elif file_format == "tar":
        members = [(f"{row['id']:04}.json", row) for row in rows]
        members[300:300] = [("broken.json", b"{broken"), ("README", b"")]
        write_tar(directory / "raw/rows.tar", members)
    else:
        table = pa.Table.from_pylist(rows).append_column("half", pa.array([0.5] * ROW_COUNT, pa.float16()))
        write_parquet(directory / "raw/rows.parquet", table)


@pytest.mark.parametrize("file_format", ["jsonl", "tar", "parquet"])
def test_row_transform_is_called_once_for_each_row(tmp_path, monkeypatch, write_transform, file_format):
    monkeypatch.setattr(parquet_file, "BATCH_BYTES", 2000)
    write_shard(tmp_path, file_format)
    transform = write_transform("""
        def transform(row):
            row = row.get("json", row)
            row_id = row.pop("id")
            log_call(row_id)
            if row_id % 37 == 36:
                raise ValueError(row_id)
            if row_id % 41 == 40:
                row["text"] = lambda: "neither storable nor picklable"
            if row_id == 500:
                row["late"] = 1
            for _ in range(row_id % 3):
                yield row | {"n": row_id, "vector": np.full(2, row_id, np.float32)}
    """)
    rules = {"n": {"max": 580}, "late": {"min": 0}}
    outcome = compare_core_counts(tmp_path, monkeypatch, transform=transform, columns=rules)
    assert len({reject.reason for reject in outcome.rejects}) >= 3
    assert all(outcome.helper_verdicts)
    calls = [line.split() for line in (tmp_path / "calls.txt").read_text().splitlines()]
    assert Counter(int(row_id) for _, row_id in calls) == dict.fromkeys(range(ROW_COUNT), 2)
    assert len({pid for pid, _ in calls}) == 1 + CORE_COUNT


def test_result_is_discarded_after_a_type_changes(tmp_path, monkeypatch, write_transform):
    rows = generate_rows()
    rows[150]["meta"]["extra"] = 1  # A struct becomes JSON.
    rows[300]["tags"] = {"a": 1}
    write_jsonl(tmp_path / "raw/rows.jsonl", rows)
    transform = write_transform("def transform(row): return row")
    outcome = compare_core_counts(tmp_path, monkeypatch, transform=transform)
    assert outcome.helper_verdicts.count(False) == 2 * CORE_COUNT


def test_rows_without_columns_are_kept(tmp_path, monkeypatch, write_transform):
    write_shard(tmp_path, "jsonl")
    transform = write_transform("def transform(row): return {} if row['id'] >= 100 else {'id': row['id']}")
    outcome = compare_core_counts(tmp_path, monkeypatch, transform=transform)
    assert sum(block["rows"] for chunk in outcome.chunks for block in chunk["blocks"]) == ROW_COUNT


def test_column_that_a_reject_made_json_is_narrowed_to_the_end(tmp_path, monkeypatch, write_transform):
    rows = generate_rows()
    rows[150] |= {"id": -1, "text": 5}
    write_jsonl(tmp_path / "raw/rows.jsonl", rows)
    transform = {"function": write_transform("def transform(batch): return batch"), "per": "batch"}
    outcome = compare_core_counts(tmp_path, monkeypatch, transform=transform, columns={"id": {"min": 0}})
    assert len(outcome.chunks) == 1
    assert not all(outcome.helper_verdicts)


@pytest.mark.parametrize(("limit", "expected_error"), [(1000, None), (30, "At least 51 rows rejected")])
def test_batch_transform_stops_at_the_same_row(tmp_path, monkeypatch, write_transform, limit, expected_error):
    write_shard(tmp_path, "jsonl")
    function = write_transform("""
        def transform(batch):
            assert all(row_id % 4 for row_id in batch["id"].to_pylist())
            return batch.filter(pc.not_equal(batch["id"], 101))
    """)
    transform = {"function": function, "per": "batch"}
    compare_core_counts(tmp_path, monkeypatch, expected_error, transform=transform, max_rejected_rows=limit)


def test_rows_of_a_dead_helper_are_processed_again(tmp_path, monkeypatch, write_transform):
    write_shard(tmp_path, "jsonl")
    transform = write_transform("""
        def transform(row):
            if IS_HELPER and row["id"] in (100, 200, 300):
                log_call(row["id"])
                os.kill(os.getpid(), 9)
            return row
    """)
    compare_core_counts(tmp_path, monkeypatch, transform=transform)
    assert len((tmp_path / "calls.txt").read_text().splitlines()) == CORE_COUNT


def test_error_of_a_helper_precedes_a_later_error_of_the_reader(tmp_path, monkeypatch, write_transform):
    write_bytes(tmp_path / "raw/rows.jsonl", encode_jsonl(generate_rows()) + b'{"truncated')
    function = write_transform("def transform(batch): return 5 if 570 in batch['id'].to_pylist() else batch")
    transform = {"function": function, "per": "batch"}
    compare_core_counts(tmp_path, monkeypatch, "The transform returned a int", transform=transform)


def test_helper_that_loads_edited_code_is_not_used(tmp_path, monkeypatch, write_transform):
    write_shard(tmp_path, "jsonl")
    transform = write_transform("def transform(row): return row")
    expected = convert_shards(tmp_path, monkeypatch, "one-core", transform=transform)
    force_helpers(monkeypatch)
    start_helpers = HelperPool._start_helpers
    edits = []

    def edit_and_start(pool, exit_stack):
        edits.append(write_transform("def transform(row): return {'edited': True}"))
        start_helpers(pool, exit_stack)

    monkeypatch.setattr(HelperPool, "_start_helpers", edit_and_start)
    actual = convert_shards(tmp_path, monkeypatch, "several-cores", transform=transform)
    assert edits
    assert (actual.chunks, actual.helper_verdicts) == (expected.chunks, [])


def test_transform_stays_in_the_process_of_a_custom_reader(tmp_path, monkeypatch, write_transform):
    write_bytes(tmp_path / "raw/rows.bin", b"0")
    transform = write_transform("""
        MISSING = object()

        def read(file):
            return ({"id": row_id, "value": MISSING} for row_id in range(2000))

        def transform(row):
            return row | {"value": row["value"] is MISSING}
    """)
    force_helpers(monkeypatch)
    settings = {"transform": transform, "reader": "parallel_transform:read"}
    outcome = convert_shards(tmp_path, monkeypatch, "dataset", **settings)
    assert (outcome.error, outcome.helper_verdicts) == (None, [])
