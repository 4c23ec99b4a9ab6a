"""Reading Parquet files without ingesting them."""

import os
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from shardmill.errors import ShardmillError
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from tests.support.loading import collect_ids, flatten, make_rank_loaders, run_steps
from tests.support.shards import write_parquet
from tests.tasks.readers.helpers import read_shards

pytestmark = pytest.mark.integration


@pytest.fixture
def parquet_directory(tmp_path):
    """zstd files with uneven row groups and nested lists, in a Hive partition directory."""
    (tmp_path / "split=train").mkdir()
    (tmp_path / "_SUCCESS").touch()
    first_id = 0
    for file_index, row_group_sizes in enumerate([(1, 170, 3), (64,), (5, 5, 300, 29)]):
        schema = pa.schema({"id": pa.int64(), "points": pa.list_(pa.list_(pa.float64()))})
        with pq.ParquetWriter(
            tmp_path / f"split=train/{file_index}.parquet", schema, compression="zstd"
        ) as writer:
            for row_count in row_group_sizes:
                ids = range(first_id, first_id := first_id + row_count)
                writer.write_table(pa.table([ids, [[[n, 0.5]] * (1 + n % 3) for n in ids]], schema))
    return tmp_path


def test_rows_are_in_file_order_with_partition_columns(parquet_directory):
    dataset = StreamingDataset(parquet_directory)
    expected = [{"id": n, "points": [[n, 0.5]] * (1 + n % 3), "split": "train"} for n in range(577)]
    assert list(dataset) == expected
    assert dataset[[576, 0]] == [expected[576], expected[0]]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_eight_ranks_of_eight_workers_yield_every_row_once_in_equal_steps(parquet_directory):
    make_dataset = partial(StreamingDataset, parquet_directory, shuffle=True, world_size=8, batch_size=4)
    batches_by_rank = [
        list(DataLoader(make_dataset(rank=rank), 4, num_workers=8, collate_fn=list)) for rank in range(8)
    ]
    assert len({len(batches) for batches in batches_by_rank}) == 1
    assert sorted(row["id"] for row in flatten(flatten(batches_by_rank))) == list(range(577))


def test_resume_on_another_world_size_works_unless_the_files_changed(parquet_directory):
    make_dataset = partial(StreamingDataset, parquet_directory, shuffle=True)
    steps_before = list(run_steps(make_rank_loaders(make_dataset, 8, 4)))[:5]
    steps_after = run_steps(make_rank_loaders(make_dataset, 3, 10, steps_before[-1][1]))
    assert sorted(flatten(flatten(batches for batches, _ in [*steps_before, *steps_after]))) == list(
        range(577)
    )
    write_parquet(parquet_directory / "more.parquet", {"id": [1]})
    with pytest.raises(ShardmillError, match="not those that the saved state"):
        make_rank_loaders(make_dataset, 1, 4, steps_before[-1][1])


def test_element_specs_are_inferred_from_the_footers(tmp_path):
    columns = {
        "vector": [[1.0, 2.0]] * 4,
        "ragged": [[1], [1, 2, 3]] * 2,
        "n": [1, 2, 3, 4],
        "box": [{"w": 1}] * 4,
    }
    write_parquet(tmp_path / "a.parquet", columns | {"gappy": [1, 2, 3, 4], "big": [2**53 + 1] * 4})
    write_parquet(tmp_path / "b.parquet", columns | {"gappy": [1, None, 3, 4], "big": [0.5] * 4})
    batch = next(iter(StreamingDataLoader(StreamingDataset(tmp_path), 2)))
    assert {name for name, value in batch.items() if torch.is_tensor(value)} == {"vector", "n"}
    assert (batch["vector"].shape, batch["box"]["w"].tolist()) == ((2, 2), [1, 1])
    assert (batch["ragged"], batch["gappy"], batch["big"]) == ([[1], [1, 2, 3]], [1, 2], [2**53 + 1] * 2)


def test_only_requested_columns_are_downloaded_and_cached(s3, bucket, proxy, tmp_path):
    generator = np.random.default_rng(0)
    path = write_parquet(
        tmp_path / "a.parquet",
        {"id": range(400), "blob": [generator.bytes(9000) for _ in range(400)]},
        row_group_size=50,
    )
    s3.put_file(path, f"{bucket}/raw/a.parquet")
    for url in (f"{bucket}/raw", f"{bucket}/raw/a.parquet"):
        proxy.bytes_sent = 0
        dataset = StreamingDataset(url, columns=["id"], shuffle=True, storage_options=proxy.options)
        loader = StreamingDataLoader(dataset, 32)
        assert (
            sorted(flatten(collect_ids(loader))) == sorted(flatten(collect_ids(loader))) == list(range(400))
        )
        max_download_bytes = path.stat().st_size / 20  # The footer and `id`, which is 0.1% of a row.
        assert proxy.bytes_sent < max_download_bytes
        assert loader.stats()["hit_rate"] == 0.5
    assert {method for method, _ in proxy.requests} <= {"GET", "HEAD"}


@pytest.mark.parametrize("change", ["changed", "was deleted"])
def test_file_modified_or_deleted_during_a_job_raises(tmp_path, change):
    path = write_parquet(tmp_path / "a.parquet", {"id": [1, 2]})
    os.utime(path, (0, 0))
    dataset = StreamingDataset(tmp_path)
    write_parquet(path, {"id": [3, 4]}) if change == "changed" else path.unlink()
    with pytest.raises(ShardmillError, match=f"a.parquet {change} while this job"):
        list(dataset)


def test_non_parquet_file_error_names_the_file(tmp_path):
    (tmp_path / "a.parquet").write_text("<html>")
    with pytest.raises(ShardmillError, match=r"a\.parquet: it is an HTML page"):
        StreamingDataset(tmp_path)


def test_public_sample_files_give_the_same_rows_as_ingestion(samples):
    for path in sorted(samples.glob("parquet-testing/*.parquet")):
        expected = read_shards(path).rows
        dataset = StreamingDataset(path)
        assert repr(list(dataset)) == repr(expected), path.name
        assert len(list(StreamingDataLoader(dataset, 1000))) == -(-len(expected) // 1000)
