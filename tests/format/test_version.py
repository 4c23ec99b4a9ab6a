"""Writing blocks, chunks, manifests and roots, and reading them through `Version`."""

import json
import shutil

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from shardmill.errors import CorruptionError, DatasetError
from shardmill.format import manifest, version
from shardmill.format.block import BLOCK_BYTES, split_into_blocks
from shardmill.format.manifest import Manifest
from shardmill.format.root import HINT_FILE, get_root_path
from shardmill.format.root_lookup import find_newest_root
from shardmill.format.version import Version
from shardmill.storage.store import Store
from tests.support.datasets import publish_tables

TABLE = pa.table({"id": np.arange(3000), "text": [f"word{index} " * 150 for index in range(3000)]})


@pytest.mark.parametrize("compression", ["none", "lz4", "zstd"])
def test_chunk_and_outline_are_standard_arrow_files(tmp_path, compression):
    publish_tables(tmp_path, TABLE, compression=compression)
    [chunk] = tmp_path.glob("chunks/*")
    [outline] = tmp_path.glob("outlines/*")
    assert pa.ipc.open_file(chunk.read_bytes()).read_all() == TABLE
    assert pl.read_ipc(chunk.read_bytes())["text"].to_list() == TABLE["text"].to_pylist()
    assert pa.ipc.open_file(outline.read_bytes()).read_all() == TABLE.select(["id"])


def test_auto_codec_compresses_text_but_not_random_data(tmp_path):
    rng = np.random.default_rng(0)
    random_tables = [
        {"x": rng.standard_normal(100_000, np.float32)},
        {"jpg": [rng.bytes(9999) for _ in range(50)]},
    ]
    text_codec, *other_codecs = (
        Version.open(publish_tables(tmp_path, TABLE, *random_tables)).index.chunks["codec"].to_pylist()
    )
    assert text_codec != "none"
    assert other_codecs == ["none", "none"]


def test_block_size_is_bounded_for_rows_of_uneven_size():
    batch = pa.record_batch({"data": [b"x" * size for size in [10] * 5000 + [300_000] * 20 + [5_000_000]]})
    blocks = list(split_into_blocks(batch))
    assert pa.concat_batches(blocks) == batch
    assert all(block.nbytes <= 1.1 * BLOCK_BYTES or block.num_rows == 1 for block in blocks)
    assert len(blocks) < 12


def test_blocks_are_located_across_segments_and_pages(tmp_path, monkeypatch):
    for module in (manifest, version):
        monkeypatch.setattr(module, "PAGE_BLOCKS", 7)
    for half in (TABLE[:1500], TABLE[1500:]):
        publish_tables(tmp_path, half[:100], half[100:], block_bytes=50_000)
    dataset_version = Version.open(tmp_path)
    assert pa.Table.from_batches(dataset_version.scan()) == TABLE
    segment_manifest = Manifest.read(dataset_version.store, dataset_version.root.segments[0])
    assert (
        Manifest.read(dataset_version.store, segment_manifest.write(dataset_version.store))
        == segment_manifest
    )


def test_moved_dataset_opens(tmp_path):
    shutil.move(publish_tables(tmp_path / "original", TABLE), tmp_path / "moved")
    assert pa.Table.from_batches(Version.open(tmp_path / "moved").scan()) == TABLE


@pytest.mark.parametrize("hint", [b"3", b"11", b"99", b"nonsense", None])
def test_newest_root_is_found_with_any_hint(tmp_path, hint):
    for row_id in range(11):
        publish_tables(tmp_path, {"id": [row_id]})
    if hint:
        (tmp_path / HINT_FILE).write_bytes(hint)
    else:
        (tmp_path / HINT_FILE).unlink()
    assert find_newest_root(Store(tmp_path)).version == 11


def test_newer_format_or_corrupt_root_raises_an_error_that_names_the_file(tmp_path):
    root_path = tmp_path / get_root_path(1)
    publish_tables(tmp_path, {"id": [1]})
    for text, message in [
        (json.dumps({"format": 3}), "is damaged, or has format 3.*Upgrade"),
        ("{", "is damaged"),
    ]:
        root_path.write_text(text)
        with pytest.raises(DatasetError, match=f"{root_path} {message}"):
            Version.open(tmp_path)


@pytest.mark.parametrize("manifest_type", ["chunks", "counts", "blocks-0"])
def test_corrupt_manifest_raises_corruption_error(tmp_path, manifest_type):
    publish_tables(tmp_path, TABLE)
    [path] = tmp_path.glob(f"manifests/*.{manifest_type}.parquet")
    data = bytearray(path.read_bytes())
    data[40] ^= 1
    path.write_bytes(data)
    with pytest.raises(CorruptionError, match=path.name):
        list(Version.open(tmp_path).scan())
