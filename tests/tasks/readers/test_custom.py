"""Formats that the function in the `reader` setting reads."""

import numpy as np
import pytest

from shardmill.errors import ShardmillError
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.maintenance.verify import verify_dataset
from tests.support.ingestion import read_ids, read_rows
from tests.support.shards import write_bytes

READER_SOURCE = """
def read_clips(file):
    for line in file:
        yield {"id": int(line.split()[0]), "clip": file.beside(line.split()[1].decode())}
"""


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"{tmp_path.name}.py").write_text(READER_SOURCE)
    return f"{tmp_path.name}:read_clips"


def test_reader_ingests_local_and_remote_files_incrementally(tmp_path, ingest, reader, bucket, s3):
    for name, content in {"a.tsv": b"1 clips/x\n", "clips/x": b"x"}.items():
        write_bytes(tmp_path / "raw" / name, content)
        s3.pipe(f"{bucket}/{name}", content)
    ingest("raw/*.tsv", to="data", reader=reader)
    assert ingest("raw/*.tsv", f"{bucket}/*.tsv", to="data", reader=reader).shards_converted == 1
    assert read_rows("data") == [{"id": 1, "clip": b"x"}] * 2
    (tmp_path / f"{tmp_path.name}.py").write_text(READER_SOURCE.replace("int(", "-int("))
    with pytest.raises(ShardmillError, match="code of the reader"):
        ingest("raw/*.tsv", to="data", reader=reader)


@pytest.mark.parametrize(
    ("name", "cause"), [("gone", "FileNotFoundError"), ("../a.tsv", "outside the directory")]
)
def test_exception_in_reader_rejects_the_shard(tmp_path, ingest, reader, name, cause):
    write_bytes(tmp_path / "a.tsv", f"1 a.tsv\n2 {name}\n".encode())
    with pytest.raises(ShardmillError, match=f"after 1 row, the reader raised .*{cause}"):
        ingest("a.tsv", to="data", reader=reader)


def test_repair_runs_a_reader_only_if_it_is_named(tmp_path, ingest, reader, scheduler):
    ingest(write_bytes(tmp_path / "a.tsv", b"1 a.tsv\n"), to="data", reader=reader)
    next((tmp_path / "data/chunks").iterdir()).unlink()
    with AutoExecutor(scheduler=scheduler) as executor:
        assert "name it with --reader" in verify_dataset("data", executor, repair=True).unrepaired
        assert verify_dataset("data", executor, repair=True, reader=reader).ok
    assert read_ids("data") == [1]


def test_shard_is_converted_again_when_a_file_read_by_beside_changes(tmp_path, ingest, reader):
    write_bytes(tmp_path / "a.tsv", b"1 clip\n")
    for content, expected_count in ((b"old", 1), (b"old", 0), (b"new", 1), (b"longer", 1)):
        write_bytes(tmp_path / "clip", content)
        assert ingest("a.tsv", to="data", reader=reader).shards_converted == expected_count
        assert read_rows("data") == [{"id": 1, "clip": content}]
    (tmp_path / "clip").unlink()
    assert not ingest("a.tsv", to="data", reader=reader).published
    with pytest.raises(ShardmillError, match="FileNotFoundError"):
        ingest("a.tsv", to="data", reader=reader, prune=True)


def test_checkpoint_of_a_failed_run_is_not_reused_after_a_dependency_changes(tmp_path, ingest, reader):
    settings = {"to": "data", "reader": reader, "columns": {"clip": {"min_length": 1}}}
    write_bytes(tmp_path / "a.tsv", b"1 clip\n")
    write_bytes(tmp_path / "clip", b"")
    with pytest.raises(ShardmillError, match="clip"):
        ingest("a.tsv", **settings)
    write_bytes(tmp_path / "clip", b"x")
    ingest("a.tsv", **settings)
    assert read_rows("data") == [{"id": 1, "clip": b"x"}]


def read_optional_caption(file):
    try:
        yield {"caption": file.beside("caption.txt").decode()}
    except FileNotFoundError:
        yield {"caption": ""}


def test_shard_is_converted_again_when_a_missing_dependency_appears(tmp_path, ingest):
    settings = {"to": tmp_path / "data", "reader": f"{__name__}:read_optional_caption"}
    ingest(shard_path := write_bytes(tmp_path / "a.bin", b"x"), **settings)
    assert not ingest(shard_path, **settings).published
    write_bytes(tmp_path / "caption.txt", b"cat")
    ingest(shard_path, **settings)
    assert read_rows(tmp_path / "data") == [{"caption": "cat"}]


def read_mapped_tokens(file):
    yield {"tokens": np.memmap(file, np.uint16, mode="r")}


def test_reader_can_memory_map_its_file(tmp_path, ingest):
    np.arange(3, dtype=np.uint16).tofile(tmp_path / "tokens.bin")
    ingest(tmp_path / "tokens.bin", to=tmp_path / "data", reader=f"{__name__}:read_mapped_tokens")
    assert read_rows(tmp_path / "data") == [{"tokens": [0, 1, 2]}]
