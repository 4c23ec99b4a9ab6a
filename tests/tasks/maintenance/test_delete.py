"""Deleted rows are removed from every file, and later runs do not add them again."""

import json
import random

import pytest

from shardmill.errors import UsageError
from shardmill.format import block
from shardmill.format.version import Version
from shardmill.loaders import StreamingDataset
from shardmill.storage.store import Store
from shardmill.table.gc import collect_garbage
from shardmill.table.rejects import read_rejects
from shardmill.table.tags import delete_tag, set_tag
from shardmill.tasks.conversion import chunk_writer
from shardmill.tasks.maintenance import delete as deletion
from shardmill.tasks.maintenance.delete import read_values
from tests.support.in_process import InProcessCluster, delete, ingest
from tests.support.ingestion import (
    read_ids,
    read_merged_manifest,
    read_rows,
    read_stored_bytes,
    run_cli,
    run_cli_json,
    write_ids,
)
from tests.support.shards import write_jsonl, write_tar
from tests.support.versions import backdate_files

pytestmark = pytest.mark.integration


def make_url(row_id):
    return f"https://é.example/{row_id:05}/"


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """600 pages in several chunks with outlines."""
    monkeypatch.setattr(block, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(chunk_writer, "CHUNK_BYTES", 20_000)
    rows = [
        {"id": row_id, "url": make_url(row_id), "text": f"page {row_id:05}. " * 40} for row_id in range(600)
    ]
    ingest(write_jsonl(tmp_path / "raw/a.jsonl", rows), to=tmp_path / "out", compression="none")
    return tmp_path / "out"


def run_gc(dataset):
    backdate_files(dataset, 1)
    return collect_garbage(Store(dataset), "0")


def read_raw_rejects(dataset):
    return [row["raw"] for row in read_rejects(Store(dataset), Version.open(dataset).root)]


def test_only_matching_chunks_are_rewritten_and_gc_removes_their_bytes(dataset):
    old_chunks = read_merged_manifest(dataset, "chunks")
    first_ids = [sum(old_chunks["rows"].to_pylist()[:chunk]) for chunk in (0, 3, 7)]
    open_dataset = StreamingDataset(dataset)
    report = delete(dataset, "url", *map(make_url, first_ids), "unknown")
    assert (report.rows_deleted, report.chunks_rewritten, report.values_unmatched) == (3, 3, 1)
    assert (
        len({*old_chunks["id"].to_pylist()} - {*read_merged_manifest(dataset, "chunks")["id"].to_pylist()})
        == 3
    )
    assert read_ids(dataset) == [row_id for row_id in range(600) if row_id not in first_ids]
    assert [row["id"] for row in open_dataset] == list(range(600))
    run_gc(dataset)
    stored_bytes = read_stored_bytes(dataset)
    assert [
        row_id
        for row_id in (*first_ids, 1)
        if make_url(row_id).encode() in stored_bytes or b"page %05d" % row_id in stored_bytes
    ] == [1]


def test_dry_run_counts_and_writes_nothing(dataset):
    files = sorted(dataset.rglob("*"))
    assert (
        delete(dataset, "id", 5, " 06", 5, dry_run=True)
        .lines()[0]
        .startswith("Would delete 2 rows in 1 chunk")
    )
    assert sorted(dataset.rglob("*")) == files


def test_deleted_value_is_excluded_from_new_sources_and_rebuilds(dataset, tmp_path):
    delete(dataset, "id", 3, 700)
    assert not delete(dataset, "id", 700).published
    write_jsonl(tmp_path / "raw/b.jsonl", [{"id": 700}, {"id": 701}])
    assert ingest(tmp_path / "raw", to=dataset).rows_deleted == 1
    ingest(tmp_path / "raw", to=dataset, rebuild=True, transform=lambda row: {"id": str(row["id"])})
    assert read_ids(dataset) == [str(row_id) for row_id in (*range(600), 701) if row_id != 3]
    with pytest.raises(UsageError, match='deleted by their "id", and without that column'):
        ingest(tmp_path / "raw", to=dataset, rebuild=True, keep="text")


def test_rejected_rows_are_cleared_before_and_after_deletion(tmp_path):
    def ingest_with_rejects(name):
        lines = [json.dumps({"url": make_url(row_id), "id": "bad"}).encode() for row_id in (1, 2)]
        truncated_line = b'{"note": "5" high", "url": "%b", "te' % make_url(1).replace("/", r"\/").encode()
        source = write_jsonl(tmp_path / name, [*lines, truncated_line, {"url": make_url(3), "id": 3}])
        ingest(source, to=tmp_path / "out", columns={"id": "int64"}, max_rejected_rows=3)
        return lines[1]

    ingest_with_rejects("a.jsonl")
    assert delete(tmp_path / "out", "url", make_url(1)).rejects_cleared == 2
    kept_line = ingest_with_rejects("b.jsonl")
    run_gc(tmp_path / "out")
    assert [raw.strip() for raw in read_raw_rejects(tmp_path / "out")] == [b"", kept_line, b""] * 2
    assert len(list(tmp_path.glob("out/rejects/*"))) == 2


def test_rejected_tar_sample_is_matched_by_key(tmp_path):
    members = {"a.cls": b"x", "b.cls": b"y", "c.cls": b"1"}
    ingest(write_tar(tmp_path / "a.tar", members), to=tmp_path / "out", max_rejected_rows=2)
    delete(tmp_path / "out", "__key__", "b")
    assert list(map(bool, read_raw_rejects(tmp_path / "out"))) == [True, False]


def test_gc_reports_versions_and_tags_with_deleted_rows(dataset):
    set_tag(Store(dataset), "paper")
    assert delete(dataset, "id", 1).tags_with_deleted_rows == ["paper"]
    set_tag(Store(dataset), "later")
    assert "retention keeps 1 version" in "".join(collect_garbage(Store(dataset)).format_lines())
    assert "keep the deleted rows: paper." in "".join(run_gc(dataset).format_lines())
    assert make_url(1).encode() in read_stored_bytes(dataset)
    delete_tag(Store(dataset), "paper")
    assert "deleted rows" not in "".join(run_gc(dataset).format_lines())
    assert make_url(1).encode() not in read_stored_bytes(dataset)


def test_retry_after_lost_race_reads_only_new_chunks(dataset, tmp_path):
    executor = InProcessCluster(
        after_rewrite=lambda: ingest(write_ids(tmp_path / "late.jsonl", [1, 900]), to=dataset)
    )
    assert delete(dataset, "id", 1, cluster=executor).rows_deleted == 2
    assert (len(executor.get_items("_search_chunks")[-1]), len(executor.get_items("rewrite_chunks"))) == (
        1,
        2,
    )
    assert read_ids(dataset) == [0, *range(2, 600), 900]


def test_gc_during_deletion_causes_second_rewrite(dataset):
    delete(dataset, "id", 1, cluster=InProcessCluster(after_rewrite=lambda: run_gc(dataset)))
    assert len(read_ids(dataset)) == 599


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("ulr", ["a"], 'Did you mean "url"'),
        ("id", ["id", "1"], "'id' is not an integer"),
        ("id", [], "There are 0 values"),
    ],
)
def test_invalid_arguments_delete_nothing(dataset, column, values, message):
    with pytest.raises(UsageError, match=message):
        delete(dataset, column, *values)


