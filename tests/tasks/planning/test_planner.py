"""Incremental runs: which shards are added, replaced, renamed and pruned."""

import functools
import http.server
import shutil

import pytest

from shardmill.errors import DatasetError, NotFoundError, StorageError
from shardmill.storage.store import Store
from shardmill.tasks.conversion import jobs
from shardmill.tasks.report import RunFailedError
from tests.support.ingestion import (
    BeforeStageHook,
    read_ids,
    read_merged_manifest,
    read_rows,
    run_ingestion,
    write_ids,
)
from tests.support.servers import serve_in_thread
from tests.support.shards import encode_jsonl, write_jsonl

pytestmark = pytest.mark.integration


@pytest.fixture
def dataset(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def source_directory(ingest, tmp_path, dataset):
    """A directory of three shards of equal size, which are already ingested."""
    for name, ids in {"b": [1, 2], "c": [3, 4], "d": [5, 6]}.items():
        write_ids(tmp_path / f"raw/{name}.jsonl", ids)
    ingest(tmp_path / "raw", to=dataset)
    return tmp_path / "raw"


@pytest.fixture
def opened_names(source_directory, monkeypatch):
    """The names of the shards that are converted or hashed from now on."""
    names = []

    def record_calls(function):
        def call_function(shard, *arguments, **options):
            names.append(shard.url.rpartition("/")[2])
            return function(shard, *arguments, **options)

        return call_function

    for name in ("ShardBytes", "compute_content_hash"):
        monkeypatch.setattr(jobs, name, record_calls(getattr(jobs, name)))
    return names


def get_modified_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_unchanged_sources_write_nothing_and_start_no_worker(source_directory, dataset, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.executors.auto_executor.acquire_fork_server", None)
    initial_times = get_modified_times(dataset)
    report = run_ingestion(source_directory, to=dataset)
    assert (report.published, report.version, report.shards_skipped, get_modified_times(dataset)) == (
        False,
        1,
        3,
        initial_times,
    )


def test_new_shard_is_appended_without_opening_recorded_shards(
    ingest, source_directory, dataset, opened_names
):
    write_ids(source_directory / "a.jsonl", [7, 8])
    report = ingest(source_directory, to=dataset)
    assert (read_ids(dataset), opened_names) == ([1, 2, 3, 4, 5, 6, 7, 8], ["a.jsonl"])
    assert (report.rows_added, report.shards_converted, report.shards_skipped) == (2, 1, 3)


@pytest.mark.parametrize("ids", [[8, 9], [7, 8, 9]])
def test_changed_shard_replaces_its_rows_at_the_same_position(ingest, source_directory, dataset, ids):
    write_ids(source_directory / "c.jsonl", ids)
    report = ingest(source_directory, to=dataset)
    assert (read_ids(dataset), report.rows_removed) == ([1, 2, *ids, 5, 6], 2)
    assert read_ids(dataset, 1) == [1, 2, 3, 4, 5, 6]


def test_change_with_equal_size_and_modification_time_is_detected(
    ingest, source_directory, dataset, tmp_path
):
    other_path = write_ids(tmp_path / "other.jsonl", [8, 9])
    shutil.copystat(source_directory / "c.jsonl", other_path)
    shutil.copy2(other_path, source_directory / "c.jsonl")
    ingest(source_directory, to=dataset)
    assert read_ids(dataset) == [1, 2, 8, 9, 5, 6]


def test_shard_that_becomes_invalid_keeps_its_old_rows(ingest, source_directory, dataset):
    (source_directory / "c.jsonl").write_text("<!DOCTYPE html><html>503</html>")
    assert ingest(source_directory, to=dataset, max_rejected_shards=1, prune=True).shards_rejected == 1
    assert read_ids(dataset) == [1, 2, 3, 4, 5, 6]


def test_touched_shard_is_hashed_once_and_publishes_nothing(ingest, source_directory, dataset, opened_names):
    (source_directory / "c.jsonl").touch()
    assert [ingest(source_directory, to=dataset).published for _ in range(2)] == [False, False]
    write_ids(source_directory / "e.jsonl", [7])
    assert [ingest(source_directory, to=dataset).published for _ in range(2)] == [True, False]
    assert opened_names == ["c.jsonl", "e.jsonl"]


@pytest.mark.parametrize("prune", [False, True])
def test_renamed_shard_keeps_its_rows_and_position(ingest, source_directory, dataset, prune):
    (source_directory / "b.jsonl").rename(source_directory / "z.jsonl")
    report = ingest(source_directory, to=dataset, prune=prune)
    assert (read_ids(dataset), report.shards_converted) == ([1, 2, 3, 4, 5, 6], 0)
    assert read_merged_manifest(dataset, "chunks")["source"][0].as_py() == str(source_directory / "z.jsonl")


def test_shards_renamed_to_recorded_names_duplicate_no_rows(ingest, source_directory, dataset):
    (source_directory / "c.jsonl").rename(source_directory / "b.jsonl")
    (source_directory / "d.jsonl").rename(source_directory / "c.jsonl")
    assert ingest(source_directory, to=dataset).plan["vanished"] == []
    assert read_ids(dataset) == [3, 4, 5, 6]


def test_moved_or_linked_directory_duplicates_no_rows(ingest, source_directory, dataset, tmp_path):
    (tmp_path / "link").symlink_to(source_directory)
    assert not ingest(tmp_path / "link", to=dataset).published
    assert ingest(source_directory.rename(tmp_path / "moved"), to=dataset).shards_converted == 0
    assert read_ids(dataset) == [1, 2, 3, 4, 5, 6]


def test_shard_moved_to_another_partition_gets_its_value(ingest, tmp_path, dataset):
    write_ids(tmp_path / "raw/split=train/a.jsonl", [1])
    ingest(tmp_path / "raw", to=dataset)
    (tmp_path / "raw/split=train").rename(tmp_path / "raw/split=test")
    ingest(tmp_path / "raw", to=dataset)
    assert read_rows(dataset) == [{"id": 1, "split": "test"}]
    ingest(write_ids(tmp_path / "raw/split=test/a.jsonl", [22]), to=dataset)
    assert read_rows(dataset) == [{"id": 22, "split": "test"}]


def test_identical_files_are_both_ingested_and_reported(ingest, source_directory, dataset, tmp_path):
    copy_path = shutil.copy(source_directory / "b.jsonl", tmp_path / "copy.jsonl")
    assert ingest(copy_path, to=dataset).duplicates == [[str(source_directory / "b.jsonl"), str(copy_path)]]
    assert read_ids(dataset) == [1, 2, 3, 4, 5, 6, 1, 2]


def test_prune_removes_only_missing_shards_that_the_sources_match(ingest, source_directory, dataset):
    (source_directory / "b.jsonl").unlink()
    (source_directory / "d.jsonl").unlink()
    report = ingest(source_directory, to=dataset)
    assert (report.published, len(report.plan["vanished"])) == (False, 2)
    assert not ingest(source_directory / "c.jsonl", to=dataset, prune=True).published
    assert not ingest(source_directory, to=dataset, prune=True, exclude=["[bcd].jsonl"]).published
    assert ingest(source_directory / "[bc].jsonl", to=dataset, prune=True).rows_removed == 2
    assert read_ids(dataset) == [3, 4, 5, 6]
    (source_directory / "c.jsonl").unlink()
    with pytest.raises(NotFoundError, match="matches no file"):
        ingest(source_directory, to=dataset, prune=True)


def test_dry_run_reports_the_plan_and_writes_nothing(ingest, source_directory, dataset):
    write_ids(source_directory / "a.jsonl", [0])
    write_ids(source_directory / "b.jsonl", [9])
    (source_directory / "c.jsonl").rename(source_directory / "z.jsonl")
    (source_directory / "d.jsonl").unlink()
    initial_times = get_modified_times(dataset)
    lines = ingest(source_directory, to=dataset, prune=True, dry_run=True).lines()
    assert [line.replace(f"{source_directory}/", "").split() for line in lines[1:5]] == [
        ["add", "a.jsonl"],
        ["replace", "b.jsonl"],
        ["rename", "c.jsonl", "->", "z.jsonl"],
        ["prune", "d.jsonl"],
    ]
    assert get_modified_times(dataset) == initial_times


@pytest.mark.parametrize(
    "modify_file", [lambda path: write_ids(path, [8]), lambda path: write_ids(path, [8, 9])]
)
def test_shard_modified_during_conversion_is_not_published(ingest, source_directory, dataset, modify_file):
    path = write_ids(source_directory / "e.jsonl", [7])
    with pytest.raises(RunFailedError, match=r"e\.jsonl: it changed while"):
        ingest(source_directory, to=dataset, observer=BeforeStageHook("convert", lambda: modify_file(path)))
    ingest(source_directory, to=dataset)
    assert read_ids(dataset)[6] == 8


def test_append_can_add_a_column_but_not_change_one(ingest, source_directory, dataset):
    write_jsonl(source_directory / "e.jsonl", [{"id": 7, "note": "new"}])
    assert ingest(source_directory, to=dataset).new_columns == {"note": "string"}
    write_jsonl(source_directory / "f.jsonl", [{"id": 8}, {"id": None}])
    with pytest.raises(RunFailedError, match=r"allow: \{id: \[nulls\]\}"):
        ingest(source_directory, to=dataset)
    report = ingest(source_directory, to=dataset, allow={"id": ["nulls"]})
    assert (read_ids(dataset)[6:], list(report.changed_columns)) == ([7, 8, None], ["id"])


def test_changed_settings_are_rejected_without_a_complete_rebuild(ingest, source_directory, dataset):
    float_settings = {"columns": {"id": {"type": "float32"}}}
    with pytest.raises(DatasetError, match=r"columns was the default, and is now .*float32.*--rebuild"):
        ingest(source_directory, to=dataset, **float_settings)
    with pytest.raises(DatasetError, match=r"leaves out .*d\.jsonl"):
        ingest(source_directory / "[bc].jsonl", to=dataset, rebuild=True, **float_settings)
    assert ingest(source_directory, to=dataset, rebuild=True, **float_settings).shards_converted == 3
    assert repr(read_ids(dataset)) == "[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]"
    (source_directory / "c.jsonl").write_text("<!DOCTYPE html>")
    with pytest.raises(RunFailedError, match="old rows would stay"):
        ingest(source_directory, to=dataset, rebuild=True, max_rejected_shards=1)


def test_corrupt_checkpoint_or_one_with_other_settings_is_not_reused(ingest, tmp_path, dataset):
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": 1, "x": 2}, b"{"])
    with pytest.raises(RunFailedError):
        ingest(path, to=dataset, keep=["x"])
    with pytest.raises(RunFailedError):
        ingest(path, to=dataset)
    for checkpoint_path in (dataset / "receipts").iterdir():
        checkpoint_path.write_bytes(checkpoint_path.read_bytes().replace(b'"rejected":1', b'"rejected":0'))
    assert ingest(path, to=dataset, max_rejected_rows=1).shards_converted == 1
    assert read_rows(dataset) == [{"id": 1, "x": 2}]


def test_checkpoint_with_deleted_chunks_is_not_reused(ingest, tmp_path, dataset):
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": 1}, b"{"])
    with pytest.raises(RunFailedError):
        ingest(path, to=dataset)
    shutil.rmtree(dataset / "chunks")
    ingest(path, to=dataset, max_rejected_rows=1)
    assert read_ids(dataset) == [1]


def test_file_that_cannot_be_opened_is_a_rejected_shard(ingest, source_directory, dataset):
    (source_directory / "e.jsonl").symlink_to("nowhere")
    [cause] = ingest(source_directory, to=dataset, max_rejected_shards=1).rejected_shards.values()
    assert "does not exist" in cause


def test_changes_to_s3_sources_are_applied(ingest, s3, bucket):
    def upload_ids(name, ids):
        s3.pipe_file(f"{bucket}/raw/{name}", encode_jsonl({"id": row_id} for row_id in ids))

    for row_id in range(4):
        upload_ids(f"{row_id}.jsonl", [row_id])
    ingest(f"{bucket}/raw", to=f"{bucket}/raw/out")
    upload_ids("0.jsonl", [0])
    upload_ids("1.jsonl", [7])
    s3.mv(f"{bucket}/raw/2.jsonl", f"{bucket}/raw/two.jsonl")
    s3.rm(f"{bucket}/raw/3.jsonl")
    report = ingest(f"{bucket}/raw/", to=f"{bucket}/raw/out", prune=True)
    assert (read_ids(f"{bucket}/raw/out"), report.shards_converted) == ([0, 7, 2], 1)


def test_signed_url_is_one_shard_and_its_signature_is_never_stored(ingest, s3, bucket, dataset):
    s3.pipe_file(f"{bucket}/a b.jsonl", encode_jsonl([{"id": 1}, b"{"]))
    urls = [s3.url(f"{bucket}/a b.jsonl", expires=seconds) for seconds in (600, 700)]
    reports = [ingest(url, to=dataset, max_rejected_rows=1) for url in urls]
    assert [report.published for report in reports] == [True, False]
    assert read_merged_manifest(dataset, "sources")["url"].to_pylist() == [urls[0].partition("?")[0]]
    store = Store(dataset)
    assert not any(b"Signature" in store.read(name) for name in store.list())
    assert "Signature" not in repr(reports)
    with pytest.raises(StorageError, match="403") as error:
        ingest(urls[0].replace("Signature=", "Signature=0"), to=dataset)
    assert "Signature" not in str(error.value)


def test_shard_without_a_change_token_is_compared_by_content(ingest, tmp_path, dataset):
    class NoLastModifiedHandler(http.server.SimpleHTTPRequestHandler):
        def send_header(self, keyword, value):
            if keyword != "Last-Modified":
                super().send_header(keyword, value)

        def log_message(self, *arguments):
            pass

    write_ids(tmp_path / "0.jsonl", [1])
    handler = functools.partial(NoLastModifiedHandler, directory=tmp_path)
    with serve_in_thread(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        base_url = f"http://127.0.0.1:{server.server_port}"
        assert [ingest(f"{base_url}/0.jsonl", to=dataset).published for _ in range(2)] == [True, False]
        write_ids(tmp_path / "0.jsonl", [2])
        ingest(f"{base_url}/0.jsonl", to=dataset)
        with pytest.raises(NotFoundError, match=r"1\.jsonl, a member of"):
            ingest(f"{base_url}/{{0..1}}.jsonl", to=dataset)
    assert read_ids(dataset) == [2]


def test_emptied_shard_keeps_its_rows_until_it_is_pruned(ingest, tmp_path, dataset):
    path = write_ids(tmp_path / "a.jsonl", [1, 2])
    ingest(path, to=dataset)
    path.write_text("")
    report = ingest(path, to=dataset)
    assert (read_ids(dataset), report.published, report.plan["emptied"]) == ([1, 2], False, [str(path)])
    assert "without --prune" in report.lines()[-1]
    with pytest.raises(RunFailedError, match="old rows would stay"):
        ingest(path, to=dataset, rebuild=True)
    assert ingest(path, to=dataset, prune=True).rows_removed == 2


def test_truncated_shard_adds_no_rows_under_any_reject_limit(ingest, source_directory, dataset):
    content = encode_jsonl({"id": row_id} for row_id in range(10_000))
    (source_directory / "e.jsonl").write_bytes(content[: len(content) * 2 // 5 + 3])
    [cause] = ingest(
        source_directory, to=dataset, max_rejected_rows="0.1%", max_rejected_shards=1
    ).rejected_shards.values()
    assert (read_ids(dataset), "truncated" in cause) == ([1, 2, 3, 4, 5, 6], True)
