"""`StreamingDataset`: options, indexing and copying."""

import copy
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

from shardmill.errors import ShardmillError, UsageError
from shardmill.loaders import Mixture, Pack, StreamingDataLoader, StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.loading import write_numbered_dataset
from tests.support.shards import write_jsonl


def test_indexing_uses_source_order_and_python_semantics(tmp_path):
    dataset = StreamingDataset(write_numbered_dataset(tmp_path, 300), shuffle=True, columns=["id"])
    ids = list(range(300))
    for index in (slice(10, 200, 7), slice(None, None, -50), slice(5, 5)):
        assert [row["id"] for row in dataset[index]] == ids[index]
    for indices in ([299, 0, -1, 150, 0], np.array([3, 2]), torch.tensor([3, 2])):
        assert [row["id"] for row in dataset[indices]] == [ids[index] for index in indices]
    assert dataset[-300] == dataset[np.int64(0)] == {"id": 0}
    with pytest.raises(IndexError, match="no row 300"):
        dataset[300]


def test_pickled_and_copied_datasets_yield_the_same_rows(tmp_path):
    dataset = StreamingDataset(write_numbered_dataset(tmp_path, 50), shuffle=True)
    dataset.set_epoch(3)
    assert dataset[1]["id"] == 1
    assert list(pickle.loads(pickle.dumps(dataset))) == list(copy.deepcopy(dataset)) == list(dataset)


def test_empty_dataset_yields_no_batches(tmp_path):
    dataset = StreamingDataset(publish_tables(tmp_path, {"id": pa.array([], pa.int64())}), shuffle=True)
    assert (len(dataset), list(dataset), list(StreamingDataLoader(dataset, 4))) == (0, [], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["txet"]}, 'no column "txet". Did you mean "text"'),
        ({"columns": "text"}, "list of names"),
        ({"shufle": True}, 'Did you mean "shuffle"'),
        ({"cache_size": "lots"}, "cache_size is 'lots'"),
        ({"cache_size": -1}, "cache_size is -1"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"rank": 0}, "both or neither"),
        ({"lanes": 0}, "lanes is 0"),
        ({"version": 9}, "no version 9. The newest is 1"),
        ({"version": "best"}, 'no tag "best"'),
    ],
)
def test_invalid_option_raises_in_the_constructor(tmp_path, options, message):
    with pytest.raises(ShardmillError, match=message):
        StreamingDataset(write_numbered_dataset(tmp_path, 5), **options)


def test_shuffle_buffer_that_looks_like_a_row_count_warns(tmp_path):
    with pytest.warns(UserWarning, match="10,000 bytes, not rows"):
        StreamingDataset(write_numbered_dataset(tmp_path, 5), shuffle_buffer=10_000)


def test_error_for_a_path_without_a_dataset_describes_its_contents(tmp_path, s3_endpoint):
    with pytest.raises(ShardmillError, match="is not a shardmill dataset"):
        StreamingDataset(tmp_path / "nothing")
    with pytest.raises(ShardmillError, match=r"s3://no-such-bucket.* the bucket does not exist"):
        StreamingDataset("s3://no-such-bucket/data")
    shard = write_jsonl(tmp_path / "part-0.jsonl.zst", [{"a": 1}])
    for path in (tmp_path, shard, tmp_path / "*.jsonl.zst"):
        with pytest.raises(UsageError, match=r"raw shards.*shardmill ingest"):
            StreamingDataset(path)


def test_boolean_index_is_a_mask(tmp_path):
    dataset = StreamingDataset(publish_tables(tmp_path, {"id": [5, 6, 7]}))
    for make_mask in (list, np.array, torch.tensor):
        assert dataset[make_mask([False, True, True])] == [{"id": 6}, {"id": 7}]
    with pytest.raises(IndexError, match="The mask has 2 values"):
        dataset[[False, True]]


def test_printing_shows_the_rows_and_columns_of_the_schema(tmp_path):
    url = publish_tables(tmp_path, {"id": range(1200), "tokens": [[1, 2, 3]] * 1199 + [[4]]})
    dataset = StreamingDataset(url, subset=1100)
    assert dataset.schema == pa.schema({"id": pa.int64(), "tokens": pa.list_(pa.int64())})
    assert str(dataset).splitlines() == [
        repr(dataset),
        "1,100 rows, 2 columns",
        "  id: int64",
        "  tokens: list<int64>",
    ]
    mixture = Mixture([StreamingDataset(url, pack=Pack("tokens", 100))], repeats=[2])
    assert mixture.schema.names == ["tokens", "position_ids"]
    assert str(mixture).splitlines()[:2] == [f"Mixture([{url!r}])", "70 sequences, 2 columns"]
