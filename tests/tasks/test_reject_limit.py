"""A batch transform stops being called once its rejected rows have failed the run."""

from pathlib import Path

import pyarrow as pa
import pytest

from shardmill.storage.store import Store
from shardmill.table.rejects import read_rejects
from shardmill.tasks.conversion import converter
from shardmill.tasks.report import RunFailedError
from tests.support.in_process import ingest
from tests.support.ingestion import read_ids, write_ids
from tests.support.shards import write_parquet

TRANSFORM = {"function": f"{__name__}:fail_on_negative_ids", "per": "batch"}
batch_sizes = []


def fail_on_negative_ids(batch):
    batch_sizes.append(len(batch))
    if min(batch["id"].to_pylist()) < 0:
        raise ValueError("negative id")
    return batch


@pytest.fixture(autouse=True)
def clear_batch_sizes():
    batch_sizes.clear()


@pytest.mark.parametrize("limit", [0, 50])
def test_transform_call_count_is_bounded_by_limit(tmp_path, limit):
    source = write_ids(tmp_path / "a.jsonl", range(-40_000, 0))
    with pytest.raises(
        RunFailedError, match=r"(?s)At least \d+ rows rejected.*line 1: .*negative id"
    ) as raised:
        ingest(
            source, to=tmp_path / "out", transform=TRANSFORM, max_rejected_rows=limit, max_rejected_shards=1
        )
    # One call for each rejected row, 20 more rows past the limit, and the slices above them.
    assert limit < len(batch_sizes) < 2 * (limit + 21)
    assert raised.value.report.rows_rejected == len(list(read_rejects(Store(tmp_path / "out"), None))) > limit


def test_few_rejected_rows_are_all_reported(tmp_path):
    source = write_ids(tmp_path / "a.jsonl", [-1, *range(500), -2, *range(500), -3])
    with pytest.raises(RunFailedError, match="3 rows of 1,003 rejected"):
        ingest(source, to=tmp_path / "out", transform=TRANSFORM)


@pytest.mark.parametrize("limit", [100, "50%"])
def test_stopped_conversion_is_not_reused_under_higher_limit(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(converter, "SPAN_BYTES", 1000)
    source = write_parquet(tmp_path / "a.parquet", pa.table({"id": range(-100, 300)}), row_group_size=200)
    with pytest.raises(RunFailedError, match="At least"):
        ingest(source, to=tmp_path / "out", transform=TRANSFORM)
    assert (
        ingest(source, to=tmp_path / "out", transform=TRANSFORM, max_rejected_rows=limit).rows_rejected == 100
    )
    assert read_ids(tmp_path / "out") == list(range(300))


def test_accepted_rejects_do_not_stop_reconversion(tmp_path):
    settings = {"to": tmp_path / "out", "transform": TRANSFORM, "unique": {"column": "id", "keep": "first"}}
    first_source = write_ids(tmp_path / "raw/a.jsonl", [1])
    write_ids(tmp_path / "raw/b.jsonl", [*range(-50, 0), 1, 2])
    ingest(tmp_path / "raw", max_rejected_rows=50, **settings)
    Path(first_source).unlink()
    ingest(tmp_path / "raw", prune=True, **settings)
    assert read_ids(tmp_path / "out") == [1, 2]
