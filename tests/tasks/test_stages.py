"""The stages of `Pipeline`, called one at a time, with a check between validate and commit."""

import pickle

import pytest

from shardmill.errors import UsageError
from shardmill.format.version import Version
from shardmill.storage.store import Store
from shardmill.table.commit import CommitFailedError
from shardmill.table.gc import collect_garbage
from shardmill.tasks.commit import conflicts
from shardmill.tasks.commit.conflicts import CommitConflictError, retry_on_conflict
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.pipeline import Pipeline
from shardmill.tasks.progress import Observer
from shardmill.tasks.report import RunFailedError
from tests.support.in_process import InProcessCluster, compact, delete, ingest
from tests.support.ingestion import read_ids, read_rows, write_ids
from tests.support.shards import write_jsonl
from tests.support.versions import backdate_files

pytestmark = pytest.mark.integration

KEEP_FIRST = {"column": "id", "keep": "first"}


@pytest.fixture
def dataset(tmp_path):
    return tmp_path / "out"


def create_pipeline(source, dataset, executor=None, **settings):
    settings = Settings.load(sources=[source], dataset=dataset, **settings)
    return Pipeline(settings, Store(dataset), executor or InProcessCluster(), Observer())


def run_until_commit(pipeline):
    return pipeline.validate(pipeline.deduplicate(pipeline.convert(pipeline.plan())))


def read_new_ids(validated):
    return validated.read_new_rows(["id"]).read_all()["id"].to_pylist()


def test_validated_run_exposes_exactly_the_rows_and_schema_that_commit_adds(tmp_path, dataset):
    ingest(write_ids(tmp_path / "old.jsonl", [1, 2]), to=dataset, unique=KEEP_FIRST)
    delete(dataset, "id", 9)
    write_ids(tmp_path / "raw/a.jsonl", [2, 3, 9, 3])
    write_jsonl(tmp_path / "raw/b.jsonl", [{"id": 4, "text": "x"}])
    pipeline = create_pipeline(tmp_path / "raw", dataset, unique=KEEP_FIRST)
    validated = run_until_commit(pipeline)
    expected_rows = [{"id": 3, "text": None}, {"id": 4, "text": "x"}]
    assert validated.read_new_rows().read_all().to_pylist() == expected_rows
    new_rows = pickle.loads(pickle.dumps(validated.list_new_rows()))
    assert new_rows.read(Store(dataset), ["text"]).read_all().to_pydict() == {"text": [None, "x"]}
    with pytest.raises(UsageError, match='Did you mean "text"'):
        validated.read_new_rows(["txt"])
    report = validated.report
    assert (report.published, report.rows_added, report.rows_duplicate, report.rows_deleted) == (
        False,
        2,
        2,
        1,
    )
    assert read_ids(dataset) == [1, 2]
    assert pipeline.commit(validated).published
    assert read_rows(dataset)[2:] == expected_rows
    assert validated.schema == Version.open(dataset).columns.schema
    assert not validated.report.published


def test_new_rows_include_duplicates_that_reconversion_restores(tmp_path, dataset):
    first_source = write_ids(tmp_path / "raw/a.jsonl", [1])
    write_ids(tmp_path / "raw/b.jsonl", [1, 2])
    ingest(tmp_path / "raw", to=dataset, unique=KEEP_FIRST)
    write_ids(first_source, [5, 6])
    validated = run_until_commit(create_pipeline(first_source, dataset, unique=KEEP_FIRST))
    assert read_new_ids(validated) == [5, 6, 1, 2]


@pytest.mark.parametrize("dry_run", [False, True])
def test_run_without_changes_has_no_new_rows_and_publishes_nothing(tmp_path, dataset, dry_run):
    ingest(write_ids(tmp_path / "raw/a.jsonl", [1]), to=dataset)
    if dry_run:
        write_ids(tmp_path / "raw/b.jsonl", [2])
    paths = sorted(dataset.rglob("*"))
    pipeline = create_pipeline(tmp_path / "raw", dataset, dry_run=dry_run)
    validated = run_until_commit(pipeline)
    assert read_new_ids(validated) == []
    assert not pipeline.commit(validated).published
    assert sorted(dataset.rglob("*")) == paths


def test_each_stage_can_be_repeated_with_the_same_input(tmp_path, dataset):
    moved_source = write_ids(tmp_path / "raw/a.jsonl", [1, 1, 10])
    replaced_source = write_ids(tmp_path / "raw/b.jsonl", [2])
    ingest(tmp_path / "raw", to=dataset, unique=KEEP_FIRST)
    moved_source.rename(replaced_source)
    pipeline = create_pipeline(tmp_path / "raw", dataset, unique=KEEP_FIRST)
    run = pipeline.plan()
    for stage in (pipeline.convert, pipeline.deduplicate, pipeline.validate):
        stage(run)
        run = stage(run)
    assert pipeline.commit(run).rows_added == 2
    with pytest.raises(CommitConflictError):
        pipeline.commit(run)
    assert read_ids(dataset) == [1, 10]


