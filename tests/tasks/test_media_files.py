"""Ingestion of directories of media files."""

import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import ShardmillError
from shardmill.format.version import Version
from shardmill.loaders import Mixture, StreamingDataset
from shardmill.tasks.planning import file_sets
from shardmill.tasks.readers import media_files
from tests.support.effort import get_repeat_count
from tests.support.ingestion import BeforeStageHook, read_rows, run_cli, run_cli_json, run_ingestion
from tests.support.media import encode_image, make_pixels, make_solid_jpeg, make_tone, make_video
from tests.support.shards import encode_jsonl, write_bytes, write_jsonl

pytestmark = pytest.mark.integration

PNG = encode_image(make_pixels(4, 4), "PNG")


@pytest.fixture
def source(tmp_path):
    return tmp_path / "raw"


@pytest.fixture
def dataset(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def read_file_names(monkeypatch):
    """The base names of the media files that have been read."""
    names = []
    read_small_file = media_files.read_small_file

    def record_and_read(path, *arguments, **options):
        names.append(os.path.basename(path))
        return read_small_file(path, *arguments, **options)

    monkeypatch.setattr(media_files, "read_small_file", record_and_read)
    return names


def write_media(directory, files):
    """Write `files`, which is either a dict of contents by name, or a list of names for JPEG files."""
    if not isinstance(files, dict):
        files = dict.fromkeys(files, make_solid_jpeg())
    for name, content in files.items():
        write_bytes(directory / name, content)


def read_column(dataset, name="__key__"):
    return [row[name] for row in read_rows(dataset)]


def test_class_indices_from_directories_are_stable(source, dataset, ingest, read_file_names):
    write_media(source, ["dog/1.JPEG", "dog/more/2.jpg", "test_tube/_DSC3.jpg", "train/license plate.jpeg"])
    write_media(source, {"dog/.DS_Store": b"", "dog/._1.JPEG": b"x", ".git/a.jpg": b"", "README.md": b""})
    ingest(source, to=dataset)
    assert read_rows(dataset)[1] == {
        "__key__": "dog/more/2",
        "jpg": make_solid_jpeg(),
        "cls": 0,
        "label": "dog",
    }
    assert (read_column(dataset, "cls"), len(Version.open(dataset).index.chunks)) == ([0, 0, 1, 2], 1)
    write_media(
        source, {"ant/4.jpg": make_solid_jpeg(40, (99, 99)), "dog/5.jpg": make_solid_jpeg(50, (99, 99))}
    )
    shutil.rmtree(source / "test_tube")
    read_file_names.clear()
    report = ingest(source, to=dataset)
    assert (read_file_names, report.rows_added) == (["4.jpg", "5.jpg"], 2)
    assert report.plan["vanished"] == [str(source / "test_tube/_DSC3.jpg")]
    assert not ingest(source, to=dataset).published
    ingest(source, to=dataset, prune=True, rebuild=True)
    assert read_column(dataset, "cls") == [0, 0, 2, 3, 0]
    assert StreamingDataset(dataset).classes == ["dog", "test_tube", "train", "ant"]


def test_splits_are_ingested_separately_and_can_share_class_indices(source, dataset, ingest, tmp_path):
    write_media(source, ["train/cat/1.jpg", "train/dog/2.jpg", "val/dog/3.jpg"])
    with pytest.raises(ShardmillError, match=rf"(?s)several splits.*{source}/train\n.*{source}/val"):
        ingest(source, to=dataset)
    ingest(source / "train", to=dataset)
    ingest(source / "val", to=tmp_path / "alone")
    with pytest.raises(ShardmillError, match="cls 0 is 'cat'"):
        Mixture([StreamingDataset(dataset), StreamingDataset(tmp_path / "alone")])
    with pytest.raises(ShardmillError, match="never changes its number"):
        ingest(source / "val", to=tmp_path / "alone", classes_from=dataset)
    ingest(source / "val", to=tmp_path / "val", classes_from=dataset)
    assert read_column(tmp_path / "val", "cls") == [1]


def test_files_with_one_stem_form_one_sample(source, dataset, ingest):
    side_files = {
        "a.txt": b"\xef\xbb\xbfa cat",
        "a.json": b'{"score": 1}',
        "a.seg.png": PNG,
        "a.jpg.md5": b"",
    }
    write_media(
        source,
        {
            "a.jpg": make_solid_jpeg(),
            "a.1.jpg": make_solid_jpeg(1),
            "b 10.22.33.png": PNG,
            "stray.txt": b"",
            **side_files,
        },
    )
    report = ingest(source, to=dataset)
    assert [{name: value for name, value in row.items() if value} for row in read_rows(dataset)] == [
        {"__key__": "a", "jpg": make_solid_jpeg(), "seg.png": PNG, "json": {"score": 1}, "txt": "a cat"},
        {"__key__": "a.1", "jpg": make_solid_jpeg(1)},
        {"__key__": "b 10.22.33", "png": PNG},
    ]
    assert report.ignored == [str(source / "a.jpg.md5"), str(source / "stray.txt")]


def test_parallel_image_and_mask_directories_are_rejected(source, dataset, ingest):
    write_media(
        source,
        {
            "images/1.jpg": make_solid_jpeg(),
            "images/2.jpg": make_solid_jpeg(),
            "masks/1.png": PNG,
            "masks/2.png": PNG,
        },
    )
    with pytest.raises(ShardmillError, match="parts of one sample"):
        ingest(source, to=dataset)
    assert ingest(source, to=dataset, parallel_shards="append").rows == 4


@pytest.mark.parametrize(
    ("name", "table"),
    [
        (
            "metadata.jsonl",
            encode_jsonl([{"file_name": "./clips/a.wav", "label": "oui"}, {"file_name": "gone.wav"}]),
        ),
        ("metadata.csv", b'\xef\xbb\xbffile_name,label\r\nclips\\a.wav,"oui"\r\n\r\ngone.wav,\r\n'),
    ],
)
def test_metadata_adds_columns_and_only_changed_rows_are_reconverted(
    source, dataset, ingest, read_file_names, caplog, name, table
):
    write_media(source, {"clips/a.wav": make_tone(0.1), name: table})
    ingest(source, to=dataset)
    assert read_rows(dataset) == [{"__key__": "clips/a", "wav": make_tone(0.1), "label": "oui"}]
    assert "gone.wav" in caplog.text
    read_file_names.clear()
    write_media(source, {name: table.replace(b"gone", b"lost")})
    assert (ingest(source, to=dataset).published, read_file_names) == (False, [])
    write_media(source, {name: table.replace(b"oui", b"non")})
    ingest(source, to=dataset)
    assert read_column(dataset, "label") == ["non"]
    write_media(source, {name: table.replace(b"gone", b"clips/a")})
    with pytest.raises(ShardmillError, match="has a row already"):
        ingest(source, to=dataset)
    write_media(source, {name: table.replace(b"file_name", b"path")})
    with pytest.raises(ShardmillError, match=r'line \d: it has no "file_name"'):
        ingest(source, to=dataset)


def test_sample_that_loses_a_file_keeps_its_row_until_pruned(source, dataset, ingest):
    write_media(source, {"a.png": PNG, "a.txt": b"caption"})
    ingest(source, to=dataset)
    write_media(source, ["a.jpg"])
    ingest(source, to=dataset)
    (source / "a.txt").unlink()
    assert not ingest(source, to=dataset).published
    assert read_rows(dataset) == [{"__key__": "a", "png": PNG, "txt": "caption", "jpg": make_solid_jpeg()}]
    ingest(source, to=dataset, prune=True)
    assert read_rows(dataset) == [{"__key__": "a", "png": PNG, "jpg": make_solid_jpeg()}]


def test_corrupt_files_are_rejected_by_name_and_ingested_once_fixed(source, dataset, ingest):
    valid_files = {
        "a.jpg": make_solid_jpeg(),
        "b.jpg": make_solid_jpeg() + b"a phone's trailer",
        "c.jpg": PNG,
        "d.mp4": make_video(2),
    }
    invalid_files = {
        "e.jpg": make_solid_jpeg()[:-9],
        "f.jpg": b"",
        "g.png": b"<html>",
        "h.wav": make_tone(1)[:999],
        "i.mp4": make_video(2)[:999],
    }
    write_media(source, valid_files | invalid_files)
    with pytest.raises(
        ShardmillError, match=r"(?s)5 rows of 9.*e\.jpg: .*f\.jpg: it is empty.*HTML.*truncated"
    ):
        ingest(source, to=dataset)
    assert ingest(source, to=dataset, max_rejected_rows=5).rows == 4
    assert not ingest(source, to=dataset).published
    write_media(source, ["f.jpg"])
    ingest(source, to=dataset, max_rejected_rows=4)
    assert read_column(dataset) == list("abcdf")


def test_change_in_a_set_with_a_vanished_file_fails_without_data_loss(source, dataset, ingest):
    write_media(source, ["a.jpg", "b.jpg"])
    ingest(source, to=dataset)
    (source / "a.jpg").unlink()
    write_media(source, {"b.jpg": make_solid_jpeg(9), "c.jpg": make_solid_jpeg(5)})
    with pytest.raises(ShardmillError, match=r"b\.jpg has changed.*a\.jpg: it does not exist"):
        ingest(source, to=dataset)
    ingest(source, to=dataset, exclude="b.jpg")
    assert read_column(dataset, "jpg") == [make_solid_jpeg(), make_solid_jpeg(), make_solid_jpeg(5)]


def test_media_next_to_shards_is_ignored_unless_requested(source, dataset, ingest, tmp_path):
    write_media(source, {"logo.png": PNG})
    shard = write_jsonl(source / "part.jsonl", [{"text": "a"}])
    assert ingest(source, to=dataset).ignored == [str(source / "logo.png")]
    assert ingest(source, to=tmp_path / "media", format="media").ignored == [str(shard)]
    shard.unlink()
    with pytest.raises(ShardmillError, match="gives no shard"):
        ingest(source, to=dataset)


def test_concurrent_runs_with_different_listings_store_no_duplicates(source, dataset, ingest):
    write_media(source, ["dog/b.jpg"])

    def run_concurrent_ingestion():
        write_media(source, ["cat/a.jpg"])
        ingest(source, to=dataset)

    ingest(source, to=dataset, observer=BeforeStageHook("commit", run_concurrent_ingestion))
    assert (read_column(dataset), read_column(dataset, "cls")) == (["cat/a", "dog/b"], [0, 1])


NAMES = st.sampled_from([f"{label}/{number}" for label in "xy" for number in range(3)])
CHANGE = st.tuples(st.sampled_from(["write", "write", "touch", "delete", "rename", "move all"]), NAMES, NAMES)


@settings(max_examples=get_repeat_count(15, 150))
@given(st.lists(st.lists(CHANGE, min_size=1, max_size=4), min_size=2, max_size=4))
def test_pruned_dataset_matches_its_source_after_arbitrary_changes(tmp_path_factory, scheduler, rounds):
    root = tmp_path_factory.mktemp("media")
    source = root / "raw"
    shades = iter(range(1, 255, 8))
    class_indices = {}
    write_media(source, ["z/stays.jpg"])
    for changes in rounds:
        for action, name, new_name in changes:
            path = source / f"{name}.jpg"
            if action == "write":
                write_bytes(path, make_solid_jpeg(next(shades)))
            elif action == "move all":
                if len(changes) == 1:
                    source = source.rename(f"{source}+")
            elif path.exists() and action == "rename":
                (source / new_name).parent.mkdir(exist_ok=True)
                path.rename(source / f"{new_name}.jpg")
            elif path.exists() and action == "touch":
                path.touch()
            elif path.exists():
                path.unlink()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(file_sets, "MAX_SET_SAMPLES", 2)
            run_ingestion(source, to=root / "data", prune=True, scheduler=scheduler)
        rows = read_rows(root / "data")
        expected_rows = [
            (str(path.relative_to(source))[:-4], path.read_bytes()) for path in source.glob("*/*")
        ]
        assert sorted((row["__key__"], row["jpg"]) for row in rows) == sorted(expected_rows)
        assert all(class_indices.setdefault(row["__key__"][0], row["cls"]) == row["cls"] for row in rows)


def test_s3_directory_is_ingested_and_repaired_from_the_command_line(bucket, s3, dataset):
    table = encode_jsonl([{"file_name": "cat/a.jpg", "caption": "a cat"}])
    for name, content in {
        "cat/a.jpg": make_solid_jpeg(),
        "cat/a.txt": b"a",
        "dog/b.jpg": make_solid_jpeg(9),
        "metadata.jsonl": table,
    }.items():
        s3.pipe(f"{bucket}/photos/{name}", content)
    assert run_cli_json("ingest", f"{bucket}/photos", "--to", dataset)["rows"] == 2
    rows = read_rows(dataset)
    assert [(row["label"], row["caption"]) for row in rows] == [("cat", "a cat"), ("dog", None)]
    next((dataset / "chunks").iterdir()).write_bytes(b"damaged")
    assert run_cli_json("verify", dataset, "--repair")["ok"]
    assert read_rows(dataset) == rows
    assert "cat, dog" in run_cli("info", dataset).stdout
