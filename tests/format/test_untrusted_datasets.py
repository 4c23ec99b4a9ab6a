"""A corrupt or untrusted dataset yields correct rows or an error, and has no side effects."""

import json
import random
import shutil
from pathlib import Path

import msgspec
import pytest

from shardmill.errors import CorruptionError, DatasetError
from shardmill.format.manifest import Manifest
from shardmill.format.root import get_root_path
from shardmill.format.root_lookup import find_root
from shardmill.format.version import Version
from shardmill.inspect.overview import Overview
from shardmill.loaders import StreamingDataset
from shardmill.storage.store import Store
from shardmill.table.commit import commit_update, create_next_root
from shardmill.table.tags import set_tag
from tests.support.ingestion import read_ids, run_cli, write_ids
from tests.support.versions import commit_source
from tests.test_format_1 import DATASET as FORMAT_1_DATASET

pytestmark = pytest.mark.integration


def read_root_state(directory):
    """Return the root fields that determine the rows, their element specs, and what `gc` may delete."""
    version = Version.open(directory)
    root = version.root
    return (
        version.columns.schema,
        version.columns.element_specs,
        root.segments,
        root.tags,
        root.expired,
        root.cutoff,
    )


@pytest.mark.parametrize("format_number", [1, 2])
def test_flipped_bit_in_a_root_raises_dataset_error_or_has_no_effect(tmp_path, format_number):
    directory = shutil.copytree(FORMAT_1_DATASET, tmp_path / "data")
    if format_number == 2:
        set_tag(Store(directory), "upgraded")
    path = directory / get_root_path(find_root(Store(directory)).version)
    expected_state = read_root_state(directory)
    data = path.read_bytes()
    rejected_count = 0
    for bit in random.Random(0).sample(range(8 * len(data)), 1000):
        path.write_bytes((int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)))
        try:
            actual_state = read_root_state(directory)
            Overview.from_version(Version.open(directory))
        except DatasetError:
            rejected_count += 1
        else:
            assert actual_state == expected_state, bit
    assert rejected_count > (800 if format_number == 1 else 995)


def test_corrupt_format_1_root_is_not_upgraded(tmp_path):
    directory = shutil.copytree(FORMAT_1_DATASET, tmp_path / "data")
    path = directory / get_root_path(3)
    path.write_text(path.read_text().replace('"rows": 500', '"rows": 400'))
    with pytest.raises(CorruptionError, match="its counts do not match its manifests"):
        set_tag(Store(directory), "upgraded")


def overwrite_root(store, **changes):
    """Replace fields of the newest root and recompute its checksum, as the dataset's author can."""
    root = msgspec.structs.replace(find_root(store), **changes)
    store.write(get_root_path(root.version), [root.encode()])


@pytest.mark.parametrize("field", ["dataset", "commit", "segment", "chunk"])
def test_id_that_contains_a_path_is_rejected(bucket, tmp_path, field):
    store = Store(bucket)
    commit_source(store, [1])
    [segment] = find_root(store).segments
    if field == "chunk":
        manifest = Manifest.read(store, segment)
        chunks = manifest.chunks.set_column(0, "id", [["a/x"]])
        overwrite_root(store, segments=[Manifest(manifest.sources, chunks).write(store)])
    elif field == "segment":
        overwrite_root(store, segments=[msgspec.structs.replace(segment, id="a/x")])
    else:
        overwrite_root(store, **{field: "../../x"})
    with pytest.raises(CorruptionError):
        list(StreamingDataset(bucket, cache_dir=tmp_path / "a/b/cache"))
    assert not list(tmp_path.glob("**/x*"))


def test_unsupported_feature_blocks_the_declared_access(ingest, tmp_path):
    store = Store(tmp_path / "out")
    commit_source(store, [1])
    commit_update(store, lambda base: create_next_root(base, "ingest", {}, features={"later": "write"}))
    assert read_ids(store.url) == [1]
    for change in (
        lambda: set_tag(store, "x"),
        lambda: ingest(write_ids(tmp_path / "a.jsonl", [2]), to=store.url),
    ):
        with pytest.raises(DatasetError, match='"later", so this release cannot write'):
            change()
    overwrite_root(store, features={"later": "read"})
    with pytest.raises(DatasetError, match="cannot read it"):
        read_ids(store.url)


def test_repair_runs_only_the_transform_that_its_caller_names(tmp_path):
    (tmp_path / "untrusted.py").write_text("open('ran', 'w').close()\ndef f(row): return row")
    (tmp_path / "c.yaml").write_text("transform: untrusted:f")
    assert not run_cli(
        "ingest", write_ids(tmp_path / "a.jsonl", [1]), "--to", "out", "--config", "c.yaml", cwd=tmp_path
    ).returncode
    (tmp_path / "ran").unlink()
    shutil.rmtree(tmp_path / "out/chunks")
    for transform_flags in ([], ["--transform", "builtins:dict"]):
        result = run_cli("verify", "out", "--repair", *transform_flags, cwd=tmp_path)
        assert (result.returncode, "runs only code that you name" in result.stderr) == (1, True)
    assert not (tmp_path / "ran").exists()
    assert json.loads(
        run_cli("verify", "out", "--repair", "--transform", "untrusted:f", "--json", cwd=tmp_path).stdout
    )["ok"]


def test_repair_copies_nothing_from_a_changed_source(ingest, scheduler, tmp_path):
    path = write_ids(tmp_path / "a.jsonl", [1])
    output_directory = tmp_path / "out"
    ingest(path, to=output_directory)
    shutil.rmtree(output_directory / "chunks")
    path.write_text('"private"\n')
    assert "has changed" in run_cli("verify", output_directory, "--repair", "--scheduler", scheduler).stderr
    assert not any(Path(output_directory, directory).exists() for directory in ("chunks", "rejects"))
