"""The Python types and tensor dtypes of rows and batches."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest
import torch

from shardmill.format.values import build_json_array
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from tests.support.datasets import publish_tables

ALL_TYPES_TABLE = pa.table(
    {
        "int": pa.array([1, 2, 3], pa.int16()),
        "float": pa.array([0.5, 1.5, 2.5], pa.float32()),
        "flag": [True, False, True],
        "token": pa.array([1, 2, 65535], pa.uint16()),
        "gappy": [1, 2, None],
        "text": ["a", "é", ""],
        "bytes": [b"\0", b"", b"b"],
        "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float16())),
        "matrix": [[[1], [2]], [[3], [4]], [[5], [6]]],
        "ragged": [[1], [2], [3, 4]],
        "object": [{"n": n, "s": "x"} for n in range(3)],
        "day": [datetime.date(2020, 1, 2)] * 3,
        "price": [decimal.Decimal("1.10")] * 3,
    }
)


@pytest.mark.parametrize("compression", ["none", "lz4", "zstd"])
def test_rows_are_dicts_of_python_values(dataset_url, compression):
    table = ALL_TYPES_TABLE.append_column("any", build_json_array([[3, "PER"], {}, 10**30]))
    dataset = StreamingDataset(publish_tables(dataset_url, table, compression=compression))
    expected = [
        row | {"any": value}
        for row, value in zip(ALL_TYPES_TABLE.to_pylist(), [[3, "PER"], {}, 10**30], strict=True)
    ]
    assert list(dataset) == dataset[:] == expected


def test_element_spec_does_not_depend_on_the_batch(tmp_path):
    batch = next(iter(StreamingDataLoader(StreamingDataset(publish_tables(tmp_path, ALL_TYPES_TABLE)), 2)))
    tensors = {name: (value.dtype, *value.shape) for name, value in batch.items() if torch.is_tensor(value)}
    assert tensors == {
        "int": (torch.int16, 2),
        "float": (torch.float32, 2),
        "flag": (torch.bool, 2),
        "token": (torch.int64, 2),
        "vector": (torch.float16, 2, 2),
        "matrix": (torch.int64, 2, 2, 1),
    }
    assert (batch["gappy"], batch["ragged"], batch["text"]) == ([1, 2], [[1], [2]], ["a", "é"])
    assert batch["object"]["n"].tolist() == [0, 1]
    assert batch["object"]["s"] == ["x", "x"]


def test_transform_keeps_the_element_specs_of_unchanged_columns(tmp_path):
    dataset = StreamingDataset(
        publish_tables(tmp_path, ALL_TYPES_TABLE), transform=lambda row: row | {"text": 7, "new": np.ones(3)}
    )
    batch = next(iter(StreamingDataLoader(dataset, 2)))
    assert (batch["gappy"], batch["ragged"]) == ([1, 2], [[1], [2]])
    assert (batch["vector"].dtype, batch["float"].dtype) == (torch.float16, torch.float32)
    assert (batch["text"].tolist(), batch["new"].shape, batch["object"]["n"].tolist()) == (
        [7, 7],
        (2, 3),
        [0, 1],
    )


def test_collate_fn_receives_the_rows(tmp_path):
    loader = StreamingDataLoader(
        StreamingDataset(publish_tables(tmp_path, ALL_TYPES_TABLE)), 3, collate_fn=tuple
    )
    assert list(loader) == [tuple(ALL_TYPES_TABLE.to_pylist())]


def test_mutating_a_batch_does_not_affect_other_batches(dataset_url):
    values = np.arange(600.0).reshape(300, 2)
    dataset = StreamingDataset(publish_tables(dataset_url, {"x": values.tolist()}), shuffle=True)
    for _ in range(2):
        yielded_values = []
        for batch in StreamingDataLoader(dataset, 7):
            yielded_values += batch["x"].tolist()
            batch["x"].zero_()
        assert sorted(yielded_values) == values.tolist()


def test_identity_transform_keeps_every_dtype(tmp_path):
    data_types = [pa.int8(), pa.uint8(), pa.int16(), pa.int32(), pa.uint16(), pa.float16(), pa.float32()]
    table = {str(data_type): pa.array([1, 2]).cast(data_type) for data_type in data_types}
    for length in (3, 100):
        table[f"lists of {length}"] = pa.array([[1] * length] * 2, pa.list_(pa.int32()))
    url = publish_tables(tmp_path, table)
    [expected], [transformed] = (
        StreamingDataLoader(StreamingDataset(url, transform=transform), 2) for transform in (None, dict)
    )
    torch.testing.assert_close(transformed, expected)
