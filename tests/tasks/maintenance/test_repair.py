"""A repair reproduces the stored rows exactly, or publishes nothing and reports the fix."""

import json
import shutil

import pyarrow as pa
import pytest

from shardmill.format.columns import Columns
from shardmill.format.version import Version
from shardmill.storage.store import Store
from shardmill.table.commit import commit_update, create_next_root
from shardmill.tasks.config.transform import Transform
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.maintenance.verify import verify_dataset
from shardmill.tasks.readers.jsonl import exact, lines
from tests.support.ingestion import read_ids, read_rows, write_ids
from tests.support.servers import run_web_server
from tests.support.shards import write_bytes, write_jsonl

pytestmark = pytest.mark.integration

TRANSFORM = "tests.tasks.maintenance.test_repair:drop_blocked_row"


def drop_blocked_row(row):
    with open("policy.json") as file:
        policy = json.load(file)
    return None if row["id"] in policy["blocked"] else {policy["name"]: row["id"]}


def set_policy(blocked=(), name="id"):
    with open("policy.json", "w") as file:
        json.dump({"blocked": blocked, "name": name}, file)


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "out"


@pytest.fixture
def delete_chunks_and_repair(dataset, scheduler):
    """Returns the error message of the repair, or None after asserting that the rows are unchanged."""
    old_rows = []

    def run_repair():
        old_rows[:] = old_rows or read_rows(dataset)
        shutil.rmtree(dataset / "chunks", ignore_errors=True)
        version = Version.open(dataset).root.version
        with AutoExecutor(scheduler=scheduler) as executor:
            report = verify_dataset(
                str(dataset), executor, repair=True, transform=Transform(function=TRANSFORM)
            )
        if report.ok:
            assert repr(read_rows(dataset)) == repr(old_rows)
        else:
            assert Version.open(dataset).root.version == version
            assert "`shardmill ingest` command with --rebuild" in report.unrepaired
            assert not list(dataset.glob("receipts/*"))
        return report.unrepaired

    return run_repair


def commit_as_format_1(dataset, **changes):
    commit_update(
        Store(dataset), lambda root: create_next_root(root, "ingest", {}, flat_tensors=True, **changes)
    )


@pytest.mark.parametrize("policy", [([],), ([1, 2],), ([1, 2, 3],), ([2],), ([1], "other")], ids=str)
def test_transform_with_different_output_repairs_nothing(ingest, dataset, delete_chunks_and_repair, policy):
    set_policy([1])
    ingest(write_ids("a.jsonl", [1, 2, 3]), to=dataset, transform=TRANSFORM)
    set_policy(*policy)
    assert "a.jsonl again does not give" in delete_chunks_and_repair()
    set_policy([1])
    assert delete_chunks_and_repair() is None


def test_repair_reproduces_rows_with_or_without_append_cast(ingest, dataset, delete_chunks_and_repair):
    set_policy()
    ingest(write_ids("a.jsonl", [1]), write_ids("b.jsonl", [0.5]), to=dataset, transform=TRANSFORM)
    ingest(write_ids("c.jsonl", [2]), to=dataset, transform=TRANSFORM)
    ingest(write_ids("d.jsonl", [3, "no"]), to=dataset, transform=TRANSFORM, max_rejected_rows=1)
    assert (delete_chunks_and_repair(), read_ids(dataset)) == (None, [1, 0.5, 2, 3])


def test_repair_keeps_codec(ingest, dataset, delete_chunks_and_repair):
    set_policy()
    ingest(write_ids("a.jsonl", [1]), to=dataset, transform=TRANSFORM, compression="zstd")
    ingest(write_ids("b.jsonl", []), to=dataset, transform=TRANSFORM, compression="none")
    assert delete_chunks_and_repair() is None


def test_values_parsed_differently_by_format_1_are_not_replaced(
    ingest, dataset, delete_chunks_and_repair, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(exact, "decode_strictly", lambda text: json.loads(text.replace(b"1", b"2")))
        ingest(write_ids("a.jsonl", [1]), to=dataset)
    commit_as_format_1(dataset)
    assert "does not give the counts, types and checksums" in delete_chunks_and_repair()
    ingest("a.jsonl", to=dataset, rebuild=True)
    assert read_ids(dataset) == [1]


def test_columns_chosen_by_format_1_are_kept(ingest, dataset, delete_chunks_and_repair):
    ingest(*(write_jsonl(f"{value}.jsonl", [{"boxes": [{"x": value}]}]) for value in (1, 0.5)), to=dataset)
    commit_as_format_1(
        dataset, columns=Columns.from_batch(pa.record_batch({"boxes": [[{"x": 0.5}]]})).to_stored()
    )
    assert delete_chunks_and_repair() is None


def test_source_accepted_only_by_format_1_is_reported_with_cause(
    ingest, dataset, delete_chunks_and_repair, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(lines, "_TRUNCATION_REASONS", ())
        ingest(write_bytes("a.jsonl", b'{"id": 1}\n{"id'), to=dataset, max_rejected_rows=1)
    message = delete_chunks_and_repair()
    assert ("a.jsonl: it is truncated" in message, "--max-rejected" in message) == (True, False)


def test_changed_code_is_reported(ingest, dataset, delete_chunks_and_repair):
    ingest(write_ids("a.jsonl", [1]), to=dataset)
    commit_as_format_1(dataset, settings={"fingerprint": "another"})
    assert "has changed. Restore the original" in delete_chunks_and_repair()


@pytest.mark.parametrize("query", ["token=HUSH", "X-Amz-Signature=HUSH"])
@pytest.mark.parametrize("status", [200, 403, 404])
def test_source_that_requires_query_is_reported(ingest, dataset, delete_chunks_and_repair, query, status):
    with run_web_server(
        lambda request: (200, {}, b'{"id": 1}\n') if query in request.path else (status, {}, b"{}")
    ) as server:
        ingest(f"{server.url}/a.jsonl?{query}", to=dataset)
        message = delete_chunks_and_repair()
    assert ("needs a query" in message, "--prune" in message) == (True, False)
