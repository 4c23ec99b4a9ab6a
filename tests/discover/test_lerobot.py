"""LeRobot datasets."""

import pyarrow as pa
import pytest

from shardmill.discover.sources import discover_shards
from tests.support.shards import write_jsonl, write_parquet

FRAMES = "data/chunk-000/file-000.parquet"


@pytest.mark.parametrize(
    ("info", "source", "expected_paths"),
    [
        ({"codebase_version": "v3.0", "data_path": "data"}, "", [FRAMES]),
        ({"codebase_version": "v3.0", "data_path": "data"}, "**/*.parquet", [FRAMES]),
        ({"codebase_version": "v2.1", "data_path": "data"}, "meta/*.jsonl", ["meta/tasks.jsonl"]),
        ({"name": "other"}, "", [FRAMES, "meta/episodes/file-000.parquet", "meta/tasks.jsonl"]),
    ],
)
def test_metadata_records_are_not_frames(tmp_path, info, source, expected_paths):
    write_parquet(tmp_path / FRAMES, pa.table({"frame_index": [0]}))
    write_parquet(tmp_path / "meta/episodes/file-000.parquet", pa.table({"length": [1]}))
    write_jsonl(tmp_path / "meta/tasks.jsonl", [{"task": "Lift"}])
    write_jsonl(tmp_path / "meta/info.json", [info])
    assert list(discover_shards([str(tmp_path / source)]).shards) == [
        str(tmp_path / path) for path in expected_paths
    ]
