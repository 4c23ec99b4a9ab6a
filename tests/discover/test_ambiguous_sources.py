"""Sources that naive reading would get wrong. Ingestion and the loader's Parquet source must agree."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from shardmill.errors import AmbiguousSourceError, ShardmillError
from shardmill.loaders import StreamingDataset
from tests.support.ingestion import read_rows, run_cli, write_ids
from tests.support.permissions import deny_listing
from tests.support.shards import write_jsonl, write_parquet, write_tar

pytestmark = pytest.mark.integration


@pytest.fixture(params=["ingested", "in place"])
def read_sources(request, ingest, tmp_path_factory):
    """A function that returns the rows of sources, through ingestion or directly through the loader."""

    def read_sources(*sources, **options):
        if request.param == "in place":
            return list(StreamingDataset(sources, **options))
        dataset = tmp_path_factory.mktemp("data")
        ingest(*sources, to=dataset, **options)
        return read_rows(dataset)

    read_sources.uses_ingestion = request.param == "ingested"
    return read_sources


def get_ids(rows):
    return [row["id"] for row in rows]


def write_numbered_files(directory, *names):
    for index, name in enumerate(names):
        write_parquet(directory / name, {"id": [index]})


@pytest.mark.parametrize(
    ("name", "log_path", "data_directory"),
    [
        ("Delta Lake", "_delta_log/00000000000000000000.json", "day=1"),
        ("Hudi", ".hoodie/hoodie.properties", "2026/01"),
        ("Iceberg", "metadata/00001-ab.metadata.json", "data"),
        ("Iceberg", "metadata/v2.metadata.json.gz", "data"),
    ],
)
def test_table_files_are_rejected_under_every_source_pattern(
    read_sources, tmp_path, s3, bucket, name, log_path, data_directory
):
    table = tmp_path / "lake/table"
    write_numbered_files(table / data_directory, "old.parquet", "new.parquet")
    write_jsonl(table / log_path, [{}])
    s3.put(str(tmp_path / "lake"), f"{bucket}/lake", recursive=True)
    for lake_url in (tmp_path / "lake", f"{bucket}/lake"):
        source_suffixes = [
            "",
            "/table",
            f"/table/{data_directory}",
            f"/t*/{data_directory}/*.parquet",
            f"/table/{data_directory}/{{old,new}}.parquet",
        ]
        if name == "Delta Lake" and read_sources.uses_ingestion:
            source_suffixes.remove("/table")
        for source_suffix in source_suffixes:
            with pytest.raises(AmbiguousSourceError, match=f"lake/table is a table in the {name} format"):
                read_sources(f"{lake_url}{source_suffix}")


def test_directory_named_metadata_is_data(read_sources, tmp_path):
    write_numbered_files(tmp_path, "data/a.parquet", "metadata/b.parquet")
    write_jsonl(tmp_path / "metadata/crawl.metadata.json", [{"rows": 2}])
    assert get_ids(read_sources(tmp_path)) == [0, 1]


@pytest.mark.parametrize("target", ["day=1", "day=1/a.parquet"])
def test_link_into_a_table_is_rejected(read_sources, tmp_path, target):
    write_numbered_files(tmp_path, "table/day=1/a.parquet", "raw/b.parquet")
    write_jsonl(tmp_path / "table/_delta_log/0.json", [{}])
    (tmp_path / "raw" / os.path.basename(target)).symlink_to(tmp_path / "table" / target)
    with pytest.raises(AmbiguousSourceError, match="table is a table in the Delta Lake format"):
        read_sources(tmp_path / "raw")


@pytest.mark.parametrize(
    "names",
    [
        ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001", "validation-00000-of-00001"],
        ["train/0", "train/1", "test/0", "val/0"],
        ["en/c4-train.0", "de/c4-train.0", "en/c4-test.0", "en/c4-validation.0"],
        ["training_data/0_train", "training_data/1_train", "training_data/0_test", "training_data/dev"],
        ["lang=de/train", "lang=en/train", "lang=de/test", "lang=de/eval"],
        ["part-0", "part-1", "test", "reviews_val"],
        ["refcoco_train", "refcocoPlus_train", "refcoco_testA", "refcoco_val"],
        ["trainData", "trainData2", "testData", "myDevData"],
        ["train", "train[2]", "train_test", "dev_matched"],
        ["a/c4_train", "b/c4_train", "b/c4_test", "a/wiki_val"],
    ],
)
def test_mixed_splits_are_rejected_with_patterns_for_each_split(read_sources, tmp_path, names):
    write_numbered_files(tmp_path, *(f"{name}.parquet" for name in names))
    for source in (tmp_path, f"{tmp_path}/**/*.parquet"):
        with pytest.raises(AmbiguousSourceError, match="holds several splits") as error:
            read_sources(source)
    patterns = [shlex.split(line) for line in re.findall(r"^  .*?: (.*)", str(error.value), re.MULTILINE)]
    assert sorted(sorted(get_ids(read_sources(*split_patterns))) for split_patterns in patterns) == [
        [0, 1],
        [2],
        [3],
    ]
    merged_rows = read_sources(*(pattern for split_patterns in patterns for pattern in split_patterns))
    assert sorted(get_ids(merged_rows)) == [0, 1, 2, 3]
    assert all(("lang" in row) == ("=" in names[0]) for row in merged_rows)


def test_suggested_patterns_cover_splits_in_many_directories(read_sources, tmp_path):
    names = [f"{lang}_latest/{split}.parquet" for split in ("train", "test") for lang in "abcdefghijk"]
    write_numbered_files(tmp_path, *names)
    with pytest.raises(AmbiguousSourceError) as error:
        read_sources(tmp_path)
    patterns = dict(re.findall(r"^  (.*?): (.*)", str(error.value), re.MULTILINE))
    assert get_ids(read_sources(*shlex.split(patterns["test"]))) == list(range(11, 22))


@pytest.mark.parametrize(
    "names",
    [
        ["split=train/a", "split=test/a"],
        ["latest", "contest", "constraint", "TESTAMENT"],
        ["dev.to/train", "medium.com/train", "unit_test/train"],
        ["human_eval/test", "mbpp/test"],
        ["dev.to/part-0", "human_eval/part-0", "wiki/part-0"],
        ["val_Latn", "eng_Latn/0", "val_Latn/0"],
        ["train_val_Latn", "train_eng_Latn", "extra"],
    ],
)
def test_hive_directories_and_ambiguous_words_are_not_splits(read_sources, tmp_path, names, caplog):
    write_numbered_files(tmp_path, *(f"{name}.parquet" for name in names))
    assert len(read_sources(tmp_path)) == len(names)
    assert "splits" not in caplog.text


def test_explicitly_named_splits_are_merged_with_a_warning(read_sources, tmp_path, caplog):
    write_numbered_files(tmp_path, "test.parquet", "train.parquet")
    assert get_ids(read_sources(*tmp_path.iterdir())) == [0, 1]
    assert (
        f"Several splits are merged into one dataset: test (such as {tmp_path}/test.parquet)" in caplog.text
    )


@pytest.mark.parametrize("first_stem", ["train-0", "part-0"])
def test_split_added_in_a_later_run_must_be_named(ingest, tmp_path, caplog, first_stem):
    write_numbered_files(
        tmp_path, f"monday/{first_stem}.parquet", "tuesday/train-1.parquet", "friday/test.parquet"
    )
    for day in ("monday", "tuesday"):
        ingest(tmp_path / day, to=tmp_path / "out")
    with pytest.raises(
        AmbiguousSourceError, match=r"test\.parquet is of the split test, but the dataset holds"
    ):
        ingest(tmp_path / "friday", to=tmp_path / "out")
    assert "splits" not in caplog.text
    assert ingest(tmp_path / "friday/test*", to=tmp_path / "out").rows == 3
    assert "Several splits are merged" in caplog.text
    assert not ingest(tmp_path / "friday", to=tmp_path / "out").published


def test_linked_directories_and_all_parquet_names_are_discovered(read_sources, tmp_path):
    names = ["000000_0", "20240101_000000_00001_abcde_0f1e", "a.parq", "b.parquet.gzip", "c.parquet.snappy"]
    write_numbered_files(
        tmp_path / "raw", *names, "../elsewhere/d.parquet", "_metadata", "e.parquet.tmp", "f.bin"
    )
    (tmp_path / "raw/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "raw/VERSION").write_text("1")
    assert get_ids(read_sources(tmp_path / "raw")) == [0, 1, 2, 3, 4, 5]
    assert get_ids(read_sources(tmp_path / "raw/f.bin")) == [8]
    (tmp_path / "raw/VERSION").unlink()
    assert get_ids(read_sources(tmp_path / "raw", format="parquet")) == [0, 1, 2, 3, 4, 8, 5]


def test_globs_braces_and_lists_are_read(read_sources, tmp_path):
    write_numbered_files(tmp_path, "p-0.parquet", "p-1.parquet", "q.parquet")
    assert (
        get_ids(read_sources(f"{tmp_path}/p-*.parquet"))
        == get_ids(read_sources(f"{tmp_path}/p-{{0..1}}.parquet"))
        == [0, 1]
    )
    assert get_ids(read_sources(tmp_path / "q.parquet", tmp_path / "p-0.parquet")) == [0, 2]


@pytest.mark.parametrize("name", ["b.parquet", "more"])
def test_dangling_link_is_rejected(read_sources, tmp_path, name):
    write_numbered_files(tmp_path, "a.parquet")
    (tmp_path / name).symlink_to("unmounted")
    for source in (tmp_path, f"{tmp_path}/**/*.parquet"):
        with pytest.raises(ShardmillError, match=f"{name}.* link to a .*that does not exist"):
            read_sources(source)


def test_unlistable_directory_is_rejected(read_sources, tmp_path):
    write_numbered_files(tmp_path, "a.parquet", "locked/b.parquet")
    with deny_listing("locked"), pytest.raises(ShardmillError, match="locked: Permission denied"):
        read_sources(tmp_path)


def test_missing_local_file_is_not_reported_as_a_missing_bucket(tmp_path):
    process = run_cli("ingest", "s3-export/x.jsonl", "--to", "out", cwd=tmp_path)
    assert process.stderr == "Error: There is no file or directory s3-export/x.jsonl.\n"


def test_format_setting_applies_to_any_name_and_is_recorded(ingest, tmp_path):
    write_ids(tmp_path / "raw/part-00000", [1])
    write_ids(tmp_path / "raw/more.txt.gz", [2])
    (tmp_path / "raw/_SUCCESS").touch()
    (tmp_path / "raw/logo.png").write_bytes(b"\x89PNG")
    (tmp_path / "raw/notes.txt").write_text("[draft] Scraped in May.")
    assert ingest(tmp_path / "raw", to=tmp_path / "out", format="jsonl").rows == 2
    assert not ingest(tmp_path / "raw", to=tmp_path / "out", prune=True).published


def test_format_setting_skips_no_requested_file_or_file_with_a_valid_sibling(ingest, tmp_path):
    write_ids(tmp_path / "raw/a.dat", [1])
    for name in ("b.dat", "c.txt"):
        (tmp_path / "raw" / name).write_text("<!DOCTYPE html>")
    sources = (tmp_path / "raw", tmp_path / "raw/*.txt")
    for source_list, expected_count in ((sources[:1], 1), (sources, 2), (sources[::-1], 2)):
        report = ingest(*source_list, to=tmp_path / "out", format="jsonl", max_rejected_shards=2)
        assert report.shards_rejected == expected_count


CRAWL_COLUMNS = {"key": ["0"], "url": ["u"], "status": ["success"]}
LOG_COLUMNS = CRAWL_COLUMNS | {
    name: [None] for name in ("error_message", "width", "height", "original_width", "original_height")
}


def write_download(directory, index, *file_formats):
    """Write the files that img2dataset writes for one shard."""
    if "parquet" in file_formats:
        write_parquet(directory / f"{index:05}.parquet", LOG_COLUMNS)
    if "tar" in file_formats:
        write_tar(directory / f"{index:05}.tar", {f"{index}.jpg": b"x"})
        write_jsonl(directory / f"{index:05}_stats.json", [{"count": 1}])


def test_img2dataset_log_is_not_published_before_its_tar_exists(ingest, tmp_path, caplog):
    source_directory = tmp_path / "raw"
    dataset = tmp_path / "out"
    write_download(source_directory, 0, "parquet")
    with pytest.raises(ShardmillError, match="img2dataset's log"):
        ingest(source_directory, to=dataset)
    write_download(source_directory, 0, "tar")
    write_download(source_directory, 1, "parquet")
    assert str(source_directory / "00001.parquet") in ingest(source_directory, to=dataset).ignored
    assert "00001.parquet: left out, as img2dataset's log" in caplog.text
    (source_directory / "00002.parquet").write_bytes(b"PAR1 and still being written")
    assert not ingest(*source_directory.iterdir(), to=dataset).published
    write_download(source_directory, 1, "tar")
    ingest(source_directory, to=dataset)
    assert read_rows(dataset) == [{"__key__": "0", "jpg": b"x"}, {"__key__": "1", "jpg": b"x"}]


def test_crawl_log_is_data_and_img2dataset_log_is_data_if_named(read_sources, tmp_path):
    write_parquet(tmp_path / "crawl/00000.parquet", CRAWL_COLUMNS)
    write_download(tmp_path / "meta", 0, "parquet")
    assert len(read_sources(tmp_path / "crawl")) == 1
    with pytest.raises(AmbiguousSourceError, match="name them") as error:
        read_sources(tmp_path / "meta")
    assert len(read_sources(tmp_path / "crawl", shlex.split(str(error.value).rpartition(": ")[2])[0])) == 2


def test_numbered_parquet_data_beside_tars_is_read_and_never_pruned(ingest, tmp_path):
    source_directory = tmp_path / "raw"
    dataset = tmp_path / "out"
    write_numbered_files(source_directory, "00000.parquet", "00001.parquet", "00007.parquet")
    assert ingest(source_directory, to=dataset).rows == 3
    write_download(source_directory, 0, "tar")
    write_download(source_directory, 1, "tar")
    write_download(source_directory, 2, "parquet")
    report = ingest(source_directory, to=dataset, prune=True, allow={"id": "nulls"}, parallel_shards="append")
    assert (report.rows, report.rows_removed) == (5, 0)


def test_rows_of_a_shard_that_became_a_side_file_can_be_pruned(ingest, tmp_path):
    source_directory = tmp_path / "raw"
    dataset = tmp_path / "out"
    write_download(source_directory, 0, "parquet")
    assert ingest(source_directory / "*.parquet", to=dataset).rows == 1
    write_download(source_directory, 0, "tar")
    assert ingest(source_directory, to=dataset).plan["vanished"] == [str(source_directory / "00000.parquet")]
    assert ingest(source_directory, to=dataset, prune=True).rows_removed == 1
    assert [row["__key__"] for row in read_rows(dataset)] == ["0"]


def test_parallel_shards_are_rejected_within_and_across_runs(ingest, tmp_path):
    keys = ["cut-a", "cut-b"]
    dataset = tmp_path / "out"
    cuts_path = write_jsonl(
        tmp_path / "raw/cuts.000000.jsonl.gz", [{"id": key, "duration": 1} for key in keys]
    )
    for name, field in {"recording": "flac", "features": "llc"}.items():
        write_tar(
            tmp_path / f"raw/{name}.000000.tar",
            {f"{key}.{suffix}": b"1" for key in keys for suffix in (field, "json")},
        )
    for source in (tmp_path / "raw", tmp_path / "raw/*.tar"):
        with pytest.raises(ShardmillError, match=r"look like parallel shards.*half empty"):
            ingest(source, to=dataset)
    ingest(cuts_path, to=dataset)
    with pytest.raises(ShardmillError, match="one has duration and the other flac, json, recording"):
        ingest(tmp_path / "raw/recording*", to=dataset, allow={"duration": "nulls"})
    assert (
        ingest(tmp_path / "raw", to=dataset, allow={"duration": "nulls"}, parallel_shards="append").rows == 6
    )


def test_parallel_parquet_is_rejected_but_a_superset_of_fields_is_not(read_sources, tmp_path):
    write_parquet(tmp_path / "a.parquet", {"id": ["x"], "text": ["t"]})
    write_parquet(tmp_path / "b.parquet", {"id": ["x"], "text": ["t"], "score": [1]})
    assert len(read_sources(tmp_path)) == 2
    write_parquet(tmp_path / "b.parquet", {"id": ["x"], "score": [1]})
    with pytest.raises(ShardmillError, match="parallel shards"):
        read_sources(tmp_path)


@pytest.mark.parametrize(("name", "keys"), [("id", [7, 8]), ("uid", ["x", "y"])])
def test_parallel_shards_are_detected_by_any_key_column(read_sources, tmp_path, name, keys):
    write_parquet(tmp_path / "a.parquet", {name: keys, "text": ["t", "u"]})
    write_parquet(tmp_path / "b.parquet", {name: keys, "score": [1, 2]})
    with pytest.raises(ShardmillError, match="parallel shards"):
        read_sources(tmp_path)


@pytest.mark.parametrize("kept_ids", [[0, 2], [1, 2]])
def test_parallel_shards_are_rejected_if_one_lacks_a_sample(read_sources, tmp_path, kept_ids):
    write_parquet(tmp_path / "a.parquet", {"id": [0, 1, 2], "text": ["t", "u", "v"]})
    write_parquet(tmp_path / "b.parquet", {"id": kept_ids, "score": [1, 2]})
    with pytest.raises(ShardmillError, match="parallel shards"):
        read_sources(tmp_path)


def test_shard_parallel_to_a_format_1_shard_is_rejected(ingest, tmp_path):
    dataset = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/dataset", tmp_path / "dataset")
    allow = dict.fromkeys(["text", "vector", "tokens", "meta", "any"], "nulls")
    scores_path = write_jsonl(tmp_path / "scores.jsonl", [{"id": index, "score": 1} for index in range(400)])
    with pytest.raises(ShardmillError, match="parallel shards"):
        ingest(scores_path, to=dataset, allow=allow)


def test_shar_audio_fields_are_parallel_but_shards_of_one_field_are_not(ingest, tmp_path):
    for name in ("recording.000000", "recording.000001", "target_recording.000000"):
        write_tar(tmp_path / f"raw/{name}.tar", {"cut.flac": name, "cut.json": "1"})
    with pytest.raises(ShardmillError, match="one has recording and the other target_recording"):
        ingest(tmp_path / "raw", to=tmp_path / "out")
    assert ingest(tmp_path / "raw/recording*", to=tmp_path / "out").rows == 2
