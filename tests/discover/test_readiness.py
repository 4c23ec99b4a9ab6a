"""The `settle` and `marker` settings defer files that may be incomplete to a later run."""

from tests.support.in_process import ingest
from tests.support.ingestion import read_ids, read_rows, write_ids
from tests.support.shards import write_bytes
from tests.support.versions import backdate_files

JPEG = b"\xff\xd8\xff\xd9"


def test_recently_modified_file_is_deferred_and_keeps_its_old_rows(tmp_path):
    def run_ingest():
        return ingest(tmp_path / "raw", to=tmp_path / "out", settle="10m", prune=True)

    path = write_ids(tmp_path / "raw/a.jsonl", [1])
    assert (run_ingest().published, run_ingest().waiting) == (False, {str(path): "it has not settled"})
    backdate_files(tmp_path / "raw", 1)
    run_ingest()
    write_bytes(path, b'{"id": 2}\n{"i')
    assert f"Waiting: {path} (it has not settled)" in run_ingest().lines()[-1]
    assert read_ids(tmp_path / "out") == [1]


def test_recorded_file_is_not_deferred(tmp_path, s3, bucket):
    s3.pipe(f"{bucket}/raw/a.jsonl", b'{"id": 1}\n')
    ingest(f"{bucket}/raw", to=tmp_path / "out")
    s3.pipe(f"{bucket}/raw/b.jsonl", b'{"id": 2}\n')
    assert list(ingest(f"{bucket}/raw", to=tmp_path / "out", settle="1h").waiting) == [
        f"{bucket}/raw/b.jsonl"
    ]


def test_directory_requires_a_marker_in_it_or_a_newer_one_in_an_ancestor(tmp_path):
    def run_ingest():
        ingest(tmp_path / "raw", to=tmp_path / "out", marker="_SUCCESS", prune=True)
        return read_ids(tmp_path / "out")

    for row_id, name in enumerate(["monday/a", "monday/b", "tuesday/a", "wednesday/part/a"]):
        write_ids(tmp_path / f"raw/{name}.jsonl", [row_id])
    backdate_files(tmp_path / "raw", 1)
    for directory in ("raw/monday", "."):
        (tmp_path / directory / "_SUCCESS").touch()
    assert run_ingest() == [0, 1]
    (tmp_path / "raw/wednesday/_SUCCESS").touch()
    backdate_files(tmp_path / "raw", 1)
    write_ids(tmp_path / "raw/wednesday/late/a.jsonl", [4])
    assert run_ingest() == [0, 1, 3]
    for name in ("_SUCCESS", "b.jsonl"):
        (tmp_path / "raw/monday" / name).unlink()
    write_ids(tmp_path / "raw/monday/a.jsonl", [5])
    assert run_ingest() == [0, 1, 3]
    (tmp_path / "raw/monday/_SUCCESS").touch()
    assert run_ingest() == [5, 3]


def test_media_sample_is_deferred_until_all_its_files_are_ready(tmp_path):
    for name, content in {"a.jpg": JPEG, "a.txt": b"one", "b.jpg": JPEG}.items():
        write_bytes(tmp_path / "raw" / name, content)
    backdate_files(tmp_path / "raw", 1)
    write_bytes(tmp_path / "raw/b.txt", b"tw")
    assert len(ingest(tmp_path / "raw", to=tmp_path / "out", settle="10m").waiting) == 2
    assert [row["txt"] for row in read_rows(tmp_path / "out")] == ["one"]
