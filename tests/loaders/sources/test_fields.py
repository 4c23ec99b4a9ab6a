"""Options take the dotted names of nested fields, as `shardmill info` lists them."""

import pytest

from shardmill.errors import UsageError
from shardmill.loaders import (
    Budget,
    DecodeImage,
    Mixture,
    Pack,
    Pad,
    Split,
    StreamingDataLoader,
    StreamingDataset,
)
from tests.support.datasets import publish_tables
from tests.support.loading import collect_ids, flatten
from tests.support.media import make_solid_jpeg
from tests.support.shards import write_parquet

ROWS = [
    {
        "width": index + 1,
        "tags": [7] * (1 + index % 2),
        "inner": {"jpg": make_solid_jpeg(index)},
        "boxes": [{"x": index}],
    }
    for index in range(20)
]


@pytest.fixture(params=["chunks", "parquet"])
def url(request, tmp_path):
    columns = {"id": range(20), "json": ROWS}
    if request.param == "chunks":
        return publish_tables(tmp_path, columns, block_bytes=4000)
    return write_parquet(tmp_path / "rows.parquet", columns, row_group_size=6)


def test_columns_and_decode_select_fields(url):
    columns = ["json.width", "json.inner.jpg", "json.boxes.x"]
    dataset = StreamingDataset(url, columns=columns, decode={"json.inner.jpg": DecodeImage(4)})
    batch = next(iter(StreamingDataLoader(dataset, 2)))
    assert list(batch) == dataset.schema.names == columns
    assert (batch["json.width"].tolist(), batch["json.boxes.x"]) == ([1, 2], [[0], [1]])
    assert batch["json.inner.jpg"].shape == (2, 3, 4, 4)
    with pytest.raises(UsageError, match=r'no column "json\.widht"'):
        StreamingDataset(url, columns=["json.widht"])


def test_pad_adds_the_field_as_a_column_also_from_a_mixture(url):
    for dataset in (
        StreamingDataset(url, pad=Pad("json.tags")),
        Mixture([StreamingDataset(url)], pad=Pad("json.tags")),
    ):
        batch = next(iter(StreamingDataLoader(dataset, 2)))
        assert list(batch) == ["id", "json", "json.tags", "json.tags_mask"]
        assert batch["json.tags"].tolist() == [[7, 0], [7, 7]]


@pytest.mark.parametrize(("column", "size", "measure"), [("json.width", 40, int), ("json.tags", 6, len)])
def test_a_budget_measures_a_field_without_adding_a_column(url, column, size, measure):
    batches = list(StreamingDataLoader(StreamingDataset(url, shuffle=True), budget=Budget(column, size)))
    assert sorted(flatten(collect_ids(batches))) == list(range(20))
    for batch in batches:
        assert list(batch) == ["id", "json"]
        assert len(batch["id"]) * max(map(measure, batch["json"][column.removeprefix("json.")])) <= size


def test_a_split_by_a_field_equals_one_by_a_column_of_the_same_values(url, tmp_path):
    flat_url = publish_tables(tmp_path / "flat", {"id": range(20), "width": range(1, 21)})
    for nested, flat in zip(Split.by("json.width", 0.5, 0.5), Split.by("width", 0.5, 0.5), strict=True):
        ids = [row["id"] for row in StreamingDataset(url, split=nested)]
        assert ids == [row["id"] for row in StreamingDataset(flat_url, split=flat)] != []


def test_a_field_can_be_packed(url):
    assert [row["json.tags"].tolist() for row in StreamingDataset(url, pack=Pack("json.tags", 10))] == [
        [7] * 10
    ] * 3


def test_a_field_is_null_where_its_object_or_its_chunk_lacks_it(tmp_path):
    url = publish_tables(
        tmp_path, {"a": [{"b": 1}, None]}, {"a": [None]}, {"other": [1]}, {"a": [{"b": 2.5}]}
    )
    assert [row["a.b"] for row in StreamingDataset(url, columns=["a.b"])] == [1, None, None, None, 2.5]
