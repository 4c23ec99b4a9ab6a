"""The encoding and the checksums of count files."""

import numpy as np
import pytest

from shardmill.errors import CorruptionError
from shardmill.storage.store import Store
from shardmill.table import count_files
from shardmill.table.count_files import parse_arrays, read_count_file, serialize_arrays, write_count_file


@pytest.mark.parametrize("slice_length", [1, 3, 100])
def test_arrays_keep_their_values_in_the_narrowest_type(monkeypatch, slice_length):
    monkeypatch.setattr(count_files, "_SLICE_LENGTH", slice_length)
    values_and_dtypes = [
        ([], np.int8),
        ([0, 127, -128], np.int8),
        ([1, 2, 3, 4, 5, 6, 128], np.int16),
        ([-129], np.int16),
        ([2**15, 0], np.int32),
        ([2**63 - 1, 1, 2, 3], np.int64),
    ]
    arrays = {str(index): np.array(values, np.int64) for index, (values, _) in enumerate(values_and_dtypes)}
    parsed = parse_arrays(serialize_arrays(arrays | {"float": np.array([0.1])}))
    expected = [*values_and_dtypes, ([0.1], np.float64)]
    assert [(array.tolist(), array.dtype) for array in parsed.values()] == expected


def test_a_file_is_corrupt_if_it_is_truncated_or_renamed(tmp_path):
    store, payload = Store(tmp_path), serialize_arrays({"rows": np.arange(5)})
    write_count_file(store, "first", payload)
    assert read_count_file(store, "first").to_pybytes() == payload
    data = store.read("first")
    for name, content in [("second", data), ("first", data[:-1]), ("first", data[:3]), ("first", b"")]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(CorruptionError, match="checksum"):
            read_count_file(store, name)
