"""Values keep their meaning, and a column keeps one dtype, through every way of collating."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

from shardmill.errors import UsageError
from shardmill.format.dtypes import BFLOAT16, cast_values
from shardmill.loaders import DecodeImage, Decoder, Mixture, Pack, Pad, StreamingDataLoader, StreamingDataset
from shardmill.loaders.dtypes import to_tensor
from tests.support.datasets import publish_tables

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def transform_column(tmp_path, values, function):
    dataset = StreamingDataset(
        publish_tables(tmp_path, {"x": values}), transform=lambda row: {"x": function(row["x"])}
    )
    return [batch["x"] for batch in StreamingDataLoader(dataset, 2)]


@pytest.mark.parametrize(
    ("values", "data_type", "function", "dtype"),
    [
        ([1, 2, 100, 200], pa.float16(), lambda value: value * 1000, torch.float32),
        ([0, 0, 50, 51], pa.int8(), lambda value: value * 100, torch.int64),
        ([0, 1, 2, 3], pa.uint8(), lambda value: value - 2, torch.int64),
        ([[1], [2], [3], [2**30]], pa.list_(pa.int32()), lambda items: [4 * items[0]], torch.int64),
        ([1, 2, 2**63, 2**64 - 1], pa.uint64(), lambda value: value, torch.uint64),
        ([0, 1, 0.5, 3], pa.float32(), lambda value: value if value == 0.5 else int(value), torch.float32),
        ([0, 1, -5, 3], pa.int8(), lambda value: max(value, 0), torch.int8),
        ([-5, 1, 2, 3], pa.int8(), lambda value: 255 if value < 0 else value, torch.int64),
    ],
)
def test_a_transforms_values_are_kept_in_one_dtype(tmp_path, values, data_type, function, dtype):
    batches = transform_column(tmp_path, pa.array(values, data_type), function)
    assert [batch.dtype for batch in batches] == [dtype, dtype]
    assert [value for batch in batches for value in batch.tolist()] == list(map(function, values))


@pytest.mark.parametrize(
    ("values", "data_type", "function", "message"),
    [
        ([0, 1, -5, 3], pa.int8(), lambda value: 255 if value < 0 else value, "cannot hold 255"),
        ([1, 2], pa.float32(), lambda value: value * 1e39, "overflow"),
        ([1, 2], pa.int64(), lambda value: value << 63, "too large"),
    ],
)
def test_a_value_that_its_dtype_cannot_hold_raises(tmp_path, values, data_type, function, message):
    with pytest.raises(UsageError, match=message):
        transform_column(tmp_path, pa.array(values, data_type), function)


def test_mixture_transform_runs_after_dataset_transforms(tmp_path):
    url = publish_tables(tmp_path, {"id": [1, 2]})
    datasets = [StreamingDataset(url, transform=lambda row: {"id": row["id"] + 10}), StreamingDataset(url)]
    for transform, expected in [(None, [1, 2, 11, 12]), (lambda row: {"id": 2 * row["id"]}, [2, 4, 22, 24])]:
        [batch] = StreamingDataLoader(Mixture(datasets, transform=transform), 4)
        assert sorted(batch["id"].tolist()) == expected


@pytest.mark.parametrize("options", [{"pad": Pad("hashes")}, {"pack": Pack("hashes", 3)}])
def test_uint64_values_above_int64_raise_where_batches_are_int64(tmp_path, options):
    url = publish_tables(tmp_path, {"hashes": pa.array([[2**63 + 5], [1, 2]], pa.list_(pa.uint64()))})
    with pytest.raises(UsageError, match=str(2**63 + 5)):
        list(StreamingDataLoader(StreamingDataset(url, **options), 2))


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("access", ["iteration", "workers", "index"])
def test_a_plain_dataloader_yields_the_batch_of_a_streaming_one(tmp_path, access, transform):
    numbers = {
        "pairs": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int16())),
        "vector": pa.array([[0.5] * 64] * 3, pa.list_(pa.float32())),
        "half": pa.array([1, 2, 3], pa.float16()),
        "flag": [True, False, True],
        "object": [{"x": [index, 0]} for index in range(3)],
    }
    lists = {"ragged": [[1], [2, 3], []], "nullable": [1, None, 3], "names": [["a"], ["b"], ["c"]]}
    dataset = StreamingDataset(publish_tables(tmp_path, numbers | lists), transform=transform)
    [expected] = StreamingDataLoader(dataset, 3)
    source = Subset(dataset, range(3)) if access == "index" else dataset
    [actual] = DataLoader(source, 3, num_workers=int(access == "workers"))
    assert {name: actual.pop(name) for name in lists} == {name: expected.pop(name) for name in lists} == lists
    torch.testing.assert_close(actual, expected)
    assert type(pickle.loads(pickle.dumps(dataset[0]))) is dict


class DecodeToDtype(Decoder):
    def __init__(self, dtype, is_stacked):
        self._dtype, self._is_stacked = dtype, is_stacked

    @property
    def stacks(self):
        return self._is_stacked

    def decode(self, data, seed):
        return torch.tensor(list(data)).to(self._dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool])
def test_a_stacking_decoder_may_return_any_dtype(tmp_path, dtype):
    url = publish_tables(tmp_path, {"data": [b"\x01\x00", b"\x03\x04"]})
    [batch] = StreamingDataLoader(StreamingDataset(url, decode={"data": DecodeToDtype(dtype, True)}), 2)
    torch.testing.assert_close(batch["data"], torch.tensor([[1, 0], [3, 4]]).to(dtype), rtol=0, atol=0)


def test_decoded_bfloat16_values_can_be_padded(tmp_path):
    url, decode = (
        publish_tables(tmp_path, {"data": [b"\x01", b"\x03\x04"]}),
        {"data": DecodeToDtype(torch.bfloat16, False)},
    )
    [batch] = StreamingDataLoader(StreamingDataset(url, decode=decode, pad=Pad("data", value=-1)), 2)
    torch.testing.assert_close(batch["data"], torch.tensor([[1, -1], [3, 4]], dtype=torch.bfloat16))


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1))
def test_bfloat16_rounds_as_torch_does(values):
    actual = to_tensor(cast_values(np.array(values, np.float32), BFLOAT16))
    assert torch.equal(actual, torch.tensor(values).bfloat16())


@pytest.mark.parametrize(
    "options",
    [
        {"mean": (0.5, 0.5)},
        {"mean": (123.7, 116.3, 103.5)},
        {"std": 0},
        {"mean": 0.5, "dtype": torch.uint8},
        {"dtype": torch.int32},
        {"mode": "raw", "mean": 0.5},
    ],
)
def test_invalid_normalization_options_raise(options):
    with pytest.raises(UsageError, match=list(options)[-1]):
        DecodeImage(8, **options)
