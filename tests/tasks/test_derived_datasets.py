"""A dataset as a source."""

import shutil

import pytest

from shardmill.errors import DatasetError, ShardmillError, UsageError
from shardmill.format.version import Version
from shardmill.storage.store import Store
from shardmill.table.gc import collect_garbage
from shardmill.table.tags import set_tag
from shardmill.tasks.maintenance.verify import verify_dataset
from tests.support.in_process import InProcessCluster, compact, delete, ingest
from tests.support.ingestion import BeforeStageHook, read_ids, read_rows, run_cli, write_ids
from tests.support.shards import write_bytes

pytestmark = pytest.mark.integration


@pytest.fixture
def upstream_dataset(tmp_path):
    for index in range(3):
        write_ids(tmp_path / f"raw/{index}.jsonl", range(10 * index, 10 * index + 10))
    ingest(tmp_path / "raw", to=tmp_path / "clean")
    return tmp_path / "clean"


def test_only_changed_upstream_shards_are_converted(upstream_dataset, tmp_path, dataset_url):
    def ingest_upstream():
        return ingest(upstream_dataset, to=dataset_url).shards_converted

    assert ingest_upstream() == 3
    compact(upstream_dataset)
    (tmp_path / "raw/0.jsonl").rename(tmp_path / "raw/00.jsonl")
    ingest(tmp_path / "raw", to=upstream_dataset)
    assert ingest_upstream() == 0
    set_tag(Store(dataset_url), "before")
    delete(upstream_dataset, "id", 3, *range(20, 30))
    assert (ingest_upstream(), read_ids(dataset_url)) == (2, [0, 1, 2, *range(4, 20)])
    assert collect_garbage(Store(dataset_url)).tags_with_deleted_rows == ["before"]
    (tmp_path / "raw/1.jsonl").unlink()
    ingest(tmp_path / "raw", to=upstream_dataset, prune=True)
    assert (ingest_upstream(), read_ids(dataset_url)) == (0, read_ids(upstream_dataset))


def test_moved_upstream_keeps_identity_and_info_shows_lineage(upstream_dataset, tmp_path, bucket):
    ingest(upstream_dataset, to=bucket)
    moved = upstream_dataset.rename(tmp_path / "moved")
    assert ingest(moved, to=bucket).shards_converted == 0
    ingest(bucket, write_ids(tmp_path / "more.jsonl", [99]), to=tmp_path / "last")
    assert sorted(read_ids(tmp_path / "last")) == [*range(30), 99]
    assert (
        f"from      {bucket}, version 2\n  from        {moved}, version 1\n"
        in run_cli("info", tmp_path / "last").stdout
    )


def test_two_upstreams_with_same_files_are_both_ingested(upstream_dataset, tmp_path):
    ingest(tmp_path / "raw", to=tmp_path / "other")
    for upstream in (upstream_dataset, tmp_path / "other"):
        ingest(upstream, to=tmp_path / "both")
    assert read_ids(tmp_path / "both") == [*range(30)] * 2


def test_slow_run_does_not_undo_concurrently_propagated_deletion(upstream_dataset, tmp_path):
    def run_concurrent_writer():
        (tmp_path / "raw/2.jsonl").unlink()
        ingest(tmp_path / "raw", to=upstream_dataset, prune=True)
        ingest(upstream_dataset, to=tmp_path / "out")

    ingest(upstream_dataset, to=tmp_path / "out", exclude="*2.jsonl")
    ingest(write_ids(tmp_path / "raw/0.jsonl", [-1]), to=upstream_dataset)
    ingest(
        upstream_dataset,
        to=tmp_path / "out",
        exclude="*0.jsonl",
        observer=BeforeStageHook("commit", run_concurrent_writer),
    )
    assert read_ids(tmp_path / "out") == [-1, *range(10, 20)]


def test_derived_dataset_is_repaired_from_upstream(upstream_dataset, tmp_path):
    ingest(upstream_dataset, to=tmp_path / "out")
    shutil.rmtree(tmp_path / "out/chunks")
    assert verify_dataset(str(tmp_path / "out"), InProcessCluster(), repair=True).ok
    assert read_rows(tmp_path / "out") == read_rows(upstream_dataset)


def test_classes_are_inherited(tmp_path):
    for name in ("cat/a", "dog/b"):
        write_bytes(tmp_path / f"photos/{name}.jpg", b"\xff\xd8\xff\xd9")
    ingest(tmp_path / "photos", to=tmp_path / "all")
    ingest(tmp_path / "all", to=tmp_path / "some", keep=["cls"])
    assert Version.open(tmp_path / "some").root.classes == ["cat", "dog"]


def test_dataset_is_never_read_as_files_or_into_itself(upstream_dataset, tmp_path):
    assert ingest(tmp_path, to=tmp_path / "out").rows == 30
    with pytest.raises(ShardmillError, match="matches no file"):
        ingest(upstream_dataset, to=upstream_dataset)


def test_transform_dependency_is_part_of_fingerprint(upstream_dataset, tmp_path):
    def run_ingestion(**options):
        transform = {"function": "builtins:dict", "depends_on": str(tmp_path / "lists")}
        return ingest(upstream_dataset, to=tmp_path / "out", transform=transform, **options)

    with pytest.raises(UsageError, match="on which the transform depends"):
        run_ingestion()
    write_bytes(tmp_path / "lists/blocked.txt", b"a")
    run_ingestion()
    write_bytes(tmp_path / "lists/blocked.txt", b"a")
    assert not run_ingestion().published
    write_bytes(tmp_path / "lists/blocked.txt", b"b")
    with pytest.raises(DatasetError, match="a file that it depends on"):
        run_ingestion()
    assert run_ingestion(rebuild=True).shards_converted == 3
