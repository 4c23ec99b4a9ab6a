"""Verification detects any damage, and a repair converts only the damaged sources."""

import random
from dataclasses import replace
from pathlib import Path
from unittest import mock

import msgspec
import pyarrow as pa
import pytest

from shardmill.errors import CorruptionError, UsageError
from shardmill.format import block
from shardmill.format.manifest import Manifest
from shardmill.format.root_lookup import find_root
from shardmill.storage.store import Store
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.maintenance.damage import check_chunks, check_manifests
from shardmill.tasks.maintenance.verify import verify_dataset
from tests.support.ingestion import read_ids
from tests.support.shards import write_jsonl
from tests.support.versions import commit_source

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def executor(scheduler):
    with AutoExecutor(scheduler=scheduler) as executor:
        yield executor


@pytest.fixture
def store(tmp_path):
    """One chunk of three blocks, with an outline."""
    store = Store(tmp_path)
    with mock.patch.object(block, "BLOCK_BYTES", 400):
        commit_source(store, range(3), text=["x" * 380] * 3)
    return store


def find_damage(store, segment=None):
    manifest, damage = check_manifests(store, segment or find_root(store).segments[0])
    return damage + (check_chunks(store, manifest.chunks.to_pylist()) if manifest else [])


def flip_bit(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize("directory", ["chunks", "outlines"])
def test_every_byte_is_covered_by_checksum(store, directory):
    assert find_damage(store) == []
    [(name, entry)] = store.list(directory).items()
    chunks = Manifest.read(store, find_root(store).segments[0]).chunks.to_pylist()
    for offset in range(0, entry.size, 3):
        flip_bit(store.get_url(name), offset)
        assert [(damage.file, damage.source) for damage in check_chunks(store, chunks)] == [
            (name, "source-0")
        ]
        flip_bit(store.get_url(name), offset)


def test_missing_truncated_or_extended_file_is_reported(store):
    for name in (name for name in store.list() if not name.startswith("versions/")):
        path = Path(store.get_url(name))
        data = path.read_bytes()
        for modified_data in (b"", data[:-1], data + b"\0"):
            path.write_bytes(modified_data)
            assert [damage.file for damage in find_damage(store)] == [name]
        path.unlink()
        assert str(find_damage(store)[0]).startswith(f"{name} is missing")
        path.write_bytes(data)


def test_manifest_bit_flip_is_detected_or_harmless(store):
    segment = find_root(store).segments[0]
    intact = Manifest.read(store, segment)
    for name, entry in store.list("manifests").items():
        for offset in random.Random(0).sample(range(entry.size), 100 if "blocks" in name else 5):
            flip_bit(store.get_url(name), offset)
            assert find_damage(store) or ("blocks" in name and Manifest.read(store, segment) == intact)
            flip_bit(store.get_url(name), offset)


@pytest.mark.parametrize(
    ("name", "attribute"),
    [
        ("sources", "source_count"),
        ("chunks", "chunk_count"),
        ("blocks", "block_count"),
        ("rows", "row_count"),
        ("size", "size"),
    ],
)
def test_wrong_count_in_root_is_detected(store, name, attribute):
    segment = find_root(store).segments[0]
    (damage,) = find_damage(
        store, msgspec.structs.replace(segment, **{attribute: getattr(segment, attribute) + 1})
    )
    assert f"gives {name} as" in damage.cause


@pytest.mark.parametrize(
    ("table", "change", "cause"),
    [
        ("sources", lambda row: row.update(rows=2), "chunks hold 3"),
        ("sources", lambda row: row.update(read=4), "does not account"),
        ("sources", lambda row: row.update(quarantine=["rejects/gone.arrow"]), "rejected rows"),
        ("chunks", lambda row: row["blocks"][1].update(rows=2), "rows in block 1 instead of 2"),
    ],
)
def test_manifest_inconsistent_with_data_is_detected(store, table, change, cause):
    manifest = Manifest.read(store, find_root(store).segments[0])
    (row,) = getattr(manifest, table).to_pylist()
    change(row)
    invalid_manifest = replace(
        manifest, **{table: pa.Table.from_pylist([row], getattr(manifest, table).schema)}
    )
    assert cause in find_damage(store, invalid_manifest.write(store))[0].cause


def create_damaged_dataset(tmp_path, dataset, ingest, executor):
    """Three sources, of which the second has lost its chunk."""
    shards = [write_jsonl(tmp_path / f"raw/{index}.jsonl", [{"id": index, "extra": 0}]) for index in range(3)]
    ingest(tmp_path / "raw", to=dataset, keep=["id"])
    assert verify_dataset(dataset, executor).damage == []
    store = Store(dataset)
    store.delete([f"chunks/{Manifest.read(store, find_root(store).segments[0]).chunks['id'][1]}.arrow"])
    return shards


def test_repair_converts_only_damaged_source_with_stored_settings(tmp_path, dataset_url, ingest, executor):
    first, second, third = create_damaged_dataset(tmp_path, dataset_url, ingest, executor)
    report = verify_dataset(dataset_url, executor)
    assert [damage.source for damage in report.damage] == [str(second)]
    with pytest.raises(CorruptionError, match="--repair"):
        report.raise_if_damaged()
    first.unlink()
    third.unlink()
    report = verify_dataset(dataset_url, executor, repair=True)
    assert (report.ok, report.repair.shards_converted) == (True, 1)
    assert read_ids(dataset_url) == [0, 1, 2]
    assert find_root(Store(dataset_url)).columns == find_root(Store(dataset_url), 1).columns
    assert verify_dataset(dataset_url, executor).damage == []
    with pytest.raises(UsageError, match="Only the newest"):
        verify_dataset(dataset_url, executor, version=1, repair=True)


@pytest.mark.parametrize(
    "modify_source", [Path.unlink, lambda path: write_jsonl(path, [{"id": 9, "extra": 0}])]
)
def test_repair_reports_missing_or_changed_source(tmp_path, ingest, executor, modify_source):
    dataset = str(tmp_path / "data")
    modify_source(create_damaged_dataset(tmp_path, dataset, ingest, executor)[1])
    with pytest.raises(CorruptionError, match=r"(?s)Cannot repair.*1\.jsonl"):
        verify_dataset(dataset, executor, repair=True).raise_if_damaged()
    assert find_root(Store(dataset)).version == 1


def test_repair_reports_that_manifest_cannot_be_rebuilt(store, executor):
    store.delete([min(store.list("manifests"))])
    assert "is a manifest" in verify_dataset(store.url, executor, repair=True).unrepaired
