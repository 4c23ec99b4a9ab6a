"""A dataset and loader states that the first release stored. Every release must read them identically.

Never regenerate these fixtures to make a test pass: users have files like them. A new format gets new ones.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import xxhash
from torchdata.stateful_dataloader import StatefulDataLoader

from shardmill.format.version import Version
from shardmill.loaders import Mixture, Pack, Split, StreamingDataLoader, StreamingDataset
from shardmill.loaders.plan.lane_assignment import LaneAssignment, ShuffleOrder
from tests.support.ingestion import read_merged_manifest, run_cli
from tests.support.loading import collect_ids, flatten
from tests.support.shards import write_parquet

pytestmark = pytest.mark.integration

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
DATASET = FIXTURES / "dataset"


def make_row(row_id):
    """Return the row that the fixtures' sources contained."""
    return {
        "id": row_id,
        "text": f"{row_id} " * 3000,
        "vector": [row_id / 2, 0.25],
        "tokens": [row_id] * (row_id % 5),
        "meta": {"lang": ["de", "en"][row_id % 2], "size": row_id},
        "any": [row_id, "x"] if row_id % 2 else {},
    }


def create_shuffled_dataset(url, **options):
    return StreamingDataset(url, shuffle=True, seed=7, shuffle_buffer="2MB", **options)


def create_mixture(url):
    selections = [
        {"filter": pc.field("meta", "lang") == "en"},
        {"split": Split("text", 0, 0.5), "subset": 90},
    ]
    parts = [StreamingDataset(url, pack=Pack("tokens", 8), **selection) for selection in selections]
    return Mixture(parts, weights=[2, 1], epoch_size=100, shuffle=True, seed=7, shuffle_buffer="6MB")


def test_every_version_yields_its_rows():
    assert list(StreamingDataset(DATASET, version="first")) == [make_row(row_id) for row_id in range(400)]
    assert list(StreamingDataset(DATASET)) == [make_row(row_id) for row_id in range(500)]


@pytest.mark.parametrize(
    ("state_name", "create_dataset", "column"),
    [("plain", create_shuffled_dataset, "id"), ("blended", create_mixture, "tokens")],
)
def test_state_resumes_with_the_same_rows_in_the_same_order(state_name, create_dataset, column):
    saved = json.loads((FIXTURES / f"{state_name}.json").read_text())
    loader = StreamingDataLoader(create_dataset(DATASET), 6)
    loader.load_state_dict(saved["state"])
    assert flatten(collect_ids(loader, column)) == saved["rest"]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")
def test_stateful_data_loader_resumes_with_the_same_batches():
    saved = json.loads((FIXTURES / "stateful.json").read_text())
    loader = StatefulDataLoader(
        create_shuffled_dataset(
            DATASET, columns=["id"], rank=1, world_size=2, version="latest", batch_size=6
        ),
        6,
        num_workers=2,
    )
    loader.load_state_dict(saved["state"])
    assert collect_ids(loader) == saved["rest"]


def test_shuffle_order_of_a_large_dataset_is_stable():
    counts = 50 + np.arange(3000) % 17
    order = ShuffleOrder(shuffle=True, seed=1, lane_count=2, buffer_size=20_000_000)
    assignment = LaneAssignment(counts, counts * 1000, order)
    fragments, rows = assignment.create_lane(1).locate(np.arange(assignment.element_count // 2))
    assert (
        xxhash.xxh3_64_hexdigest(str([assignment.fragment_ids[fragments].tolist(), rows.tolist()]).encode())
        == "4d04614d33e86deb"
    )


def test_dataset_verifies_and_accepts_an_append(tmp_path):
    dataset_copy = shutil.copytree(DATASET, tmp_path / "dataset")
    (tmp_path / "more.jsonl").write_text(json.dumps(make_row(500)))
    assert run_cli("verify", dataset_copy).returncode == 0
    assert [
        reject["position"] for reject in json.loads(run_cli("rejects", dataset_copy, "--json").stdout)
    ] == [401]
    assert run_cli("ingest", tmp_path / "more.jsonl", "--to", dataset_copy).returncode == 0
    assert StreamingDataset(dataset_copy)[499:] == [make_row(499), make_row(500)]
    assert [Version.open(dataset_copy, version).root.format for version in ("first", "latest")] == [1, 2]


def test_dataset_supports_deletion_and_compaction(tmp_path):
    dataset_copy = shutil.copytree(DATASET, tmp_path / "dataset")
    values = tmp_path / "values.txt"
    values.write_text("7\n450\n")
    for command in (["delete", "--column", "id", "--values", values], ["compact"], ["verify"]):
        assert run_cli(*command, dataset_copy).returncode == 0
    assert list(StreamingDataset(dataset_copy)) == [
        make_row(row_id) for row_id in range(500) if row_id not in (7, 450)
    ]
    assert json.loads(run_cli("info", dataset_copy, "--json").stdout)["chunks"] == 1


def test_state_of_parquet_in_place_resumes_with_the_same_rows(s3):
    saved = json.loads((FIXTURES / "in-place.json").read_text())
    s3.mkdir("format-1")
    s3.put(str(FIXTURES / "in-place"), "format-1/in-place", recursive=True)
    dataset = StreamingDataset("s3://format-1/in-place", shuffle=True, seed=7, shuffle_buffer="3kB")
    loader = StreamingDataLoader(dataset, 6)
    loader.load_state_dict(saved["state"])
    assert flatten(collect_ids(loader)) == saved["rest"]


def test_flat_tensors_stay_flat_on_append_and_stored_query_is_redacted(ingest, tmp_path):
    dataset_copy = shutil.copytree(FIXTURES / "tensors", tmp_path / "dataset")
    assert "HUSH" in read_merged_manifest(dataset_copy, "sources")["url"][0].as_py()
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12, 18, dtype="float32").reshape(1, 2, 3))
    ingest(write_parquet(tmp_path / "more.parquet", {"t": tensors}), to=dataset_copy)
    [batch] = StreamingDataLoader(StreamingDataset(dataset_copy), 3)
    assert batch["t"].tolist() == np.arange(18).reshape(3, 6).tolist()
    assert "HUSH" not in repr(
        [
            read_merged_manifest(dataset_copy, manifest_type).to_pylist()
            for manifest_type in ("sources", "chunks")
        ]
    )
    assert run_cli("verify", dataset_copy).returncode == 0
