"""The maintenance of the optional manifests, `lengths` and `blocks`."""

from unittest import mock

import pytest

from shardmill.format import manifest, version
from shardmill.format.manifest import Manifest
from shardmill.storage.store import Store
from shardmill.table.gc import collect_garbage
from shardmill.tasks.maintenance.verify import verify_dataset
from tests.support.datasets import publish_tables
from tests.support.in_process import InProcessCluster
from tests.support.versions import backdate_files

COLUMNS = {"tokens": [[1] * (index % 7) for index in range(60)]}

pytestmark = pytest.mark.parametrize("manifest_type", ["lengths", "blocks"])


@pytest.fixture(autouse=True)
def _use_small_pages(monkeypatch):
    monkeypatch.setattr(manifest, "_MIN_BLOCKS_FOR_OPTIONAL_MANIFESTS", 0)
    for module in (manifest, version):
        monkeypatch.setattr(module, "PAGE_BLOCKS", 2)


def verify(url):
    return verify_dataset(str(url), InProcessCluster())


def test_an_unreadable_optional_manifest_is_a_warning(tmp_path, caplog, manifest_type):
    publish_tables(tmp_path, COLUMNS, block_bytes=200)
    [path] = tmp_path.glob(f"manifests/*.{manifest_type}.parquet")
    assert verify(tmp_path).ok
    assert path.name not in caplog.text
    path.write_bytes(b"corrupt")
    assert verify(tmp_path).ok
    assert f"{path.name} does not match its checksum" in caplog.text
    path.unlink()
    assert verify(tmp_path).ok
    assert f"{path.name} is missing" in caplog.text


def test_an_optional_manifest_with_wrong_values_is_damage(tmp_path, manifest_type):
    build_tables = Manifest.build_optional_tables

    def build_reversed_table(segment_manifest):
        return {manifest_type: build_tables(segment_manifest)[manifest_type][::-1]}

    with mock.patch.object(Manifest, "build_optional_tables", build_reversed_table):
        publish_tables(tmp_path, COLUMNS, block_bytes=200)
    [damage] = verify(tmp_path).damage
    assert str(damage).endswith(f".{manifest_type}.parquet is inconsistent with the other manifests.")


def test_gc_deletes_only_the_optional_manifests_that_no_version_names(tmp_path, manifest_type):
    publish_tables(tmp_path, COLUMNS, block_bytes=200)
    [path] = tmp_path.glob(f"manifests/*.{manifest_type}.parquet")
    orphan_path = path.copy(path.with_name(f"{'0' * 32}.{manifest_type}.parquet"))
    backdate_files(tmp_path, days=1)
    assert collect_garbage(Store(tmp_path), "0").files == [f"manifests/{orphan_path.name}"]
