"""A concurrent writer commits between a run's validation and its commit."""

import time

import pytest

from shardmill.errors import DatasetError
from shardmill.storage.store import Store
from shardmill.table.gc import collect_garbage
from shardmill.table.records import Catalog
from shardmill.tasks.report import RunFailedError
from tests.support.ingestion import BeforeStageHook, read_ids, write_ids
from tests.support.shards import write_jsonl

pytestmark = pytest.mark.integration


@pytest.fixture
def ingest_with_race(ingest, dataset_url):
    """Ingest, with a concurrent action just before the commit. Returns the report and the attempt count."""

    def run_ingestion(source, concurrent_action, **settings):
        observer = BeforeStageHook("commit", concurrent_action)
        return ingest(source, to=dataset_url, observer=observer, **settings), observer.stages.count("plan")

    return run_ingestion


def test_runs_on_disjoint_sources_both_commit_without_replanning(
    ingest, ingest_with_race, tmp_path, dataset_url
):
    source, concurrent_source = write_ids(tmp_path / "a.jsonl", [1]), write_ids(tmp_path / "b.jsonl", [2])
    report, attempt_count = ingest_with_race(source, lambda: ingest(concurrent_source, to=dataset_url))
    assert (read_ids(dataset_url), report.version, attempt_count) == ([2, 1], 2, 1)


def test_source_published_by_concurrent_run_is_skipped(ingest, ingest_with_race, tmp_path, dataset_url):
    shared = write_ids(tmp_path / "raw/a.jsonl", [1])
    write_ids(tmp_path / "raw/b.jsonl", [2])
    report, _ = ingest_with_race(tmp_path / "raw", lambda: ingest(shared, to=dataset_url))
    assert (read_ids(dataset_url), report.rows_added) == ([1, 2], 1)
    assert len(Store(dataset_url).list("chunks")) == 2


def test_older_content_never_replaces_newer(ingest, ingest_with_race, tmp_path, dataset_url):
    path = write_ids(tmp_path / "a.jsonl", [1])
    report, _ = ingest_with_race(path, lambda: ingest(write_ids(path, [2]), to=dataset_url))
    assert (read_ids(dataset_url), report.published) == ([2], False)


def test_source_renamed_between_runs_is_stored_once(ingest, ingest_with_race, tmp_path, dataset_url):
    path = write_ids(tmp_path / "raw/a.jsonl", [1])
    ingest_with_race(tmp_path / "raw", lambda: ingest(path.rename(path.with_name("b.jsonl")), to=dataset_url))
    assert read_ids(dataset_url) == [1]


def test_rows_are_validated_against_concurrently_committed_schema(
    ingest, ingest_with_race, tmp_path, dataset_url
):
    source, concurrent_source = (
        write_ids(tmp_path / "a.jsonl", [1, "x"]),
        write_ids(tmp_path / "b.jsonl", [2]),
    )
    with pytest.raises(RunFailedError, match=r'a\.jsonl, line 2: "id" is "x"'):
        ingest_with_race(source, lambda: ingest(concurrent_source, to=dataset_url))
    assert read_ids(dataset_url) == [2]


def test_concurrently_committed_settings_take_precedence(ingest, ingest_with_race, tmp_path, dataset_url):
    source = write_ids(tmp_path / "a.jsonl", [1])
    concurrent_source = write_jsonl(tmp_path / "b.jsonl", [{"id": 2, "x": 0}])
    with pytest.raises(DatasetError, match="other settings"):
        ingest_with_race(source, lambda: ingest(concurrent_source, to=dataset_url, keep=["id"]))


def test_concurrent_rows_count_towards_uniqueness(ingest, ingest_with_race, tmp_path, dataset_url):
    source, concurrent_source = (
        write_ids(tmp_path / "a.jsonl", [1, 2]),
        write_ids(tmp_path / "b.jsonl", [2, 3]),
    )
    with pytest.raises(RunFailedError, match="must be unique"):
        ingest_with_race(source, lambda: ingest(concurrent_source, to=dataset_url), unique="id")
    assert read_ids(dataset_url) == [2, 3]


def test_garbage_collected_chunks_are_reconverted(ingest, ingest_with_race, tmp_path, dataset_url):
    def collect_everything():
        time.sleep(1.1 if dataset_url.startswith("s3") else 0.02)  # The store's clock must tick.
        assert any(name.startswith("chunks") for name in collect_garbage(Store(dataset_url), "0").files)

    ingest(write_ids(tmp_path / "a.jsonl", [1]), to=dataset_url)
    _, attempt_count = ingest_with_race(write_ids(tmp_path / "b.jsonl", [2]), collect_everything)
    assert (read_ids(dataset_url), attempt_count) == ([1, 2], 2)


def test_version_that_expires_during_planning_is_replanned(ingest, tmp_path, monkeypatch):
    def supersede_and_collect(catalog, root):
        monkeypatch.setattr(Catalog, "read_version_records", read_version_records)
        ingest(write_ids(tmp_path / "b.jsonl", [2]), to=dataset)
        time.sleep(0.02)
        assert collect_garbage(Store(dataset), "0").versions_expired == [1]
        return read_version_records(catalog, root)

    read_version_records = Catalog.read_version_records
    dataset = tmp_path / "out"
    ingest(write_ids(tmp_path / "a.jsonl", [1]), to=dataset)
    monkeypatch.setattr(Catalog, "read_version_records", supersede_and_collect)
    observer = BeforeStageHook("plan", lambda: None)
    ingest(write_ids(tmp_path / "c.jsonl", [3]), to=dataset, observer=observer)
    assert observer.stages[:2] == ["plan", "plan"]
    assert read_ids(dataset) == [1, 2, 3]