def test_values_file_accepts_bom_and_crlf_and_requires_utf8(tmp_path):
    path = tmp_path / "list.txt"
    path.write_text("\ufeffé\r\n\r\nb c\r\n", newline="")
    assert read_values(str(path)) == ["é", "b c"]
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        path.write_text("b\n" + "é" * (encoding != "utf-16-le"), encoding)
        with pytest.raises(UsageError, match="Save it as UTF-8"):
            read_values(str(path))


@pytest.mark.parametrize("range_nbytes", [1, 2, 3, 7])
def test_values_do_not_depend_on_read_boundaries(tmp_path, monkeypatch, range_nbytes):
    def stream_byte_ranges(file):
        data = path.read_bytes()
        yield from (data[start : start + range_nbytes] for start in range(0, len(data), range_nbytes))

    monkeypatch.setattr(deletion, "stream_file", stream_byte_ranges)
    path = tmp_path / "list.txt"
    path.write_text("\ufeffé€\r\n \r\n\ufeffb\rc\u2028d\n\ne", newline="")
    assert read_values(str(path)) == ["é€", "\ufeffb", "c\u2028d", "e"]
    path.write_bytes(b"abc\ndef\ng\xff\n")
    with pytest.raises(UsageError, match="at byte 9"):
        read_values(str(path))


@pytest.mark.parametrize(
    ("limit_name", "limit", "message"),
    [("MAX_VALUES", 3, "more than 3 values"), ("MAX_FILE_BYTES", 9, "over the limit of 9 ")],
)
def test_values_file_is_refused_as_it_passes_limit(tmp_path, monkeypatch, limit_name, limit, message):
    def stream_byte_ranges(file):
        yield from byte_ranges

    monkeypatch.setattr(deletion, limit_name, limit)
    monkeypatch.setattr(deletion, "stream_file", stream_byte_ranges)
    path = tmp_path / "list.txt"
    path.touch()  # As with some web servers, the listing does not tell the size.
    byte_ranges = iter([b"1\n\n"] * 3)
    assert read_values(str(path)) == ["1"] * 3
    byte_ranges = iter([b"1\n\n"] * 100)
    with pytest.raises(UsageError, match=message):
        read_values(str(path))
    assert len(list(byte_ranges)) == 96


def test_delete_and_compact_commands_work_on_s3(tmp_path, bucket):
    for index in range(3):
        write_ids(tmp_path / f"raw/{index}.jsonl", range(10 * index, 10 * index + 10))
    ingest(tmp_path / "raw", to=bucket)
    deleted_ids = random.Random(0).sample(range(30), 5)
    (tmp_path / "ids.txt").write_text("".join(f"{row_id}\n" for row_id in deleted_ids))
    assert (
        run_cli_json("delete", bucket, "--column", "id", "--values", tmp_path / "ids.txt")["rows_deleted"]
        == 5
    )
    assert run_cli("compact", bucket).stdout == f"Merged 3 chunks of {bucket} into 1, as version 3.\n"
    assert read_rows(bucket) == [{"id": row_id} for row_id in range(30) if row_id not in deleted_ids]


def test_value_with_surrounding_white_space_is_rejected_unless_matched(ingest, tmp_path):
    dataset = tmp_path / "spaced"
    values = tmp_path / "spaced.txt"
    ingest(write_jsonl(tmp_path / "spaced.jsonl", [{"url": "a"}, {"url": "b "}]), to=dataset)
    for text, exit_code, expected_urls in [("a \n", 2, ["a", "b "]), ("b \n", 0, ["a"])]:
        values.write_text(text)
        assert run_cli("delete", dataset, "--column", "url", "--values", values).returncode == exit_code
        assert [row["url"] for row in read_rows(dataset)] == expected_urls
