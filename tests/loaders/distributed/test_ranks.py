"""How rows and steps are divided among ranks."""

import logging
import os
from functools import partial

import pytest
from torch.utils.data import DataLoader, IterableDataset

from shardmill.errors import UsageError
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from shardmill.loaders.distributed.ranks import count_rank_cores
from tests.loaders.numbered_rows import open_shuffled, open_shuffled_version_1
from tests.support.loading import collect_ids, flatten, make_rank_loaders, run_steps, write_numbered_dataset

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def test_fixed_lanes_give_the_same_global_batches_on_any_world_size(numbered_url):
    def read_global_batches(world_size):
        loaders = make_rank_loaders(
            partial(open_shuffled, numbered_url, lanes=4), world_size, 24 // world_size
        )
        return [flatten(batches) for batches, _ in run_steps(loaders)]

    assert (
        read_global_batches(1) == read_global_batches(2) == read_global_batches(3) == read_global_batches(8)
    )


def test_rows_repeat_with_a_warning_when_world_size_exceeds_row_count(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        [(batches, _)] = run_steps(
            make_rank_loaders(partial(open_shuffled, write_numbered_dataset(tmp_path, 3)), 4, 8)
        )
    assert set(flatten(batches)) == {0, 1, 2}
    assert [len(batch) for batch in batches] == [1, 1, 1, 1]
    assert "1 rows come twice" in caplog.text


def test_multiple_ranks_without_a_process_group_require_a_version(numbered_url, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="version=1"):
        list(StreamingDataLoader(StreamingDataset(numbered_url), 8))
    assert flatten(collect_ids(StreamingDataLoader(StreamingDataset(numbered_url, version=1), 8)))[0] == 106


@pytest.mark.parametrize(
    ("row_count", "worker_count", "repeat_count"), [(97, 2, 0), (100, 2, 0), (99, 0, 0), (97, 0, 2)]
)
def test_ranks_take_equal_steps_under_a_plain_dataloader(tmp_path, row_count, worker_count, repeat_count):
    url = write_numbered_dataset(tmp_path, row_count)
    batches_by_rank = [
        collect_ids(
            DataLoader(
                open_shuffled_version_1(url, rank=rank, world_size=3, batch_size=8),
                8,
                num_workers=worker_count,
            )
        )
        for rank in range(3)
    ]
    assert len({len(batches) for batches in batches_by_rank}) == 1
    assert set(flatten(flatten(batches_by_rank))) == set(range(row_count))
    assert len(flatten(flatten(batches_by_rank))) == row_count + repeat_count


class WrapperDataset(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


@pytest.mark.parametrize("batch_size", [None, 1, 8])
def test_ranks_take_equal_steps_inside_a_wrapper_dataset(tmp_path, batch_size):
    url = write_numbered_dataset(tmp_path, 17)
    batches_by_rank = [
        list(DataLoader(WrapperDataset(open_shuffled_version_1(url, rank=rank, world_size=2)), batch_size))
        for rank in range(2)
    ]
    assert len(batches_by_rank[0]) == len(batches_by_rank[1])


def test_equal_steps_false_yields_each_row_once(tmp_path):
    url = write_numbered_dataset(tmp_path, 17)
    datasets = [open_shuffled_version_1(url, rank=rank, world_size=2, equal_steps=False) for rank in range(2)]
    assert sorted(row["id"] for row in flatten(datasets)) == list(range(17))


@pytest.mark.parametrize("make_loader", [partial(StreamingDataLoader, batch_size=1), DataLoader, iter])
def test_an_unshuffled_pass_that_would_repeat_rows_raises_before_its_first_batch(tmp_path, make_loader):
    dataset = StreamingDataset(write_numbered_dataset(tmp_path, 10), rank=0, world_size=4, version=1)
    with pytest.raises(UsageError, match=r"2 rows twice.*pad_last.*drop_last.*equal_steps"):
        next(iter(make_loader(dataset)))


@pytest.mark.parametrize("row_count", [2, 10, 12])
def test_a_loader_without_equal_steps_yields_each_row_once_in_every_epoch(tmp_path, row_count):
    make_dataset = partial(
        StreamingDataset, write_numbered_dataset(tmp_path, row_count, 1), version=1, equal_steps=False
    )
    loaders = make_rank_loaders(make_dataset, 4, 1)
    for epoch in range(2):
        assert {loader.epoch for loader in loaders} == {epoch}
        batches_by_rank = list(map(collect_ids, loaders))
        assert list(map(len, batches_by_rank)) == list(map(len, loaders))
        assert sorted(flatten(flatten(batches_by_rank))) == list(range(row_count))


def test_a_seed_that_ranks_cannot_compare_raises_unless_the_ranks_are_explicit(numbered_url, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match=r"seed is 7.*init_process_group"):
        list(StreamingDataLoader(open_shuffled(numbered_url, seed=7), 8))
    for options in ({}, {"seed": 7, "rank": 1, "world_size": 2}):
        assert (
            len(flatten(collect_ids(StreamingDataLoader(open_shuffled(numbered_url, **options), 8)))) == 105
        )


@pytest.mark.parametrize(
    ("affinity_count", "local_rank_count", "expected"), [(64, 8, 8), (8, 8, 8), (4, 1, 4), (64, 99, 1)]
)
def test_the_machines_cores_are_divided_among_its_ranks(
    monkeypatch, affinity_count, local_rank_count, expected
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "process_cpu_count", lambda: affinity_count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_rank_count))
    assert count_rank_cores() == expected
