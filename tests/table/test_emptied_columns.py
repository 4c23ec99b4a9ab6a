"""A column or field loses its type with its last value, and only then."""

import pyarrow.compute as pc
import pytest

from shardmill.format.types import format_type
from shardmill.format.version import Version
from shardmill.inspect.overview import Overview
from shardmill.loaders import StreamingDataset
from shardmill.table import segments
from shardmill.tasks.report import RunFailedError
from tests.support.in_process import compact, delete, ingest
from tests.support.ingestion import read_rows
from tests.support.shards import write_jsonl

pytestmark = pytest.mark.integration


@pytest.fixture(params=["one segment", "several segments"])
def update(request, tmp_path, monkeypatch):
    """Return a function that writes shards, or removes those set to None, and ingests with `prune`."""
    if request.param == "several segments":
        monkeypatch.setattr(segments, "MAX_SEGMENT_SIZE", 2)

    def update_shards(shards, **settings):
        for name, rows in shards.items():
            path = tmp_path / "raw" / f"{name}.jsonl"
            if rows is None:
                path.unlink()
            else:
                write_jsonl(path, rows)
        return ingest(tmp_path / "raw", to=tmp_path / "out", prune=True, **settings)

    return update_shards


def get_type_names(tmp_path):
    return {field.name: format_type(field.type) for field in Version.open(tmp_path / "out").columns.schema}


@pytest.mark.parametrize("replacement", [None, [{"id": 3}]], ids=["pruned", "replaced"])
def test_column_is_removed_with_its_last_shard(update, tmp_path, replacement):
    update({"a": [{"id": 1}]})
    update({"b": [{"id": 2, "score": "high"}]})
    assert update({"b": replacement}).removed_columns == ["score"]
    assert get_type_names(tmp_path) == {"id": "int64"}
    update({"b": [{"id": 2, "score": 0.5}]})
    assert read_rows(tmp_path / "out") == [{"id": 1, "score": None}, {"id": 2, "score": 0.5}]
    assert read_rows(tmp_path / "out", 2)[1]["score"] == "high"


def test_column_with_a_remaining_value_keeps_its_type(update, tmp_path):
    update({"a": [{"id": 1}], "b": [{"id": 2, "x": 1}], "c": [{"id": 3, "x": 0.5}]})
    assert update({"c": None}).removed_columns == []
    assert get_type_names(tmp_path) == {"id": "int64", "x": "float64"}


def test_nested_field_is_removed_with_its_last_shard(update, tmp_path):
    update({"a": [{"meta": {"id": 1}}]})
    update({"b": [{"meta": {"id": 2, "score": "high"}}]})
    update({"b": None})
    assert get_type_names(tmp_path) == {"meta": "struct<id: int64>"}
    assert Version.open(tmp_path / "out").columns.element_specs == {"meta": {"id": []}}


def test_chunks_with_only_nulls_do_not_keep_the_type(update, tmp_path):
    update({"a": [{"id": 1, "meta": {"n": 1, "score": "high"}, "tag": {"text": "x"}}]})
    update({"b": [{"id": 2, "meta": {"n": 2, "score": None}, "tag": None}]}, allow={"tag": "nulls"})
    update({"a": None})
    assert get_type_names(tmp_path) == {"id": "int64", "meta": "struct<n: int64, score: null>", "tag": "null"}
    update({"c": [{"id": 3, "meta": {"n": 3, "score": 0.5}, "tag": {"code": 7}}]})
    expected = [
        {"id": 2, "meta": {"n": 2, "score": None}, "tag": None},
        {"id": 3, "meta": {"n": 3, "score": 0.5}, "tag": {"code": 7}},
    ]
    url = tmp_path / "out"
    assert list(StreamingDataset(url)) == expected
    assert list(StreamingDataset(url, filter=pc.field("tag", "code") == 7)) == expected[1:]
    assert Overview.from_version(Version.open(url)).rows == 2
    compact(url)
    assert read_rows(url) == expected


def test_column_is_removed_with_its_last_shard_after_compaction(update, tmp_path):
    update({"a": [{"id": 1}], "b": [{"id": 2, "score": "high"}], "c": [{"id": 3}]})
    compact(tmp_path / "out")
    update({"b": None})
    update({"b": [{"id": 2, "score": 0.5}]})
    assert [row["score"] for row in read_rows(tmp_path / "out")] == [None, None, 0.5]


def test_replacing_all_values_requires_allow_and_changes_the_type(update, tmp_path):
    update({"a": [{"id": 1}], "b": [{"id": 2, "score": "high"}]})
    with pytest.raises(RunFailedError, match=r"allow: \{score: \[type\]\}"):
        update({"b": [{"id": 2, "score": 0.5}]})
    update({}, allow={"score": "type"})
    assert get_type_names(tmp_path)["score"] == "float64"


def test_column_named_in_allow_is_kept_with_the_null_type(update, tmp_path):
    settings = {"allow": {"score": "nulls"}}
    update({"a": [{"id": 1}], "b": [{"id": 2, "score": "high"}]}, **settings)
    update({"b": None}, **settings)
    assert update({"c": [{"id": 3}]}, **settings).published
    assert get_type_names(tmp_path)["score"] == "null"


def test_deleting_the_last_value_resets_the_type_except_for_the_key_column(update, tmp_path):
    update({"a": [{"id": 1}, {"id": 2, "url": "x", "score": "high"}]})
    delete(tmp_path / "out", "url", "x")
    assert get_type_names(tmp_path) == {"id": "int64", "url": "string", "score": "null"}
    update({"b": [{"id": 3, "score": 0.5}]})
    assert [row["score"] for row in read_rows(tmp_path / "out")] == [None, 0.5]
