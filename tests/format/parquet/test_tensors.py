"""A tensor column yields the arrays that were written, whether it is ingested or read in place."""

import json
import pickle
from itertools import permutations

import numpy as np
import pyarrow as pa
import pytest

from shardmill.errors import BadShardError
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from tests.support.shards import write_parquet
from tests.tasks.readers.helpers import read_shards

ARRAYS = np.arange(5 * 24, dtype=np.float32).reshape(5, 2, 3, 4)


def write_extension_column(path, storage, name, metadata):
    """Write `storage` with the field metadata of the extension type `name`, which need not be registered."""
    field_metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": metadata}
    return write_parquet(
        path, pa.table([storage], pa.schema([pa.field("t", storage.type, metadata=field_metadata)]))
    )


def load_first_batch(url):
    return next(iter(StreamingDataLoader(StreamingDataset(url), 5)))


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 1, 0)])
def test_arrow_tensors_keep_their_shape_in_rows_and_batches(ingest, tmp_path, axes):
    data_type = pa.fixed_shape_tensor(pa.float32(), ARRAYS.shape[1:], permutation=axes)
    column = pa.ExtensionArray.from_storage(data_type, pa.FixedSizeListArray.from_arrays(ARRAYS.ravel(), 24))
    path = write_parquet(
        tmp_path / "a.parquet", {"t": column, "in": pa.StructArray.from_arrays([column], ["t"])}
    )
    ingest(path, to=tmp_path / "out")
    expected = ARRAYS.transpose(0, *(1 + axis for axis in axes))
    for url in (path, tmp_path / "out"):
        assert StreamingDataset(url)[1]["t"] == expected[1].tolist()
        assert np.array_equal(load_first_batch(url)["t"], expected)
        assert np.array_equal(load_first_batch(url)["in"]["t"], expected)


@pytest.mark.parametrize("axes", list(permutations((1, 2, 3))))
def test_permuted_numpy_array_is_read_exactly_or_rejected(tmp_path, axes):
    expected = ARRAYS.transpose(0, *axes)
    path = write_parquet(tmp_path / "a.parquet", {"t": pa.FixedShapeTensorArray.from_numpy_ndarray(expected)})
    if axes in ((2, 3, 1), (3, 1, 2)):
        for read in (read_shards, load_first_batch):
            with pytest.raises(BadShardError, match=r'"t" has the permutation.*ascontiguousarray'):
                read(path)
        write_parquet(
            path, {"t": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(expected))}
        )
    assert np.array_equal(load_first_batch(path)["t"], expected)


@pytest.mark.parametrize("name", ["ray.data.arrow_tensor", "ray.data.arrow_tensor_v2"])
@pytest.mark.parametrize("shape", [b"[2, 3, 4]", pickle.dumps((2, 3, 4))])
def test_ray_tensors_keep_their_shape_with_nulls(tmp_path, name, shape):
    storage = pa.array([ARRAYS[0].ravel(), None, ARRAYS[1].ravel()], pa.large_list(pa.float32()))
    path = write_extension_column(tmp_path / "a.parquet", storage, name, shape)
    expected = [{"t": ARRAYS[0].tolist()}, {"t": None}, {"t": ARRAYS[1].tolist()}]
    assert read_shards(path).rows == list(StreamingDataset(path)) == expected


@pytest.mark.parametrize(
    ("name", "metadata", "is_transposed"),
    [
        ("ray.data.arrow_variable_shaped_tensor", b"2", False),
        ("arrow.variable_shape_tensor", b"{}", False),
        ("arrow.variable_shape_tensor", json.dumps({"permutation": [1, 0]}), True),
    ],
)
def test_variable_shape_tensors_keep_their_shapes(tmp_path, name, metadata, is_transposed):
    arrays = [np.arange(6).reshape(2, 3), np.arange(4).reshape(4, 1)]
    data_type = pa.struct({"data": pa.list_(pa.int64()), "shape": pa.list_(pa.int32(), 2)})
    storage = pa.array([{"data": array.ravel(), "shape": array.shape} for array in arrays], data_type)
    path = write_extension_column(tmp_path / "a.parquet", storage, name, metadata)
    expected = [{"t": (array.T if is_transposed else array).tolist()} for array in arrays]
    assert read_shards(path).rows == list(StreamingDataset(path)) == expected


@pytest.mark.parametrize("shape", [b"[5, 5]", b"nonsense", b"\x80\x02cos\n_exit\nK\x05\x85R."])
def test_invalid_or_executable_shape_rejects_the_shard(tmp_path, shape):
    path = write_extension_column(tmp_path / "a.parquet", pa.array([[1, 2]]), "ray.data.arrow_tensor", shape)
    with pytest.raises(BadShardError, match='"t"'):
        read_shards(path)
