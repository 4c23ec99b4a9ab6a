"""Reading the chunks of an ingested dataset."""

import pytest

from shardmill.errors import ShardmillError
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.loading import write_incompressible_dataset, write_numbered_dataset


def test_chunks_with_different_schemas_conform_to_the_dataset_schema(tmp_path):
    url = publish_tables(
        tmp_path, {"a": [1], "m": [{"x": 1}]}, {"a": [2.5], "late": ["z"], "m": [{"x": "one"}]}
    )
    assert list(StreamingDataset(url)) == [
        {"a": 1.0, "m": {"x": 1}, "late": None},
        {"a": 2.5, "m": {"x": "one"}, "late": "z"},
    ]
    assert list(StreamingDataset(url, columns=["late"])) == [{"late": None}, {"late": "z"}]


def test_random_access_and_small_columns_fetch_only_the_required_bytes(bucket, proxy):
    url = write_incompressible_dataset(f"{bucket}/data", megabytes=4)
    StreamingDataset(url, storage_options=proxy.options, cache_size=0)[[5, 6, 900]]
    max_lookup_bytes = 200_000  # Two blocks of 64 KiB and the manifests, of a 4 MB dataset.
    assert proxy.bytes_sent < max_lookup_bytes
    proxy.bytes_sent = 0
    assert (
        len(list(StreamingDataset(url, storage_options=proxy.options, columns=["id"], shuffle=True))) == 976
    )
    max_outline_bytes = 50_000  # The outline and the manifests: less than one block.
    assert proxy.bytes_sent < max_outline_bytes


@pytest.mark.parametrize("corruption", ["flip", "truncate", "delete"])
def test_corrupt_chunk_error_names_the_chunk_and_the_verify_command(tmp_path, corruption):
    url = write_numbered_dataset(tmp_path, 100, source_count=1)
    [chunk_path] = tmp_path.glob("chunks/*")
    data = bytearray(chunk_path.read_bytes())
    data[len(data) // 2] ^= 1
    chunk_path.unlink() if corruption == "delete" else chunk_path.write_bytes(
        data if corruption == "flip" else data[:2000]
    )
    with pytest.raises(ShardmillError, match=f"{chunk_path.name}.*shardmill verify {url}"):
        list(StreamingDataLoader(StreamingDataset(url), 8))