def test_exceeded_reject_limit_fails_convert_stage(tmp_path, dataset):
    pipeline = create_pipeline(write_jsonl(tmp_path / "a.jsonl", [{"id": 1}, b"[]"]), dataset)
    with pytest.raises(RunFailedError, match="--max-rejected-rows 1"):
        pipeline.convert(pipeline.plan())


def test_commit_rebases_over_unrelated_append_without_running_tasks(tmp_path, dataset):
    ingest(write_ids(tmp_path / "old.jsonl", [1]), to=dataset)
    delete(dataset, "id", 9)
    executor = InProcessCluster()
    pipeline = create_pipeline(write_ids(tmp_path / "a.jsonl", [2, 9]), dataset, executor)
    validated = run_until_commit(pipeline)
    ingest(write_jsonl(tmp_path / "b.jsonl", [{"id": 3, "text": "x"}]), to=dataset)
    executor.map_unordered = None
    report = pipeline.commit(validated)
    assert (read_ids(dataset), report.rows, report.missing_fields) == ([1, 3, 2], 3, {"text": 1})


def test_append_during_conversion_is_deduplicated_against_without_conflict(tmp_path, dataset):
    pipeline = create_pipeline(write_ids(tmp_path / "a.jsonl", [1, 2]), dataset, unique=KEEP_FIRST)
    converted = pipeline.convert(pipeline.plan())
    ingest(write_ids(tmp_path / "b.jsonl", [2, 3]), to=dataset, unique=KEEP_FIRST)
    pipeline.commit(pipeline.validate(pipeline.deduplicate(converted)))
    assert read_ids(dataset) == [2, 3, 1]


@pytest.mark.parametrize(
    ("operation", "expected_ids"), [("append", [1, 3, 2]), ("delete", [1, 2])], ids=["append", "delete"]
)
def test_commit_raises_conflict_if_deduplication_is_outdated(tmp_path, dataset, operation, expected_ids):
    ingest(write_ids(tmp_path / "old.jsonl", [1]), to=dataset, unique=KEEP_FIRST)
    executor = InProcessCluster()
    pipeline = create_pipeline(write_ids(tmp_path / "a.jsonl", [2, 3]), dataset, executor, unique=KEEP_FIRST)
    validated = run_until_commit(pipeline)
    if operation == "append":
        ingest(write_ids(tmp_path / "b.jsonl", [3]), to=dataset, unique=KEEP_FIRST)
    else:
        delete(dataset, "id", 3)
    with pytest.raises(CommitConflictError):
        pipeline.commit(validated)
    assert Version.open(dataset).root.version == 2
    pipeline.run()
    assert (read_ids(dataset), len(executor.get_items("convert_group"))) == (expected_ids, 1)


def test_commit_raises_conflict_if_compaction_moves_rows_of_unchanged_records(tmp_path, dataset):
    sources = [write_ids(tmp_path / f"raw/{index}.jsonl", [index]) for index in range(2)]
    ingest(*sources, to=dataset)
    compact(dataset)
    ingest(write_ids(tmp_path / "raw/2.jsonl", [2]), to=dataset)
    pipeline = create_pipeline(write_ids(sources[0], [10, 11]), dataset)
    validated = run_until_commit(pipeline)
    compact(dataset)
    with pytest.raises(CommitConflictError, match="rewrote chunks"):
        pipeline.commit(validated)
    pipeline.run()
    assert read_ids(dataset) == [10, 11, 1, 2]


def test_commit_raises_conflict_if_gc_deletes_chunks_that_a_prune_rewrote(tmp_path, dataset):
    sources = [write_ids(tmp_path / f"raw/{index}.jsonl", [index]) for index in range(2)]
    ingest(*sources, to=dataset)
    compact(dataset)
    sources[0].unlink()
    pipeline = create_pipeline(tmp_path / "raw", dataset, prune=True)
    validated = run_until_commit(pipeline)
    backdate_files(dataset, 1)
    collect_garbage(Store(dataset), "0")
    with pytest.raises(CommitConflictError):
        pipeline.commit(validated)
    pipeline.run()
    assert read_ids(dataset) == [1]


def test_retry_on_conflict_stops_only_after_timeout_and_minimum_attempts(monkeypatch):
    errors = []

    def raise_conflicts():
        if errors:
            raise errors.pop()
        return "committed"

    monkeypatch.setattr(conflicts, "MIN_ATTEMPT_COUNT", 2)
    errors[:] = [CommitConflictError("Conflict.")] * 3
    assert retry_on_conflict(raise_conflicts) == "committed"
    monkeypatch.setattr(conflicts, "CONFLICT_TIMEOUT", 0)
    errors[:] = [CommitConflictError("Conflict.")] * 3
    with pytest.raises(CommitFailedError, match="All 2 attempts"):
        retry_on_conflict(raise_conflicts)
